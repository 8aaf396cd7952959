"""SVDQuant layers in a torch module."""

import copy
import pickle

import kitchen
import pytest
import torch
from made_up_profiles import uneven_inputs
from tensors import assert_same_state, decisions, random_weight, relative_error
from two_paths import read, save

import loadquant
from loadquant._torch import _svdquant

WIDTH = 256
INPUTS = uneven_inputs(WIDTH, seed=1)[:64]
OPTIONS = {"recipe": "all-linear", "target": "none", "format": "svdquant"}


@pytest.fixture(scope="module")
@torch.no_grad()
def layers():
    """The original layer, a model with the quantized one, and that layer as a state dict."""
    model = torch.nn.ModuleDict({"layer": torch.nn.Linear(WIDTH, 130)})
    model.layer.weight.copy_(random_weight(130, WIDTH))
    with loadquant.record(model) as profile:
        model.layer(uneven_inputs(WIDTH))
    original, state = copy.deepcopy(model.layer), model.state_dict()
    loadquant.quantize_state_dict(state, profile=profile, **OPTIONS)
    loadquant.quantize_model(model, profile=profile, **OPTIONS)
    return original, model, state


@torch.no_grad()
def test_the_output_is_comfy_kitchens(layers):
    original, model, state = layers
    expected = torch.nn.functional.linear(INPUTS, kitchen.svdquant_tensor(state, "layer"), original.bias)
    assert relative_error(model.layer(INPUTS), expected) < 1e-5 < relative_error(expected, original(INPUTS)) < 0.04
    assert relative_error(model.layer.weight.clone(), kitchen.decode(state, "layer")) < 1e-6
    for inputs in (INPUTS[0], INPUTS[:0], INPUTS.view(2, 4, 8, WIDTH), INPUTS.T.contiguous().T, 0 * INPUTS):
        output, exact = model.layer(inputs), original(inputs)
        assert output.shape == exact.shape and (output - exact).norm() <= 0.05 * exact.norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@torch.no_grad()
def test_16_bit_models(layers, dtype):
    original, model, _ = layers
    layer = copy.deepcopy(model.layer).to(dtype)
    output = layer(INPUTS.to(dtype))
    assert output.dtype == dtype and relative_error(output, original(INPUTS)) < 0.04
    assert layer((60000 * torch.eye(WIDTH)).to(dtype)).isfinite().all()
    with torch.autocast("cpu", dtype):
        assert relative_error(model.layer(INPUTS), original(INPUTS)) < 0.04


def test_copies_compilation_and_gradients(layers):
    layer, inputs = layers[1].layer, INPUTS.clone().requires_grad_()
    for other in (pickle.loads(pickle.dumps(layer)), torch.compile(layer, backend="aot_eager", fullgraph=True)):
        assert torch.equal(other(INPUTS), layer(INPUTS))
    layer(inputs).sum().backward()
    assert relative_error(inputs.grad[0], layer.weight.sum(0)) < 1e-5


def test_a_saved_module_is_decoded_and_stays_in_svdquant_only_on_request(layers, tmp_path):
    model = layers[1]
    saved = save(model.state_dict(), tmp_path / "saved.safetensors")
    loadquant.convert(saved, tmp_path / "floats.safetensors", format="f32")
    assert relative_error(read(tmp_path / "floats.safetensors")[0]["layer.weight"], model.layer.weight.clone()) < 1e-6
    for name, options in {"stock": {}, "int8": {"format": "int8"}, "nodes": {"format": "svdquant"}}.items():
        report = loadquant.convert(saved, tmp_path / name, recipe="all-linear", target="sm_86", **options)
        state, _ = read(tmp_path / name)
        assert (
            ("layer.weight_proj_up" in state) == ("needs-loadquant-nodes" in report.warning_codes) == (name == "nodes")
        )
    assert_same_state(state, layers[2])


@torch.no_grad()
def test_layers_that_share_a_weight_are_not_quantized():
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(3)))
    model[1].weight = model[0].weight
    with loadquant.record(model) as profile:
        model(INPUTS)
    rows = decisions(loadquant.quantize_model(model, profile=profile, **OPTIONS))
    assert [name for name, row in rows.items() if row["format"]] == ["2.weight"]


def test_rounding_again_keeps_unchanged_codes_and_preserves_a_small_change(layers):
    state = layers[2]
    parts = {"codes": state["layer.weight"], **{name: state[f"layer.weight_{name}"] for name in _svdquant.FIELDS}}
    weight = _svdquant.dequantize(parts, torch.float32)
    again = _svdquant.round_again(weight, parts, None)
    assert all(torch.equal(again[name], part) for name, part in parts.items())
    for size, limit in (0.01, 0.25), (3, 0.02):
        change = size * random_weight(130, WIDTH, dtype=torch.float32, seed=1)
        result = _svdquant.dequantize(_svdquant.round_again(weight + change, parts, 7), torch.float32)
        assert abs(((result - weight) * change).sum() / change.square().sum() - 1) < limit
