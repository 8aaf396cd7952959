"""State dicts that record which keys and shapes ComfyUI reads."""

from __future__ import annotations

from collections.abc import Callable, KeysView
from contextlib import suppress
from typing import Any

import torch

from .specimen import StateDict


def keys_asked(ask: Callable[[StateDict], object], tensors: StateDict) -> list[str]:
    """The keys whose presence `ask` tests, in order, until it returns or raises."""
    asked: dict[str, None] = {}

    class Tripwire(str):
        """The first key. It records searches of a list of the keys, because each search is compared with it."""

        __hash__ = str.__hash__

        def __eq__(self, other: object) -> bool:
            asked[str(other)] = None
            return False

    class Spy(StateDict):
        def __contains__(self, key: object) -> bool:
            asked[str(key)] = None
            return super().__contains__(key)

        def get(self, key: str, default: Any = None) -> Any:
            return self[key] if key in self else default  # noqa: SIM401

        def keys(self) -> Any:
            return KeysView(self)

        def copy(self) -> Spy:
            return Spy(self)

    with suppress(Exception):
        ask(Spy({Tripwire("?"): torch.empty(0), **tensors}))
    return [key for key in asked if key != "?"]


def shapes_asked(ask: Callable[[StateDict], object], tensors: StateDict) -> list[str]:
    """The keys whose tensor's shape `ask` reads."""
    asked: dict[str, None] = {}

    class Spy(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
        key: str

        @property
        def shape(self) -> Any:  # type: ignore[override]
            return self.size()

        def size(self, *arguments: Any, **options: Any) -> Any:
            asked[self.key] = None
            return super().size(*arguments, **options)

    spies: StateDict = {}
    for key, tensor in tensors.items():
        spies[key] = spy = tensor.as_subclass(Spy)
        spy.key = key
    ask(spies)
    return list(asked)
