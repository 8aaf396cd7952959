"""A download that was given its full size in advance, and then stopped, is not taken for a model."""

from functools import partial

import pytest
import torch
from checkpoints import packed, read_header, save_shards
from real_ggml import our_blocks, write_gguf
from refusals import assert_mentions, refused
from tensors import random_weight

import loadquant
from loadquant import ErrorCode

ROWS, WIDTH, BLOCKS = 64, 256, 20
ROW_BYTES = 2 * WIDTH
LAYER_BYTES = ROWS * ROW_BYTES
FP8 = {"recipe": "all-linear", "format": "fp8"}


def key(block):
    return f"blocks.{block}.fc.weight"


@pytest.fixture
def state():
    return {key(block): random_weight(ROWS, WIDTH, seed=block) for block in range(BLOCKS)}


def write(path, state):
    path.write_bytes(packed(state))
    return path


def erase(path, start, length=None):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(path.stat().st_size - start if length is None else length))


def faults_of(path):
    return [(fault["name"], fault["code"]) for fault in loadquant.inspect(path)["faults"]]


# The block in which the zeros start, how far into it, and how many there are.
GAPS = {
    "second half": (10, 5 * ROW_BYTES + 100, None),
    "from the start of a row": (16, 5 * ROW_BYTES, None),
    "from the start of a tensor": (10, 0, None),
    "the last rows": (19, 50 * ROW_BYTES + 100, None),
    "one of several connections": (4, 5 * ROW_BYTES + 100, LAYER_BYTES),
}


@pytest.mark.parametrize("gap", GAPS)
def test_safetensors(tmp_path, state, gap):
    (block, offset, length), source = GAPS[gap], write(tmp_path / "in.safetensors", state)
    erase(source, read_header(source)[0] + block * LAYER_BYTES + offset, length)
    with refused(ErrorCode.INVALID_FILE, source, tensor=key(block)):
        loadquant.convert(source, tmp_path / "out.safetensors", recipe="all-linear", format="fp8")
    assert list(tmp_path.iterdir()) == [source]
    with refused(ErrorCode.INVALID_FILE, source, tensor=key(block)):
        loadquant.model_files(source)
    assert faults_of(source) == [(key(block), "incomplete-file")]


def test_gguf(tmp_path, state):
    blocks = {name: ("q8_0", our_blocks("q8_0", weight)) for name, weight in state.items()}
    source = write_gguf(tmp_path / "in.gguf", blocks)
    erase(source, source.stat().st_size // 2)
    convert = partial(loadquant.convert, output=tmp_path / "out.safetensors", format="bf16")
    for use in loadquant.read_gguf, loadquant.model_files, convert:
        with refused(ErrorCode.INVALID_FILE, source, tensor=key(9)):
            use(source)
    assert faults_of(source) == [(key(9), "incomplete-file")]


def test_the_shard_is_named(tmp_path, state):
    layers = list(state.items())
    save_shards(tmp_path, [dict(layers[:10]), dict(layers[10:])])
    shard = tmp_path / "model-00002-of-00002.safetensors"
    erase(shard, shard.stat().st_size - LAYER_BYTES - 10_000)
    with refused(ErrorCode.INVALID_FILE, shard, tensor=key(18)):
        loadquant.model_files(tmp_path)
    assert_mentions(loadquant.inspect(tmp_path)["faults"][0]["message"], shard)


def test_a_small_gap_in_a_large_file(tmp_path):
    # Only a file over 64 MiB is sampled more closely by a call that reads all of it.
    source = write(tmp_path / "in.safetensors", {key(0): random_weight(ROWS, WIDTH).repeat(3072, 1)})
    erase(source, read_header(source)[0] + (3 << 20) + 10_100, 300_000)
    assert faults_of(source) == [(key(0), "incomplete-file")]
    assert loadquant.plan(source, **FP8).converted == 1
    with refused(ErrorCode.INVALID_FILE, source, tensor=key(0)):
        loadquant.convert(source, tmp_path / "out.safetensors", **FP8)
    assert list(tmp_path.iterdir()) == [source]
    erase(source, read_header(source)[0] + (4 << 20) + 10_100, 500_000)
    with refused(ErrorCode.INVALID_FILE, source, tensor=key(0)):
        loadquant.model_files(source)


def test_allow_inaccurate_accepts_a_model_whose_last_blocks_are_zero(tmp_path, state):
    source = write(
        tmp_path / "in.safetensors",
        state | {key(block): torch.zeros(ROWS, WIDTH).bfloat16() for block in range(12, 20)},
    )
    for use in loadquant.plan, partial(loadquant.convert, output=tmp_path / "out.safetensors"):
        with refused(ErrorCode.INVALID_FILE, "allow_inaccurate", tensor=key(12)):
            use(source, **FP8)
        report = use(source, allow_inaccurate=True, **FP8)
        assert (report.converted, report.warning_codes[0]) == (BLOCKS, "incomplete-file")


# The blocks that have zeros, and where.
REAL_ZEROS = {
    "the last layers": (range(14, 20), (...,)),
    "every other layer": (range(1, 20, 2), (...,)),
    "rows of padding": ([5, 19], (slice(20, None),)),
    "columns of padding": (range(20), (..., slice(100, None))),
}


@pytest.mark.parametrize("zeros", REAL_ZEROS)
def test_the_zeros_of_real_models_pass(tmp_path, state, zeros):
    blocks, where = REAL_ZEROS[zeros]
    for block in blocks:
        state[key(block)][where] = 0
    state[key(5)][20:] = state[key(6)][:] = 0
    source = write(tmp_path / "in.safetensors", state)
    assert loadquant.plan(source, recipe="all-linear", format="fp8").converted == BLOCKS
    assert faults_of(source) == []


def test_the_many_small_zero_layers_of_an_untrained_controlnet_pass(tmp_path, state):
    state |= {f"zero_convs.{number}.weight": torch.zeros(32, 32, 1, 1) for number in range(13)}
    assert faults_of(write(tmp_path / "in.safetensors", state)) == []
