"""Times each format in our own layer, on the device that a module will run on. It is the test that the nodes run."""

from __future__ import annotations

import hashlib
import json
import os
import platform
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import torch

from . import __version__, _layout
from ._api import probe, time_formats
from ._linear import QuantizedLinear
from ._reports import Timing


def compute_device(devices: Iterable[torch.device]) -> torch.device:
    """A model that lies on the CPU of a machine with a GPU is usually about to be moved there."""
    own = next((device for device in devices if device.type not in ("cpu", "meta")), None)
    return own or torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def timings(formats: Iterable[str], device: torch.device, dtype: torch.dtype) -> dict[str, Timing]:
    def make_layer(state: dict[str, torch.Tensor], side: int) -> torch.nn.Module:
        return _layer(state, side).to(device, dtype)

    return time_formats(formats, make_layer, device, dtype, record_path(device, dtype))


def _layer(state: dict[str, torch.Tensor], side: int) -> torch.nn.Module:
    layer = torch.nn.Linear(side, side, device="meta")
    layer.bias = torch.nn.Parameter(state["layer.bias"])
    if "layer.comfy_quant" not in state:
        layer.weight = torch.nn.Parameter(state["layer.weight"])
        return layer
    parts = {key: part for key, part in state.items() if _layout.is_part(key)}
    packed, views = _layout.allocate(parts, "cpu")
    for key, view in views.items():
        view.copy_(parts[key])
    layout = _layout.describe(parts, state["layer.comfy_quant"], (side, side))
    QuantizedLinear.become(layer, "layer.weight", layout, packed)
    return layer


def record_path(device: torch.device, dtype: torch.dtype) -> Path:
    """Named after all that the timings depend on."""
    facts = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "processor": [platform.processor(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()],
        "system": platform.platform(),
        "driver": probe().driver,
        "dtype": str(dtype),
        "versions": [torch.__version__, __version__, metadata.version("comfy-kitchen")],
    }
    name = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "loadquant", f"timings-{name}.json")
