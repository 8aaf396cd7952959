"""Layer shapes on which a release of comfy-kitchen is known to fail. They are read from its source, and never run."""

from __future__ import annotations

import re
from dataclasses import dataclass

# Later releases have fallbacks, at least from 0.2.44. Whatever else fails is found by running it.
LAST_WITHOUT_FALLBACKS = (0, 2, 31)
ROTATION_SIZE = 256


@dataclass(frozen=True)
class CudaKernels:
    """comfy-kitchen's CUDA back end, on one card."""

    version: str
    shared_memory: int  # The most bytes that one block may ask for.

    def fails(self, format: str, width: int) -> bool:
        if format != "w4a8" or tuple(map(int, re.findall(r"\d+", self.version)[:3])) > LAST_WITHOUT_FALLBACKS:
            return False
        # Its kernel knows one size of rotation, and holds a whole row and some scratch space in F32.
        return width % ROTATION_SIZE != 0 or 4 * (width + 2048) >= self.shared_memory
