"""A profile lowers the error of a layer's output, in the same layout, as its consumer decodes it."""

import json
import os
import subprocess

import engines
import kitchen
import pytest
import torch
from made_up_profiles import inputs_for, output_error, profile_for, write_profile
from tensors import assert_same_state, assert_untouched, decisions, quantized, random_weight, relative_error
from two_paths import assert_any_stop_can_be_resumed, convert_both_ways, read, save

import loadquant

WEIGHT = random_weight(300, 512)
SOURCE = {"layer.weight": WEIGHT}
ENGINE_FORMATS = ["fp8-channel", "fp8-block", "mxfp8", "nvfp4", "mxfp4", "int8"]


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    return profile_for(tmp_path_factory.mktemp("profile") / "layer.safetensors", SOURCE)


def layout(state):
    return {key: (part.dtype, part.shape) for key, part in state.items() if not key.endswith("input_scale")}


@pytest.mark.parametrize(
    ("dialect", "format"),
    [("comfy", format) for format in kitchen.ALL_FORMATS]
    + [("compressed-tensors", format) for format in ENGINE_FORMATS],
)
def test_the_error_falls_as_the_report_expects(profile, dialect, format):
    options = {"recipe": "all-linear", "format": format, "dialect": dialect, "target": "none"}
    sides = [convert_both_ways(SOURCE, **options), convert_both_ways(SOURCE, profile=profile, **options)]
    assert layout(sides[0][0]) == layout(sides[1][0])
    decoded = [
        kitchen.decode(state, "layer")
        if dialect == "comfy"
        else engines.decode_compressed_tensors(state, "layer", report.config)
        for state, report in sides
    ]
    plain, guided = (output_error(values, WEIGHT) for values in decoded)
    assert guided < 0.5 * plain
    report = sides[1][1]
    assert decisions(report)["layer.weight"]["output_error"] == pytest.approx(
        {"plain": plain, "guided": guided}, rel=0.2
    )
    assert report.error["worst"] == pytest.approx(relative_error(decoded[1], WEIGHT), rel=0.1)
    assert "output_error" not in decisions(sides[0][1])["layer.weight"]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "w4a8", "int4-convrot", "fp8"])
def test_the_bytes_are_the_same_for_any_threads_and_kernels(format, command, tmp_path):
    source = {"tall.weight": random_weight(4200, 256), "odd.weight": random_weight(37, 192, dtype=torch.float16)}
    profile, expected = profile_for(tmp_path / "profile.safetensors", source), dict(source)
    loadquant.quantize_state_dict(expected, recipe="all-linear", format=format, profile=profile, threads=1)
    files = [save(source, tmp_path / "in.safetensors"), tmp_path / "out.safetensors"]
    flags = ["--recipe", "all-linear", "--format", format, "--profile", profile, "--overwrite", "--threads", "3"]
    for environment in ({}, {"LOADQUANT_SCALAR": "1"}):
        subprocess.run(
            [command, "convert", *files, *flags], env=os.environ | environment, check=True, capture_output=True
        )
        assert_same_state(read(files[1])[0], expected)


def test_ggml_gets_the_values_that_the_engines_get(profile):
    blocks = quantized(WEIGHT, "mxfp4", dialect="ggml", profile=profile)["layer.weight"].reshape(300, -1, 17)
    engine = quantized(WEIGHT, "mxfp4", dialect="compressed-tensors", profile=profile)
    pairs = engine["layer.weight_packed"].reshape(300, -1, 16)
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    assert torch.equal(blocks[..., 0], engine["layer.weight_scale"])
    assert torch.equal(blocks[..., 1:], codes[..., :16] | codes[..., 16:] << 4)


def test_a_quantized_source_is_guided_too(profile):
    source = kitchen.encode("layer", WEIGHT, "int8-convrot")
    state, _ = convert_both_ways(source, recipe="all-linear", format="nvfp4", requantize=True, profile=profile)
    plain = kitchen.decode(quantized(WEIGHT, "nvfp4"), "layer")
    assert output_error(kitchen.decode(state, "layer"), WEIGHT) < 0.5 * output_error(plain, WEIGHT)


def narrow_inputs(rank, spread):
    sizes = random_weight(512, dtype=torch.float32, scale=spread).exp()
    return inputs_for(rank) @ random_weight(rank, 512, dtype=torch.float32, scale=1) * sizes


AWKWARD_INPUTS = {
    "one token": lambda: inputs_for(512, tokens=1),
    "one direction": lambda: narrow_inputs(1, 0.1),
    "ten directions, very uneven": lambda: narrow_inputs(10, 3),
    "32 directions": lambda: narrow_inputs(32, 1),
    "a massive column": lambda: inputs_for(512) * torch.tensor([1e4] + [1] * 511),
    "tiny": lambda: inputs_for(512) * 1e-15,
    "huge": lambda: inputs_for(512) * 1e15,
}


@pytest.mark.parametrize("kind", AWKWARD_INPUTS)
@pytest.mark.parametrize("format", ["nvfp4", "w4a8", "int4-convrot", "mxfp8"])
def test_no_inputs_drive_the_weights_far(kind, format, tmp_path):
    """Columns that hardly count may move much further than without a profile, but not so far as to look ruined."""
    inputs = AWKWARD_INPUTS[kind]().double()
    profile = write_profile(tmp_path / "profile.safetensors", {"layer.weight": inputs.float()})
    guided = quantized(WEIGHT, format, profile=profile)
    errors = [(kitchen.decode(state, "layer") - WEIGHT).double() for state in (quantized(WEIGHT, format), guided)]
    assert errors[1].norm() < 0.25 * WEIGHT.norm()
    assert (inputs @ errors[1].T).norm() < 1.05 * (inputs @ errors[0].T).norm()
    files = save(guided, tmp_path / "out.safetensors"), save(SOURCE, tmp_path / "in.safetensors")
    assert loadquant.inspect(*files).faults == []


def test_inputs_of_zeros_and_weights_of_zeros(tmp_path):
    silent = {"energy/layer.weight": torch.zeros(512), "amax/layer.weight": torch.tensor(0.0)}
    profile = profile_for(tmp_path / "profile.safetensors", SOURCE, changes=silent)
    for format in ("nvfp4", "w4a8", "fp8"):
        state = quantized(WEIGHT, format, profile=profile)
        errors = [relative_error(kitchen.decode(side, "layer"), WEIGHT) for side in (state, quantized(WEIGHT, format))]
        assert errors[0] == pytest.approx(errors[1], rel=0.01)
        assert not kitchen.decode(quantized(0 * WEIGHT, format, profile=profile), "layer").any()
    assert state["layer.input_scale"] > 0


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_a_weight_that_cannot_be_guided_is_named_and_kept(profile, value):
    source = {"layer.weight": WEIGHT.index_put((torch.tensor(299), torch.tensor(5)), torch.tensor(value).bfloat16())}
    for format in ("nvfp4", "w4a8", "mxfp8"):
        state = dict(source)
        with pytest.raises(loadquant.LoadquantError, match=r"layer\.weight"):
            loadquant.quantize_state_dict(state, recipe="all-linear", format=format, profile=profile)
        assert_untouched(state, source)


def test_any_stop_can_be_resumed(tmp_path):
    source = {f"blocks.{block}.fc.weight": random_weight(64, 64, seed=block) for block in range(3)}
    profile = profile_for(tmp_path / "profile.safetensors", source)
    assert_any_stop_can_be_resumed(source, recipe="all-linear", format="nvfp4", profile=profile)


def test_the_command_reports_each_layer(profile, command, tmp_path):
    files = [save(SOURCE, tmp_path / "in.safetensors"), tmp_path / "out.safetensors"]
    call = [
        command,
        "convert",
        *files,
        "--recipe",
        "all-linear",
        "--format",
        "w4a8",
        "--profile",
        profile,
        "--overwrite",
    ]
    report = json.loads(subprocess.check_output([*call, "--json"]))
    assert report["profile"] == {"guided": 1, "lacking": 0, "tokens": 2048}
    text, errors = subprocess.check_output(call, text=True), report["layers"][0]["output_error"]
    assert "guides 1 layer on the CPU" in text and "{plain:.4f}  {guided:.4f}  layer.weight".format(**errors) in text
