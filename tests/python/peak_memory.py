"""Converts BLOCKS real-size MiniMax-H3 blocks, and prints the bytes that it took. It needs a process of its own."""

import json
import re
import sys
from pathlib import Path

import manifests
import torch
from tensors import random_weight

import loadquant


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


def main(blocks):
    layout = manifests.load("minimax_h3").tensors
    baseline = status_bytes("VmRSS")
    state = {
        # One random row, repeated: quick to make, and every page is resident.
        name: torch.empty(shape, dtype=manifests.DTYPES[dtype]).copy_(random_weight(shape[-1]))
        for name, (dtype, shape) in layout.items()
        if name.startswith("blocks.") and int(name.split(".")[1]) < blocks
    }
    input_bytes = sum(tensor.nbytes for tensor in state.values())
    report = loadquant.quantize_state_dict(state, recipe="minimax-h3", target="sm_120", keep_first=0, keep_last=0)
    peak = status_bytes("VmHWM") - baseline
    weights = [name.removesuffix("_scale") for name in state if name.endswith(".weight_scale")]
    largest = max(state[name].nbytes + state[f"{name}_scale"].nbytes for name in weights)
    print(json.dumps({"converted": report.converted, "input": input_bytes, "largest_output": largest, "peak": peak}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
