"""A profile's largest activations give the scales of the inputs."""

import kitchen
import pytest
import torch
from made_up_profiles import inputs_for, output_error, write_profile
from tensors import chosen, quantized, random_weight
from two_paths import assert_any_stop_can_be_resumed, convert_both_ways

import loadquant

WEIGHT, INPUTS = random_weight(64, 128), 100 * inputs_for(128)
LAYERS = [f"model.layers.0.{name}.weight" for name in ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", "fc")]
MODEL = {key: random_weight(128, 128, seed=seed) for seed, key in enumerate(LAYERS)}
ENGINE = {"recipe": "all-linear", "target": "none", "dialect": "compressed-tensors"}


@pytest.fixture
def profile(tmp_path):
    return write_profile(tmp_path / "profile.safetensors", dict.fromkeys(["layer.weight"], INPUTS))


@pytest.fixture
def of_model(tmp_path):
    return lambda keys=LAYERS: write_profile(tmp_path / "profile.safetensors", dict.fromkeys(keys, INPUTS))


@pytest.mark.parametrize(("dialect", "name"), [("comfy", "input_scale"), ("comfy-legacy", "scale_input")])
def test_fp8_clips_nothing(profile, dialect, name):
    options = {"recipe": "all-linear", "format": "fp8", "dialect": dialect, "target": "sm_89"}
    state, report = convert_both_ways({"layer.weight": WEIGHT}, profile=profile, **options)
    other_inputs = 100 * inputs_for(128, seed=1)
    assert other_inputs.abs().max() > 448
    assert 448 / 8 < (other_inputs / state[f"layer.{name}"]).abs().max() < 448 / 2
    assert not any("clips" in warning for warning in report.warnings)
    assert any("clips" in warning for warning in loadquant.plan({"layer.weight": WEIGHT}, **options).warnings)


def test_it_replaces_the_sources_scale_and_other_formats_get_none(profile):
    state = {"layer.weight": WEIGHT, "layer.input_scale": torch.tensor(1e-3)}
    loadquant.quantize_state_dict(state, recipe="all-linear", format="fp8", profile=profile)
    assert state["layer.input_scale"] == quantized(WEIGHT, "fp8", profile=profile)["layer.input_scale"]
    for format in set(kitchen.ALL_FORMATS) - {"fp8"}:
        assert "layer.input_scale" not in quantized(WEIGHT, format, profile=profile)


def test_an_fp8_layer_gains_a_scale_and_keeps_its_values(profile):
    state = quantized(WEIGHT, "fp8")
    before = kitchen.decode(state, "layer")
    for expected in (1, 0):
        report = loadquant.quantize_state_dict(
            state, recipe="all-linear", format="fp8", requantize=True, profile=profile
        )
        assert report.converted == expected and "layer.input_scale" in state
    torch.testing.assert_close(kitchen.decode(state, "layer"), before)


@pytest.mark.parametrize(("format", "algorithm", "top"), [("fp8", "FP8", 448), ("nvfp4", "NVFP4", 448 * 6)])
def test_modelopt(profile, format, algorithm, top):
    options = ENGINE | {"dialect": "modelopt", "format": format, "quantize_activations": True}
    state, report = convert_both_ways({"layer.weight": WEIGHT}, profile=profile, **options)
    assert report.config["quant_algo"] == algorithm and "weight-only" not in str(report)
    assert state["layer.input_scale"].shape == ()
    assert state["layer.input_scale"] * top == pytest.approx(4 * INPUTS.abs().max())
    loadquant.dequantize_state_dict(state, source_config=report.config)
    assert list(state) == ["layer.weight"] and output_error(state["layer.weight"], WEIGHT) < 0.05


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_layer_with_no_scale_stays_in_floats_with_those_that_are_fused_with_it(of_model, format):
    report = loadquant.plan(MODEL, format=format, quantize_activations=True, profile=of_model(LAYERS[1:]), **ENGINE)
    assert list(chosen(report)) == LAYERS[2:]
    assert any("no input scale" in warning and "gate_proj" in warning for warning in report.warnings)


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_second_call_finishes_the_job_and_gives_the_same_config(of_model, format):
    options = ENGINE | {"format": format, "quantize_activations": True, "profile": of_model()}
    assert_any_stop_can_be_resumed(MODEL, **options)
    state, metadata = dict(MODEL), {}
    configs = [loadquant.quantize_state_dict(state, metadata=metadata, **options).config for _ in range(2)]
    assert configs[0] == configs[1] and configs[0]["config_groups"]["group_0"]["input_activations"]


@pytest.mark.parametrize("first", [False, True])
def test_layers_with_and_without_scales_are_not_mixed(of_model, first):
    state, options = dict(MODEL), ENGINE | {"format": "nvfp4", "profile": of_model(), "metadata": {}}
    loadquant.quantize_state_dict(state, quantize_activations=first, include="fc", **options)
    with pytest.raises(loadquant.LoadquantError, match="input scale, and the others"):
        loadquant.plan(state, quantize_activations=not first, **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"format": "fp8"}, "needs a profile"),
        ({"format": "nvfp4", "quantize_activations": True}, "needs a profile"),
        ({"format": "mxfp4", "quantize_activations": True}, "weights only"),
        ({"format": "nvfp4", "quantize_activations": True, "dialect": "ggml"}, "weights only"),
    ],
)
def test_no_scale_is_made_up(options, words):
    with pytest.raises(loadquant.LoadquantError, match=words):
        loadquant.plan(MODEL, **ENGINE | options)
