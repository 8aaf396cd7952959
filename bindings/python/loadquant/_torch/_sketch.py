"""The statistics of one layer's input: sums of a fixed size while it is recorded, and then a profile's entry.

The second moment `H` of K columns has K x K values. Its product with K x 256 random signs is enough to find its
strongest directions (Nystrom's method), and such products add up.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import torch

RANK = 32
SKETCH_WIDTH = 256
TOKENS_AT_ONCE = 4096  # This bounds the copy in F32.
# A prompt's first token can be thousands of times larger than the rest. At its true size it would dominate the sums,
# and the rounding would serve that token at the cost of all others. So a token that is more than this many times the
# typical size is scaled down to that limit,
SIZE_LIMIT = 8.0
# or further, until all such tokens have this share of the others' energy. Short prompts have many of them.
OVERSIZED_SHARE = 0.25
# A column that only oversized tokens use counts at most this many times as much as others in the choice of directions.
LARGEST_EMPHASIS = 100.0
FEWEST_TOKENS = 64  # Fewer do not show what size is typical, so they wait for more.
LARGEST_NORM = 1e15  # Below this, no sum overflows F32.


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
        self._ordinary_squares = self.squares  # Without the oversized tokens.
        self.sketch = torch.zeros(width, SKETCH_WIDTH, dtype=torch.float32, device="cpu")
        self._waiting = torch.zeros(0, width, dtype=torch.float32, device="cpu")
        self._limit = self._reduced_size = 0.0

    def add(self, tokens: torch.Tensor) -> bool:
        """Computes where `tokens` lie. False if some were left out for not being finite."""
        expected = self.tokens + len(tokens)
        for batch in torch.split(tokens, TOKENS_AT_ONCE):
            batch = batch.float()
            is_finite = batch.square().sum(1) < LARGEST_NORM**2
            batch = batch if is_finite.all() else batch[is_finite]
            if len(batch) == 0:
                continue
            self.tokens, self.amax = self.tokens + len(batch), max(self.amax, float(batch.abs().max()))
            if len(batch) >= FEWEST_TOKENS:
                self._accumulate(batch)
            else:
                self._waiting = torch.cat([self._waiting, batch.cpu()])
                if len(self._waiting) >= FEWEST_TOKENS:
                    self.flush()
        return self.tokens == expected

    def flush(self) -> None:
        """Adds the tokens that are waiting to the sums."""
        if len(self._waiting):
            with torch.autocast("cpu", enabled=False):
                self._accumulate(self._waiting)
            self._waiting = self._waiting[:0].clone()

    def _accumulate(self, tokens: torch.Tensor) -> None:
        norms = tokens.square().sum(1, keepdim=True).sqrt()
        sizes = norms[norms > 0]
        if len(sizes) == 0:
            return
        if len(tokens) >= FEWEST_TOKENS or not self._limit:
            self._limit, self._reduced_size = _limit_and_reduced_size(sizes)
        is_oversized = norms > self._limit
        tokens = tokens * torch.where(is_oversized, self._reduced_size / norms, 1)
        squares = tokens.square()
        signs = _signs(len(self.squares)).to(tokens.device).float()
        # Not in place: the sums may have been made in another inference mode.
        self.squares = self.squares + squares.sum(0).cpu()
        self._ordinary_squares = self._ordinary_squares + squares.masked_fill_(is_oversized, 0).sum(0).cpu()
        self.sketch = self.sketch + (tokens.T @ (tokens @ signs)).cpu()

    def entry(self, earlier: Entry | None = None) -> Entry:
        """Call `flush` first. With `earlier`, the entry of both recordings together."""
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
        emphasis = self._emphasis()
        plain = _strongest(factors[0] * (unit * emphasis)) / emphasis
        rotated = _strongest(factors[1]) * unit
        return Entry(
            (squares / tokens).float(),
            _at_most_one(plain).half(),
            _at_most_one(rotated).half(),
            torch.tensor(amax, dtype=torch.float32, device="cpu"),
            torch.tensor(tokens, dtype=torch.int64, device="cpu"),
        )

    def _emphasis(self) -> torch.Tensor:
        """A factor for each column, which keeps the direction of the oversized tokens among the strongest.

        Such a token may fill only two columns, and would then lose to every direction that many columns share. But all
        later tokens attend to it, so the rounding should let the errors in those columns cancel.
        """
        ratio = torch.where(self.squares > 0, self.squares / self._ordinary_squares, 1)
        return ratio.clamp(max=LARGEST_EMPHASIS).sqrt()[:, None]

    def _factor(self) -> torch.Tensor:
        """`B`, with `H` about `B B'`."""
        sketch = self.sketch.double()
        core = _signs(len(sketch)).double().T @ sketch
        values, vectors = torch.linalg.eigh((core + core.T) / 2)
        # The smaller ones are the rounding of F32.
        kept = values > 1e-6 * values[-1].abs()
        factor: torch.Tensor = sketch @ (vectors[:, kept] * values[kept].rsqrt())
        return factor


def _limit_and_reduced_size(norms: torch.Tensor) -> tuple[float, float]:
    """The norm above which a token is oversized, and the norm to which it is then scaled."""
    # The lower quartile, since most tokens are oversized in a batch with much padding on the left.
    typical = float(norms.quantile(0.25, interpolation="lower"))
    limit = SIZE_LIMIT * typical
    others = norms[norms <= limit]
    energy = OVERSIZED_SHARE * float(others.square().sum()) / max(1, len(norms) - len(others))
    return limit, min(limit, max(typical, math.sqrt(energy)))


def _strongest(factor: torch.Tensor) -> torch.Tensor:
    """The RANK columns that best stand in for `factor` in its product with itself."""
    _, vectors = torch.linalg.eigh(factor.T @ factor)
    best = factor @ vectors.flip(1)[:, :RANK]
    return torch.nn.functional.pad(best, (0, RANK - best.shape[1]))


def _at_most_one(rows: torch.Tensor) -> torch.Tensor:
    return rows / rows.square().sum(1, keepdim=True).sqrt().clamp(min=1)
