"""The matmul of a quantized layer, as a custom torch operator that supports compilation and gradients."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch

from . import _kitchen
from ._kitchen import layout_of


def linear(inputs: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, text: str) -> torch.Tensor:
    """Runs the layer. Eager inference bypasses the custom operator, to avoid its dispatch overhead on every token."""
    needs_operator = (
        torch.compiler.is_compiling()
        or type(inputs) is not torch.Tensor
        or inputs.is_meta
        or packed.is_meta
        or (torch.is_grad_enabled() and (inputs.requires_grad or (bias is not None and bias.requires_grad)))
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )
    output: torch.Tensor = (_linear_operator if needs_operator else _multiply)(inputs, packed, bias, text)
    return output


def _multiply(inputs: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, text: str) -> torch.Tensor:
    if packed.is_cuda:
        _kitchen.choose_back_end()
        if packed.get_device() != torch.cuda.current_device():  # comfy-kitchen's kernels run on the current device.
            with torch.cuda.device(packed.get_device()):
                return _multiply(inputs, packed, bias, text)
    layout = layout_of(text)
    if inputs.numel() == 0:  # An expert may receive no tokens.
        return inputs.new_empty((*inputs.shape[:-1], layout.shape[0]))
    if inputs.dim() == 1:
        return _multiply(inputs[None], packed, bias, text)[0]
    output: torch.Tensor = _kitchen.multiply(inputs.contiguous(), packed, bias, layout)
    return (output if output.dtype is inputs.dtype else output.to(inputs.dtype)).contiguous()


def _decode(packed: torch.Tensor, text: str, dtype: torch.dtype) -> torch.Tensor:
    if packed.is_cuda:
        _kitchen.choose_back_end()
    with torch.cuda.device(packed.get_device()) if packed.is_cuda else nullcontext():
        return _kitchen.decoded(layout_of(text), packed, dtype).contiguous()


_linear_operator = torch.library.custom_op(
    "loadquant::linear",
    _multiply,
    mutates_args=(),
    schema="(Tensor inputs, Tensor packed, Tensor? bias, str text) -> Tensor",
)
decode = torch.library.custom_op(
    "loadquant::decode", _decode, mutates_args=(), schema="(Tensor packed, str text, ScalarType dtype) -> Tensor"
)


@_linear_operator.register_fake
def _linear_shape(inputs: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, text: str) -> torch.Tensor:
    return inputs.new_empty((*inputs.shape[:-1], layout_of(text).shape[0]))


@decode.register_fake
def _decode_shape(packed: torch.Tensor, text: str, dtype: torch.dtype) -> torch.Tensor:
    return packed.new_empty(layout_of(text).shape, dtype=dtype)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    if inputs[1].is_inference():  # torch refuses to save a tensor that was created in inference mode.
        ctx.packed = inputs[1]
    else:
        ctx.save_for_backward(inputs[1])
    ctx.text, ctx.has_bias = inputs[3], inputs[2] is not None


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """Computes gradients as if the input had not been quantized (straight-through), for training a LoRA."""
    weight = decode(ctx.packed if hasattr(ctx, "packed") else ctx.saved_tensors[0], ctx.text, gradient.dtype)
    bias = gradient.reshape(-1, gradient.shape[-1]).sum(0) if ctx.has_bias else None
    return gradient @ weight, None, bias, None


_linear_operator.register_autograd(_backward, setup_context=_save_for_backward)
