"""The quantized modules that 0.2.0 saved and pickled still load, and compute what they did."""

import json
import pickle
from pathlib import Path

import pytest
import recorded_models
import surface
import torch
from safetensors.torch import load_file
from tensors import relative_error

import loadquant

RELEASE = Path(__file__).parent / "0.2.0"
MODULES = RELEASE / "modules"
OUTPUTS = load_file(MODULES / "outputs.safetensors")
# Another CPU may round a few of the activations the other way.
TOLERANCE = 0.003


def assert_same_outputs(layers):
    assert list(layers) == recorded_models.MODULE_FORMATS
    for format, layer in layers.items():
        assert relative_error(layer(recorded_models.correlated_inputs(4)), OUTPUTS[format]) < TOLERANCE, format


def test_a_pickled_module_runs():
    assert_same_outputs(torch.load(MODULES / "pickled.pt", weights_only=False))


@pytest.mark.integration
@pytest.mark.parametrize(
    "name",
    ["_config.LoadquantConfig", "_config._Method", "_for_diffusers.Quantizer", "_for_transformers.Quantizer"],
)
def test_the_classes_in_a_pickled_model_of_from_pretrained_are_found(name):
    module, _, kind = name.partition(".")
    assert pickle.loads(f"cloadquant.{module}\n{kind}\n.".encode()).__name__ == kind


def test_a_state_dict_loads_into_a_model_that_is_quantized_alike():
    other_weights = recorded_models.Source().state_dict()
    layers = recorded_models.layer_in_each_format(other_weights)
    layers.load_state_dict(load_file(MODULES / "state_dict.safetensors"))
    assert_same_outputs(layers)


@pytest.mark.integration
def test_the_config_keeps_its_parameters():
    old = json.loads((RELEASE / "surface.json").read_text())["config"]
    surface.assert_calls_still_bind(old, surface.parameters(loadquant.LoadquantConfig))


@pytest.mark.integration
def test_saved_models_load_from_pretrained():
    from diffusers import DiTTransformer2DModel
    from transformers import AutoModelForCausalLM

    from loadquant import LoadquantConfig  # noqa: F401

    llama = AutoModelForCausalLM.from_pretrained(MODULES / "transformers")
    assert relative_error(recorded_models.run_llama(llama), OUTPUTS["transformers"]) < TOLERANCE
    dit = DiTTransformer2DModel.from_pretrained(MODULES / "diffusers")
    assert relative_error(recorded_models.run_dit(dit), OUTPUTS["diffusers"]) < TOLERANCE
