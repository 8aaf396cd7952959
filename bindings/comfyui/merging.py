"""Turns ComfyUI's LoRA patches into functions for the package's `merge`, which applies them one weight at a time."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from . import bands
from .bands import CPU, Product
from .library import FORMATS, loadquant
from .logs import quietly
from .parts import Part, Patch, Place, StateDict
from .reporting import Report

if TYPE_CHECKING:
    from .host import ComfyHost

Functions = dict[str, Callable[[torch.Tensor], torch.Tensor]]
EVERY_MATRIX = {"version": 1, "layers": [{"match": "*"}]}


@dataclass(frozen=True)
class Lora:
    path: Path
    strength: float
    strength_clip: float


def attach(lora: Lora, changes: Mapping[Any, Any], unread: set[str], places: Mapping[str, Place]) -> Report:
    """Files each result of ComfyUI's `load_lora` under its weight."""
    name, unmatched, weights = lora.path.name, sorted(unread), set()
    for target, change in changes.items():
        fields: list[Any] = [target] if isinstance(target, str) else list(target)
        key, offset, function = fields + [None] * (3 - len(fields))
        place = places.get(key)
        if place is None or (place.rows and offset):
            unmatched.append(key)
            continue
        weights.add(key)
        strength = lora.strength_clip if place.part.is_text_encoder else lora.strength
        if strength != 0:
            patch = Patch(name, strength, change, offset or place.rows, function)
            place.part.patches.setdefault(place.key, []).append(patch)
    report = Report(summary=[f"LoRA {name}: weights matched: {len(weights)}."])
    if unmatched:
        report.warn(f"LoRA {name}: unmatched keys: {len(unmatched)}", unmatched)
    return report


@dataclass
class Merger:
    """Gives each patched or deferred weight of `part` its final value, once."""

    part: Part
    host: ComfyHost
    device: torch.device = CPU
    failures: list[str] = field(default_factory=list)
    rounded_again: int = 0  # The number of patched weights that were quantized already.

    def resize(self) -> None:
        """Merges the LoRAs that widen a layer. They change the plan and the model, so they go first."""
        tensors = self.part.tensors
        for key, patches in list(self.part.patches.items()):
            if any(self.host.resizes(patch, tensors[key], key) for patch in patches):
                self._store({key: lambda weight: weight})  # This decodes a quantized weight.
                tensors[key] = self._take(key)(tensors[key].to(torch.float32, copy=True)).to(tensors[key].dtype)

    def prepare(self, converted: Collection[str]) -> Functions:
        """Finishes the quantized weights that are not to be `converted`. Returns the `merge` for all the others."""
        tensors, formats = self.part.tensors, self._source_formats()
        by_format: dict[str | None, Functions] = {}
        for key in {**self.part.deferred, **self.part.patches}:
            if key not in converted and _is_unscaled_fp8(tensors, key):
                is_patched, dtype = key in self.part.patches, tensors[key].dtype
                merged = self._take(key)(tensors[key].float())
                tensors[key] = self.host.round_to(merged, dtype, key) if is_patched else merged.to(dtype)
            else:
                format = None if key in converted or key in self.part.unquantizable else formats.get(key)
                by_format.setdefault(format, {})[key] = self._take(key)
        others = by_format.pop(None, {})
        for format, merge in by_format.items():
            self._store(merge, format)
        return others

    def finish(self) -> None:
        """Merges into a part that is not converted."""
        if merge := self.prepare(()):
            self._store(merge)

    def _source_formats(self) -> dict[str, str]:
        """The format of each patched weight that is quantized in the file, if ComfyUI has that format."""
        part, formats = self.part, {}
        for layer in loadquant.plan(part.tensors, metadata=part.metadata, format="bf16").layers if part.patches else ():
            key, format = layer["name"], layer.get("source_format")
            if key not in part.patches or layer["code"] == "not-quantized":
                continue
            if layer["format"] is None:
                raise loadquant.LoadquantError(
                    f"{part.path.name}: the LoRA {part.patches[key][0].lora} cannot be merged into {key}, because its "
                    "quantized layout cannot be decoded. Use an unquantized model, or a LoRA node behind the loader.",
                    loadquant.ErrorCode.UNSUPPORTED,
                )
            self.rounded_again += 1
            if format is not None and FORMATS[format]["marker"]:
                formats[key] = format
        return formats

    def _store(self, merge: Functions, format: str | None = None) -> None:
        """Merges these weights into `format`, or else into floats, and changes no other."""
        part = self.part
        options: dict[str, Any] = {"recipe": EVERY_MATRIX, "format": format, "target": "none", "checked": True}
        options["profile"] = format and part.profile
        options["held"] = dict.fromkeys(part.tensors.keys() - merge.keys(), "no LoRA changes it")
        loadquant.quantize_state_dict(part.tensors, metadata=part.metadata, merge=merge, **options)

    def _take(self, key: str) -> Callable[[torch.Tensor], torch.Tensor]:
        return partial(self._merge, key, self.part.deferred.pop(key, None), self.part.patches.pop(key, []))

    def _merge(
        self, key: str, make: Callable[[], torch.Tensor] | None, patches: list[Patch], weight: torch.Tensor
    ) -> torch.Tensor:
        """`weight` is an F32 copy on the CPU. For a deferred weight it has no values yet."""
        self.host.check_interrupt()
        if make is not None:
            weight.copy_(make())
        products = [Product.on(weight, self.host.factors(patch), patch.offset) for patch in patches]
        if all(products):
            return bands.add(weight, list(filter(None, products)), self.device) if products else weight
        _release_freed_memory()
        if self.device != CPU:
            with suppress(RuntimeError, TypeError):  # The device may be full, or lack an operation or a dtype.
                merged, failures = self._apply(key, weight.to(self.device, copy=True), patches)
                if not failures:
                    return merged
        merged, failures = self._apply(key, weight, patches)
        # ComfyUI's own node also skips a patch of the wrong shape. But this one fits, and the model would lack it.
        if cause := next(filter(loadquant.integration.is_out_of_memory, failures), None):
            raise MemoryError(f"There is not enough memory to merge the LoRA {cause}")
        self.failures += failures
        return merged

    def _apply(self, key: str, weight: torch.Tensor, patches: list[Patch]) -> tuple[torch.Tensor, list[str]]:
        failures = []
        for patch in patches:
            # A warning is the only sign that ComfyUI gives of a patch that did not apply.
            with quietly() as problems:
                try:
                    weight = self.host.apply(patch, weight, key)
                except (RuntimeError, ValueError, IndexError) as cause:
                    problems.append(str(cause))
            failures += [f"{patch.lora}: {key}: {problem}" for problem in problems[:1]]
        return weight.cpu(), failures


def _is_unscaled_fp8(tensors: StateDict, key: str) -> bool:
    """Whether the entry was merely cast. Whatever stands beside a weight, except its bias, may be its scale."""
    if not tensors[key].is_floating_point() or tensors[key].itemsize > 1:
        return False
    stem = key.removesuffix("weight")
    leaves = (name.removeprefix(stem) for name in tensors if name.startswith(stem) and name != key)
    return not any(leaf != "bias" and "." not in leaf.removeprefix("weight.") for leaf in leaves)


def _release_freed_memory() -> None:
    """glibc keeps the freed working copies of each merge, as holes between the results. They would double the peak."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
