"""Multiplies 16-bit weights in F32 on a CPU, which on most CPUs is several times faster."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

SHORT_FLOATS = torch.bfloat16, torch.float16
VALUES_AT_ONCE = 1 << 20  # A weight is widened in parts that fit in the cache.
_PRODUCTS = {torch.addmm, functional.linear, functional.scaled_dot_product_attention}
_PRODUCTS |= {functional.conv1d, functional.conv2d, functional.conv3d}


class ProductsInFloat32(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_product = function in _PRODUCTS and len(args) > 1 and "out" not in kwargs
        if not is_product or not all(map(_is_short_float_on_cpu, args[:2])):
            return function(*args, **kwargs)
        if function is functional.linear and args[1].ndim == 2:
            return _Linear.apply(*[*args, kwargs.get("bias")][:3])
        return function(*map(_widen, args), **{name: _widen(it) for name, it in kwargs.items()}).to(args[0].dtype)


def _widen(value: object) -> object:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in SHORT_FLOATS else value


def _is_short_float_on_cpu(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
    return is_dense and tensor.is_cpu and tensor.dtype in SHORT_FLOATS


class _Linear(torch.autograd.Function):
    """Keeps no F32 copy of the weight for the backward pass, and gives only the input a gradient."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.parts, wide = weight.split(max(1, VALUES_AT_ONCE // max(1, weight.shape[1]))), inputs.float()  # type: ignore[no-untyped-call]
        outputs = torch.cat([functional.linear(wide, part.float()) for part in ctx.parts], dim=-1)
        return (outputs if bias is None else outputs + bias).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[torch.Tensor, None, None]:
        shares = gradient.split([len(part) for part in ctx.parts], dim=-1)
        total: Any = sum(share.float() @ part.float() for share, part in zip(shares, ctx.parts))
        return total.to(gradient.dtype), None, None
