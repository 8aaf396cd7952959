"""A file's models as separate state dicts, and where a built model's weights lie in them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

StateDict = dict[str, torch.Tensor]
Slice = tuple[int, int, int]  # Dimension, start and length, as in ComfyUI's patches.
Shape = tuple[int, int]
MARKER = ".comfy_quant"


class Patch(NamedTuple):
    """What one LoRA does to one weight. `change` is whatever ComfyUI's `load_lora` made."""

    lora: str
    strength: float
    change: Any
    offset: Slice | None = None
    function: Callable[[torch.Tensor], torch.Tensor] | None = None


class Factors(NamedTuple):
    """A change of `scale * up @ down`."""

    up: torch.Tensor
    down: torch.Tensor
    scale: float


@dataclass
class Part:
    """One model of a file. Its keys lack `prefix`."""

    title: str
    path: Path
    tensors: StateDict
    metadata: dict[str, str]
    prefix: str = ""
    is_text_encoder: bool = False
    # What ComfyUI takes a state dict for. It must be the same after the conversion.
    detect: Callable[[StateDict], object] = lambda _: None
    # Weights that ComfyUI would not read a marker for.
    unquantizable: set[str] = field(default_factory=set)
    # The rows and the width of each weight that ComfyUI multiplies. An embedding is only looked up.
    shapes: dict[str, Shape] = field(default_factory=dict)
    # Weights that are made when their turn comes. Until then `tensors` has only their shape and dtype.
    deferred: dict[str, Callable[[], torch.Tensor]] = field(default_factory=dict)
    patches: dict[str, list[Patch]] = field(default_factory=dict)
    # The rest of the checkpoint, if it is one's diffusion model. ComfyUI reads that too, to detect and build the model.
    surroundings: StateDict | None = None
    # The loader's profile, if that covers this part; or else why it does not.
    profile: Path | None = None
    profile_misfit: str | None = None
    is_converted: bool = False

    def prefixed(self) -> StateDict:
        return {self.prefix + key: tensor for key, tensor in self.tensors.items()}

    def as_loaded(self, tensors: StateDict) -> tuple[StateDict, str]:
        """The state dict and the prefix that ComfyUI's loader would work with, if the part held `tensors`."""
        if self.surroundings is None:
            return dict(tensors), ""
        return {**self.surroundings, **{self.prefix + key: tensor for key, tensor in tensors.items()}}, self.prefix


class Place(NamedTuple):
    """The entry of a part that holds a model's weight, and the rows of it, if ComfyUI splits the entry."""

    part: Part
    key: str
    rows: Slice | None = None


def take(tensors: StateDict, prefix: str) -> StateDict:
    """Moves the entries under `prefix` to a new state dict, without it."""
    return {key.removeprefix(prefix): tensors.pop(key) for key in list(tensors) if key.startswith(prefix)}


class WatchedDict(dict[str, Any]):
    """Remembers which keys were read, taken or asked for."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        super().__init__(entries)
        self.unread = set(entries)

    def __getitem__(self, key: str) -> Any:
        self.unread.discard(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self.unread.discard(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self.unread.discard(key)
        return super().pop(key, *default)


class Tracer:
    """Makes state dicts without data, and recognises their tensors after ComfyUI has renamed or split them."""

    def __init__(self, parts: Iterable[Part]) -> None:
        self._places: dict[int, Place] = {}
        self._ghosts: list[StateDict] = []
        for part in parts:
            ghosts = {key: ghost(tensor) for key, tensor in part.tensors.items()}
            self._places.update({id(tensor): Place(part, key) for key, tensor in ghosts.items()})
            self._ghosts.append({part.prefix + key: tensor for key, tensor in ghosts.items()})

    def state_dicts(self) -> list[StateDict]:
        """One for each part, with its prefix."""
        return [dict(ghosts) for ghosts in self._ghosts]

    def places(self, renamed: Mapping[str, torch.Tensor], prefix: str = "") -> dict[str, Place]:
        found = {prefix + name: self._place(tensor) for name, tensor in renamed.items()}
        return {name: place for name, place in found.items() if place is not None}

    def _place(self, tensor: torch.Tensor) -> Place | None:
        if id(tensor) in self._places:
            return self._places[id(tensor)]
        whole = tensor._base
        if whole is None or id(whole) not in self._places:
            return None
        if tensor.stride() != whole.stride() or tensor.shape[1:] != whole.shape[1:]:
            return None
        start = int(tensor.storage_offset()) // whole.stride(0)
        return self._places[id(whole)]._replace(rows=(0, start, len(tensor)))


def ghost(tensor: torch.Tensor) -> torch.Tensor:
    """A matrix on the meta device. A vector or a scalar is copied: ComfyUI parses some, and keeps some on the CPU."""
    # An inference tensor knows neither what it is a view of, nor how often it was written.
    with torch.inference_mode(False):
        return tensor.clone() if tensor.ndim < 2 else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
