"""Reads and writes a profile as a safetensors file. docs/profiles.md defines the format."""

from __future__ import annotations

import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save

from .._api import inspect
from .._errors import ErrorCode, LoadquantError
from ._sketch import Entry

VERSION, SHARED, CHECKSUM = "loadquant.profile", "loadquant.profile.shared", "loadquant.profile.crc32"
LIMITED, SENSITIVITY = "loadquant.profile.limited", "loadquant.profile.sensitivity"
MAX_HEADER = 100_000_000  # As in the safetensors format.


@dataclass
class Contents:
    """A profile's data, keyed like the model's state dict. Layers with the same input share one `Entry`."""

    entries: dict[str, Entry] = field(default_factory=dict)
    fingerprints: dict[str, torch.Tensor] = field(default_factory=dict)
    is_limited: bool = True  # Whether outlier tokens were scaled down in all entries.
    sensitivity: dict[str, float] = field(default_factory=dict)


def is_profile(path: Path) -> bool:
    """Checks only the header, so that a damaged profile can still be overwritten."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            return length <= MAX_HEADER and VERSION in json.loads(file.read(length))["__metadata__"]
        except (ValueError, LookupError, TypeError, RecursionError):
            return False


def read(path: Path) -> Contents:
    found = inspect(path)
    if "profile" not in found or not is_profile(path):
        cause = found.faults[0]["message"] if found.faults and found.faults[0]["name"] == "profile" else None
        raise LoadquantError(
            cause or f"{path}: this file is not a profile. Create one with loadquant.record", ErrorCode.INVALID_FILE
        )
    kinds: dict[str, dict[str, torch.Tensor]] = {kind: {} for kind in (*Entry._fields, "landmark")}
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
        for name in file.keys():  # noqa: SIM118
            kind, _, key = name.partition("/")
            # Copy the data, because the file may be replaced.
            kinds[kind][key] = file.get_tensor(name).clone()
    kinds["rotated_directions"] = {**kinds["directions"], **kinds["rotated_directions"]}
    entries = {key: Entry(*(kinds[kind][key] for kind in Entry._fields)) for key in kinds["energy"]}
    for key, owner in sorted(json.loads(metadata.get(SHARED, "{}")).items()):
        entries.setdefault(key, entries[owner])
    return Contents(
        entries, kinds["landmark"], metadata.get(LIMITED) == "1", json.loads(metadata.get(SENSITIVITY, "{}"))
    )


def serialize(contents: Contents) -> bytes:
    tensors = {f"landmark/{key}": values for key, values in contents.fingerprints.items()}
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
    metadata = {VERSION: "1", SHARED: shared_text, CHECKSUM: str(checksum)}
    if contents.sensitivity:
        metadata[SENSITIVITY] = json.dumps(contents.sensitivity, allow_nan=False)
    return save(tensors, {**metadata, LIMITED: "1"} if contents.is_limited else metadata)
