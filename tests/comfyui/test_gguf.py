"""GGUF files: ours in ComfyUI-GGUF's own loader, and anyone's in our diffusion loader."""

import asyncio
import os
from functools import cache

import nodes
import pytest
import real_ggml
import torch
from graph import forward, load, loras, quantized_weights, run, stock_load, stock_output
from small_models import WIDTH, flux, flux_with_diffusers_names, lora, path_of, saved, wan
from sweeps import sampled
from tensors import relative_error

import loadquant

WEIGHT_ERROR = {"q8_0": 0.0054, "q6_k": 0.017, "q5_k": 0.035, "q4_k": 0.07, "q4_0": 0.082}
WEIGHT_ERROR |= {"q5_1": 0.035, "q5_0": 0.041, "q4_1": 0.072, "iq4_nl": 0.074, "iq4_xs": 0.075, "q3_k": 0.147}
WEIGHT_ERROR |= {"q2_k": 0.26}


@cache
def as_gguf(family, format):
    out = path_of("diffusion_models", f"{family.__name__}-{format}.gguf")
    report = loadquant.convert(path_of("diffusion_models", saved(family)), out, overwrite=True, format=format)
    assert report.warnings == []
    return out.name


@pytest.fixture(scope="module")
def comfyui_gguf():
    if not os.environ.get("COMFYUI_GGUF"):
        pytest.skip("needs a checkout of ComfyUI-GGUF in COMFYUI_GGUF; no package index has it")
    assert asyncio.run(nodes.load_custom_node(os.environ["COMFYUI_GGUF"]))


@pytest.mark.parametrize("format", [*WEIGHT_ERROR, "bf16"])
@pytest.mark.parametrize("family", [flux, wan])
def test_comfyui_gguf_runs_our_files(comfyui_gguf, family, format):
    (model,) = run("UnetLoaderGGUF", unet_name=as_gguf(family, format))
    stored = {
        layer.weight.tensor_type.name.lower() for layer in model.model.modules() if isinstance(layer, torch.nn.Linear)
    }
    assert format in stored
    assert relative_error(forward(model), stock_output(family)) < 3 * WEIGHT_ERROR.get(format, 0.002)


@pytest.mark.parametrize("family", sampled([flux, wan], [wan]))
def test_a_q8_0_file_runs_on_the_int8_kernels(family):
    name = as_gguf(family, "q8_0")
    assert name in nodes.NODE_CLASS_MAPPINGS["LoadquantDiffusionLoader"].INPUT_TYPES()["required"]["unet_name"][0]
    model, report = run("LoadquantDiffusionLoader", unet_name=name, format="int8-convrot")
    assert "from-gguf" in report.notes
    assert (
        quantized_weights(model.model).keys()
        == quantized_weights(load(saved(family), format="int8-convrot").model).keys()
    )
    assert 0 < relative_error(forward(model), stock_output(family)) < 0.025

    out = path_of("diffusion_models", "from-gguf.safetensors")
    loadquant.convert(out.with_name(name), out, overwrite=True, format="int8-convrot")
    assert torch.equal(forward(stock_load(out.name)), forward(model))


@pytest.mark.parametrize("format", sampled(["auto", "int8"], ["int8"]))
def test_a_lora_merges_into_a_gguf_file_whether_or_not_it_is_converted(format):
    name, _ = lora("for-gguf", "diffusion_model.double_blocks.0.img_attn.proj", (WIDTH, WIDTH), 0.3)
    merged, expected = (
        forward(load(file, format=format, loras=loras(name))) for file in (as_gguf(flux, "q8_0"), saved(flux))
    )
    assert relative_error(merged, expected) < 0.04 < 0.1 < relative_error(stock_output(flux), expected)


def test_a_file_that_would_load_as_zeros_is_refused():
    real_ggml.require(real_ggml.LIBRARY)
    blocks = {
        key: ("q8_0", real_ggml.quantize("q8_0", it.float()))
        for key, it in flux_with_diffusers_names().items()
        if it.ndim == 2
    }
    unknown = {"img_in.weight": ("iq2_xs", real_ggml.empty_blocks("iq2_xs", (WIDTH, 256)))}
    for tensors, cause in [
        (flux_with_diffusers_names() | blocks, "diffusers"),
        (flux() | unknown, "img_in.weight.*iq2_xs"),
    ]:
        path = real_ggml.write_gguf(path_of("diffusion_models", "refused.gguf"), tensors)
        with pytest.raises(loadquant.LoadquantError, match=f"refused.gguf.*{cause}"):
            load(path.name, format="int8")
