"""A profile lowers the error of a layer's output, in the same layout, as its engine decodes it."""

import json
import os
import subprocess

import engines
import kitchen
import pytest
import torch
from made_up_profiles import inputs_for, output_error, profile_for, write_profile
from refusals import refused
from sweeps import sampled
from tensors import (
    ANY_MATRIX,
    assert_same_state,
    assert_untouched,
    decisions,
    layout,
    quantized,
    random_weight,
    relative_error,
)
from two_paths import assert_any_stop_can_be_resumed, convert_both_ways, read, save

import loadquant
from loadquant import ErrorCode

WIDTH = 512
WEIGHT = random_weight(140, WIDTH)
SOURCE = {"layer.weight": WEIGHT}


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    return profile_for(tmp_path_factory.mktemp("profile") / "layer.safetensors", SOURCE)


def by_kitchen(state, _config):
    return kitchen.decode(state, "layer")


def by_loadquant(state, config):
    return engines.dequantized(state, dtype="f32", source_config=config)["layer.weight"]


def by_compressed_tensors(state, config):
    return engines.decode_compressed_tensors(state, "layer", config)


@pytest.mark.parametrize(
    ("dialect", "format", "decode"),
    [
        *(("comfy", format, by_kitchen) for format in kitchen.ALL_FORMATS),
        *(("compressed-tensors", format, by_loadquant) for format in ["fp8-channel", "fp8-block", "mxfp4"]),
        *(
            pytest.param("compressed-tensors", format, by_compressed_tensors, marks=pytest.mark.integration)
            for format in engines.FORMATS
        ),
    ],
)
def test_the_error_falls_as_the_report_expects(profile, dialect, format, decode):
    options = {"recipe": ANY_MATRIX, "format": format, "dialect": dialect, "target": "none"}
    sides = [convert_both_ways(SOURCE, **options), convert_both_ways(SOURCE, profile=profile, **options)]
    assert layout(sides[0][0]) == {key: part for key, part in layout(sides[1][0]).items() if key != "layer.input_scale"}
    decoded = [decode(state, report.config) for state, report in sides]
    plain, calibrated = (output_error(values, WEIGHT) for values in decoded)
    assert calibrated < 0.5 * plain
    report = sides[1][1]
    assert decisions(report)["layer.weight"]["output_error"] == pytest.approx(
        {"plain": plain, "guided": calibrated}, rel=0.2
    )
    assert report.error["worst"] == pytest.approx(relative_error(decoded[1], WEIGHT), rel=0.1)
    assert "output_error" not in decisions(sides[0][1])["layer.weight"]


@pytest.mark.parametrize("format", sampled(["nvfp4", "mxfp8", "w4a8", "int4-convrot", "fp8"], ["nvfp4"]))
def test_the_bytes_are_the_same_for_any_threads_and_kernels(format, command, tmp_path):
    source = {"tall.weight": random_weight(4200, 256), "odd.weight": random_weight(37, 192, dtype=torch.float16)}
    profile, expected = profile_for(tmp_path / "profile.safetensors", source), dict(source)
    loadquant.quantize_state_dict(expected, recipe=ANY_MATRIX, format=format, profile=profile, threads=1)
    files = [save(source, tmp_path / "in.safetensors"), tmp_path / "out.safetensors"]
    flags = ["--recipe", "all-linear", "--format", format, "--profile", profile, "--overwrite", "--threads", "3"]
    for environment in ({}, {"LOADQUANT_SCALAR": "1"}):
        subprocess.run(
            [command, "convert", *files, *flags], env=os.environ | environment, check=True, capture_output=True
        )
        assert_same_state(read(files[1])[0], expected)


def test_ggml_gets_the_values_that_the_engines_get(profile):
    blocks = quantized(WEIGHT, "mxfp4", dialect="ggml", profile=profile)["layer.weight"].reshape(len(WEIGHT), -1, 17)
    engine = quantized(WEIGHT, "mxfp4", dialect="compressed-tensors", profile=profile)
    pairs = engine["layer.weight_packed"].reshape(len(WEIGHT), -1, 16)
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    assert torch.equal(blocks[..., 0], engine["layer.weight_scale"])
    assert torch.equal(blocks[..., 1:], codes[..., :16] | codes[..., 16:] << 4)


def test_a_quantized_source_is_calibrated_too(profile):
    source = kitchen.encode("layer", WEIGHT, "int8-convrot")
    state, _ = convert_both_ways(source, recipe=ANY_MATRIX, format="nvfp4", requantize=True, profile=profile)
    plain = kitchen.decode(quantized(WEIGHT, "nvfp4"), "layer")
    assert output_error(kitchen.decode(state, "layer"), WEIGHT) < 0.5 * output_error(plain, WEIGHT)


def narrow_inputs(rank, spread):
    sizes = random_weight(WIDTH, dtype=torch.float32, scale=spread).exp()
    return inputs_for(rank) @ random_weight(rank, WIDTH, dtype=torch.float32, scale=1) * sizes


AWKWARD_INPUTS = {
    "one token": lambda: inputs_for(WIDTH, tokens=1),
    "one direction": lambda: narrow_inputs(1, 0.1),
    "ten directions, very uneven": lambda: narrow_inputs(10, 3),
    "32 directions": lambda: narrow_inputs(32, 1),
    "a massive column": lambda: inputs_for(WIDTH) * torch.tensor([1e4] + [1] * (WIDTH - 1)),
    "tiny": lambda: inputs_for(WIDTH) * 1e-15,
    "huge": lambda: inputs_for(WIDTH) * 1e15,
}


@pytest.fixture(scope="module", params=AWKWARD_INPUTS)
def awkward_profile(request, tmp_path_factory):
    """The inputs, and their profile."""
    inputs = AWKWARD_INPUTS[request.param]()
    return inputs, write_profile(tmp_path_factory.mktemp("profile") / "layer.safetensors", {"layer.weight": inputs})


@pytest.mark.parametrize("format", sampled(["nvfp4", "w4a8", "int4-convrot", "mxfp8"], ["nvfp4", "w4a8"]))
def test_no_inputs_drive_the_weights_far(awkward_profile, format, tmp_path):
    """Unimportant columns may move much further than without a profile, but must still pass the accuracy check."""
    (inputs, profile), weight = awkward_profile, WEIGHT[:64]
    inputs, calibrated = inputs.double(), quantized(weight, format, profile=profile)
    errors = [(kitchen.decode(state, "layer") - weight).double() for state in (quantized(weight, format), calibrated)]
    assert errors[1].norm() < 0.25 * weight.norm()
    assert (inputs @ errors[1].T).norm() < 1.05 * (inputs @ errors[0].T).norm()
    files = save(calibrated, tmp_path / "out.safetensors"), save({"layer.weight": weight}, tmp_path / "in.safetensors")
    assert loadquant.inspect(*files).faults == []


def test_a_few_sparse_tokens_do_not_spoil_the_columns_that_they_leave_unused(tmp_path):
    """After a gated activation, each token is large in only a few columns. Unseen tokens will use the other columns."""
    inputs = random_weight(16, WIDTH, dtype=torch.float32, scale=1, seed=8) ** 7
    profile = write_profile(tmp_path / "profile", {"layer.weight": inputs}, metadata={"loadquant.profile.limited": "1"})
    states = quantized(WEIGHT, "nvfp4"), quantized(WEIGHT, "nvfp4", profile=profile)
    # On inputs that use every column alike, the output's error is the weight's.
    plain, calibrated = (relative_error(kitchen.decode(state, "layer"), WEIGHT) for state in states)
    assert calibrated < 1.05 * plain


def test_inputs_of_zeros_and_weights_of_zeros(tmp_path):
    silent = {"energy/layer.weight": torch.zeros(WIDTH), "amax/layer.weight": torch.tensor(0.0)}
    profile = profile_for(tmp_path / "profile.safetensors", SOURCE, changes=silent)
    for format in ("nvfp4", "w4a8", "fp8"):
        state = quantized(WEIGHT, format, profile=profile)
        errors = [relative_error(kitchen.decode(side, "layer"), WEIGHT) for side in (state, quantized(WEIGHT, format))]
        assert errors[0] == pytest.approx(errors[1], rel=0.01)
        assert not kitchen.decode(quantized(0 * WEIGHT, format, profile=profile), "layer").any()
    assert state["layer.input_scale"] > 0


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_a_weight_that_cannot_be_calibrated_is_named_and_kept(profile, value):
    source = {
        "layer.weight": WEIGHT.index_put(
            (torch.tensor(len(WEIGHT) - 1), torch.tensor(5)), torch.tensor(value).bfloat16()
        )
    }
    for format in ("nvfp4", "w4a8", "mxfp8"):
        state = dict(source)
        with refused(ErrorCode.NON_FINITE, tensor="layer.weight"):
            loadquant.quantize_state_dict(state, recipe=ANY_MATRIX, format=format, profile=profile)
        assert_untouched(state, source)


def test_any_stop_can_be_resumed(tmp_path):
    source = {f"blocks.{block}.fc.weight": random_weight(64, 64, seed=block) for block in range(3)}
    profile = profile_for(tmp_path / "profile.safetensors", source)
    assert_any_stop_can_be_resumed(source, recipe=ANY_MATRIX, format="nvfp4", profile=profile)


def test_the_command_reports_each_layer(profile, command, tmp_path):
    files = [save(SOURCE, tmp_path / "in.safetensors"), tmp_path / "out.safetensors"]
    flags = ["--recipe", "all-linear", "--format", "w4a8", "--profile", profile, "--overwrite"]
    call = [command, "convert", *files, *flags]
    report = json.loads(subprocess.check_output([*call, "--json"]))
    assert report["profile"] == {"guided": 1, "lacking": 0, "smoothed": 0, "tokens": 2048}
    text, errors = subprocess.check_output([*call, "--verbose"], text=True), report["layers"][0]["output_error"]
    row = ["{plain:.4f}".format(**errors), "{guided:.4f}".format(**errors), "layer.weight"]
    assert row in [line.split() for line in text.splitlines()] and "2048" in text
