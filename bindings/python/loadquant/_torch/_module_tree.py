"""Finds the weights of a torch module that can be quantized, and a reason for each of the others."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from . import _diffusers, _peft, _transformers
from ._quantized import QuantizedModule
from ._slots import Slot, slots_of, why_not_quantized

# torch.compile and PEFT add these to a name.
_WRAPPERS = {"_orig_mod", _peft.WRAPPED_LAYER}
_HEADS = ("lm_head.weight", "embed_out.weight")
_TIED = "the weight is tied to another one"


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
    # The tied weights that the loader may untie, because the file has two versions.
    ambiguous_ties: Collection[str] = ()


class ModuleTree:
    """A module's weights under the keys that the library sees. Those of stacked experts get the suffix `.weight`."""

    def __init__(self, model: torch.nn.Module, held: Mapping[str, str], hints: LoadHints) -> None:
        _diffusers.refuse_offloaded_groups(model)
        self.model, self.hints = model, hints
        self.slots: dict[str, Slot] = {}  # The weights that can be quantized. Tied weights appear once.
        self.tied: dict[str, dict[str, Slot]] = {}  # The other owners of a weight in `slots`.
        self.keys: dict[str, str] = {}  # Maps the state dict's key of each of those weights to its key in `slots`.
        self.held = {
            **dict.fromkeys(hints.ambiguous_ties, _TIED),
            **dict.fromkeys(hints.in_float32, "the model keeps the weight in float32"),
            **held,
        }
        found = {(slot.module, slot.name): slot for module in model.modules() for slot in slots_of(module)}
        wrapped = {module for name, module in model.named_modules() if name.endswith(_peft.WRAPPED_LAYER)}
        tensors, rescaled = self._tensors(), _transformers.rescaled_suffixes(model)
        groups: dict[Hashable, dict[str, Slot | None]] = {}
        for key, (module, tensor) in tensors.items():
            if isinstance(module, QuantizedModule) or torch.nn.parameter.is_lazy(tensor) or tensor.ndim < 2:
                continue
            slot = found.get((module, key.rpartition(".")[2]))
            if slot is None:
                self.held[key] = why_not_quantized(module)
            elif type(tensor) is not torch.nn.Parameter or tensor.layout is not torch.strided:
                self.held[key] = f"the weight is a {type(tensor).__name__}, not a plain dense parameter"
            elif _peft.TRAINED_COPIES.intersection(key.split(".")):
                self.held[key] = "PEFT trains a copy of the layer"
            elif key.endswith(rescaled):
                self.held[key] = "the model rescales the weight in place at run time"
            elif slot.kind == "experts" and module in wrapped:
                self.held[key] = "PEFT adds an adapter to the weight itself"
            source = tensors.get(hints.ties.get(key, key), (module, tensor))[1]
            groups.setdefault(_identity(source), {})[key] = None if key in self.held else slot
        for group in groups.values():
            slots = {key: slot for key, slot in group.items() if slot is not None}
            if len(slots) == len(group) and (len(slots) == 1 or self._can_share(slots, wrapped)):
                self._add(slots)
            else:
                self.held |= dict.fromkeys(slots, _TIED)

    def _can_share(self, slots: Mapping[str, Slot], wrapped: Collection[torch.nn.Module]) -> bool:
        """Returns whether tied layers can share one quantized weight, as an embedding and its output head can."""
        kinds = {slot.kind for slot in slots.values()}
        parameters = {id(slot.weight) for key, slot in slots.items() if self.hints.ties.get(key, key) == key}
        is_plain = not any(slot.is_transposed or slot.module in wrapped for slot in slots.values())
        return kinds - {"linear"} == {"embedding"} and len(parameters) == 1 and is_plain

    def _add(self, slots: dict[str, Slot]) -> None:
        first = min(slots, key=lambda key: (self.hints.ties.get(key, key) != key, slots[key].kind != "embedding"))
        key = first if slots[first].name == "weight" else f"{first}.weight"
        self.keys |= dict.fromkeys(slots, key)
        self.slots[key], self.tied[key] = slots.pop(first), slots

    def kind(self, key: str) -> str:
        """Returns the library's name for the kind of layer."""
        if any(slot.kind == "linear" for slot in self.tied[key].values()):
            return "tied-embedding"
        is_head = self.slots[key].kind == "linear" and ".".join(key.split(".")[-2:]) in _HEADS
        return "head" if is_head else self.slots[key].kind

    def modules(self) -> dict[str, dict[str, object]]:
        """Returns the option `modules`."""
        kinds = {key: self.kind(key) for key in self.slots}
        return {key: {"kind": kind, "aliases": list(self.tied[key])} for key, kind in kinds.items() if kind != "linear"}

    def table(self) -> dict[str, torch.Tensor]:
        """Returns the tensors to plan with. Tied weights appear once."""
        distinct: dict[int, tuple[str, torch.Tensor]] = {}
        for key, (_, tensor) in self._tensors().items():
            if key in self.keys:
                shown = self.slots[self.keys[key]].for_planning(tensor)
                distinct.setdefault(id(self.slots[self.keys[key]]), (self.keys[key], shown))
            elif self.hints.ties.get(key, key) == key:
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
