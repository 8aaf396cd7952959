"""Compares loadquant with ggml's encoders: error and speed on real weights, and SmolLM2's divergence in llama.cpp.

It needs what scripts/test installs, and a release build. Prints the tables of docs/gguf.md, which describes the method.
"""

from __future__ import annotations

import argparse
import importlib
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accuracy import FLAN_T5, SMOLLM, download, print_header, print_row, scored_windows
from subjects import recorded_windows
from transformers import AutoModelForCausalLM, AutoTokenizer, T5EncoderModel

import loadquant
from loadquant import _ffi

real_ggml = importlib.import_module("real_ggml")
TOKENS = 4096
Layer = tuple[torch.Tensor, torch.Tensor]  # A BF16 weight, and the sums of its inputs' squares.


def real_layers() -> list[Layer]:
    """Returns the layers of SmolLM2 and of flan-t5-base's encoder whose width every type supports."""
    layers: list[Layer] = []
    kinds: list[Any] = [AutoModelForCausalLM, T5EncoderModel]
    for kind, folder in zip(kinds, map(download, [SMOLLM, FLAN_T5])):
        model = kind.from_pretrained(folder, dtype=torch.float32)
        for module in model.modules():
            if isinstance(module, torch.nn.Linear) and module.in_features % 256 == 0:
                layers.append((module.weight.bfloat16(), torch.zeros(module.in_features)))
                module.register_forward_pre_hook(partial(add_squares, layers[-1][1]))
        for window in recorded_windows(folder, 1024):
            model(window)
    return layers


def add_squares(sums: torch.Tensor, _module: object, inputs: tuple[torch.Tensor]) -> None:
    sums += inputs[0].flatten(0, -2).square().sum(0)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(format: str, layers: list[Layer], is_weighted: bool) -> None:
    """Each matrix goes to both in turn, from memory, into buffers that are mapped already. ggml gets it as F32."""
    ratios, times = [], [0.0, 0.0]
    for weight, sums in layers:
        importance, wide = sums if is_weighted else None, weight.float()
        ours, theirs = (real_ggml.empty_blocks(format, weight.shape) for _ in range(2))
        encoding, buffer = real_ggml.encoding_of(format, weight, importance), _ffi.Buffer(ours.data_ptr(), ours.nbytes)
        times[0] += seconds(partial(_ffi.call, "lq_encode", encoding, weight.data_ptr(), buffer, 1))
        times[1] += seconds(partial(real_ggml.quantize, format, wide, importance, theirs))
        errors = [real_ggml.squared_error(format, blocks, weight, importance) for blocks in (ours, theirs)]
        ratios.append((errors[0] / errors[1]) ** 0.5)
    rates = [f"{sum(weight.nbytes for weight, _ in layers) / spent / 1e9:.3f}" for spent in times]
    error = f"{statistics.mean(ratios):.3f}", f"{max(ratios):.3f}"
    print_row(f"`{format}`", "yes" if is_weighted else "no", *rates, f"{times[1] / times[0]:.1f}", *error)


def fixed_cost() -> None:
    weight, calls = torch.ones(1, 32), 100_000
    out = real_ggml.empty_blocks("q8_0", weight.shape)
    arguments = real_ggml.encoding_of("q8_0", weight), weight.data_ptr(), _ffi.Buffer(out.data_ptr(), out.nbytes), 1
    encode = _ffi.library().lq_encode
    spent = seconds(lambda: [encode(*arguments, None) for _ in range(calls)])
    print(f"\nOne block through lq_encode, with the call from Python: {spent / calls * 1e6:.1f} µs")


def divergences(work: Path) -> None:
    folder = download(SMOLLM)
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    recorded = recorded_windows(folder, TOKENS)
    for name, windows in [("recorded", recorded), ("scored", scored_windows(folder))]:
        (work / name).write_text(tokenizer.decode(windows.flatten()))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with loadquant.record(model) as profile:
        for window in recorded:
            model(window)
    profile.save(work / "profile")
    source, out, imatrix = real_ggml.write_smollm(folder, work / "bf16.gguf"), work / "out.gguf", work / "imatrix.gguf"
    real_ggml.llama("imatrix", "-m", source, "-f", work / "recorded", "-o", imatrix, "--no-ppl")
    scoring = "perplexity", "-f", work / "scored", "--kl-divergence-base", work / "logits"
    real_ggml.llama(*scoring, "-m", source)

    def score(others: str) -> float:
        kinds = {
            (name.split(".")[-2], kind)
            for name, (kind, values) in real_ggml.read_gguf(out)[0].items()
            if values.ndim == 2
        }
        expected = {"ffn_down": "q4_k", "token_embd": "bf16"}
        if any(kind != expected.get(layer, others) for layer, kind in kinds):
            raise RuntimeError(f"the two would not be compared in the same types: {kinds}")
        printed = real_ggml.llama(*scoring, "-m", out, "--kl-divergence")
        return float(re.findall(r"Mean\s+KLD:\s+([\d.]+)", printed)[0])

    print_header(
        "ffn_down", "Other layers", "llama.cpp", "With its imatrix", "loadquant", "With that imatrix", "With a profile"
    )
    for others in ["bf16", "q4_0"]:
        scores = []
        for weighted in [[], ["--imatrix", imatrix]]:
            types = ["--token-embedding-type", "bf16", "--tensor-type", "ffn_down=q4_k"]
            types += ["--tensor-type", f"attn_|ffn_gate|ffn_up={others}"]
            real_ggml.llama("quantize", *weighted, *types, source, out, "q4_0")
            scores.append(score(others))
        for calibration in [None, imatrix, work / "profile"]:
            include = "ffn_down" if others == "bf16" else "blk"
            loadquant.convert(source, out, overwrite=True, format="q4_k", include=include, profile=calibration)
            scores.append(score(others))
        print_row("`q4_k`", f"`{others}`", *scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["encoders", "divergence"])
    only = parser.parse_args().only
    torch.set_grad_enabled(False)
    if only != "divergence":
        layers = real_layers()
        torch.set_num_threads(1)
        print(f"{len(layers)} matrices. Rates are GB/s of BF16, on one thread.")
        rates = "loadquant, GB/s", "ggml, GB/s"
        print_header("Type", "imatrix", *rates, "Speedup", "Error relative to ggml's", "In the worst matrix")
        for format in real_ggml.WRITTEN:
            for is_weighted in [False, True]:
                compare(format, layers, is_weighted)
        fixed_cost()
    if only != "encoders":
        with tempfile.TemporaryDirectory() as work:
            divergences(Path(work))


if __name__ == "__main__":
    main()
