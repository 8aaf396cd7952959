"""A disk cache of quantized models. It imports nothing from ComfyUI.

Each entry is a plain safetensors file, named after its key and the hash of its own bytes. One rename publishes both the
data and its checksum, so several processes can share a folder without a lock.
"""

from __future__ import annotations

import ctypes
import hashlib
import json
import logging
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .library import loadquant
from .safetensors_writer import Contents, Metadata, StateDict, remove_abandoned

FORMAT_VERSION = 1
HASH_DIGITS = 32
ANY_HASH = "[0-9a-f]" * HASH_DIGITS
READ_BYTES = 4 << 20
# Two writes this close together may get the same timestamp, so the hash of a newer file is not remembered.
TIMESTAMP_TICK_NS = 2_000_000_000

logger = logging.getLogger(__name__)


class Cache:
    """Keeps up to `max_bytes` of entries in `folder`. Other files in the folder are never touched."""

    def __init__(self, folder: str | os.PathLike[str], max_bytes: int) -> None:
        self.folder = Path(folder)
        self.max_bytes = max_bytes
        self._inputs: set[Path] = set()

    def key(self, files: Sequence[Path], settings: object) -> str:
        """Hashes the contents of `files`, `settings` (any JSON value) and the version of loadquant."""
        sources = [self._source_hash(Path(file)) for file in files]
        self._inputs.update(Path(file).resolve() for file in files)
        return _hash_json([loadquant.__version__, sources, settings])

    def lookup(self, key: str) -> Path | None:
        """Returns the entry for `key` after verifying its checksum. Another process may evict it at any time."""
        for entry in self.folder.glob(self._entry_name(key, ANY_HASH)):
            with suppress(OSError):
                if entry.name == self._entry_name(key, _hash_file(entry)):
                    _mark_used(entry)
                    return entry
                logger.warning(
                    "loadquant: Deleting the damaged cache file %s. The model will be converted again.", entry
                )
                entry.unlink()
        return None

    def store(self, key: str, state_dict: StateDict, metadata: Metadata | None = None) -> Path | None:
        """Adds an entry, evicting the least recently used ones. If that fails, logs the cause and returns None."""
        try:
            contents = Contents(state_dict, metadata)
            if contents.size > self.max_bytes:
                raise OSError(f"it needs {contents.size} bytes, and the cache size is set to {self.max_bytes}")
            self.folder.mkdir(parents=True, exist_ok=True)
            remove_abandoned(self.folder)
            if not self._shrink_to(self.max_bytes - contents.size):
                raise OSError("the cache is full, and its older files are in use")
            entry = self._write_entry(key, contents)
            # Another process may have used the freed space in the meantime.
            self._shrink_to(self.max_bytes)
            return entry if entry.exists() else None
        except (OSError, ValueError) as error:
            logger.warning("loadquant: The model could not be cached in %s: %s", self.folder, error)
            return None

    def _entry_name(self, key: str, content_hash: str) -> str:
        return f"v{FORMAT_VERSION}-{key}-{content_hash}.safetensors"

    def _write_entry(self, key: str, contents: Contents) -> Path:
        with loadquant.integration.draft_file(self.folder) as temporary:
            entry = self.folder / self._entry_name(key, contents.write(temporary)[:HASH_DIGITS])
            try:
                os.replace(temporary, entry)
            except PermissionError:
                # Windows refuses to replace a mapped file, but the existing file may be identical.
                if self.lookup(key) != entry:
                    raise
        _mark_used(entry)
        return entry

    def _shrink_to(self, limit: int) -> bool:
        """Evicts entries of any format version until they total at most `limit`. Returns whether that worked."""
        entries = []
        for entry in self.folder.glob(f"v*-{ANY_HASH}-{ANY_HASH}.safetensors"):
            with suppress(FileNotFoundError):
                status = entry.stat()
                entries.append((status.st_mtime_ns, status.st_size, entry))
        total = sum(size for _, size, _ in entries)
        for _, size, entry in sorted(entries):
            if total <= limit:
                break
            if entry.resolve() in self._inputs:  # The user has chosen this entry as the model to load.
                continue
            with suppress(OSError):  # Windows refuses to delete a mapped file.
                entry.unlink(missing_ok=True)
                total -= size
        return total <= limit

    def _source_hash(self, file: Path) -> str:
        """Hashes a file's contents. The file is read again only if the file system says that it has changed."""
        status, changed_ns = file.stat(), _change_time_ns(file)
        identity = [status.st_size, status.st_mtime_ns, status.st_ino, changed_ns]
        record = self.folder / "sources" / _hash_json(str(file.resolve()))
        with suppress(OSError, ValueError):
            content_hash, checksum = record.read_text().split()
            # This check fails for a damaged record as well as for an outdated one.
            if checksum == _hash_json([identity, content_hash]):
                return content_hash
        settled = changed_ns is not None and time.time_ns() - changed_ns > TIMESTAMP_TICK_NS
        content_hash = _hash_file(file)
        if settled:
            with suppress(OSError):
                record.parent.mkdir(parents=True, exist_ok=True)
                record.write_text(f"{content_hash} {_hash_json([identity, content_hash])}")
        return content_hash


def _mark_used(entry: Path) -> None:
    now = time.time_ns()
    with suppress(OSError):  # A read-only cache is still usable.
        os.utime(entry, ns=(now, now))


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:HASH_DIGITS]


def _hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(READ_BYTES):
            digest.update(chunk)
    return digest.hexdigest()[:HASH_DIGITS]


def _change_time_ns(path: Path) -> int | None:
    """Returns the change time, which `os.utime` cannot set back, or None if the file system has none."""
    if sys.platform == "win32":
        import msvcrt

        # On Windows `st_ctime` is the creation time. The fourth field of FILE_BASIC_INFO is the change time.
        info = (ctypes.c_int64 * 5)()
        with path.open("rb") as file:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            known = ctypes.WinDLL("kernel32").GetFileInformationByHandleEx(handle, 0, info, ctypes.sizeof(info))
        ticks_before_1970 = 116_444_736_000_000_000
        return (info[3] - ticks_before_1970) * 100 if known and info[3] else None
    return path.stat().st_ctime_ns
