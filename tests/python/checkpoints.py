"""Small models on disk, and the command that reads them."""

import json
import math
import os
import struct
import subprocess

import torch
from safetensors.torch import save_file
from tensors import random_weight, raw_bytes

FP8 = ["--format", "fp8"]
LAYERS = [f"blocks.{block}.mlp" for block in range(3)]
DTYPE_NAMES = {torch.bfloat16: "BF16", torch.float32: "F32", torch.uint8: "U8"}


def small_model():
    """Three layers that the generic recipe takes, and a norm that it leaves."""
    weights = {f"{layer}.weight": random_weight(256, 256, seed=seed) for seed, layer in enumerate(LAYERS)}
    return weights | {"norm.weight": random_weight(256, dtype=torch.float32)}


def save(path, state=None, metadata=None):
    save_file(small_model() if state is None else state, path, metadata)
    return path


def save_shards(folder, states):
    """Writes a shard for each state dict, and returns the path of their index."""
    folder.mkdir(exist_ok=True)
    weight_map = {}
    for number, state in enumerate(states, 1):
        shard = save(folder / f"model-{number:05}-of-{len(states):05}.safetensors", state)
        weight_map |= dict.fromkeys(state, shard.name)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))
    return index


def framed(header):
    """The start of a safetensors file, from its header as a dict or as text."""
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return struct.pack("<Q", len(text)) + text


def packed(state):
    """A file's bytes with the tensors in the dict's order, aligned or not."""
    header, data = {}, b""
    for name, tensor in state.items():
        offsets = [len(data), len(data) + tensor.nbytes]
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        data += raw_bytes(tensor).numpy().tobytes()
    return framed(header) + data


def save_zeros(path, shapes):
    """A sparse file of BF16 zeros."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    os.truncate(path, path.write_bytes(framed(header)) + end)
    return path


def read_header(path):
    """Where the data starts, and the header."""
    with open(path, "rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        return 8 + length, json.loads(file.read(length))


def snapshot(folder):
    """Everything under a folder, hidden or not, with each file's bytes."""
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def command_line(*arguments):
    return [os.path.abspath(os.environ["LOADQUANT_COMMAND"]), *map(str, arguments)]


def run(*arguments, status=0, **options):
    done = subprocess.run(command_line(*arguments), capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def answer(*arguments, status=0):
    return json.loads(run(*arguments, "--json", status=status).stdout)


def refusal(*arguments, status=1, **options):
    """The standard error of a command that must fail."""
    done = run(*arguments, status=status, **options)
    assert done.stdout == "" and done.stderr != "", done
    return done.stderr
