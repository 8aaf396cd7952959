"""Accumulates statistics of a layer's inputs in fixed memory, and turns them into a profile entry.

The second-moment matrix `H` of K columns has K x K values. Multiplying it by K x 256 random signs gives a sketch that
is enough to find its principal directions (the Nystrom method), and sketches can be summed.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

RANK = 32
SKETCH_WIDTH = 256
EXPERT_SKETCH_WIDTH = 64  # A model has thousands of experts, and each sees few tokens.
TOKENS_AT_ONCE = 4096  # Limits the size of the float32 copy.
# A prompt's first token can be thousands of times larger than the rest. It would dominate the sums, and calibration
# would favor it over all other tokens. A token above this multiple of the typical norm is an outlier, and is scaled
# down to that limit.
SIZE_LIMIT = 8.0
# Outliers are scaled down further until they have this share of the other tokens' energy. Short prompts have many.
OUTLIER_SHARE = 0.25
# When directions are chosen, a column that only outlier tokens use is weighted up by at most this factor.
MAX_EMPHASIS = 100.0
MIN_BATCH_TOKENS = 64  # Smaller batches are buffered, because they do not show the typical norm.
MAX_NORM = 1e15  # Below this, no sum overflows F32.


class Entry(NamedTuple):
    """The fields are named, typed and shaped as in the file."""

    energy: torch.Tensor
    directions: torch.Tensor
    rotated_directions: torch.Tensor
    amax: torch.Tensor
    tokens: torch.Tensor


@lru_cache(maxsize=16)
def _signs(width: int, sketch_width: int) -> torch.Tensor:
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(2, (width, sketch_width), generator=seeded, dtype=torch.int8, device="cpu") * 2 - 1


class Sums:
    """Running sums for one layer. They are kept on the CPU to leave GPU memory for the model."""

    def __init__(self, width: int, sketch_width: int = SKETCH_WIDTH) -> None:
        self.width, self.tokens, self.amax = width, 0, 0.0
        self.squares = torch.zeros(width, dtype=torch.float64, device="cpu")
        self._ordinary_squares = self.squares  # Without the outlier tokens.
        self.sketch = torch.zeros(width, sketch_width, dtype=torch.float32, device="cpu")
        self._waiting = torch.zeros(0, width, dtype=torch.float32, device="cpu")
        self._limit = self._reduced_size = 0.0

    def emptied(self) -> Sums:
        return Sums(*self.sketch.shape)

    def identity(self) -> Hashable:
        """Returns a value that is equal for layers with the same input, such as q, k and v."""
        return self.tokens, self.squares.numpy().tobytes(), self.sketch[0].numpy().tobytes()

    def add(self, tokens: torch.Tensor) -> bool:
        """Adds tokens, computing on their device. Returns False if any were skipped because they were not finite."""
        expected = self.tokens + len(tokens)
        for batch in torch.split(tokens, TOKENS_AT_ONCE):
            batch = batch.float()
            is_finite = batch.square().sum(1) < MAX_NORM**2
            batch = batch if is_finite.all() else batch[is_finite]
            if len(batch) == 0:
                continue
            self.tokens, self.amax = self.tokens + len(batch), max(self.amax, float(batch.abs().max()))
            if len(batch) >= MIN_BATCH_TOKENS:
                self._accumulate(batch)
            else:
                self._waiting = torch.cat([self._waiting, batch.cpu()])
                if len(self._waiting) >= MIN_BATCH_TOKENS:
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
        if len(tokens) >= MIN_BATCH_TOKENS or not self._limit:
            self._limit, self._reduced_size = _limit_and_reduced_size(sizes)
        is_outlier = norms > self._limit
        tokens = tokens * torch.where(is_outlier, self._reduced_size / norms, 1)
        squares = tokens.square()
        signs = _signs(*self.sketch.shape).to(tokens.device).float()
        # Not in place: the sums may have been made in another inference mode.
        self.squares = self.squares + squares.sum(0).cpu()
        self._ordinary_squares = self._ordinary_squares + squares.masked_fill_(is_outlier, 0).sum(0).cpu()
        self.sketch = self.sketch + (tokens.T @ (tokens @ signs)).cpu()

    def entry(self, earlier: Entry | None = None) -> Entry:
        """Returns the profile entry, combined with `earlier` if given. Call `flush` first."""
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
        # Columns are normalized, because the diagonal already holds their scale. The rotated directions use the
        # original scale, because a rotation mixes columns and the large ones then dominate.
        emphasis = self._emphasis()
        plain = _principal_directions(factors[0] * (unit * emphasis)) / emphasis
        rotated = _principal_directions(factors[1]) * unit
        return Entry(
            (squares / max(1, tokens)).float(),
            _clamp_row_norms(plain).half(),
            _clamp_row_norms(rotated).half(),
            torch.tensor(amax, dtype=torch.float32, device="cpu"),
            torch.tensor(tokens, dtype=torch.int64, device="cpu"),
        )

    def _emphasis(self) -> torch.Tensor:
        """Returns a factor for each column that keeps the outlier tokens' direction among the principal ones.

        An outlier may use only two columns, and would then rank below every direction that many columns share. However,
        all later tokens attend to it, so calibration should make the errors in those columns cancel.
        """
        ratio = torch.where(self.squares > 0, self.squares / self._ordinary_squares, 1)
        return ratio.clamp(max=MAX_EMPHASIS).sqrt()[:, None]

    def _factor(self) -> torch.Tensor:
        """Returns a matrix `B` such that `B @ B.T` approximates `H`."""
        sketch = self.sketch.double()
        core = _signs(*sketch.shape).double().T @ sketch
        values, vectors = torch.linalg.eigh((core + core.T) / 2)
        # Smaller eigenvalues are float32 rounding noise.
        kept = values > 1e-6 * values[-1].abs()
        factor: torch.Tensor = sketch @ (vectors[:, kept] * values[kept].rsqrt())
        return factor


class ExpertSums:
    """Running sums for each expert of a stack. Their entries are concatenated."""

    def __init__(self, experts: int, width: int) -> None:
        self.width = width
        self._experts = [Sums(width, EXPERT_SKETCH_WIDTH) for _ in range(experts)]

    @property
    def tokens(self) -> int:
        return sum(sums.tokens for sums in self._experts)

    def emptied(self) -> ExpertSums:
        return ExpertSums(len(self._experts), self.width)

    def identity(self) -> Hashable:
        return tuple(sums.identity() for sums in self._experts)

    def add(self, tokens: torch.Tensor, counts: Sequence[int]) -> bool:
        """Adds the next `counts[e]` tokens to expert `e`."""
        shares = zip(self._experts, torch.split(tokens[: sum(counts)], list(counts)))
        return all([sums.add(own) for sums, own in shares if len(own)])

    def flush(self) -> None:
        for sums in self._experts:
            sums.flush()

    def entry(self, earlier: Entry | None = None) -> Entry:
        def share(expert: int) -> Entry | None:
            if earlier is None:
                return None
            columns = slice(expert * self.width, (expert + 1) * self.width)
            return Entry(*(part[columns] for part in earlier[:3]), earlier.amax, earlier.tokens[expert])  # type: ignore[call-arg]

        energy, plain, rotated, amax, tokens = zip(*(it.entry(share(index)) for index, it in enumerate(self._experts)))
        return Entry(
            torch.cat(energy), torch.cat(plain), torch.cat(rotated), torch.stack(amax).max(), torch.stack(tokens)
        )


def _limit_and_reduced_size(norms: torch.Tensor) -> tuple[float, float]:
    """Returns the norm above which a token is an outlier, and the norm that outliers are scaled to."""
    # Use the lower quartile, because most tokens are outliers in a batch with a lot of left padding.
    typical = float(norms.quantile(0.25, interpolation="lower"))
    limit = SIZE_LIMIT * typical
    others = norms[norms <= limit]
    energy = OUTLIER_SHARE * float(others.square().sum()) / max(1, len(norms) - len(others))
    return limit, min(limit, max(typical, math.sqrt(energy)))


def _principal_directions(factor: torch.Tensor) -> torch.Tensor:
    """Returns the matrix `best` with RANK columns for which `best @ best.T` is closest to `factor @ factor.T`."""
    _, vectors = torch.linalg.eigh(factor.T @ factor)
    best = factor @ vectors.flip(1)[:, :RANK]
    return torch.nn.functional.pad(best, (0, RANK - best.shape[1]))


def _clamp_row_norms(rows: torch.Tensor) -> torch.Tensor:
    return rows / rows.square().sum(1, keepdim=True).sqrt().clamp(min=1)
