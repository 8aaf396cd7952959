"""Small transformers models, quantized by `quantize_model` and by `LoadquantConfig`, then saved and reloaded."""

from itertools import product

import pytest
import torch
from sweeps import sampled
from tensors import relative_error
from torch_modules.module_checks import quantized_layers

import loadquant
from loadquant._torch._layout import ALIGNMENT
from transformers_catalogue.small_models import SPECIMENS, inputs_for
from transformers_catalogue.trial import trial_of

# These models have custom layer classes, which are not quantized.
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


@pytest.mark.parametrize(
    ("model_type", "recipe", "format"),
    sampled(
        [(model_type, *case) for model_type, case in product(SPECIMEN_OF, [("auto", "w4a8"), ("all-linear", "int8")])],
        [("qwen3_moe", "all-linear", "int8"), ("falcon", "all-linear", "int8"), ("gpt2", "all-linear", "int8")],
    ),
)
@pytest.mark.filterwarnings("ignore::UserWarning:loadquant")
def test_the_plan_of_a_folder_gives_the_size_that_loading_gives(model_type, recipe, format):
    specimen, options = SPECIMEN_OF[model_type], {"recipe": recipe, "format": format, "target": "none"}
    load = specimen.model_class.from_pretrained
    with trial_of(specimen) as trial:
        planned = loadquant.plan(trial.folder, engine="pytorch", **options)
        plain, model = load(trial.folder), load(trial.folder, quantization_config=loadquant.LoadquantConfig(**options))
        report, layers = model.loadquant_report, len(quantized_layers(model))
        # A model also holds buffers that its file lacks, such as masks and rotary frequencies.
        not_in_file = bytes_of(plain) - planned.bytes_before
        assert planned.converted == report.converted == layers
        assert planned.bytes_after + not_in_file == report.bytes_after
        # A loaded layer has no marker, and pads each of its parts, of which there are at most four.
        assert abs(bytes_of(model) - report.bytes_after) <= layers * 4 * ALIGNMENT


def bytes_of(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
