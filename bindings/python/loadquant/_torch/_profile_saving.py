"""Writes a profile to the user's path, or to a temporary file for the library to read."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from .. import _options
from .._errors import ErrorCode, LoadquantError
from .._ffi import expand_path
from .._files import draft_file
from ._profile_file import is_profile


def resolve(path: _options.Path) -> Path:
    """Expands `~` and resolves symlinks, so that saving replaces a link's target instead of the link."""
    return Path(os.path.realpath(expand_path(path, "the profile")))


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _check_replaceable(path)
        yield
    except OSError as cause:
        raise LoadquantError(f"{path}: cannot write the profile: {cause}", ErrorCode.IO) from cause


def check_writable(path: Path) -> None:
    """Raises now for a path that `write` would refuse."""
    with _writing(path), draft_file(path.parent) as temporary:
        temporary.touch()


def is_empty(path: Path) -> bool:
    """Returns whether the file is missing or empty."""
    return not os.path.lexists(path) or (path.is_file() and path.stat().st_size == 0)


def _check_replaceable(path: Path) -> None:
    if not (is_empty(path) or (path.is_file() and is_profile(path))):
        raise LoadquantError(f"{path}: refusing to overwrite a file that is not a profile. Choose another name")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Makes other threads and processes that add to this profile wait."""
    with _writing(path), FileLock(path.with_name(f".{path.name}.lock")):
        yield


def write(path: Path, data: bytes) -> None:
    """Writes the file atomically. Only a profile or an empty file is overwritten."""
    with _writing(path), draft_file(path.parent) as temporary:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        # Check again, because another process may have created the file in the meantime.
        _check_replaceable(path)
        os.replace(temporary, path)


class Snapshot:
    """A copy of a profile's data, without the model. It can be used wherever a profile's path is accepted."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._path: Path | None = None
        self._lock = threading.Lock()

    def save(self, path: _options.Path) -> None:
        """Saves the profile to `path`, replacing any profile there."""
        write(resolve(path), self._data)

    def __fspath__(self) -> str:
        """Returns the path of a temporary file that exists as long as this object does."""
        with self._lock:
            if self._path is None:
                folder = tempfile.mkdtemp(prefix="loadquant-")
                weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
                self.save(path := Path(folder, "profile.safetensors"))
                self._path = path
            return str(self._path)

    def __reduce__(self) -> tuple[type[Snapshot], tuple[bytes]]:
        return Snapshot, (self._data,)
