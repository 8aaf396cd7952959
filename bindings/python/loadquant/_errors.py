"""The one exception that the package raises."""

from __future__ import annotations

from enum import IntEnum


class ErrorCode(IntEnum):
    """The `LQ_ERROR_` numbers of loadquant.h."""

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
    """Any failure. `code` is an `ErrorCode` number, and `tensor` names the tensor at fault, if there is one."""

    def __init__(self, message: str, code: int = ErrorCode.INVALID_ARGUMENT, tensor: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.tensor = tensor


def tensor_error(name: str, cause: str, code: int = ErrorCode.UNSUPPORTED) -> LoadquantError:
    return LoadquantError(f"{name}: {cause}", code, name)
