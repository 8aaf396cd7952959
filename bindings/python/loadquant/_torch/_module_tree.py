"""Finds the weights of a torch module that can be quantized, and a reason for each of the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from . import _diffusers, _peft, _transformers
from ._linear import QuantizedLinear

# torch.compile and PEFT add these to a name.
_WRAPPERS = {"_orig_mod", _peft.WRAPPED_LAYER}


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def is_encodable(device: torch.device) -> bool:
    """Returns whether the library can read memory on `device`. Weights on other devices are copied through the CPU."""
    return device.type == "cpu" or (device.type == "cuda" and not torch.version.hip)


@dataclass(frozen=True)
class LoadHints:
    """Facts about a model that are not visible while it is on the meta device."""

    in_float32: Collection[str] = ()  # The keys of the weights that will be loaded in float32.
    ties: Mapping[str, str] = field(default_factory=dict)  # Maps each tied weight to its source.
    devices: Sequence[torch.device] = ()  # The devices that the model will be loaded on.


class ModuleTree:
    def __init__(self, model: torch.nn.Module, held: Mapping[str, str], hints: LoadHints) -> None:
        _diffusers.refuse_offloaded_groups(model)
        self.model, self.hints = model, hints
        self.linears: dict[str, torch.nn.Linear] = {}
        self.held = {
            **dict.fromkeys([*hints.ties, *hints.ties.values()], "the weight is tied to another one"),
            **dict.fromkeys(hints.in_float32, "the model keeps the weight in float32"),
            **held,
        }
        tensors = self._tensors()
        owners = Counter(_identity(tensor) for _, tensor in tensors.values())
        rescaled = _transformers.rescaled_suffixes(model)
        for key, (module, tensor) in tensors.items():
            if type(module) is QuantizedLinear or torch.nn.parameter.is_lazy(tensor) or tensor.ndim < 2:
                continue
            if type(module) is not torch.nn.Linear or tensor is not module.weight:
                self.held[key] = f"the module is {type(module).__name__}, not torch.nn.Linear"
            elif type(tensor) is not torch.nn.Parameter or tensor.layout is not torch.strided:
                self.held[key] = f"the weight is a {type(tensor).__name__}, not a plain dense parameter"
            elif owners[_identity(tensor)] > 1:
                self.held[key] = "the weight is tied to another one"
            elif _peft.TRAINED_COPIES.intersection(key.split(".")):
                self.held[key] = "PEFT trains a copy of the layer"
            elif key.endswith(rescaled):
                self.held[key] = "the model rescales the weight in place at run time"
            elif key not in self.held:
                self.linears[key] = module

    def table(self) -> dict[str, torch.Tensor]:
        """Returns the tensors to plan with. Tied weights appear once."""
        distinct: dict[int, tuple[str, torch.Tensor]] = {}
        for key, (_, tensor) in self._tensors().items():
            if self.hints.ties.get(key, key) == key:
                distinct.setdefault(id(tensor), (key, tensor))
        return {key: self._as_planned(key, tensor) for key, tensor in distinct.values()}

    def _as_planned(self, key: str, tensor: torch.Tensor) -> torch.Tensor:
        if is_encodable(tensor.device):
            return tensor
        is_widened = key in self.hints.in_float32 and tensor.is_floating_point()
        return torch.empty_like(tensor, device="meta", dtype=torch.float32 if is_widened else None)

    def _tensors(self) -> dict[str, tuple[torch.nn.Module, torch.Tensor]]:
        tensors = {}
        for name, module in self.model.named_modules():
            # Skip adapters: they are small, may be trained, and would make the library mistake the model for a LoRA.
            if not any(part.startswith(_peft.ADAPTER_PREFIX) for part in name.split(".")):
                for own, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                    tensors[f"{plain_name(name) or type(module).__name__.lower()}.{own}"] = module, tensor
        return tensors


def _identity(tensor: torch.Tensor) -> Hashable:
    """Returns a key that is equal for tied weights, which are the same object or share an address."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return (tensor.device, tensor.data_ptr()) if is_plain and tensor.data_ptr() else id(tensor)
