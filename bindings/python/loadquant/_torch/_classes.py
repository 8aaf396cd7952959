"""Changes the class of a live module, so that existing references and hooks keep working."""

from __future__ import annotations

from functools import cache
from types import MethodType
from typing import Any

import torch


@cache
def combined(name: str, *bases: type) -> type:
    """Returns a class that inherits from `bases`. Its instances can be pickled, although it has no import path."""

    def reduce(self: torch.nn.Module, _: object) -> Any:
        return _new, (name, *bases), self.__getstate__()  # type: ignore[no-untyped-call]

    return type(name, bases, {"__reduce_ex__": reduce, "__module__": __name__})


def _new(name: str, *bases: type) -> object:
    return object.__new__(combined(name, *bases))


def change_class(module: torch.nn.Module, new: Any) -> None:
    old, module.__class__ = type(module), new
    # accelerate's hooks keep the method that they wrap.
    for name, value in list(vars(module).items()):
        if getattr(value, "__func__", None) is old.forward:
            vars(module)[name] = MethodType(new.forward, module)
