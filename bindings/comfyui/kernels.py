"""Finds the layer shapes on which an old comfy-kitchen is known to fail, so that they are never run."""

from __future__ import annotations

import re
from dataclasses import dataclass

import torch

from .library import loadquant

# The library knows the limits of this comfy-kitchen under the name of the ComfyUI release that pins it. Later versions
# have fallbacks, at least from 0.2.44. Any other failure is found by running the shape.
LAST_WITHOUT_FALLBACKS = (0, 2, 31)
PINNED_BY = "comfyui-0.33"


@dataclass(frozen=True)
class CudaKernels:
    """comfy-kitchen's CUDA backend on one GPU."""

    version: str
    target: str  # The GPU's architecture, such as "sm_89".

    def fails(self, format: str, rows: int, width: int) -> bool:
        if format != "w4a8" or tuple(map(int, re.findall(r"\d+", self.version)[:3])) > LAST_WITHOUT_FALLBACKS:
            return False
        layer = {"layer.weight": torch.empty(rows, width, dtype=torch.bfloat16, device="meta")}
        report = loadquant.plan(layer, engine=PINNED_BY, target=self.target, recipe="all-linear", format=format)
        return "kernel-fails" in report.warning_codes
