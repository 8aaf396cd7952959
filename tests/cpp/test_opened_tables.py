"""`Table::open` and `Table::weights`, on files that other programs have written."""

import json
from pathlib import Path

import pytest
import real_ggml
import torch
from checkpoints import save
from made_up_profiles import profile_for
from real_ggml import Type, empty_blocks, our_blocks, write_gguf
from safetensors.torch import load_file
from tensors import random_weight
from toolchain import CXX, WARNINGS, attempt, run, shared

import loadquant

pytestmark = pytest.mark.integration
WEIGHT = random_weight(24, 256)


@pytest.fixture(scope="module")
def program(root, library, tmp_path_factory):
    path, source = tmp_path_factory.mktemp("weights") / "list", Path(__file__).with_name("list_weights.cpp")
    run(CXX, "-std=c++17", *WARNINGS, "-I", root / "include", source, "-o", path, *shared(library))
    return path


def opened(program, path, **options):
    """Each weight's format, ggml type, sum of bytes and shape; and the metadata."""
    rows = [line.split("\t") for line in run(program, path, *[json.dumps(options)] * bool(options)).splitlines()]
    weights = {row[1]: (row[2], *map(int, row[3:])) for row in rows if row[0] == "weight"}
    return weights, {row[1]: row[2] for row in rows if row[0] == "metadata"}


def byte_sum(tensor):
    return int(tensor.view(torch.uint8).sum())


def test_a_gguf_file_whole_and_split(program, tmp_path):
    values = {"own.count": 7, "own.half": 0.5, "own.flag": True, "own.words": ["a", 'ü"'], "own.numbers": [1, -2]}

    def describe(writer):
        adders = [writer.add_uint64, writer.add_float32, writer.add_bool, writer.add_array, writer.add_array]
        for add, pair in zip(adders, values.items()):
            add(*pair)

    blocks, ids = our_blocks("q4_k", WEIGHT), torch.arange(5).int()
    tensors = {"a.weight": WEIGHT, "b.weight": ("q4_k", blocks), "ids": ids}
    tensors["c.weight"] = "iq2_xxs", empty_blocks("iq2_xxs", (2, 3, 256))
    path = write_gguf(tmp_path / "whole.gguf", tensors, "own", describe)
    weights, metadata = opened(program, path)
    assert weights == {
        "a.weight": ("bf16", Type.BF16, byte_sum(WEIGHT), 24, 256),
        "b.weight": ("q4_k", Type.Q4_K, byte_sum(blocks), 24, 256),
        "ids": ("", Type.I32, 10, 5),
        "c.weight": ("iq2_xxs", Type.IQ2_XXS, 0, 2, 3, 256),
    }
    assert {key: json.loads(metadata[key]) for key in values} == values and metadata["general.architecture"] == "own"

    real_ggml.require(real_ggml.PROGRAMS / "llama-gguf-split")
    real_ggml.llama("gguf-split", "--split-max-tensors", 2, path, tmp_path / "part")
    last = tmp_path / "part-00002-of-00002.gguf"
    assert opened(program, last) == (weights, metadata)
    converted = {"a.weight": ("q8_0", Type.Q8_0, byte_sum(our_blocks("q8_0", WEIGHT)), 24, 256)}
    assert opened(program, last, recipe="all-linear", format="q8_0")[0] == weights | converted


def test_any_shard_opens_the_whole_model(program, tmp_path):
    save(tmp_path / "m-00001-of-00002.safetensors", {"a.weight": WEIGHT, "empty": torch.zeros(0)})
    save(tmp_path / "m-00002-of-00002.safetensors", {"norm.scale": WEIGHT[0].half()})
    assert opened(program, tmp_path / "m-00002-of-00002.safetensors")[0] == {
        "a.weight": ("bf16", Type.BF16, byte_sum(WEIGHT), 24, 256),
        "empty": ("f32", Type.F32, 0, 0),
        "norm.scale": ("f16", Type.F16, byte_sum(WEIGHT[0].half()), 256),
    }


def test_a_folders_config_explains_its_weights(program, tmp_path):
    key, source, out = "model.layers.0.mlp.down_proj.weight", tmp_path / "source", tmp_path / "out"
    source.mkdir()
    save(source / "model.safetensors", {key: WEIGHT})
    (source / "config.json").write_text('{"model_type": "llama"}')
    loadquant.convert(source, out, format="mxfp4", engine="vllm")
    # Other tools do not write our metadata.
    state = {name: tensor.clone() for name, tensor in load_file(out / "model.safetensors").items()}
    save(out / "model.safetensors", state)
    assert opened(program, out)[0] == {key: ("mxfp4", -1, byte_sum(state[f"{key}_packed"]), 24, 256)}
    format, _, _, *shape = opened(program, out, format="f32")[0][key]
    assert (format, shape) == ("f32", [24, 256])
    # The config follows the table through its conversions.
    printed = run(program, out, '{"format": "f32"}', '{"format": "w4a16", "engine": "vllm"}')
    assert [line.split("\t")[1:3] for line in printed.splitlines() if line.startswith("weight")] == [[key, "w4a16"]]


def test_an_svdquant_layer_is_one_weight(program, tmp_path):
    state = {"a.weight": random_weight(256, 256)}
    options = {"recipe": "all-linear", "format": "svdquant", "profile": str(profile_for(tmp_path / "profile", state))}
    save(path := tmp_path / "model.safetensors", state)
    loadquant.quantize_state_dict(state, **options)
    assert opened(program, path, **options)[0] == {"a.weight": ("svdquant", -1, byte_sum(state["a.weight"]), 256, 256)}


def test_a_bad_file_is_named(program, tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(b"\x40" + bytes(7) + b"{")
    for name, code in [("cut.safetensors", "INVALID_FILE"), ("absent.gguf", "IO")]:
        done = attempt(program, tmp_path / name)
        assert done.returncode == loadquant.ErrorCode[code] and name in done.stderr
