"""A Control-LoRA copies the diffusion model's weights. Of quantized ones it gets the codes without their scales."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import comfy.controlnet
import folder_paths
import safetensors
from comfy.patcher_extension import WrappersMP

from .library import loadquant


def is_one(name: str) -> bool:
    """Whether this file among the ControlNets is one."""
    with suppress(OSError, safetensors.SafetensorError):  # Its own loader says what is wrong with it.
        file: Any = safetensors.safe_open(folder_paths.get_full_path_or_raise("controlnet", name), "pt")
        keys = file.keys()
        return "lora_controlnet" in keys
    return False


def refuse_on(model: Any) -> None:
    """Makes sampling with one fail, since its images would be garbage."""
    model.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, "loadquant", _refuse)


def _refuse(prepare: Any, model: Any, shape: Any, conds: dict[str, Any], *rest: Any, **options: Any) -> Any:
    for cond in (cond for group in conds.values() for cond in group or ()):
        control = cond.get("control")
        while control is not None:
            if isinstance(control, comfy.controlnet.ControlLora):
                raise loadquant.LoadquantError(
                    "A Control-LoRA cannot read a quantized model. Use a whole ControlNet, or an unquantized model.",
                    loadquant.ErrorCode.UNSUPPORTED,
                )
            control = getattr(control, "previous_controlnet", None)
    return prepare(model, shape, conds, *rest, **options)
