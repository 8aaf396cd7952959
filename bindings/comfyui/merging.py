"""Turns ComfyUI's LoRA patches into functions for the package's `merge`, which applies them one weight at a time."""

from __future__ import annotations

import ctypes
import re
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from . import bands, wording
from .bands import CPU, Update
from .library import FORMATS, loadquant
from .logs import quietly
from .parts import Part, Patch, Place, StateDict
from .reporting import Card

if TYPE_CHECKING:
    from .host import ComfyHost

Functions = dict[str, Callable[[torch.Tensor], torch.Tensor]]
# The prefixes that ComfyUI accepts for the keys of a text encoder LoRA. All other keys are for a diffusion model.
TEXT_ENCODER_KEY = re.compile(r"lora_(prior_)?te\d*_|text_encoder")
EVERY_MATRIX = {"version": 1, "layers": [{"match": "*"}]}


@dataclass(frozen=True)
class Lora:
    path: Path
    strength: float
    strength_clip: float


def attach(lora: Lora, changes: Mapping[Any, Any], unread: set[str], places: Mapping[str, Place]) -> Card:
    """Adds each result of ComfyUI's `load_lora` to the patches of its weight. `unread` has the keys it ignored."""
    # Keys for the other kind of model are not an error, because another loader merges them.
    kinds = {place.part.is_text_encoder for place in places.values()}
    unmatched = sorted(key for key in unread if bool(TEXT_ENCODER_KEY.match(key)) in kinds)
    has_other_keys = len(unmatched) < len(unread)
    name, weights = lora.path.name, set()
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

    card = Card("LoRA", name, "lora-merged", f"Merged into {wording.count(len(weights), 'weight')}")
    own, other = ("text encoder", "diffusion model") if True in kinds else ("diffusion model", "text encoder")
    if has_other_keys:
        card.explanation = f"The rest of it is merged by the {other} loader, if you connect it there too."
    if not weights and has_other_keys and not unmatched:
        card.code, card.headline, card.is_minor = "lora-for-other-loader", f"Nothing for the {own}", True
    elif not weights:
        card.code, card.headline, card.explanation = "lora-not-applied", "Not applied", ""
        card.warn("lora-mismatch", "This LoRA is for a different model and had no effect.", unmatched)
    elif unmatched:
        problem = f"Part of this LoRA ({wording.count(len(unmatched), 'key')}) matches nothing and was skipped."
        card.warn("lora-partly-applied", f"{problem} It may be for another version of this model.", unmatched)
    return card


@dataclass
class Merger:
    """Computes the final value of each patched or deferred weight of `part`, exactly once."""

    part: Part
    host: ComfyHost
    device: torch.device = CPU
    failures: list[str] = field(default_factory=list)
    rounded_again: int = 0  # The number of patched weights that were quantized already.

    def resize(self) -> None:
        """Merges the LoRAs that widen a layer. They change the plan, so they must be merged first."""
        tensors = self.part.tensors
        for key, patches in list(self.part.patches.items()):
            if any(self.host.resizes(patch, tensors[key], key) for patch in patches):
                self._store({key: lambda weight: weight})  # This decodes a quantized weight.
                tensors[key] = self._take(key)(tensors[key].to(torch.float32, copy=True)).to(tensors[key].dtype)

    def prepare(self, converted: Collection[str]) -> Functions:
        """Merges into the quantized weights that are not in `converted`. Returns the `merge` option for the rest."""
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
            # An SVDQuant layer keeps its rank.
            ranks = {key: tensors[f"{key}_proj_up"].shape[1] if format == "svdquant" else None for key in merge}
            for rank in set(ranks.values()):
                self._store({key: merge[key] for key in merge if ranks[key] == rank}, format, rank)
        return others

    def finish(self) -> None:
        """Merges into a part that is not converted."""
        if merge := self.prepare(()):
            self._store(merge)

    def _source_formats(self) -> dict[str, str]:
        """Returns the format of each patched weight that is quantized in the file, if ComfyUI has that format."""
        part, formats = self.part, {}
        for layer in loadquant.plan(part.tensors, metadata=part.metadata, format="bf16").layers if part.patches else ():
            key, format = layer["name"], layer.get("source_format")
            if key not in part.patches or layer["code"] == "not-quantized":
                continue
            if layer["format"] is None:
                raise loadquant.LoadquantError(
                    f"{part.path.name}: the LoRA {part.patches[key][0].lora} cannot be merged into {key}, because the "
                    "file is quantized in a way that loadquant cannot read. Use an unquantized model, or ComfyUI's "
                    "Load LoRA node after the loader",
                    loadquant.ErrorCode.UNSUPPORTED,
                )
            self.rounded_again += 1
            if format is not None and FORMATS[format]["marker"]:
                # Without a profile the layer cannot return to such a format, and 8 bits add almost no error.
                formats[key] = "int8-convrot" if FORMATS[format]["needs_profile"] and not part.profile else format
        return formats

    def _store(self, merge: Functions, format: str | None = None, rank: int | None = None) -> None:
        """Merges these weights and stores them in `format`, or as floats if it is None. No other weight changes."""
        part = self.part
        options: dict[str, Any] = {"recipe": EVERY_MATRIX, "format": format, "target": "none", "checked": True}
        options |= {"profile": format and part.profile, "rank": rank}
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
        updates = [Update.on(weight, self.host.factors(patch), patch.offset) for patch in patches]
        if all(updates):
            return bands.add(weight, list(filter(None, updates)), self.device) if updates else weight
        _release_freed_memory()
        if self.device != CPU:
            with suppress(RuntimeError, TypeError):  # The device may be full, or lack an operation or a dtype.
                merged, failures = self._apply(key, weight.to(self.device, copy=True), patches)
                if not failures:
                    return merged
        merged, failures = self._apply(key, weight, patches)
        # ComfyUI's own node also skips a patch of the wrong shape. Running out of memory must not be skipped.
        if cause := next(filter(loadquant.integration.is_out_of_memory, failures), None):
            raise MemoryError(f"not enough memory to merge the LoRA {cause}")
        self.failures += failures
        return merged

    def _apply(self, key: str, weight: torch.Tensor, patches: list[Patch]) -> tuple[torch.Tensor, list[str]]:
        failures = []
        for patch in patches:
            # When a patch does not apply, ComfyUI only logs a warning.
            with quietly() as problems:
                try:
                    weight = self.host.apply(patch, weight, key)
                except (RuntimeError, ValueError, IndexError) as cause:
                    problems.append(str(cause))
            failures += [f"{patch.lora}: {key}: {problem}" for problem in problems[:1]]
        return weight.cpu(), failures


def _is_unscaled_fp8(tensors: StateDict, key: str) -> bool:
    """Whether the tensor was only cast to FP8. Any sibling of a weight, except its bias, may be a scale."""
    if not tensors[key].is_floating_point() or tensors[key].itemsize > 1:
        return False
    stem = key.removesuffix("weight")
    leaves = (name.removeprefix(stem) for name in tensors if name.startswith(stem) and name != key)
    return not any(leaf != "bias" and "." not in leaf.removeprefix("weight.") for leaf in leaves)


def _release_freed_memory() -> None:
    """Makes glibc return each merge's freed working copies, which would otherwise double the peak memory."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
