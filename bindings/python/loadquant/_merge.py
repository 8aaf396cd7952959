"""Validates the `merge` argument, and applies its functions to unquantized weights."""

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
            raise tensor_error(str(name), "this key is in merge, but not in the state dict", ErrorCode.INVALID_ARGUMENT)
        if not callable(function):
            cause = f"the value in merge must be a function, not {type(function).__name__}"
            raise tensor_error(name, cause, ErrorCode.INVALID_ARGUMENT)
        check_readable(name, state_dict[name])
        # For a quantized weight, decoding folds these factors in first. Here they would scale the merged change too.
        if holds_floats(state_dict[name]) and name.removesuffix("weight") + "pre_quant_scale" in state_dict:
            raise tensor_error(
                name,
                "cannot merge into a weight that has a pre_quant_scale. "
                "Multiply its columns by that scale and remove the scale first",
            )


class Scratch:
    """A reusable float32 buffer. Page faults on fresh memory for each weight would cost as much as the merge."""

    def __init__(self) -> None:
        self._pages: mmap.mmap | None = None
        self._active_view: weakref.ref[memoryview] | None = None

    def copy_of(self, weight: Any) -> Any:
        """Returns a float32 copy of `weight`, which must be a torch tensor on the CPU."""
        torch, size = sys.modules["torch"], 4 * weight.numel()
        is_in_use = self._active_view is not None and self._active_view() is not None
        if self._pages is None or len(self._pages) < size or is_in_use:
            self._pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
            with suppress(AttributeError, OSError):  # Huge pages are only available on some Linux systems.
                self._pages.madvise(mmap.MADV_HUGEPAGE)
        # This view lives as long as any tensor that shares its memory.
        view = memoryview(self._pages)[:size]
        self._active_view = weakref.ref(view)
        return torch.frombuffer(view, dtype=torch.float32).view(weight.shape).copy_(weight.detach())


def merged(name: str, weight: Any, function: MergeFunction, scratch: Scratch | None) -> Any:
    """Returns the merged weight in float32. `function` gets a copy, so a failure cannot corrupt the source."""
    framework = check_readable(name, weight)
    if scratch is not None and isinstance(framework, Torch) and weight.is_cpu and weight.numel() > 0:
        result = function(scratch.copy_of(weight))
    else:
        result = function(framework.float32(weight, copy=True))
    is_alike = type(framework_of(result)) is type(framework) and holds_floats(result)
    if not is_alike or tuple(result.shape) != tuple(weight.shape):
        cause = f"the merge function must return a floating-point {type(weight).__name__} of shape {list(weight.shape)}"
        raise tensor_error(name, cause, ErrorCode.INVALID_ARGUMENT)
    return check_readable(name, result).float32(result, copy=False)


def store(name: str, new: Any, state_dict: MutableMapping[str, Any], merge: MutableMapping[str, MergeFunction]) -> None:
    """Replaces a weight with its merged values, keeping its dtype."""
    weight = state_dict[name]
    result = check_readable(name, weight).like(new, weight)
    if 0 not in result.shape and not -math.inf < result.min() <= result.max() < math.inf:
        raise tensor_error(
            name, "the merged weight contains NaN or infinity. Check the merge function", ErrorCode.INVALID_TENSOR
        )
    commit((state_dict, {name: result}), (merge, {name: ABSENT}))
