"""PEFT's module names, and its methods that fuse an adapter.

PEFT and diffusers fuse one layer at a time, and offer no hook before the first. Their methods are therefore wrapped
with a check that rejects quantized layers before any layer has changed.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Collection, Iterable
from functools import wraps
from typing import Any

import torch

from .._errors import LoadquantError, tensor_error
from . import _diffusers
from ._read_only import ReadOnlyWeight

# These are parts of a module's name.
WRAPPED_LAYER = "base_layer"
TRAINED_COPIES = {"modules_to_save", "original_module"}
ADAPTER_PREFIX = "lora_"

_PEFT = "peft.tuners.tuners_utils"
_METHODS = (
    (_PEFT, "BaseTuner", "merge_adapter"),
    (_PEFT, "BaseTuner", "merge_and_unload"),
    *_diffusers.FUSING_METHODS,
)


def install_checks() -> None:
    """Wraps the fusing methods of libraries that are already imported. Unquantized models are not affected."""
    for module, owner, name in _METHODS:
        kind = getattr(sys.modules.get(module), owner, None)
        method = getattr(kind, name, None)
        if method is not None and not hasattr(method, "checked_by_loadquant"):
            setattr(kind, name, _checked(method))


def quantized_stack(holder: torch.nn.Module, name: str) -> Any:
    """Returns the quantized experts that have replaced the parameter `name` of `holder`, or None."""
    stack = holder if name == "weight" else holder._modules.get(name)
    # JetMoE's stack is the `weight` of a module that was converted in place, so that module's parent does not hold it.
    is_in_place = hasattr(stack, "original_class")
    return stack if hasattr(type(stack), "loras") and is_in_place == (name == "weight") else None


def _checked(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(method).bind(self, *args, **kwargs).arguments
        # A pipeline is not a module, so check the components that it is asked to fuse.
        components = (getattr(self, name, None) for name in given.get("components") or ())
        _refuse_quantized([self, *components], given.get("adapter_names"))
        return method(self, *args, **kwargs)

    vars(checked)["checked_by_loadquant"] = True
    return checked


def _refuse_quantized(models: Iterable[object], adapters: Collection[str] | None) -> None:
    if _PEFT not in sys.modules:
        return
    for model in models:
        layers: Iterable[Any] = model.modules() if isinstance(model, torch.nn.Module) else ()
        for layer in layers:
            if isinstance(layer, sys.modules[_PEFT].BaseTunerLayer):
                base = layer.get_base_layer()
                weight = getattr(quantized_stack(base, getattr(layer, "parameter_name", "")) or base, "weight", None)
                if isinstance(weight, ReadOnlyWeight) and _has_any(layer, adapters or layer.active_adapters):
                    raise _fuse_error(weight.key)


def _has_any(layer: Any, adapters: Collection[str]) -> bool:
    return any(adapter in getattr(layer, name, ()) for name in layer.adapter_layer_names for adapter in adapters)


def _fuse_error(key: str) -> LoadquantError:
    return tensor_error(
        key,
        "cannot fuse an adapter into a quantized layer, because requantizing would lose most of the change. "
        "Nothing was fused. Leave the adapter unfused, or fuse and unload it before quantize_model",
    )
