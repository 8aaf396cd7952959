"""What the running ComfyUI loads, and how each format has fared on its compute device."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import torch

from .library import FORMATS, loadquant
from .parts import Shape
from .reporting import Report

DTYPE_NAMES = {torch.bfloat16: "BF16", torch.float16: "FP16", torch.float32: "FP32"}
# As in the library, a smaller gain counts as noise.
LEAST_SPEEDUP = 1.05

Shapes = dict[str, set[Shape]]  # By format.


@dataclass(frozen=True)
class Machine:
    name: str
    dtype: torch.dtype  # What ComfyUI computes in.
    timings: Mapping[str, loadquant.Timing]  # One for each format that ComfyUI loads.
    room: int  # The bytes that ComfyUI would give to weights.
    is_nvidia: bool = False
    has_kernels: bool = True  # Whether comfy-kitchen's CUDA back end is on.
    is_timed: bool = True  # If not, the failures in `timings` say nothing about the formats.
    # Runs layers of these shapes, as a text encoder's or not, and adds to the report. Returns the shapes that fail.
    try_shapes: Callable[[Shapes, bool, Report], Shapes] = field(default=lambda *_: {}, compare=False)

    @property
    def working(self) -> dict[str, loadquant.Timing]:
        return {format: timing for format, timing in self.timings.items() if "failure" not in timing}

    @property
    def working_in_8_bits(self) -> dict[str, loadquant.Timing]:
        """Those that `auto` may choose."""
        names = {name for name, format in FORMATS.items() if format["bits"] == 8 and format["automatic"]}
        return {format: timing for format, timing in self.working.items() if format in names}

    @property
    def has_faster(self) -> bool:
        return any(timing["speed"] >= LEAST_SPEEDUP for timing in self.working_in_8_bits.values())

    def failures(self, formats: Collection[str]) -> list[str]:
        failed = ((format, timing.get("failure")) for format, timing in self.timings.items() if format in formats)
        return [f"{format} does not work on {self.name}: {failure}" for format, failure in failed if failure]

    def describe(self) -> list[str]:
        fastest_first = sorted(self.working.items(), key=lambda item: -item[1]["speed"])
        figures = ", ".join(
            f"{format} {timing['speed']:.2f} ({timing['error']:.3f})" for format, timing in fastest_first
        )
        baseline = DTYPE_NAMES.get(self.dtype, self.dtype)
        lines = [f"A layer's speed over {baseline} (and its error) on {self.name}: {figures or 'no format works'}."]
        lines += [f"Not offered: {failure}" for failure in self.failures(self.timings)]
        if self.is_nvidia and not self.has_kernels:
            lines.append("comfy-kitchen's CUDA kernels are off. They need a torch built for CUDA 13 or later.")
        return lines
