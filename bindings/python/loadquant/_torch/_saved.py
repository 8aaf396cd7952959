"""The `quantization_config` that diffusers and transformers use to save and reload a quantized model."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch

from .._errors import ErrorCode, LoadquantError
from . import _transformers
from ._kitchen import layout_of
from ._linear import QuantizedLinear
from ._module_tree import plain_name

METHOD = "loadquant"


def config_of(model: torch.nn.Module) -> dict[str, Any]:
    """Returns a config that lists each layout once, with the layers that use it."""
    layers: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLinear):
            layers.setdefault(module.layout, []).append(plain_name(name))
    return {"quant_method": METHOD, "layouts": [{"layout": text, "layers": names} for text, names in layers.items()]}


def store_config(module: Any) -> None:
    """Stores the quantization config in each outermost diffusers or transformers model inside `module`."""
    if not any(isinstance(inner, QuantizedLinear) for inner in module.modules()):
        return
    if _is_instance(module, "transformers", "PreTrainedModel"):
        _transformers.set_quantization_config(module, config_of(module))
    elif _is_instance(module, "diffusers", "ModelMixin"):
        module.register_to_config(quantization_config=config_of(module))
    else:
        for child in module.children():
            store_config(child)


def _is_instance(module: object, package: str, name: str) -> bool:
    return package in sys.modules and isinstance(module, getattr(sys.modules[package], name))


def rebuild(model: torch.nn.Module, config: Mapping[str, Any], in_float32: Collection[str]) -> None:
    """Recreates the saved quantized layers in a model on the meta device."""
    modules = dict(model.named_modules())
    # transformers can load a checkpoint with a head into a model without one, and the reverse.
    base = f"{getattr(model, 'base_model_prefix', '')}."
    for group in config["layouts"]:
        layout = layout_of(group["layout"])
        for saved in group["layers"]:
            name = next((name for name in (saved, saved.removeprefix(base), base + saved) if name in modules), None)
            if name is None:
                continue  # The loader itself reports unexpected keys.
            linear = modules[name]
            if type(linear) is not torch.nn.Linear or tuple(linear.weight.shape) != layout.shape:
                cause = (
                    f"the quantization_config expects a linear layer of shape {list(layout.shape)}, "
                    f"but the model has {linear}"
                )
                raise LoadquantError(f"{name}: {cause}", ErrorCode.INVALID_FILE, f"{name}.weight")
            if f"{name}.weight" in in_float32:
                linear.float()  # T5 casts a layer's input to the dtype of its weight, and overflows in F16.
            packed = torch.empty(layout.byte_len, dtype=torch.int8, device="meta")
            QuantizedLinear.convert_in_place(linear, f"{name}.weight", group["layout"], packed)
