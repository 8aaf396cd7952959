"""Records the inputs of a torch module's linear layers."""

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
from . import _profile_file, _profile_saving
from ._profile_saving import Snapshot
from ._sketch import Entry, Sums

LANDMARK, MOST_LANDMARKS, COLUMNS_PER_LANDMARK = 32, 32, 256
FLOATS = torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2
ENOUGH_TOKENS = 1024  # As the library has it. Its own count, in a file of several models, could be another's.


class Profile:
    """It records inside a `with` block. Enter it again to add more runs.

    It is accepted wherever a profile's path is. A copy or a pickle holds what is recorded so far, without the model.
    """

    def __init__(self, model: torch.nn.Module, add_to: _options.Path | None, prefix: str) -> None:
        if not isinstance(model, torch.nn.Module):
            raise LoadquantError(f"record takes a torch module, not {type(model).__name__}; of a pipeline, take one")
        self._model, self._prefix = model, prefix
        self._layers: dict[torch.nn.Module, list[str]] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            # Quantized layers have all sorts of classes, but they keep this attribute.
            if isinstance(getattr(module, "in_features", None), int):
                self._layers.setdefault(module, []).append(self._key(f"{name}.weight" if name else "weight"))
        if not self._layers:
            raise LoadquantError(f"this {type(model).__name__} has no linear layers to record")
        self._sums: dict[torch.nn.Module, Sums] = {}
        self._spoiled: set[str] = set()
        self._undo: ExitStack | None = None
        self._lock = threading.Lock()
        self._snapshot: Snapshot | None = None
        self._add_to = None if add_to is None else _profile_saving.resolve(add_to)
        self._earlier = _profile_file.Contents()
        if self._add_to is not None and not _profile_saving.is_empty(self._add_to):
            self._earlier = self._read_earlier(self._add_to)

    def __enter__(self) -> Profile:
        if self._undo is not None:
            raise LoadquantError("this profile is recording already")

        # A function, where a method would take this profile into any deep copy of the model.
        def hook(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self._observe(module, next(iter((*args, *kwargs.values())), None))

        with ExitStack() as undo:
            # Code that is compiled already would not call the hooks.
            if hasattr(torch.compiler, "set_stance"):
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            for module in self._layers:
                undo.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        if self._undo is not None:
            self._undo.close()
        self._undo = None

    def save(self, path: _options.Path) -> None:
        """Writes all that is recorded so far, in place of any profile at `path`. It warns of too few tokens.

        If `path` is the file `add_to`, runs that others have added to it in the meantime are kept.
        """
        path = _profile_saving.resolve(path)
        with self._lock:
            if path == self._add_to:
                contents = self._add_to_file(path)
            else:
                contents = self._contents()
                _profile_saving.write(path, _profile_file.serialize(contents))
        self._warn(contents)

    def __fspath__(self) -> str:
        """A temporary file, which lasts until more is recorded or this object is freed."""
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
        self._sums = {module: Sums(len(sums.squares)) for module, sums in self._sums.items()}
        return contents

    def _contents(self) -> _profile_file.Contents:
        # A mistyped add_to must not lead to a profile that lacks the earlier runs.
        if self._add_to is not None and not self._earlier.entries:
            raise LoadquantError(
                f"{self._add_to}: add_to names no profile. Save to that path to start one there", ErrorCode.IO
            )
        return self._merged(self._earlier)

    def _merged(self, earlier: _profile_file.Contents) -> _profile_file.Contents:
        """The earlier entries, with the runs that are not in them yet."""
        if not any(sums.tokens or self._layers[module][0] in earlier.entries for module, sums in self._sums.items()):
            cause = "every input held a NaN or an infinity" if self._spoiled else "run the model inside the with block"
            raise LoadquantError(f"nothing was recorded: {cause}")
        recorded = {module: sums for module, sums in self._sums.items() if sums.tokens}
        entries = dict(earlier.entries)
        distinct: dict[object, Entry] = {}
        for module, sums in recorded.items():
            sums.flush()
            for key in self._layers[module]:
                entry = entries.get(key)
                # q, k and v have one input, and so the same sums.
                identity = id(entry), sums.tokens, sums.squares.numpy().tobytes(), sums.sketch[0].numpy().tobytes()
                entries[key] = distinct[identity] = distinct.get(identity) or sums.entry(entry)
        landmarks = earlier.landmarks
        if not any(key.startswith(self._prefix) for key in landmarks):
            landmarks = {**landmarks, **self._landmarks(sum(len(sums.squares) for sums in recorded.values()))}
        return _profile_file.Contents(entries, landmarks, earlier.is_limited)

    def _warn(self, saved: _profile_file.Contents) -> None:
        if self._spoiled:
            message = (
                f"tokens that were not finite are left out, in {len(self._spoiled)} layers from {min(self._spoiled)}"
            )
            warnings.warn(message, stacklevel=3)
        keys = (self._layers[module][0] for module in self._sums)
        tokens = median_high(int(saved.entries[key].tokens) for key in keys if key in saved.entries)
        if tokens < ENOUGH_TOKENS:
            warnings.warn(
                f"{self._prefix.rstrip('.') or 'the profile'} has too few tokens: {tokens} for a typical layer, "
                f"where it should have {ENOUGH_TOKENS} or more. Add runs with other inputs",
                stacklevel=3,
            )

    def _key(self, name: str) -> str:
        """A compiled module has the keys of the plain one."""
        return self._prefix + name.replace("_orig_mod.", "")

    def _observe(self, module: torch.nn.Module, inputs: object) -> None:
        if not isinstance(inputs, torch.Tensor) or inputs.is_meta or not inputs.is_floating_point():
            return
        # A deep copy of the model has the hook too.
        if module not in self._layers or inputs.numel() == 0:
            return
        with self._lock, torch.no_grad(), torch.autocast(inputs.device.type, enabled=False):
            self._snapshot = None
            for part in inputs.unbind() if inputs.is_nested else [inputs]:
                if part.ndim == 0 or part.shape[-1] != module.in_features:
                    return
                if module not in self._sums:
                    self._sums[module] = Sums(part.shape[-1])
                if not self._sums[module].add(part.detach().reshape(-1, part.shape[-1])):
                    self._spoiled.add(self._layers[module][0])

    def _first_rows(self) -> dict[str, torch.Tensor]:
        """Of the vectors and matrices that hold floats, and enough of them for a landmark."""
        return {
            self._key(name): tensor.detach()[: 1 if tensor.ndim == 2 else None].to("cpu", torch.float32, copy=True)
            for name, tensor in self._model.named_parameters()
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.dtype in FLOATS and not tensor.is_meta
            if tensor.ndim in (1, 2) and tensor.shape[-1] >= LANDMARK and tensor.numel() > 0
        }

    def _landmarks(self, columns: int) -> dict[str, torch.Tensor]:
        """Vectors are preferred, since neither a quantizer nor most LoRAs change them."""
        starts = {key: row[..., :LANDMARK] for key, row in self._first_rows().items()}
        # Values that hardly differ would be all rounding, in a copy of the model in BF16.
        varied = {
            key: start
            for key, start in starts.items()
            if start.isfinite().all() and len(set(start.bfloat16().flatten().tolist())) >= 8
        }
        keys = [key for key, start in varied.items() if start.ndim == 1] or list(varied)
        count = min(MOST_LANDMARKS, max(1, columns // COLUMNS_PER_LANDMARK))
        return {key: varied[key].flatten().clone() for key in keys[:: max(1, len(keys) // count)][:count]}

    def _read_earlier(self, path: Path) -> _profile_file.Contents:
        """What the file has under this prefix must be of this model."""
        earlier = _profile_file.read(path)
        if not any(key.startswith(self._prefix) for key in earlier.entries):
            return earlier
        widths: dict[str, Any] = {key: module.in_features for module, keys in self._layers.items() for key in keys}
        if widths.keys().isdisjoint(earlier.entries):
            cause = f"it has none of this model's layers under their names here, such as '{next(iter(widths))}'"
            raise LoadquantError(f"{path}: {cause}", ErrorCode.INVALID_OPTIONS)
        # The library judges that, on a model of which only the landmarks have values.
        outline = {key: torch.zeros(1, width, device="cpu") for key, width in widths.items()}
        outline.update({key: row for key, row in self._first_rows().items() if key in earlier.landmarks})
        plan(outline, recipe="all-linear", format="int8", target="none", profile=path)
        return earlier
