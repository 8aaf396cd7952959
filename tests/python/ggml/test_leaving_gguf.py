"""No tensor reaches a safetensors file as ggml's blocks, whatever its shape."""

import pytest
import torch
from real_ggml import empty_blocks, numpy_dequantize, our_blocks, write_gguf
from refusals import refused
from safetensors.torch import load_file
from tensors import random_weight

import loadquant
from loadquant import ErrorCode

WEIGHT = random_weight(24, 256)
BLOCKS = our_blocks("q8_0", WEIGHT)
OTHERS = {"norm.weight": BLOCKS[0], "table": BLOCKS.reshape(4, 6, -1), "conv.weight": BLOCKS.reshape(4, 3, 2, -1)}


@pytest.mark.parametrize("options", [{"format": "int8-convrot"}, {"format": "fp8", "budget": "1GB"}])
def test_what_is_no_matrix_is_decoded(tmp_path, options):
    tensors = {key: ("q8_0", blocks) for key, blocks in (OTHERS | {"layer.weight": BLOCKS}).items()}
    source, out = write_gguf(tmp_path / "in.gguf", tensors), tmp_path / "out.safetensors"
    report = loadquant.convert(source, out, recipe="all-linear", **options)
    state = load_file(out)
    for key, blocks in OTHERS.items():
        assert torch.equal(state[key], numpy_dequantize("q8_0", blocks).bfloat16())
    assert report.bytes_after == sum(tensor.nbytes for tensor in state.values())
    assert loadquant.inspect(out, against=source)["faults"] == []


def test_a_vector_that_cannot_be_decoded_is_refused(tmp_path):
    tensors = {"layer.weight": WEIGHT, "norm.weight": ("iq1_s", empty_blocks("iq1_s", (256,)))}
    with refused(ErrorCode.UNSUPPORTED, tensor="norm.weight"):
        loadquant.plan(write_gguf(tmp_path / "in.gguf", tensors), recipe="all-linear", format="int8")
