"""A synthetic linear layer with a known output, for checking a format on a device."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from .._api import needs_profile, quantize_state_dict
from .._errors import is_out_of_memory
from .._reports import Timing
from ._extra import require_packages

Layer = Callable[[torch.Tensor], torch.Tensor]
MakeLayer = Callable[[dict[str, torch.Tensor], int], Layer]

# The weight repeats this many random rows, which is far quicker than drawing them all. No tile size divides it.
DISTINCT_ROWS = 251
RECORDED_TOKENS = 512


class TestLayer:
    def __init__(self, rows: int, width: int, tokens: int) -> None:
        generator = torch.Generator().manual_seed(0)

        def noise(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

        # Rows of unequal size show a misplaced scale, and a few large input channels are what real models have.
        sizes = 2 ** noise(DISTINCT_ROWS, 1).clamp(-2, 2) / math.sqrt(width)
        distinct, bias = noise(DISTINCT_ROWS, width).mul_(sizes).bfloat16(), noise(rows).bfloat16()
        order = torch.arange(rows, device="cpu") % DISTINCT_ROWS
        self.width = width
        self.state = {"layer.weight": distinct[order], "layer.bias": bias}
        self.channels = torch.where(torch.arange(width, device="cpu") % 128 == 0, 6.0, 1.0).float()
        self.tokens = noise(tokens, width) * self.channels
        self.expected = (self.tokens @ distinct.float().T)[:, order] + bias

    def check(self, format: str, make_layer: MakeLayer, run: Callable[[Layer], torch.Tensor]) -> Timing:
        """Returns the layer's `error` in `format`, or its `failure`. `run` must return the output for `self.tokens`."""
        state, options = dict(self.state), self._svdquant_options() if needs_profile(format) else {}
        report = quantize_state_dict(state, recipe="all-linear", format=format, target="none", backend="cpu", **options)
        try:
            output = run(make_layer(state, self.width)).float().cpu()
            error = float((output - self.expected).norm() / self.expected.norm())
        except Exception as cause:  # Each back end fails in its own way.
            if is_out_of_memory(cause):
                raise  # Running out of memory says nothing about the format.
            first_line = str(cause).strip().partition("\n")[0]
            return {"failure": f"the test layer raised {type(cause).__name__}: {first_line[:200]}"}
        # Quantizing the input at most doubles the error. A wrong layout or scale causes a far larger one.
        limit = 0.03 + 2.5 * (report.error["typical"] if report.error else 0)
        if not error <= limit:
            return {"failure": f"the test layer's output is wrong (error {error:.2f}, limit {limit:.2f})"}
        return {"error": round(error, 4)}

    def _svdquant_options(self) -> dict[str, Any]:
        """Records inputs like `self.tokens`. The weight's first row is enough for the profile to match the layer."""
        require_packages("svdquant", "numpy", "safetensors")
        from ._recording import Profile

        layer = torch.nn.Linear(self.width, 1, bias=False, device="meta")
        layer.weight = torch.nn.Parameter(self.state["layer.weight"][:1].float(), requires_grad=False)
        generator = torch.Generator().manual_seed(1)
        tokens = torch.randn(RECORDED_TOKENS, self.width, generator=generator, dtype=torch.float32, device="cpu")
        with Profile(torch.nn.ModuleDict({"layer": layer}), None, "", False) as profile:
            layer(tokens * self.channels)
        # At the default rank, a small layer would be left unquantized.
        return {"profile": profile, "rank": None if min(self.state["layer.weight"].shape) >= 128 else 1}
