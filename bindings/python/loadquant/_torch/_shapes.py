"""Runs each layer shape of a model once on a device, to find those that a format's kernel cannot take."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from .._options import Path
from .._reports import Timing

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
    from . import _results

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
