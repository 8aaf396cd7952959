"""ggml's types, judged by ggml's own encoders and decoders."""

import pytest
import real_ggml
import torch
from real_ggml import DECODED, WRITTEN, dequantize, our_blocks, quantize, random_blocks, squared_error
from tensors import random_weight

import loadquant

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def ggml_is_there():
    real_ggml.require(real_ggml.LIBRARY)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("format", WRITTEN)
def test_the_error_on_real_weights_is_no_higher_than_ggmls(real_weights, format, is_weighted):
    weights = [weight[:96].bfloat16() for weight in real_weights.values() if weight.shape[1] % 256 == 0]
    assert len(weights) == 8
    for weight in weights:
        importance = random_weight(weight.shape[1], dtype=torch.float32, scale=1.5).exp() if is_weighted else None
        both = our_blocks(format, weight, importance), quantize(format, weight.float(), importance)
        ours, theirs = (squared_error(format, blocks, weight, importance) for blocks in both)
        assert ours < theirs


def awkward_rows():
    noise = random_weight(16, 512, dtype=torch.float32, scale=1)
    spike = noise.clone()
    spike[:, ::100] *= 300
    ternary, sparse = noise.round().clamp(-1, 1), noise * (noise.abs() > 2)
    signed = {"positive": noise.abs(), "negative": -noise.abs(), "near one": 1 + noise / 50}
    constant = {"zeros": noise * 0, "ones": noise * 0 + 1, "minus ones": noise * 0 - 1}
    scaled = {"tiny": noise * 1e-5, "vanishing": noise * 1e-38, "huge": noise * 1.4e4}
    return {"spike": spike, "ternary": ternary, "sparse": sparse, **signed, **constant, **scaled}


@pytest.mark.parametrize("name", awkward_rows())
@pytest.mark.parametrize("format", WRITTEN)
def test_awkward_values_fare_about_as_in_ggml(format, name):
    weight = awkward_rows()[name]
    one_column, one_run = torch.zeros(512), torch.zeros(512)
    one_column[7], one_run[32:64] = 1e30, 1e-30
    for importance in [None, torch.zeros(512), one_column, one_run]:
        # Whatever is said to matter, nothing else may be lost.
        assert dequantize(format, our_blocks(format, weight, importance)).isfinite().all()
    ours, theirs = (
        squared_error(format, blocks, weight) for blocks in (our_blocks(format, weight), quantize(format, weight))
    )
    # Where ggml is nearly exact, as on constant rows, the rounding of an F16 scale is all that is left.
    factor = 1.35 if (format, name) == ("q4_k", "near one") else 1.05
    assert ours <= factor * theirs + 1e-6 * float(weight.double().square().sum())


def test_q2_k_holds_ternary_weights_under_an_imatrix():
    weight, importance = awkward_rows()["ternary"], random_weight(512, dtype=torch.float32, scale=1).exp()
    assert squared_error("q2_k", our_blocks("q2_k", weight, importance), weight) < 1e-3 * float(weight.square().sum())


@pytest.mark.parametrize("name", DECODED)
def test_any_bytes_decode_as_in_ggml(name):
    blocks = random_blocks(name, (3, 100, 768), dequantize)
    state = {"layer.weight": blocks}
    loadquant.dequantize_state_dict(state, "f32", metadata={"loadquant.ggml.layer.weight": name})
    assert torch.equal(state["layer.weight"], dequantize(name, blocks))
