"""`Specimen`: a model's state dict of meta tensors, with methods that run ComfyUI's detection and loading on it."""

from __future__ import annotations

import logging
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

import torch

StateDict = dict[str, torch.Tensor]
META = torch.device("meta")


@dataclass(frozen=True, eq=False)
class Specimen(ABC):
    kind: ClassVar[str]
    label: str  # "Name" or "Name/variant".
    tensors: StateDict

    @property
    def name(self) -> str:
        """ComfyUI's name for the model."""
        return name_in(self.label)

    @abstractmethod
    def identify(self, tensors: StateDict) -> str | None:
        """Returns the model that ComfyUI selects from these keys and shapes alone."""

    @abstractmethod
    def detect(self, tensors: StateDict) -> object:
        """Returns everything that ComfyUI detects before it builds the model. Equal results build equal models."""

    @abstractmethod
    def load(self, tensors: StateDict) -> dict[str, bool]:
        """Returns, for each weight that reaches a layer unsplit, whether the layer holds it quantized."""

    def left_whole(self, keys: list[str]) -> list[str]:
        """Omits the weights that ComfyUI is known to split, because it may raise if one has a scale."""
        return keys

    def telltale_sizes(self) -> list[tuple[str, int, int]]:
        """Sizes that detection does not read, but that mark a file which ComfyUI loads in another way."""
        return []


def name_in(label: str) -> str:
    return label.partition("/")[0]


def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=META)


def stored_tensors(model: torch.nn.Module) -> StateDict:
    """Returns the tensors that a 16-bit file of `model` would contain."""
    tensors = {
        key: empty(*tensor.shape, dtype=torch.bfloat16 if tensor.is_floating_point() else tensor.dtype)
        for key, tensor in model.state_dict().items()
    }
    # A layer that can be quantized has no weight until one is loaded, and lists nothing until then.
    for name, module in model.named_modules():
        if hasattr(module, "_orig_shape"):
            tensors[f"{name}.weight"] = empty(*module._orig_shape)
            tensors |= {f"{name}.{leaf}": empty(*tensor.shape) for leaf, tensor in module.named_parameters()}
    return tensors


@contextmanager
def quietly() -> Iterator[None]:
    """Silences ComfyUI and torch. The trials are invalid on purpose, so their warnings would be misleading."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
