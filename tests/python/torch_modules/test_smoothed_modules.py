"""A profile smooths the layers of a torch module, which then behave like any other quantized layer."""

import copy
import pickle

import pytest
import torch
from made_up_profiles import LIMITED, uneven_inputs, write_profile
from refusals import refused
from tensors import random_weight, relative_error
from two_paths import read, save

import loadquant

WIDTH = 256
INPUTS = uneven_inputs(WIDTH, seed=1)[:64]
OPTIONS = {"recipe": "all-linear", "target": "none"}


def original(rows=128):
    model = torch.nn.ModuleDict({"layer": torch.nn.Linear(WIDTH, rows)})
    model.load_state_dict(
        {"layer.weight": random_weight(rows, WIDTH, dtype=torch.float32), "layer.bias": torch.linspace(-1, 1, rows)}
    )
    return model


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    return write_profile(
        tmp_path_factory.mktemp("profile") / "layer", {"layer.weight": uneven_inputs(WIDTH)}, metadata=LIMITED
    )


def quantized(profile, format, rows=128, **options):
    model = original(rows)
    report = loadquant.quantize_model(model, format=format, profile=profile, **OPTIONS, **options)
    assert report.profile["smoothed"] == ("pre_quant_scale" in model.layer.layout)
    return model


@pytest.mark.parametrize(
    ("format", "ratio"), [("int8", 0.6), ("int8-convrot", 0.7), ("int4-convrot", 0.7), ("w4a8", 1), ("nvfp4", 1)]
)
@torch.no_grad()
def test_smoothing_is_the_default_and_lowers_the_error(profile, format, ratio):
    # The last two of these rows are multiplied without the INT8 kernel.
    models = quantized(profile, format, 130), quantized(profile, format, 130, smooth=False)
    smoothed, calibrated = (relative_error(model.layer(INPUTS), original(130).layer(INPUTS)) for model in models)
    assert smoothed < ratio * calibrated


@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
def test_a_format_that_does_not_gain_is_not_smoothed(profile, format):
    assert "pre_quant_scale" not in quantized(profile, format, smooth=True).layer.layout


@pytest.mark.parametrize("format", ["int8", "nvfp4"])
def test_the_weight_and_the_gradient_are_those_of_the_real_layer(profile, format):
    layer, inputs = quantized(profile, format).layer, INPUTS.clone().requires_grad_()
    assert relative_error(layer.weight.clone(), original().layer.weight.detach()) < 0.2
    layer(inputs).sum().backward()
    assert relative_error(inputs.grad[0], layer.weight.sum(0)) < 1e-5


@torch.no_grad()
def test_copies_casts_and_compilation_keep_the_factors(profile):
    model, loaded = quantized(profile, "w4a8"), quantized(profile, "w4a8")
    expected = model.layer(INPUTS)
    loaded.layer.packed.zero_()
    loaded.load_state_dict(model.state_dict())
    compiled = torch.compile(model.layer, backend="aot_eager", fullgraph=True)
    for layer in (pickle.loads(pickle.dumps(model)).layer, loaded.layer, compiled):
        assert torch.equal(layer(INPUTS), expected)
    for dtype in (torch.float16, torch.bfloat16):
        assert relative_error(copy.deepcopy(model).to(dtype).layer(INPUTS.to(dtype)), expected) < 0.03


@torch.no_grad()
def test_inputs_near_the_limit_of_f16_do_not_overflow(profile):
    inputs = (INPUTS[:1].sign() * torch.eye(WIDTH) * 60000).half()
    assert quantized(profile, "nvfp4").half().layer(inputs).isfinite().all()


@torch.no_grad()
def test_a_convolution_is_smoothed_inside_its_weight(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"conv": torch.nn.Conv2d(64, 64, 2)})
    images = torch.randn(2, 8, 64, 16, 16) * torch.tensor([20.0] + [1.0] * 15).repeat(4)[:, None, None]
    with loadquant.record(model) as recording:
        model.conv(images[0])
    errors, expected = [], model.conv(images[1])
    for smooth in (False, True):
        result = copy.deepcopy(model)
        loadquant.quantize_model(result, format="w4a8", budget="1%", profile=recording, smooth=smooth, target="none")
        errors.append(relative_error(result.conv(images[1]), expected))
    assert errors[1] < errors[0]
    loadquant.convert(save(result.state_dict(), tmp_path / "saved.safetensors"), tmp_path / "out", format="f32")
    assert relative_error(read(tmp_path / "out")[0]["conv.weight"], result.conv.weight.clone()) < 1e-5


def test_saved_factors_are_not_copied_to_a_file_whose_loader_is_unknown(profile, tmp_path):
    saved = save(quantized(profile, "int8").state_dict(), tmp_path / "saved.safetensors")
    with refused(loadquant.ErrorCode.UNSUPPORTED):
        loadquant.convert(saved, tmp_path / "out.safetensors", engine="pytorch")


@pytest.mark.parametrize(
    ("format", "options", "is_kept"),
    [
        ("int8", {"format": "f32"}, False),
        ("int8", {}, False),
        ("int8", {"format": "int8", "smooth": True}, False),
        ("int8", {"dialect": "compressed-tensors"}, False),
        ("nvfp4", {"format": "nvfp4"}, False),
        ("nvfp4", {"smooth": True}, True),
    ],
)
def test_a_saved_model_keeps_its_factors_only_for_an_engine_that_applies_them(
    profile, tmp_path, format, options, is_kept
):
    model, output = quantized(profile, format), tmp_path / "out.safetensors"
    saved = save(model.state_dict(), tmp_path / "saved.safetensors")
    assert loadquant.inspect(saved, against=save(original().state_dict(), tmp_path / "original")).faults == []
    if is_kept:  # A conversion must have something to do.
        saved = save(model.state_dict() | {"other.weight": random_weight(64, WIDTH)}, tmp_path / "more.safetensors")
    report = loadquant.convert(saved, output, **OPTIONS, **options)
    state, metadata = read(output)
    assert ("layer.pre_quant_scale" in state) == is_kept
    assert ("smoothing-removed" in report.note_codes) == (not is_kept and options.get("format") != "f32")
    loadquant.quantize_state_dict(state, metadata=metadata, format="f32", source_config=report.config)
    limit = 1e-6 if is_kept else 0.02 if format == "int8" else 0.1
    assert relative_error(state["layer.weight"], model.layer.weight.clone()) < limit
