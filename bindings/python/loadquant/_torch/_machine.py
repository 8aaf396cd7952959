"""Tests formats and shapes with `QuantizedLinear`, on the device that the model will run on."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from .._api import formats, plan
from .._errors import ErrorCode, LoadquantError
from . import _kitchen, _layout
from ._linear import QuantizedLinear
from ._module_tree import ModuleTree
from ._results import results_path
from ._shapes import plan_with_working_shapes, try_shapes
from ._slots import DECODED_KINDS
from ._timing import time_formats


def with_test_results(options: Mapping[str, Any], tree: ModuleTree) -> dict[str, Any]:
    """Adds `measured` and `failing_shapes` to `options`, unless the caller has described the machine."""
    if any(options.get(name) not in (None, "auto") for name in ("target", "native", "measured")):
        return dict(options)
    # A plan without a target shows which layers can be converted, and which formats are already decided.
    untested = {**options, "target": "none"}
    layers = plan(tree.table(), **untested).layers
    if not any(layer["format"] or layer["code"] == "no-format" for layer in layers):
        return untested

    weights = [slot.weight for slot in tree.slots.values() if slot.weight.is_floating_point()]
    device = compute_device([*tree.hints.devices, *(weight.device for weight in weights)])
    dtype = max(weights, key=torch.numel).dtype
    make_layer = partial(_layer, device, dtype)
    names = sorted({layer["format"] for layer in layers if layer["format"]})
    is_auto = options.get("format") in (None, "auto")
    if is_auto:
        names += _candidates(has_budget=options.get("budget") is not None)
    # The report mentions svdquant if it is much faster than w4a8, which only a GPU's kernel can make it. Its test
    # records a profile, which needs two optional packages.
    if "w4a8" in names and device.type == "cuda" and find_spec("numpy") and find_spec("safetensors"):
        names.append("svdquant")
    generates = is_auto and _generates_text(tree.model)
    path = record_path(device, dtype, "generation" if generates else "timings")
    timings = time_formats(names, make_layer, device, dtype, path, generates)

    def find_failing(shapes: Mapping[str, Iterable[tuple[int, int]]]) -> dict[str, list[list[int]]]:
        # A format that failed its test is only in the plan if the caller or the recipe asked for it.
        for name in shapes:
            if failure := timings.get(name, {}).get("failure"):
                message = (
                    f"{name} does not work on {device}: {failure}. Choose another format. "
                    f"To repeat the test, delete {path}"
                )
                raise LoadquantError(message, ErrorCode.UNSUPPORTED)
        return try_shapes(shapes, make_layer, device, dtype, record_path(device, dtype, "shapes"))

    tested = {**options, "measured": {name: timing for name, timing in timings.items() if "failure" not in timing}}
    shapes = {key: slot.shape[-2:] for key, slot in tree.slots.items() if tree.kind(key) not in DECODED_KINDS}
    plan_with_working_shapes(lambda: plan(tree.table(), **tested), tested, shapes, find_failing)
    return tested


def record_path(device: torch.device, dtype: torch.dtype, kind: str = "timings") -> Path:
    if device.type == "cuda":
        _kitchen.choose_back_end()
    return results_path(cache_folder(), kind, device, dtype, _kitchen.back_ends())


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "loadquant")


def compute_device(devices: Iterable[torch.device]) -> torch.device:
    """Guesses where the model will run. If it is on the CPU and there is a GPU, it is usually moved there next."""
    own = next((device for device in devices if device.type not in ("cpu", "meta")), None)
    return own or torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def _candidates(has_budget: bool) -> list[str]:
    """Returns the formats that `auto` may choose. Formats below 8 bits are only used to meet a budget."""
    automatic = (format for format in formats() if format["automatic"] and format["marker"])
    return [format["name"] for format in automatic if has_budget or format["bits"] == 8]


def _generates_text(model: torch.nn.Module) -> bool:
    """Returns whether the model generates one token at a time, according to transformers' `can_generate`."""
    return any(module.can_generate() for module in model.modules() if hasattr(type(module), "can_generate"))  # type: ignore[operator]


def _layer(device: torch.device, dtype: torch.dtype, state: dict[str, torch.Tensor], width: int) -> torch.nn.Module:
    rows = len(state["layer.bias"])
    layer = torch.nn.Linear(width, rows, device="meta")
    layer.bias = torch.nn.Parameter(state["layer.bias"])
    if "layer.comfy_quant" in state:
        parts = {key: part for key, part in state.items() if _layout.is_part(key)}
        packed, views = _layout.allocate(parts, "cpu")
        for key, view in views.items():
            view.copy_(parts[key])
        layout = _layout.describe(parts, state["layer.comfy_quant"], (rows, width))
        QuantizedLinear.convert_in_place(layer, "layer.weight", layout, packed)
    else:
        layer.weight = torch.nn.Parameter(state["layer.weight"])
    return layer.to(device, dtype)
