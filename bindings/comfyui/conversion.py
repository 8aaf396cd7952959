"""Converts one model: plans, looks in the cache, merges LoRAs, quantizes, checks the result and describes it."""

from __future__ import annotations

import json
import logging
import os
from contextlib import nullcontext
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING

from . import wording
from .cache import Cache
from .learned import CalibrationFailed, identify
from .library import loadquant
from .merging import Merger
from .parts import Model, Part
from .planning import Plan, Settings, plan_part
from .reporting import Card

if TYPE_CHECKING:
    from .host import ComfyHost

# A cache entry keeps the conversion's report under this metadata key, because a plan lacks the measured errors.
REPORT_KEY = "loadquant_report"


def convert(part: Part, settings: Settings, host: ComfyHost) -> Card:
    """Converts `part` in place."""
    merger = Merger(part, host, host.device(settings.on_cpu))
    has_patches = bool(part.patches)
    merger.resize()
    if settings.learned is None or settings.profile is not None or settings.skip_reason:
        return _convert(part, settings, merger, has_patches, host)
    # No other LoRA has been merged yet, so all LoRAs of a model share its profile.
    id, store, notes = identify(part), host.learned_profiles(), Card()
    with store.offered(id, part, notes) if id in settings.learned else nullcontext():
        try:
            card = _convert(part, settings, merger, has_patches, host)
        except Exception as cause:
            if part.profile is None:
                raise
            raise CalibrationFailed(id, wording.sentence(cause)) from cause
        version = store.version(id) if part.profile else None
    if card.code == "quantized" and part.module:
        part.learning = [Model(id, card.title, card.file, part.is_text_encoder, part.module, version)]
        if part.profile:
            wording.describe_as_learned(card)
    elif not card.is_minor:
        card.note("not-learning", "Learning applies only to the models that loadquant quantizes.")
    card.extend(notes)
    return card


def _convert(part: Part, settings: Settings, merger: Merger, has_patches: bool, host: ComfyHost) -> Card:
    plan = plan_part(part, settings, host.machine(settings.on_cpu))
    if plan.skipped is not None:
        merger.finish()
        card = wording.unchanged_card(*plan.skipped, sum(tensor.nbytes for tensor in part.tensors.values()))
        card.is_minor = card.code == "not-supported"
        _add_merge_warnings(card, merger)
    elif settings.cache_gb > 0 and (plan.decisions or has_patches):
        card = _run_with_cache(part, settings, plan, merger, host)
    else:
        card = _run(part, plan, merger, host)
    if card.code == "no-format":
        card.explanation += f" {wording.how_to_choose_format(settings.from_switch)}"
    card.title, card.file = part.title, host.name_of(part.path)
    if part.is_text_encoder and part.prefix:  # A checkpoint may contain several encoders.
        card.file += f": {part.prefix.rstrip('.')}"
    card.extend(plan.notes)
    part.is_converted, part.card = bool(plan.decisions), card
    return card


def _run(part: Part, plan: Plan, merger: Merger, host: ComfyHost) -> Card:
    before = part.detect(part.tensors)
    merge = merger.prepare(plan.decisions)
    report = loadquant.quantize_state_dict(
        part.tensors, metadata=part.metadata, progress=host.progress_bar(), merge=merge, **plan.options
    )
    _check_detection(part, before)
    card = wording.conversion_card(report, part.is_text_encoder, plan.options)
    _add_merge_warnings(card, merger)
    return card


def _run_with_cache(part: Part, settings: Settings, plan: Plan, merger: Merger, host: ComfyHost) -> Card:
    cache = Cache(host.cache_folder(), int(settings.cache_gb * 1e9))
    key = _cache_key(cache, part, settings, plan)
    if (card := _load_entry(part, cache.lookup(key), host)) is not None:
        card.note("cache-hit", "Loaded from the disk cache.")
        return card
    card = _run(part, plan, merger, host)
    if merger.failures:  # The cause may be temporary, so the next load should try again.
        return card
    # Loading the new entry replaces the part's memory with a file mapping.
    entry = cache.store(key, part.tensors, {**part.metadata, REPORT_KEY: json.dumps(asdict(card))})
    if _load_entry(part, entry, host) is None:
        card.warn("not-cached", "The model could not be cached. Raise the cache size or free some disk space.")
    else:
        card.note("cache-stored", "Saved in the disk cache for the next load.")
    return card


def _add_merge_warnings(card: Card, merger: Merger) -> None:
    if merger.failures:
        problem = f"A LoRA could not be applied to {wording.count(len(merger.failures), 'weight')}."
        card.warn("lora-failed", f"{problem} It may be for another size of this model.", merger.failures)
    if merger.rounded_again:
        problem = f"Merging a LoRA rounded {wording.count(merger.rounded_again, 'quantized layer')} a second time."
        card.warn("rounded-twice", f"{problem} An unquantized model file gives better quality.")


def _check_detection(part: Part, before: object) -> None:
    advice = "Choose an 8-bit format such as int8-convrot, or exclude the layer whose shape ComfyUI checks"
    unknown = f"{part.path.name}: ComfyUI no longer recognises the model after the conversion. {advice}"
    try:
        after = part.detect(part.tensors)
    except Exception as cause:  # Detection computes with the shapes, and may raise anything on unexpected ones.
        raise loadquant.LoadquantError(unknown) from cause
    if after is None and before is not None:
        raise loadquant.LoadquantError(unknown)
    if after != before:
        change = _difference(before, after)
        raise loadquant.LoadquantError(
            f"{part.path.name}: ComfyUI detects a different model after the conversion ({change}). {advice}"
        )


def _cache_key(cache: Cache, part: Part, settings: Settings, plan: Plan) -> str:
    files = [*loadquant.model_files(part.path).files, *(lora.path for lora in settings.loras)]
    # Unlike Path.is_file, this does not raise for inline JSON that is too long for a file name.
    files += [Path(plan.options["recipe"])] if os.path.isfile(plan.options["recipe"]) else []
    files += [part.profile] if part.profile else []
    strengths = [lora.strength_clip if part.is_text_encoder else lora.strength for lora in settings.loras]
    # Which weights a LoRA reaches depends on ComfyUI's version, and on the encoder that is loaded beside this one.
    reached = {key: len(patches) for key, patches in part.patches.items()}
    # Timings vary slightly. Their effect, and that of the failing shapes, is covered by `plan.decisions`.
    lasting = {**plan.options, "measured": None, "failing_shapes": None}
    report_layout = [field.name for field in fields(Card)]
    inputs = [part.is_text_encoder, part.prefix, lasting, plan.decisions, strengths, reached, report_layout]
    return cache.key(files, inputs)


def _load_entry(part: Part, path: Path | None, host: ComfyHost) -> Card | None:
    """Replaces the contents of `part` with a cache entry's. Returns None if the entry cannot be read."""
    if path is None:
        return None
    try:
        tensors, metadata = host.read(path)
        card = Card(**json.loads(metadata.pop(REPORT_KEY)))
    except Exception as cause:  # Another process may have evicted it, and each reader has errors of its own.
        logging.warning("loadquant: Cannot read the cache file %s: %s", path, cause)
        return None
    part.tensors, part.metadata, part.deferred, part.patches = tensors, metadata, {}, {}
    return card


def _difference(before: object, after: object) -> str:
    if isinstance(before, dict) and isinstance(after, dict):
        changed = [key for key in {**before, **after} if before.get(key) != after.get(key)]
        return ", ".join(f"{key}: {before.get(key)} -> {after.get(key)}" for key in changed)
    return f"{before} -> {after}"
