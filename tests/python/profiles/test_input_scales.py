"""A profile's largest activations give the scales of the inputs."""

import kitchen
import pytest
import torch
from made_up_profiles import entry_of, inputs_for, output_error, write_entries
from refusals import refused
from tensors import ANY_MATRIX, chosen, message_for, quantized, random_weight
from two_paths import assert_any_stop_can_be_resumed, convert_both_ways

import loadquant
from loadquant import ErrorCode

WEIGHT, INPUTS = random_weight(64, 128), 100 * inputs_for(128)
LAYERS = [f"model.layers.0.{name}.weight" for name in ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", "fc")]
MODEL = {key: random_weight(128, 128, seed=seed) for seed, key in enumerate(LAYERS)}
ENGINE = {"recipe": ANY_MATRIX, "target": "none", "dialect": "compressed-tensors"}


@pytest.fixture
def profile(of_model):
    return of_model(["layer.weight"])


@pytest.fixture
def of_model(tmp_path):
    return lambda keys=LAYERS: write_entries(tmp_path / "profile.safetensors", dict.fromkeys(keys, entry_of(INPUTS)))


@pytest.mark.parametrize(("dialect", "name"), [("comfy", "input_scale"), ("comfy-legacy", "scale_input")])
def test_fp8_clips_nothing(profile, dialect, name):
    options = {"recipe": ANY_MATRIX, "format": "fp8", "dialect": dialect, "target": "sm_89"}
    state, report = convert_both_ways({"layer.weight": WEIGHT}, profile=profile, **options)
    other_inputs = 100 * inputs_for(128, seed=1)
    assert other_inputs.abs().max() > 448
    assert 448 / 8 < (other_inputs / state[f"layer.{name}"]).abs().max() < 448 / 2
    assert "activations-clipped" not in report.warning_codes
    assert "activations-clipped" in loadquant.plan({"layer.weight": WEIGHT}, **options).warning_codes


def test_it_replaces_the_sources_scale_and_other_formats_get_none(profile):
    state = {"layer.weight": WEIGHT, "layer.input_scale": torch.tensor(1e-3)}
    loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, format="fp8", profile=profile)
    assert state["layer.input_scale"] == quantized(WEIGHT, "fp8", profile=profile)["layer.input_scale"]
    for format in set(kitchen.ALL_FORMATS) - {"fp8"}:
        assert "layer.input_scale" not in quantized(WEIGHT, format, profile=profile)


def test_an_fp8_layer_gains_a_scale_and_keeps_its_values(profile):
    state = quantized(WEIGHT, "fp8")
    before = kitchen.decode(state, "layer")
    for expected in (1, 0):
        report = loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, format="fp8", requantize=True, profile=profile)
        assert report.converted == expected and "layer.input_scale" in state
    torch.testing.assert_close(kitchen.decode(state, "layer"), before)


@pytest.mark.parametrize(("format", "algorithm", "top"), [("fp8", "FP8", 448), ("nvfp4", "NVFP4", 448 * 6)])
def test_modelopt(profile, format, algorithm, top):
    options = ENGINE | {"dialect": "modelopt", "format": format, "quantize_activations": True}
    state, report = convert_both_ways({"layer.weight": WEIGHT}, profile=profile, **options)
    assert report.config["quant_algo"] == algorithm and "weight-only" not in report.note_codes + report.warning_codes
    assert state["layer.input_scale"].shape == ()
    assert state["layer.input_scale"] * top == pytest.approx(4 * INPUTS.abs().max())
    loadquant.dequantize_state_dict(state, source_config=report.config)
    assert list(state) == ["layer.weight"] and output_error(state["layer.weight"], WEIGHT) < 0.05


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_layer_with_no_scale_stays_in_floats_with_those_that_are_fused_with_it(of_model, format):
    report = loadquant.plan(MODEL, format=format, quantize_activations=True, profile=of_model(LAYERS[1:]), **ENGINE)
    assert list(chosen(report)) == LAYERS[2:]
    assert LAYERS[0] in message_for(report, "no-input-scale")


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
    with refused(ErrorCode.UNSUPPORTED, tensor=LAYERS[3] + "_packed"):
        loadquant.plan(state, quantize_activations=not first, **options)
    assert loadquant.plan(state, quantize_activations=first, **options).converted == 3


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"format": "fp8"}, ErrorCode.UNSUPPORTED),
        ({"format": "nvfp4", "quantize_activations": True}, ErrorCode.INVALID_OPTIONS),
    ],
)
def test_no_scale_is_made_up(of_model, options, code):
    with refused(code, "profile"):
        loadquant.plan(MODEL, **ENGINE | options)
    assert loadquant.plan(MODEL, profile=of_model(), **ENGINE | options).converted == 4


@pytest.mark.parametrize(("dialect", "format"), [("compressed-tensors", "mxfp4"), ("ggml", "nvfp4")])
def test_a_weight_only_format_takes_no_scale(dialect, format):
    options = ENGINE | {"dialect": dialect, "format": format}
    with refused(ErrorCode.UNSUPPORTED, "quantize_activations", dialect, format):
        loadquant.plan(MODEL, quantize_activations=True, **options)
    assert loadquant.plan(MODEL, **options).converted == 4
