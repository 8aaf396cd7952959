"""The package's exception type, and detection of out-of-memory errors."""

from __future__ import annotations

import re
from enum import IntEnum

# Matches the messages of CUDA, MPS, cuBLAS and torch's CPU allocator. Most of them raise a plain RuntimeError.
_NO_MEMORY = re.compile(r"out ?of ?memory|ALLOC_FAILED|can't allocate memory|not enough memory", re.IGNORECASE)


class ErrorCode(IntEnum):
    """The values of `LoadquantError.code`. They equal the `LQ_ERROR_` constants in loadquant.h."""

    INVALID_ARGUMENT = 1
    INVALID_TENSOR = 2
    INVALID_OPTIONS = 3
    INVALID_RECIPE = 4
    NON_FINITE = 5
    OUT_OF_MEMORY = 6
    CANCELLED = 7
    UNSUPPORTED = 8
    CUDA = 9
    IO = 10
    INVALID_FILE = 11
    INTERNAL = 12
    INACCURATE = 13


class LoadquantError(Exception):
    """The exception that loadquant raises.

    `code` is an `ErrorCode` value, which programs should check instead of the message. `tensor` is the name of the
    tensor that caused the error, or None.
    """

    def __init__(self, message: str, code: int = ErrorCode.INVALID_ARGUMENT, tensor: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.tensor = tensor


def tensor_error(name: str, cause: str, code: int = ErrorCode.UNSUPPORTED) -> LoadquantError:
    return LoadquantError(f"{name}: {cause}", code, name)


def is_out_of_memory(failure: BaseException | str) -> bool:
    """Returns whether a torch exception, or its message, is an out-of-memory error."""
    return isinstance(failure, MemoryError) or bool(_NO_MEMORY.search(f"{type(failure).__name__}: {failure}"))
