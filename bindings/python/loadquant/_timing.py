"""Runs one layer in each format on a device, checks its output, and times it beside the unquantized layer."""

from __future__ import annotations

import json
import math
import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock  # torch requires it.

from ._api import quantize_state_dict
from ._reports import Timing

Layer = Callable[[torch.Tensor], torch.Tensor]
MakeLayer = Callable[[dict[str, torch.Tensor], int], Layer]

# The layer is square, and gets as many tokens as it is wide. A slow device gets a smaller one.
SIDES = (1024, 2048, 4096)
LONGEST_CALL_SECONDS = 0.04
# A GPU is timed over several calls in a row, as a model makes them.
BATCH_SECONDS = 0.005
SECONDS_EACH = 0.15
LEAST_ROUNDS = 3
# One round settles a format that is this many times slower. Some CPUs take 100 times as long for an integer product.
HOPELESS = 10
CHECKED_TOKENS = 256
# A driver may end the process. Once could also be a user's Ctrl-C.
MOST_ATTEMPTS = 2
LONGEST_WAIT_SECONDS = 60
# As MPS, the CUDA runtime, cuBLAS and the CPU's allocator say it.
NO_MEMORY = re.compile(r"out of memory|ALLOC_FAILED|can't allocate memory|not enough memory", re.IGNORECASE)


@torch.inference_mode()
def time_formats(
    formats: Iterable[str], make_layer: MakeLayer, device: torch.device, dtype: torch.dtype, path: Path | None
) -> dict[str, Timing]:
    with ExitStack() as stack:
        # Processes take turns. Each would spoil the other's timings, and count its attempt as a crash.
        if path is not None:
            with suppress(OSError, NotImplementedError):  # No folder to write to, no locks there, or a hung process.
                stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=LONGEST_WAIT_SECONDS))
        return _time_missing(formats, make_layer, device, dtype, _Record(path))


def _time_missing(
    formats: Iterable[str], make_layer: MakeLayer, device: torch.device, dtype: torch.dtype, record: _Record
) -> dict[str, Timing]:
    bench, timings = None, {}
    for format in formats:
        timing = record.timing(format)
        if timing is None:
            bench = bench or _largest_bench(make_layer, device, dtype)
            # This raises if an earlier format has broken the device, so that the later ones are not blamed.
            _seconds(bench.plain, bench.inputs, 1)
            attempts = record.attempts(format)
            record.set(format, attempts + 1)
            try:
                timing = bench.time(format)
            finally:
                record.set(format, timing or attempts)
        timings[format] = timing
    return timings


class _Bench:
    """A layer, its input, and what it gives when it is not quantized."""

    def __init__(self, make_layer: MakeLayer, side: int, device: torch.device, dtype: torch.dtype) -> None:
        generator = torch.Generator().manual_seed(0)

        def noise(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

        # Rows of unequal size show a misplaced scale, and a few large input channels are what real models have.
        sizes = 2 ** noise(side, 1).clamp(-2, 2) / math.sqrt(side)
        self.state = {"layer.weight": noise(side, side).mul_(sizes).bfloat16(), "layer.bias": noise(side).bfloat16()}
        tokens = noise(CHECKED_TOKENS, side)
        tokens[:, ::128] *= 6
        self.inputs = tokens.to(device, dtype).repeat(1, side // CHECKED_TOKENS, 1)
        self.make_layer, self.side = make_layer, side
        self.plain = make_layer(dict(self.state), side)
        self.expected = _sample(self.plain(self.inputs))
        self.seconds = min(_seconds(self.plain, self.inputs, 1) for _ in range(2))

    def time(self, format: str) -> Timing:
        state = dict(self.state)
        report = quantize_state_dict(state, recipe="all-linear", format=format, target="none", backend="cpu")
        try:
            layer = self.make_layer(state, self.side)
            error = float((_sample(layer(self.inputs)) - self.expected).norm() / self.expected.norm())
            # Rounding the input too adds as much again at most. A wrong layout or scale is far beyond that.
            limit = 0.03 + 2.5 * report["error"]["typical"]
            if not error <= limit:
                return {"failure": f"its output is wrong, with an error of {error:.2f} where {limit:.2f} is the limit"}
            return {"speed": round(self._speed(layer), 3), "error": round(error, 4)}
        except Exception as cause:  # Each back end fails in its own way.
            if isinstance(cause, MemoryError | torch.cuda.OutOfMemoryError) or NO_MEMORY.search(str(cause)):
                raise  # That says nothing about the format.
            first_line = str(cause).strip().partition("\n")[0]
            return {"failure": f"it raises {type(cause).__name__}: {first_line[:200]}"}

    def _speed(self, layer: Layer) -> float:
        """The two take turns, so that a change of clock or load reaches both."""
        calls = max(1, int(BATCH_SECONDS / self.seconds))
        deadline = time.perf_counter() + SECONDS_EACH
        plain, quantized = [], []
        while True:
            plain.append(_seconds(self.plain, self.inputs, calls))
            quantized.append(_seconds(layer, self.inputs, calls))
            speed = min(plain) / min(quantized)
            if time.perf_counter() >= deadline and (len(plain) >= LEAST_ROUNDS or speed < 1 / HOPELESS):
                return speed


def _largest_bench(make_layer: MakeLayer, device: torch.device, dtype: torch.dtype) -> _Bench:
    for side in SIDES:
        bench = _Bench(make_layer, side, device, dtype)
        if 8 * bench.seconds > LONGEST_CALL_SECONDS:
            break
    return bench


def _sample(output: torch.Tensor) -> torch.Tensor:
    return output[0, -CHECKED_TOKENS:].float().cpu()


def _seconds(layer: Layer, inputs: torch.Tensor, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        output = layer(inputs)
    output[0, 0, 0].item()  # Waits for any kind of device.
    return (time.perf_counter() - start) / calls


class _Record:
    """A JSON file with each format's timing, or the number of attempts at it that never came back."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.entries: dict[str, Any] = {}
        if path is not None:
            with suppress(OSError, ValueError, TypeError):  # A damaged record is made again.
                self.entries = dict(json.loads(path.read_bytes()))

    def attempts(self, format: str) -> int:
        entry = self.entries.get(format)
        return entry if isinstance(entry, int) else 0

    def timing(self, format: str) -> Timing | None:
        if self.attempts(format) >= MOST_ATTEMPTS:
            return {"failure": "the process ended twice while it was tried"}
        with suppress(KeyError, TypeError, ValueError):
            entry = self.entries[format]
            if "failure" in entry:
                return {"failure": str(entry["failure"])}
            speed, error = float(entry["speed"]), float(entry["error"])
            return {"speed": speed, "error": error} if math.isfinite(speed + error) and min(speed, error) >= 0 else None
        return None

    def set(self, format: str, entry: Timing | int) -> None:
        self.entries[format] = entry
        if self.path is not None:
            with suppress(OSError):  # Without a record, the next process measures again.
                self.path.parent.mkdir(parents=True, exist_ok=True)
                draft = self.path.with_suffix(f".{os.getpid()}.partial")
                draft.write_text(json.dumps(self.entries, indent=1))
                draft.replace(self.path)
