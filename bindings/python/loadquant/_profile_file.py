"""A profile's contents as a safetensors file. docs/profiles.md defines it, and the library checks it."""

from __future__ import annotations

import json
import os
import uuid
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ._api import inspect
from ._errors import ErrorCode, LoadquantError
from ._sketch import Entry

VERSION, SHARED, CHECKSUM = "loadquant.profile", "loadquant.profile.shared", "loadquant.profile.crc32"


@dataclass
class Contents:
    """By the keys of the model's state dict. Layers with the same input have the same Entry object."""

    entries: dict[str, Entry] = field(default_factory=dict)
    landmarks: dict[str, torch.Tensor] = field(default_factory=dict)


def read(path: Path) -> Contents:
    found = inspect(path)
    if "profile" not in found:
        cause = found.faults[0]["message"] if found.faults and found.faults[0]["name"] == "profile" else None
        raise LoadquantError(cause or f"{path}: it is no profile", ErrorCode.INVALID_FILE)
    kinds: dict[str, dict[str, torch.Tensor]] = {kind: {} for kind in (*Entry._fields, "landmark")}
    with safe_open(path, "pt") as file:
        shared = json.loads(file.metadata().get(SHARED, "{}"))
        for name in file.keys():  # noqa: SIM118
            kind, _, key = name.partition("/")
            # A copy, since the file may be replaced.
            kinds[kind][key] = file.get_tensor(name).clone()
    kinds["rotated_directions"] = {**kinds["directions"], **kinds["rotated_directions"]}
    entries = {key: Entry(*(kinds[kind][key] for kind in Entry._fields)) for key in kinds["energy"]}
    for key, owner in sorted(shared.items()):
        entries.setdefault(key, entries[owner])
    return Contents(entries, kinds["landmark"])


def write(path: Path, contents: Contents) -> None:
    """The file appears whole or not at all."""
    if not path.parent.is_dir():
        raise LoadquantError(f"{path}: cannot write it: there is no folder {path.parent}", ErrorCode.IO)
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        if VERSION not in (file.metadata() or {}):
            raise LoadquantError(f"{path}: it holds other tensors, and is not replaced by a profile")
    tensors = {f"landmark/{key}": values for key, values in contents.landmarks.items()}
    owners: dict[int, str] = {}
    shared = {}
    for key, entry in contents.entries.items():
        if (owner := owners.setdefault(id(entry), key)) != key:
            shared[key] = owner
        else:
            tensors.update({f"{kind}/{key}": part.contiguous().clone() for kind, part in entry._asdict().items()})
    shared_text = json.dumps(shared)
    checksum = zlib.crc32(shared_text.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        save_file(tensors, draft, {VERSION: "1", SHARED: shared_text, CHECKSUM: str(checksum)})
        os.replace(draft, path)
    except (OSError, SafetensorError) as cause:
        raise LoadquantError(f"{path}: cannot write it: {cause}", ErrorCode.IO) from cause
    finally:
        if draft.exists():
            draft.unlink()
