"""Adding, saving, fusing and removing adapters on a quantized model."""

import diffusers
import peft
import pytest
import torch
from diffusion_models import FLUX
from refusals import refused
from safetensors.torch import load_file
from tensors import relative_error
from torch import nn

import loadquant
from loadquant import ErrorCode, LoadquantConfig

INT8 = {"format": "int8", "target": "none"}


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def partly_quantized():
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
    assert loadquant.quantize_model(model, exclude="0", **INT8).converted == 1
    return model


def small_flux():
    return FLUX.kind(**FLUX.config | {"num_layers": 1, "num_single_layers": 0})


def lora(*targets):
    return peft.LoraConfig(r=4, target_modules=list(targets), init_lora_weights=False)


@pytest.mark.parametrize("kind", ["LoHa", "LoKr", "OFT", "IA3", "Vera", "HRA"])
def test_any_adapter_is_unloaded(kind):
    model, inputs = partly_quantized(), torch.randn(3, 256)
    expected, more = model(inputs), {"feedforward_modules": []} if kind == "IA3" else {}
    adapted = peft.get_peft_model(model, getattr(peft, f"{kind}Config")(target_modules=["0", "1"], **more))
    assert torch.equal(adapted.unload()(inputs), expected)


def test_a_layer_rejects_any_weight_but_its_own():
    layer = partly_quantized()[1]
    for weight in [partly_quantized()[1].weight, layer.weight.t()]:
        with refused(ErrorCode.UNSUPPORTED, tensor="1.weight"):
            layer.weight = weight


@pytest.mark.parametrize("method", ["merge_adapter", "merge_and_unload"])
def test_peft_merges_nothing_or_everything(method):
    model, inputs = peft.get_peft_model(partly_quantized(), lora("0", "1")), torch.randn(3, 256)
    model.add_adapter("floats", lora("0"))
    layer = model.base_model.model[0].base_layer
    weight, expected = layer.weight.clone(), model(inputs)
    with refused(ErrorCode.UNSUPPORTED, tensor="1.weight"):
        getattr(model, method)()
    assert torch.equal(layer.weight, weight) and torch.equal(model(inputs), expected)
    getattr(model, method)(adapter_names=["floats"])
    assert not torch.equal(layer.weight, weight)


def test_diffusers_fuses_nothing_in_a_model_or_a_pipeline():
    model, encoder = small_flux(), peft.inject_adapter_in_model(lora("1"), partly_quantized())
    model.add_adapter(lora("x_embedder", "to_v"))
    absent = dict.fromkeys(["vae", "tokenizer", "text_encoder_2", "tokenizer_2", "scheduler"])
    pipeline = diffusers.FluxPipeline(transformer=model, text_encoder=encoder, **absent)
    weight, expected = model.x_embedder.base_layer.weight.clone(), FLUX.run(model)
    with refused(ErrorCode.UNSUPPORTED, tensor="1.weight"):
        pipeline.fuse_lora(["transformer", "text_encoder"])
    loadquant.quantize_model(model, **INT8)
    assert relative_error(adapted := FLUX.run(model), expected) < 0.003
    with refused(ErrorCode.UNSUPPORTED, tensor="transformer_blocks.0.attn.to_v.weight"):
        model.fuse_lora(lora_scale=0.5)
    assert torch.equal(model.x_embedder.base_layer.weight, weight) and torch.equal(FLUX.run(model), adapted)


def test_a_lora_is_saved_and_the_model_is_cast(tmp_path):
    small_flux().save_pretrained(tmp_path)
    model = FLUX.load(tmp_path, quantization_config=LoadquantConfig(**INT8))
    model.add_adapter(lora("to_v"))
    model.save_lora_adapter(tmp_path / "lora")
    saved = load_file(tmp_path / "lora" / "pytorch_lora_weights.safetensors")
    layer, expected = model.transformer_blocks[0].attn.to_v, FLUX.run(model)
    assert torch.equal(saved["transformer_blocks.0.attn.to_v.lora_B.weight"], layer.lora_B["default"].weight)
    assert relative_error(FLUX.run(model.to(torch.bfloat16), torch.bfloat16), expected) < 0.02


def test_an_ip_adapter_loads_into_a_unet(tmp_path):
    kind = diffusers.UNet2DConditionModel
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    kind(**blocks, block_out_channels=[32], layers_per_block=1, cross_attention_dim=32).save_pretrained(tmp_path)
    projection = {"proj.weight": torch.randn(128, 32), "proj.bias": torch.zeros(128)}
    projection |= {"norm.weight": torch.ones(32), "norm.bias": torch.zeros(32)}
    layers = {f"1.to_{name}_ip.weight": torch.randn(32, 32) for name in "kv"}
    inputs, image = (torch.randn(1, 4, 4, 4), 1, torch.randn(1, 3, 32)), {"image_embeds": [torch.randn(1, 1, 32)]}

    def output(**given):
        model = kind.from_pretrained(tmp_path, **given)
        # A pipeline only makes this call.
        model._load_ip_adapter_weights([{"image_proj": projection, "ip_adapter": layers}])
        return model(*inputs, added_cond_kwargs=image).sample

    assert 0 < relative_error(output(quantization_config=LoadquantConfig(recipe="all-linear", **INT8)), output()) < 0.02
