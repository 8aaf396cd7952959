"""Packs a quantized weight and its scales into a single int8 tensor.

Code for offloading, sharding and saving handles plain tensors, and only casts floating-point ones.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import torch

VERSION = 1
# Each part starts at a multiple of this, as a GPU's kernels expect of a tensor.
ALIGNMENT = 256
# The part with a smoothed layer's factors. The weight is the stored matrix with each column multiplied by its factor.
FACTORS = "pre_quant_scale"


def allocate(parts: Mapping[str, torch.Tensor], device: object) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """Allocates one buffer for tensors like `parts`. Returns the buffer and a view for each part to encode into."""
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
    """Returns whether a tensor is packed. The marker and input scale are not: inputs are scaled dynamically."""
    name = key.rpartition(".")[2]
    return name.startswith("weight") or name == FACTORS


def describe(parts: Mapping[str, torch.Tensor], marker: torch.Tensor, shape: tuple[int, ...], **view: object) -> str:
    """Returns the JSON that describes a `Layout`. Saved models store this text; see docs/modules.md."""
    listed = [[key.rpartition(".")[2], str(it.dtype).removeprefix("torch."), it.shape] for key, it in parts.items()]
    fields = json.loads(bytes(marker.tolist()))
    return json.dumps({"version": VERSION, "shape": shape, "marker": fields, "parts": listed, **view})


class Layout:
    """A parsed result of `describe`."""

    def __init__(self, text: str) -> None:
        fields = json.loads(text)
        if fields["version"] != VERSION:
            raise ValueError(f"layout version {fields['version']} is not supported. Upgrade loadquant")
        self.marker: dict[str, Any] = fields["marker"]
        self.shape: tuple[int, ...] = tuple(fields["shape"])  # [out, in], or [experts, out, in].
        self.rows, self.width = self.shape[-2:]
        # The module's own weight is these values, transposed if this flag is set, and then reshaped.
        self.is_transposed = bool(fields.get("transposed"))
        self.weight_shape: tuple[int, ...] = tuple(fields.get("weight_shape", self.shape))
        self.byte_len = 0
        # Each part's name, dtype, shape and offset in bytes.
        self.stored_parts: list[tuple[str, torch.dtype, list[int], int]] = []
        for name, dtype_name, sizes in fields["parts"]:
            dtype = getattr(torch, dtype_name)
            self.stored_parts.append((name, dtype, sizes, self.byte_len))
            self.byte_len += _padded(dtype.itemsize * math.prod(sizes))
