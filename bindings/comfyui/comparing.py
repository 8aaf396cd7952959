"""The node that samples with two models, and reports how much the results differ and how fast each was."""

from __future__ import annotations

import math
import statistics
import time
from typing import Any

import comfy.patcher_extension
import nodes as stock
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from . import learning, status, wording
from .reporting import Card, Report, Tone
from .sockets import Inputs, socket

# The PSNR of identical results. JSON has no infinity.
EQUAL = 100.0
# A rule of thumb for images: the minimum PSNR in dB, then the code, headline and tone of the judgement.
JUDGEMENTS: list[tuple[float, str, str, Tone]] = [
    (40, "indistinguishable", "The images look the same", "good"),
    (30, "very-similar", "The images differ only in fine detail", "good"),
    (20, "similar", "The images differ visibly in places", "neutral"),
    (-math.inf, "different", "The images are clearly different", "bad"),
]
LABELS = ("Reference", "Candidate")


class LoadquantCompare:
    DESCRIPTION = "Generates the same image with two models, and shows how much they differ in looks and speed."
    CATEGORY = "loadquant"
    FUNCTION = "compare"
    OUTPUT_NODE = True
    RETURN_TYPES = ("LATENT", "LATENT", "FLOAT", "FLOAT", "FLOAT", "STRING")
    RETURN_NAMES = ("reference", "candidate", "psnr", "reference_seconds", "candidate_seconds", "report")
    OUTPUT_TOOLTIPS = (
        "The reference model's result.",
        "The candidate model's result.",
        "Similarity in dB; higher is closer, and 100 is identical. It compares the images if a vae is connected.",
        "The reference model's seconds per step.",
        "The candidate model's seconds per step.",
        "The comparison as text.",
    )

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        sampler = stock.KSampler.INPUT_TYPES()["required"]
        steps = "At least 2. The first step is not timed, because it includes loading the model."
        return {
            "required": {
                "reference": socket("MODEL", "The original, usually from ComfyUI's own loader. It is not quantized."),
                "candidate": socket("MODEL", "The model to test, usually from a loadquant loader."),
                **{name: sampler[name] for name in ("positive", "negative", "latent_image", "seed")},
                "steps": socket("INT", steps, default=4, min=2, max=10000),
                **{name: sampler[name] for name in ("cfg", "sampler_name", "scheduler")},
            },
            "optional": {"vae": socket("VAE", "Connect it to see and compare the images instead of the latents.")},
        }

    def compare(self, reference: Any, candidate: Any, vae: Any = None, **sampling: Any) -> dict[str, Any]:
        (first, first_seconds), (second, second_seconds) = (
            _sample(model, sampling) for model in (reference, candidate)
        )
        if vae is None:
            expected, actual = _values(first), _values(second)
            peak = float(expected.max() - expected.min())
        else:
            expected, actual = (stock.VAEDecode().decode(vae, latent)[0] for latent in (first, second))
            peak = 1.0
        psnr = _psnr(expected, actual, peak)
        card = _describe(psnr, vae is not None, first_seconds, second_seconds)
        result = status.node_result(Report([card]), first, second, psnr, first_seconds, second_seconds)
        if vae is not None:
            # For a video or a batch, this shows the middle image.
            pair = [_labelled(images[len(images) // 2], label) for images, label in zip((expected, actual), LABELS)]
            result["ui"]["images"] = stock.PreviewImage().save_images(pair)["ui"]["images"]
        return result


def _describe(psnr: float, has_images: bool, reference_seconds: float, candidate_seconds: float) -> Card:
    card = Card("Comparison")
    if psnr == 0:
        card.code, card.headline = "invalid-result", "The results cannot be compared"
        card.warn(card.code, "One result is blank or contains NaNs. Try another format, or check the model file.")
    elif psnr == EQUAL:
        card.code, card.headline = "identical", "The results are identical"
        card.explanation = "If the candidate was not quantized, set format on its loadquant loader node."
    elif has_images:
        _, card.code, card.headline, tone = next(row for row in JUDGEMENTS if psnr >= row[0])
        card.add_fact("Similarity", f"{psnr:.1f} dB", tone, "PSNR. Above 40 dB, differences are hard to see.")
        if tone != "good":
            card.explanation = "Different is not always worse, so judge them by eye."
    else:
        card.code, card.headline = "latents-differ", "The latents differ"
        card.explanation = "Connect a vae to see both images."
        card.add_fact("Similarity", f"{psnr:.1f} dB", hint="PSNR of the latents. Higher is closer.")
    speedup = reference_seconds / candidate_seconds
    speed, tone = wording.speed(speedup, is_faster=speedup > 1.1)
    seconds = f"Seconds per step: reference {reference_seconds:.3g}, candidate {candidate_seconds:.3g}."
    card.add_fact("Speed", f"the candidate is {speed}", tone, seconds)
    return card


def _labelled(image: torch.Tensor, label: str) -> torch.Tensor:
    """Adds a caption above an image, without covering any of it."""
    _, width, channels = image.shape
    size = max(10, width // 12)
    caption = Image.new("L", (width, size * 3 // 2), 255)
    ImageDraw.Draw(caption).text((size // 3, size // 6), label, fill=0, font=ImageFont.load_default(size))
    return torch.cat([torch.from_numpy(np.array(caption))[..., None].expand(-1, -1, channels).to(image) / 255, image])


def _sample(model: Any, sampling: dict[str, Any]) -> tuple[dict[str, Any], float]:
    """Returns the latent, and the median seconds per step without the time spent on previews."""
    spans: list[float] = []
    ends: list[float] = []

    def timed(executor: Any, guider: Any, sigmas: Any, options: Any, callback: Any, *rest: Any) -> Any:
        def step(number: int, denoised: torch.Tensor, *more: Any) -> None:
            denoised.flatten()[0].item()  # Waits for the device.
            spans.extend(time.perf_counter() - end for end in ends[-1:])
            if callback is not None:
                callback(number, denoised, *more)
            ends.append(time.perf_counter())

        return executor(guider, sigmas, options, step, *rest)

    clone = model.clone()
    learning.detach(clone)  # Recording would add to the time.
    clone.add_wrapper_with_key(comfy.patcher_extension.WrappersMP.SAMPLER_SAMPLE, "loadquant_compare", timed)
    (latent,) = stock.KSampler().sample(clone, **sampling)
    if not spans:
        raise ValueError("the sampler took only one step, which cannot be timed. Increase steps")
    return latent, statistics.median(spans)


def _values(latent: dict[str, Any]) -> torch.Tensor:
    """Flattens a latent. A model for video with sound has one for each."""
    samples = latent["samples"]
    return torch.cat([part.flatten() for part in (samples.unbind() if samples.is_nested else [samples])])


def _psnr(expected: torch.Tensor, actual: torch.Tensor, peak: float) -> float:
    if expected.shape != actual.shape:
        raise ValueError(f"the results have different shapes, {list(expected.shape)} and {list(actual.shape)}")
    mean_square = float((actual.float() - expected.float()).square_().mean())
    if not math.isfinite(mean_square) or (mean_square > 0 and peak == 0):
        return 0.0
    return EQUAL if mean_square == 0 else min(EQUAL - 0.1, 10 * math.log10(peak**2 / mean_square))
