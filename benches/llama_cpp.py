"""Compares loadquant's GGUF files with llama-quantize's of the same size, by llama-perplexity's KL divergence.

It needs what scripts/test installs. Prints the table of docs/gguf.md, which describes the method.
"""

from __future__ import annotations

import argparse
import importlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from accuracy import SMOLLM, download, print_header, print_row, scored_windows
from subjects import recorded_windows
from transformers import AutoTokenizer

import loadquant

llama = importlib.import_module("real_ggml").llama
write_model = importlib.import_module("gguf_models").write_model
MODELS = {"SmolLM2": SMOLLM, "GPT-2": "openai-community/gpt2", "Granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}
TOKENS = 4096


def prepare(folder: Path, work: Path) -> None:
    """Writes the BF16 file, its logits for the scored text, and an imatrix and a profile of the same other text."""
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    (work / "scored").write_text(tokenizer.decode(scored_windows(folder).flatten()))
    (work / "recorded").write_text("\n".join(tokenizer.batch_decode(recorded_windows(folder, TOKENS)[:, 0])))
    source = write_model(folder, work / "bf16.gguf")
    llama("imatrix", "-m", source, "-f", work / "recorded", "-o", work / "imatrix.gguf", "--no-ppl")
    llama("perplexity", "-m", source, "-f", work / "scored", "--kl-divergence-base", work / "logits")
    calibrate = [sys.executable, "-m", "loadquant", "calibrate", "--texts", str(work / "recorded")]
    subprocess.run([*calibrate, str(folder), str(work / "profile")], check=True, capture_output=True)


def divergence(model: Path, work: Path) -> float:
    printed = llama("perplexity", "-m", model, "--kl-divergence-base", work / "logits", "--kl-divergence")
    return float(re.findall(r"Mean\s+KLD:\s+([\d.]+)", printed)[0])


def compare(name: str, preset: str, work: Path) -> None:
    source, imatrix, out = work / "bf16.gguf", work / "imatrix.gguf", work / "out.gguf"
    theirs = []
    for arguments in [[], ["--imatrix", imatrix]]:
        llama("quantize", *arguments, source, out, preset)
        theirs.append(divergence(out, work))
    size, ours = out.stat().st_size, []
    for profile in [None, imatrix, work / "profile"]:
        loadquant.convert(source, out, overwrite=True, format=preset, profile=profile)
        ours.append(divergence(out, work))
    sizes = [f"{count / 1e6:.1f}" for count in (size, out.stat().st_size)]
    print_row(name, f"`{preset}`", sizes[0], *theirs, sizes[1], *ours, f"{ours[2] / theirs[1]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["SmolLM2", "GPT-2"])
    parser.add_argument("--presets", nargs="+", default=["Q4_K_M", "Q3_K_M"])
    parser.add_argument("--folder", type=Path, help="keeps the prepared files here, for the next run")
    arguments = parser.parse_args()
    ours = "loadquant, MB", "KL", "With the imatrix", "With a profile"
    print_header("Model", "Mix", "llama.cpp, MB", "KL", "With an imatrix", *ours, "Profile over llama.cpp's imatrix")
    with tempfile.TemporaryDirectory() as temporary:
        for name in arguments.models:
            work = Path(arguments.folder or temporary, name)
            if not (work / "profile").exists():
                work.mkdir(parents=True, exist_ok=True)
                prepare(download(MODELS[name]), work)
            for preset in arguments.presets:
                compare(name, preset, work)


if __name__ == "__main__":
    main()
