"""Writes a safetensors file one tensor at a time.

ComfyUI accepts any version of the safetensors package from 0.4.2. Before 0.8, that package copies every tensor into
memory before it writes any, which would double the peak memory of a load.
"""

from __future__ import annotations

import errno
import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import torch

from .library import loadquant

# A temporary file that has not grown for this long was left behind by a process that was killed.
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


class Contents:
    """The contents of a file that is yet to be written."""

    def __init__(self, state_dict: StateDict, metadata: Metadata | None) -> None:
        # Writing the widest dtypes first aligns every tensor.
        names = sorted(state_dict, key=lambda name: (-state_dict[name].element_size(), name))
        self._tensors = {name: state_dict[name] for name in names}
        self._header = _header(self._tensors, metadata)
        self.size = len(self._header) + sum(tensor.nbytes for tensor in state_dict.values())

    def write(self, path: Path) -> str:
        """Creates the file, and returns its SHA-256."""
        free = shutil.disk_usage(path.parent).free
        if self.size > free:
            message = f"The disk is too full: the file needs {self.size:,} bytes, and {free:,} are free"
            raise OSError(errno.ENOSPC, message, str(path.parent))
        digest = hashlib.sha256(self._header)
        with path.open("xb") as file:
            file.write(self._header)
            for tensor in self._tensors.values():
                dense = tensor.detach().cpu().contiguous()
                # `reshape` would keep the odd stride that a tensor with one element or none may have.
                data = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data
                file.write(data)
                digest.update(data)
            file.flush()
            os.fsync(file.fileno())
        return digest.hexdigest()


def write_safetensors(folder: Path, names: Iterable[str], state_dict: StateDict, metadata: Metadata | None) -> Path:
    """Writes a file under the first of `names` that is unused. It appears complete or not at all."""
    contents = Contents(state_dict, metadata)
    remove_abandoned(folder)
    with loadquant.integration.draft_file(folder) as temporary:
        contents.write(temporary)
        for name in names:
            with suppress(FileExistsError):
                _rename_without_replacing(temporary, folder / name)
                return folder / name
    raise FileExistsError(errno.EEXIST, "Every name for the file is already in use", str(folder))


def remove_abandoned(folder: Path) -> None:
    for temporary in folder.glob("[0-9a-f]" * 32 + ".partial"):
        with suppress(OSError):
            if time.time() - temporary.stat().st_mtime > ABANDONED_SECONDS:
                temporary.unlink()


def _rename_without_replacing(temporary: Path, path: Path) -> None:
    """Raises FileExistsError if the name is in use, even by a broken link."""
    try:
        os.link(temporary, path)
    except OSError:
        # Some file systems, such as exFAT, have no hard links. On those, an empty file reserves the name.
        path.touch(exist_ok=False)
        os.replace(temporary, path)


def _header(tensors: StateDict, metadata: Metadata | None) -> bytes:
    fields: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    offset = 0
    for name, tensor in tensors.items():
        dtype = DTYPE_NAMES.get(str(tensor.dtype))
        if dtype is None:
            raise ValueError(f"{name}: a safetensors file cannot store {tensor.dtype}")
        fields[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    text = json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
