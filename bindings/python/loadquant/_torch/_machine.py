"""Tests formats and shapes in our own layer, on the device that a module will run on. The nodes run the same tests."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch

from .._reports import Timing
from . import _kitchen, _layout, _timing
from ._linear import QuantizedLinear
from ._results import results_path
from ._shapes import try_shapes


def compute_device(devices: Iterable[torch.device]) -> torch.device:
    """A model that lies on the CPU of a machine with a GPU is usually about to be moved there."""
    own = next((device for device in devices if device.type not in ("cpu", "meta")), None)
    return own or torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def timings(formats: Iterable[str], device: torch.device, dtype: torch.dtype, generates: bool) -> dict[str, Timing]:
    path = timings_path(device, dtype, generates)
    return _timing.time_formats(formats, partial(_layer_on, device, dtype), device, dtype, path, generates)


def timings_path(device: torch.device, dtype: torch.dtype, generates: bool) -> Path:
    return record_path(device, dtype, "generation" if generates else "timings")


def failing_shapes(
    shapes: Mapping[str, Iterable[Sequence[int]]], device: torch.device, dtype: torch.dtype
) -> dict[str, list[list[int]]]:
    return try_shapes(shapes, partial(_layer_on, device, dtype), device, dtype, record_path(device, dtype, "shapes"))


def _layer_on(device: torch.device, dtype: torch.dtype, state: dict[str, torch.Tensor], width: int) -> torch.nn.Module:
    return _layer(state, width).to(device, dtype)


def _layer(state: dict[str, torch.Tensor], width: int) -> torch.nn.Module:
    rows = len(state["layer.bias"])
    layer = torch.nn.Linear(width, rows, device="meta")
    layer.bias = torch.nn.Parameter(state["layer.bias"])
    if "layer.comfy_quant" not in state:
        layer.weight = torch.nn.Parameter(state["layer.weight"])
        return layer
    parts = {key: part for key, part in state.items() if _layout.is_part(key)}
    packed, views = _layout.allocate(parts, "cpu")
    for key, view in views.items():
        view.copy_(parts[key])
    layout = _layout.describe(parts, state["layer.comfy_quant"], (rows, width))
    QuantizedLinear.become(layer, "layer.weight", layout, packed)
    return layer


def record_path(device: torch.device, dtype: torch.dtype, kind: str = "timings") -> Path:
    if device.type == "cuda":
        _kitchen.choose_back_end()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "loadquant")
    return results_path(folder, kind, device, dtype, _kitchen.back_ends())
