"""A layer that would be too inaccurate is left unquantized, regardless of how the model is loaded."""

import pytest
import torch
import transformers
from torch_modules.module_checks import quantized_layers

import loadquant

NAME = "model.layers.0.mlp.up_proj"


def test_both_routes_keep_the_layer_and_convert_the_rest(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 64}
    source = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=4)).bfloat16()
    source.get_submodule(NAME).weight.data[3, 200] = 6e4
    weight = source.get_submodule(NAME).weight.detach().clone()
    source.save_pretrained(tmp_path)
    config = loadquant.LoadquantConfig("nvfp4", target="none")
    with pytest.warns(UserWarning, match=NAME):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    source = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    report = loadquant.quantize_model(source, format="nvfp4", target="none")
    for model, converted in [(source, report.converted), (loaded, loaded.loadquant_report.converted)]:
        assert len(quantized_layers(model)) == converted == 6
        assert torch.equal(model.get_submodule(NAME).weight, weight)
    tokens = torch.arange(8)[None]
    assert torch.equal(loaded(tokens).logits, source(tokens).logits)
