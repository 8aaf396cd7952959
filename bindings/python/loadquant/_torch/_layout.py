"""How one quantized weight lies in a single tensor of bytes, and the comfy-kitchen tensor that reads it.

Offloading, sharding and saving code knows plain tensors, and casts only floats. So a layer keeps one of int8.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from comfy_kitchen import tensor as kitchen

from .._errors import ErrorCode, LoadquantError

VERSION = 1
# Each part starts at a multiple of this, as a GPU's kernels expect of a tensor.
ALIGNMENT = 256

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


def allocate(parts: Mapping[str, torch.Tensor], device: object) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Room for tensors like `parts`, and a view of each. A layer is encoded straight into it."""
    length = sum(_padded(part.nbytes) for part in parts.values())
    packed, views, start = torch.empty(length, dtype=torch.int8, device=device), {}, 0  # type: ignore[call-overload]
    for key, part in parts.items():
        views[key] = packed[start : start + part.nbytes].view(part.dtype).view(part.shape)
        packed[start + part.nbytes : start + _padded(part.nbytes)] = 0
        start += _padded(part.nbytes)
    return packed, views


def _padded(size: int) -> int:
    return size + -size % ALIGNMENT


def is_part(key: str) -> bool:
    """A layer's marker is none, and nor is its input scale: each input gets its own."""
    return key.rpartition(".")[2].startswith("weight")


def describe(parts: Mapping[str, torch.Tensor], marker: torch.Tensor, shape: tuple[int, ...]) -> str:
    """The text of a `Layout`. Saved models hold it."""
    listed = [[key.rpartition(".")[2], str(it.dtype).removeprefix("torch."), it.shape] for key, it in parts.items()]
    fields = json.loads(bytes(marker.tolist()))
    return json.dumps({"version": VERSION, "shape": shape, "marker": fields, "parts": listed})


class Layout:
    def __init__(self, text: str) -> None:
        fields = json.loads(text)
        if fields["version"] != VERSION:
            raise ValueError(f"it has version {fields['version']}; upgrade loadquant")
        self.format: str = fields["marker"]["format"]
        self.shape: tuple[int, ...] = tuple(fields["shape"])
        self.class_name = _CLASSES[self.format]
        self.byte_len = 0
        self.settings = {key: value for key, value in fields["marker"].items() if key in _MARKER_FIELDS}
        # Each part's name, dtype, shape, strides and offset in elements.
        self._parts: list[tuple[str, torch.dtype, list[int], tuple[int, ...], int]] = []
        names = {"weight": "codes", **(_NVFP4_FIELDS if self.format == "nvfp4" else _FIELDS)}
        for name, stored, sizes in fields["parts"]:
            dtype = getattr(torch, stored)
            if names[name] == "scale" and self.format == "mxfp8":
                dtype = torch.float8_e8m0fnu
            elif names[name] == "scale" and dtype == torch.uint8:
                dtype = torch.float8_e4m3fn
            strides = tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
            self._parts.append((names[name], dtype, sizes, strides, self.byte_len // dtype.itemsize))
            self.byte_len += _padded(dtype.itemsize * math.prod(sizes))

    def parts(self, packed: torch.Tensor) -> dict[str, torch.Tensor]:
        """Views of the `codes`, and of the rest under comfy-kitchen's names.

        They are made for each product, since kept ones would hold the memory of a layer that is offloaded.
        """
        start = packed.storage_offset()
        return {
            name: (packed if dtype is torch.int8 else packed.view(dtype)).as_strided(
                sizes, strides, start // dtype.itemsize + offset
            )
            for name, dtype, sizes, strides, offset in self._parts
        }

    def wrap(self, packed: torch.Tensor, dtype: torch.dtype) -> Any:
        """comfy-kitchen's tensor, over the same memory."""
        parts = self.parts(packed)
        codes, params = parts.pop("codes"), kitchen.get_layout_class(self.class_name).Params
        settings = {"orig_dtype": dtype, "orig_shape": self.shape, **self.settings}
        return kitchen.QuantizedTensor(codes, self.class_name, params(**parts, **settings))


@cache
def layout_of(text: str) -> Layout:
    try:
        return Layout(text)
    except (ValueError, KeyError, TypeError, AttributeError) as cause:
        raise LoadquantError(f"a layer's layout cannot be read: {cause!r}", ErrorCode.INVALID_FILE) from None
