"""Converts one part: plan, look in the cache, merge and quantize, check, report."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from .cache import Cache
from .library import loadquant
from .machine import Machine
from .merging import Merger, Patcher
from .parts import Part, Patch, StateDict
from .planning import Settings, plan_part
from .reporting import LEFT, excerpt, part_report

OUTCOME_KEY = "loadquant_outcome"  # In a cache entry's metadata.


class Outcome(NamedTuple):
    """What only the conversion itself can tell, such as its error. The cache keeps it, so that a hit can repeat it."""

    report: str
    warnings: list[str]


class Host(Patcher, Protocol):
    """What a conversion needs of ComfyUI."""

    def device(self, on_cpu: bool) -> torch.device: ...
    def machine(self, on_cpu: bool) -> Machine: ...
    def cache_folder(self) -> Path: ...
    def read(self, path: Path) -> tuple[StateDict, dict[str, str]]: ...
    def progress_bar(self) -> Callable[[int, int, str], None]: ...
    def check_interrupt(self) -> None: ...
    def resizes(self, patch: Patch, weight: torch.Tensor, key: str) -> bool: ...


def leave(part: Part, settings: Settings, host: Host) -> list[str]:
    """Only merges the part's LoRAs. Returns the lines about those that failed."""
    merger = Merger(part, host, host.device(settings.on_cpu))
    _finish(merger, host)
    return _failures(merger)


def convert(part: Part, settings: Settings, host: Host) -> list[str]:
    """Leaves the result in `part`, and returns the lines of its report."""
    merger = Merger(part, host, host.device(settings.on_cpu))
    has_patches = bool(part.patches)
    # A LoRA that widens a layer changes the plan and the model, so it goes first.
    for key, patches in list(part.patches.items()):
        weight = part.tensors[key]
        if weight.element_size() > 1 and any(host.resizes(patch, weight, key) for patch in patches):
            merger.settle(key)

    plan = plan_part(part, settings, host.machine(settings.on_cpu))
    if plan.left_because is not None:
        _finish(merger, host)
        return part_report(part, f"{LEFT}: {plan.left_because}", _failures(merger))
    options, decisions, reasons = plan.options, plan.decisions, plan.notes
    part.is_converted = bool(decisions)

    cache, entry = None, ""
    if settings.cache_gb > 0 and (decisions or has_patches):
        cache = Cache(host.cache_folder(), int(settings.cache_gb * 1e9))
        entry = _cache_key(cache, part, settings, options, decisions)
        if (cached := _load_entry(part, cache.lookup(entry), host)) is not None:
            return part_report(part, cached.report, [*cached.warnings, *reasons, "Loaded from the cache."])

    before = part.detect(part.tensors)
    aside = merger.set_aside_quantized()
    report = loadquant.quantize_state_dict(
        part.tensors, metadata=part.metadata, progress=host.progress_bar(), transform=merger.transform, **options
    )
    _finish(merger, host, aside, decisions)
    _check_detection(part, before)

    rounded = f"Warning: layers that were quantized already, and rounded again for a LoRA: {len(aside)}."
    rounded += " The profile does not guide that rounding." if part.profile else ""
    outcome = Outcome(str(report), [*_failures(merger), *([rounded] if aside else [])])
    lines = [*outcome.warnings, *reasons]
    # A failure's cause may pass, so the next load tries again.
    if cache is not None and not merger.failures:
        lines.append(_store_entry(part, cache, entry, outcome, host))
    return part_report(part, outcome.report, lines)


def _check_detection(part: Part, before: object) -> None:
    advice = "Choose a format that keeps the shapes, such as int8-convrot or fp8, or exclude the layer that it reads."
    unknown = f"{part.path.name}: ComfyUI no longer recognises the model after the conversion. {advice}"
    try:
        after = part.detect(part.tensors)
    except Exception as cause:  # Detection computes with the shapes, and fails in any way on those that it never met.
        raise loadquant.LoadquantError(unknown) from cause
    if after is None and before is not None:
        raise loadquant.LoadquantError(unknown)
    if after != before:
        change = _difference(before, after)
        raise loadquant.LoadquantError(
            f"{part.path.name}: ComfyUI detects another model after the conversion ({change}). {advice}"
        )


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
    files = [*loadquant.model_files(part.path).files, *(lora.path for lora in settings.loras)]
    # Unlike Path.is_file, this does not raise for inline JSON that is too long for a file name.
    files += [Path(options["recipe"])] if os.path.isfile(options["recipe"]) else []
    files += [part.profile] if part.profile else []
    strengths = [lora.strength_clip if part.is_text_encoder else lora.strength for lora in settings.loras]
    # Which weights a LoRA reaches depends on ComfyUI's version, and on the encoder that is loaded beside this one.
    reached = {key: len(patches) for key, patches in part.patches.items()}
    # New timings differ a little each time. What they decide is in the decisions.
    lasting = {**options, "measured": None}
    return cache.key(files, [part.is_text_encoder, part.prefix, lasting, decisions, strengths, reached])


def _store_entry(part: Part, cache: Cache, entry: str, outcome: Outcome, host: Host) -> str:
    """Swaps the part's memory for the entry's mapping, and returns a line for the report."""
    metadata = {**part.metadata, OUTCOME_KEY: json.dumps(outcome)}
    if _load_entry(part, cache.store(entry, part.tensors, metadata), host) is None:
        return "Warning: not stored: no room in the cache or on disk."
    return "Stored in the cache."


def _load_entry(part: Part, path: Path | None, host: Host) -> Outcome | None:
    """Gives `part` the entry's contents. None if there is no entry to read."""
    if path is None:
        return None
    try:
        tensors, metadata = host.read(path)
        outcome = Outcome(*json.loads(metadata.pop(OUTCOME_KEY)))
    except Exception as cause:  # Another process may have evicted it, and each reader has errors of its own.
        logging.warning("loadquant: cannot read the cache entry %s: %s", path, cause)
        return None
    part.tensors, part.metadata, part.deferred, part.patches = tensors, metadata, {}, {}
    return outcome


def _failures(merger: Merger) -> list[str]:
    count = len(merger.failures)
    return [f"Warning: LoRA patches that failed to apply: {count}", *excerpt(merger.failures)] if count else []


def _difference(before: object, after: object) -> str:
    if isinstance(before, dict) and isinstance(after, dict):
        changed = [key for key in {**before, **after} if before.get(key) != after.get(key)]
        return ", ".join(f"{key}: {before.get(key)} -> {after.get(key)}" for key in changed)
    return f"{before} -> {after}"
