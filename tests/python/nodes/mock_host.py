"""A mock of the few things that the nodes' logic asks of ComfyUI, and a small model to load through it."""

import logging
from collections import Counter

import made_up_timings
import torch
from node_package import node_module
from safetensors import safe_open
from safetensors.torch import load_file

import loadquant

parts = node_module("parts")


def machine_with(timings, weight_memory=1 << 34):
    return node_module("machine").Machine("a made-up card", torch.bfloat16, timings, weight_memory)


BLACKWELL = machine_with(made_up_timings.BLACKWELL)
FIRST, SECOND, NORM = "blocks.0.fc.weight", "blocks.1.fc.weight", "blocks.0.norm.weight"


class Host:
    """A patch's change is a tensor to add. Like ComfyUI, it writes in place and only logs a mismatch."""

    def __init__(self, folder, machine=BLACKWELL):
        self.folder, self.machine = folder, lambda on_cpu: machine

    def device(self, on_cpu):
        return torch.device("cpu")

    def factors(self, patch):
        return patch.change if isinstance(patch.change, parts.Factors) else None

    def cache_folder(self):
        return self.folder / "cache"

    def name_of(self, path):
        return path.name

    def read(self, path):
        with safe_open(path, "pt") as file:
            return load_file(path), file.metadata() or {}

    def progress_bar(self):
        return lambda *_: self.check_interrupt()

    def check_interrupt(self):
        pass

    def apply(self, patch, weight, key):
        target = weight.narrow(*patch.offset) if patch.offset else weight
        if target.shape == patch.change.shape:
            target += patch.strength * patch.change
        else:
            logging.warning("shape mismatch")
        return weight

    def resizes(self, patch, weight, key):
        return False

    def round_to(self, weight, dtype, key):
        return weight.to(dtype)


def noise(*shape, seed=0, scale=0.02):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) * scale


def weights():
    tensors = {FIRST: noise(256, 256, seed=1), SECOND: noise(256, 256, seed=2), NORM: noise(256, seed=3)}
    return {key: tensor.bfloat16() for key, tensor in tensors.items()}


def quantized(tensors, format):
    loadquant.quantize_state_dict(tensors, format=format, target="none")
    return tensors


def stored_formats(tensors):
    """The number of layers in each format, of those that have a marker."""
    layers = loadquant.plan(tensors, format="bf16").layers
    return Counter(
        layer["source_format"] for layer in layers if layer["name"].replace(".weight", parts.MARKER) in tensors
    )


def patched(changes, strength=1.0):
    return {"patches": {key: [parts.Patch("style", strength, change)] for key, change in changes.items()}}
