"""Runs each layer shape of a model once on a device, to find shapes that a format's kernel does not support."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from .._options import Path
from .._reports import Report, Timing
from . import _results

if TYPE_CHECKING:
    import torch

    from ._test_layer import Layer, MakeLayer

# The number of tokens in each call. A GPU uses different kernels for one token and for many.
GPU_CALLS = (1, 160)
# Integer matmul is slow on a CPU, so a test uses only enough tokens for this many outputs, and at least two.
CPU_OUTPUTS = 128
# A taller layer, such as an output head, is tested with about this many rows, so that the test needs little memory.
MAX_ROWS = 32_768


def try_shapes(
    shapes: Mapping[str, Iterable[Sequence[int]]],
    make_layer: MakeLayer,
    device: torch.device,
    dtype: torch.dtype,
    path: Path | None = None,
) -> dict[str, list[list[int]]]:
    """Runs a test layer of each shape in each format, and returns the shapes that raise or give wrong results.

    This is for authors of engines, and requires torch. Pass the result as the `failing_shapes` option.

    Args:
        shapes: Maps each format to the `(rows, width)` pairs to test.
        make_layer: `make_layer(state, width)`, as in `time_formats`. The number of rows is the length of `layer.bias`.
        device, dtype: The device and dtype of the layer's inputs.
        path: A JSON file that caches the results between runs. Do not use the same file for `time_formats`.
    """
    failing: dict[str, list[list[int]]] = {}
    with _results.opened(path) as results:
        for format, listed in shapes.items():
            for rows, width in sorted({(int(rows), int(width)) for rows, width in listed}):
                key = f"{format} {rows}x{width}"
                result = (
                    {"failure": _results.CRASHED} if results.has_crashed_repeatedly(key) else results.entries.get(key)
                )
                if not (isinstance(result, dict) and result.keys() & {"error", "failure"}):
                    _check_device(device)
                    result = results.run(key, partial(_try_shape, format, rows, width, make_layer, device, dtype))
                if "failure" in result:
                    failing.setdefault(format, []).append([rows, width])
    return failing


def plan_with_working_shapes(
    make_plan: Callable[[], Report],
    options: dict[str, Any],
    shapes: Mapping[str, Sequence[int]],
    find_failing: Callable[[dict[str, set[tuple[int, int]]]], Mapping[str, Iterable[Sequence[int]]]],
) -> Report:
    """Plans, tests the planned shapes, and replans until none fails. Returns the last plan.

    `make_plan` must read `options`, because this function adds to its `failing_shapes`. `shapes` maps each weight's key
    to its shape, and other weights are not tested. `find_failing` works like `try_shapes`, and receives each
    combination of format and shape once.
    """
    tried: set[tuple[str, int, int]] = set()
    while True:
        report = make_plan()
        untried: dict[str, set[tuple[int, int]]] = {}
        for layer in report.layers:
            if (format := layer["format"]) and layer["name"] in shapes:
                rows, width = shapes[layer["name"]]
                if (format, rows, width) not in tried:
                    tried.add((format, rows, width))
                    untried.setdefault(format, set()).add((rows, width))
        found = {format: listed for format, listed in (find_failing(untried) if untried else {}).items() if listed}
        if not found:
            return report
        known = options.get("failing_shapes") or {}
        options["failing_shapes"] = {**known, **{name: [*known.get(name, ()), *found[name]] for name in found}}


def _check_device(device: torch.device) -> None:
    """Raises if an earlier kernel has broken the device, so that the later shapes are not blamed."""
    import torch

    torch.ones(1, device=device).add(1).item()


def _try_shape(
    format: str, rows: int, width: int, make_layer: MakeLayer, device: torch.device, dtype: torch.dtype
) -> Timing:
    import torch

    from ._test_layer import TestLayer

    rows = min(rows, MAX_ROWS + rows % 256)
    calls = (max(2, CPU_OUTPUTS // rows),) if torch.device(device).type == "cpu" else GPU_CALLS

    def run(layer: Layer) -> torch.Tensor:
        parts = torch.split(test.tokens, list(calls))
        return torch.cat([layer(tokens.to(device, dtype, copy=True)[None])[0] for tokens in parts])

    with torch.inference_mode():
        test = TestLayer(rows, width, sum(calls))
        return test.check(format, make_layer, run)
