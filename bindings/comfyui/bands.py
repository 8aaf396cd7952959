"""Adds ordinary LoRAs to a weight a band of rows at a time, so that no copy of their whole product is made."""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from .parts import Factors, Slice

CPU = torch.device("cpu")
BAND_VALUES = 8 << 20


class Product(NamedTuple):
    """A LoRA's factors, and the rows and columns of a weight that they change."""

    factors: Factors
    rows: range
    columns: slice

    @classmethod
    def on(cls, weight: torch.Tensor, factors: Factors, offset: Slice | None) -> Product | None:
        """None unless the shapes agree."""
        if weight.ndim != 2 or weight.numel() == 0:
            return None
        spans = [range(size) for size in weight.shape]
        if offset is not None:
            dimension, start, length = offset
            spans[dimension] = spans[dimension][start : start + length]
        rows, columns = spans
        rank = len(factors.down)
        fits = factors.up.shape == (len(rows), rank) and factors.down.shape == (rank, len(columns))
        return cls(factors, rows, slice(columns.start, columns.stop)) if fits else None


class Scratch:
    """F32 memory that serves one weight after another. Faulting fresh pages in would cost as much as the products."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.float32)
        self._lent: weakref.ref[torch.Tensor] | None = None

    def lend(self, shape: torch.Size) -> torch.Tensor:
        is_in_use = self._lent is not None and self._lent() is not None
        if is_in_use or self._memory.numel() < shape.numel():
            pages = mmap.mmap(-1, 4 * shape.numel(), access=mmap.ACCESS_COPY)
            with suppress(AttributeError, OSError):  # Only Linux has them, and not always.
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._memory = torch.frombuffer(pages, dtype=torch.float32)
        tensor = self._memory[: shape.numel()].view(shape)
        self._lent = weakref.ref(tensor)
        return tensor


def add(weight: torch.Tensor, products: Sequence[Product], device: torch.device, merged: torch.Tensor) -> None:
    """Fills `merged`, which is F32 and on the CPU. The arithmetic is on `device`."""
    on_device = [(up.to(device).float(), down.to(device).float()) for (up, down, _), *_ in products]
    height = max(1, BAND_VALUES // weight.shape[1])
    for top in range(0, len(weight), height):
        source, result = weight[top : top + height], merged[top : top + height]
        band = result.copy_(source) if device == CPU else source.to(device).to(torch.float32, copy=True)
        for (factors, rows, columns), (up, down) in zip(products, on_device):
            first, last = max(top, rows.start), min(top + len(band), rows.stop)
            if first < last:
                target = band[first - top : last - top, columns]
                target.addmm_(up[first - rows.start : last - rows.start], down, alpha=factors.scale)
        if device != CPU:
            result.copy_(band)
