"""Files that users wrote with the first release still open."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from node_package import node_module
from safetensors import safe_open
from safetensors.torch import load_file
from tensors import random_weight

import loadquant

cache = node_module("cache")

FROZEN = Path(__file__).parents[2] / "abi" / "v1"
CACHE_KEY = "0123456789abcdef" * 2


def marker(state, layer):
    return json.loads(bytes(state[f"{layer}.comfy_quant"].tolist()))


def recipe_model():
    shapes = {"patch.weight": (16, 16), "head.weight": (16, 16), "norm": (16,), "conv.weight": (4, 4, 3, 3)}
    for block in range(3):
        shapes |= {f"blocks.{block}.{name}.weight": (16, 16) for name in ["fc", "gate"]}
        shapes |= {f"blocks.{block}.thin.weight": (4, 16), f"blocks.{block}.bank": (2, 16, 16)}
    state = {name: random_weight(*shape) for name, shape in shapes.items()}
    earlier = {"earlier.weight": random_weight(16, 16)}
    loadquant.quantize_state_dict(earlier, recipe="all-linear", format="int8")
    return state | earlier


def test_a_recipe_with_every_key_means_the_same(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    state, metadata = recipe_model(), {}
    amax = state["blocks.1.fc.weight"].abs().max().item()
    loadquant.quantize_state_dict(state, recipe=str(FROZEN / "recipe.json"), folder=str(tmp_path), metadata=metadata)
    converted = {name for name, tensor in state.items() if tensor.dtype == torch.float8_e4m3fn}
    assert converted == {"blocks.1.fc.weight", "blocks.1.bank", "conv.weight", "earlier.weight"}
    assert state["blocks.1.fc.weight_scale"].item() == amax / 256
    assert marker(state, "blocks.1.fc")["full_precision_matrix_mult"]
    assert "head.weight" not in state and state["norm.weight"].dtype == torch.float16
    assert bytes(state["notes"].tolist()) == b"hello" and metadata == {"made_by": "frozen"}


def test_that_recipe_still_forbids():
    state = recipe_model() | {"fc.lora_up.weight": random_weight(16, 2)}
    with pytest.raises(loadquant.LoadquantError, match="merge the LoRA first"):  # The text is in the recipe.
        loadquant.quantize_state_dict(state, recipe=str(FROZEN / "recipe.json"))


def test_a_cache_entry_is_found_and_decodes(tmp_path):
    entry = cache.Cache(shutil.copytree(FROZEN / "cache", tmp_path / "cache"), 1 << 20).lookup(CACHE_KEY)
    with safe_open(entry, "pt") as file:
        assert file.metadata() == {"made_by": "frozen"}
    state = load_file(entry)
    loadquant.dequantize_state_dict(state)
    assert {name: tensor.tolist() for name, tensor in state.items()} == {"fc.weight": [[896, -2], [4, 0]]}
