"""Runs each layer shape of a model once on a device, to find those that a format's kernel cannot take."""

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

# The tokens of each call. A GPU has other kernels for one token than for many.
GPU_CALLS = (1, 160)
# A CPU's integer product is slow, so it gets only enough tokens for this many outputs, and at least two.
CPU_OUTPUTS = 128


def try_shapes(
    shapes: Mapping[str, Iterable[Sequence[int]]],
    make_layer: MakeLayer,
    device: torch.device,
    dtype: torch.dtype,
    path: Path | None = None,
) -> dict[str, list[list[int]]]:
    """Runs a layer of each `(rows, width)` in each format. Returns those that raise or are wrong, as `failing_shapes`.

    `make_layer(state, width)` is as for `time_formats`, but the layer has as many rows as `layer.bias` has values.

    The JSON file `path` keeps the results, and a shape that it has is not run again. It must not be the file of
    `time_formats`. This needs torch.
    """
    failing: dict[str, list[list[int]]] = {}
    with _results.opened(path) as results:
        for format, listed in shapes.items():
            for rows, width in sorted({(int(rows), int(width)) for rows, width in listed}):
                key = f"{format} {rows}x{width}"
                result = {"failure": _results.CRASHED} if results.is_given_up(key) else results.entries.get(key)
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
    """Plans, tries the planned shapes, and plans again until none fails. Returns the last plan.

    `make_plan` must read `options`, whose `failing_shapes` this adds to. `shapes` has each weight's shape by its key;
    other weights are not tried. `find_failing` acts as `try_shapes`, and is given each shape once in each format.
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

    calls = (max(2, CPU_OUTPUTS // rows),) if torch.device(device).type == "cpu" else GPU_CALLS

    def run(layer: Layer) -> torch.Tensor:
        parts = torch.split(test.tokens, list(calls))
        return torch.cat([layer(tokens.to(device, dtype, copy=True)[None])[0] for tokens in parts])

    with torch.inference_mode():
        test = TestLayer(rows, width, sum(calls))
        return test.check(format, make_layer, run)
