"""Counts the models, and explains why some shrink little when their blocks' linear layers are 8-bit."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import comfy.quant_ops
import comfyui_version

import loadquant

from . import trial
from .catalogue import pattern
from .specimen import Specimen, quietly

LITTLE = 0.4
LEAST_SHARE_SHOWN = 0.01
MOST_PATTERNS_SHOWN = 4
COMFY_FORMATS = ["fp8", "fp8-e5m2", "mxfp8", "nvfp4", "int8", "int8-convrot", "int4-convrot"]
COMFY_FORMATS += ["w4a8"] * ("asym_w4a8_int8" in comfy.quant_ops.QUANT_ALGOS)
# A target and a format.
CASES = [("sm_86", "auto"), ("sm_120", "mxfp8")]
# A named layer under a number, which `time_embed.0.weight` is not.
IN_BLOCK = re.compile(r"\.\d+\.(.*\.)?[A-Za-z_].*[._]weight$")


@dataclass(frozen=True)
class Saving:
    """Shares of the bytes of a model's block linears."""

    saved: float
    kept: dict[str, dict[str, float]]  # By the plan's reason, then by the layers' pattern.


def report(specimens: Sequence[Specimen]) -> Iterator[str]:
    yield f"ComfyUI {comfyui_version.__version__}"
    with quietly():
        quantized = {specimen: trial.quantized_layers(specimen) for specimen in specimens}
    for kind in ("diffusion", "text-encoder"):
        members = [specimen for specimen in specimens if specimen.kind == kind]
        names = {specimen.name for specimen in members}
        able = {specimen.name for specimen in members if quantized[specimen]}
        yield f"{kind}: {len(names)} models in {len(members)} variants; {len(able)} have layers that load quantized"
    for target, format in CASES:
        savings = {
            specimen.label: saving(specimen, block_linears(specimen, quantized[specimen]), target, format)
            for specimen in specimens
        }
        little = {label: found for label, found in savings.items() if found.saved < LITTLE}
        yield ""
        yield f"{format} on {target}: block linears shrink by under {LITTLE:.0%} in {len(little)} of {len(savings)}"
        for label, found in little.items():
            yield f"  {label}: {found.saved:.1%}"
            yield from _reasons(found)


def block_linears(specimen: Specimen, quantized: set[str]) -> list[str]:
    """A 3D weight belongs to a convolution, unless it loads quantized, in which case it holds stacked experts."""
    matrices = filter(IN_BLOCK.search, trial.matrices(specimen.tensors))
    return [key for key in matrices if specimen.tensors[key].ndim == 2 or key in quantized]


def saving(specimen: Specimen, keys: Sequence[str], target: str, format: str) -> Saving:
    # This matches the nodes: ComfyUI never uses quantized kernels for a text encoder.
    options: dict[str, Any] = {"target": target, "format": format, "loadable": COMFY_FORMATS}
    options["native"] = [] if specimen.kind == "text-encoder" else None
    plan = loadquant.plan(specimen.tensors, **options)
    layers = {layer["name"]: layer for layer in plan.layers}

    # The plan's total also counts the layers outside the blocks, and what the recipe drops.
    without_blocks = loadquant.plan(specimen.tensors, held=dict.fromkeys(keys, "it is in a block"), **options)
    total = sum(specimen.tensors[key].nbytes for key in keys)
    kept: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for key in keys:
        if layers[key]["format"] is None:
            kept[layers[key]["reason"]][pattern(key)] += specimen.tensors[key].nbytes / total
    return Saving((without_blocks.bytes_after - plan.bytes_after) / total, kept)


def _reasons(found: Saving) -> Iterator[str]:
    for reason, shares in sorted(found.kept.items(), key=lambda item: -sum(item[1].values())):
        if (share := sum(shares.values())) >= LEAST_SHARE_SHOWN:
            shown = [name for name, _ in Counter(shares).most_common(MOST_PATTERNS_SHOWN)]
            more = f", and {len(shares) - len(shown)} more" if len(shares) > len(shown) else ""
            yield f"    {share:.0%} kept: {reason}"
            yield f"      {', '.join(shown)}{more}"
