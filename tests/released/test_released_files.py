"""The converted files, recipes and profiles that each release wrote still open whole."""

import json
from pathlib import Path

import pytest
import recorded_models
import torch
from safetensors.torch import load_file
from tensors import assert_same_state, chosen, relative_error
from two_paths import read

import loadquant

HERE = Path(__file__).parent
FILES = sorted(HERE.glob("*/files/*_*"))
PROFILE = HERE / "0.2.0/profile.safetensors"
# The relative error of a Gaussian weight in each format.
ERRORS = {"fp8": 0.027, "fp8-channel": 0.027, "fp8-block": 0.027, "mxfp8": 0.027, "fp8-e5m2": 0.053}
ERRORS |= {"int8": 0.007, "int8-convrot": 0.007, "int4-convrot": 0.11, "nvfp4": 0.083, "mxfp4": 0.113}
ERRORS |= {"w6a8": 0.02, "w5a8": 0.04, "w4a8": 0.071, "w3a8": 0.145}
ERRORS |= {"q8_0": 0.0055, "q6_k": 0.018, "q5_k": 0.036, "q4_k": 0.071, "q4_0": 0.083}


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parents[1].name}-{path.stem}")


def contents(path):
    if path.suffix == ".gguf":
        file = loadquant.read_gguf(path)
        return {name: torch.as_tensor(tensor).clone() for name, tensor in file.tensors.items()}, dict(file.metadata)
    return read(path / "model.safetensors" if path.is_dir() else path)


def test_every_dialect_has_stored_files():
    dialects = {recorded_models.parse(path.stem)[0] for path in FILES}
    assert dialects == {"comfy", "comfy-legacy", "compressed-tensors", "modelopt", "ggml", "gguf"}


@each(FILES)
def test_the_same_options_give_the_same_layout(path, tmp_path):
    def layout(state):
        return {name: (tensor.dtype, name in markers or tensor.shape) for name, tensor in state.items()}

    old, _ = contents(path)
    new, _ = contents(recorded_models.convert(path.parent / "source", tmp_path / "out", path.stem))
    markers = [name for name in old if name.endswith(".comfy_quant")]
    assert layout(new) == layout(old)
    for name in markers:
        old_fields, new_fields = (json.loads(bytes(state[name].tolist())) for state in (old, new))
        assert old_fields.items() <= new_fields.items()


# 0.1.0 kept no record of ggml's types, so those blocks cannot be decoded.
@each([path for path in FILES if not path.match("0.1.0/files/ggml_*")])
def test_a_stored_file_decodes_to_its_source(path):
    source, (state, metadata) = load_file(path.parent / "source/model.safetensors"), contents(path)
    # In memory there is no config, so the header's own record has to do.
    loadquant.dequantize_state_dict(state, "f32", metadata=metadata)
    assert sorted(state) == sorted(source) and metadata["kept"] == "yes"
    assert torch.equal(state["fc.bias"].float(), source["fc.bias"].float())
    _, format, has_profile = recorded_models.parse(path.stem)
    limit = ERRORS[format] * (1.25 if has_profile else 1.05)
    assert relative_error(state["fc.weight"], source["fc.weight"]) < limit


@each([path for path in FILES if not path.name.startswith("ggml")])
def test_a_stored_file_is_inspected_and_converted_as_a_file(path, tmp_path):
    assert loadquant.inspect(path, against=path.parent / "source").faults == []
    loadquant.convert(path, tmp_path / "out.safetensors", format="f32")
    state, metadata = contents(path)
    loadquant.dequantize_state_dict(state, "f32", metadata=metadata)
    assert_same_state(load_file(tmp_path / "out.safetensors"), state)


@each(FILES)
def test_a_stored_file_passes_through_a_second_call(path):
    dialect, format, has_profile = recorded_models.parse(path.stem)
    options = {"recipe": "all-linear", "dialect": dialect.replace("gguf", "ggml"), "format": format}
    if has_profile:
        options |= {"profile": PROFILE, "quantize_activations": format == "nvfp4"}
    state, metadata = contents(path)
    loadquant.quantize_state_dict(state, metadata=metadata, **options)
    assert_same_state(state, contents(path)[0])


@pytest.fixture
def model():
    model = recorded_models.Source()
    model.load_state_dict(load_file(PROFILE.parent / "files/source/model.safetensors"))
    return model


@pytest.mark.parametrize("format", ["nvfp4", "w4a8"])
def test_a_stored_profile_lowers_the_output_error(model, format):
    inputs = model.norm(recorded_models.correlated_inputs())

    def errors(**options):
        state = model.state_dict()
        loadquant.quantize_state_dict(state, recipe="all-linear", format=format, **options)
        loadquant.dequantize_state_dict(state, "f32")
        weights = [(state[key], model.state_dict()[key]) for key in ("fc.weight", "gate.weight")]
        return torch.tensor([relative_error(inputs @ decoded.T, inputs @ exact.T) for decoded, exact in weights])

    assert (errors(profile=PROFILE) < 0.6 * errors()).all()


def test_a_stored_profile_gives_an_input_scale_that_covers_its_inputs(model):
    state, largest = model.state_dict(), model.norm(recorded_models.correlated_inputs()).abs().max()
    loadquant.quantize_state_dict(state, recipe="all-linear", format="fp8", profile=PROFILE)
    assert state["fc.input_scale"].item() * 448 == pytest.approx(4 * largest.item(), rel=0.01)


def test_a_stored_profile_refuses_a_model_of_another_training(model):
    state = {name: tensor.flip(0) for name, tensor in model.state_dict().items()}
    with pytest.raises(loadquant.LoadquantError) as raised:
        loadquant.quantize_state_dict(state, recipe="all-linear", format="nvfp4", profile=PROFILE)
    assert raised.value.code == loadquant.ErrorCode.INVALID_OPTIONS


def test_runs_can_be_added_to_a_stored_profile(model, tmp_path):
    with loadquant.record(model, add_to=PROFILE) as profile:
        model(recorded_models.correlated_inputs(100))
    profile.save(tmp_path / "more.safetensors")
    assert loadquant.inspect(PROFILE).faults == []
    assert loadquant.inspect(tmp_path / "more.safetensors").profile["tokens"] == 2048 + 100


@pytest.mark.parametrize(("format", "of_gate"), [("nvfp4", "int8"), ("mxfp8", "mxfp8")])
def test_a_stored_recipe_with_formats_in_its_rules_means_the_same(model, format, of_gate):
    report = loadquant.plan(model.state_dict(), recipe=HERE / "0.2.0/recipe.json", format=format, target="none")
    assert chosen(report) == {"fc.weight": "fp8", "gate.weight": of_gate}
