"""Makes PEFT work with a quantized embedding or output head.

PEFT finds the embedding among a model's parameters, and saves it in an adapter that targets it. Such an adapter always
holds floating-point values, so that it can move between quantized and unquantized models.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, wraps
from importlib import import_module
from typing import Any

import torch

from .._api import formats
from .._errors import ErrorCode, tensor_error
from ._kitchen import layout_of

# Values count as a rounded weight's original if they differ by at most these multiples of the format's typical error.
_TOTAL_TOLERANCE, _ROW_TOLERANCE = 2, 6


def import_and_install() -> None:
    """Imports PEFT for a transformers model, because prompt tuning calls none of our code before it needs a wrapper."""
    if "transformers" in sys.modules:
        with suppress(ImportError):
            import_module("peft")
    install()


def install() -> None:
    """Wraps PEFT's functions, if PEFT has been imported. Unquantized models are not affected."""
    if sys.modules.get("peft") is not None:
        _wrap_functions()


@cache
def _wrap_functions() -> None:
    peft = sys.modules["peft"]
    for owner, name, wrap in (
        (peft.PeftModel, "_setup_prompt_encoder", _showing_embeddings),
        (peft.utils.other.ModulesToSaveWrapper, "update", _refusing_quantized),
        (import_module("transformers.integrations.peft").PeftAdapterMixin, "load_adapter", _comparing_values),
    ):
        with suppress(AttributeError):
            setattr(owner, name, wrap(getattr(owner, name)))
    # PEFT's modules import these functions by name.
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "peft"]
    for name, wrap in ("get_peft_model_state_dict", _saving_values), ("set_peft_model_state_dict", _comparing_values):
        original = getattr(peft, name)
        wrapped = wrap(original)
        for module in modules:
            if vars(module).get(name) is original:
                setattr(module, name, wrapped)


def _quantized_layers(model: torch.nn.Module) -> dict[str, Any]:
    layers = model.named_modules(remove_duplicate=False)
    return {name.replace("_orig_mod.", ""): layer for name, layer in layers if hasattr(type(layer), "check_layout")}


def _showing_embeddings(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def wrapped(model: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as undo:
            for layer in _quantized_layers(model).values():
                if isinstance(layer, torch.nn.Embedding) and "weight" not in layer._parameters:
                    layer._parameters["weight"] = layer.weight  # type: ignore[assignment]
                    undo.callback(layer._parameters.pop, "weight")
            return function(model, *args, **kwargs)

    return wrapped


def _refusing_quantized(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def wrapped(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        for layer in _quantized_layers(wrapper.original_module).values():
            cause = "modules_to_save cannot train or load a quantized layer. List it in exclude when you quantize"
            raise tensor_error(layer.key, cause)
        return function(wrapper, *args, **kwargs)

    return wrapped


def _saving_values(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def wrapped(model: Any, *args: Any, **kwargs: Any) -> Any:
        state = function(model, *args, **kwargs)
        for name, layer in _quantized_layers(model).items():
            if state.pop(f"{name}.packed", None) is not None:
                state[f"{name}.weight"] = layer.weight.clone()
        return state

    return wrapped


def _comparing_values(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def wrapped(model: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as undo:
            for layer in _quantized_layers(model).values():
                undo.callback(setattr, layer, "is_loading_adapter", layer.is_loading_adapter)
                layer.is_loading_adapter = True
            return function(model, *args, **kwargs)

    return wrapped


@torch.no_grad()
def check_unchanged(layer: Any, values: torch.Tensor) -> None:
    """Raises unless an adapter's copy of a weight equals the quantized layer's own, except for rounding."""
    is_comparable = values.shape == layer.weight.shape and not layer.packed.is_meta  # An offloaded layer has no data.
    if is_comparable and _is_rounded(layer.weight.clone(), values, layout_of(layer.layout).format):
        return
    raise tensor_error(
        layer.key,
        "the adapter holds its own version of this weight, which cannot be loaded into a quantized layer. "
        "List the layer in exclude when you quantize",
        ErrorCode.UNSUPPORTED,
    )


def _is_rounded(own: torch.Tensor, values: torch.Tensor, format: str) -> bool:
    name = format.replace("_", "-")  # This makes a marker's format a name or an alias.
    typical = next(row["typical_error"] for row in formats() if name in (row["name"], *row["aliases"]))
    values = values.to(own.device, own.dtype)
    errors, sizes = (rows.flatten(1).norm(dim=1, dtype=torch.float32) for rows in (own.sub_(values), values))
    # Rows are checked too, because training often changes only a few tokens.
    are_rows_close = (errors <= _ROW_TOLERANCE * typical * sizes.clamp(min=sizes.median())).all()
    return bool(are_rows_close and errors.norm() <= _TOTAL_TOLERANCE * typical * sizes.norm())
