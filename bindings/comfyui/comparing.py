"""The node that samples with two models, and says how far the results differ and how fast each was."""

from __future__ import annotations

import math
import statistics
import time
from typing import Any

import comfy.patcher_extension
import nodes as stock
import torch

from .sockets import Inputs, shown, socket

# The PSNR of equal results. Not infinity, which JSON lacks.
EQUAL = 100.0


class LoadquantCompare:
    DESCRIPTION = "Runs the same seed and latent through two models, and gives their PSNR and seconds a step."
    CATEGORY = "loadquant"
    FUNCTION = "compare"
    OUTPUT_NODE = True
    RETURN_TYPES = ("LATENT", "LATENT", "FLOAT", "FLOAT", "FLOAT", "STRING")
    RETURN_NAMES = ("reference", "candidate", "psnr", "reference_seconds", "candidate_seconds", "report")
    OUTPUT_TOOLTIPS = (
        "The reference's result.",
        "The candidate's result.",
        "In dB: of the images with a vae, and otherwise of the latents. 100 stands for equal results.",
        "The reference's seconds a step.",
        "The candidate's seconds a step.",
        "All three in words.",
    )

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        sampler = stock.KSampler.INPUT_TYPES()["required"]
        steps = "The first step is not timed, since it loads the model."
        return {
            "required": {
                "reference": socket("MODEL", "Usually from the stock loader, which the switch then leaves alone."),
                "candidate": socket("MODEL", "Usually from a loadquant loader."),
                **{name: sampler[name] for name in ("positive", "negative", "latent_image", "seed")},
                "steps": socket("INT", steps, default=4, min=2, max=10000),
                **{name: sampler[name] for name in ("cfg", "sampler_name", "scheduler")},
            },
            "optional": {"vae": socket("VAE", "To compare and show the images, in place of the latents.")},
        }

    def compare(self, reference: Any, candidate: Any, vae: Any = None, **sampling: Any) -> dict[str, Any]:
        (first, first_seconds), (second, second_seconds) = (
            _sample(model, sampling) for model in (reference, candidate)
        )
        if vae is None:
            expected, actual = _values(first), _values(second)
            kind, peak = "latents", float(expected.max() - expected.min())
        else:
            expected, actual = (stock.VAEDecode().decode(vae, latent)[0] for latent in (first, second))
            kind, peak = "images", 1.0
        psnr = _psnr(expected, actual, peak)
        lines = [
            _likeness(psnr, kind),
            f"Seconds a step: reference {first_seconds:.3g}, candidate {second_seconds:.3g}.",
            f"The candidate is {first_seconds / second_seconds:.2f} times as fast.",
        ]
        result = shown("\n".join(lines), first, second, psnr, first_seconds, second_seconds)
        if vae is not None:
            # The middle one of a video's frames, or of a batch.
            pair = torch.stack([images[len(images) // 2] for images in (expected, actual)])
            result["ui"]["images"] = stock.PreviewImage().save_images(pair)["ui"]["images"]
        return result


def _sample(model: Any, sampling: dict[str, Any]) -> tuple[dict[str, Any], float]:
    """The latent, and the median seconds between two steps, without the preview."""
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
    clone.add_wrapper_with_key(comfy.patcher_extension.WrappersMP.SAMPLER_SAMPLE, "loadquant_compare", timed)
    (latent,) = stock.KSampler().sample(clone, **sampling)
    if not spans:
        raise ValueError("the sampler took only one step, which cannot be timed; ask for more steps")
    return latent, statistics.median(spans)


def _values(latent: dict[str, Any]) -> torch.Tensor:
    """A model for video and sound has a latent for each."""
    samples = latent["samples"]
    return torch.cat([part.flatten() for part in (samples.unbind() if samples.is_nested else [samples])])


def _psnr(expected: torch.Tensor, actual: torch.Tensor, peak: float) -> float:
    if expected.shape != actual.shape:
        raise ValueError(f"the results have different shapes, {list(expected.shape)} and {list(actual.shape)}")
    mean_square = float((actual.float() - expected.float()).square_().mean())
    if not math.isfinite(mean_square) or (mean_square > 0 and peak == 0):
        return 0.0
    return EQUAL if mean_square == 0 else 10 * math.log10(peak**2 / mean_square)


def _likeness(psnr: float, kind: str) -> str:
    if psnr == EQUAL:
        return f"The {kind} are equal."
    return f"PSNR of the {kind}: {psnr:.1f} dB." if psnr else "Warning: a result is blank or not finite."
