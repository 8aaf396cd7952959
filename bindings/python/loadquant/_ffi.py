"""The ctypes declarations for loadquant.h, and helpers to load and call the library."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_float, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from ._errors import ErrorCode, LoadquantError

DEVICE_CPU, DEVICE_CUDA = 0, 1
ENTRY_OVERWRITE, ENTRY_TABLE_OWNED = 1, 2
AMAX_TENSOR, AMAX_ROWS = 0, 1
MAX_DIMENSIONS = 32
DTYPES = {
    "BF16": 1,
    "F16": 2,
    "F32": 3,
    "F64": 4,
    "F8_E4M3": 5,
    "F8_E5M2": 6,
    "F8_E8M0": 7,
    "U8": 8,
    "I8": 9,
    "U16": 10,
    "I16": 11,
    "U32": 12,
    "I32": 13,
    "U64": 14,
    "I64": 15,
    "BOOL": 16,
    "C64": 17,
    "F4": 18,
    "F6_E2M3": 19,
    "F6_E3M2": 20,
    "F8_E4M3FNUZ": 21,
    "F8_E5M2FNUZ": 22,
}


class Entry(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("data", c_void_p),
        ("byte_len", c_uint64),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("ndim", c_uint32),
        ("dtype", c_uint32),
        ("device", c_uint32),
        ("ordinal", c_uint32),
        ("flags", c_uint64),
        ("owner", c_void_p),
    )


# The layout of `Entry`, for building many at once: one `pack` is faster than setting a single ctypes pointer field.
PACKED_ENTRY = struct.Struct("PPQPPIIIIQP")


class Progress(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("bytes_done", c_uint64), ("bytes_total", c_uint64))


class Pair(ctypes.Structure):
    _fields_ = (("key", c_char_p), ("value", c_char_p))


class Step(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("inputs", POINTER(Entry)),
        ("input_count", c_size_t),
        ("outputs", POINTER(Entry)),
        ("output_count", c_size_t),
        ("removed", POINTER(c_char_p)),
        ("removed_count", c_size_t),
        ("renamed", POINTER(Pair)),
        ("renamed_count", c_size_t),
        ("metadata", POINTER(Pair)),
        ("metadata_count", c_size_t),
    )


ProgressHook = CFUNCTYPE(c_int32, c_void_p, POINTER(Progress))
AllocateHook = CFUNCTYPE(c_int32, c_void_p, POINTER(Entry))
ReleaseHook = CFUNCTYPE(None, c_void_p, POINTER(Entry))
StreamHook = CFUNCTYPE(c_void_p, c_void_p, c_uint32)
ReduceAmaxHook = CFUNCTYPE(c_int32, c_void_p, c_char_p, c_uint32, POINTER(c_float), c_size_t)


class Hooks(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("user", c_void_p),
        ("progress", ProgressHook),
        ("allocate", AllocateHook),
        ("release", ReleaseHook),
        ("stream", StreamHook),
        ("reduce_amax", ReduceAmaxHook),
    )


class Encoding(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("format", c_char_p),
        ("dialect", c_char_p),
        ("rows", c_size_t),
        ("width", c_size_t),
        ("dtype", c_uint32),
        ("flags", c_uint32),
        ("importance", c_void_p),
        ("threads", c_size_t),
    )


class Buffer(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("byte_len", c_size_t))


_status, _handle, _entries, _hooks, _out = c_int32, c_void_p, c_void_p, POINTER(Hooks), POINTER(c_void_p)

# The return type of each function, followed by its argument types.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "lq_version": (c_char_p,),
    "lq_context_new": (_status, _out, _out),
    "lq_context_free": (None, _handle),
    "lq_error_code": (_status, _handle),
    "lq_error_message": (c_char_p, _handle),
    "lq_error_tensor": (c_char_p, _handle),
    "lq_error_free": (None, _handle),
    "lq_plan_file": (_status, _handle, c_char_p, c_char_p, _out, _out),
    "lq_convert_file": (_status, _handle, c_char_p, c_char_p, c_char_p, _hooks, _out, _out),
    "lq_inspect_file": (_status, c_char_p, c_char_p, _hooks, _out, _out),
    "lq_model_files": (_status, c_char_p, _out, _out),
    "lq_gguf_contents": (_status, c_char_p, _out, _out),
    "lq_gguf_parts": (_status, c_char_p, _out, _out),
    "lq_encode_sizes": (_status, POINTER(Encoding), POINTER(Buffer), _out),
    "lq_encode": (_status, POINTER(Encoding), c_void_p, POINTER(Buffer), c_size_t, _out),
    "lq_decode": (_status, POINTER(Encoding), POINTER(Buffer), c_size_t, c_void_p, _out),
    "lq_plan_new": (_status, _handle, _handle, c_char_p, _out, _out),
    "lq_plan_revise": (_status, _handle, _handle, _out, _out),
    "lq_plan_free": (None, _handle),
    "lq_plan_step_count": (c_size_t, _handle),
    "lq_plan_step": (POINTER(Step), _handle, c_size_t),
    "lq_plan_report": (_status, _handle, _out, _out),
    "lq_plan_batch_len": (c_size_t, _handle, c_size_t),
    "lq_run_step": (_status, _handle, _handle, c_size_t, _entries, c_size_t, _entries, c_size_t, _hooks, _out),
    "lq_run_steps": (
        _status,
        _handle,
        _handle,
        c_size_t,
        c_size_t,
        _entries,
        c_size_t,
        _entries,
        c_size_t,
        _hooks,
        _out,
    ),
    "lq_report_text": (c_char_p, _handle),
    "lq_report_details": (c_char_p, _handle),
    "lq_report_json": (c_char_p, _handle),
    "lq_report_converted": (c_size_t, _handle),
    "lq_report_free": (None, _handle),
    "lq_probe": (_status, _out, _out),
    "lq_formats": (_status, _out, _out),
    "lq_recipes": (_status, c_char_p, _out, _out),
    "lq_table_new": (_status, _entries, c_size_t, _out, _out),
    "lq_table_open": (_status, c_char_p, _out, _out),
    "lq_table_weight": (_status, _handle, c_size_t, _out, _out),
    "lq_table_find_weight": (_status, _handle, c_char_p, _out, _out),
    "lq_table_free": (None, _handle),
    "lq_table_count": (c_size_t, _handle),
    "lq_table_entry": (POINTER(Entry), _handle, c_size_t),
    "lq_table_find": (POINTER(Entry), _handle, c_char_p),
    "lq_table_set_metadata": (_status, _handle, c_char_p, c_char_p, _out),
    "lq_table_metadata": (Pair, _handle, c_size_t),
    "lq_quantize": (_status, _handle, _handle, c_char_p, _hooks, _out, _out),
}


def _bundled_library() -> str:
    """Returns the library's path in a wheel, in the ComfyUI nodes' multi-platform archive, or in a source checkout."""
    package = Path(__file__).resolve().parent
    names = ["_native.dll"] if os.name == "nt" else [f"_native-{os.uname().machine}.so", "_native.so"]
    paths = [package / name for name in names]
    if package.match("bindings/python/loadquant"):
        built = {"win32": "loadquant.dll", "darwin": "libloadquant.dylib"}.get(sys.platform, "libloadquant.so")
        paths.append(package.parents[2] / "target" / "release" / built)
    return str(next(filter(Path.exists, paths), paths[-1]))


@cache
def library() -> ctypes.CDLL:
    """Loads the library on first use. `CDLL` releases the GIL during every call."""
    path = os.path.expanduser(os.environ.get("LOADQUANT_LIBRARY", "")) or _bundled_library()
    try:
        loaded = ctypes.CDLL(path)
        for name, (result, *arguments) in FUNCTIONS.items():
            function = getattr(loaded, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as cause:
        advice = "Reinstall loadquant with pip, or set LOADQUANT_LIBRARY to the path of a matching library"
        raise LoadquantError(f"cannot load {path}: {cause}. {advice}", ErrorCode.IO) from cause
    return loaded


def call(function: str, *arguments: object) -> None:
    """Calls a C function whose last argument is an error output, and raises `LoadquantError` if it fails."""
    lq, error = library(), c_void_p()
    try:
        if getattr(lq, function)(*arguments, error) != 0:
            message, tensor = lq.lq_error_message(error).decode(), lq.lq_error_tensor(error)
            raise LoadquantError(message, lq.lq_error_code(error), None if tensor is None else tensor.decode())
    finally:
        lq.lq_error_free(error)


@contextmanager
def owned(free: str) -> Iterator[c_void_p]:
    """Yields a null handle for a call to fill in, and releases it with the C function `free` afterwards."""
    handle, release = c_void_p(), getattr(library(), free)
    try:
        yield handle
    finally:
        release(handle)


def context() -> c_void_p:
    """Returns this process's context. A forked child needs its own, because the parent's may hold a lock or a GPU."""
    return _context_of(os.getpid())


@cache
def _context_of(_process: int) -> c_void_p:
    handle = c_void_p()
    call("lq_context_new", handle)
    return handle


def c_string(text: object, what: str) -> bytes:
    """Encodes `text` as UTF-8. Raises if C would truncate it or if it is not valid Unicode."""
    if not isinstance(text, str):
        raise LoadquantError(f"{what} must be a str, not {type(text).__name__}")
    if "\0" in text:
        raise LoadquantError(f"{what} contains a NUL character: {text[:200]!r}")
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise LoadquantError(f"{what} is not valid Unicode: {text[:200]!r}") from None


def expand_path(path: object, what: str) -> str:
    """Returns a path as a string, with a leading `~` expanded."""
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise LoadquantError(f"{what} must be a path, not {type(path).__name__}")
    text = os.fsdecode(path)
    # `expanduser` raises ValueError on a user name with a NUL, which `c_string` reports better.
    return text if "\0" in text else os.path.expanduser(text)


def c_path(path: object, what: str) -> bytes:
    return c_string(expand_path(path, what), what)
