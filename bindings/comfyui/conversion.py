"""Converts one part: plan, look in the cache, merge and quantize, check, report."""

from __future__ import annotations

import json
import logging
import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from .cache import Cache
from .library import loadquant
from .merging import Merger
from .parts import Part
from .planning import Plan, Settings, plan_part
from .reporting import Report

if TYPE_CHECKING:
    from .host import ComfyHost

# In a cache entry's metadata: what only the conversion itself can tell, such as its error. A hit repeats it.
REPORT_KEY = "loadquant_report"


def convert(part: Part, settings: Settings, host: ComfyHost) -> Report:
    """Leaves the result in `part`."""
    merger = Merger(part, host, host.device(settings.on_cpu))
    has_patches = bool(part.patches)
    merger.resize()
    plan = plan_part(part, settings, host.machine(settings.on_cpu))
    if plan.left_because is not None:
        merger.finish()
        # A part that is quantized already may be why the settings did nothing.
        report = Report(f"Left as it is: {plan.left_because}", is_minor=not plan.is_quantized)
        report = _with_merge_warnings(report, merger)
    elif settings.cache_gb > 0 and (plan.decisions or has_patches):
        report = _run_with_cache(part, settings, plan, merger, host)
    else:
        report = _run(part, plan, merger, host)
    part.is_converted = bool(plan.decisions)
    report.verdict = f"{part.title}: {part.path.name}. {report.verdict}"
    report.extend(plan.notes)
    return report


def _run(part: Part, plan: Plan, merger: Merger, host: ComfyHost) -> Report:
    before = part.detect(part.tensors)
    merge = merger.prepare(plan.decisions)
    report = loadquant.quantize_state_dict(
        part.tensors, metadata=part.metadata, progress=host.progress_bar(), merge=merge, **plan.options
    )
    _check_detection(part, before)
    return _with_merge_warnings(Report.of_conversion(report), merger)


def _run_with_cache(part: Part, settings: Settings, plan: Plan, merger: Merger, host: ComfyHost) -> Report:
    cache = Cache(host.cache_folder(), int(settings.cache_gb * 1e9))
    key = _cache_key(cache, part, settings, plan)
    if (report := _load_entry(part, cache.lookup(key), host)) is not None:
        report.summary.append("Loaded from the cache.")
        return report
    report = _run(part, plan, merger, host)
    if merger.failures:  # Their cause may pass, so the next load tries again.
        return report
    # The entry's mapping takes the place of the part's memory.
    entry = cache.store(key, part.tensors, {**part.metadata, REPORT_KEY: json.dumps(asdict(report))})
    if _load_entry(part, entry, host) is None:
        report.warn("not stored: no room in the cache or on disk.")
    else:
        report.summary.append("Stored in the cache.")
    return report


def _with_merge_warnings(report: Report, merger: Merger) -> Report:
    if merger.failures:
        report.warn(f"LoRA patches that failed to apply: {len(merger.failures)}", merger.failures)
    if merger.rounded_again:
        report.warn(f"layers that were quantized already, and rounded again for a LoRA: {merger.rounded_again}.")
    return report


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


def _cache_key(cache: Cache, part: Part, settings: Settings, plan: Plan) -> str:
    files = [*loadquant.model_files(part.path).files, *(lora.path for lora in settings.loras)]
    # Unlike Path.is_file, this does not raise for inline JSON that is too long for a file name.
    files += [Path(plan.options["recipe"])] if os.path.isfile(plan.options["recipe"]) else []
    files += [part.profile] if part.profile else []
    strengths = [lora.strength_clip if part.is_text_encoder else lora.strength for lora in settings.loras]
    # Which weights a LoRA reaches depends on ComfyUI's version, and on the encoder that is loaded beside this one.
    reached = {key: len(patches) for key, patches in part.patches.items()}
    # New timings differ a little each time. What they and the failing shapes decide is in the decisions.
    lasting = {**plan.options, "measured": None, "failing_shapes": None}
    return cache.key(files, [part.is_text_encoder, part.prefix, lasting, plan.decisions, strengths, reached])


def _load_entry(part: Part, path: Path | None, host: ComfyHost) -> Report | None:
    """Gives `part` the entry's contents. None if there is no entry to read."""
    if path is None:
        return None
    try:
        tensors, metadata = host.read(path)
        report = Report(**json.loads(metadata.pop(REPORT_KEY)))
    except Exception as cause:  # Another process may have evicted it, and each reader has errors of its own.
        logging.warning("loadquant: cannot read the cache entry %s: %s", path, cause)
        return None
    part.tensors, part.metadata, part.deferred, part.patches = tensors, metadata, {}, {}
    return report


def _difference(before: object, after: object) -> str:
    if isinstance(before, dict) and isinstance(after, dict):
        changed = [key for key in {**before, **after} if before.get(key) != after.get(key)]
        return ", ".join(f"{key}: {before.get(key)} -> {after.get(key)}" for key in changed)
    return f"{before} -> {after}"
