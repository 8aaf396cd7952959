"""Builds the library's entries, table and plan from a state dict."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from . import _ffi
from ._errors import LoadquantError
from ._tensors import View, framework_of

# Represents a value that the library cannot read. The library must still know that the key exists, because the value
# could be a weight's scale.
_PLACEHOLDER: View = (0, 0, (0,), None, _ffi.DTYPES["U8"], _ffi.DEVICE_CPU, 0)


class _SizeArrays(dict[tuple[int, ...], int]):
    """Maps a shape or strides to the address of a C array with those values. Equal tuples share one array."""

    def __init__(self) -> None:
        self._arrays: list[array[int]] = []

    def __missing__(self, sizes: tuple[int, ...]) -> int:
        self._arrays.append(array("q", sizes or [0]))
        address = self[sizes] = self._arrays[-1].buffer_info()[0]
        return address


class Entries:
    """An array of `lq_entry`, with the names and shapes that it points to. The caller keeps the tensors alive."""

    def __init__(self, names: Sequence[str], views: Iterator[View | None]) -> None:
        """A name whose view is None gets a placeholder."""
        encoded = [_ffi.c_string(name, "a tensor's name") for name in names]
        self._names = ctypes.create_string_buffer(b"\0".join(encoded))
        self._sizes = sizes = _SizeArrays()
        name_address, pack, rows = ctypes.addressof(self._names), _ffi.PACKED_ENTRY.pack, []
        for name, view in zip(encoded, views):
            data, length, shape, strides, dtype, device, ordinal = view or _PLACEHOLDER
            steps = sizes[strides] if strides else 0
            rows.append(pack(name_address, data, length, sizes[shape], steps, len(shape), dtype, device, ordinal, 0, 0))
            name_address += len(name) + 1
        self.count = len(rows)
        self.array = (_ffi.Entry * len(rows)).from_buffer_copy(b"".join(rows))


def view_of(value: object) -> View | None:
    """Returns None for a value that the library only sees as a placeholder. Such a value is never changed."""
    framework = framework_of(value)
    return None if framework is None else framework.view(value)


@contextmanager
def planned(
    state_dict: Mapping[str, Any], metadata: Mapping[str, str] | None, options: bytes
) -> Iterator[ctypes.c_void_p]:
    """Yields a plan for `state_dict`. The plan holds no references to tensors."""
    with _ffi.owned("lq_plan_free") as plan:
        _make_plan(state_dict, metadata, options, plan)
        del state_dict  # The dict may be a copy, which would keep every source tensor alive.
        yield plan


@contextmanager
def revised(plan: ctypes.c_void_p) -> Iterator[ctypes.c_void_p]:
    """Yields a plan for the remaining steps, after a step of `plan` has failed with `ErrorCode.INACCURATE`."""
    with _ffi.owned("lq_plan_free") as new_plan:
        _ffi.call("lq_plan_revise", _ffi.context(), plan, new_plan)
        yield new_plan


def _make_plan(
    state_dict: Mapping[str, Any], metadata: Mapping[str, str] | None, options: bytes, plan: ctypes.c_void_p
) -> None:
    if metadata is not None and not isinstance(metadata, Mapping):
        raise LoadquantError(f"metadata must be a mapping, not {type(metadata).__name__}")
    tensors = {name: value for name, value in state_dict.items() if isinstance(name, str)}
    entries = Entries(list(tensors), map(view_of, tensors.values()))
    with _ffi.owned("lq_table_free") as table:
        _ffi.call("lq_table_new", entries.array, entries.count, table)
        for key, value in (metadata or {}).items():
            pair = _ffi.c_string(key, "a metadata key"), _ffi.c_string(value, f"the metadata value of {key!r}")
            _ffi.call("lq_table_set_metadata", table, *pair)
        _ffi.call("lq_plan_new", _ffi.context(), table, options, plan)
