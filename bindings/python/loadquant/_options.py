"""Keyword arguments to the library's JSON options. The library checks their names and values."""

from __future__ import annotations

import json
import operator
import os
from collections.abc import Collection, Mapping
from typing import Any, SupportsIndex, TypedDict, Union

from ._errors import ErrorCode, LoadquantError
from ._ffi import expand_path

Path = Union[str, "os.PathLike[str]"]
Recipe = Union[Path, Mapping[str, Any]]

# `recipe` may also be a name or JSON, but neither starts with `~`.
_PATH_OPTIONS = ("recipe", "profile", "folder")


class Options(TypedDict, total=False):
    """The options besides `recipe` and `format`, as described in loadquant.h. None leaves the default."""

    engine: str | None
    target: str | None
    dialect: str | None
    scales: str | None
    profile: Path | None
    quantize_activations: bool | None
    backend: str | None
    device: object
    requantize: bool | None
    allow_inaccurate: bool | None
    budget: float | str | None
    include: str | Collection[str] | None
    exclude: str | Collection[str] | None
    keep_first: int | None
    keep_last: int | None
    native: Collection[str] | None
    measured: Mapping[str, Mapping[str, object]] | None
    failing_shapes: Mapping[str, Collection[Collection[int]]] | None
    loadable: str | Collection[str] | None
    full_precision: Mapping[str, str] | None
    weight_only: bool | None
    checked: bool | None
    held: Mapping[str, str] | None
    threads: int | None
    source_config: Mapping[str, Any] | None
    model_type: str | None
    folder: Path | None


def encode(options: Mapping[str, object]) -> bytes:
    members = []
    for key, value in options.items():
        if value is None:
            continue
        try:
            if key in _PATH_OPTIONS and isinstance(value, (str, os.PathLike)):
                value = expand_path(value, key)
            elif key == "source_config":
                # Some models' configs hold Infinity, which is no JSON, and of no use here.
                value = json.loads(json.dumps(value, default=_as_json), parse_constant=lambda _: None)
            members.append(f"{json.dumps(key)}:{json.dumps(value, default=_as_json, allow_nan=False)}")
        except (TypeError, ValueError, RecursionError) as cause:
            raise LoadquantError(f"option {key}: {cause}", ErrorCode.INVALID_OPTIONS) from None
    return ("{" + ",".join(members) + "}").encode()


def _as_json(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Collection) and not isinstance(value, (bytes, bytearray)):
        return list(value)
    if isinstance(value, SupportsIndex):
        return operator.index(value)
    if (type(value).__module__, type(value).__name__) == ("torch", "device"):
        return str(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be used")
