"""Recognizes the weights that can be quantized, and shows each to the library as `[out, in]` matrices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ._routing import Mixture, mixture_of

CONVOLUTIONS = torch.nn.modules.conv._ConvNd
# These kinds of layers dequantize what they need, and use no matmul kernel.
DECODED_KINDS = ("embedding", "convolution")


@dataclass(frozen=True, eq=False)
class Slot:
    """The place of one weight: the parameter `name` of `module`."""

    kind: str  # "linear", "experts", "embedding" or "convolution".
    module: torch.nn.Module
    name: str
    shape: tuple[int, ...]  # [out, in], or [experts, out, in].
    is_transposed: bool = False
    host: torch.nn.Module | None = None  # For stacked experts, the module whose forward pass uses them.

    @property
    def weight(self) -> torch.Tensor:
        weight: torch.Tensor = getattr(self.module, self.name)
        return weight

    def as_matrix(self, weight: torch.Tensor) -> torch.Tensor:
        """Returns `weight` in `self.shape`. This only copies a convolution that is not contiguous."""
        if self.is_transposed:
            return weight.reshape(*self.shape[:-2], self.shape[-1], self.shape[-2]).mT
        return weight.reshape(self.shape)

    def for_planning(self, weight: torch.Tensor) -> torch.Tensor:
        """Like `as_matrix`, but never copies. A plan does not read the values of a convolution."""
        would_copy = weight.shape != self.shape and not self.is_transposed and not weight.is_contiguous()
        return weight.new_zeros(()).expand(self.shape) if would_copy else self.as_matrix(weight.detach())

    def layout_fields(self) -> dict[str, object]:
        """Returns the fields of a layout that say how to get the original weight back. A linear layer has none."""
        fields = {
            "transposed": self.is_transposed,
            "weight_shape": self.weight.shape != self.shape and list(self.weight.shape),
            "bare": self.name != "weight",
        }
        return {name: value for name, value in fields.items() if value}


def is_conv1d(module: object) -> bool:
    """Returns whether the module is transformers' `Conv1D`, a linear layer that stores its weight as `[in, out]`."""
    return any((it.__name__, it.__module__) == ("Conv1D", "transformers.pytorch_utils") for it in type(module).__mro__)


def slots_of(module: Any) -> list[Slot]:
    if (mixture := mixture_of(module)) is not None:
        return _stacks(module, mixture)
    weight = module._parameters.get("weight")
    if weight is None or torch.nn.parameter.is_lazy(weight) or weight.ndim < 2 or _modifies_weight(module):
        return []
    shape, forward = tuple(weight.shape), type(module).forward
    if isinstance(module, CONVOLUTIONS):
        return [Slot("convolution", module, "weight", (shape[0], weight.shape[1:].numel()))]
    if weight.ndim != 2:
        return []
    if isinstance(module, torch.nn.Embedding) and module.max_norm is None:
        return [Slot("embedding", module, "weight", shape)]
    if is_conv1d(module) and forward.__qualname__ == "Conv1D.forward":
        return [Slot("linear", module, "weight", shape[::-1], is_transposed=True)]
    # Falcon's forward pass only adds the bias separately.
    is_linear = forward is torch.nn.Linear.forward or forward.__qualname__ == "FalconLinear.forward"
    # torch.nn.MultiheadAttention uses this class for the projection that it never calls.
    is_called = not isinstance(module, torch.nn.modules.linear.NonDynamicallyQuantizableLinear)
    return [Slot("linear", module, "weight", shape)] if is_linear and is_called else []


def _stacks(module: torch.nn.Module, mixture: Mixture) -> list[Slot]:
    holder, slots = module.get_submodule(mixture.holder), []
    for name, is_transposed in mixture.stacks.items():
        weight = holder._parameters.get(name)
        if weight is not None and weight.ndim == (3 if mixture.experts is None else 2) and weight.element_size() > 1:
            shape = mixture.as_matrices(name, torch.empty(weight.shape, device="meta")).shape
            slots.append(Slot("experts", holder, name, tuple(shape), is_transposed, module))
    return slots


def _modifies_weight(module: torch.nn.Module) -> bool:
    """Detects a sinusoidal embedding, which transformers recomputes, and a forward pass that uses `weight.data`."""
    names = getattr(getattr(type(module).forward, "__code__", None), "co_names", ())
    return hasattr(type(module), "create_weight") or {"weight", "data"} <= set(names)


def why_not_quantized(module: torch.nn.Module) -> str:
    """Returns the reason for a tensor of `module` that has no slot."""
    if isinstance(module, (torch.nn.Linear, torch.nn.Embedding, CONVOLUTIONS)):
        return f"{type(module).__name__} uses the weight in its own way"
    return f"{type(module).__name__} is not a linear layer, an embedding, a convolution or a known mixture of experts"
