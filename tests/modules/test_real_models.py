"""SmolLM2 and flan-t5-base, quantized while transformers loads them."""

import pydoc_data.topics
from functools import cache

import pytest
import torch
from sweeps import sampled
from tensors import relative_error
from torch_modules.module_checks import ERRORS, held_bytes, quantized_layers
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import loadquant
from loadquant import LoadquantConfig

# The worst layer's error, with real inputs. int8 rounds each input under one scale, so outliers cost it far more.
WORST_ERRORS = {format: 2 * error for format, error in ERRORS.items()} | {"int8": 0.15}
# These formats change a model's predictions, so they have a limit on the KL divergence from the source, in nats.
# Wrong weights give 11 and 40.
SMOLLM_DIVERGENCES = {"w3a8": 3.0, "int4-convrot": 4.5}
FLAN_T5_DIVERGENCES = {"w3a8": 0.16, "int4-convrot": 0.12}


@cache
def smollm_inputs(folder):
    return AutoTokenizer.from_pretrained(folder)("The capital of France is", return_tensors="pt")


@cache
def flan_t5_inputs(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer("translate English to German: The house is small.", return_tensors="pt")
    inputs["labels"] = tokenizer("Das Haus ist klein.", return_tensors="pt").input_ids
    return inputs


@torch.no_grad()
def check_each_layer(kind, folder, format, count, inputs, **sizes):
    """Each layer, given the inputs that it has in the source, is within its format's error. Returns both outputs."""
    source = kind.from_pretrained(folder, dtype=torch.float32, **sizes)
    model = kind.from_pretrained(folder, dtype=torch.float32, quantization_config=LoadquantConfig(format), **sizes)
    layers, errors = quantized_layers(model), []
    assert len(layers) == model.loadquant_report.converted == count
    # With only two blocks, SmolLM2 is mostly its embedding.
    assert model.loadquant_report.warning_codes == (["mostly-unquantized"] if "num_hidden_layers" in sizes else [])
    for name, layer in layers.items():
        source.get_submodule(name).register_forward_hook(
            lambda _, given, output, layer=layer: errors.append(relative_error(layer(*given), output))
        )
    expected, logits = source(**inputs).logits, model(**inputs).logits
    assert len(errors) == count and 0 < torch.tensor(errors).median() < 1.5 * ERRORS[format]
    assert max(errors) < WORST_ERRORS[format] and logits.isfinite().all()
    return logits, expected


def divergence(logits, expected):
    ours, theirs = logits.log_softmax(-1), expected.log_softmax(-1)
    return (theirs.exp() * (theirs - ours)).sum(-1).mean().item()


@pytest.mark.parametrize("format", ["int8-convrot", "w3a8"])
def test_the_first_blocks_of_smollm(smollm_folder, format):
    inputs = smollm_inputs(smollm_folder)
    outputs = check_each_layer(AutoModelForCausalLM, smollm_folder, format, 14, inputs, num_hidden_layers=2)
    assert relative_error(*outputs) < ERRORS[format]


@pytest.mark.parametrize("format", ["nvfp4", "int4-convrot"])
def test_the_first_blocks_of_flan_t5(flan_t5_folder, format):
    inputs, sizes = flan_t5_inputs(flan_t5_folder), {"num_layers": 1, "num_decoder_layers": 1}
    outputs = check_each_layer(AutoModelForSeq2SeqLM, flan_t5_folder, format, 18, inputs, **sizes)
    assert relative_error(*outputs) < ERRORS[format]


@pytest.mark.slow
@pytest.mark.parametrize("format", sampled(ERRORS, ["int8-convrot", "int4-convrot"]))
def test_smollm_in_each_format(smollm_folder, format):
    logits, expected = check_each_layer(AutoModelForCausalLM, smollm_folder, format, 210, smollm_inputs(smollm_folder))
    if format in SMOLLM_DIVERGENCES:
        assert divergence(logits, expected) < SMOLLM_DIVERGENCES[format]
    else:
        assert expected[0, -1].argmax() in logits[0, -1].topk(3).indices


@pytest.mark.slow
@pytest.mark.parametrize("format", sampled(ERRORS, ["nvfp4"]))
def test_flan_t5_in_each_format(flan_t5_folder, format):
    inputs = flan_t5_inputs(flan_t5_folder)
    logits, expected = check_each_layer(AutoModelForSeq2SeqLM, flan_t5_folder, format, 216, inputs)
    if format in FLAN_T5_DIVERGENCES:
        assert divergence(logits, expected) < FLAN_T5_DIVERGENCES[format]
    else:
        assert torch.equal(logits.argmax(-1), expected.argmax(-1))


@pytest.mark.slow
@torch.no_grad()
def test_a_budget_keeps_flan_t5s_head_apart_from_its_embedding(flan_t5_folder):
    """The config declares a tie, but the checkpoint has a head of its own."""
    inputs, sizes = flan_t5_inputs(flan_t5_folder), {"num_layers": 1, "num_decoder_layers": 1, "dtype": torch.float32}
    source = AutoModelForSeq2SeqLM.from_pretrained(flan_t5_folder, **sizes)
    config = LoadquantConfig(budget="27%", target="none")
    model = AutoModelForSeq2SeqLM.from_pretrained(flan_t5_folder, quantization_config=config, **sizes)
    assert model.shared.packed is model.decoder.embed_tokens.packed is not model.lm_head.packed
    assert held_bytes(model) <= 0.27 * held_bytes(source)
    assert relative_error(model(**inputs).logits, source(**inputs).logits) < 0.03


@pytest.mark.sweep
@torch.no_grad()
def test_smollm_generates_with_a_profile_and_without(smollm_folder, root, tmp_path):
    tokenizer, profile = AutoTokenizer.from_pretrained(smollm_folder), tmp_path / "profile.safetensors"

    def tokens(text, count):
        return tokenizer(" ".join(text.split())[:8000], return_tensors="pt").input_ids[:, :count]

    def load(config=None):
        return AutoModelForCausalLM.from_pretrained(smollm_folder, dtype=torch.float32, quantization_config=config)

    source, scored = load(), tokens((root / "LICENSE-APACHE").read_text(), 128)
    with loadquant.record(source) as recording:
        source.model(tokens(pydoc_data.topics.topics["compound"], 1100))
    recording.save(profile)
    expected, divergences = source(scored).logits, []
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    for path in [None, profile]:
        model = load(LoadquantConfig("nvfp4", profile=path))
        assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0])
        divergences.append(divergence(model(scored).logits, expected))
    assert divergences[1] < 0.8 * divergences[0]


@pytest.mark.sweep
@torch.no_grad()
def test_smollm_calibrates_itself(smollm_folder, root):
    text = " ".join((root / "LICENSE-APACHE").read_text().split())[:4000]
    ids = AutoTokenizer.from_pretrained(smollm_folder)(text, return_tensors="pt").input_ids[:, :512].view(2, -1)
    expected = AutoModelForCausalLM.from_pretrained(smollm_folder, dtype=torch.float32)(ids).logits
    for budget, limit in [(120_000_000, 0.009), (100_000_000, 0.024)]:
        config = LoadquantConfig(budget=budget, calibration="auto", target="none")
        model = AutoModelForCausalLM.from_pretrained(smollm_folder, quantization_config=config)
        assert held_bytes(model) <= budget
        measured = divergence(torch.nn.Module.float(model)(ids).logits, expected)
        assert measured < limit and 0.5 < model.loadquant_report.quality["value"] / measured < 2
