"""Compares loadquant with ggml's encoders: error and speed on real weights.

It needs what scripts/test installs, and a release build. Prints a table of docs/gguf.md, which describes the method.
"""

from __future__ import annotations

import argparse
import importlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from accuracy import FLAN_T5, SMOLLM, download, print_header, print_row
from subjects import recorded_windows
from transformers import AutoModelForCausalLM, T5EncoderModel

from loadquant import _ffi

real_ggml = importlib.import_module("real_ggml")
ROWS = 256  # Of each matrix, because ggml's searches are slow.
Layer = tuple[torch.Tensor, torch.Tensor]  # A BF16 weight, and the sums of its inputs' squares.


def real_layers() -> list[Layer]:
    """Returns the layers of SmolLM2 and of flan-t5-base's encoder whose width every type supports."""
    layers: list[Layer] = []
    kinds: list[Any] = [AutoModelForCausalLM, T5EncoderModel]
    for kind, folder in zip(kinds, map(download, [SMOLLM, FLAN_T5])):
        model = kind.from_pretrained(folder, dtype=torch.float32)
        for module in model.modules():
            if isinstance(module, torch.nn.Linear) and module.in_features % 256 == 0:
                layers.append((module.weight[:ROWS].bfloat16(), torch.zeros(module.in_features)))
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=real_ggml.WRITTEN, default=real_ggml.WRITTEN)
    formats = parser.parse_args().formats
    torch.set_grad_enabled(False)
    layers = real_layers()
    torch.set_num_threads(1)
    print(f"{len(layers)} matrices. Rates are GB/s of BF16, on one thread.")
    rates = "loadquant, GB/s", "ggml, GB/s"
    print_header("Type", "imatrix", *rates, "Speedup", "Error relative to ggml's", "In the worst matrix")
    for format in formats:
        for is_weighted in [False, True]:
            compare(format, layers, is_weighted)
    fixed_cost()


if __name__ == "__main__":
    main()
