"""SVDQuant in ComfyUI, which loads it only because the nodes are installed."""

import comfy.model_management
import comfy.ops
import comfy.quant_ops
import kitchen
import pytest
import torch
from comfy_extras.nodes_model_merging import ModelMergeSimple
from graph import (
    forward,
    load,
    loras,
    noise,
    quantized_weights,
    run,
    save_quantized,
    stock_load,
    with_switch,
)
from refusals import refused
from small_models import TEXT_WIDTH, WIDTH, checkpoint, flux, lora, path_of, save, saved, t5, wan
from tensors import relative_error
from uneven_layer import LAYER, SHAPE, TOKENS, error, source, temporary_profile, with_lora

import loadquant

MARKER = "svdquant_w4a4"
PROFILE = "svdquant.safetensors"


@pytest.fixture(scope="module", autouse=True)
def profile():
    with temporary_profile(PROFILE) as path:
        yield path


def svdquant(**settings):
    return load(saved(wan), format="svdquant", profile=PROFILE, **settings)


def formats_of(model):
    return {model.model.get_submodule(name).quant_format for name in quantized_weights(model.model)}


def a_lora():
    return lora("svdquant", LAYER, SHAPE, 0.3 * WIDTH**-0.5)


def sample(model, seed=0):
    is_flux = model.model.model_config.unet_config["image_model"] == "flux"
    prompt = [[noise(1, 16, TEXT_WIDTH if is_flux else 4096), {"pooled_output": noise(1, 64)}]]
    latent = {"samples": torch.zeros(1, 16, 16, 16) if is_flux else torch.zeros(1, 16, 2, 16, 16)}
    settings = {"seed": seed, "steps": 3, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
    return run("KSampler", model=model, positive=prompt, negative=prompt, latent_image=latent, **settings)[0]["samples"]


@pytest.mark.parametrize("family", [flux, wan])
def test_a_recorded_model_samples_more_accurately_than_in_int4_convrot(family):
    original, name = stock_load(saved(family)), f"svdquant-{family.__name__}"
    sample(run("LoadquantRecord", model=original, name=name)[0], seed=1)
    models = [load(saved(family), format=it, profile=f"{name}.safetensors") for it in ("svdquant", "int4-convrot")]
    expected = sample(original)
    ours, other = (relative_error(sample(model), expected) for model in models)
    assert formats_of(models[0]) == {MARKER} and 0 < ours < 0.9 * other
    path_of("loadquant_profiles", f"{name}.safetensors").unlink()


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_a_layer_uses_comfy_kitchens_kernel(mode, profile):
    state = {"blocks.0.ffn.0.weight": source()}
    loadquant.quantize_state_dict(state, recipe="all-linear", format="svdquant", profile=profile)
    expected = torch.nn.functional.linear(TOKENS, kitchen.svdquant_tensor(state, "blocks.0.ffn.0"))
    with mode():
        layer = comfy.ops.mixed_precision_ops(compute_dtype=torch.float32).Linear(WIDTH, 4 * WIDTH, bias=False)
        layer.load_state_dict({key.removeprefix("blocks.0.ffn.0."): part for key, part in state.items()})
        inputs = TOKENS.clone().requires_grad_(mode is torch.enable_grad)
        output = layer(inputs[None])[0]
        assert relative_error(output, expected) < 1e-5
        assert relative_error(layer(TOKENS.half()), expected) < 0.03
    if inputs.requires_grad:
        output.sum().backward()
        assert relative_error(inputs.grad[0], kitchen.decode(state, "blocks.0.ffn.0").sum(0)) < 1e-4


@pytest.mark.parametrize("device", [None, torch.device("cpu")])
@torch.inference_mode()
def test_a_layer_stays_quantized_when_it_is_loaded_onto_a_device(profile, device):
    """The checkpoint and text encoder loaders name a device, and the diffusion loader does not."""
    state = {"blocks.0.ffn.0.weight": source()}
    loadquant.quantize_state_dict(state, recipe="all-linear", format="svdquant", profile=profile)
    layer = comfy.ops.mixed_precision_ops().Linear(WIDTH, 4 * WIDTH, bias=False, device=device)
    layer.load_state_dict({key.removeprefix("blocks.0.ffn.0."): part for key, part in state.items()})
    assert quantized_weights(layer) and torch.equal(layer.weight._qdata, state["blocks.0.ffn.0.weight"])


@pytest.mark.slow
def test_a_checkpoint_samples_as_its_diffusion_model_does(small_text_encoders):
    sample(run("LoadquantRecord", model=stock_load(saved(flux)), name="svdquant-checkpoint")[0], seed=1)
    settings = {"format": "svdquant", "profile": "svdquant-checkpoint.safetensors"}
    model, clip, *_ = run("LoadquantCheckpointLoader", ckpt_name=saved(checkpoint, "checkpoints"), **settings)
    assert formats_of(model) == {MARKER} and quantized_weights(clip.cond_stage_model)
    assert torch.equal(sample(model), sample(load(saved(flux), **settings)))
    path_of("loadquant_profiles", settings["profile"]).unlink()


@pytest.mark.parametrize("format", ["svdquant", "int8-convrot"])
def test_a_lora_node_works_after_unload_models(format):
    with torch.inference_mode():
        model, (name, change) = load(saved(wan), format=format, profile=PROFILE), a_lora()
    forward(model)
    comfy.model_management.unload_all_models()  # The server calls this outside inference mode.
    assert error(with_lora(model, name), source() + change) < 0.1


def test_the_cache_gives_the_same_model():
    first = svdquant(cache_gb=1)
    second, report = run(
        "LoadquantDiffusionLoader", unet_name=saved(wan), format="svdquant", profile=PROFILE, cache_gb=1
    )
    assert "cache-hit" in report.notes and error(first, source()) < 0.04
    assert torch.equal(forward(first), forward(second))


def test_loras_are_right_in_the_loader_and_behind_it():
    (name, change), model = a_lora(), svdquant()
    assert error(model, source() + change) > 0.2
    assert error(svdquant(loras=loras(name)), source() + change) < 0.04
    assert error(with_lora(model, name), source() + change) < 0.1
    assert error(model, source()) < 0.04


@torch.inference_mode()
def test_an_offloaded_model_runs_with_and_without_a_lora():
    name, change = a_lora()
    for model, weight in (svdquant(), source()), (with_lora(svdquant(), name), source() + change):
        model.patch_model(torch.device("cpu"), lowvram_model_memory=1)
        assert model.model.model_lowvram and error(model, weight, is_loaded=True) < 0.04
        model.unpatch_model()


@torch.inference_mode()
def test_a_weight_survives_the_flat_buffer_of_dynamic_vram():
    from comfy import memory_management

    weight = svdquant().model.get_submodule(LAYER).weight
    buffer = torch.zeros(memory_management.vram_aligned_size([weight]), dtype=torch.uint8)
    (copy,) = memory_management.interpret_gathered_like([weight], buffer)
    assert torch.equal(copy.copy_(weight).dequantize(), weight.dequantize())


def test_a_merge_node_sees_the_real_weight():
    name, change = a_lora()
    pair = svdquant(), with_lora(stock_load(saved(wan)), name)
    for models in (pair, pair[::-1]):
        assert error(ModelMergeSimple().merge(*models, 0.5)[0], source() + change / 2) < 0.08


def test_a_saved_file_needs_the_nodes_and_says_so(monkeypatch):
    model = svdquant()
    (report,) = run("LoadquantSave", filename_prefix="svdquant-warning", model=model)
    assert "needs-loadquant-nodes" in report.warnings
    file = save_quantized("diffusion_models", "svdquant", model=model)
    for loaded in (stock_load(file), load(file), load(file, format="svdquant")):
        assert torch.equal(forward(loaded), forward(model))
    name, change = a_lora()
    assert error(load(file, loras=loras(name)), source() + change) < 0.04

    # ComfyUI as it is without the nodes must refuse the file, and not misread it.
    monkeypatch.setattr(comfy.ops, "_load_quantized_module", comfy.ops._load_quantized_module.args[0])
    monkeypatch.delitem(comfy.quant_ops.QUANT_ALGOS, MARKER)
    with pytest.raises(KeyError, match=MARKER):
        stock_load(file)


def test_a_lora_keeps_the_rank_of_a_file(profile):
    state, (name, change) = wan(), a_lora()
    loadquant.quantize_state_dict(state, format="svdquant", profile=profile, rank=48)
    model = load(save("diffusion_models", "rank-48", state), loras=loras(name), profile=PROFILE)
    assert {weight.params.proj_up.shape[1] for weight in quantized_weights(model.model).values()} == {48}
    assert error(model, source() + change) < 0.04


def test_another_tools_variant_is_refused(profile):
    state, layer = wan(), LAYER.removeprefix("diffusion_model.")
    loadquant.quantize_state_dict(state, format="svdquant", profile=profile)
    marker = kitchen.marker_tensor({"format": MARKER, "act_unsigned": True})
    for change in {f"{layer}.comfy_quant": marker}, {f"{layer}.weight_scale": torch.ones(SHAPE[0], WIDTH // 64)}:
        with refused(loadquant.ErrorCode.UNSUPPORTED, f"{layer}.weight"):
            stock_load(save("diffusion_models", f"variant-{next(iter(change))}", state | change))


def test_without_a_profile_a_loader_refuses_and_the_switch_uses_another_format():
    with refused(loadquant.ErrorCode.INVALID_OPTIONS, "svdquant", "profile"):
        load(saved(wan), format="svdquant")
    (model,), report = with_switch("UNETLoader", "svdquant", unet_name=saved(wan), weight_dtype="default")
    assert "other-format" in report.warnings and formats_of(model) and MARKER not in formats_of(model)


def test_a_text_encoder_gets_another_format(small_text_encoders):
    clip, report = run(
        "LoadquantTextEncoderLoader", clip_name1=saved(t5, "text_encoders"), type="sd3", format="svdquant"
    )
    assert "other-format" in report.notes and quantized_weights(clip.cond_stage_model)
