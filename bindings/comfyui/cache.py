"""A disk cache of quantized models. It imports nothing from ComfyUI.

An entry is one plain safetensors file, named after its key and the hash of its own bytes. One rename publishes both
the data and its checksum, so processes share a folder without a lock.
"""

from __future__ import annotations

import ctypes
import errno
import hashlib
import json
import logging
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from .library import loadquant

FORMAT_VERSION = 1
HASH_DIGITS = 32
ANY_HASH = "[0-9a-f]" * HASH_DIGITS
READ_BYTES = 4 << 20
# Two writes this close together may get one timestamp, so the hash of a younger source is not remembered.
TIMESTAMP_TICK_NS = 2_000_000_000
# A partial file that has not grown for this long was left by a process that was killed.
ABANDONED_SECONDS = 3600

DTYPE_NAMES = {
    "torch.bool": "BOOL",
    "torch.bfloat16": "BF16",
    "torch.complex64": "C64",
    "torch.float8_e4m3fn": "F8_E4M3",
    "torch.float8_e5m2": "F8_E5M2",
    "torch.float8_e8m0fnu": "F8_E8M0",
    **{f"torch.float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"torch.int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"torch.uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}

StateDict = Mapping[str, torch.Tensor]
Metadata = Mapping[str, str]

logger = logging.getLogger(__name__)


class Cache:
    """At most `max_bytes` of entries in `folder`. Other files in the folder are left alone."""

    def __init__(self, folder: str | os.PathLike[str], max_bytes: int) -> None:
        self.folder = Path(folder)
        self.max_bytes = max_bytes
        self._inputs: set[Path] = set()

    def key(self, files: Sequence[Path], settings: object) -> str:
        """Names the result of `settings`, any JSON value, on the contents of `files`, in this version of loadquant."""
        sources = [self._source_hash(Path(file)) for file in files]
        self._inputs.update(Path(file).resolve() for file in files)
        return _hash_json([loadquant.__version__, sources, settings])

    def lookup(self, key: str) -> Path | None:
        """The entry for `key`, after checking every byte of it. Another process may still evict it at any time."""
        for entry in self.folder.glob(self._entry_name(key, ANY_HASH)):
            with suppress(OSError):
                if entry.name == self._entry_name(key, _hash_file(entry)):
                    _mark_used(entry)
                    return entry
                logger.warning("loadquant: dropping the damaged cache entry %s", entry)
                entry.unlink()
        return None

    def store(self, key: str, state_dict: StateDict, metadata: Metadata | None = None) -> Path | None:
        """Adds an entry, evicting the least recently used. Logs the cause and returns None if there is no room."""
        try:
            header = _header(state_dict, metadata)
            size = _file_size(header, state_dict)
            if size > self.max_bytes:
                raise OSError(f"its {size} bytes exceed the limit of {self.max_bytes}")
            self.folder.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(self.folder)
            if not self._shrink_to(self.max_bytes - size):
                raise OSError("the entries that it would replace are in use")
            _require_space(self.folder, size)
            entry = self._write_entry(key, header, state_dict)
            # Another process may have filled the same room meanwhile.
            self._shrink_to(self.max_bytes)
            return entry if entry.exists() else None
        except (OSError, ValueError) as error:
            logger.warning("loadquant: the model is not cached in %s: %s", self.folder, error)
            return None

    def _entry_name(self, key: str, content_hash: str) -> str:
        return f"v{FORMAT_VERSION}-{key}-{content_hash}.safetensors"

    def _write_entry(self, key: str, header: bytes, state_dict: StateDict) -> Path:
        with loadquant.integration.draft_file(self.folder) as partial:
            content_hash = _write(partial, _chunks(header, state_dict))
            entry = self.folder / self._entry_name(key, content_hash)
            try:
                os.replace(partial, entry)
            except PermissionError:
                # Windows refuses to replace a mapped file, but the one that is there may serve.
                if self.lookup(key) != entry:
                    raise
        _mark_used(entry)
        return entry

    def _shrink_to(self, limit: int) -> bool:
        """Evicts entries, of any format version, until `limit` holds. False if too many cannot be deleted."""
        entries = []
        for entry in self.folder.glob(f"v*-{ANY_HASH}-{ANY_HASH}.safetensors"):
            with suppress(FileNotFoundError):
                status = entry.stat()
                entries.append((status.st_mtime_ns, status.st_size, entry))
        total = sum(size for _, size, _ in entries)
        for _, size, entry in sorted(entries):
            if total <= limit:
                break
            if entry.resolve() in self._inputs:  # Someone loads this entry as a model of its own.
                continue
            with suppress(OSError):  # Windows refuses to delete a mapped file.
                entry.unlink(missing_ok=True)
                total -= size
        return total <= limit

    def _source_hash(self, file: Path) -> str:
        """The hash of a file's contents, read again only when the file system says that the file has changed."""
        status, changed_ns = file.stat(), _change_time_ns(file)
        identity = [status.st_size, status.st_mtime_ns, status.st_ino, changed_ns]
        note = self.folder / "sources" / _hash_json(str(file.resolve()))
        with suppress(OSError, ValueError):
            content_hash, seal = note.read_text().split()
            # A torn or damaged note fails this check just as a stale one does.
            if seal == _hash_json([identity, content_hash]):
                return content_hash
        settled = changed_ns is not None and time.time_ns() - changed_ns > TIMESTAMP_TICK_NS
        content_hash = _hash_file(file)
        if settled:
            with suppress(OSError):
                note.parent.mkdir(parents=True, exist_ok=True)
                note.write_text(f"{content_hash} {_hash_json([identity, content_hash])}")
        return content_hash


def write_safetensors(folder: Path, names: Iterable[str], state_dict: StateDict, metadata: Metadata | None) -> Path:
    """Writes a tensor at a time, and gives the whole file the first of `names` that is free. It replaces nothing."""
    header = _header(state_dict, metadata)
    _remove_abandoned(folder)
    _require_space(folder, _file_size(header, state_dict))
    with loadquant.integration.draft_file(folder) as partial:
        _write(partial, _chunks(header, state_dict))
        for name in names:
            with suppress(FileExistsError):
                _publish(partial, folder / name)
                return folder / name
    raise FileExistsError(errno.EEXIST, "Every name for the file is taken", str(folder))


def _publish(partial: Path, path: Path) -> None:
    """Raises FileExistsError if the name is taken, even by a link that leads nowhere."""
    try:
        os.link(partial, path)
    except OSError:
        # Some file systems, such as exFAT, have no hard links. There an empty file reserves the name.
        path.touch(exist_ok=False)
        os.replace(partial, path)


def _require_space(folder: Path, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise OSError(errno.ENOSPC, f"The file needs {size:,} bytes, and the disk has {free:,} free", str(folder))


def _remove_abandoned(folder: Path) -> None:
    for partial in folder.glob(f"{ANY_HASH}.partial"):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > ABANDONED_SECONDS:
                partial.unlink()


def _file_size(header: bytes, state_dict: StateDict) -> int:
    return len(header) + sum(tensor.nbytes for tensor in state_dict.values())


def _file_order(state_dict: StateDict) -> list[str]:
    """Widest dtype first, which aligns every tensor."""
    return sorted(state_dict, key=lambda name: (-state_dict[name].element_size(), name))


def _header(state_dict: StateDict, metadata: Metadata | None) -> bytes:
    fields: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    offset = 0
    for name in _file_order(state_dict):
        tensor = state_dict[name]
        dtype = DTYPE_NAMES.get(str(tensor.dtype))
        if dtype is None:
            raise ValueError(f"{name}: a safetensors file cannot hold {tensor.dtype}")
        fields[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    text = json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _chunks(header: bytes, state_dict: StateDict) -> Iterator[bytes | memoryview]:
    yield header
    for name in _file_order(state_dict):
        tensor = state_dict[name].detach().cpu().contiguous()
        # Not `reshape`, which keeps the odd stride that a tensor of one element or none may have.
        yield tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


def _write(path: Path, chunks: Iterable[bytes | memoryview]) -> str:
    """Returns the hash of what it wrote."""
    digest = hashlib.sha256()
    with path.open("xb") as file:
        for chunk in chunks:
            file.write(chunk)
            digest.update(chunk)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()[:HASH_DIGITS]


def _mark_used(entry: Path) -> None:
    now = time.time_ns()
    with suppress(OSError):  # A read-only cache still serves.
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
    """When the file last changed, by the timestamp that `os.utime` cannot set back. None if there is none."""
    if sys.platform == "win32":
        import msvcrt

        # There `st_ctime` is the time of creation. The fourth field of FILE_BASIC_INFO is the time of change.
        info = (ctypes.c_int64 * 5)()
        with path.open("rb") as file:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            known = ctypes.WinDLL("kernel32").GetFileInformationByHandleEx(handle, 0, info, ctypes.sizeof(info))
        ticks_before_1970 = 116_444_736_000_000_000
        return (info[3] - ticks_before_1970) * 100 if known and info[3] else None
    return path.stat().st_ctime_ns
