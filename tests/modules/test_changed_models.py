"""Replacing layers of a quantized model, and moving adapters between quantized and unquantized models."""

import copy
import json

import diffusers
import peft
import pytest
import torch
import transformers
from refusals import refused
from tensors import relative_error
from torch import nn
from torch_modules.module_checks import quantized_layers

import loadquant
from loadquant import ErrorCode, LoadquantConfig
from transformers_catalogue.small_models import Specimen

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IDS = torch.arange(3, 15)[None]
SMALLEST = {"format": "int8-convrot", "budget": "1%", "target": "none"}


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def build(name="LlamaForCausalLM", tied=False):
    return Specimen("", name, {"num_hidden_layers": 1, "tie_word_embeddings": tied}).build().float()


def quantized(model, **options):
    model = copy.deepcopy(model)
    loadquant.quantize_model(model, **SMALLEST | options)
    return model


def lora(targets, **more):
    return peft.LoraConfig(target_modules=targets, init_lora_weights=False, **more)


def loaded_both_ways(model, folder):
    in_transformers = copy.deepcopy(model)
    in_transformers.load_adapter(folder)
    return in_transformers, peft.PeftModel.from_pretrained(copy.deepcopy(model), folder)


@pytest.mark.parametrize(
    ("change", "tied"),
    [("resize", False), ("input", False), ("input", True), ("output", True), ("all", False)],
)
def test_a_model_is_saved_as_it_is_after_layers_are_replaced(change, tied, tmp_path):
    source, load = build(tied=tied), transformers.LlamaForCausalLM.from_pretrained
    source.save_pretrained(tmp_path / "source")
    config = LoadquantConfig(**SMALLEST, exclude="embed_tokens" if change == "resize" else None)
    model = load(tmp_path / "source", quantization_config=config)
    if change == "resize":
        model.resize_token_embeddings(source.config.vocab_size + 8, mean_resizing=False)
    elif change == "input":
        model.set_input_embeddings(nn.Embedding(*source.lm_head.weight.shape))
    elif change == "output":
        model.set_output_embeddings(nn.Linear(*source.lm_head.weight.shape[::-1], bias=False))
    else:
        unquantized = load(tmp_path / "source")
        model.model, model.lm_head = unquantized.model, unquantized.lm_head
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(load(tmp_path / "saved")(IDS).logits, model(IDS).logits)
    saved = json.loads((tmp_path / "saved" / "config.json").read_text()).get("quantization_config", {"layouts": []})
    assert {name for group in saved["layouts"] for name in group["layers"]} == set(quantized_layers(model))


def test_a_diffusers_model_is_saved_after_a_layer_is_replaced(tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
    source, inputs = diffusers.UNet2DModel(4, block_out_channels=[64], **blocks), (torch.randn(1, 3, 4, 4), 5)
    quantized(source).save_pretrained(tmp_path / "first")
    model = type(source).from_pretrained(tmp_path / "first")
    assert quantized_layers(model.time_embedding)
    model.time_embedding = source.time_embedding
    model.save_pretrained(tmp_path / "second")
    assert torch.equal(type(source).from_pretrained(tmp_path / "second")(*inputs).sample, model(*inputs).sample)


@pytest.mark.parametrize("targets", [["gate_proj", "up_proj", "down_proj", "q_proj"], "all-linear"])
def test_module_names_select_quantized_experts(targets, tmp_path):
    def size(model):
        return sum(it.numel() for key, it in model.named_parameters() if "lora_" in key)

    source = build("Qwen3MoeForCausalLM")
    model, adapted = quantized(source), peft.get_peft_model(source, lora(targets))
    adapted.save_pretrained(tmp_path)
    assert any("experts.lora_A" in key for key in adapted.state_dict())
    for same in loaded_both_ways(model, tmp_path):
        assert size(same) == size(adapted) and relative_error(same(IDS).logits, adapted(IDS).logits) < 0.04
    assert size(peft.get_peft_model(model, lora(targets))) == size(adapted)


@pytest.mark.parametrize("dimensions", [1, 2, 3])
@pytest.mark.parametrize("use_dora", [False, True])
def test_a_lora_on_a_convolution(dimensions, use_dora):
    source = nn.Sequential(getattr(nn, f"Conv{dimensions}d")(128, 64, 2))
    model, inputs, results = quantized(source), torch.randn(1, 128, *[3] * dimensions), []
    assert quantized_layers(model)
    for base in model, source:
        torch.manual_seed(1)
        adapted = peft.get_peft_model(base, lora(["0"], use_dora=use_dora))
        with torch.enable_grad():
            output = adapted(inputs)
            results.append(
                [output.detach(), *torch.autograd.grad(output.square().sum(), base[0].lora_A.default.weight)]
            )
    assert all(relative_error(ours, theirs) < 0.03 for ours, theirs in zip(*results))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_an_adapter_for_the_embedding_moves_between_models(is_quantized, tied, tmp_path):
    source = build(tied=tied)
    model = quantized(source)
    adapted = peft.get_peft_model(copy.deepcopy(model if is_quantized else source), lora(["embed_tokens", "lm_head"]))
    adapted.save_pretrained(tmp_path)
    for same in *loaded_both_ways(source, tmp_path), *loaded_both_ways(model, tmp_path):
        assert relative_error(same(IDS).logits, adapted(IDS).logits) < 0.04


@pytest.mark.parametrize("format", ["int8", "fp8", "nvfp4", "w4a8"])
def test_an_adapter_with_a_trained_token_is_refused(format, tmp_path):
    source = build()
    model, adapted = quantized(source, format=format), peft.get_peft_model(source, lora(["embed_tokens"]))
    adapted.save_pretrained(tmp_path)
    loaded_both_ways(model, tmp_path)
    source.model.embed_tokens.base_layer.weight[5].neg_()
    adapted.save_pretrained(tmp_path)
    for load in type(model).load_adapter, peft.PeftModel.from_pretrained:
        with refused(ErrorCode.UNSUPPORTED, tensor="model.embed_tokens.weight"):
            load(copy.deepcopy(model), tmp_path)


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PromptEncoderConfig])
def test_prompt_learning_finds_the_embedding(kind):
    source, outputs = build(tied=True), []
    for base in quantized(source), source:
        torch.manual_seed(1)
        outputs.append(peft.get_peft_model(base, kind(task_type="CAUSAL_LM", num_virtual_tokens=3))(IDS).logits)
    assert 0 < relative_error(*outputs) < 0.04


def test_modules_to_save_must_be_excluded():
    config = lora(["q_proj"], modules_to_save=["lm_head"])
    with refused(ErrorCode.UNSUPPORTED, tensor="lm_head.weight"):
        peft.get_peft_model(quantized(build()), config)
    assert peft.get_peft_model(quantized(build(), exclude="lm_head"), config).lm_head.weight.requires_grad
