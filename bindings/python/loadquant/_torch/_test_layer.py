"""A synthetic linear layer with a known output, for checking a format on a device."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from .._api import quantize_state_dict
from .._errors import is_out_of_memory
from .._reports import Timing

Layer = Callable[[torch.Tensor], torch.Tensor]
MakeLayer = Callable[[dict[str, torch.Tensor], int], Layer]

# The weight repeats this many random rows, which is far quicker than drawing them all. No tile size divides it.
DISTINCT_ROWS = 251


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
        self.tokens = noise(tokens, width)
        self.tokens[:, ::128] *= 6
        self.expected = (self.tokens @ distinct.float().T)[:, order] + bias

    def check(self, format: str, make_layer: MakeLayer, run: Callable[[Layer], torch.Tensor]) -> Timing:
        """Returns the layer's `error` in `format`, or its `failure`. `run` must return the output for `self.tokens`."""
        state = dict(self.state)
        report = quantize_state_dict(state, recipe="all-linear", format=format, target="none", backend="cpu")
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
