"""The four linears of a MiniMax-H3 block, against the GPU's own limits and against torch.compile."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from device import Gpu
from models import Model, profile_of, random_weight, staging_kept
from peers import compiled_torch
from rows import Row, Status

from loadquant import _ffi

SHAPES = {"qkv_proj": (21504, 5376), "out_proj": (5376, 7168), "fc1": (28672, 5376), "fc2": (5376, 14336)}
OVER_COMPILED, OVER_UPLOAD = 1.0, 0.8


class Case(NamedTuple):
    format: str
    scales: str = "absmax"
    reads: int = 1  # A scale for the whole tensor is needed before the first code.
    over_copy: float | None = None
    # Whether it is also timed from the host, and against torch.compile.
    is_compared: bool = False
    profile: Path | None = None

    @property
    def name(self) -> str:
        return self.format + " search" * (self.scales == "search") + " calibrated" * (self.profile is not None)


CASES = [
    Case("mxfp8", over_copy=0.9, is_compared=True),
    Case("fp8", reads=2, over_copy=0.9, is_compared=True),
    Case("int8", over_copy=0.9),
    Case("int8-convrot", over_copy=0.9),
    Case("nvfp4", reads=2, over_copy=0.85, is_compared=True),
    Case("nvfp4", "search", reads=2),
    *(Case(format, "search") for format in ["int4-convrot", "w6a8", "w5a8", "w4a8", "w3a8"]),
]
# The cases for which `backend=auto` may send host tensors to a GPU.
SLOW_ON_CPU = [Case("nvfp4", "search"), Case("w4a8", "search")]
CALIBRATED = [Case("int8-convrot"), Case("mxfp8"), *SLOW_ON_CPU]


class Timing(NamedTuple):
    """Median seconds."""

    library: float  # inside lq_run_steps, which returns when the GPU has finished
    python: float  # all of quantize_state_dict, with its planning and allocation


def runs(gpu: Gpu) -> int:
    return 9 if gpu.is_real else 1


def seconds_of(gpu: Gpu, work: Callable[[], object]) -> list[float]:
    """The time of each run but the first, which warms up. Results are freed outside the timing."""
    seconds = []
    for _ in range(1 + runs(gpu)):
        gpu.synchronize()
        start = time.perf_counter()
        result = work()
        gpu.synchronize()
        seconds.append(time.perf_counter() - start)
        del result
    return seconds[1:]


def queued_seconds(gpu: Gpu, work: Callable[[], object]) -> float:
    """For work that does not wait. It is queued many times over, so that the host's share is hidden."""
    repeats = runs(gpu)

    def repeat() -> None:
        for _ in range(repeats):
            work()

    return statistics.median(seconds_of(gpu, repeat)) / repeats


def time_conversion(gpu: Gpu, model: Model, case: Case, device: str | None = None, backend: str = "cuda") -> Timing:
    call = _ffi.call
    in_library: list[float] = []

    def timed_call(function: str, *arguments: object) -> None:
        start = time.perf_counter()
        call(function, *arguments)
        if function == "lq_run_steps":
            in_library[-1] += time.perf_counter() - start

    def convert() -> Model:
        in_library.append(0.0)
        return model.convert(backend, format=case.format, scales=case.scales, device=device, profile=case.profile)

    with mock.patch.object(_ffi, "call", timed_call):
        whole = seconds_of(gpu, convert)
    return Timing(statistics.median(in_library[1:]), statistics.median(whole))


def byte_count(model: Model) -> int:
    return sum(tensor.nbytes for tensor in model.tensors.values())


def ratio_row(gpu: Gpu, name: str, timing: Timing, yardstick: float, target: float | None) -> Row:
    """`yardstick` is the seconds that the limit, or the peer, takes for the same bytes."""
    ratio, from_python = yardstick / timing.library, yardstick / timing.python
    figures = {"ratio": ratio, "ratio_from_python": from_python, "seconds": timing.library, "yardstick": yardstick}
    detail = f"{ratio:.2f}" + ("" if target is None else f", target {target:.2f}")
    detail += f" ({timing.library * 1e3:.2f} ms; from Python {from_python:.2f}, {timing.python * 1e3:.2f} ms)"
    status: Status = "measured"
    if target is not None:
        figures["target"] = target
        if gpu.is_real:
            status = "passed" if ratio >= target else "missed"
    return Row(name, status, detail, figures)


def rate_rows(gpu: Gpu, host: Model, resident: Model, case: Case) -> Iterator[Row]:
    """The source bytes a second on each route, from which the estimates of `backend=auto` can be corrected."""
    for route, model, backend in [("resident", resident, "cuda"), ("host", host, "cuda"), ("on the CPU", host, "cpu")]:
        timing = time_conversion(gpu, model, case, backend=backend)
        rate, from_python = (byte_count(host) / seconds for seconds in timing)
        detail = f"{rate / 1e9:.1f} GB/s ({timing.library * 1e3:.2f} ms; from Python {from_python / 1e9:.1f} GB/s)"
        yield Row(f"{case.name} {route}", "measured", detail, {"bytes_per_second": rate, "from_python": from_python})


def limits(gpu: Gpu, weight: torch.Tensor) -> tuple[float, float]:
    """Bytes a second of a copy within the GPU, counting both directions, and of an upload from pinned memory."""
    source, target, pinned = gpu.upload(weight), gpu.empty(weight.shape, weight.dtype), gpu.pinned(weight.nbytes)
    pinned.view(weight.dtype).view(weight.shape).copy_(weight)
    copy, upload = (queued_seconds(gpu, partial(gpu.copy, target, origin)) for origin in [source, pinned])
    return 2 * weight.nbytes / copy, weight.nbytes / upload


def compiled_seconds(gpu: Gpu, model: Model, format: str) -> float:
    encode, weights = compiled_torch(format), [gpu.for_torch(weight) for weight in model.tensors.values()]
    return queued_seconds(gpu, lambda: [encode(weight) for weight in weights])


def measure(gpu: Gpu) -> Iterator[Row]:
    shapes = SHAPES if gpu.is_real else dict.fromkeys(SHAPES, (32, 256))
    host = Model({f"{name}.weight": random_weight(*shape) for name, shape in shapes.items()})
    resident, size = host.uploaded(gpu), byte_count(host)
    copy_rate, upload_rate = limits(gpu, host.tensors["fc1.weight"])
    for name, rate in [("device copy", copy_rate), ("pinned upload", upload_rate)]:
        yield Row(name, "measured", f"{rate / 1e9:.1f} GB/s", {"bytes_per_second": rate})

    timings = {}
    for case in CASES:
        timings[case] = time_conversion(gpu, resident, case)
        moved = case.reads * size + byte_count(resident.convert("cuda", format=case.format, scales=case.scales))
        yield ratio_row(gpu, f"{case.name} resident / device copy", timings[case], moved / copy_rate, case.over_copy)
    compared = [case for case in CASES if case.is_compared]
    for case in compared:
        for route, device, target in [("host", None, OVER_UPLOAD), ("host to GPU", "cuda:0", None)]:
            timing = time_conversion(gpu, host, case, device)
            yield ratio_row(gpu, f"{case.name} {route} / pinned upload", timing, size / upload_rate, target)

    with profile_of(host) as profile:
        for case in [*SLOW_ON_CPU, *(case._replace(profile=profile) for case in CALIBRATED)]:
            yield from rate_rows(gpu, host, resident, case)

    # Last, because compiling is what may run out of time.
    for case in compared:
        name = f"{case.name} resident / torch.compile"
        try:
            yield ratio_row(gpu, name, timings[case], compiled_seconds(gpu, resident, case.format), OVER_COMPILED)
        except Exception as failure:  # It needs Triton and a C compiler, and SM 89 for FP8.
            yield Row(name, "skipped", f"torch.compile failed: {str(failure)[:1000]}")


def run(gpu: Gpu) -> Iterator[Row]:
    # A model's hundreds of layers share one allocation of the staging memory, and so do these runs of four.
    with staging_kept(gpu):
        for row in measure(gpu):
            if not gpu.is_real and row.figures:
                row.detail = f"meaningless on the stand-in: {row.detail}"
            yield row
