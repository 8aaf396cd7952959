"""Runs one layer in each format on a device, checks its output, and times it against the unquantized layer."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch

from .._options import Path
from .._reports import Timing
from . import _results
from ._test_layer import Layer, TestLayer
from ._test_layer import MakeLayer as MakeLayer

# The layer is square, and gets as many tokens as it is wide. A slow device gets a smaller one.
SIDES = (1024, 2048, 4096)
MAX_CALL_SECONDS = 0.04
# A GPU is timed over several calls in a row, as a model makes them.
BATCH_SECONDS = 0.005
SECONDS_EACH = 0.15
LEAST_ROUNDS = 3
# One round is enough for a format that is this many times slower. Integer matmul is 100 times slower on some CPUs.
EARLY_EXIT_SLOWDOWN = 10
CHECKED_TOKENS = 256
# If the unquantized layer is later this many times faster, the device was busy when the formats were timed.
RETEST_SPEEDUP = 1.3
# A test takes seconds. Python shows only warnings by default, and without one the first load would seem to hang.
_LOG = logging.getLogger("loadquant.timing")


@torch.inference_mode()
def time_formats(
    formats: Iterable[str],
    make_layer: MakeLayer,
    device: torch.device,
    dtype: torch.dtype,
    path: Path | None,
    generates: bool = False,
) -> dict[str, Timing]:
    """If `generates` is true, a single token is also timed, and each format gets the lower of its two speeds."""
    bench = cache(partial(_largest_bench, make_layer, device, dtype))
    timings: dict[str, Timing] = {}
    with _results.opened(path) as results:
        for format in formats:
            timing = _stored_timing(results.entries.get(format))
            if results.has_crashed_repeatedly(format):
                timing = {"failure": _results.CRASHED}
            elif timing is not None and results.is_due(format):
                if bench().rate > RETEST_SPEEDUP * (results.baseline(format) or 0):
                    timing = None
                else:
                    results.confirm(format)
            if timing is None:
                _LOG.warning("loadquant: testing the speed of %s on this machine. The result is saved.", format)
                # This raises if an earlier format has broken the device, so that the later ones are not blamed.
                _seconds(bench().plain, bench().inputs, 1)
                timing = results.run(format, partial(bench().time, format, generates), bench().rate)
            timings[format] = timing
    return timings


def _stored_timing(entry: Any) -> Timing | None:
    with suppress(KeyError, TypeError, ValueError):
        if "failure" in entry:
            return {"failure": str(entry["failure"])}
        speed, error = float(entry["speed"]), float(entry["error"])
        return {"speed": speed, "error": error} if math.isfinite(speed + error) and min(speed, error) >= 0 else None
    return None


class _Bench:
    """A layer, its input, and how long it takes when it is not quantized."""

    def __init__(self, make_layer: MakeLayer, side: int, device: torch.device, dtype: torch.dtype) -> None:
        self.test, self.make_layer = TestLayer(side, side, CHECKED_TOKENS), make_layer
        self.inputs = self.test.tokens.to(device, dtype).repeat(1, side // CHECKED_TOKENS, 1)
        self.plain = make_layer(dict(self.test.state), side)
        self.seconds = min(_seconds(self.plain, self.inputs, 1) for _ in range(3))
        self.rate = side**3 / self.seconds  # Multiplications a second.

    def time(self, format: str, generates: bool) -> Timing:
        speeds = []

        def run(layer: Layer) -> torch.Tensor:
            output = layer(self.inputs)[0, -CHECKED_TOKENS:]
            speeds.append(self._speed(layer, self.inputs, self.seconds))
            if generates:
                token = self.inputs[:, :1]
                speeds.append(self._speed(layer, token, _seconds(self.plain, token, LEAST_ROUNDS)))
            return output

        checked = self.test.check(format, self.make_layer, run)
        return checked if "failure" in checked else {"speed": round(min(speeds), 3), "error": checked["error"]}

    def _speed(self, layer: Layer, inputs: torch.Tensor, seconds_each: float) -> float:
        """Returns the speedup of `layer`. The two layers alternate, so that changes in clock or load affect both."""
        calls = max(1, int(BATCH_SECONDS / seconds_each))
        deadline = time.perf_counter() + SECONDS_EACH
        plain, quantized = [], []
        while True:
            plain.append(_seconds(self.plain, inputs, calls))
            quantized.append(_seconds(layer, inputs, calls))
            speed = min(plain) / min(quantized)
            if time.perf_counter() >= deadline and (len(plain) >= LEAST_ROUNDS or speed < 1 / EARLY_EXIT_SLOWDOWN):
                return speed


def _largest_bench(make_layer: MakeLayer, device: torch.device, dtype: torch.dtype) -> _Bench:
    for side in SIDES:
        bench = _Bench(make_layer, side, device, dtype)
        if 8 * bench.seconds > MAX_CALL_SECONDS:
            break
    return bench


def _seconds(layer: Layer, inputs: torch.Tensor, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        output = layer(inputs)
    output[0, 0, 0].item()  # Waits for any kind of device.
    return (time.perf_counter() - start) / calls
