"""comfy-kitchen's class and kernel for each layout, and the choice of its backend."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import comfy_kitchen
import torch
from comfy_kitchen import tensor as kitchen

from .._api import probe
from .._errors import ErrorCode, LoadquantError
from . import _svdquant
from ._layout import FACTORS, Layout

# Maps the format in a layer's marker to comfy-kitchen's layout class.
_CLASSES = {
    "float8_e4m3fn": "TensorCoreFP8Layout",
    "float8_e5m2": "TensorCoreFP8Layout",
    "mxfp8": "TensorCoreMXFP8Layout",
    "nvfp4": "TensorCoreNVFP4Layout",
    "int8_tensorwise": "TensorWiseINT8Layout",
    "convrot_w4a4": "TensorCoreConvRotW4A4Layout",
    "svdquant_w4a4": "TensorCoreSVDQuantW4A4Layout",
    **dict.fromkeys(["w6a8_int8", "w5a8_int8", "asym_w4a8_int8", "w3a8_int8"], "AsymW4A8Int8Layout"),
}
# Maps the name of a stored tensor to its field in the layout class's `Params`.
_FIELDS = {
    **{f"weight_{name}": name for name in _svdquant.FIELDS},
    "weight_scale": "scale",
    "weight_s_rel": "scale",
    "weight_s_channel": "s_channel",
    "weight_codebook": "codebook",
}
_NVFP4_FIELDS = {"weight_scale": "block_scale", "weight_scale_2": "scale"}
_MARKER_FIELDS = ("convrot", "convrot_groupsize", "group_size")
# comfy-kitchen's CUDA kernels are built for this version, which NVIDIA's drivers support from 580.
_REQUIRED_CUDA = 13
# The kernels of these formats need an input that is quantized to the same format; the others quantize it themselves.
# Each value is the maximum magnitude after the per-tensor scale, or None if the format has no such scale.
_INPUT_MAXIMUMS = {"float8_e4m3fn": 448.0, "nvfp4": 448.0 * 6, "mxfp8": None}
# These formats store their block scales in tiles of 128 rows, under the given name.
_SWIZZLED_SCALES = {"nvfp4": "block_scale", "mxfp8": "scale"}
# The INT8 matmul of a GPU requires the number of rows to be a multiple of this.
_ROW_MULTIPLE = 4

# One matrix: its `codes` and its scales, under comfy-kitchen's names, and any smoothing factors.
Parts = dict[str, torch.Tensor]


class KitchenLayout(Layout):
    """A layout in comfy-kitchen's terms."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.format: str = self.marker["format"]
        self.class_name = _CLASSES[self.format]
        self.settings = {key: value for key, value in self.marker.items() if key in _MARKER_FIELDS}
        # Each part's name, dtype, shape, strides and offset in elements.
        self._views: list[tuple[str, torch.dtype, list[int], tuple[int, ...], int]] = []
        names = {"weight": "codes", FACTORS: FACTORS, **(_NVFP4_FIELDS if self.format == "nvfp4" else _FIELDS)}
        for name, dtype, sizes, offset in self.stored_parts:
            if names[name] == "scale" and self.format == "mxfp8":
                dtype = torch.float8_e8m0fnu
            elif names[name] == "scale" and dtype == torch.uint8:
                dtype = torch.float8_e4m3fn
            strides = tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
            self._views.append((names[name], dtype, sizes, strides, offset // dtype.itemsize))

    def parts(self, packed: torch.Tensor) -> Parts:
        """Returns views of the parts. Those of stacked experts have a leading dimension for the expert.

        The views are not cached, because they would keep the memory of an offloaded layer alive.
        """
        start, typed, parts = packed.storage_offset(), packed, {}
        for name, dtype, sizes, strides, offset in self._views:
            if typed.dtype is not dtype:
                typed = packed.view(dtype)
            parts[name] = typed.as_strided(sizes, strides, start // dtype.itemsize + offset)
        return parts

    def wrap(self, parts: Parts, dtype: torch.dtype, rows: int) -> Any:
        """Returns a comfy-kitchen `QuantizedTensor` that shares the memory of `parts`."""
        scales = {name: part for name, part in parts.items() if name != "codes"}
        params = kitchen.get_layout_class(self.class_name).Params
        settings = {"orig_dtype": dtype, "orig_shape": (rows, self.width), **self.settings}
        return kitchen.QuantizedTensor(parts["codes"], self.class_name, params(**scales, **settings))


@cache
def layout_of(text: str) -> KitchenLayout:
    try:
        return KitchenLayout(text)
    except (ValueError, KeyError, TypeError, AttributeError) as cause:
        raise LoadquantError(f"cannot read the layout of a saved layer: {cause!r}", ErrorCode.INVALID_FILE) from None


def expert_of(parts: Parts, expert: int) -> Parts:
    """Returns one expert's matrix. A part is copied if a GPU's kernel could not read it at its address."""
    own = {name: part[expert] for name, part in parts.items()}
    return {name: part.clone() if part.data_ptr() % 16 else part for name, part in own.items()}


def _map_rows(parts: Parts, select: Callable[[torch.Tensor], torch.Tensor]) -> Parts:
    """Applies `select` to each part that has an entry for each row."""
    return {
        name: part if name in ("codebook", FACTORS) or part.ndim == 0 else select(part) for name, part in parts.items()
    }


def _without_factors(parts: Parts) -> tuple[Parts, torch.Tensor | None]:
    """Returns the parts that comfy-kitchen knows, and the smoothing factors if there are any."""
    if FACTORS not in parts:
        return parts, None
    return {name: part for name, part in parts.items() if name != FACTORS}, parts[FACTORS]


def multiply(rows: torch.Tensor, parts: Parts, bias: torch.Tensor | None, layout: KitchenLayout) -> Any:
    parts, factors = _without_factors(parts)
    if factors is not None:
        rows = rows * factors.to(rows.dtype)
    matmul = _MATMULS.get(layout.class_name, _float_matmul)
    extra = layout.rows % _ROW_MULTIPLE
    if not extra or matmul not in (_int8_matmul, _grouped_matmul):
        return matmul(rows, parts, bias, layout)
    # Many vocabularies have such a size. The last rows are dequantized, and the kernel multiplies the others.
    split = layout.rows - extra
    outputs = [rows @ decoded(layout, _map_rows(parts, lambda part: part[split:].clone()), rows.dtype, extra).T]
    if split:
        outputs.insert(0, matmul(rows, _map_rows(parts, lambda part: part[:split]), None, layout))
    return torch.cat(outputs, dim=-1) if bias is None else torch.cat(outputs, dim=-1).add_(bias)


def _int8_matmul(rows: torch.Tensor, parts: Parts, bias: torch.Tensor | None, layout: KitchenLayout) -> Any:
    return comfy_kitchen.int8_linear(rows, parts["codes"], parts["scale"], bias, rows.dtype, **layout.settings)


def _grouped_matmul(rows: torch.Tensor, parts: Parts, bias: torch.Tensor | None, layout: KitchenLayout) -> Any:
    weight = parts["codes"], parts["scale"], parts["s_channel"], parts.get("codebook")
    return comfy_kitchen.w4a8_int8_linear(rows, *weight, bias=bias, out_dtype=rows.dtype, **layout.settings)


def _int4_matmul(rows: torch.Tensor, parts: Parts, bias: torch.Tensor | None, layout: KitchenLayout) -> Any:
    if rows.dtype == torch.float16 and not (rows.is_cuda and comfy_kitchen.registry.is_available("cuda")):
        rows = rows.float()  # The fallback kernel overflows float16 before it applies the weight's scale.
    return comfy_kitchen.convrot_w4a4_linear(rows, parts["codes"], parts["scale"], bias, **layout.settings)


def _svdquant_matmul(rows: torch.Tensor, parts: Parts, bias: torch.Tensor | None, layout: KitchenLayout) -> Any:
    return _svdquant.multiply(rows, parts, bias)


def _float_matmul(rows: torch.Tensor, parts: Parts, bias: torch.Tensor | None, layout: KitchenLayout) -> Any:
    if layout.format not in _INPUT_MAXIMUMS or not is_native(layout, rows.device):
        return torch.nn.functional.linear(rows, decoded(layout, parts, rows.dtype, layout.rows), bias)
    if rows.dtype == torch.float16:  # For unsupported shapes, comfy-kitchen dequantizes in the input's dtype.
        rows, bias = rows.bfloat16(), None if bias is None else bias.bfloat16()
    matrix = _quantized(rows.view(-1, rows.shape[-1]), layout)
    weight = layout.wrap(parts, rows.dtype, layout.rows)
    return torch.nn.functional.linear(matrix, weight, bias).reshape(*rows.shape[:-1], -1)


_MATMULS = {
    "TensorWiseINT8Layout": _int8_matmul,
    "AsymW4A8Int8Layout": _grouped_matmul,
    "TensorCoreConvRotW4A4Layout": _int4_matmul,
    "TensorCoreSVDQuantW4A4Layout": _svdquant_matmul,
}


def decoded_rows(layout: KitchenLayout, parts: Parts, indices: torch.Tensor) -> torch.Tensor:
    """Dequantizes only the rows at `indices`, to float32."""
    count, swizzled = len(indices), _SWIZZLED_SCALES.get(layout.format)
    if swizzled:
        indices = torch.nn.functional.pad(indices, (0, -count % 128))

    def gather(part: torch.Tensor) -> torch.Tensor:
        plain = part.view(torch.uint8) if part.element_size() == 1 else part  # Few operators support FP8.
        return plain[: layout.rows].index_select(0, indices).view(part.dtype)

    chosen = _map_rows({name: part for name, part in parts.items() if name != swizzled}, gather)
    if swizzled:
        # Within a tile of 128 rows by 4 scales, the order is row % 32, then row // 32, then the scale.
        scales = parts[swizzled]
        tiles = scales.view(torch.uint8).view(len(scales) // 128, -1, 32, 4, 4)
        rows = tiles[indices // 128, :, indices % 32, indices % 128 // 32]
        tiles = rows.view(len(indices) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4)
        chosen[swizzled] = tiles.reshape(len(indices), -1).view(scales.dtype)
    return decoded(layout, chosen, torch.float32, count)


def decoded(layout: KitchenLayout, parts: Parts, dtype: torch.dtype, rows: int) -> torch.Tensor:
    parts, factors = _without_factors(parts)
    # comfy-kitchen may cast a scale to the dtype that it decodes to, and a small scale underflows F16.
    weight: torch.Tensor = _dequantize(layout, parts, torch.float32 if dtype == torch.float16 else dtype, rows)
    if factors is not None:
        weight = weight * factors.to(weight.dtype)
    return weight if weight.dtype is dtype else weight.to(dtype)


def _dequantize(layout: KitchenLayout, parts: Parts, dtype: torch.dtype, rows: int) -> Any:
    """Formats that may be decoded in every forward call avoid `wrap`, because a `QuantizedTensor` is slow to build."""
    if layout.format == "svdquant_w4a4":
        return _svdquant.dequantize(parts, dtype)
    if layout.class_name in _MATMULS:
        return layout.wrap(parts, dtype, rows).dequantize()
    if layout.format == "nvfp4":
        weight = comfy_kitchen.dequantize_nvfp4(parts["codes"], parts["scale"], parts["block_scale"], dtype)
    elif layout.format == "mxfp8":
        weight = comfy_kitchen.dequantize_mxfp8(parts["codes"], parts["scale"], dtype)
    else:
        weight = comfy_kitchen.dequantize_per_tensor_fp8(parts["codes"], parts["scale"], dtype)
    # The block formats are stored with padding.
    return weight if weight.shape == (rows, layout.width) else weight[:rows, : layout.width]


@cache
def choose_back_end() -> None:
    """Disables comfy-kitchen's CUDA backend if the driver is too old for it. comfy-kitchen does not check this."""
    version = probe().driver or torch.version.cuda
    if version and int(version.partition(".")[0]) < _REQUIRED_CUDA:
        comfy_kitchen.registry.disable("cuda")


def back_ends() -> list[str]:
    return sorted(filter(comfy_kitchen.registry.is_available, comfy_kitchen.registry.list_backends()))


@cache
def is_native(layout: KitchenLayout, device: torch.device) -> bool:
    """Returns whether `device` has a kernel for `layout`. If not, quantizing the input would only add error."""
    kind = kitchen.get_layout_class(layout.class_name)
    if device.type != "cuda" or not kind.supports_fast_matmul():
        return False
    # comfy-kitchen only checks the first GPU.
    return bool(torch.cuda.get_device_capability(device) >= (kind.MIN_SM_VERSION or (0, 0)))


def _quantized(rows: torch.Tensor, layout: KitchenLayout) -> Any:
    maximum = _INPUT_MAXIMUMS[layout.format]
    # comfy-kitchen's default scale is 0 for an all-zero input, which produces NaN.
    scale = {} if maximum is None else {"scale": (rows.abs().amax().float() / maximum).clamp(min=1e-20)}
    return kitchen.QuantizedTensor.from_float(rows, layout.class_name, **scale)
