"""Keeps the result of a calibration, under a hash of the model's contents and of the inputs."""

from __future__ import annotations

import hashlib
import io
import json
import os
import pickle
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch.utils._pytree import tree_leaves

from ... import _ffi
from ..._api import inspect
from ..._errors import LoadquantError
from ..._files import draft_file
from ..._reports import Quality
from .. import _profile_file, _profile_saving
from .._machine import cache_folder
from ._quality import Expected

# Reading a whole model would take as long as loading it, so each weight is sampled at this many places.
PLACES, VALUES_PER_PLACE = 16, 256
HELD_BACK = "held-back.bin"  # The SHA-256 of the rest of the file, followed by the output of `torch.save`.


def digest(*facts: object) -> str:
    """Hashes plain values, tensors, modules and the contents of files, in any nesting."""
    hasher = hashlib.sha256(_ffi.library().lq_version())
    for part in _as_bytes(facts):
        hasher.update(len(part).to_bytes(8, "little") + part)
    return hasher.hexdigest()[:32]


def _as_bytes(value: object) -> Iterable[bytes]:
    if isinstance(value, Path) and value.suffix == ".safetensors":
        with safe_open(value, "pt") as tensors:
            for name in sorted(tensors.keys()):
                yield from _sample(name, tensors.get_tensor(name))
    elif isinstance(value, Path):
        with value.open("rb") as file:
            yield from iter(partial(file.read, 1 << 24), b"")
    elif isinstance(value, torch.nn.Module):
        yield settings_of(getattr(value, "config", None)).encode()
        yield from (_behavior_of(module).encode() for module in value.modules())
        for name, tensor in value.state_dict().items():
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                yield from _sample(name, tensor)
    elif isinstance(value, torch.Tensor):
        yield f"{value.dtype} {tuple(value.shape)}".encode()
        yield value.detach().to("cpu", copy=True).contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    elif isinstance(value, (Mapping, list, tuple)):
        yield f"{len(value)} items".encode()
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _as_bytes(item)
    elif value is None or isinstance(value, (str, int, float, torch.dtype)):
        yield repr(value).encode()
    else:
        raise UnknownContents


def _sample(name: str, tensor: torch.Tensor) -> Iterable[bytes]:
    values = tensor.flatten()
    if len(values) > PLACES * VALUES_PER_PLACE:
        values = values.unfold(0, VALUES_PER_PLACE, (len(values) - VALUES_PER_PLACE) // (PLACES - 1))
    return _as_bytes([name, tensor.shape, values])


def _behavior_of(module: torch.nn.Module) -> str:
    """Returns what determines a module's output besides its tensors, such as its code and the scale of an adapter."""
    own = {name: value for name, value in vars(module).items() if name not in ("training", "name_or_path")}
    plain = [item for item in own.items() if all(isinstance(it, (int, float, str)) for it in tree_leaves(item[1]))]
    return repr([type(module).__name__, getattr(getattr(module.forward, "__code__", None), "co_code", None), plain])


class UnknownContents(Exception):
    """Something cannot be hashed, such as a function, so its calibration is not cached."""


def settings_of(config: Any) -> str:
    """Returns a model's config as text, without the paths and versions that do not affect its output."""
    fields = config.to_dict() if hasattr(config, "to_dict") else config if isinstance(config, Mapping) else {}
    ignored = ("quantization_config", "transformers_version")
    kept = {name: value for name, value in fields.items() if not name.startswith("_") and name not in ignored}
    return repr(sorted(kept.items()))


class Calibrated:
    """The profile of one module, the original's outputs on held-back inputs, and the qualities measured so far."""

    def __init__(self, profile: os.PathLike[str], expected: list[Expected], folder: Path | None = None) -> None:
        self.profile, self.expected, self._folder = profile, expected, folder

    def __deepcopy__(self, _: object) -> Calibrated:
        return self

    def quality(self, result: str) -> Quality | None:
        if self._folder is not None:
            with suppress(OSError, ValueError, LookupError, TypeError):
                stored = json.loads((self._folder / f"quality-{result}.json").read_bytes())
                return {"metric": str(stored["metric"]), "value": float(stored["value"])}
        return None

    def store_quality(self, result: str, quality: Quality) -> None:
        if self._folder is not None:
            with suppress(OSError), draft_file(self._folder) as draft:
                draft.write_text(json.dumps(quality))
                draft.replace(self._folder / f"quality-{result}.json")


def _folder(key: str) -> Path:
    return cache_folder() / "calibration" / key


def load(key: str | None) -> dict[str, Calibrated] | None:
    """Returns the stored result for each module, or None if it is missing or damaged."""
    if key is None:
        return None
    try:
        data = (_folder(key) / HELD_BACK).read_bytes()
        if hashlib.sha256(data[32:]).digest() != data[:32]:
            return None
        stored = torch.load(io.BytesIO(data[32:]), weights_only=True)
        found = {}
        for name, expected in stored.items():
            path = _folder(key) / name / "profile.safetensors"
            if "profile" not in inspect(path):
                return None
            found[name] = Calibrated(path, expected, path.parent)
    except (OSError, pickle.UnpicklingError, LoadquantError):
        return None
    return found


def store(
    key: str | None, profiles: Mapping[str, _profile_file.Contents], expected: Mapping[str, list[Expected]]
) -> dict[str, Calibrated]:
    """Stores the results if it can, and returns them."""
    files = {name: _profile_file.serialize(profile) for name, profile in profiles.items()}
    if key is not None:
        with suppress(OSError):
            # Only the owner may read the folder, because it has some of the caller's inputs.
            _folder(key).mkdir(0o700, parents=True, exist_ok=True)
            for name, data in files.items():
                (_folder(key) / name).mkdir(exist_ok=True)
                for stale in (_folder(key) / name).glob("quality-*.json"):
                    stale.unlink(missing_ok=True)
                with draft_file(_folder(key)) as draft:
                    draft.write_bytes(data)
                    draft.replace(_folder(key) / name / "profile.safetensors")
            with draft_file(_folder(key)) as draft:  # This file is last, because it marks the entry as complete.
                torch.save(dict(expected), buffer := io.BytesIO())
                draft.write_bytes(hashlib.sha256(buffer.getvalue()).digest() + buffer.getvalue())
                draft.replace(_folder(key) / HELD_BACK)
    return load(key) or {
        name: Calibrated(_profile_saving.Snapshot(data), expected[name]) for name, data in files.items()
    }
