"""Makes ComfyUI's patches correct on a smoothed layer.

Such a layer multiplies its input by `pre_quant_scale`, and stores its weight divided by it. ComfyUI would add a LoRA to
that stored weight. So the layer's patches are placed between two of our own: the first restores the real weight, and
the last smooths the result again. ComfyUI applies the whole list wherever it patches, also when it is short of VRAM.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from comfy.weight_adapter import WeightAdapterBase

FACTORS = "pre_quant_scale"
# Each entry is a strength, a change, the weight's strength, an offset and a function, as in `ModelPatcher.patches`.
Patches = list[Any]


class _ScaleColumns(WeightAdapterBase):  # type: ignore[misc]
    name = "loadquant smoothing"

    # ComfyUI passes these two arguments when it copies an adapter to the GPU.
    def __init__(self, loaded_keys: set[str], weights: tuple[torch.Tensor]) -> None:
        self.loaded_keys, self.weights = loaded_keys, weights

    def calculate_weight(self, weight: torch.Tensor, *_: object) -> torch.Tensor:
        return weight.mul_(self.weights[0].to(weight.device))


class _Smooth(_ScaleColumns):
    """The last patch of a smoothed layer."""


class Factors:
    """The smoothing factors of one layer."""

    def __init__(self, stored: torch.Tensor) -> None:
        self.values = stored.detach().to("cpu", torch.float32, copy=True).flatten()
        # Another tool's factor may be zero, and that column then has no effect.
        self.inverses = torch.where(self.values == 0, 0, 1 / self.values)

    def end_with_real_weight(self, patches: Patches) -> None:
        if patches and isinstance(patches[-1][1], _Smooth):
            patches.pop()
        else:
            patches.append((1.0, _ScaleColumns(set(), (self.values,)), 1.0, None, None))

    def end_with_stored_weight(self, patches: Patches) -> None:
        patches.append((1.0, _Smooth(set(), (self.inverses,)), 1.0, None, None))

    def real_weight(self, stored: torch.Tensor) -> torch.Tensor:
        return (stored * self.values.to(stored.device)).to(stored.dtype)


@dataclass
class OnRealWeight:
    """Calls a weight wrapper, such as the LoRA that ComfyUI's training node fits, with the layer's real weight."""

    function: Callable[[torch.Tensor], torch.Tensor]
    factors: Factors

    def __call__(self, stored: torch.Tensor) -> torch.Tensor:
        changed = self.function(self.factors.real_weight(stored))
        return (changed * self.factors.inverses.to(changed.device)).to(changed.dtype)

    def move_to(self, device: torch.device) -> Any:
        """Returns the bytes that were moved."""
        move = getattr(self.function, "move_to", None)
        return move(device=device) if move else 0
