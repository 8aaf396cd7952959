"""Stores the profiles that are learned from generations. It imports nothing from ComfyUI.

A model has a profile and a JSON file with its progress, both named after the model's contents. Each is replaced
atomically, under a lock, so several processes can share the folder.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock

from .library import loadquant
from .parts import Model, Part
from .planning import offer_profile
from .progress import Progress
from .reporting import Card
from .safetensors_writer import remove_abandoned

VERSION = 1
ID = re.compile(r"[0-9a-f]{32}")
SAMPLED_VALUES, SAMPLED_BLOCKS, BLOCK_BYTES = 1024, 256, 4096
# Saving waits for another process's conversion, but a person is waiting for a load or for the Forget button.
LONG_WAIT_SECONDS, SHORT_WAIT_SECONDS = 600, 2


class Stored(NamedTuple):
    model: Model
    progress: Progress


class CalibrationFailed(Exception):
    """A conversion with a learned profile has failed. The arguments are the profile's id and the error's text."""


def warn_not_used(card: Card, cause: str) -> None:
    text = "The learned profile could not be used. Forget it in the loadquant tab to learn again."
    card.warn("learned-not-used", text, [cause])


def identify(part: Part) -> str:
    """Hashes every tensor's name, type and shape, and a sample of its values. Reading them all would take minutes."""
    hashed = hashlib.sha256()
    for key, tensor in sorted(part.tensors.items()):
        hashed.update(f"{key} {tensor.dtype} {tuple(tensor.shape)}".encode())
        if key not in part.deferred and tensor.numel() > 0:
            start = max(0, tensor.numel() - SAMPLED_VALUES) // 2
            sample = tensor.detach().reshape(-1)[start : start + SAMPLED_VALUES].cpu()
            hashed.update(sample.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes())
    # A deferred weight, such as a GGUF file's, has no values yet.
    for path in map(Path, loadquant.model_files(part.path).files if part.deferred else ()):
        with path.open("rb") as file:
            for offset in range(0, size := path.stat().st_size, max(BLOCK_BYTES, size // SAMPLED_BLOCKS)):
                file.seek(offset)
                hashed.update(file.read(BLOCK_BYTES))
    return hashed.hexdigest()[:32]


class Store:
    """The learned profiles in `folder`. Other files in the folder are never touched."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, id: str) -> Stored | None:
        """Returns None if nothing has been learned, or if the progress file is damaged or has lost its profile."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            data = json.loads(self._path(id, ".json").read_bytes())
            if data["version"] == VERSION and self.version(id) is not None:
                model = Model(id, str(data["title"]), str(data["file"]), bool(data["is_text_encoder"]))
                return Stored(model, Progress(model.is_text_encoder, tuple(data["prompts"]), int(data["tokens"])))
        return None

    def progress(self, model: Model) -> Progress:
        stored = self.read(model.id)
        return stored.progress if stored else Progress(model.is_text_encoder)

    def all(self) -> list[Stored]:
        with suppress(OSError):
            return list(filter(None, (self.read(path.stem) for path in sorted(self.folder.glob("*.json")))))
        return []

    def finished(self) -> frozenset[str]:
        return frozenset(model.id for model, progress in self.all() if progress.is_finished)

    def version(self, id: str) -> int | None:
        """Returns a number that changes with the profile, or None if there is none."""
        with suppress(OSError):
            return self._path(id, ".safetensors").stat().st_mtime_ns
        return None

    def add(self, model: Model, run: loadquant.integration.RecordedRun, prompt: str, tokens: int) -> None:
        """Adds a run, unless another process has made it unnecessary. A damaged profile is started again."""
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self._path(model.id, ".safetensors")
        with self._lock(model.id, LONG_WAIT_SECONDS):
            if not self.progress(model).needs(prompt):
                return
            remove_abandoned(self.folder)
            if self.read(model.id) is None or _is_damaged(path):
                self._delete(model.id)
            progress = self.progress(model).plus(prompt, tokens)
            if not run.add_to(path):
                raise loadquant.LoadquantError("every input of the model had NaN or infinity")
            data = {"version": VERSION, "title": model.title, "file": model.file, **asdict(progress)}
            with loadquant.integration.draft_file(self.folder) as temporary:
                temporary.write_text(json.dumps(data))
                temporary.replace(self._path(model.id, ".json"))

    def forget(self, id: str) -> None:
        """Raises ValueError if `id` is not an id, and TimeoutError if the profile is being used or written."""
        if self._path(id, ".json").exists() or self.version(id) is not None:
            with self._lock(id, SHORT_WAIT_SECONDS):
                self._delete(id)

    @contextmanager
    def offered(self, id: str, part: Part, notes: Card) -> Iterator[None]:
        """Gives `part` its finished profile, which cannot be forgotten until the block ends. Problems go in `notes`."""
        with ExitStack() as stack:
            # Whoever holds the lock is only reading too, and nobody can delete from a read-only folder.
            with suppress(OSError, NotImplementedError):
                stack.enter_context(self._lock(id, SHORT_WAIT_SECONDS))
            if (stored := self.read(id)) and stored.progress.is_finished:
                self._offer(id, part, notes)
            yield

    def _offer(self, id: str, part: Part, notes: Card) -> None:
        path = self._path(id, ".safetensors")
        try:
            offer_profile([part], path)
        except loadquant.LoadquantError as refusal:
            part.profile_error = None
            if _is_damaged(path):
                with suppress(OSError):
                    self._delete(id)
            if self.read(id) is None:
                notes.warn("learned-damaged", "The learned profile was damaged, so learning starts again.")
            else:
                warn_not_used(notes, str(refusal.__cause__ or refusal))

    def _delete(self, id: str) -> None:
        for suffix in (".safetensors", ".json"):
            self._path(id, suffix).unlink(missing_ok=True)

    def _lock(self, id: str, seconds: float) -> FileLock:
        return FileLock(self._path(id, ".lock"), timeout=seconds)

    def _path(self, id: str, suffix: str) -> Path:
        if not ID.fullmatch(id):
            raise ValueError(f"{id!r} is not the id of a learned profile")
        return self.folder / (id + suffix)


def _is_damaged(path: Path) -> bool:
    """A file that merely cannot be opened now is not damaged."""
    try:
        return "profile" not in loadquant.inspect(path)
    except loadquant.LoadquantError as failure:
        return bool(failure.code != loadquant.ErrorCode.IO)
