"""What the running ComfyUI loads, and how each format has fared on its compute device."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .library import loadquant
from .parts import Shape

# Each format, and its name in ComfyUI's QUANT_ALGOS and in a layer's marker.
ALGORITHMS = {
    "fp8": "float8_e4m3fn",
    "fp8-e5m2": "float8_e5m2",
    "mxfp8": "mxfp8",
    "nvfp4": "nvfp4",
    "int8": "int8_tensorwise",
    "int8-convrot": "int8_tensorwise",
    "int4-convrot": "convrot_w4a4",
    "w4a8": "asym_w4a8_int8",
    "w6a8": "w6a8_int8",
    "w5a8": "w5a8_int8",
    "w3a8": "w3a8_int8",
}

EIGHT_BITS = ("mxfp8", "int8-convrot", "fp8", "int8")
DTYPE_NAMES = {torch.bfloat16: "BF16", torch.float16: "FP16", torch.float32: "FP32"}


Shapes = dict[str, set[Shape]]  # By format.


class ShapeTrial(NamedTuple):
    failing: Shapes
    runs: int = 0  # How many shapes were not in the cache of results.
    seconds: float = 0.0
    problem: str | None = None  # Why some shapes could not be run.


def loadable(algorithms: Collection[str]) -> list[str]:
    return [format for format, algorithm in ALGORITHMS.items() if algorithm in algorithms]


@dataclass(frozen=True)
class Machine:
    name: str
    dtype: torch.dtype  # What ComfyUI computes in.
    timings: Mapping[str, loadquant.Timing]  # One for each format that ComfyUI loads.
    room: int  # The bytes that ComfyUI would give to weights.
    is_nvidia: bool = False
    has_kernels: bool = True  # Whether comfy-kitchen's CUDA back end is on.
    is_timed: bool = True  # If not, the failures in `timings` say nothing about the formats.
    # Runs layers of these shapes, as a text encoder's or as a diffusion model's.
    try_shapes: Callable[[Shapes, bool], ShapeTrial] = field(default=lambda *_: ShapeTrial({}), compare=False)

    @property
    def release(self) -> list[str]:
        """Lets a budget take the token tables early, as for the first release that loads them. The survey tries one."""
        its_formats = {"fp8", "fp8-e5m2", "mxfp8", "nvfp4", "int8", "int8-convrot", "int4-convrot"}
        return ["comfyui-0.30"] if its_formats <= self.timings.keys() else []

    @property
    def working(self) -> dict[str, loadquant.Timing]:
        return {format: timing for format, timing in self.timings.items() if "failure" not in timing}

    @property
    def has_faster(self) -> bool:
        """Whether `auto` would convert a layer for speed."""
        layer = {"fc.weight": torch.empty(256, 256, dtype=torch.bfloat16)}
        return loadquant.plan(layer, recipe="all-linear", target="none", measured=self.working).converted > 0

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
