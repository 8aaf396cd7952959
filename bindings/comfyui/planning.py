"""Turns a loader's settings and the machine's timings into the library's options, and plans one part with them."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import sizes
from .library import loadquant
from .machine import ALGORITHMS, EIGHT_BITS, Machine, Shapes, ShapeTrial
from .merging import WIDE_DTYPES, Lora
from .parts import Part
from .reporting import excerpt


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
    refused: list[str] = field(default_factory=list)  # The weights that are excluded for ComfyUI's sake.
    tried: Shapes = field(default_factory=dict)
    trials: list[ShapeTrial] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    left_because: str | None = None  # Why the library is not even to be called.


def options_for(part: Part, settings: Settings, machine: Machine) -> dict[str, Any]:
    # A comma inside braces belongs to its pattern.
    patterns = re.findall(r"(?:\{[^}]*\}|[^,\s])+", settings.exclude)
    budget = sizes.budget(settings.budget)
    return {
        "format": settings.format,
        "recipe": os.path.expanduser(settings.recipe.strip()) or "auto",
        "budget": f"{machine.room}b" if budget == "gpu" else budget,
        "exclude": patterns or None,
        "requantize": settings.requantize,
        "target": "none",
        "backend": "auto" if machine.is_nvidia else "cpu",
        "loadable": [*machine.timings, *machine.release],
        "checked": True,  # `_decide` holds back what this ComfyUI does not load quantized.
        "measured": _never_faster(machine.working) if part.is_text_encoder else machine.working,
        **({} if part.profile is None else {"profile": str(part.profile)}),
    }


def _never_faster(timings: dict[str, loadquant.Timing]) -> dict[str, loadquant.Timing]:
    """ComfyUI multiplies every text encoder at full precision, whichever recipe it gets."""
    return {format: {"speed": 1.0, "error": timing["error"]} for format, timing in timings.items()}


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
    # A text encoder's own loader is there to save memory, and a recipe may fix a format.
    is_chosen = bool(plan.decisions) and not settings.behind_stock
    is_up_to_us = settings.format == "auto" and plan.options["budget"] is None and not is_chosen
    if not plan.decisions and (plan.refused or _only_loads_plain(part)):
        plan.left_because = "ComfyUI does not load it quantized."
    elif settings.behind_stock and sum(kept["layers"] for kept in report.kept_quantized) >= max(1, len(plan.decisions)):
        _requantize_if_slow(part, plan, machine, report)
    elif is_up_to_us and not machine.has_faster:
        _convert_only_to_fit(part, plan, machine)
    if settings.weight_dtype.startswith("fp8") and plan.decisions and not plan.left_because:
        _leave_unless_it_beats_a_cast(part, plan, machine)

    formats = set(plan.decisions.values())
    # The timings are of quantized products, which a text encoder does not use. Its own test has passed.
    failures = [] if part.is_text_encoder and machine.is_timed else machine.failures(formats)
    if failures and settings.behind_stock:
        plan.left_because = plan.left_because or failures[0]
    elif failures and machine.is_timed:
        raise loadquant.LoadquantError(
            f"{part.path.name}: {failures[0]}. Choose auto or another format. "
            "To make a file for another machine, use the command `loadquant convert`.",
            loadquant.ErrorCode.UNSUPPORTED,
        )
    plan.notes[:0] = [f"Warning: {failure}" for failure in failures]
    plan.notes += _about_trials(plan.trials, machine)
    if plan.decisions and part.profile_misfit:
        plan.notes.append(f"Warning: this part is rounded without the profile: {part.profile_misfit}")
    if plan.refused:
        plan.notes += [f"Excluded, because this ComfyUI does not load them quantized: {len(plan.refused)}"]
        plan.notes += excerpt(plan.refused)
    if part.is_text_encoder and formats & ALGORITHMS.keys():
        plan.notes.append("ComfyUI multiplies text encoders at full precision.")
    return plan


def _decide(part: Part, plan: Plan, machine: Machine) -> loadquant.Report:
    """Fills in the decisions for the plan's present options."""
    while True:  # Under a budget, other layers take the place of the excluded ones.
        report = loadquant.plan(part.tensors, metadata=part.metadata, **plan.options)
        plan.decisions = {layer["name"]: layer["format"] for layer in report.layers if layer["format"]}
        # ComfyUI loads any layer in floats.
        more = [key for key, format in plan.decisions.items() if key in part.unquantizable and format in ALGORITHMS]
        if not more:
            if _finds_failing_shapes(part, plan, machine):
                continue
            return report
        if not set(more).isdisjoint(plan.refused):
            raise loadquant.LoadquantError(
                f"{part.path.name}: the recipe converts {more[0]} even if it is excluded, "
                "and ComfyUI does not load it quantized. Choose another recipe."
            )
        plan.refused += more
        plan.options["held"] = dict.fromkeys(plan.refused, "this ComfyUI does not load it quantized")


def _finds_failing_shapes(part: Part, plan: Plan, machine: Machine) -> bool:
    """Runs the planned shapes that are new, and adds those that fail to the options."""
    new: Shapes = {}
    for key, format in plan.decisions.items():
        # A diffusion model never gets a format that has failed its timing.
        is_usable = format in machine.working or part.is_text_encoder or not machine.is_timed
        shape = part.shapes.get(key)
        if format in ALGORITHMS and is_usable and shape and shape not in plan.tried.setdefault(format, set()):
            plan.tried[format].add(shape)
            new.setdefault(format, set()).add(shape)
    if not new:
        return False
    trial = machine.try_shapes(new, part.is_text_encoder)
    plan.trials.append(trial)
    known = plan.options.get("failing_shapes", {})
    found = {format: sorted([*known.get(format, ()), *shapes]) for format, shapes in trial.failing.items() if shapes}
    if found:
        plan.options["failing_shapes"] = {**known, **found}
    return bool(found)


def _about_trials(trials: Sequence[ShapeTrial], machine: Machine) -> list[str]:
    runs, seconds = sum(trial.runs for trial in trials), sum(trial.seconds for trial in trials)
    problems = dict.fromkeys(trial.problem for trial in trials if trial.problem)
    lines = [f"Warning: the layer shapes could not be tested on {machine.name}: {problem}" for problem in problems]
    if runs:
        lines.append(f"Layer shapes tested on {machine.name}: {runs}, in {seconds:.1f} s. The results are cached.")
    return lines


def _only_loads_plain(part: Part) -> bool:
    matrices = {key for key, tensor in part.tensors.items() if tensor.ndim > 1}
    return bool(matrices) and matrices <= part.unquantizable


def _gains(report: loadquant.Report, bytes_otherwise: int) -> bool:
    return bool(report["speed"] == "faster" or report.bytes_after < 0.9 * bytes_otherwise)


def _leave_unless_it_beats_a_cast(part: Part, plan: Plan, machine: Machine) -> None:
    if not _gains(_decide(part, plan, machine), sum(tensor.numel() for tensor in part.tensors.values())):
        plan.left_because = "it would be neither faster nor smaller than under the loader's weight_dtype."


def _requantize_if_slow(part: Part, plan: Plan, machine: Machine, report: loadquant.Report) -> None:
    """A second rounding adds to the error, so it must gain something."""
    commonest = report.kept_quantized[0]
    cause = f"it is {commonest['layout']} already"
    if commonest["is_fast"]:
        cause += ", which is fast on this machine"
    elif not part.is_text_encoder and all(kept["bits"] == 8 for kept in report.kept_quantized):
        plan.options["requantize"] = True
        if _gains(_decide(part, plan, machine), report.bytes_after):
            plan.notes.append(f"Requantized, since {commonest['layout']} is slow here. The two roundings add up.")
            return
        fits = plan.options["budget"] is not None and not plan.decisions
        cause += ", and it fits the budget" if fits else ", and converting it would gain nothing"
    warnings = "".join(f"\nWarning: {warning}" for warning in report.warnings if plan.options["budget"] is not None)
    plan.left_because = f"{cause}. Only a loadquant loader with requantize converts it.{warnings}"


def _convert_only_to_fit(part: Part, plan: Plan, machine: Machine) -> None:
    """With no format faster, a conversion is worth its error only if ComfyUI would otherwise swap the weights."""
    tensors = part.tensors.values()
    stored = sum(tensor.nbytes for tensor in tensors)
    loaded = sum(t.numel() * machine.dtype.itemsize if t.dtype in WIDE_DTYPES else t.nbytes for t in tensors)
    room = f"the {machine.room / 2**30:.1f} GiB that ComfyUI has for weights"
    if loaded <= machine.room:
        if plan.decisions:
            plan.left_because = f"no format is faster on this machine, and it fits in {room}."
        return
    before = dict(plan.options)
    # The library counts stored bytes. Below 8 bits nothing goes unasked.
    plan.options["budget"] = f"{max(1, min(machine.room, machine.room * stored // loaded))}b"
    plan.options["measured"] = {format: timing for format, timing in before["measured"].items() if format in EIGHT_BITS}
    _decide(part, plan, machine)
    if plan.decisions:
        plan.notes.append(f"No format is faster here. It is converted only because it would not fit in {room}.")
    else:
        plan.options = before
