"""SmolLM2 in vLLM's own model, with torch's attention and matmul in place of its kernels."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm_loading import load
from vllm_weights import decoded_weights

import loadquant


def attend(layer, *query_key_value, **_):
    heads = [part.reshape(len(part), -1, layer.head_size).transpose(0, 1) for part in query_key_value]
    outputs = F.scaled_dot_product_attention(*heads, is_causal=True, scale=layer.impl.scale, enable_gqa=True)
    return outputs.transpose(0, 1).flatten(1)


def logits_in_vllm(folder, tokens):
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.linear import LinearBase

    model, config = load(folder)
    weights = {name: part.float() for name, part in model.named_parameters()} | decoded_weights(model)
    by_layer = {
        layer: weights[f"{name}.weight"] for name, layer in model.named_modules() if isinstance(layer, LinearBase)
    }
    (embedding,) = (weight for name, weight in weights.items() if name.endswith("embed_tokens.weight"))

    def multiply(layer, inputs, bias=None):
        return F.linear(inputs.float(), by_layer[layer], bias).to(inputs.dtype)

    with pytest.MonkeyPatch.context() as patch, set_current_vllm_config(config), set_forward_context(None, config):
        patch.setattr(Attention, "forward", attend)
        for layer in by_layer:
            patch.setattr(layer.quant_method, "apply", multiply)
        return F.linear(model(tokens, torch.arange(len(tokens))).float(), embedding)


@pytest.mark.parametrize(
    ("options", "formats"),
    [({"format": "w4a16"}, {"w4a16"}), ({"budget": "50%"}, {"fp8-channel", "nvfp4"})],
    ids=["w4a16", "budget"],
)
@torch.no_grad()
def test_it_predicts_what_the_dequantized_model_does(smollm_folder, root, tmp_path, options, formats):
    text = " ".join((root / "LICENSE-APACHE").read_text().split())[:2000]
    tokens = AutoTokenizer.from_pretrained(smollm_folder)(text, return_tensors="pt").input_ids[0, :64]
    report = loadquant.convert(smollm_folder, tmp_path / "out", engine="vllm", target="sm_89", **options)
    assert {layer["format"] for layer in report.layers} - {None} == formats

    loadquant.convert(tmp_path / "out", tmp_path / "plain", format="f32")
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", dtype=torch.float32)
    expected = plain(tokens[None]).logits[0].log_softmax(-1)
    actual = logits_in_vllm(tmp_path / "out", tokens).log_softmax(-1)
    # What is left is the error of vLLM's BF16 activations.
    assert (expected.exp() * (expected - actual)).sum(-1).mean() < 0.01
