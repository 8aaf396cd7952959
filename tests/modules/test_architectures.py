"""Small models of transformers' own classes, through both routes, and saved and loaded again."""

import pytest
import torch
from sweeps import sampled
from tensors import relative_error
from torch_modules.module_checks import quantized_layers

import loadquant
from transformers_catalogue.small_models import SPECIMENS, inputs_for
from transformers_catalogue.trial import trial_of

# Their layers are of classes of their own, and stay.
WITHOUT_LINEARS = {"gpt2", "falcon"}
SPECIMEN_OF = {specimen.model_type: specimen for specimen in SPECIMENS}


@pytest.mark.parametrize("model_type", sampled(SPECIMEN_OF, ["gpt2", "qwen3_moe", "bert"]))
@pytest.mark.filterwarnings("ignore::UserWarning:loadquant")
@torch.no_grad()
def test_each_architecture(model_type, tmp_path):
    specimen, options = SPECIMEN_OF[model_type], {"format": "int8-convrot", "recipe": "all-linear"}
    load = specimen.model_class.from_pretrained
    with trial_of(specimen) as trial:
        later, loaded = load(trial.folder), load(trial.folder, quantization_config=loadquant.LoadquantConfig(**options))
        inputs = inputs_for(later)
        expected = later(**inputs).logits
        loadquant.quantize_model(later, **options)
        output = later(**inputs).logits
        assert quantized_layers(loaded).keys() == quantized_layers(later).keys()
        assert torch.equal(loaded(**inputs).logits, output) and relative_error(output, expected) < 0.06
        assert bool(quantized_layers(loaded)) == (model_type not in WITHOUT_LINEARS)
        loaded.save_pretrained(tmp_path)
        assert torch.equal(load(tmp_path)(**inputs).logits, output)
