"""Converts one part: plan, look in the cache, merge and quantize, check, report."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from .cache import Cache
from .library import loadquant
from .machine import ALGORITHMS, Machine
from .merging import Lora, Merger, excerpt
from .parts import Part, Patch, StateDict


@dataclass(frozen=True)
class Settings:
    """The inputs that all loaders have."""

    format: str = "auto"
    recipe: str = "auto"
    budget: str = ""
    exclude: str = ""
    requantize: bool = False
    cache_gb: float = 0.0
    loras: tuple[Lora, ...] = ()


class Host(Protocol):
    """What a conversion needs of ComfyUI."""

    def machine(self) -> Machine: ...
    def cache_folder(self) -> Path: ...
    def read(self, path: Path) -> tuple[StateDict, dict[str, str]]: ...
    def progress_bar(self) -> Callable[[int, int, str], None]: ...
    def check_interrupt(self) -> None: ...
    def apply(self, patch: Patch, weight: torch.Tensor, key: str) -> torch.Tensor: ...
    def resizes(self, patch: Patch, weight: torch.Tensor, key: str) -> bool: ...
    def round_to(self, weight: torch.Tensor, dtype: torch.dtype, key: str) -> torch.Tensor: ...


def options_for(part: Part, settings: Settings, machine: Machine) -> dict[str, Any]:
    # A comma inside braces belongs to its pattern.
    patterns = re.findall(r"(?:\{[^}]*\}|[^,\s])+", settings.exclude)
    return {
        "format": settings.format,
        "recipe": settings.recipe.strip() or "auto",
        "budget": settings.budget.strip() or None,
        "exclude": patterns or None,
        "requantize": settings.requantize,
        "target": machine.target,
        "backend": "cpu" if machine.capability is None else "auto",
        "loadable": machine.loadable,
        # ComfyUI multiplies every text encoder at full precision, whichever recipe it gets.
        "native": [] if part.is_text_encoder else machine.native,
    }


def convert(part: Part, settings: Settings, host: Host) -> list[str]:
    """Leaves the result in `part`, and returns the lines of its report."""
    machine, merger = host.machine(), Merger(part, host.apply, host.round_to)
    has_patches = bool(part.patches)
    # A LoRA that widens a layer changes the plan and the model, so it goes first.
    for key, patches in list(part.patches.items()):
        weight = part.tensors[key]
        if weight.element_size() > 1 and any(host.resizes(patch, weight, key) for patch in patches):
            merger.settle(key)

    options = options_for(part, settings, machine)
    plan = loadquant.plan(part.tensors, metadata=part.metadata, **options)
    decisions = _decisions(plan)
    refused = sorted(part.unquantizable & decisions.keys())
    if refused and len(refused) == len(decisions):
        _finish(merger, host)
        return [f"{part.title}: left as it is: ComfyUI does not load it quantized.", *_failures(merger)]
    if refused:
        options["exclude"] = [*(options["exclude"] or ()), *(key.removeprefix(plan["prefix"]) for key in refused)]
        plan = loadquant.plan(part.tensors, metadata=part.metadata, **options)
        decisions = _decisions(plan)

    cache, entry = None, ""
    if settings.cache_gb > 0 and (decisions or has_patches):
        cache = Cache(host.cache_folder(), int(settings.cache_gb * 1e9))
        entry = _cache_key(cache, part, settings, options, decisions)
        if _load_entry(part, cache.lookup(entry), host):
            return [*_report(part, plan, settings, machine), "Loaded from the cache."]

    before = part.detect(part.tensors)
    aside = merger.set_aside_quantized()
    report = loadquant.quantize_state_dict(
        part.tensors, metadata=part.metadata, progress=host.progress_bar(), transform=merger.transform, **options
    )
    _finish(merger, host, aside, decisions)
    after = part.detect(part.tensors)
    if after != before:
        raise loadquant.LoadquantError(
            f"{part.path.name}: ComfyUI detects another model after the conversion ({_difference(before, after)}). "
            "Choose a format that keeps the shapes, such as int8-convrot or fp8, or exclude the layer that it reads."
        )

    lines = [*_report(part, report, settings, machine), *_failures(merger)]
    if aside:
        lines.append(f"Warning: layers that were quantized already, and rounded again for a LoRA: {len(aside)}.")
    # A hit could not repeat the failures, and their cause may have been a passing lack of memory.
    if cache is not None and not merger.failures:
        is_stored = _load_entry(part, cache.store(entry, part.tensors, part.metadata), host)
        lines.append("Stored in the cache." if is_stored else "Warning: not stored: no room in the cache or on disk.")
    return lines


def _decisions(plan: loadquant.Report) -> dict[str, str]:
    return {layer["name"]: layer["format"] for layer in plan.layers if layer["format"]}


def _finish(
    merger: Merger,
    host: Host,
    aside: dict[str, tuple[StateDict, list[Patch]]] | None = None,
    decisions: dict[str, str] | None = None,
) -> None:
    """Deals with the weights that the library did not pass to `transform`."""
    for key, (layer, patches) in (merger.set_aside_quantized() if aside is None else aside).items():
        host.check_interrupt()
        merger.settle_quantized(key, layer, patches, (decisions or {}).get(key))
    for key in {**merger.part.deferred, **merger.part.patches}:
        host.check_interrupt()
        merger.settle(key)


def _cache_key(cache: Cache, part: Part, settings: Settings, options: dict[str, Any], decisions: dict[str, str]) -> str:
    recipe = Path(options["recipe"])
    files = [part.path, *(lora.path for lora in settings.loras), *([recipe] if recipe.is_file() else [])]
    strengths = [lora.strength_clip if part.is_text_encoder else lora.strength for lora in settings.loras]
    # Which weights a LoRA reaches depends on ComfyUI's version, and on the encoder that is loaded beside this one.
    reached = {key: len(patches) for key, patches in part.patches.items()}
    return cache.key(files, [part.is_text_encoder, part.prefix, options, decisions, strengths, reached])


def _load_entry(part: Part, path: Path | None, host: Host) -> bool:
    if path is None:
        return False
    try:
        part.tensors, part.metadata = host.read(path)
    except Exception as cause:  # Another process may have evicted it, and each reader has errors of its own.
        logging.warning("loadquant: cannot read the cache entry %s: %s", path, cause)
        return False
    part.deferred, part.patches = {}, {}
    return True


def _report(part: Part, report: loadquant.Report, settings: Settings, machine: Machine) -> list[str]:
    # The nodes have no target input: the target is always the card that ComfyUI computes on.
    headline, *details = re.sub(r"Set target to .*, or choose", "Choose", str(report)).splitlines()
    formats = set(_decisions(report).values())
    if part.is_text_encoder:
        reasons = ["ComfyUI multiplies text encoders at full precision."] if formats & ALGORITHMS.keys() else []
    elif settings.format == "auto" and not formats:
        reasons = machine.explain(ALGORITHMS)
    else:
        reasons = machine.explain(formats)
    speed = 0 if report["speed"] is None else 1
    return [f"{part.title}: {part.path.name}", headline, *details[:speed], *reasons, *details[speed:]]


def _failures(merger: Merger) -> list[str]:
    count = len(merger.failures)
    return [f"Warning: LoRA patches that failed to apply: {count}", *excerpt(merger.failures)] if count else []


def _difference(before: object, after: object) -> str:
    if isinstance(before, dict) and isinstance(after, dict):
        changed = [key for key in {**before, **after} if before.get(key) != after.get(key)]
        return ", ".join(f"{key}: {before.get(key)} -> {after.get(key)}" for key in changed)
    return f"{before} -> {after}"
