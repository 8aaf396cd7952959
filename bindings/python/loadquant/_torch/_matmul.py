"""The computations of quantized layers, as custom torch operators that support compilation and gradients."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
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
        return inputs.new_empty((*inputs.shape[:-1], layout.rows))
    if inputs.dim() == 1:
        return _multiply(inputs[None], packed, bias, text)[0]
    output: torch.Tensor = _kitchen.multiply(inputs.contiguous(), layout.parts(packed), bias, layout)
    return (output if output.dtype is inputs.dtype else output.to(inputs.dtype)).contiguous()


def _not_a_view(output: torch.Tensor) -> torch.Tensor:
    """Models modify outputs in place, which autograd forbids for an operator's view. This copies nothing."""
    return torch.ops.aten._unsafe_view(output, output.shape)  # type: ignore[no-any-return]


def _on_device_of(packed: torch.Tensor) -> AbstractContextManager[Any]:
    if not packed.is_cuda:
        return nullcontext()
    _kitchen.choose_back_end()
    return torch.cuda.device(packed.get_device())


def _decode(packed: torch.Tensor, text: str, dtype: torch.dtype) -> torch.Tensor:
    """Returns the whole weight, in the shape that the unquantized layer had."""
    layout = layout_of(text)
    parts = layout.parts(packed)
    with _on_device_of(packed):
        if len(layout.shape) == 2:
            weight = _kitchen.decoded(layout, parts, dtype, layout.rows)
        else:
            matrices = (_kitchen.expert_of(parts, expert) for expert in range(layout.shape[0]))
            weight = torch.stack([_kitchen.decoded(layout, own, dtype, layout.rows) for own in matrices])
    return (weight.mT if layout.is_transposed else weight).contiguous().view(layout.weight_shape)


def _look_up(indices: torch.Tensor, packed: torch.Tensor, text: str, dtype: torch.dtype) -> torch.Tensor:
    layout = layout_of(text)
    if indices.numel() == 0:
        return packed.new_empty((*indices.shape, layout.width), dtype=dtype)
    with _on_device_of(packed):
        rows = _kitchen.decoded_rows(layout, layout.parts(packed), indices.reshape(-1))
    return _not_a_view(rows.to(dtype).contiguous().view(*indices.shape, layout.width))


def _multiply_experts(
    inputs: torch.Tensor, packed: torch.Tensor, counts: torch.Tensor, text: str, is_backward: bool
) -> torch.Tensor:
    """Multiplies the next `counts[e]` rows by expert `e`, or by its transpose. Any remaining rows give zeros."""
    layout, inputs, start = layout_of(text), inputs.contiguous(), 0
    parts, outputs = layout.parts(packed), _experts_output(inputs, packed, counts, text, is_backward)
    with _on_device_of(packed):
        for expert, count in enumerate(counts.tolist()):
            if count:
                own, rows = _kitchen.expert_of(parts, expert), inputs[start : start + count]
                outputs[start : start + count] = (
                    rows @ _kitchen.decoded(layout, own, rows.dtype, layout.rows)
                    if is_backward
                    else _kitchen.multiply(rows, own, None, layout)
                )
                start += count
    outputs[start:] = 0
    return outputs


def _experts_output(
    inputs: torch.Tensor, packed: torch.Tensor, counts: torch.Tensor, text: str, is_backward: bool
) -> torch.Tensor:
    return inputs.new_empty((inputs.shape[0], layout_of(text).width if is_backward else layout_of(text).rows))


_linear_operator = torch.library.custom_op(
    "loadquant::linear",
    lambda inputs, packed, bias, text: _not_a_view(_multiply(inputs, packed, bias, text)),
    mutates_args=(),
    schema="(Tensor inputs, Tensor packed, Tensor? bias, str text) -> Tensor",
)
decode = torch.library.custom_op(
    "loadquant::decode", _decode, mutates_args=(), schema="(Tensor packed, str text, ScalarType dtype) -> Tensor"
)
look_up = torch.library.custom_op(
    "loadquant::look_up",
    _look_up,
    mutates_args=(),
    schema="(Tensor indices, Tensor packed, str text, ScalarType dtype) -> Tensor",
)
experts = torch.library.custom_op(
    "loadquant::experts",
    _multiply_experts,
    mutates_args=(),
    schema="(Tensor inputs, Tensor packed, Tensor counts, str text, bool is_backward) -> Tensor",
)
experts.register_fake(_experts_output)


@look_up.register_fake
def _look_up_shape(indices: torch.Tensor, packed: torch.Tensor, text: str, dtype: torch.dtype) -> torch.Tensor:
    return packed.new_empty((*indices.shape, layout_of(text).width), dtype=dtype)


@_linear_operator.register_fake
def _linear_shape(inputs: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, text: str) -> torch.Tensor:
    return inputs.new_empty((*inputs.shape[:-1], layout_of(text).rows))


@decode.register_fake
def _decode_shape(packed: torch.Tensor, text: str, dtype: torch.dtype) -> torch.Tensor:
    return packed.new_empty(layout_of(text).weight_shape, dtype=dtype)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    if inputs[1].is_inference():  # torch refuses to save a tensor that was created in inference mode.
        ctx.packed = inputs[1]
    else:
        ctx.save_for_backward(inputs[1])
    ctx.text, ctx.has_bias = inputs[3], inputs[2] is not None


def _saved_weight(ctx: Any) -> Any:
    return ctx.packed if hasattr(ctx, "packed") else ctx.saved_tensors[0]


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """Computes gradients as if the input had not been quantized (straight-through), for training a LoRA."""
    weight = decode(_saved_weight(ctx), ctx.text, gradient.dtype)
    bias = gradient.reshape(-1, gradient.shape[-1]).sum(0) if ctx.has_bias else None
    return gradient @ (weight.T if layout_of(ctx.text).is_transposed else weight), None, bias, None


def _save_experts(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _save_for_backward(ctx, inputs, output)
    ctx.counts, ctx.is_backward = inputs[2], inputs[4]


def _experts_backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return experts(gradient, _saved_weight(ctx), ctx.counts, ctx.text, not ctx.is_backward), None, None, None, None


_linear_operator.register_autograd(_backward, setup_context=_save_for_backward)
experts.register_autograd(_experts_backward, setup_context=_save_experts)
