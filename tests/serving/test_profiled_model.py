"""SmolLM2, recorded on one text, converted with the profile, and run by transformers on another."""

import pydoc_data.topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import loadquant


@pytest.mark.sweep
@torch.no_grad()
def test_a_profile_lowers_the_divergence_and_its_scales_load(smollm_folder, root, tmp_path):
    tokenizer, profile = AutoTokenizer.from_pretrained(smollm_folder), tmp_path / "profile.safetensors"

    def tokens(text, count):
        return tokenizer(" ".join(text.split())[:8000], return_tensors="pt").input_ids[:, :count]

    def predictions(model):
        # The first call decodes the weights, to BF16, which a CPU multiplies slowly.
        model(scored[:, :1])
        for parameter in model.parameters():
            parameter.data = parameter.data.float()
        return model(scored).logits.log_softmax(-1)

    source = AutoModelForCausalLM.from_pretrained(smollm_folder, dtype=torch.float32)
    with loadquant.record(source) as recording:
        for topic in ("compound", "debugger"):
            source.model(tokens(pydoc_data.topics.topics[topic], 600))
    recording.save(profile)
    scored = tokens((root / "LICENSE-APACHE").read_text(), 256)
    expected = predictions(source)

    def load(**options):
        folder = tmp_path / "converted"
        report = loadquant.convert(smollm_folder, folder, True, dialect="compressed-tensors", target="none", **options)
        model, keys = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert report.converted == 210 and "transformers" in report.engines and not any(keys.values())
        return model

    def divergence(model):
        return float((expected.exp() * (expected - predictions(model))).sum(-1).mean())

    plain, calibrated = divergence(load(format="nvfp4")), divergence(load(format="nvfp4", profile=profile))
    assert calibrated < 0.75 * plain
    # The activations are rounded too. A scale that is inverted, or far off, gives several nats.
    assert calibrated < divergence(load(format="nvfp4", profile=profile, quantize_activations=True)) < 0.6

    # Under one scale for an input, the last bits of that scale move the figure between 0.04 and 0.065, and those
    # bits depend on the CPU that recorded. So this is the mean over scales up to 2% larger.
    model, draws = load(format="fp8", profile=profile), []
    for _ in range(5):
        draws.append(divergence(model))
        for name, parameter in model.named_parameters():
            if name.endswith("input_scale"):
                parameter *= 1.005
    assert sum(draws) / len(draws) < 0.06
