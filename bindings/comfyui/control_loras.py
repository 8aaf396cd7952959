"""Guards against Control-LoRAs, which copy a quantized model's weights without their scales."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import comfy.controlnet
import folder_paths
import safetensors
from comfy.patcher_extension import WrappersMP

from .library import loadquant


def is_control_lora(name: str) -> bool:
    """`name` is a file in the ControlNet folder."""
    with suppress(OSError, safetensors.SafetensorError):  # ComfyUI's loader will report the damaged file.
        file: Any = safetensors.safe_open(folder_paths.get_full_path_or_raise("controlnet", name), "pt")
        keys = file.keys()
        return "lora_controlnet" in keys
    return False


def refuse_on(model: Any) -> None:
    """Makes sampling with a Control-LoRA raise an error, because the images would be garbage."""
    model.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, "loadquant", _refuse)


def _refuse(prepare: Any, model: Any, shape: Any, conds: dict[str, Any], *rest: Any, **options: Any) -> Any:
    for cond in (cond for group in conds.values() for cond in group or ()):
        control = cond.get("control")
        while control is not None:
            if isinstance(control, comfy.controlnet.ControlLora):
                raise loadquant.LoadquantError(
                    "a Control-LoRA does not work with a quantized model. Use a full ControlNet, "
                    "or an unquantized model",
                    loadquant.ErrorCode.UNSUPPORTED,
                )
            control = getattr(control, "previous_controlnet", None)
    return prepare(model, shape, conds, *rest, **options)
