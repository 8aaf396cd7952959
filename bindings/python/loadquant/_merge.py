"""The functions of `merge`: checking them, and applying one to a plain weight."""

from __future__ import annotations

import math
import mmap
import sys
import weakref
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import suppress
from typing import Any

from ._errors import ErrorCode, LoadquantError, tensor_error
from ._steps import ABSENT, check_readable, commit
from ._tensors import Torch, framework_of, holds_floats

MergeFunction = Callable[[Any], Any]


def check_merge(merge: object, state_dict: Mapping[str, Any]) -> None:
    if not isinstance(merge, MutableMapping):
        raise LoadquantError(f"merge must be a mutable mapping, not {type(merge).__name__}")
    for name, function in merge.items():
        if not isinstance(name, str) or name not in state_dict:
            raise tensor_error(str(name), "merge names it, but it is not in the state dict", ErrorCode.INVALID_ARGUMENT)
        if not callable(function):
            cause = f"merge must give it a function, not a {type(function).__name__}"
            raise tensor_error(name, cause, ErrorCode.INVALID_ARGUMENT)
        check_readable(name, state_dict[name])
        # Decoding folds these factors in before the merge. Beside floats they would multiply the merged weight.
        if holds_floats(state_dict[name]) and name.removesuffix("weight") + "pre_quant_scale" in state_dict:
            raise tensor_error(name, "cannot merge it: multiply its pre_quant_scale into its columns first")


class Scratch:
    """F32 memory that serves one weight after another. Faulting fresh pages in would cost as much as the merge."""

    def __init__(self) -> None:
        self._pages: mmap.mmap | None = None
        self._lent: weakref.ref[memoryview] | None = None

    def copy_of(self, weight: Any) -> Any:
        """`weight` is a torch tensor on the CPU."""
        torch, size = sys.modules["torch"], 4 * weight.numel()
        is_in_use = self._lent is not None and self._lent() is not None
        if self._pages is None or len(self._pages) < size or is_in_use:
            self._pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
            with suppress(AttributeError, OSError):  # Only Linux has them, and not always.
                self._pages.madvise(mmap.MADV_HUGEPAGE)
        # This view lives as long as any tensor that shares its memory.
        view = memoryview(self._pages)[:size]
        self._lent = weakref.ref(view)
        return torch.frombuffer(view, dtype=torch.float32).view(weight.shape).copy_(weight.detach())


def merged(name: str, weight: Any, function: MergeFunction, scratch: Scratch | None) -> Any:
    """The new weight, in F32. The function gets a copy, so a failure cannot leave the source half merged."""
    framework = check_readable(name, weight)
    if scratch is not None and isinstance(framework, Torch) and weight.is_cpu and weight.numel() > 0:
        result = function(scratch.copy_of(weight))
    else:
        result = function(framework.float32(weight, copy=True))
    is_alike = type(framework_of(result)) is type(framework) and holds_floats(result)
    if not is_alike or tuple(result.shape) != tuple(weight.shape):
        cause = f"its merge function must return the kind of tensor that it gets: floats of shape {list(weight.shape)}"
        raise tensor_error(name, cause, ErrorCode.INVALID_ARGUMENT)
    return check_readable(name, result).float32(result, copy=False)


def store(name: str, new: Any, state_dict: MutableMapping[str, Any], merge: MutableMapping[str, MergeFunction]) -> None:
    """Replaces a weight by its merged values, in the dtype that it has."""
    weight = state_dict[name]
    result = check_readable(name, weight).like(new, weight)
    if 0 not in result.shape and not -math.inf < result.min() <= result.max() < math.inf:
        raise tensor_error(name, "after the merge it holds a NaN or an infinity", ErrorCode.INVALID_TENSOR)
    commit((state_dict, {name: result}), (merge, {name: ABSENT}))
