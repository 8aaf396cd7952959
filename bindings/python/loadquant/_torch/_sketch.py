"""Accumulates statistics of a layer's inputs in fixed memory, and turns them into a profile entry.

The second-moment matrix `H` of K columns has K x K values. Multiplying it by K x 256 random signs gives a sketch that
is enough to find its principal directions (the Nystrom method), and sketches can be summed.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from copy import copy
from functools import lru_cache
from typing import NamedTuple

import torch

CPU = torch.device("cpu")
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


class _Totals(NamedTuple):
    """What is known about the tokens so far. Every field is a tensor, so that no update waits for the device."""

    tokens: torch.Tensor
    amax: torch.Tensor
    ordinary_squares: torch.Tensor
    outlier_squares: torch.Tensor
    limit: torch.Tensor  # The norm above which a token is an outlier, or 0 if no batch has shown it yet.
    reduced_size: torch.Tensor  # The norm that outliers are scaled to.

    @classmethod
    def zeros(cls, width: int, device: torch.device) -> _Totals:
        zero, zeros = (torch.zeros(shape, dtype=torch.float32, device=device) for shape in ((), (width,)))
        return cls(zero.long(), zero, zeros, zeros, zero, zero)

    def to(self, device: torch.device) -> _Totals:
        return _Totals(*(part.to(device) for part in self))


@lru_cache(maxsize=16)
def _signs(width: int, sketch_width: int) -> torch.Tensor:
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(2, (width, sketch_width), generator=seeded, dtype=torch.int8, device="cpu") * 2 - 1


@lru_cache(maxsize=16)
def signs_on(device: torch.device, width: int, sketch_width: int) -> torch.Tensor:
    """Clear this function's cache after recording, because it holds device memory."""
    return _signs(width, sketch_width).to(device).float()


def is_host(device: torch.device) -> bool:
    return device.type == "cpu"


class Sums:
    """Running sums for one layer. They never change: each method returns new sums, so layers can share them.

    Until there are more tokens than the sketch is wide, the tokens themselves are kept. They are no larger than the
    sketch, they need no arithmetic while the model runs, and they give the exact directions.
    """

    def __init__(self, width: int, sketch_width: int = SKETCH_WIDTH) -> None:
        self.width, self._sketch_width = width, sketch_width
        self.offered = 0  # The number of tokens, including those that are skipped because they are not finite.
        self._batches: tuple[torch.Tensor, ...] = ()  # These are not in the totals yet.
        self._small_batch: torch.Tensor | None = None  # Nor is this, which waits until it has MIN_BATCH_TOKENS.
        self._totals: _Totals | None = None
        self._sketch: torch.Tensor | None = None
        self._rows: tuple[torch.Tensor, ...] = ()  # After `flushed`, the limited tokens if there is no sketch.

    def emptied(self) -> Sums:
        return Sums(self.width, self._sketch_width)

    @property
    def device_bytes(self) -> int:
        parts = *self._batches, self._small_batch, self._sketch, *(self._totals or ())
        return sum(part.nbytes for part in parts if part is not None and not is_host(part.device))

    def on_host(self) -> Sums:
        sums = copy(self)
        sums._batches = tuple(batch.cpu() for batch in self._batches)
        sums._small_batch, sums._sketch = (it if it is None else it.cpu() for it in (self._small_batch, self._sketch))
        sums._totals = self._totals and self._totals.to(CPU)
        return sums

    def plus(self, tokens: torch.Tensor, amax: torch.Tensor | None = None) -> Sums:
        """Adds tokens on their own device, without waiting for it. If they are a sample, `amax` covers them all."""
        sums, device = copy(self), tokens.device
        sums.offered += len(tokens)
        if amax is not None:
            totals = sums._totals_on(device)
            sums._totals = totals._replace(amax=torch.maximum(totals.amax, amax))
        is_sketched = sums.offered > self._sketch_width
        for batch in torch.split(tokens, TOKENS_AT_ONCE):
            # Tokens that are kept must be copied, because the model may overwrite them.
            if len(batch) >= MIN_BATCH_TOKENS:
                sums._batches += (batch if is_sketched else batch.clone(),)
                continue
            waiting = sums._small_batch
            sums._small_batch = batch.clone() if waiting is None else torch.cat([waiting.to(device), batch])
            if len(sums._small_batch) >= MIN_BATCH_TOKENS:
                sums._batches, sums._small_batch = (*sums._batches, sums._small_batch), None
        if is_sketched:
            sums._accumulate_batches(device)
        return sums

    def flushed(self) -> Sums:
        """Returns the sums with no token waiting, on the CPU. Only these have `tokens`, `identity` and `entry`."""
        sums = self.on_host()
        if sums._small_batch is not None:
            sums._batches, sums._small_batch = (*sums._batches, sums._small_batch), None
        sums._accumulate_batches(CPU)
        return sums

    @property
    def tokens(self) -> int:
        return int(self._totals_on(CPU).tokens)

    def identity(self) -> Hashable:
        """Returns a value that is equal for layers with the same input, such as q, k and v."""
        samples = [rows[:, 0] for rows in self._rows] if self._sketch is None else [self._sketch[0]]
        return tuple(part.numpy().tobytes() for part in (*self._totals_on(CPU), *samples))

    def _totals_on(self, device: torch.device) -> _Totals:
        return _Totals.zeros(self.width, device) if self._totals is None else self._totals.to(device)

    def _accumulate_batches(self, device: torch.device) -> None:
        for batch in self._batches:
            self._totals, tokens, scales = _with_batch(self._totals_on(device), batch.to(device).float())
            if self.offered <= self._sketch_width:
                self._rows += (tokens * scales,)
                continue
            projected = (tokens @ signs_on(device, self.width, self._sketch_width)).mul_(scales).mul_(scales)
            if self._sketch is None:
                self._sketch = tokens.T @ projected
            else:
                self._sketch = torch.addmm(self._sketch.to(device), tokens.T, projected)
        self._batches = ()

    def entry(self, earlier: Entry | None = None) -> Entry:
        """Returns the profile entry, combined with `earlier` if given."""
        totals = self._totals_on(CPU)
        ordinary_squares = totals.ordinary_squares.double()
        squares, tokens, amax = ordinary_squares + totals.outlier_squares, self.tokens, float(totals.amax)
        emphasis = _emphasis(squares, ordinary_squares)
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
        # F32 is twice as fast, but only precise enough for the normalized columns.
        plain = _principal_directions((factors[0] * (unit * emphasis)).float()) / emphasis
        rotated = _principal_directions(factors[1]) * unit
        return Entry(
            (squares / max(1, tokens)).float(),
            _clamp_row_norms(plain).half(),
            _clamp_row_norms(rotated).half(),
            torch.tensor(amax, dtype=torch.float32, device="cpu"),
            torch.tensor(tokens, dtype=torch.int64, device="cpu"),
        )

    def _factor(self) -> torch.Tensor:
        """Returns a matrix `B` such that `B @ B.T` approximates `H`."""
        if self._sketch is None:
            return torch.cat(self._rows or [torch.zeros(1, self.width, device=CPU)]).double().T
        sketch = self._sketch.double()
        core = _signs(*sketch.shape).double().T @ sketch
        values, vectors = torch.linalg.eigh((core + core.T) / 2)
        # Smaller eigenvalues are float32 rounding noise.
        kept = values > 1e-6 * values[-1].abs()
        factor: torch.Tensor = sketch @ (vectors[:, kept] * values[kept].rsqrt())
        return factor


class ExpertSums:
    """Running sums for each expert of a stack, with the methods of `Sums`. Their entries are concatenated."""

    def __init__(self, experts: Iterable[Sums]) -> None:
        self._experts = list(experts)
        self.width, self.offered = self._experts[0].width, sum(sums.offered for sums in self._experts)

    @classmethod
    def empty(cls, experts: int, width: int) -> ExpertSums:
        return cls([Sums(width, EXPERT_SKETCH_WIDTH)] * experts)

    def emptied(self) -> ExpertSums:
        return self.empty(len(self._experts), self.width)

    @property
    def device_bytes(self) -> int:
        return sum(sums.device_bytes for sums in self._experts)

    def on_host(self) -> ExpertSums:
        return ExpertSums(sums.on_host() for sums in self._experts)

    def plus(self, tokens: torch.Tensor, counts: Sequence[int]) -> ExpertSums:
        """Adds the next `counts[e]` tokens to expert `e`."""
        shares = zip(self._experts, torch.split(tokens[: sum(counts)], list(counts)))
        return ExpertSums(sums.plus(own) if len(own) else sums for sums, own in shares)

    def flushed(self) -> ExpertSums:
        return ExpertSums(sums.flushed() for sums in self._experts)

    @property
    def tokens(self) -> int:
        return sum(sums.tokens for sums in self._experts)

    def identity(self) -> Hashable:
        return tuple(sums.identity() for sums in self._experts)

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


def _with_batch(totals: _Totals, tokens: torch.Tensor) -> tuple[_Totals, torch.Tensor, torch.Tensor]:
    """Returns the new totals, the finite tokens, and a column of the factors that limit the outliers among them."""
    is_large = len(tokens) >= MIN_BATCH_TOKENS
    squares = tokens.square()
    energies = squares.sum(1, keepdim=True)
    is_finite = energies < MAX_NORM**2
    if not is_host(tokens.device):
        # Removing tokens would have to wait for their number. A token of zeros adds nothing either.
        tokens, squares, energies = (torch.where(is_finite, part, 0) for part in (tokens, squares, energies))
    elif not is_finite.all():
        tokens, squares, energies = (part[is_finite[:, 0]] for part in (tokens, squares, energies))
        if len(tokens) == 0:
            return totals, tokens, energies
    norms = energies.sqrt()
    limit, reduced_size = _limit_and_reduced_size(norms[:, 0])
    is_current = (limit > 0) & ((totals.limit == 0) | is_large)
    limit = torch.where(is_current, limit, totals.limit)
    reduced_size = torch.where(is_current, reduced_size, totals.reduced_size)
    is_outlier = norms > limit
    scales = torch.where(is_outlier, reduced_size / norms, 1)
    lowest, highest = torch.aminmax(tokens)
    outlier_squares = (is_outlier * scales.square())[:, 0] @ squares
    totals = _Totals(
        totals.tokens + is_finite.sum(),
        torch.maximum(totals.amax, torch.maximum(highest, -lowest)),
        totals.ordinary_squares + squares.mul_(~is_outlier).sum(0),
        totals.outlier_squares + outlier_squares,
        limit,
        reduced_size,
    )
    return totals, tokens, scales


def _limit_and_reduced_size(norms: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the norm above which a token is an outlier, and the norm that outliers are scaled to."""
    # Use the lower quartile, because most tokens are outliers in a batch with a lot of left padding. Zeros are left
    # out of it, and are sorted first.
    count = (norms > 0).sum(0, keepdim=True)
    typical = norms.sort().values.gather(0, len(norms) - count + (count - 1) // 4)[0]
    limit = SIZE_LIMIT * typical
    is_outlier = norms > limit
    energy = OUTLIER_SHARE * (norms.square() * ~is_outlier).sum() / is_outlier.sum().clamp(min=1)
    return limit, torch.minimum(limit, torch.maximum(typical, energy.sqrt()))


def _emphasis(squares: torch.Tensor, ordinary_squares: torch.Tensor) -> torch.Tensor:
    """Returns a factor for each column that keeps the outlier tokens' direction among the principal ones.

    An outlier may use only two columns, and would then rank below every direction that many columns share. However,
    all later tokens attend to it, so calibration should make the errors in those columns cancel.
    """
    return torch.where(squares > 0, squares / ordinary_squares, 1).clamp(max=MAX_EMPHASIS).sqrt()[:, None]


def _principal_directions(factor: torch.Tensor) -> torch.Tensor:
    """Returns the matrix `best` with RANK columns for which `best @ best.T` is closest to `factor @ factor.T`."""
    # In F32 the solver may not converge if many eigenvalues are zero, as they are with padding.
    _, vectors = torch.linalg.eigh((factor.T @ factor).double())
    best = factor @ vectors.flip(1)[:, :RANK].to(factor.dtype)
    return torch.nn.functional.pad(best, (0, RANK - best.shape[1]))


def _clamp_row_norms(rows: torch.Tensor) -> torch.Tensor:
    return rows / rows.square().sum(1, keepdim=True).sqrt().clamp(min=1)
