"""The `quantization_config` that diffusers and transformers use to save and reload a quantized model."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from typing import Any

import torch

from .._errors import ErrorCode, LoadquantError
from . import _diffusers, _transformers
from ._kitchen import layout_of
from ._layers import quantize_slot
from ._module_tree import plain_name
from ._quantized import QuantizedModule
from ._slots import slots_of
from ._ties import Ties, untie_replaced

METHOD = "loadquant"


def config_of(model: torch.nn.Module) -> dict[str, Any]:
    """Returns a config that lists each layout once, with the layers that use it."""
    layers: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        if isinstance(module, QuantizedModule) and not module.is_tied_copy:
            layers.setdefault(module.layout, []).append(plain_name(name))
    return {"quant_method": METHOD, "layouts": [{"layout": text, "layers": names} for text, names in layers.items()]}


def store_config(module: Any) -> None:
    """Stores the quantization config in each outermost diffusers or transformers model inside `module`."""
    if not any(isinstance(inner, QuantizedModule) for inner in module.modules()):
        return
    _refresh_on_save()
    if _is_instance(module, "transformers", "PreTrainedModel"):
        _transformers.set_quantization_config(module, config_of(module))
    elif _diffusers.is_model(module):
        module.register_to_config(quantization_config=config_of(module))
    else:
        for child in module.children():
            store_config(child)


def _refresh_on_save() -> None:
    """Wraps `save_pretrained`, because a layer may be replaced before then, as `resize_token_embeddings` does."""
    for module, name in (
        ("transformers.modeling_utils", "PreTrainedModel"),
        ("diffusers.models.modeling_utils", "ModelMixin"),
    ):
        owner = getattr(sys.modules.get(module), name, None)
        if owner is not None and not hasattr(owner.save_pretrained, "refreshed_by_loadquant"):
            owner.save_pretrained = _refreshing(owner.save_pretrained)


def _refreshing(save: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(save)
    def wrapped(model: Any, *args: Any, **kwargs: Any) -> Any:
        config = getattr(model.config, "quantization_config", None)
        method = config.get("quant_method") if isinstance(config, Mapping) else getattr(config, "quant_method", None)
        if any(isinstance(layer, QuantizedModule) for layer in model.modules()):
            untie_replaced(model)
            store_config(model)
        elif method == METHOD and _is_instance(model, "transformers", "PreTrainedModel"):
            del model.config.quantization_config
        elif method == METHOD:
            _diffusers.remove_quantization_config(model)
        return save(model, *args, **kwargs)

    vars(wrapped)["refreshed_by_loadquant"] = True
    return wrapped


def _is_instance(module: object, package: str, name: str) -> bool:
    return isinstance(module, getattr(sys.modules.get(package), name, ()))


def rebuild(
    model: torch.nn.Module, config: Mapping[str, Any], in_float32: Collection[str], ties: Mapping[str, str]
) -> None:
    """Recreates the saved quantized layers in a model on the meta device. `ties` maps a tied weight to its source."""
    _refresh_on_save()
    modules, tied_weights = dict(model.named_modules()), Ties(model)
    names = {module: name for name, module in modules.items()}
    # Stacked experts become a layer under the name of their parameter.
    slots = {
        f"{names[slot.module]}.{slot.name}".removesuffix(".weight"): slot
        for module in names
        for slot in slots_of(module)
    }
    # transformers can load a checkpoint with a head into a model without one, and the reverse.
    base, known = f"{getattr(model, 'base_model_prefix', '')}.", {*modules, *slots}
    for group in config["layouts"]:
        layout = layout_of(group["layout"])
        for saved in group["layers"]:
            name = next((name for name in (saved, saved.removeprefix(base), base + saved) if name in known), None)
            if name is None:
                continue  # The loader itself reports unexpected keys.
            packed: torch.Tensor = torch.empty(layout.byte_len, dtype=torch.int8, device="meta")
            copies = [key.removesuffix(".weight") for key, source in ties.items() if source == f"{name}.weight"]
            for owner in (name, *copies):
                slot, key = slots.get(owner), f"{owner}.weight"
                if slot is None or (slot.shape, slot.is_transposed) != (layout.shape, layout.is_transposed):
                    cause = (
                        f"the quantization_config expects a weight of shape {list(layout.weight_shape)}, "
                        f"but the model has {modules.get(owner, 'another')}"
                    )
                    raise LoadquantError(f"{owner}: {cause}", ErrorCode.INVALID_FILE, key)
                if key in in_float32:
                    slot.module.float()  # T5 casts a layer's input to the dtype of its weight, and overflows in F16.
                layer = quantize_slot(slot, key, group["layout"], packed)
                packed = layer.packed
            tied_weights.update(layer)
