"""The `quantization_config` with which diffusers and transformers save a quantized model, and build it again."""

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
    """Each layout once, with the layers that have it."""
    layers: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLinear):
            layers.setdefault(module.layout, []).append(plain_name(name))
    return {"quant_method": METHOD, "layouts": [{"layout": text, "layers": names} for text, names in layers.items()]}


def declare(module: Any) -> None:
    """Puts that into the config of the outermost models of either library."""
    if not any(isinstance(inner, QuantizedLinear) for inner in module.modules()):
        return
    if _is_instance(module, "transformers", "PreTrainedModel"):
        _transformers.set_quantization_config(module, config_of(module))
    elif _is_instance(module, "diffusers", "ModelMixin"):
        module.register_to_config(quantization_config=config_of(module))
    else:
        for child in module.children():
            declare(child)


def _is_instance(module: object, package: str, name: str) -> bool:
    return package in sys.modules and isinstance(module, getattr(sys.modules[package], name))


def rebuild(model: torch.nn.Module, config: Mapping[str, Any], in_float32: Collection[str]) -> None:
    """Gives a skeleton the quantized layers that were saved."""
    modules = dict(model.named_modules())
    # transformers loads a model with a head and one without from each other's files.
    base = f"{getattr(model, 'base_model_prefix', '')}."
    for group in config["layouts"]:
        layout = layout_of(group["layout"])
        for saved in group["layers"]:
            name = next((name for name in (saved, saved.removeprefix(base), base + saved) if name in modules), None)
            if name is None:
                continue  # The loader lists what the file has and the model lacks.
            linear = modules[name]
            if type(linear) is not torch.nn.Linear or tuple(linear.weight.shape) != layout.shape:
                cause = f"the config has a linear layer of the shape {list(layout.shape)}, and the model has {linear}"
                raise LoadquantError(f"{name}: {cause}", ErrorCode.INVALID_FILE, f"{name}.weight")
            if f"{name}.weight" in in_float32:
                linear.float()  # T5 casts a layer's input to the dtype of its weight, and overflows in F16.
            packed = torch.empty(layout.byte_len, dtype=torch.int8, device="meta")
            QuantizedLinear.become(linear, f"{name}.weight", group["layout"], packed)
