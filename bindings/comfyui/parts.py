"""Represents each model in a file as its own state dict, and maps a built model's weights back to those."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .reporting import Card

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


@dataclass(frozen=True)
class Model:
    """A quantized model that learning applies to."""

    id: str
    title: str
    file: str
    is_text_encoder: bool
    module: str = ""  # Its name inside ComfyUI's model, such as t5xxl.
    profile_version: int | None = None  # Which learned profile it was loaded with, if any.


@dataclass
class Part:
    """One model in a file, such as a checkpoint's diffusion model. Its keys are stored without `prefix`."""

    title: str
    path: Path
    tensors: StateDict
    metadata: dict[str, str]
    prefix: str = ""
    is_text_encoder: bool = False
    # Returns the model that ComfyUI detects in a state dict. The conversion must not change the answer.
    detect: Callable[[StateDict], object] = lambda _: None
    # Weights that ComfyUI cannot load quantized.
    unquantizable: set[str] = field(default_factory=set)
    embeddings: set[str] = field(default_factory=set)
    # The rows and the width of each linear layer's weight.
    shapes: dict[str, Shape] = field(default_factory=dict)
    # Weights that are computed when they are needed. Until then `tensors` has only their shape and dtype.
    deferred: dict[str, Callable[[], torch.Tensor]] = field(default_factory=dict)
    patches: dict[str, list[Patch]] = field(default_factory=dict)
    # For a checkpoint's diffusion model, the rest of the file. ComfyUI reads that too, to detect and build the model.
    other_tensors: StateDict | None = None
    # The loader's profile if it covers this part, and otherwise the library's reason for rejecting it.
    profile: Path | None = None
    profile_error: str | None = None
    module: str = ""  # Its name inside ComfyUI's model, such as t5xxl.
    # What learning applies to after the conversion: this part, and a checkpoint's text encoders.
    learning: list[Model] = field(default_factory=list)
    is_converted: bool = False
    card: Card = field(default_factory=Card)  # The report of the conversion.

    def prefixed(self) -> StateDict:
        return {self.prefix + key: tensor for key, tensor in self.tensors.items()}

    def as_loaded(self, tensors: StateDict) -> tuple[StateDict, str]:
        """Returns the state dict and prefix that ComfyUI's loader would see if the part contained `tensors`."""
        if self.other_tensors is None:
            return dict(tensors), ""
        return {**self.other_tensors, **{self.prefix + key: tensor for key, tensor in tensors.items()}}, self.prefix


class Place(NamedTuple):
    """The tensor of a part that a model's weight comes from, and which rows if ComfyUI splits that tensor."""

    part: Part
    key: str
    rows: Slice | None = None


def take(tensors: StateDict, prefix: str) -> StateDict:
    """Moves the entries under `prefix` to a new state dict, and removes the prefix."""
    return {key.removeprefix(prefix): tensors.pop(key) for key in list(tensors) if key.startswith(prefix)}


class WatchedDict(dict[str, Any]):
    """Remembers which keys were read, removed or tested for."""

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
        self._meta_tensors: list[StateDict] = []
        for part in parts:
            meta_tensors = {key: meta_copy(tensor) for key, tensor in part.tensors.items()}
            self._places.update({id(tensor): Place(part, key) for key, tensor in meta_tensors.items()})
            self._meta_tensors.append({part.prefix + key: tensor for key, tensor in meta_tensors.items()})

    def state_dicts(self) -> list[StateDict]:
        """Returns one state dict for each part, with its prefix."""
        return [dict(meta_tensors) for meta_tensors in self._meta_tensors]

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


def meta_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a matrix's shape to the meta device. Vectors and scalars keep their data, because ComfyUI reads some."""
    # Inference tensors track neither their base tensor nor their version, and the callers need both.
    with torch.inference_mode(False):
        return tensor.clone() if tensor.ndim < 2 else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
