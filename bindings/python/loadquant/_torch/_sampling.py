"""Records a bounded sample of a run that a user is waiting for, without changing or failing that run."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from . import _profile_file, _profile_saving
from ._fingerprints import choose_fingerprints
from ._layer_sums import LayerSums, combine
from ._sites import Sites
from ._sketch import MAX_NORM, TOKENS_AT_ONCE, Sums

GOLDEN_RATIO = (math.sqrt(5) - 1) / 2

Activation = Callable[[torch.Tensor], torch.Tensor]


def sample_rows(tensor: torch.Tensor, axes: int, count: int, start: int = 0) -> torch.Tensor:
    """Returns up to `count` rows, spread evenly over the first `axes` axes. Only those rows are copied.

    They are the items from `start` onwards of a fixed sequence, so no random number generator is disturbed.
    """
    total = math.prod(tensor.shape[:axes])
    if total <= count:
        return tensor.reshape(total, -1)
    # With this stride no row is repeated, and the rows do not line up with an image's columns.
    stride = round(total * GOLDEN_RATIO)
    while math.gcd(stride, total) != 1:
        stride += 1
    positions = torch.arange(start, start + count, device=tensor.device) * stride % total
    # `torch.unravel_index` would copy the shape to the device.
    index = [positions // math.prod(tensor.shape[axis + 1 : axes]) % tensor.shape[axis] for axis in range(axes)]
    return tensor[tuple(index)].flatten(1)


def _amax(inputs: torch.Tensor, activation: Activation | None) -> torch.Tensor:
    """Returns the largest magnitude in the finite tokens. An input scale must cover those outside the sample too."""
    if activation is not None:
        # The kernel never stores the whole result, so there may be no memory for it.
        parts = torch.split(inputs.flatten(0, -2), TOKENS_AT_ONCE)
        return torch.stack([_amax(activation(part), None) for part in parts]).amax()
    magnitudes = torch.maximum(inputs.amax(-1), -inputs.amin(-1)).float()
    return torch.where(magnitudes < MAX_NORM, magnitudes, 0).amax()


@dataclass
class RecordedRun:
    """A run's sums in host memory. It does not refer to the model, so another thread can save it."""

    layers: list[tuple[list[str], Sums]]
    fingerprints: dict[str, torch.Tensor]

    def add_to(self, path: Path) -> bool:
        """Adds the run to a profile, which the caller has locked. Returns False if it has no finite token."""
        earlier = _profile_file.Contents() if _profile_saving.is_empty(path) else _profile_file.read(path)
        entries, _ = combine(earlier.entries, self.layers)
        if all(entry is earlier.entries.get(key) for key, entry in entries.items()):
            return False
        contents = replace(earlier, entries=entries, fingerprints=earlier.fingerprints or self.fingerprints)
        _profile_saving.write(path, _profile_file.serialize(contents))
        return True


class RunSampler:
    """Records about `max_tokens` tokens of each linear layer. Unlike `Profile`, it never changes how a model computes.

    So it sees neither compiled code nor stacked experts. `start` chooses the tokens, as in `sample_rows`.
    """

    def __init__(
        self, model: torch.nn.Module, max_tokens: int, spare_memory: Callable[[torch.device], int], start: int = 0
    ) -> None:
        self._model, self._sites = model, Sites(model, convolutions=False)
        self._max_tokens, self._start, self._tokens_per_call = max_tokens, start, 0
        self._is_paused = False
        self._sums = LayerSums()
        self._sums.spare_memory = spare_memory
        self.failure: str | None = None  # Why the recording was abandoned.

    @contextmanager
    def watching(self, tokens_per_call: int) -> Iterator[None]:
        def hook(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self._observe(module, next(iter((*args, *kwargs.values())), None))

        self._tokens_per_call = tokens_per_call
        with ExitStack() as undo:
            for module in self._sites.widths:
                undo.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def abandon(self, cause: str) -> None:
        """Frees the sums, and records nothing more."""
        self.failure = self.failure or cause
        self._sums.empty()
        self._sums.move_to_host()

    def finish(self) -> RecordedRun | None:
        """Frees the device's memory. Returns None if nothing was recorded."""
        self._sums.move_to_host()
        layers = [(self._sites.keys[site], sums) for site, sums in self._sums.by_site.items() if sums.offered]
        if not layers:
            return None
        return RecordedRun(layers, choose_fingerprints(self._model, self._sites, sum(it.width for _, it in layers)))

    def _pause(self, is_paused: bool) -> None:
        self._is_paused = is_paused

    def _observe(self, module: torch.nn.Module, inputs: object, activation: Activation | None = None) -> None:
        """Records a layer's inputs. If a kernel applies an activation function first, it is passed here too."""
        if torch.compiler.is_compiling() or self.failure or self._is_paused or module not in self._sites.widths:
            return
        if not isinstance(inputs, torch.Tensor) or not inputs.is_floating_point() or inputs.is_nested:
            return
        width, before = self._sites.widths[module], self._sums.by_site.get(module)
        if inputs.ndim < 2 or inputs.numel() == 0 or (before is not None and before.offered >= self._max_tokens):
            return

        def plus(sums: Sums, inputs: torch.Tensor) -> Sums:
            rows = sample_rows(inputs, inputs.ndim - 1, self._tokens_per_call, self._start + sums.offered)
            rows = rows if activation is None else activation(rows)
            # A LoRA may have widened the layer.
            return sums.plus(rows, _amax(inputs, activation)) if rows.shape[1] == width else sums

        try:
            # A CUDA graph would repeat our arithmetic long after its tensors were freed.
            if inputs.is_cuda and torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
                return
            with torch.no_grad(), torch.autocast(inputs.device.type, enabled=False):
                # Another layer that reads the same tensor would not apply the activation.
                source = inputs if activation is None else inputs.detach()
                self._sums.add(module, self._sites.keys[module][0], Sums(width), source, plus)
        except Exception as failure:  # The run matters more than its recording.
            self.abandon(f"{type(failure).__name__}: {failure}")
