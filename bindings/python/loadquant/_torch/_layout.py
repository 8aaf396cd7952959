"""How one quantized weight lies in a single tensor of bytes.

Offloading, sharding and saving code knows plain tensors, and casts only floats. So a layer keeps one of int8.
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
    """Reads the text that `describe` makes."""

    def __init__(self, text: str) -> None:
        fields = json.loads(text)
        if fields["version"] != VERSION:
            raise ValueError(f"it has version {fields['version']}; upgrade loadquant")
        self.marker: dict[str, Any] = fields["marker"]
        self.shape: tuple[int, ...] = tuple(fields["shape"])
        self.byte_len = 0
        # Each part's name, dtype, shape and offset in bytes.
        self.stored_parts: list[tuple[str, torch.dtype, list[int], int]] = []
        for name, dtype_name, sizes in fields["parts"]:
            dtype = getattr(torch, dtype_name)
            self.stored_parts.append((name, dtype, sizes, self.byte_len))
            self.byte_len += _padded(dtype.itemsize * math.prod(sizes))
