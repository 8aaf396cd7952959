"""Keeps transformers' record of tied weights true for quantized layers, whose parameter is `packed`, not `weight`."""

from __future__ import annotations

import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch

from ._peft import WRAPPED_LAYER
from ._quantized import QuantizedModule


class Ties:
    """The tied weights of each transformers model inside a module. Create this before any of them is quantized."""

    def __init__(self, model: torch.nn.Module) -> None:
        # Each entry is a model, the name of one of its attributes, and that attribute's map from target to source.
        self._records: list[tuple[Any, str, dict[str, str]]] = []
        self._layers: set[torch.nn.Module | None] = set()
        inner: Any
        for inner in model.modules():
            if hasattr(type(inner), "get_expanded_tied_weights_keys"):
                own, nested = {}, dict(getattr(inner, "all_tied_weights_keys", {}))
                with suppress(ValueError):  # A model's patterns no longer match a layer that PEFT has wrapped.
                    own = inner.get_expanded_tied_weights_keys()
                self._records += [(inner, "_tied_weights_keys", own), (inner, "all_tied_weights_keys", nested)]
                self._layers.update(_layer(inner, key) for pair in (*own.items(), *nested.items()) for key in pair)

    def update(self, layer: torch.nn.Module) -> None:
        """Call this when `layer`, and all the layers that share its weight, have been quantized."""
        if layer in self._layers:
            for model, attribute, ties in self._records:
                _mark_copies(model, ties)
                _rename_ties(model, attribute, ties)


def _mark_copies(model: torch.nn.Module, ties: Mapping[str, str]) -> None:
    for target, source in ties.items():
        copy, original = _layer(model, target), _layer(model, source)
        if _share_packed(copy, original):
            vars(copy)["is_tied_copy"] = copy is not original


def _rename_ties(model: torch.nn.Module, attribute: str, ties: Mapping[str, str]) -> None:
    """Ties `packed` instead of `weight` for quantized layers, and drops the ties that quantizing has broken."""
    # This attribute holds regular expressions, which must still match after PEFT has wrapped a layer.
    packed = rf"({WRAPPED_LAYER}\W)?packed" if attribute == "_tied_weights_keys" else "packed"
    current = {}
    for target, source in ties.items():
        copy, original = _layer(model, target), _layer(model, source)
        if _share_packed(copy, original):
            current[target.removesuffix("weight") + packed] = source.removesuffix("weight") + packed
        elif not (isinstance(copy, QuantizedModule) or isinstance(original, QuantizedModule)):
            current[target] = source
    if current != ties:
        setattr(model, attribute, current)


def _share_packed(first: object, second: object) -> bool:
    return isinstance(first, QuantizedModule) and first.packed is getattr(second, "packed", None)


def untie_replaced(model: torch.nn.Module) -> None:
    """Makes each tied layer save its own weight if the layer that it was tied to has been replaced."""
    layers = [layer for layer in model.modules() if isinstance(layer, QuantizedModule)]
    saved = {id(layer.packed) for layer in layers if not layer.is_tied_copy}
    for layer in layers:
        if id(layer.packed) not in saved:
            layer.is_tied_copy = False


def _layer(model: torch.nn.Module, key: str) -> torch.nn.Module | None:
    """Returns the layer whose `weight` has this key."""
    try:
        return model.get_submodule(key.removesuffix(".weight")) if key.endswith(".weight") else None
    except AttributeError:
        return None


def resolve_ties(model: Any, files: Iterable[object], state_dict: Mapping[str, Any]) -> set[str]:
    """Unties the weights for which the checkpoint has different values, as transformers would after loading them.

    Returns the weights for which that cannot be known beforehand, because the loader renames their keys.
    """
    ties = {target: source for target, source in model.all_tied_weights_keys.items() if target.endswith(".weight")}
    stored = _read({_ending(key) for pair in ties.items() for key in pair}, files, state_dict) if ties else {}
    ambiguous = set()
    for target, source in ties.items():
        copies, originals = (
            [it for key, it in stored.items() if _ending(key) == _ending(own)] for own in (target, source)
        )
        is_quantized = any(it.dtype == torch.uint8 for it in (*copies, *originals))  # A saved model omits tied copies.
        is_equal = not is_quantized and all(torch.equal(copy, original) for copy in copies for original in originals)
        if target in stored and originals and not is_equal:
            del model.all_tied_weights_keys[target]
        elif not is_equal and not is_quantized:
            ambiguous.add(target)
    return ambiguous


def _ending(key: str) -> tuple[str, ...]:
    return tuple(key.split(".")[-2:])


def _read(endings: set[tuple[str, ...]], files: Iterable[object], state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Maps the tensors with these endings into memory, without reading them."""
    from safetensors import safe_open  # transformers requires it.

    found = dict(state_dict)
    for path in map(str, files):
        if path.endswith(".safetensors"):
            with safe_open(path, "pt") as file:
                found |= {key: file.get_tensor(key) for key in file.keys() if _ending(key) in endings}  # noqa: SIM118
        else:
            found |= torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {key: tensor for key, tensor in found.items() if _ending(key) in endings}
