"""Every use of comfy-kitchen: the class and the kernel that it has for each layout, and the choice of its back end."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import comfy_kitchen
import torch
from comfy_kitchen import tensor as kitchen

from .._api import probe
from .._errors import ErrorCode, LoadquantError
from ._layout import Layout

# A marker's format, and the layout class for it.
_CLASSES = {
    "float8_e4m3fn": "TensorCoreFP8Layout",
    "float8_e5m2": "TensorCoreFP8Layout",
    "mxfp8": "TensorCoreMXFP8Layout",
    "nvfp4": "TensorCoreNVFP4Layout",
    "int8_tensorwise": "TensorWiseINT8Layout",
    "convrot_w4a4": "TensorCoreConvRotW4A4Layout",
    **dict.fromkeys(["w6a8_int8", "w5a8_int8", "asym_w4a8_int8", "w3a8_int8"], "AsymW4A8Int8Layout"),
}
# A part's name, and its field in that class's `Params`.
_FIELDS = {
    "weight_scale": "scale",
    "weight_s_rel": "scale",
    "weight_s_channel": "s_channel",
    "weight_codebook": "codebook",
}
_NVFP4_FIELDS = {"weight_scale": "block_scale", "weight_scale_2": "scale"}
_MARKER_FIELDS = ("convrot", "convrot_groupsize", "group_size")
# comfy-kitchen's CUDA kernels are built for this version, which NVIDIA's drivers support from 580.
_KITCHENS_CUDA = 13
# The kernels of these formats want their input in the same format. The others round it themselves.
# Each has the largest value that its tensor scale must bring the input under, if it has such a scale.
_INPUT_TOPS = {"float8_e4m3fn": 448.0, "nvfp4": 448.0 * 6, "mxfp8": None}


class KitchenLayout(Layout):
    """A layout in comfy-kitchen's terms."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.format: str = self.marker["format"]
        self.class_name = _CLASSES[self.format]
        self.settings = {key: value for key, value in self.marker.items() if key in _MARKER_FIELDS}
        # Each part's name, dtype, shape, strides and offset in elements.
        self._views: list[tuple[str, torch.dtype, list[int], tuple[int, ...], int]] = []
        names = {"weight": "codes", **(_NVFP4_FIELDS if self.format == "nvfp4" else _FIELDS)}
        for name, dtype, sizes, offset in self.stored_parts:
            if names[name] == "scale" and self.format == "mxfp8":
                dtype = torch.float8_e8m0fnu
            elif names[name] == "scale" and dtype == torch.uint8:
                dtype = torch.float8_e4m3fn
            strides = tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
            self._views.append((names[name], dtype, sizes, strides, offset // dtype.itemsize))

    def parts(self, packed: torch.Tensor) -> dict[str, torch.Tensor]:
        """Views of the `codes`, and of the rest under comfy-kitchen's names.

        They are made for each product, since kept ones would hold the memory of a layer that is offloaded.
        """
        start, typed, parts = packed.storage_offset(), packed, {}
        for name, dtype, sizes, strides, offset in self._views:
            if typed.dtype is not dtype:
                typed = packed.view(dtype)
            parts[name] = typed.as_strided(sizes, strides, start // dtype.itemsize + offset)
        return parts

    def wrap(self, packed: torch.Tensor, dtype: torch.dtype) -> Any:
        """comfy-kitchen's tensor, over the same memory."""
        parts = self.parts(packed)
        codes, params = parts.pop("codes"), kitchen.get_layout_class(self.class_name).Params
        settings = {"orig_dtype": dtype, "orig_shape": self.shape, **self.settings}
        return kitchen.QuantizedTensor(codes, self.class_name, params(**parts, **settings))


@cache
def layout_of(text: str) -> KitchenLayout:
    try:
        return KitchenLayout(text)
    except (ValueError, KeyError, TypeError, AttributeError) as cause:
        raise LoadquantError(f"a layer's layout cannot be read: {cause!r}", ErrorCode.INVALID_FILE) from None


def multiply(rows: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, layout: KitchenLayout) -> Any:
    return _PRODUCTS.get(layout.class_name, _float_product)(rows, packed, bias, layout)


def _int8_product(rows: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, layout: KitchenLayout) -> Any:
    parts = layout.parts(packed)
    return comfy_kitchen.int8_linear(rows, parts["codes"], parts["scale"], bias, rows.dtype, **layout.settings)


def _grouped_product(rows: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, layout: KitchenLayout) -> Any:
    parts = layout.parts(packed)
    weight = parts["codes"], parts["scale"], parts["s_channel"], parts.get("codebook")
    return comfy_kitchen.w4a8_int8_linear(rows, *weight, bias=bias, out_dtype=rows.dtype, **layout.settings)


def _int4_product(rows: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, layout: KitchenLayout) -> Any:
    if rows.dtype == torch.float16 and not (rows.is_cuda and comfy_kitchen.registry.is_available("cuda")):
        rows = rows.float()  # Its portable product overflows F16 before it applies the weight's scale.
    parts = layout.parts(packed)
    return comfy_kitchen.convrot_w4a4_linear(rows, parts["codes"], parts["scale"], bias, **layout.settings)


def _float_product(rows: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, layout: KitchenLayout) -> Any:
    if layout.format not in _INPUT_TOPS or not is_native(layout, rows.device):
        return torch.nn.functional.linear(rows, decoded(layout, packed, rows.dtype), bias)
    if rows.dtype == torch.float16:  # For a shape that its kernel cannot take, comfy-kitchen decodes in this dtype.
        rows, bias = rows.bfloat16(), None if bias is None else bias.bfloat16()
    matrix = _quantized(rows.view(-1, rows.shape[-1]), layout)
    return torch.nn.functional.linear(matrix, layout.wrap(packed, rows.dtype), bias).reshape(*rows.shape[:-1], -1)


_PRODUCTS = {
    "TensorWiseINT8Layout": _int8_product,
    "AsymW4A8Int8Layout": _grouped_product,
    "TensorCoreConvRotW4A4Layout": _int4_product,
}


def decoded(layout: KitchenLayout, packed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # comfy-kitchen may cast a scale to the dtype that it decodes to, and a small scale underflows F16.
    weight: torch.Tensor = _dequantize(layout, packed, torch.float32 if dtype == torch.float16 else dtype)
    return weight if weight.dtype is dtype else weight.to(dtype)


def _dequantize(layout: KitchenLayout, packed: torch.Tensor, dtype: torch.dtype) -> Any:
    """Formats that may be decoded in every forward call avoid `wrap`, because a `QuantizedTensor` is slow to build."""
    if layout.class_name in _PRODUCTS:
        return layout.wrap(packed, dtype).dequantize()
    parts = layout.parts(packed)
    if layout.format == "nvfp4":
        weight = comfy_kitchen.dequantize_nvfp4(parts["codes"], parts["scale"], parts["block_scale"], dtype)
    elif layout.format == "mxfp8":
        weight = comfy_kitchen.dequantize_mxfp8(parts["codes"], parts["scale"], dtype)
    else:
        weight = comfy_kitchen.dequantize_per_tensor_fp8(parts["codes"], parts["scale"], dtype)
    # The block formats are stored with padding.
    return weight if weight.shape == layout.shape else weight[: layout.shape[0], : layout.shape[1]]


@cache
def choose_back_end() -> None:
    """comfy-kitchen would use its CUDA kernels even with a driver that cannot run them. It has other back ends."""
    version = probe().driver or torch.version.cuda
    if version and int(version.partition(".")[0]) < _KITCHENS_CUDA:
        comfy_kitchen.registry.disable("cuda")


def back_ends() -> list[str]:
    return sorted(filter(comfy_kitchen.registry.is_available, comfy_kitchen.registry.list_backends()))


@cache
def is_native(layout: KitchenLayout, device: torch.device) -> bool:
    """Elsewhere the weight is decoded for each product, and rounding the input would only add error."""
    kind = kitchen.get_layout_class(layout.class_name)
    if device.type != "cuda" or not kind.supports_fast_matmul():
        return False
    # comfy-kitchen has asked only the first card.
    return bool(torch.cuda.get_device_capability(device) >= (kind.MIN_SM_VERSION or (0, 0)))


def _quantized(rows: torch.Tensor, layout: KitchenLayout) -> Any:
    top = _INPUT_TOPS[layout.format]
    # comfy-kitchen's own scale is 0 for an input of zeros, and gives NaN.
    scale = {} if top is None else {"scale": (rows.abs().amax().float() / top).clamp(min=1e-20)}
    return kitchen.QuantizedTensor.from_float(rows, layout.class_name, **scale)
