"""Smoothing factors in state dicts and files. tests/comfyui and torch_modules judge them in their engines."""

import os
import subprocess

import kitchen
import pytest
import torch
from made_up_profiles import LIMITED, entry_of, profile_for, uneven_inputs, write_entries, write_profile
from tensors import ANY_MATRIX, assert_same_state, decisions, random_weight, relative_error
from two_paths import assert_any_stop_can_be_resumed, convert_both_ways, read, save

import loadquant

WIDTH = 256
WEIGHT = random_weight(140, WIDTH)
SOURCE = {"layer.weight": WEIGHT}
FACTORS = "layer.pre_quant_scale"
OPTIONS = {"recipe": ANY_MATRIX, "format": "nvfp4", "target": "none"}


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    return write_profile(
        tmp_path_factory.mktemp("profile") / "layer.safetensors",
        {"layer.weight": uneven_inputs(WIDTH)},
        metadata=LIMITED,
    )


def real_weight(state):
    return kitchen.decode(state, "layer") * state.get(FACTORS, 1)


def error_with_rounded_inputs(state):
    inputs = uneven_inputs(WIDTH, seed=1)
    rounded = kitchen.decode(kitchen.encode("x", inputs * state.get(FACTORS, 1), "nvfp4"), "x")
    return relative_error(rounded @ kitchen.decode(state, "layer").T, inputs @ WEIGHT.float().T)


def test_smoothing_lowers_the_error_and_the_report_describes_the_real_weight(profile):
    calibrated, before = convert_both_ways(SOURCE, profile=profile, **OPTIONS)
    smoothed, report = convert_both_ways(SOURCE, profile=profile, smooth=True, **OPTIONS)
    assert smoothed.keys() - calibrated.keys() == {FACTORS}
    assert (before.profile["smoothed"], report.profile["smoothed"]) == (0, 1)
    assert error_with_rounded_inputs(smoothed) < 0.85 * error_with_rounded_inputs(calibrated)

    factors = smoothed[FACTORS]
    assert factors.dtype == torch.float16 and torch.equal(factors.bfloat16().half(), factors)
    assert factors.max() == 1 and 1 / 64 <= factors.min() < 0.5

    errors, inputs = decisions(report)["layer.weight"]["output_error"], uneven_inputs(WIDTH)
    assert errors["plain"] == pytest.approx(decisions(before)["layer.weight"]["output_error"]["plain"], rel=1e-6)
    measured = relative_error(inputs @ real_weight(smoothed).T, inputs @ WEIGHT.float().T)
    assert errors["guided"] == pytest.approx(measured, rel=0.2)
    assert report.error["typical"] == pytest.approx(relative_error(real_weight(smoothed), WEIGHT), rel=0.1)


def test_a_layer_that_would_not_gain_gets_ones(tmp_path):
    even = write_profile(tmp_path / "even", {"layer.weight": random_weight(4096, WIDTH, dtype=torch.float32, scale=1)})
    calibrated, _ = convert_both_ways(SOURCE, profile=even, **OPTIONS)
    smoothed, _ = convert_both_ways(SOURCE, profile=even, smooth=True, **OPTIONS)
    assert_same_state(smoothed, calibrated | {FACTORS: torch.ones(WIDTH, dtype=torch.float16)})


@pytest.mark.parametrize("scale", [0, 3e5], ids=["zeros", "near the limit of F16"])
def test_a_weight_that_smoothing_could_harm_gets_ones(profile, scale):
    smoothed, _ = convert_both_ways({"layer.weight": WEIGHT * scale * 1.5}, profile=profile, smooth=True, **OPTIONS)
    assert torch.all(smoothed[FACTORS] == 1)


def test_columns_without_energy_get_usable_factors(tmp_path):
    entry = entry_of(uneven_inputs(WIDTH))
    entry["energy"][: 3 * WIDTH // 4] = 0
    dead = write_entries(tmp_path / "dead", {"layer.weight": entry}, metadata=LIMITED)
    smoothed, _ = convert_both_ways(SOURCE, profile=dead, smooth=True, **OPTIONS)
    assert smoothed[FACTORS].min() >= 1 / 64 and relative_error(real_weight(smoothed), WEIGHT) < 0.3


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ({}, "smoothing-available"),
        ({"checked": True}, "smoothing-available"),
        ({"smooth": False}, None),
        ({"format": "int8"}, None),
        ({"smooth": True, "format": "int8"}, "not-smoothed"),
        ({"smooth": True, "profile": None}, "not-smoothed"),
        ({"smooth": True, "engine": "comfyui-0.20"}, "not-smoothed"),
        ({"smooth": True, "engine": "pytorch"}, "not-smoothed"),
        ({"smooth": True, "dialect": "compressed-tensors"}, "not-smoothed"),
    ],
)
def test_nothing_is_smoothed_unasked_or_for_an_engine_that_ignores_the_factors(profile, options, note):
    state = dict(SOURCE)
    report = loadquant.quantize_state_dict(state, **{"profile": profile, **OPTIONS, **options})
    assert report.converted == 1 and FACTORS not in state
    assert [code for code in report.note_codes if "smooth" in code] == [note] * bool(note)


def test_a_head_is_not_smoothed_for_comfyui(tmp_path):
    state = {"lm_head.weight": WEIGHT, **SOURCE}
    loadquant.quantize_state_dict(state, profile=profile_for(tmp_path / "profile", state), smooth=True, **OPTIONS)
    assert "lm_head.comfy_quant" in state and [key for key in state if key.endswith("pre_quant_scale")] == [FACTORS]


def test_a_plan_without_data_counts_the_factors(profile):
    on_meta = {"layer.weight": WEIGHT.to("meta")}
    sizes = [loadquant.plan(on_meta, profile=profile, smooth=smooth, **OPTIONS).bytes_after for smooth in (False, True)]
    assert sizes[1] == sizes[0] + 2 * WIDTH


def test_the_factors_of_a_source_are_replaced_and_not_applied_twice(profile):
    own = torch.linspace(0.5, 2, WIDTH)
    source = kitchen.encode("layer", WEIGHT / own, "int8") | {FACTORS: own}
    smoothed, _ = convert_both_ways(source, profile=profile, smooth=True, requantize=True, **OPTIONS)
    assert smoothed[FACTORS].max() == 1 and relative_error(real_weight(smoothed), WEIGHT) < 0.2
    decoded, _ = convert_both_ways(smoothed, format="f32")
    assert decoded.keys() == SOURCE.keys() and relative_error(decoded["layer.weight"], real_weight(smoothed)) < 1e-6


def test_a_merge_drops_an_input_scale_that_smoothing_outdates(profile):
    state = kitchen.encode("layer", WEIGHT, "nvfp4") | {"layer.input_scale": torch.tensor(0.5)}
    merge = {"layer.weight": lambda weight: 2 * weight}
    loadquant.quantize_state_dict(state, merge=merge, profile=profile, smooth=True, **OPTIONS)
    assert "layer.input_scale" not in state and relative_error(real_weight(state), 2 * WEIGHT) < 0.2


def test_the_bytes_are_the_same_for_any_threads_and_kernels(profile, command, tmp_path):
    state = {"layer.weight": random_weight(8300, WIDTH)}  # This is three bands.
    source, output = save(state, tmp_path / "in.safetensors"), tmp_path / "out.safetensors"
    loadquant.quantize_state_dict(state, recipe="all-linear", format="nvfp4", profile=profile, smooth=True, threads=1)
    flags = ["--recipe", "all-linear", "--format", "nvfp4", "--profile", profile, "--smooth", "--threads", "3"]
    environment = {**os.environ, "LOADQUANT_SCALAR": "1"}
    subprocess.run([command, "convert", source, output, *flags], env=environment, check=True, capture_output=True)
    assert state[FACTORS].min() < 1
    assert_same_state(read(output)[0], state)


def test_any_stop_can_be_resumed(tmp_path):
    source = {"first.weight": WEIGHT, "second.weight": WEIGHT * 2}
    assert_any_stop_can_be_resumed(source, profile=profile_for(tmp_path / "profile", source), smooth=True, **OPTIONS)
