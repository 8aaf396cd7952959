"""The formats that the running ComfyUI loads, and how fast each one was on its compute device."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import torch

from . import wording
from .library import FORMATS, loadquant
from .parts import Shape
from .reporting import Card

DTYPE_NAMES = {torch.bfloat16: "BF16", torch.float16: "FP16", torch.float32: "FP32"}

Shapes = dict[str, set[Shape]]  # Keyed by format.


@dataclass(frozen=True)
class Machine:
    name: str
    dtype: torch.dtype  # The dtype that ComfyUI computes in.
    timings: Mapping[str, loadquant.Timing]  # One for each format that ComfyUI loads.
    weight_memory: int  # The bytes that ComfyUI makes available for weights.
    is_nvidia: bool = False
    has_kernels: bool = True  # Whether comfy-kitchen's CUDA backend is enabled.
    is_timed: bool = True  # If False, the speed test could not run, so the failures in `timings` prove nothing.
    applies_smoothing: bool = True  # Whether ComfyUI multiplies an NVFP4 layer's input by its `pre_quant_scale`.
    # Runs a layer of each shape and returns the shapes that fail. The flag is True for a text encoder's layers.
    try_shapes: Callable[[Shapes, bool, Card], Shapes] = field(default=lambda *_: {}, compare=False)

    @property
    def working(self) -> dict[str, loadquant.Timing]:
        return {format: timing for format, timing in self.timings.items() if "failure" not in timing}

    @property
    def working_in_8_bits(self) -> dict[str, loadquant.Timing]:
        """The working formats that `auto` may choose without a budget."""
        names = {name for name, format in FORMATS.items() if format["bits"] == 8 and format["automatic"]}
        return {format: timing for format, timing in self.working.items() if format in names}

    @property
    def has_faster(self) -> bool:
        """Whether `auto` would speed up an ordinary layer of a diffusion model."""
        layer = {"layer.weight": torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")}
        report = loadquant.plan(
            layer, engine="comfyui", recipe="all-linear", target="none", loadable=[*self.timings], measured=self.working
        )
        return bool(report["speed"] == "faster")

    def failures(self, formats: Collection[str]) -> list[str]:
        failed = ((format, timing.get("failure")) for format, timing in self.timings.items() if format in formats)
        return [
            f"{format} does not work on {self.name}: {failure.rstrip('.')}." for format, failure in failed if failure
        ]

    def describe(self) -> Card:
        fastest_first = sorted(self.working.items(), key=lambda item: -item[1]["speed"])
        baseline = DTYPE_NAMES.get(self.dtype, self.dtype)
        card = Card(details=[f"Each format on {self.name}, compared with {baseline} on one test layer:"])
        for name, timing in fastest_first:
            speed, _ = wording.speed(timing["speed"], is_faster=timing["speed"] > 1.05)
            card.details.append(f"  {name}: {speed}, {timing['error']:.1%} error")
        card.details += [f"  {failure}" for failure in self.failures(self.timings)]
        if self.is_nvidia and not self.has_kernels:
            card.note(
                "kernels-off",
                "ComfyUI's fast kernels for quantized models are turned off. They need a PyTorch that is built for "
                "CUDA 13 or later.",
            )
        return card
