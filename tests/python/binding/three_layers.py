"""The small state dict that the tests of the binding share."""

import torch
from tensors import random_weight, raw_bytes

import loadquant

OPTIONS = {"recipe": "all-linear", "format": "mxfp8", "target": "sm_120"}
FIRST, LAST = "blocks.0.proj.weight", "blocks.2.proj.weight"


def model(dtype=torch.bfloat16):
    return {f"blocks.{block}.proj.weight": random_weight(128, 128, dtype=dtype, seed=block) for block in range(3)}


def quantized(state, **options):
    assert loadquant.quantize_state_dict(state, **OPTIONS | options).converted > 0
    return state


def as_bytes(state):
    return {
        name: (raw_bytes(value).numpy() if torch.is_tensor(value) else value).tobytes() for name, value in state.items()
    }
