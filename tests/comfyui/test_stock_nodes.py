"""ComfyUI's nodes that read or patch weights, behind our loaders."""

import gc
import weakref
from functools import cache
from pathlib import Path

import comfy.cldm.cldm
import comfy.controlnet
import comfy.hooks
import comfy.model_detection
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.utils
import folder_paths
import pytest
import torch
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy_extras.nodes_model_merging import CLIPMergeSimple, ModelMergeSimple, ModelSave, ModelSubtract
from graph import (
    FORMATS,
    WEIGHT_ERROR,
    encode,
    forward,
    load,
    loras,
    nodes_module,
    quantized_weights,
    run,
    save_quantized,
    stock_load,
)
from refusals import refused
from small_models import TEXT_WIDTH, WIDTH, checkpoint, lora, random_state, save, saved, t5, wan
from sweeps import sampled
from tensors import random_weight, relative_error

import loadquant

LAYER = "diffusion_model.blocks.0.ffn.0"
EMBEDDING = "t5xxl.transformer.shared"


@cache
def other_wan():
    return {key: tensor.flip(0) for key, tensor in wan().items()}


@torch.inference_mode()
def patched_weight(patcher, layer):
    comfy.model_management.load_models_gpu([patcher])
    return patcher.model.get_submodule(layer).weight.dequantize().float()


def load_t5(state=t5, **settings):
    return run("LoadquantTextEncoderLoader", clip_name=saved(state, "text_encoders"), type="mochi", **settings)[0]


@pytest.mark.parametrize(
    ("first", "second"),
    sampled([*zip(FORMATS, FORMATS), ("auto", "int8"), ("fp8", "int8")], [("int8",) * 2]),
)
def test_two_models_are_merged(first, second):
    one, other = load(saved(wan), format=first), load(saved(other_wan), format=second).clone()
    with torch.inference_mode():
        (merged,) = ModelMergeSimple().merge(one, other, 0.25)
    key = "blocks.0.ffn.0.weight"
    expected = 0.25 * wan()[key].float() + 0.75 * other_wan()[key].float()
    # The weights are rounded twice, the second time at random.
    limit = 2.5 * WEIGHT_ERROR.get(first, WEIGHT_ERROR[second])
    assert relative_error(patched_weight(merged, LAYER), expected) < limit
    assert forward(merged).isfinite().all()


def test_quantized_models_are_not_subtracted():
    one, other = (load(saved(model), format="int8") for model in (wan, other_wan))
    with refused(loadquant.ErrorCode.UNSUPPORTED), torch.inference_mode():
        ModelSubtract().merge(one, other, 1.0)


@pytest.mark.slow
def test_two_text_encoders_are_merged_with_their_embeddings(small_text_encoders):
    def other_t5():
        return t5() | {"shared.weight": t5()["shared.weight"].flip(0)}

    one, other = (load_t5(state, format="int8", budget="1MB") for state in (t5, other_t5))
    assert EMBEDDING in quantized_weights(one.cond_stage_model)
    with torch.inference_mode():
        (merged,) = CLIPMergeSimple().merge(one, other, 0.0)
    assert relative_error(encode(merged), encode(other)) < 0.05 < 0.5 < relative_error(encode(one), encode(other))


def test_a_model_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        reference = weakref.ref(load(saved(wan), format="int8").clone())
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("format", sampled(FORMATS, ["int8"]))
def test_comfyuis_save_node_writes_the_same_model(format):
    model = load(saved(wan), format=format)
    with torch.inference_mode():
        ModelSave().save(model, f"stock-{format}")
    (file,) = Path(folder_paths.get_output_directory()).glob(f"stock-{format}_*")
    file.rename(Path(folder_paths.models_dir, "diffusion_models", file.name))
    assert torch.equal(forward(stock_load(file.name)), forward(model))


@torch.inference_mode()
def test_a_diff_controlnet_adds_its_difference_to_the_weights(monkeypatch):
    """ComfyUI detects only UNets of full size, so this small one is wrapped as a loader's is."""
    config = {"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 64, "num_res_blocks": [1]}
    config |= {"channel_mult": [1], "num_heads": 1, "use_spatial_transformer": True, "context_dim": 64}
    config |= {"transformer_depth": [1], "transformer_depth_output": [1, 1], "transformer_depth_middle": 1}
    shapes_only = {"operations": comfy.ops.disable_weight_init, "device": "meta"}
    source = random_state(
        UNetModel(**config | {"transformer_depth": [1], "transformer_depth_output": [1, 1]}, **shapes_only)
    )
    key, state = "middle_block.1.transformer_blocks.0.attn1.to_q.weight", dict(source)
    loadquant.quantize_state_dict(state, recipe="all-linear", format="int8", include=key, target="none")
    operations = comfy.ops.mixed_precision_ops(compute_dtype=torch.float32)
    unet = UNetModel(**config, operations=operations)
    unet.load_state_dict(state, strict=False)
    cpu = torch.device("cpu")
    model = comfy.model_patcher.ModelPatcher(torch.nn.ModuleDict({"diffusion_model": unet}), cpu, cpu)
    nodes_module("internals").adopt(model, None, None)

    differences = random_state(comfy.cldm.cldm.ControlNet(**config, hint_channels=3, **shapes_only))
    file = {f"control_model.{name}": tensor for name, tensor in differences.items()} | {"difference": torch.zeros(1)}
    monkeypatch.setattr(comfy.model_detection, "model_config_from_unet", lambda *_, **__: Detected(config))
    (control,) = run("DiffControlNetLoader", model=model, control_net_name=save("controlnet", "diff", file))
    expected = source[key].float() + differences[key]
    assert relative_error(control.control_model.state_dict()[key], expected) < WEIGHT_ERROR["int8"]


class Detected:
    supported_inference_dtypes = (torch.float32,)

    def __init__(self, unet_config):
        self.unet_config = dict(unet_config)


def test_a_hook_lora_is_refused_on_a_quantized_model():
    name, _ = lora("hook", LAYER, (4 * WIDTH, WIDTH), 0.1)
    hooks = comfy.hooks.create_hook_lora(comfy.utils.load_torch_file(folder_paths.get_full_path("loras", name)), 1, 1)
    target = comfy.hooks.create_target_dict(comfy.hooks.EnumWeightTarget.Model)
    with refused(loadquant.ErrorCode.UNSUPPORTED):
        load(saved(wan), format="int8").clone().register_all_hook_patches(hooks, target, {}, comfy.hooks.HookGroup())


def test_a_loader_that_is_told_to_keep_floats_does_so_but_still_saves_a_quantized_file():
    model = load(saved(wan), format="int8", left_because="a node needs it.")
    assert not quantized_weights(model.model)
    name = save_quantized("diffusion_models", "kept", model=model)
    assert torch.equal(forward(stock_load(name)), forward(load(saved(wan), format="int8")))
    assert not quantized_weights(load(name, format="bf16", left_because="a node needs it.").model)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["int8", "int8-convrot"])
def test_the_lora_node_patches_a_quantized_embedding(small_text_encoders, format):
    name, change = lora("embedding", f"text_encoders.{EMBEDDING}", (32128, TEXT_WIDTH), 1.0)
    clip = load_t5(format=format, budget="1MB")
    assert EMBEDDING in quantized_weights(clip.cond_stage_model)
    _, patched = run("LoraLoader", model=None, clip=clip, lora_name=name, strength_model=0, strength_clip=1)
    before = encode(clip)
    assert relative_error(patched_weight(patched.patcher, EMBEDDING), t5()["shared.weight"] + change) < 0.02
    assert relative_error(encode(patched), before) > 0.5
    assert torch.equal(encode(clip), before)


def test_an_embedding_that_dynamic_vram_has_patched_is_not_taken_for_codes(small_text_encoders, monkeypatch):
    """Dynamic VRAM needs a GPU. As there, the cast returns the patched weight in floats."""
    table = load_t5(format="int8", budget="1MB").cond_stage_model.get_submodule(EMBEDDING)
    floats, tokens = random_weight(8, TEXT_WIDTH, dtype=torch.float32), torch.arange(8)
    table.weight_lowvram_function = lambda _: floats
    monkeypatch.setattr(comfy.ops, "cast_bias_weight", lambda *_, **__: (floats, None, None))
    assert torch.equal(table(tokens, out_dtype=torch.float32), floats)


def test_the_checkpoint_loader_merges_a_t5_lora(small_text_encoders):
    layer = "text_encoders.t5xxl.transformer.encoder.block.0.layer.1.DenseReluDense.wo"
    name, _ = lora("checkpoint-t5", layer, (TEXT_WIDTH, 512), WIDTH**-0.5)
    file = saved(checkpoint, "checkpoints")
    _, stock, _ = run("CheckpointLoaderSimple", ckpt_name=file)
    _, patched = run("LoraLoader", model=None, clip=stock, lora_name=name, strength_model=0, strength_clip=1)
    _, merged, *_ = run("LoadquantCheckpointLoader", ckpt_name=file, format="int8", loras=loras(name))
    expected = encode(patched)
    assert relative_error(encode(merged), expected) < 0.05 < 0.5 < relative_error(encode(stock), expected)
