"""Converts one part: plan, look in the cache, merge and quantize, check, report."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from .cache import Cache
from .library import loadquant
from .machine import ALGORITHMS, Machine
from .merging import Lora, Merger
from .parts import Part, Patch, StateDict
from .reporting import excerpt, part_report

OUTCOME_KEY = "loadquant_outcome"  # In a cache entry's metadata.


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
    profile: Path | None = None


class Outcome(NamedTuple):
    """What only the conversion itself can tell, such as its error. The cache keeps it, so that a hit can repeat it."""

    report: str
    warnings: list[str]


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
        "loadable": [*machine.loadable, *machine.release],
        "checked": True,  # `_plan` excludes what this ComfyUI does not load quantized.
        # ComfyUI multiplies every text encoder at full precision, whichever recipe it gets.
        "native": [] if part.is_text_encoder else machine.native,
        **({} if part.profile is None else {"profile": str(part.profile)}),
    }


def offer_profile(parts: Sequence[Part], profile: Path | None, must_fit: bool = True) -> None:
    """Gives the profile to the parts that it covers. With `must_fit`, it is an error if there are none."""
    if profile is None:
        return
    for part in parts:
        try:
            options: dict[str, Any] = {"recipe": "all-linear", "format": "int8", "target": "none", "exclude": "*"}
            loadquant.plan(part.tensors, metadata=part.metadata, profile=profile, **options)
            part.profile = profile
        except loadquant.LoadquantError as refusal:
            if refusal.code != loadquant.ErrorCode.INVALID_OPTIONS:
                raise
            part.profile_misfit = str(refusal)
    if must_fit and all(part.profile is None for part in parts):
        raise loadquant.LoadquantError(str(parts[0].profile_misfit), loadquant.ErrorCode.INVALID_OPTIONS)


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
    decisions, refused = _plan(part, options)
    if not decisions and (refused or _only_loads_plain(part)):
        _finish(merger, host)
        return [f"{part.title}: left as it is: ComfyUI does not load it quantized.", *_failures(merger)]
    reasons = [*_refusals(refused), *_why_not_native(part, set(decisions.values()), settings, machine)]

    if decisions and part.profile_misfit:
        reasons.insert(0, f"Warning: this part is rounded without the profile: {part.profile_misfit}")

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
    # A failure's cause may have been a passing lack of memory.
    if cache is not None and not merger.failures:
        lines.append(_store_entry(part, cache, entry, outcome, host))
    return part_report(part, outcome.report, lines)


def _plan(part: Part, options: dict[str, Any]) -> tuple[dict[str, str], list[str]]:
    """Each converted weight's format, and the weights that it adds to the options' `exclude` for ComfyUI's sake."""
    refused: list[str] = []
    while True:  # Under a budget, other layers take the place of the excluded ones.
        plan = loadquant.plan(part.tensors, metadata=part.metadata, **options)
        decisions = {layer["name"]: layer["format"] for layer in plan.layers if layer["format"]}
        # ComfyUI loads any layer in floats.
        more = [key for key, format in decisions.items() if key in part.unquantizable and format in ALGORITHMS]
        if not more:
            return decisions, refused
        if not set(more).isdisjoint(refused):
            raise loadquant.LoadquantError(
                f"{part.path.name}: the recipe converts {more[0]} even if it is excluded, "
                "and ComfyUI does not load it quantized. Choose another recipe."
            )
        refused += more
        options["exclude"] = [*(options["exclude"] or ()), *more]


def _only_loads_plain(part: Part) -> bool:
    matrices = {key for key, tensor in part.tensors.items() if tensor.ndim > 1}
    return bool(matrices) and matrices <= part.unquantizable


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
    recipe = Path(options["recipe"])
    files = [part.path, *(lora.path for lora in settings.loras), *([recipe] if recipe.is_file() else [])]
    files += [part.profile] if part.profile else []
    strengths = [lora.strength_clip if part.is_text_encoder else lora.strength for lora in settings.loras]
    # Which weights a LoRA reaches depends on ComfyUI's version, and on the encoder that is loaded beside this one.
    reached = {key: len(patches) for key, patches in part.patches.items()}
    return cache.key(files, [part.is_text_encoder, part.prefix, options, decisions, strengths, reached])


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


def _why_not_native(part: Part, formats: set[str], settings: Settings, machine: Machine) -> list[str]:
    # Where `auto` took no format, each one needs its reason.
    asked = set(ALGORITHMS) if settings.format == "auto" and not formats else formats & ALGORITHMS.keys()
    if part.is_text_encoder:
        return ["ComfyUI multiplies text encoders at full precision."] if asked else []
    return machine.explain(asked)


def _refusals(keys: list[str]) -> list[str]:
    return [f"Excluded, because this ComfyUI does not load them quantized: {len(keys)}", *excerpt(keys)] if keys else []


def _failures(merger: Merger) -> list[str]:
    count = len(merger.failures)
    return [f"Warning: LoRA patches that failed to apply: {count}", *excerpt(merger.failures)] if count else []


def _difference(before: object, after: object) -> str:
    if isinstance(before, dict) and isinstance(after, dict):
        changed = [key for key in {**before, **after} if before.get(key) != after.get(key)]
        return ", ".join(f"{key}: {before.get(key)} -> {after.get(key)}" for key in changed)
    return f"{before} -> {after}"
