"""Turns a loader's settings into the library's options, and decides whether a part is converted at all."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import sizes
from .library import FORMATS, loadquant
from .machine import Machine, Shapes
from .merging import Lora
from .parts import Part
from .reporting import Report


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
    on_cpu: bool = False
    # The switch has put us behind a stock loader, so nobody has chosen these settings for this file.
    behind_stock: bool = False
    weight_dtype: str = "default"  # That loader's input. It holds if nothing is converted.
    left_because: str | None = None  # Why nothing is to be converted, such as a node that needs exact weights.


@dataclass
class Plan:
    options: dict[str, Any]
    decisions: dict[str, str] = field(default_factory=dict)  # Each converted weight's format.
    is_quantized: bool = False  # Whether some layers stay because they are quantized already.
    notes: Report = field(default_factory=Report)
    left_because: str | None = None  # Why the library is not even to be called.

    def leave(self, reason: str) -> None:
        self.left_because, self.decisions, self.notes = reason, {}, Report()


def options_for(part: Part, settings: Settings, machine: Machine) -> dict[str, Any]:
    # A comma inside braces belongs to its pattern.
    patterns = re.findall(r"(?:\{[^}]*\}|[^,\s])+", settings.exclude)
    budget = sizes.budget(settings.budget)
    # ComfyUI loads any layer in floats.
    is_decoding = settings.format in FORMATS and FORMATS[settings.format]["is_float"]
    return {
        "engine": "comfyui",
        "format": settings.format,
        "recipe": os.path.expanduser(settings.recipe.strip()) or "auto",
        "budget": f"{machine.room}b" if budget == "gpu" else budget,
        "exclude": patterns or None,
        "requantize": settings.requantize,
        "profile": part.profile and str(part.profile),
        "target": "none",
        "backend": "auto" if machine.is_nvidia else "cpu",
        "loadable": list(machine.timings),
        "measured": machine.working,
        "weight_only": part.is_text_encoder,
        "checked": True,
        "held": None if is_decoding else dict.fromkeys(part.unquantizable, "this ComfyUI does not load it quantized"),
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


def plan_part(part: Part, settings: Settings, machine: Machine) -> Plan:
    plan = Plan(options_for(part, settings, machine), left_because=settings.left_because)
    if plan.left_because:
        return plan
    report = _decide(part, plan, machine)
    plan.is_quantized = bool(report.kept_quantized)
    # A text encoder's own loader always converts. Behind a stock loader, that is to make room for a faster model.
    has_reason = bool(plan.decisions) and (not settings.behind_stock or machine.has_faster)
    if not plan.decisions and _only_loads_plain(part):
        plan.leave("ComfyUI does not load it quantized.")
    elif settings.behind_stock and sum(kept["layers"] for kept in report.kept_quantized) >= max(1, len(plan.decisions)):
        _requantize_if_slow(part, plan, machine, report)
    elif settings.format == "auto" and plan.options["budget"] is None and not has_reason:
        _convert_only_to_fit(part, plan, machine)
    if settings.weight_dtype.startswith("fp8") and plan.decisions:
        bytes_if_cast = sum(tensor.numel() for tensor in part.tensors.values())
        if not _gains(_decide(part, plan, machine), bytes_if_cast):
            plan.leave("it would be neither faster nor smaller than under the loader's weight_dtype.")

    formats = set(plan.decisions.values())
    # The timings are of quantized products, which a text encoder does not use. Its own test has passed.
    failures = [] if part.is_text_encoder and machine.is_timed else machine.failures(formats)
    if failures and settings.behind_stock:
        plan.leave(failures[0])
        return plan
    if failures and machine.is_timed:
        raise loadquant.LoadquantError(
            f"{part.path.name}: {failures[0]}. Choose auto or another format. "
            "To make a file for another machine, use the command `loadquant convert`.",
            loadquant.ErrorCode.UNSUPPORTED,
        )
    for failure in failures:
        plan.notes.warn(failure)
    if plan.decisions and part.profile_misfit:
        plan.notes.warn(f"this part is rounded without the profile: {part.profile_misfit}")
    if part.is_text_encoder and not formats.isdisjoint(machine.timings):
        plan.notes.summary.append("ComfyUI multiplies text encoders at full precision.")
    return plan


def _decide(part: Part, plan: Plan, machine: Machine) -> loadquant.Report:
    """Fills in the decisions for the plan's present options."""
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
    """A second rounding adds to the error, so it must gain something."""
    commonest = report.kept_quantized[0]
    cause = f"it is {commonest['layout']} already"
    if commonest["is_fast"]:
        cause += ", which is fast on this machine"
    elif not part.is_text_encoder and all(kept["bits"] == 8 for kept in report.kept_quantized):
        plan.options["requantize"] = True
        if _gains(_decide(part, plan, machine), report.bytes_after):
            plan.notes.highlight(f"Requantized, since {commonest['layout']} is slow here. The two roundings add up.")
            return
        fits = plan.options["budget"] is not None and not plan.decisions
        cause += ", and it fits the budget" if fits else ", and converting it would gain nothing"
    plan.leave(f"{cause}. Only a loadquant loader with requantize converts it.")
    if plan.options["budget"] is not None:
        for warning in report.warnings:
            plan.notes.warn(warning)


def _convert_only_to_fit(part: Part, plan: Plan, machine: Machine) -> None:
    """With no format faster, a conversion is worth its error only if ComfyUI would otherwise swap the weights."""
    tensors = part.tensors.values()
    stored = sum(tensor.nbytes for tensor in tensors)
    wide_floats = (tensor for tensor in tensors if tensor.is_floating_point() and tensor.itemsize > 1)
    loaded = stored + sum(tensor.numel() * (machine.dtype.itemsize - tensor.itemsize) for tensor in wide_floats)
    room = f"the {machine.room / 2**30:.1f} GiB that ComfyUI has for weights"
    if loaded <= machine.room:
        if plan.decisions:
            plan.leave(f"no format is faster on this machine, and it fits in {room}.")
        return
    before = dict(plan.options)
    # The library counts stored bytes. Below 8 bits nothing goes unasked.
    plan.options["budget"] = f"{max(1, min(machine.room, machine.room * stored // loaded))}b"
    plan.options["measured"] = machine.working_in_8_bits
    _decide(part, plan, machine)
    if plan.decisions:
        plan.notes.highlight(f"No format is faster here. It is converted only because it would not fit in {room}.")
    else:
        plan.options = before
