"""The statistics of one layer's input: sums of a fixed size while it is recorded, and then a profile's entry.

The second moment `H` of K columns has K x K values. Its product with K x 256 random signs is enough to find its
strongest directions (Nystrom's method), and such products add up.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch

RANK = 32
SKETCH_WIDTH = 256
TOKENS_AT_ONCE = 4096  # This bounds the copy in F32.


class Entry(NamedTuple):
    """The fields are named, typed and shaped as in the file."""

    energy: torch.Tensor
    directions: torch.Tensor
    rotated_directions: torch.Tensor
    amax: torch.Tensor
    tokens: torch.Tensor


@lru_cache(maxsize=16)
def _signs(width: int) -> torch.Tensor:
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(2, (width, SKETCH_WIDTH), generator=seeded, dtype=torch.int8, device="cpu") * 2 - 1


class Sums:
    """They stay on the host, since the GPU's memory is the model's."""

    def __init__(self, width: int) -> None:
        self.tokens, self.amax = 0, 0.0
        self.squares = torch.zeros(width, dtype=torch.float64, device="cpu")
        self.sketch = torch.zeros(width, SKETCH_WIDTH, dtype=torch.float32, device="cpu")

    def add(self, tokens: torch.Tensor) -> bool:
        """Computes where `tokens` lie. False if some were left out for not being finite."""
        signs = _signs(len(self.squares)).to(tokens.device).float()
        return all([self._add_some(some.float(), signs) for some in torch.split(tokens, TOKENS_AT_ONCE)])

    def _add_some(self, tokens: torch.Tensor, signs: torch.Tensor) -> bool:
        amax = float(tokens.abs().max())
        squares, sketch = tokens.square().sum(0).cpu(), (tokens.T @ (tokens @ signs)).cpu()
        if not (squares.isfinite().all() and sketch.isfinite().all()):
            return False
        # Not in place: the sums may have been made in another inference mode.
        self.squares, self.sketch = self.squares + squares, self.sketch + sketch
        self.tokens, self.amax = self.tokens + len(tokens), max(self.amax, amax)
        return True

    def entry(self, earlier: Entry | None = None) -> Entry:
        """With `earlier`, the entry of both recordings together."""
        squares, tokens, amax = self.squares, self.tokens, self.amax
        factors = [self._factor()] * 2
        if earlier is not None:
            their_squares = earlier.energy.double() * int(earlier.tokens)
            sets = earlier.directions, earlier.rotated_directions
            theirs = [parts.double() * their_squares.sqrt()[:, None] for parts in sets]
            factors = [torch.cat(pair, dim=1) for pair in zip(factors, theirs)]
            squares, tokens, amax = (
                squares + their_squares,
                tokens + int(earlier.tokens),
                max(amax, float(earlier.amax)),
            )
        unit = torch.where(squares > 0, squares.rsqrt(), 0)[:, None]
        # A column's own scale is left to the diagonal. But a rotation mixes the columns, so there the large ones count.
        plain = _strongest(factors[0] * unit)
        rotated = _strongest(factors[1]) * unit
        return Entry(
            (squares / tokens).float(),
            _at_most_one(plain).half(),
            _at_most_one(rotated).half(),
            torch.tensor(amax, dtype=torch.float32, device="cpu"),
            torch.tensor(tokens, dtype=torch.int64, device="cpu"),
        )

    def _factor(self) -> torch.Tensor:
        """`B`, with `H` about `B B'`."""
        sketch = self.sketch.double()
        core = _signs(len(sketch)).double().T @ sketch
        values, vectors = torch.linalg.eigh((core + core.T) / 2)
        # The smaller ones are the rounding of F32.
        kept = values > 1e-6 * values[-1].abs()
        factor: torch.Tensor = sketch @ (vectors[:, kept] * values[kept].rsqrt())
        return factor


def _strongest(factor: torch.Tensor) -> torch.Tensor:
    """The RANK columns that best stand in for `factor` in its product with itself."""
    _, vectors = torch.linalg.eigh(factor.T @ factor)
    best = factor @ vectors.flip(1)[:, :RANK]
    return torch.nn.functional.pad(best, (0, RANK - best.shape[1]))


def _at_most_one(rows: torch.Tensor) -> torch.Tensor:
    return rows / rows.square().sum(1, keepdim=True).sqrt().clamp(min=1)
