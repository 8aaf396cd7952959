"""Small models of transformers' own classes, through both routes, and saved and loaded again."""

import pytest
import torch
from small_modules import quantized_layers
from tensors import relative_error

import loadquant
from transformers_catalogue.small_models import SPECIMENS, inputs_for
from transformers_catalogue.trial import trial_of

# Their layers are of classes of their own, and stay.
WITHOUT_LINEARS = {"gpt2", "falcon"}


@pytest.mark.sweep
@pytest.mark.parametrize("specimen", SPECIMENS, ids=lambda specimen: specimen.model_type)
@pytest.mark.filterwarnings("ignore:.*0 layers")
@torch.no_grad()
def test_each_architecture(specimen, tmp_path):
    options = {"format": "int8-convrot", "recipe": "all-linear"}
    load = specimen.model_class.from_pretrained
    with trial_of(specimen) as trial:
        later, loaded = load(trial.folder), load(trial.folder, quantization_config=loadquant.LoadquantConfig(**options))
        inputs = inputs_for(later)
        expected = later(**inputs).logits
        loadquant.quantize_model(later, **options)
        output = later(**inputs).logits
        assert quantized_layers(loaded).keys() == quantized_layers(later).keys()
        assert torch.equal(loaded(**inputs).logits, output) and relative_error(output, expected) < 0.06
        assert bool(quantized_layers(loaded)) == (specimen.model_type not in WITHOUT_LINEARS)
        loaded.save_pretrained(tmp_path)
        assert torch.equal(load(tmp_path)(**inputs).logits, output)
