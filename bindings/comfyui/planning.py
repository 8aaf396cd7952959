"""Turns a loader's settings into the library's options, and decides whether a part is converted at all."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import sizes, wording
from .library import FORMATS, loadquant
from .machine import Machine, Shapes
from .merging import Lora
from .parts import Part
from .reporting import Card


@dataclass(frozen=True)
class Settings:
    """The inputs that the loaders share."""

    format: str = "auto"
    recipe: str = "auto"
    budget: str = ""
    exclude: str = ""
    requantize: bool = False
    cache_gb: float = 0.0
    loras: tuple[Lora, ...] = ()
    profile: Path | None = None
    # None unless learning is on. Then it has the ids of the profiles that were finished when the loader ran, so that a
    # second copy of the model equals the first.
    learned: frozenset[str] | None = None
    on_cpu: bool = False
    # True when a proxy runs in place of a built-in loader, so the user did not choose these settings for this file.
    from_switch: bool = False
    weight_dtype: str = "default"  # The built-in loader's input. It applies if nothing is converted.
    skip_reason: str | None = None  # Why nothing may be converted, such as a node that needs the exact weights.
    is_for_file: bool = False  # True when the result is saved for ComfyUI's built-in loaders.
    smooths_file: bool = False  # True when such a file is smoothed, although LoRAs then need our loaders.


@dataclass
class Plan:
    options: dict[str, Any]
    decisions: dict[str, str] = field(default_factory=dict)  # Each converted weight's format.
    notes: Card = field(default_factory=Card)
    skipped: tuple[str, str] | None = None  # A code and an explanation, if the library is not to be called at all.

    def skip(self, code: str, explanation: str) -> None:
        self.skipped, self.decisions, self.notes = (code, explanation), {}, Card()


def options_for(part: Part, settings: Settings, machine: Machine) -> dict[str, Any]:
    # A comma inside braces belongs to its pattern.
    patterns = re.findall(r"(?:\{[^}]*\}|[^,\s])+", settings.exclude)
    budget = sizes.budget(settings.budget)
    # When a built-in loader has loaded a file, ComfyUI's LoRA node silently skips its quantized embeddings.
    held = dict.fromkeys(part.embeddings if settings.is_for_file else (), "LoRAs would not apply to it")
    held.update(dict.fromkeys(sorted(part.unquantizable), "this ComfyUI cannot load it quantized"))
    # Our loaders make LoRAs correct on a smoothed layer. With None the library does not smooth, and says why.
    smooth = True if settings.smooths_file or not settings.is_for_file else None
    # ComfyUI can load every layer as floats, so decoding needs no exceptions.
    is_decoding = settings.format in FORMATS and FORMATS[settings.format]["is_float"]
    return {
        "engine": "comfyui",
        "format": settings.format,
        "recipe": os.path.expanduser(settings.recipe.strip()) or "auto",
        "budget": f"{machine.weight_memory}b" if budget == "gpu" else budget,
        "exclude": patterns or None,
        "requantize": settings.requantize,
        "profile": part.profile and str(part.profile),
        "smooth": part.profile and machine.applies_smoothing and smooth,
        "target": "none",
        "backend": "auto" if machine.is_nvidia else "cpu",
        "loadable": list(machine.timings),
        "measured": machine.working,
        "weight_only": part.is_text_encoder,
        "checked": True,
        "held": None if is_decoding else held,
    }


def offer_profile(parts: Sequence[Part], profile: Path | None, must_fit: bool = True) -> None:
    """Assigns the profile to the parts that it covers. With `must_fit`, raises an error if it covers none."""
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
            part.profile_error = str(refusal)
    if must_fit and all(part.profile is None for part in parts):
        raise loadquant.LoadquantError(
            f"{profile.name}: this profile was recorded on a different model. Choose another profile, or none",
            loadquant.ErrorCode.INVALID_OPTIONS,
        ) from loadquant.LoadquantError(str(parts[0].profile_error))


def plan_part(part: Part, settings: Settings, machine: Machine) -> Plan:
    plan = Plan(options_for(part, settings, machine))
    if settings.skip_reason:
        plan.skip("needs-exact-weights", settings.skip_reason)
        return plan
    if loadquant.integration.needs_profile(settings.format):
        _replace_svdquant(part, settings, plan, machine)
    report = _decide(part, plan, machine)
    # A format that is not faster can still be planned, as for a text encoder, where quantizing only saves memory.
    # Our own loaders accept such a plan. The setting for every workflow accepts it only if some format is faster on
    # this machine, because the memory saved then goes to a faster diffusion model.
    is_worth_converting = bool(plan.decisions) and (not settings.from_switch or machine.has_faster)
    if not plan.decisions and _only_loads_plain(part):
        plan.skip("not-supported", "ComfyUI can only run this model unquantized.")
    elif settings.from_switch and sum(kept["layers"] for kept in report.kept_quantized) >= max(1, len(plan.decisions)):
        _requantize_if_slow(part, plan, machine, report)
    elif settings.format == "auto" and plan.options["budget"] is None and not is_worth_converting:
        _convert_only_to_fit(part, plan, machine)
    if settings.weight_dtype.startswith("fp8") and plan.decisions:
        bytes_if_cast = sum(tensor.numel() for tensor in part.tensors.values())
        if not _gains(_decide(part, plan, machine), bytes_if_cast):
            plan.skip("weight-dtype", "The loader's weight_dtype already makes it as small and as fast.")

    formats = set(plan.decisions.values())
    # The timings are of quantized matmuls, which a text encoder does not use. Its shapes have their own test.
    failures = [] if part.is_text_encoder and machine.is_timed else machine.failures(formats)
    if failures and settings.from_switch:
        plan.skip("format-fails", "")
        plan.notes.warn("format-fails", f"{failures[0]} Choose another format in the loadquant settings.")
        return plan
    if failures and machine.is_timed:
        raise loadquant.LoadquantError(
            f"{part.path.name}: {failures[0]} Choose auto or another format. "
            "To make a file for another machine, use the command `loadquant convert`",
            loadquant.ErrorCode.UNSUPPORTED,
        )
    for failure in failures:
        plan.notes.warn("format-not-tested", failure)
    if settings.is_for_file and "svdquant" in formats:
        text = "ComfyUI loads this file only if loadquant's nodes are installed, because it is in svdquant."
        plan.notes.warn("needs-loadquant-nodes", text)
    if plan.decisions and part.profile_error:
        text = "The profile has no recording of this model, so it was quantized without calibration."
        plan.notes.warn("profile-not-used", text, [part.profile_error])
    return plan


def _replace_svdquant(part: Part, settings: Settings, plan: Plan, machine: Machine) -> None:
    """Uses another format for a part that cannot have svdquant yet, or that would gain nothing from it."""
    can_wait = settings.from_switch or (settings.learned is not None and settings.profile is None)
    # Keep svdquant if there is a profile, or if the user chose it in a loader and should see the library's error.
    if not part.is_text_encoder and (part.profile or not can_wait):
        return
    other = next((name for name in ("w4a8", "int8-convrot") if name in machine.working), "auto")
    plan.options["format"], wanted = other, settings.format
    if part.is_text_encoder:
        plan.notes.note("other-format", f"A text encoder would be no faster in {wanted}, so {other} was used.")
    elif settings.learned is not None:
        text = f"The format is {other} for now, because {wanted} needs a profile."
        plan.notes.note("other-format", f"{text} It changes at the first load after learning has finished.")
    else:
        text = f"The format is {other}, because {wanted} needs a profile. Turn on Learn from my generations to get one."
        plan.notes.warn("other-format", text)


def _decide(part: Part, plan: Plan, machine: Machine) -> loadquant.Report:
    """Fills in the decisions for the plan's current options."""
    # A diffusion model never gets a format that has failed its timing.
    usable = machine.working if machine.is_timed and not part.is_text_encoder else machine.timings

    def make_plan() -> loadquant.Report:
        return loadquant.plan(part.tensors, metadata=part.metadata, **plan.options)

    def find_failing(shapes: Shapes) -> Shapes:
        shapes = {format: listed for format, listed in shapes.items() if format in usable}
        return machine.try_shapes(shapes, part.is_text_encoder, plan.notes)

    report = loadquant.integration.plan_with_working_shapes(make_plan, plan.options, part.shapes, find_failing)
    plan.decisions = {layer["name"]: layer["format"] for layer in report.layers if layer["format"]}
    return report


def _only_loads_plain(part: Part) -> bool:
    matrices = {key for key, tensor in part.tensors.items() if tensor.ndim > 1}
    return bool(matrices) and matrices <= part.unquantizable


def _gains(report: loadquant.Report, bytes_otherwise: int) -> bool:
    return bool(report["speed"] == "faster" or report.bytes_after < 0.9 * bytes_otherwise)


def _requantize_if_slow(part: Part, plan: Plan, machine: Machine, report: loadquant.Report) -> None:
    """Converts an already quantized file only if that makes it faster or smaller, because the errors add up."""
    commonest = report.kept_quantized[0]
    layout = commonest["layout"]
    cause = "."
    if commonest["is_fast"]:
        cause = ", which is fast on this machine."
    elif not part.is_text_encoder and all(kept["bits"] == 8 for kept in report.kept_quantized):
        plan.options["requantize"] = True
        if _gains(_decide(part, plan, machine), report.bytes_after):
            text = f"The file was already in {layout}, which is slow on this machine, so it was quantized again."
            plan.notes.note("slow-source-format", f"{text} An unquantized file gives slightly better quality.")
            return
        fits = plan.options["budget"] is not None and not plan.decisions
        cause = ", and fits in your memory budget." if fits else ", and converting it would gain nothing."
    plan.skip("already-quantized", f"The file is in {layout}{cause} {wording.HOW_TO_REQUANTIZE}")
    if plan.options["budget"] is not None:
        wording.add_warnings(plan.notes, report)


def _convert_only_to_fit(part: Part, plan: Plan, machine: Machine) -> None:
    """When no format is faster, converts a model only if ComfyUI would otherwise have to offload its weights."""
    tensors = part.tensors.values()
    stored = sum(tensor.nbytes for tensor in tensors)
    wide_floats = (tensor for tensor in tensors if tensor.is_floating_point() and tensor.itemsize > 1)
    loaded = stored + sum(tensor.numel() * (machine.dtype.itemsize - tensor.itemsize) for tensor in wide_floats)
    if loaded <= machine.weight_memory:
        if plan.decisions:
            plan.skip("no-format", wording.NO_FORMAT)
        return
    before = dict(plan.options)
    # The library's budget counts stored bytes. Formats below 8 bits are only used when the user asks for them.
    plan.options["budget"] = f"{max(1, min(machine.weight_memory, machine.weight_memory * stored // loaded))}b"
    plan.options["measured"] = machine.working_in_8_bits
    _decide(part, plan, machine)
    if plan.decisions:
        memory = f"the {machine.weight_memory / 2**30:.1f} GiB that ComfyUI has for models"
        plan.notes.note("quantized-to-fit", f"It was quantized only because it would not fit in {memory}.")
    else:
        plan.options = before
