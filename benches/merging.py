"""Measures what merging a LoRA adds to a conversion in the nodes, and compares that with its F32 matmuls alone.

Usage: python benches/merging.py COMFYUI_FOLDER
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import torch

RANK, BLOCKS, ROUNDS = 64, 3, 7
# One block of Wan 14B.
SHAPES = {f"{kind}_attn.{name}": (5120, 5120) for kind in ("self", "cross") for name in "qkvo"}
SHAPES |= {"ffn.0": (13824, 5120), "ffn.2": (5120, 13824)}


def seconds(work: Callable[[], object]) -> float:
    time.sleep(1.5)  # Pages that were just freed are cheaper to get again, which would favour whichever comes second.
    start = time.perf_counter()
    _result = work()
    return time.perf_counter() - start


@torch.inference_mode()
def main(comfyui: str) -> None:
    sys.path[:0] = [comfyui, str(Path(__file__).parents[1] / "bindings")]
    import_module("comfy.cli_args").args.cpu = True
    adapter = import_module("comfy.weight_adapter").LoRAAdapter
    parts, merging, library = (import_module(f"comfyui.{name}") for name in ("parts", "merging", "library"))
    host = import_module("comfyui.host").ComfyHost()

    block = {name: (torch.randn(shape) / 50).bfloat16() for name, shape in SHAPES.items()}
    weights = {f"blocks.{number}.{name}.weight": block[name] for number in range(BLOCKS) for name in SHAPES}
    factors = {key: (torch.randn(len(w), RANK) / 50, torch.randn(RANK, w.shape[1]) / 50) for key, w in weights.items()}
    warm = torch.zeros(max(weight.numel() for weight in weights.values()))

    def convert(with_lora: bool) -> object:
        part = parts.Part("", Path(), dict(weights), {})
        for key, (up, down) in factors.items() if with_lora else ():
            part.patches[key] = [parts.Patch("", 0.8, adapter(set(), (up, down, 32.0, None, None, None)))]
        options = {"recipe": "all-linear", "format": "int8-convrot", "target": "none"}
        merge = merging.Merger(part, host).prepare(weights)
        library.loadquant.quantize_state_dict(part.tensors, merge=merge, **options)
        return part

    def multiply(into_warm: bool) -> None:
        for key, (up, down) in factors.items():
            torch.mm(up, down, out=warm[: weights[key].numel()].view(weights[key].shape) if into_warm else None)

    works = [lambda: convert(True), lambda: convert(False), lambda: multiply(False), lambda: multiply(True)]
    rounds = [[seconds(work) / BLOCKS for work in works] for _ in range(ROUNDS)]
    merged, plain, fresh, reused = map(statistics.median, zip(*rounds))
    print(f"Seconds a block: {plain:.2f} to convert, and {merged - plain:.2f} more to merge a rank-{RANK} LoRA.")
    print(f"That is {(merged - plain) / fresh:.2f} times `up @ down` ({fresh:.2f} s),")
    print(f"and {(merged - plain) / reused:.2f} times the same matmuls into one warm buffer ({reused:.2f} s).")


if __name__ == "__main__":
    main(*sys.argv[1:])
