"""Tries every small model in every format."""

from __future__ import annotations

import re
import sys
from typing import Any

import transformers

from .small_models import SPECIMENS
from .trial import FORMATS, Trial, trial_of

# Naming the recipe that `auto` would choose skips the compatibility checks, which this sweep generates.
RECIPE = "serving"


def failing_formats(trial: Trial, **options: Any) -> list[str]:
    faults = {format: trial.fault(trial.convert(format, recipe=RECIPE, **options)[1], format) for format in FORMATS}
    for format, fault in faults.items():
        if fault:
            print(trial.specimen.model_type, format, *options.values(), fault, file=sys.stderr)
    return [format for format, fault in faults.items() if fault]


def quantized_layers(trial: Trial) -> list[str]:
    """Returns the layers' names within a block, with `#` for each number."""
    report, _ = trial.convert(FORMATS[0], recipe=RECIPE)
    keys = [layer["name"].removesuffix(".weight") for layer in report.layers if layer["format"]]
    return sorted({re.sub(r"\b\d+\b", "#", re.split(r"\.\d+\.", key, maxsplit=1)[1]) for key in keys})


def has_experts(row: dict[str, Any]) -> bool:
    return any(re.search(r"(^|\.)experts\.", layer) for layer in row["layers"])


def derive() -> dict[str, Any]:
    architectures = {}
    for specimen in SPECIMENS:
        with trial_of(specimen) as trial:
            row = {"layers": quantized_layers(trial), "fails": failing_formats(trial)}
            if has_experts(row):
                row["fails_with_float_experts"] = failing_formats(trial, exclude="experts")
        architectures[specimen.model_type] = row
    # Llama 4's experts become linear layers under a quantization config, so they show nothing about others'.
    mixtures = [row for name, row in architectures.items() if has_experts(row) and not name.startswith("llama4")]
    return {
        "version": transformers.__version__,
        "expert_formats": passed_by_all(mixtures, "fails"),
        "float_expert_formats": passed_by_all(mixtures, "fails_with_float_experts"),
        "architectures": architectures,
    }


def passed_by_all(rows: list[dict[str, Any]], failures: str) -> list[str]:
    return [format for format in FORMATS if all(format not in row[failures] for row in rows)]


def table(facts: dict[str, Any]) -> str:
    """Architectures of the same kind with the same results share a row."""
    rows: dict[tuple[str, str], list[str]] = {}
    for specimen in SPECIMENS:
        fails = facts["architectures"][specimen.model_type]["fails"]
        cells = " | ".join("no" if format in fails else "yes" for format in FORMATS)
        rows.setdefault((specimen.kind, cells), []).append(f"`{specimen.model_type}`")
    lines = ["| Kind | `model_type` | " + " | ".join(f"`{format}`" for format in FORMATS) + " |"]
    lines.append("|---" * (2 + len(FORMATS)) + "|")
    return "\n".join(lines + [f"| {kind} | {', '.join(names)} | {cells} |" for (kind, cells), names in rows.items()])
