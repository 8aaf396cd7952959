"""All uses of diffusers' private attributes. diffusers is not imported, because a model may come from elsewhere."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from typing import Any

import torch

from .._errors import ErrorCode, LoadquantError

# The module, class and name of each method that fuses an adapter.
FUSING_METHODS = (
    ("diffusers.loaders.peft", "PeftAdapterMixin", "fuse_lora"),
    ("diffusers.loaders.lora_base", "LoraBaseMixin", "fuse_lora"),
)
# VAEs, vocoders and safety checkers are omitted because they are small and sensitive to errors.
_USUAL_COMPONENTS = ("transformer", "unet", "text_encoder", "prior", "decoder")


class PipelineConfig:
    """A mixin for the quantization config. A pipeline calls it to decide which components to quantize."""

    components_to_quantize: Collection[str] | None

    def _resolve_quant_config(self, is_diffusers: bool, module_name: str) -> PipelineConfig | None:
        named = self.components_to_quantize
        is_selected = module_name.startswith(_USUAL_COMPONENTS) if named is None else module_name in named
        return self if is_selected else None


def float32_keys(model: Any) -> set[str]:
    """Returns the keys of the weights that the model keeps in float32, regardless of the requested dtype."""
    names = set(model._keep_in_fp32_modules or ())
    return {key for key in model.state_dict() if names.intersection(key.split("."))}


def source_files(loader_variables: Mapping[str, Any]) -> list[object]:
    """Returns the local files that `from_pretrained` or `from_single_file` reads."""
    single = loader_variables.get("pretrained_model_link_or_path_or_dict")
    sources = loader_variables.get("resolved_model_file") or [single]
    return [source for source in sources if isinstance(source, (str, os.PathLike)) and os.path.isfile(source)]


def remove_quantization_config(model: Any) -> None:
    others = {key: value for key, value in model.config.items() if key != "quantization_config"}
    model._internal_dict = type(model.config)(others)


def refuse_offloaded_groups(model: torch.nn.Module) -> None:
    """Raises if group offloading is on: diffusers then stores the weights elsewhere, and may leave garbage here."""
    for name, module in model.named_modules():
        hooks = getattr(module, "_diffusers_hook", None)
        if hooks is not None and hooks.get_hook("group_offloading") is not None:
            cause = "group offloading is enabled. Quantize the model before offloading it"
            raise LoadquantError(f"{name or type(module).__name__}: {cause}", ErrorCode.UNSUPPORTED)
