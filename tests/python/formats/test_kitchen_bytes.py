"""The bytes are those that comfy-kitchen writes."""

from itertools import product

import kitchen
import pytest
import torch
from sweeps import sampled
from tensors import SOURCE_DTYPES, assert_same_bytes, assert_same_state, quantized, random_weight

import loadquant

FORMATS = ["mxfp8", "nvfp4", "fp8"]
every_format = pytest.mark.parametrize("format", FORMATS)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("format", "dtype"),
    sampled(product(FORMATS, SOURCE_DTYPES), [("mxfp8", torch.bfloat16), ("fp8", torch.float16)]),
    ids=str,
)
def test_real_weights(real_weights, format, dtype):
    sources = {name: weight.to(dtype) for name, weight in real_weights.items()}
    state = dict(sources)
    report = loadquant.quantize_state_dict(state, recipe="all-linear", format=format, scales="absmax")
    assert report.converted == len(sources) == 14
    for name, source in sources.items():
        kitchen.assert_layer_matches(state, name.removesuffix(".weight"), source, format)


@pytest.mark.parametrize(
    ("format", "dtype"), sampled(product(FORMATS, SOURCE_DTYPES), list(zip(FORMATS, SOURCE_DTYPES))), ids=str
)
def test_ragged_shapes(format, dtype):
    # On either side of the row padding (16, 32), the scale tile (128 rows, 4 blocks) and a vector.
    for rows in (1, 15, 17, 33, 127, 128, 129, 300):
        for width in (32, 96, 160, 544):
            source = random_weight(rows, width, dtype=dtype, seed=rows + width)
            kitchen.assert_layer_matches(quantized(source, format, scales="absmax"), "layer", source, format)


@every_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_in_the_range_of_weights(format, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    magnitudes = values.float().abs()
    values = torch.where((magnitudes >= 2.0**-30) & (magnitudes <= 2.0**15), values, 0)
    shuffled = values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0))]
    source = torch.cat([values, shuffled]).reshape(-1, 256)
    kitchen.assert_layer_matches(quantized(source, format, scales="absmax"), "layer", source, format)


@every_format
def test_thread_count_changes_no_byte(format):
    source = random_weight(1500, 1056)
    alone = quantized(source, format, threads=1)
    for threads in (2, 7):
        assert_same_state(quantized(source, format, threads=threads), alone)


@every_format
def test_dequantize_agrees_with_comfy_kitchen(format):
    state = kitchen.encode("layer", random_weight(33, 160), format)
    expected = kitchen.decode(state, "layer").bfloat16()
    loadquant.dequantize_state_dict(state, dtype="bf16")
    assert list(state) == ["layer.weight"]
    assert_same_bytes(state["layer.weight"], expected)
