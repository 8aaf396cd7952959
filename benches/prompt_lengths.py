"""Measures SmolLM2's KL divergence in every format, with no profile and with profiles of short and of long prompts.

docs/accuracy.md describes the method. The script fails if a profile makes any format worse.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from accuracy import COMFY, Reference, print_header, print_row
from subjects import recorded_windows

import loadquant

DIALECTS = {
    **dict.fromkeys(COMFY, "comfy"),
    **dict.fromkeys(["mxfp4", "fp8-channel", "fp8-block"], "compressed-tensors"),
    **dict.fromkeys(["q8_0", "q6_k", "q5_k", "q4_k", "q4_0"], "ggml"),
}
RECORDED_TOKENS = 1024  # Or one prompt from each of the four texts, if that is more.


def record(reference: Reference, length: int, path: Path) -> Path:
    with loadquant.record(reference.model) as profile:
        for text in recorded_windows(reference.folder, max(RECORDED_TOKENS, 4 * length)):
            reference.model.model(text.reshape(-1, length))
    profile.save(path)
    return path


def divergence(reference: Reference, format: str, profile: Path | None) -> float:
    state = {key: weight for key, weight in reference.weights.items() if key.endswith("_proj.weight")}
    metadata: dict[str, str] = {}
    report = loadquant.quantize_state_dict(
        state,
        recipe="all-linear",
        format=format,
        dialect=DIALECTS[format],
        target="none",
        checked=True,
        profile=profile,
        metadata=metadata,
    )
    config = report.config and {"quantization_config": report.config}
    loadquant.dequantize_state_dict(state, "f32", metadata=metadata, source_config=config)
    # Not strict, because only the layers are loaded.
    reference.model.load_state_dict(state, strict=False)
    return reference.divergence(reference.model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=list(DIALECTS), default=list(DIALECTS))
    parser.add_argument("--lengths", nargs="*", type=int, default=[8, 16, 512], help="tokens in a recorded prompt")
    parser.add_argument("--profiles", nargs="+", type=Path, default=[], help="stored profiles to score too")
    parser.add_argument("--scored", type=int, default=128, help="tokens to score of each of four windows, up to 512")
    arguments = parser.parse_args()
    worse = []
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        reference = Reference(arguments.scored)
        profiles = [record(reference, length, Path(folder, f"{length} tokens")) for length in arguments.lengths]
        profiles += arguments.profiles
        print_header("format", "no profile", *(profile.stem for profile in profiles))
        for format in arguments.formats:
            plain, *calibrated = (divergence(reference, format, profile) for profile in (None, *profiles))
            print_row(format, *(f"{value:.3g}" for value in (plain, *calibrated)))
            worse += [format] if max(calibrated) > plain else []
    if worse:
        sys.exit(f"A profile makes these formats worse: {', '.join(worse)}")


if __name__ == "__main__":
    main()
