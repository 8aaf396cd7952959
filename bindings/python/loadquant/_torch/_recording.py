"""Records the inputs of a torch module's layers."""

from __future__ import annotations

import threading
import warnings
from contextlib import ExitStack
from pathlib import Path
from statistics import median_high
from typing import Any

import torch

from .. import _options
from .._api import plan
from .._errors import ErrorCode, LoadquantError
from .._reports import ENOUGH_TOKENS
from . import _profile_file, _profile_saving
from ._fingerprints import choose_fingerprints, first_rows
from ._layer_sums import LayerSums, combine
from ._profile_saving import Snapshot
from ._routing import Mixture
from ._sampling import Activation, sample_rows
from ._sites import Site, Sites
from ._sketch import ExpertSums, Sums
from ._slots import CONVOLUTIONS

MAX_PATCHES = 4096  # The number of a convolution's positions that are sampled in each call.


def _patches(layer: Any, inputs: torch.Tensor) -> torch.Tensor | None:
    """Returns a sample of the patches that a convolution multiplies by its flattened weight, one in each row."""
    axes = len(layer.kernel_size)
    inputs = inputs if inputs.ndim == axes + 2 else inputs[None]
    if inputs.ndim != axes + 2 or inputs.shape[1] != layer.in_channels:
        return None
    spans = [dilation * (size - 1) + 1 for size, dilation in zip(layer.kernel_size, layer.dilation)]
    padding = [span // 2 for span in spans] if isinstance(layer.padding, str) else layer.padding
    # A causal convolution pads its input itself, so the input may be shorter than the kernel.
    sides = [(max(pad, span - size - pad), pad) for pad, span, size in zip(padding, spans, inputs.shape[2:])]
    windows = torch.nn.functional.pad(inputs, [side for pair in reversed(sides) for side in pair])
    for axis, (span, stride, dilation) in enumerate(zip(spans, layer.stride, layer.dilation)):
        windows = windows.unfold(2 + axis, span, stride)[..., ::dilation]
    windows = windows.movedim(1, axes + 1)  # The batch and the position, then the channel and the kernel.
    return sample_rows(windows, axes + 1, MAX_PATCHES)


class Profile:
    """Calibration data for a model, created by `record`.

    Run the model inside a `with` block to record, and enter the block again to add more runs. The object can be used
    wherever a profile's path is accepted. A copy or a pickle holds the data recorded so far, without the model.
    """

    def __init__(self, model: torch.nn.Module, add_to: _options.Path | None, prefix: str, convolutions: bool) -> None:
        if not isinstance(model, torch.nn.Module):
            raise LoadquantError(
                f"record expects a torch module, not {type(model).__name__}. "
                "For a pipeline, pass a component such as pipe.transformer"
            )
        self._model, self._sites = model, Sites(model, prefix, convolutions)
        self._is_paused = False
        self._sums = LayerSums()
        self._non_finite: set[str] = set()
        self._undo: ExitStack | None = None
        self._lock = threading.Lock()
        self._snapshot: Snapshot | None = None
        self._add_to = None if add_to is None else _profile_saving.resolve(add_to)
        self._earlier = _profile_file.Contents()
        if self._add_to is not None and not _profile_saving.is_empty(self._add_to):
            self._earlier = self._read_earlier(self._add_to)

    def __enter__(self) -> Profile:
        if self._undo is not None:
            raise LoadquantError("this profile is already recording. Its with blocks cannot be nested")

        # Use a closure, because a bound method would pull this profile into every deep copy of the model.
        def hook(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self._observe(module, next(iter((*args, *kwargs.values())), None))

        def project(mixture: Mixture, holder: Any, stack: str, rows: torch.Tensor, counts: torch.Tensor) -> Any:
            self._observe_experts((holder, stack), rows, counts)
            return mixture.project(holder, stack, rows, counts)

        with ExitStack() as undo:
            self._sites.observe(project, undo)
            for module in self._sites.widths:
                undo.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        if self._undo is not None:
            self._undo.close()
        self._undo = None
        with self._lock:
            self._sums.move_to_host()

    def save(self, path: _options.Path) -> None:
        """Saves everything recorded so far, replacing any profile at `path`. Warns if there are too few tokens.

        If `path` is the `add_to` file, runs that other processes have added in the meantime are preserved.
        """
        path = _profile_saving.resolve(path)
        with self._lock:
            if path == self._add_to:
                contents = self._add_to_file(path)
            else:
                contents = self._contents()
                _profile_saving.write(path, _profile_file.serialize(contents))
        self._warn(contents)

    def _has_tokens(self) -> bool:
        return bool(self._sums.by_site)

    def _pause(self, is_paused: bool) -> None:
        """Stops or resumes recording inside the `with` block."""
        self._is_paused = is_paused

    def __fspath__(self) -> str:
        """Returns the path of a temporary file that exists until more is recorded or this object is freed."""
        return self._current_snapshot().__fspath__()

    def __reduce__(self) -> tuple[type[Snapshot], tuple[bytes]]:
        return self._current_snapshot().__reduce__()

    def _current_snapshot(self) -> Snapshot:
        with self._lock:
            self._snapshot = self._snapshot or Snapshot(_profile_file.serialize(self._contents()))
            return self._snapshot

    def _add_to_file(self, path: Path) -> _profile_file.Contents:
        with _profile_saving.locked(path):
            contents = self._merged(self._earlier if _profile_saving.is_empty(path) else self._read_earlier(path))
            _profile_saving.write(path, _profile_file.serialize(contents))
        # The file has these runs now, so the next save must not add them again.
        self._earlier, self._snapshot = contents, None
        self._sums.empty()
        return contents

    def _contents(self) -> _profile_file.Contents:
        # A mistyped add_to must not lead to a profile that lacks the earlier runs.
        if self._add_to is not None and not self._earlier.entries:
            raise LoadquantError(
                f"{self._add_to}: the add_to profile does not exist. "
                "Correct the path, or save to it to start a new profile",
                ErrorCode.IO,
            )
        return self._merged(self._earlier)

    def _merged(self, earlier: _profile_file.Contents) -> _profile_file.Contents:
        """Returns the earlier entries combined with the new runs."""
        layers = [(self._sites.keys[site], sums) for site, sums in self._sums.by_site.items()]
        entries, non_finite = combine(earlier.entries, layers)
        self._non_finite |= non_finite
        recorded = [sums for keys, sums in layers if keys[0] in entries]
        if not recorded:
            cause = "Every input had NaN or infinity" if self._non_finite else "Run the model inside the with block"
            raise LoadquantError(f"nothing was recorded. {cause}")
        fingerprints = earlier.fingerprints
        if not any(key.startswith(self._sites.prefix) for key in fingerprints):
            columns = sum(sums.width for sums in recorded)
            fingerprints = {**fingerprints, **choose_fingerprints(self._model, self._sites, columns)}
        return _profile_file.Contents(entries, fingerprints, earlier.is_limited, earlier.sensitivity)

    def _warn(self, saved: _profile_file.Contents) -> None:
        if self._non_finite:
            message = (
                f"Tokens with NaN or infinite values were skipped in {len(self._non_finite)} layer(s), such as "
                f"{min(self._non_finite)}. The profile is usable, but check that the model works in this dtype."
            )
            warnings.warn(message, stacklevel=3)
        keys = (self._sites.keys[module][0] for module in self._sums.by_site)
        tokens = median_high(
            int(saved.entries[key].tokens.double().mean().ceil()) for key in keys if key in saved.entries
        )
        if tokens < ENOUGH_TOKENS:
            name = self._sites.prefix.rstrip(".") or "this model"
            warnings.warn(
                f"The profile of {name} has only {tokens} tokens for a typical "
                f"layer, so calibration may be poor. Record more inputs to reach at least {ENOUGH_TOKENS}.",
                stacklevel=3,
            )

    def _observe(self, module: torch.nn.Module, inputs: object, activation: Activation | None = None) -> None:
        """Records a layer's inputs. If a kernel applies an activation function first, it is passed here too."""
        if not isinstance(inputs, torch.Tensor) or inputs.is_meta or not inputs.is_floating_point():
            return
        # A deep copy of the model has the hook too.
        if module not in self._sites.keys or inputs.numel() == 0 or self._is_paused:
            return
        with self._lock, torch.no_grad(), torch.autocast(inputs.device.type, enabled=False):
            self._snapshot = None
            inputs = inputs if activation is None else activation(inputs)
            if isinstance(module, CONVOLUTIONS) and (inputs := _patches(module, inputs.detach())) is None:
                return
            width, key = self._sites.widths[module], self._sites.keys[module][0]
            for part in inputs.unbind() if inputs.is_nested else [inputs]:
                if part.ndim > 0 and part.shape[-1] == width:
                    self._sums.add(module, key, Sums(width), part, lambda sums, it: sums.plus(it.reshape(-1, width)))

    def _observe_experts(self, site: Site, rows: torch.Tensor, counts: torch.Tensor) -> None:
        if site not in self._sites.keys or rows.is_meta or self._is_paused:
            return
        with self._lock, torch.no_grad(), torch.autocast(rows.device.type, enabled=False):
            self._snapshot = None
            empty = ExpertSums.empty(len(counts), rows.shape[-1])
            self._sums.add(
                site, self._sites.keys[site][0], empty, rows, lambda sums, it: sums.plus(it, counts.tolist())
            )

    def _read_earlier(self, path: Path) -> _profile_file.Contents:
        """Reads a profile, and checks that its entries under this prefix belong to this model."""
        earlier = _profile_file.read(path)
        if not any(key.startswith(self._sites.prefix) for key in earlier.entries):
            return earlier
        widths = {key: width for module, width in self._sites.widths.items() for key in self._sites.keys[module]}
        own = [key for keys in self._sites.keys.values() for key in keys]
        if not any(key in earlier.entries for key in own):
            cause = f"the profile has none of this model's layers, such as '{own[0]}'. Check add_to and prefix"
            raise LoadquantError(f"{path}: {cause}", ErrorCode.INVALID_OPTIONS)
        # The library does the check, on a stub model in which only the fingerprinted weights have values.
        stub = {key: torch.zeros(1, width, device="cpu") for key, width in widths.items()}
        rows = first_rows(self._model, self._sites)
        stub.update({key: row for key, row in rows.items() if key in earlier.fingerprints})
        if widths:
            plan(stub, recipe="all-linear", format="int8", target="none", profile=path)
        return earlier
