"""A quantized layer's product, by comfy-kitchen's kernels. As one torch operator, it compiles and has a gradient."""

from __future__ import annotations

from contextlib import nullcontext
from functools import cache
from typing import Any

import comfy_kitchen
import torch
from comfy_kitchen import tensor as kitchen

from .._api import probe
from ._layout import Layout, layout_of

# comfy-kitchen's CUDA kernels are built for this version, which NVIDIA's drivers support from 580.
_KITCHENS_CUDA = 13
# The kernels of these formats want their input in the same format. The others round it themselves.
# Each has the largest value that its tensor scale must bring the input under, if it has such a scale.
_INPUT_TOPS = {"float8_e4m3fn": 448.0, "nvfp4": 448.0 * 6, "mxfp8": None}


def linear(inputs: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, text: str) -> torch.Tensor:
    """Calling the operator takes longer than a GPU's product for one token, so plain inference goes around it."""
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
    product: torch.Tensor = (_linear_operator if needs_operator else _multiply)(inputs, packed, bias, text)
    return product


def _multiply(inputs: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, text: str) -> torch.Tensor:
    if packed.is_cuda:
        choose_back_end()
        if packed.get_device() != torch.cuda.current_device():  # comfy-kitchen's kernels run on the current one.
            with torch.cuda.device(packed.get_device()):
                return _multiply(inputs, packed, bias, text)
    layout = layout_of(text)
    if inputs.numel() == 0:  # An expert that got no token.
        return inputs.new_empty((*inputs.shape[:-1], layout.shape[0]))
    if inputs.dim() == 1:
        return _multiply(inputs[None], packed, bias, text)[0]
    product: torch.Tensor = _PRODUCTS.get(layout.class_name, _float_product)(inputs.contiguous(), packed, bias, layout)
    return (product if product.dtype is inputs.dtype else product.to(inputs.dtype)).contiguous()


def _int8_product(rows: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, layout: Layout) -> Any:
    parts = layout.parts(packed)
    return comfy_kitchen.int8_linear(rows, parts["codes"], parts["scale"], bias, rows.dtype, **layout.settings)


def _grouped_product(rows: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, layout: Layout) -> Any:
    parts = layout.parts(packed)
    weight = parts["codes"], parts["scale"], parts["s_channel"], parts.get("codebook")
    return comfy_kitchen.w4a8_int8_linear(rows, *weight, bias=bias, out_dtype=rows.dtype, **layout.settings)


def _int4_product(rows: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, layout: Layout) -> Any:
    if rows.dtype == torch.float16 and not (rows.is_cuda and comfy_kitchen.registry.is_available("cuda")):
        rows = rows.float()  # Its portable product overflows F16 before it applies the weight's scale.
    parts = layout.parts(packed)
    return comfy_kitchen.convrot_w4a4_linear(rows, parts["codes"], parts["scale"], bias, **layout.settings)


def _float_product(rows: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, layout: Layout) -> Any:
    if layout.format not in _INPUT_TOPS or not is_native(layout, rows.device):
        return torch.nn.functional.linear(rows, _decoded(layout, packed, rows.dtype), bias)
    if rows.dtype == torch.float16:  # For a shape that its kernel cannot take, comfy-kitchen decodes in this dtype.
        rows, bias = rows.bfloat16(), None if bias is None else bias.bfloat16()
    matrix = _quantized(rows.view(-1, rows.shape[-1]), layout)
    return torch.nn.functional.linear(matrix, layout.wrap(packed, rows.dtype), bias).reshape(*rows.shape[:-1], -1)


_PRODUCTS = {
    "TensorWiseINT8Layout": _int8_product,
    "AsymW4A8Int8Layout": _grouped_product,
    "TensorCoreConvRotW4A4Layout": _int4_product,
}


def _decoded(layout: Layout, packed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # comfy-kitchen may cast a scale to the dtype that it decodes to, and a small scale underflows F16.
    weight: torch.Tensor = layout.wrap(packed, torch.float32 if dtype == torch.float16 else dtype).dequantize()
    return weight.to(dtype)


@cache
def choose_back_end() -> None:
    """comfy-kitchen would use its CUDA kernels even with a driver that cannot run them. It has other back ends."""
    version = probe().driver or torch.version.cuda
    if version and int(version.partition(".")[0]) < _KITCHENS_CUDA:
        comfy_kitchen.registry.disable("cuda")


@cache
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


def _decode(packed: torch.Tensor, text: str, dtype: torch.dtype) -> torch.Tensor:
    if packed.is_cuda:
        choose_back_end()
    with torch.cuda.device(packed.get_device()) if packed.is_cuda else nullcontext():
        return _decoded(layout_of(text), packed, dtype).contiguous()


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


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    if inputs[1].is_inference():  # It was loaded or moved in inference mode, and torch would refuse to save it.
        ctx.packed = inputs[1]
    else:
        ctx.save_for_backward(inputs[1])
    ctx.text, ctx.has_bias = inputs[3], inputs[2] is not None


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """As if the input had not been rounded, which is what a LoRA trains with."""
    weight = decode(ctx.packed if hasattr(ctx, "packed") else ctx.saved_tensors[0], ctx.text, gradient.dtype)
    bias = gradient.reshape(-1, gradient.shape[-1]).sum(0) if ctx.has_bias else None
    return gradient @ weight, None, bias, None


_linear_operator.register_autograd(_backward, setup_context=_remember)
