"""Measures how far a quantized model's output is from the original's, on inputs that calibration did not use."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

import torch

from ..._reports import Quality
from ._calls import Call, main_output
from ._language import generates_text

KL, RELATIVE_ERROR = "kl", "relative-error"
# All logits would take 100 MB or more, so the divergence is estimated from tokens sampled at each position.
SAMPLES, MAX_POSITIONS = 256, 512
MAX_VALUES = 1 << 18  # The number of values that are kept of any other output.
# The upper limit of each metric for each phrase. The last phrase has none.
LIMITS = {KL: (0.005, 0.03, 0.1, 0.3), RELATIVE_ERROR: (0.012, 0.04, 0.1, 0.2)}
PHRASES = (
    "practically the same as",
    "very close to",
    "slightly worse than",
    "noticeably worse than",
    "much worse than",
)


class Expected(TypedDict):
    """A held-back call, and a sample of the original model's output. It has only types that torch loads safely."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tokens: torch.Tensor | None  # For a language model, the tokens whose log-probabilities are in `values`.
    values: torch.Tensor


@torch.no_grad()
def summarize_outputs(model: torch.nn.Module, calls: Iterable[Call]) -> list[Expected]:
    found: list[Expected] = []
    for call in calls:
        values, tokens = _compared_values(model, call), None
        if generates_text(model):
            tokens = torch.multinomial(values.exp(), SAMPLES, replacement=True)
            values, tokens = values.gather(1, tokens), tokens.cpu()
        found.append(
            {"args": call.args, "kwargs": call.kwargs, "tokens": tokens, "values": values.to("cpu", copy=True)}
        )
    return found


def _compared_values(model: torch.nn.Module, call: Call) -> torch.Tensor:
    output = main_output(call.run(model), call)
    if generates_text(model):
        logits = output.flatten(0, -2)
        return logits[:: math.ceil(len(logits) / MAX_POSITIONS)].float().log_softmax(-1)
    chosen = torch.randperm(output.numel(), generator=torch.Generator().manual_seed(0), device="cpu")[:MAX_VALUES]
    return output.flatten()[chosen].float()


@torch.no_grad()
def measure(model: torch.nn.Module, expected: Sequence[Expected]) -> Quality:
    change = total = 0.0
    for case in expected:
        values, original = _compared_values(model, Call(case["args"], case["kwargs"])), case["values"].double()
        if case["tokens"] is None:
            change += float((values.cpu() - original).square().sum())
            total += float(original.square().sum())
        else:
            # This estimate of the divergence is unbiased, and none of its terms is negative.
            log_ratio = values.gather(1, case["tokens"].to(values.device)).cpu() - original
            change += float((log_ratio.expm1() - log_ratio).sum())
            total += log_ratio.numel()
    value = change / max(total, torch.finfo().tiny)
    value = value if math.isfinite(value) else math.inf
    return {"metric": KL, "value": value} if generates_text(model) else {"metric": RELATIVE_ERROR, "value": value**0.5}


def describe(quality: Quality) -> str:
    value = quality["value"]
    if not math.isfinite(value):
        return "Measured on held-back inputs: the output has NaN or infinite values. Use a larger budget or dtype."
    phrase = PHRASES[sum(value >= limit for limit in LIMITS[quality["metric"]])]
    if quality["metric"] == KL:
        figure = f"The KL divergence of its predictions is {value:.2g}, where 0 is identical."
    else:
        figure = f"One forward pass differs by {value:.1%}."
    return f"Measured on held-back inputs: the output is {phrase} the original's. {figure}"
