"""A quantized layer's product, by comfy-kitchen's kernels. As one torch operator, it compiles and has a gradient."""

from __future__ import annotations

from typing import Any

import torch
from comfy_kitchen import tensor as kitchen

from ._layout import Layout, layout_of

# The kernels of these formats want their input in the same format. The others round it themselves.
# Each has the largest value that its tensor scale must bring the input under, if it has such a scale.
_INPUT_TOPS = {"float8_e4m3fn": 448.0, "nvfp4": 448.0 * 6, "mxfp8": None}


@torch.library.custom_op(
    "loadquant::linear", mutates_args=(), schema="(Tensor inputs, Tensor packed, Tensor? bias, str text) -> Tensor"
)
def linear(inputs: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, text: str) -> torch.Tensor:
    layout = layout_of(text)
    shape = (*inputs.shape[:-1], layout.shape[0])
    if inputs.numel() == 0:  # An expert that got no token.
        return inputs.new_empty(shape)
    rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    if layout.format == "convrot_w4a4" and rows.dtype == torch.float16 and not rows.is_cuda:
        rows = rows.float()  # Its portable product overflows F16 before it applies the weight's scale.
    weight = layout.wrap(packed, rows.dtype)
    if layout.format in _INPUT_TOPS and is_native(layout, inputs.device):
        rows = _quantized(rows, layout)
    product = torch.nn.functional.linear(rows, weight, bias)
    return product.to(inputs.dtype).reshape(shape).contiguous()


def is_native(layout: Layout, device: torch.device) -> bool:
    """Elsewhere the weight is decoded for each product, and rounding the input would only add error."""
    kind = kitchen.get_layout_class(layout.class_name)
    if device.type != "cuda" or not kind.supports_fast_matmul():
        return False
    # comfy-kitchen has asked only the first card.
    return bool(torch.cuda.get_device_capability(device) >= (kind.MIN_SM_VERSION or (0, 0)))


def _quantized(rows: torch.Tensor, layout: Layout) -> Any:
    top = _INPUT_TOPS[layout.format]
    # comfy-kitchen's own scale is 0 for an input of zeros, and gives NaN.
    scale = {} if top is None else {"scale": (rows.abs().amax().float() / top).clamp(min=1e-20)}
    return kitchen.QuantizedTensor.from_float(rows, layout.class_name, **scale)


@torch.library.custom_op(
    "loadquant::decode", mutates_args=(), schema="(Tensor packed, str text, ScalarType dtype) -> Tensor"
)
def decode(packed: torch.Tensor, text: str, dtype: torch.dtype) -> torch.Tensor:
    weight: torch.Tensor = layout_of(text).wrap(packed, dtype).dequantize()
    return weight.to(dtype).contiguous()


@linear.register_fake
def _linear_shape(inputs: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, text: str) -> torch.Tensor:
    return inputs.new_empty((*inputs.shape[:-1], layout_of(text).shape[0]))


@decode.register_fake
def _decode_shape(packed: torch.Tensor, text: str, dtype: torch.dtype) -> torch.Tensor:
    return packed.new_empty(layout_of(text).shape, dtype=dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.text, ctx.has_bias = inputs[3], inputs[2] is not None


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """As if the input had not been rounded, which is what a LoRA trains with."""
    weight = decode(ctx.saved_tensors[0], ctx.text, gradient.dtype)
    bias = gradient.reshape(-1, gradient.shape[-1]).sum(0) if ctx.has_bias else None
    return gradient @ weight, None, bias, None


linear.register_autograd(_backward, setup_context=_remember)
