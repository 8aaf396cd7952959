"""Merges LoRAs into a part's weights in F32, one weight at a time."""

from __future__ import annotations

import ctypes
import json
import logging
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from . import bands
from .bands import CPU, Product, Scratch
from .library import loadquant
from .machine import ALGORITHMS
from .parts import MARKER, Factors, Part, Patch, Place, StateDict
from .reporting import excerpt

WIDE_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
NO_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory", re.IGNORECASE)
SIGNS_OF_CODES = (MARKER, ".weight_scale", ".scale_weight")


@dataclass(frozen=True)
class Lora:
    path: Path
    strength: float
    strength_clip: float


class WatchedDict(dict[str, Any]):
    """Remembers which keys were read."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        super().__init__(entries)
        self.unread = set(entries)

    def __getitem__(self, key: str) -> Any:
        self.unread.discard(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return super().get(key, default)


def attach(lora: Lora, changes: Mapping[Any, Any], unread: set[str], places: Mapping[str, Place]) -> list[str]:
    """Files each result of ComfyUI's `load_lora` under its weight, and returns the lines of the report."""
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
    lines = [f"LoRA {name}: weights matched: {len(weights)}."]
    if unmatched:
        lines += [f"Warning: LoRA {name}: unmatched keys: {len(unmatched)}", *excerpt(unmatched)]
    return lines


@contextmanager
def logged_problems() -> Iterator[list[str]]:
    """Collects this thread's warnings. They are the only sign that ComfyUI gives of a patch that did not apply."""
    problems: list[str] = []
    thread = threading.get_ident()

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.thread == thread:
                problems.append(record.getMessage())

    root, collector = logging.getLogger(), Collector(logging.WARNING)
    level = root.level
    root.setLevel(min(level, logging.WARNING))
    root.addHandler(collector)
    try:
        yield problems
    finally:
        root.removeHandler(collector)
        root.setLevel(level)


class Patcher(Protocol):
    """What a merge needs of ComfyUI. `apply` may write into the weight that it is given."""

    def apply(self, patch: Patch, weight: torch.Tensor, key: str) -> torch.Tensor: ...
    def factors(self, patch: Patch) -> Factors | None: ...
    def round_to(self, weight: torch.Tensor, dtype: torch.dtype, key: str) -> torch.Tensor: ...


@dataclass
class Merger:
    """Gives each weight of `part` its final value, once."""

    part: Part
    patcher: Patcher
    device: torch.device = CPU
    failures: list[str] = field(default_factory=list)
    scratch: Scratch = field(default_factory=Scratch)

    def transform(self, key: str, weight: torch.Tensor) -> torch.Tensor:
        """The weight to encode."""
        if key in self.part.deferred:
            weight = self.part.deferred.pop(key)()
        if key not in self.part.patches:
            return weight
        return self._merge(key, weight, self.part.patches.pop(key))

    def settle(self, key: str) -> None:
        """Finishes a weight that is not encoded."""
        stored = self.part.tensors[key]
        self.part.tensors[key] = self._rounded(self.transform(key, stored), stored.dtype, key)

    def set_aside_quantized(self) -> dict[str, tuple[StateDict, list[Patch]]]:
        """Takes out the patches of weights that are stored as codes, each with its layer's present entries."""
        aside = {}
        for key in list(self.part.patches):
            stem = key.rpartition(".")[0]
            # Codes may have been cast to a wide dtype.
            is_scaled = key.endswith(".weight") and any(stem + leaf in self.part.tensors for leaf in SIGNS_OF_CODES)
            if is_scaled or (self.part.tensors[key].dtype not in WIDE_DTYPES and key not in self.part.deferred):
                layer = {"layer." + leaf: self.part.tensors[f"{stem}.{leaf}"] for leaf in self._leaves(stem)}
                aside[key] = layer, self.part.patches.pop(key)
        return aside

    def settle_quantized(self, key: str, layer: StateDict, patches: list[Patch], planned: str | None) -> None:
        """Decodes, merges and encodes a layer again: to `planned`, or else to the format that it had."""
        stem, _, leaf = key.rpartition(".")
        if planned is None and _is_unscaled(layer, leaf):
            codes = self.part.tensors[key]
            self.part.tensors[key] = self._rounded(self._merge(key, codes, patches), codes.dtype, key)
            return
        marker = _marker(self.part.tensors, stem)
        format = planned or _format_of(marker)
        was_smoothed = "layer.pre_quant_scale" in layer
        if leaf != "weight" or not _decode(layer):
            raise loadquant.LoadquantError(
                f"{self.part.path.name}: the LoRA {patches[0].lora} cannot be merged into {key}, because its quantized "
                "layout cannot be decoded. Use an unquantized model, or a LoRA node behind the loader.",
                loadquant.ErrorCode.UNSUPPORTED,
            )
        result = {"layer.weight": self._merge(key, layer.pop("layer.weight"), patches)}
        if format in ALGORITHMS:
            loadquant.quantize_state_dict(result, recipe="all-linear", format=format, target="none")
        if "layer" + MARKER not in result:
            result["layer.weight"] = result["layer.weight"].to(torch.float16 if format == "f16" else torch.bfloat16)
        elif marker.get("full_precision_matrix_mult"):
            text = json.dumps({**_marker(result, "layer"), "full_precision_matrix_mult": True})
            result["layer" + MARKER] = torch.tensor(list(text.encode()), dtype=torch.uint8)
        # Decoding has folded `pre_quant_scale` into the weight. The input scale was measured behind those factors.
        kept = ("bias", "input_scale") if len(result) > 1 and not was_smoothed else ("bias",)
        for stale in self._leaves(stem):
            if stale not in kept:
                del self.part.tensors[f"{stem}.{stale}"]
        self.part.tensors.update({stem + name.removeprefix("layer"): tensor for name, tensor in result.items()})

    def _leaves(self, stem: str) -> list[str]:
        """The names of a layer's entries. Some tools put the scales under the weight, as `weight.absmax`."""
        names = (key.removeprefix(stem + ".") for key in self.part.tensors if key.startswith(stem + "."))
        return [name for name in names if "." not in name or name.startswith("weight.")]

    def _merge(self, key: str, weight: torch.Tensor, patches: list[Patch]) -> torch.Tensor:
        """The result may lie in the scratch memory, so it is for encoding or copying, not for keeping."""
        if self.device != CPU:
            with suppress(RuntimeError, TypeError):  # The device may be full, or lack an operation or a dtype.
                merged, failures = self._merge_on(self.device, key, weight, patches)
                if not failures:
                    return merged
        merged, failures = self._merge_on(CPU, key, weight, patches)
        # ComfyUI's own node also skips a patch of the wrong shape. But this one fits, and the model would lack it.
        if cause := next((failure for failure in failures if NO_MEMORY.search(failure)), None):
            raise MemoryError(f"There is not enough memory to merge the LoRA {cause}")
        self.failures += failures
        return merged

    def _merge_on(
        self, device: torch.device, key: str, weight: torch.Tensor, patches: list[Patch]
    ) -> tuple[torch.Tensor, list[str]]:
        products = [self._product(patch, weight) for patch in patches]
        if all(products):
            merged = self.scratch.lend(weight.shape)
            bands.add(weight, list(filter(None, products)), device, merged)
            return merged, []
        self.scratch = Scratch()
        _release_freed_memory()
        # Always a copy: the source is often a file mapping.
        weight, failures = weight.to(device).to(torch.float32, copy=True), []
        for patch in patches:
            with logged_problems() as problems:
                try:
                    weight = self.patcher.apply(patch, weight, key)
                except (RuntimeError, ValueError, IndexError) as cause:
                    problems.append(str(cause))
            failures += [f"{patch.lora}: {key}: {problem}" for problem in problems[:1]]
        return weight.cpu(), failures

    def _product(self, patch: Patch, weight: torch.Tensor) -> Product | None:
        factors = self.patcher.factors(patch)
        return None if factors is None else Product.on(weight, factors, patch.offset)

    def _rounded(self, weight: torch.Tensor, dtype: torch.dtype, key: str) -> torch.Tensor:
        if dtype.is_floating_point and dtype not in WIDE_DTYPES and weight.dtype != dtype:
            return self.patcher.round_to(weight, dtype, key)
        return weight.to(dtype, copy=True)


def _decode(layer: StateDict) -> bool:
    """Whether the library could turn the layer's codes into floats."""
    try:
        return loadquant.dequantize_state_dict(layer, recipe="all-linear", target="none").converted > 0
    except loadquant.LoadquantError:
        return False


def _is_unscaled(layer: StateDict, leaf: str) -> bool:
    """Whether the entry `leaf` is FP8 that was merely cast. Whatever stands beside a weight may be its scale."""
    beside = {name.removeprefix("layer.") for name in layer} - {leaf, "bias"}
    if leaf != "weight":
        beside = {name for name in beside if name.startswith(leaf) or "." + name == MARKER}
    return layer["layer." + leaf].is_floating_point() and not beside


def _release_freed_memory() -> None:
    """glibc keeps the freed working copies of each merge, as holes between the results. They would double the peak."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def _marker(tensors: StateDict, stem: str) -> dict[str, Any]:
    marker: dict[str, Any] = json.loads(bytes(tensors[stem + MARKER].tolist())) if stem + MARKER in tensors else {}
    return marker


def _format_of(marker: Mapping[str, Any]) -> str | None:
    if marker.get("format") == "int8_tensorwise":
        return "int8-convrot" if marker.get("convrot", marker.get("params", {}).get("convrot")) else "int8"
    return next((format for format, algorithm in ALGORITHMS.items() if algorithm == marker.get("format")), None)
