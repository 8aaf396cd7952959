"""LoRAs given to the loader, and stock LoRA nodes behind it."""

from itertools import product

import pytest
import torch
from comfy_extras.nodes_model_merging import ModelMergeSimple
from graph import (
    FORMATS,
    WEIGHT_ERROR,
    encode,
    forward,
    load,
    loras,
    noise,
    quantized_weights,
    run,
    stock_load,
    stock_output,
)
from small_models import TEXT_WIDTH, WIDTH, flux, flux_with_diffusers_names, lora, path_of, save, saved, t5, wan
from sweeps import sampled
from tensors import assert_same_state, relative_error

import loadquant

LAYER, SHAPE = "diffusion_model.blocks.0.ffn.0", (4 * WIDTH, WIDTH)
WEIGHT_SIZE = WIDTH**-0.5


def patched_by_stock_node(model, name):
    return run("LoraLoaderModelOnly", model=model, lora_name=name, strength_model=1.0)[0]


def share(actual, intended):
    """How much of the intended change is in the actual one. Rounding noise is at right angles to it."""
    return ((actual * intended).sum() / intended.square().sum()).item()


def patched_weight(model):
    forward(model)
    return quantized_weights(model.model)[LAYER].dequantize().double()


@pytest.mark.parametrize("format", sampled(FORMATS, ["fp8", "int8-convrot"]))
def test_stock_lora_node_works_behind_the_loader(format):
    name, _ = lora("strong", LAYER, SHAPE, 2 * WEIGHT_SIZE)
    model, stock = load(saved(wan), format=format), stock_load(saved(wan))
    plain, effect = forward(model), forward(patched_by_stock_node(stock, name)) - stock_output(wan)
    assert 0.85 < share(forward(patched_by_stock_node(model, name)) - plain, effect) < 1.15
    assert torch.equal(forward(model), plain)


@pytest.mark.parametrize("format", sampled(["fp8", "int8", "nvfp4"], ["fp8"]))
def test_small_lora_survives_only_if_merged_first(format):
    name, change = lora("faint", LAYER, SHAPE, WEIGHT_SIZE * WEIGHT_ERROR[format] / 10)
    source = wan()["blocks.0.ffn.0.weight"].double()
    model = load(saved(wan), format=format)
    plain = patched_weight(model)
    first = patched_weight(load(saved(wan), format=format, loras=loras(name)))
    stock = patched_weight(patched_by_stock_node(model, name))
    rounded = {"blocks.0.ffn.0.weight": (plain + change).float()}
    afterwards = patched_weight(load(save("diffusion_models", "rounded", wan() | rounded), format=format))
    errors = [relative_error(weight, source + change) for weight in (first, stock)]
    kept_first, kept_afterwards, kept_stock = (share(weight - plain, change) for weight in (first, afterwards, stock))
    print(f"{format}: kept {kept_first:.2f} first, {kept_afterwards:.2f} afterwards, {kept_stock:.2f} by the node")
    assert 0.85 < kept_first < 1.15
    assert kept_afterwards < 0.3
    # ComfyUI's own node rounds at random in some formats, which keeps the LoRA on average at the price of more error.
    assert kept_stock < 0.3 or errors[0] < errors[1]


@pytest.mark.parametrize(("format", "warnings"), [("nvfp4", ["rounded-twice"]), ("int8", [])])
def test_a_stock_node_that_rounds_low_bit_layers_again_gets_one_warning(published, format, warnings):
    name, _ = lora("strong", LAYER, SHAPE, WEIGHT_SIZE)
    model = load(saved(wan), format=format)
    for patch in (lambda: patched_by_stock_node(model, name), lambda: ModelMergeSimple().merge(model, model, 0.5)):
        published.clear()
        patch()
        assert [code for report in published for code in report.warnings] == warnings


def test_merged_loras_add_up_by_strength():
    name, change = lora("chained", LAYER, SHAPE, WEIGHT_SIZE)
    model = load(saved(wan), format="int8", loras=loras(name, -0.5, loras=loras(name, 2.0)))
    expected = wan()["blocks.0.ffn.0.weight"] + 1.5 * change
    assert relative_error(patched_weight(model), expected) < 1.5 * WEIGHT_ERROR["int8"]


FLUX_LAYERS = {
    "part of a fused layer": ("transformer.transformer_blocks.0.attn.to_v", (WIDTH, WIDTH)),
    "kept layer": ("diffusion_model.img_in", (WIDTH, 64)),
}


@pytest.mark.parametrize(
    ("source", "kind"),
    sampled(
        product([flux, flux_with_diffusers_names], FLUX_LAYERS),
        [(flux_with_diffusers_names, "part of a fused layer"), (flux, "kept layer")],
    ),
)
def test_merged_lora_does_what_the_stock_node_does(source, kind):
    layer, shape = FLUX_LAYERS[kind]
    name, _ = lora("flux", layer, shape, 4 * WEIGHT_SIZE)
    expected = forward(patched_by_stock_node(stock_load(saved(flux)), name))
    merged = forward(load(saved(source), format="int8", loras=loras(name)))
    assert relative_error(merged, expected) < relative_error(stock_output(flux), expected) / 5


def test_lora_is_merged_into_a_text_encoder(small_text_encoders):
    layer = "text_encoders.t5xxl.transformer.encoder.block.0.layer.1.DenseReluDense.wo"
    name, _ = lora("t5", layer, (TEXT_WIDTH, 512), WEIGHT_SIZE)
    inputs = {"clip_name": saved(t5, "text_encoders"), "type": "mochi"}
    (stock,) = run("CLIPLoader", **inputs)
    _, patched = run("LoraLoader", model=None, clip=stock, lora_name=name, strength_model=0, strength_clip=0.5)
    merged, _ = run("LoadquantTextEncoderLoader", **inputs, format="int8", loras=loras(name, strength_clip=0.5))
    expected = encode(patched)
    assert relative_error(encode(merged), expected) < relative_error(encode(stock), expected) / 5


def smoothed_wan():
    stem, state = LAYER.removeprefix("diffusion_model."), wan()
    loadquant.quantize_state_dict(state, format="nvfp4", include=stem, target="none")
    return state | {f"{stem}.pre_quant_scale": torch.full((WIDTH,), 2.0)}


@pytest.mark.parametrize("is_merged", [True, False])
def test_the_smoothing_factors_of_a_file_are_applied_once_under_a_lora(is_merged):
    name, change = lora("smoothed", LAYER, SHAPE, WEIGHT_SIZE)
    intended = 2 * wan()["blocks.0.ffn.0.weight"].float() + change
    file = saved(smoothed_wan)
    model = load(file, loras=loras(name)) if is_merged else patched_by_stock_node(load(file), name)
    forward(model)
    layer, inputs = model.model.get_submodule(LAYER), noise(8, WIDTH)
    with torch.inference_mode():
        error = relative_error(layer(inputs) - layer.bias, inputs @ intended.T)
    assert error < (2 if is_merged else 3) * WEIGHT_ERROR["nvfp4"]


@pytest.mark.parametrize("folder", ["diffusion_models", "loras"])
def test_a_model_or_lora_whose_download_has_stopped_is_refused(folder):
    halves = {f"{LAYER}.lora_up.weight": noise(SHAPE[0], 128), f"{LAYER}.lora_down.weight": noise(128, SHAPE[1])}
    names = {"diffusion_models": save("diffusion_models", "unfinished", wan()), "loras": save("loras", "wide", halves)}
    path = path_of(folder, names[folder])
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2 + 300].ljust(len(data), b"\0"))
    with pytest.raises(loadquant.LoadquantError, match=path.name) as refusal:
        load(names["diffusion_models"], loras=loras(names["loras"]))
    assert refusal.value.code == loadquant.ErrorCode.INVALID_FILE


def test_unmatched_keys_are_reported():
    name, _ = lora("foreign", "diffusion_model.no_such_layer", SHAPE, WEIGHT_SIZE)
    model, report = run("LoadquantDiffusionLoader", unet_name=saved(wan), format="fp8", loras=loras(name))
    assert report.warnings == ["lora-mismatch"] and "no_such_layer" in report
    assert_same_state(model.model.state_dict(), load(saved(wan), format="fp8").model.state_dict())


KINDS = {
    "with alpha": lambda rows, width: {"lora_up.weight": (rows, 4), "lora_down.weight": (4, width), "alpha": ()},
    "PEFT": lambda rows, width: {"lora_B.weight": (rows, 4), "lora_A.weight": (4, width)},
    "DoRA": lambda rows, width: {"lora_up.weight": (rows, 4), "lora_down.weight": (4, width), "dora_scale": (rows, 1)},
    "LoKr": lambda rows, width: {"lokr_w1": (4, 4), "lokr_w2": (rows // 4, width // 4)},
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_merge_gives_the_weight_that_comfyui_computes(kind):
    state = {f"{LAYER}.{leaf}": noise(1, *shape)[0] / 8 + (not shape) for leaf, shape in KINDS[kind](*SHAPE).items()}
    name = save("loras", f"kind-{kind}", state)
    source = save("diffusion_models", "wan-f32", {key: tensor.float() for key, tensor in wan().items()})
    merged, stock = load(source, loras=loras(name, 1.0)), patched_by_stock_node(stock_load(source), name)
    forward(stock)
    actual, expected = (model.model.get_submodule(LAYER).weight for model in (merged, stock))
    assert relative_error(actual, expected) < 1e-6 < 0.01 < relative_error(expected, wan()["blocks.0.ffn.0.weight"])
