"""Keeps calls of a model, so that they can be repeated with gradients or on the quantized model."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_PLAIN = (torch.Tensor, bool, int, float, str, type(None))


class Call(NamedTuple):
    """The arguments of one forward pass."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, model: torch.nn.Module) -> Any:
        # An offloaded model moves its inputs itself.
        device = next((it.device for it in model.parameters() if not it.is_meta), torch.device("cpu"))
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), tuple(self))
        return model(*args, **kwargs)


@torch.inference_mode(False)
def copy_call(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call | None:
    """Returns a copy on the CPU, or None if the call depends on an object such as a filled key-value cache."""
    # Without `logits_to_keep`, the call gives the logits of all tokens.
    kwargs = {name: it for name, it in kwargs.items() if name != "logits_to_keep" and not _is_empty_cache(it)}
    if kwargs.get("encoder_outputs") is not None:  # Repeating the call would leave out the encoder.
        return None
    if not all(isinstance(leaf, _PLAIN) for leaf in tree_leaves((args, kwargs))):
        return None
    return Call(*tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), (args, kwargs)))


def _is_empty_cache(value: Any) -> bool:
    return hasattr(value, "get_seq_length") and bool(value.get_seq_length() == 0)


class CallSample:
    """A repeatable random sample of a stream of calls (reservoir sampling)."""

    def __init__(self, size: int) -> None:
        self.calls: list[Call] = []
        self._size, self._seen, self._random = size, 0, random.Random(0)

    def add(self, call: Call) -> None:
        self._seen += 1
        if len(self.calls) < self._size:
            self.calls.append(call)
        elif (place := self._random.randrange(self._seen)) < self._size:
            self.calls[place] = call


def main_output(output: Any, call: Call) -> torch.Tensor:
    """Returns the logits, or else the first floating-point tensor of a model's output, without padded positions."""
    values = output.values() if isinstance(output, Mapping) else output
    leaves = [getattr(output, "logits", None), *tree_leaves(values if isinstance(values, torch.Tensor) else [*values])]
    floats = (it for it in leaves if isinstance(it, torch.Tensor) and it.is_floating_point() and it.ndim > 0)
    found = next(floats, None)
    if found is None:
        raise TypeError(f"the model's output, a {type(output).__name__}, has no floating-point tensor")
    mask = None if hasattr(output, "encoder_last_hidden_state") else call.kwargs.get("attention_mask")
    is_padded = isinstance(mask, torch.Tensor) and found.ndim == 3 and mask.shape == found.shape[:2]
    return found[mask.to(found.device) != 0] if mask is not None and is_padded else found
