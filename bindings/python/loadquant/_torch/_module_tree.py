"""What a torch module's tree says of its weights: which are those of linear layers, and why each other one stays."""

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
    """Whether the library reads the memory of `device`. Other weights go through the CPU."""
    return device.type == "cpu" or (device.type == "cuda" and not torch.version.hip)


@dataclass(frozen=True)
class Skeleton:
    """What a model on the meta device does not show yet."""

    in_float32: Collection[str] = ()  # The keys of the weights that will be loaded in float32.
    ties: Mapping[str, str] = field(default_factory=dict)  # Each weight that will be tied, and the one that it takes.
    devices: Sequence[torch.device] = ()  # Where it will be loaded.


class ModuleTree:
    def __init__(self, model: torch.nn.Module, held: Mapping[str, str], skeleton: Skeleton) -> None:
        _diffusers.refuse_offloaded_groups(model)
        self.model, self.skeleton = model, skeleton
        self.linears: dict[str, torch.nn.Linear] = {}
        self.held = {
            **dict.fromkeys([*skeleton.ties, *skeleton.ties.values()], "it is tied to another weight"),
            **dict.fromkeys(skeleton.in_float32, "the model keeps it in float32"),
            **held,
        }
        tensors = self._tensors()
        owners = Counter(_identity(tensor) for _, tensor in tensors.values())
        rescaled = _transformers.rescaled_suffixes(model)
        for key, (module, tensor) in tensors.items():
            if type(module) is QuantizedLinear or torch.nn.parameter.is_lazy(tensor) or tensor.ndim < 2:
                continue
            if type(module) is not torch.nn.Linear or tensor is not module.weight:
                self.held[key] = f"its module is of the class {type(module).__name__}, not torch.nn.Linear"
            elif type(tensor) is not torch.nn.Parameter or tensor.layout is not torch.strided:
                self.held[key] = f"it is a {type(tensor).__name__}, not a plain, dense parameter"
            elif owners[_identity(tensor)] > 1:
                self.held[key] = "it is tied to another weight"
            elif _peft.TRAINED_COPIES.intersection(key.split(".")):
                self.held[key] = "PEFT trains a copy of it"
            elif key.endswith(rescaled):
                self.held[key] = "the model rescales it in place when it runs"
            elif key not in self.held:
                self.linears[key] = module

    def table(self) -> dict[str, torch.Tensor]:
        """The model as the library plans it. A tied weight counts once."""
        distinct: dict[int, tuple[str, torch.Tensor]] = {}
        for key, (_, tensor) in self._tensors().items():
            if self.skeleton.ties.get(key, key) == key:
                distinct.setdefault(id(tensor), (key, tensor))
        return {key: self._as_planned(key, tensor) for key, tensor in distinct.values()}

    def _as_planned(self, key: str, tensor: torch.Tensor) -> torch.Tensor:
        if is_encodable(tensor.device):
            return tensor
        is_widened = key in self.skeleton.in_float32 and tensor.is_floating_point()
        return torch.empty_like(tensor, device="meta", dtype=torch.float32 if is_widened else None)

    def _tensors(self) -> dict[str, tuple[torch.nn.Module, torch.Tensor]]:
        tensors = {}
        for name, module in self.model.named_modules():
            # An adapter is small and may be trained; among its factors the library would take the model for a LoRA.
            if not any(part.startswith(_peft.ADAPTER_PREFIX) for part in name.split(".")):
                for own, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                    tensors[f"{plain_name(name) or type(module).__name__.lower()}.{own}"] = module, tensor
        return tensors


def _identity(tensor: torch.Tensor) -> Hashable:
    """Weights are tied by being one object, or by having one address."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return (tensor.device, tensor.data_ptr()) if is_plain and tensor.data_ptr() else id(tensor)
