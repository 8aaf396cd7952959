"""Adds ordinary LoRAs to a weight in bands of rows, so that the merge needs little GPU memory."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from .parts import Factors, Slice

CPU = torch.device("cpu")
BAND_VALUES = 8 << 20


class Update(NamedTuple):
    """A LoRA's factors, and the rows and columns of a weight that they change."""

    factors: Factors
    rows: range
    columns: slice

    @classmethod
    def on(cls, weight: torch.Tensor, factors: Factors | None, offset: Slice | None) -> Update | None:
        """Returns None if there are no factors, or if their shapes do not match the weight."""
        if factors is None or weight.ndim != 2 or weight.numel() == 0:
            return None
        spans = [range(size) for size in weight.shape]
        if offset is not None:
            dimension, start, length = offset
            spans[dimension] = spans[dimension][start : start + length]
        rows, columns = spans
        rank = len(factors.down)
        fits = factors.up.shape == (len(rows), rank) and factors.down.shape == (rank, len(columns))
        return cls(factors, rows, slice(columns.start, columns.stop)) if fits else None


def add(weight: torch.Tensor, updates: Sequence[Update], device: torch.device) -> torch.Tensor:
    """Modifies and returns `weight`, an F32 tensor on the CPU. The arithmetic runs on `device` if it works there."""
    height = max(1, BAND_VALUES // weight.shape[1])
    for top in range(0, len(weight), height):
        band = weight[top : top + height]
        if device != CPU:
            with suppress(RuntimeError, TypeError):  # The device may be full, or lack an operation or a dtype.
                band.copy_(_add_to_band(band.to(device, copy=True), top, updates))
                continue
        _add_to_band(band, top, updates)
    return weight


def _add_to_band(band: torch.Tensor, top: int, updates: Sequence[Update]) -> torch.Tensor:
    for (up, down, scale), rows, columns in updates:
        first, last = max(top, rows.start), min(top + len(band), rows.stop)
        if first < last:
            own_rows = up[first - rows.start : last - rows.start]
            band[first - top : last - top, columns].addmm_(own_rows.to(band), down.to(band), alpha=scale)
    return band
