"""Smoothed layers in ComfyUI: its forward pass, its patches and its save nodes."""

import comfy.lora
import comfy.model_patcher
import comfy.quant_ops
import pytest
import torch
from comfy_extras.nodes_model_merging import ModelMergeSimple, ModelSave
from graph import forward, load, loras, nodes_module, quantized_weights, save_quantized, stock_load
from made_up_timings import NOTHING_FASTER
from refusals import refused
from small_models import WIDTH, lora, saved, wan
from tensors import relative_error
from uneven_layer import LAYER, SHAPE, error, source, temporary_profile, with_lora

import loadquant

KEY, PROFILE = f"{LAYER}.weight", "smoothing.safetensors"
# A LoRA that ignored the factors would have an error of over 0.3.
LIMIT = 0.25


@pytest.fixture(scope="module", autouse=True)
def profile():
    with temporary_profile(PROFILE) as path:
        yield path


def smoothed(**settings):
    return load(saved(wan), format="nvfp4", profile=PROFILE, **settings)


def has_factors(model):
    return hasattr(model.model.get_submodule(LAYER), "pre_quant_scale")


def test_a_loader_smooths_and_the_cache_keeps_the_factors():
    first, second = smoothed(cache_gb=1), smoothed(cache_gb=1)
    assert first.model.get_submodule(LAYER).pre_quant_scale.min() < 0.4
    assert error(first, source()) < 0.06
    assert torch.equal(forward(first), forward(second))


def test_a_comfyui_that_ignores_the_factors_gets_none(monkeypatch, conversions, use_timings):
    use_timings(None)
    monkeypatch.setattr(nodes_module("measuring"), "timings_on", lambda *_: {"nvfp4": NOTHING_FASTER["nvfp4"]})
    monkeypatch.setitem(comfy.quant_ops.QUANT_ALGOS["nvfp4"], "parameters", {"weight_scale", "weight_scale_2"})
    assert error(smoothed(), source()) < 0.1 and conversions[-1].profile["smoothed"] == 0


def test_loras_are_right_in_the_loader_and_behind_it():
    name, change = lora("smoothing", LAYER, SHAPE, 2 * WIDTH**-0.5)
    merged, model = smoothed(loras=loras(name)), smoothed()
    assert has_factors(merged) and error(merged, source() + change) < 0.06
    once = with_lora(model, name)
    assert error(with_lora(once, name, 0.5), source() + 1.5 * change) < LIMIT
    assert error(once, source() + change) < LIMIT
    assert error(model, source()) < 0.06


@torch.inference_mode()
def test_a_lora_is_right_when_comfyui_is_short_of_vram():
    name, change = lora("smoothing", LAYER, SHAPE, 2 * WIDTH**-0.5)
    model = with_lora(smoothed(), name)
    model.patch_model(torch.device("cpu"), lowvram_model_memory=1)
    (function,) = model.model.get_submodule(LAYER).weight_function
    assert isinstance(function, comfy.model_patcher.LowVramPatch)
    assert error(model, source() + change, is_loaded=True) < 0.06
    # Dynamic VRAM rebuilds each patch around a copy of its tensors.
    function.prepare(None, None)
    assert error(model, source() + change, is_loaded=True) < 0.06
    model.unpatch_model()


def test_comfyuis_own_loader_applies_a_lora_wrongly_so_a_file_is_smoothed_only_on_request():
    name, change = lora("smoothing", LAYER, SHAPE, 2 * WIDTH**-0.5)
    model = smoothed()
    plain = stock_load(save_quantized("diffusion_models", "unsmoothed", model=model))
    assert not has_factors(plain) and error(with_lora(plain, name), source() + change) < LIMIT
    file = save_quantized("diffusion_models", "smoothed", model=model, smooth=True)
    assert torch.equal(forward(stock_load(file)), forward(model))
    assert error(with_lora(stock_load(file), name), source() + change) > 2 * LIMIT
    assert error(with_lora(load(file), name), source() + change) < LIMIT


@torch.inference_mode()
def test_comfyuis_save_node_never_writes_our_factors():
    with refused(loadquant.ErrorCode.UNSUPPORTED, "smoothed"):
        ModelSave().save(smoothed(), "refused")
    # The server sets this input in a workflow that has such a node.
    model = smoothed(is_for_file=True)
    ModelSave().save(model, "for-file")
    assert quantized_weights(model.model) and not has_factors(model)


def test_merge_nodes_and_readers_see_the_real_weight():
    name, change = lora("smoothing", LAYER, SHAPE, 2 * WIDTH**-0.5)
    ours, theirs = smoothed(), with_lora(stock_load(saved(wan)), name)
    assert relative_error(ours.model_state_dict()[KEY].float(), source()) < 0.2
    assert f"{LAYER}.pre_quant_scale" not in ours.model_state_dict()
    for pair in (ours, theirs), (theirs, ours), (stock_load(saved(wan)), with_lora(ours, name)):
        (merged,) = ModelMergeSimple().merge(*pair, 0.5)
        assert error(merged, source() + change / 2) < LIMIT


def test_a_weight_wrapper_gets_the_real_weight():
    """ComfyUI's training node adds its LoRA this way."""
    _, change = lora("smoothing", LAYER, SHAPE, 2 * WIDTH**-0.5)
    model = smoothed()
    model.add_weight_wrapper(KEY, lambda weight: weight + change.to(weight.dtype))
    assert error(model, source() + change) < 0.06
