"""Small transformers models, quantized by `quantize_model` and by `LoadquantConfig`, then saved and reloaded."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from sweeps import sampled
from tensors import relative_error
from torch_modules.module_checks import held_bytes, quantized_layers

import loadquant
from loadquant._torch._layout import ALIGNMENT
from transformers_catalogue.small_models import SPECIMENS, inputs_for
from transformers_catalogue.trial import trial_of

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
        assert quantized_layers(loaded)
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
        not_in_file = held_bytes(plain) - planned.bytes_before
        # Experts that the file stores one by one are stacked on loading, and then share a marker.
        merged = sum(".experts." in layer["name"] and bool(layer["format"]) for layer in planned.layers)
        assert report.converted == layers and 0 <= planned.converted - layers <= merged
        assert abs(planned.bytes_after + not_in_file - report.bytes_after) <= merged * ALIGNMENT
        # A loaded layer has no marker, and pads each of its parts, of which there are at most four.
        assert abs(held_bytes(model) - report.bytes_after) <= layers * 4 * ALIGNMENT


@pytest.mark.parametrize("model_type", sampled(SPECIMEN_OF, ["qwen3_vl_moe", "t5"]))
@pytest.mark.filterwarnings("ignore::UserWarning:loadquant")
@torch.no_grad()
def test_each_architecture_fits_in_60_percent(model_type, tmp_path):
    specimen, options = SPECIMEN_OF[model_type], {"budget": "60%", "target": "none"}
    if model_type == "gpt_bigcode":  # The default mask of 1,024 positions would be half of this small model.
        specimen = replace(specimen, settings={"n_positions": 64})
    load = specimen.model_class.from_pretrained
    with trial_of(specimen) as trial:
        plain, model = load(trial.folder), load(trial.folder, quantization_config=loadquant.LoadquantConfig(**options))
        inputs, planned = inputs_for(plain), loadquant.plan(trial.folder, engine="pytorch", **options)
        output, share = model(**inputs).logits, held_bytes(model) / held_bytes(plain)
        assert share <= 0.6 and relative_error(output, plain(**inputs).logits) < 0.06
        assert planned.bytes_after / planned.bytes_before == pytest.approx(share, abs=0.05)
        model.save_pretrained(tmp_path)
        assert torch.equal(load(tmp_path)(**inputs).logits, output)
