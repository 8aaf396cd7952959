"""Running nodes, and the models that they give."""

import sys
from functools import cache
from pathlib import Path

import comfy.model_management
import comfy.quant_ops
import folder_paths
import kitchen
import nodes
import pytest
import torch
from comfy.quant_ops import QuantizedTensor
from node_reports import shown
from small_models import TEXT_WIDTH, saved
from tensors import random_weight

# The relative error of a weight in each format, from docs/accuracy.md.
WEIGHT_ERROR = {
    "fp8": 0.0265,
    "fp8-e5m2": 0.0527,
    "mxfp8": 0.0266,
    "nvfp4": 0.0813,
    "int8": 0.0085,
    "int8-convrot": 0.0078,
    "int4-convrot": 0.1135,
    "w6a8": 0.0200,
    "w5a8": 0.0397,
    "w4a8": 0.0708,
    "w3a8": 0.1448,
    "svdquant": 0.0600,  # On small layers, of which its branch holds much.
}
HAS_W4A8 = "asym_w4a8_int8" in comfy.quant_ops.QUANT_ALGOS
needs_w4a8 = pytest.mark.skipif(not HAS_W4A8, reason="needs ComfyUI 0.31 or later, which no package index has")
FORMATS = [*kitchen.FORMATS, *["w4a8"] * HAS_W4A8]


def run(node_name, **inputs):
    node = nodes.NODE_CLASS_MAPPINGS[node_name]()
    with torch.inference_mode():
        outputs = getattr(node, node.FUNCTION)(**inputs)
    if not isinstance(outputs, dict):
        return getattr(outputs, "args", outputs)
    if "loadquant_cards" not in outputs["ui"]:
        return outputs.get("result")
    # The report takes the place of its text, which is the last output.
    *others, text = outputs.get("result", outputs["ui"]["text"])
    assert [text] == outputs["ui"]["text"]
    return *others, shown(outputs["ui"])


def nodes_module(name):
    """ComfyUI imports the nodes under a name of its own."""
    return sys.modules[f"{nodes.NODE_CLASS_MAPPINGS['LoadquantSave'].__module__.rpartition('.')[0]}.{name}"]


def with_switch(loader, format, budget="", cache_gb="", learn="", **inputs):
    """Runs a stock loader with the switch on. Returns its outputs and the report."""
    switch = nodes_module("switch")
    variables = {"ALL": format, "BUDGET": budget, "CACHE_GB": cache_gb, "LEARN": learn}
    values = switch.read({f"LOADQUANT_{name}": value for name, value in variables.items()}, {})
    (node,) = switch.rewritten({"1": {"class_type": loader, "inputs": inputs}}, values, [loader]).values()
    with torch.inference_mode():
        result = nodes.NODE_CLASS_MAPPINGS[node["class_type"]]().load(**node["inputs"])
    return result["result"], shown(result["ui"])


def load(name, **settings):
    return run("LoadquantDiffusionLoader", unet_name=name, **settings)[0]


def stock_load(name):
    return run("UNETLoader", unet_name=name, weight_dtype="default")[0]


def save_quantized(folder, prefix, **parts):
    """Runs the save node. Returns the name under which the stock loader for `folder` lists the new file."""
    before = set(folder_paths.get_filename_list(folder))
    (report,) = run("LoadquantSave", filename_prefix=prefix, **parts)
    folder_paths.filename_list_cache.clear()  # It compares the folders' times, which may be too coarse for a test.
    (name,) = set(folder_paths.get_filename_list(folder)) - before
    (card,) = report.cards
    assert Path(folder_paths.get_full_path(folder, name)) == Path(folder_paths.get_output_directory(), card["file"])
    return name


def loras(name, strength=1.0, **more):
    return run("LoadquantLora", lora_name=name, strength=strength, **more)[0]


@torch.inference_mode()
def rebuilt(patcher):
    """The fresh copy that ComfyUI makes for TorchCompile, hooks or another GPU."""
    factory, arguments, *index = patcher.cached_patcher_init
    result = factory(*arguments, disable_dynamic=True)
    copy = result[index[0]] if index else result
    assert copy.model is not patcher.model
    return copy


def quantized_weights(module):
    weights = {name: getattr(layer, "weight", None) for name, layer in module.named_modules()}
    return {name: weight for name, weight in weights.items() if isinstance(weight, QuantizedTensor)}


def noise(*shape):
    return random_weight(*shape, dtype=torch.float32, scale=1)


@torch.inference_mode()
def forward(model):
    """One pass of a small model of any family, with its patches applied as for sampling."""
    comfy.model_management.load_models_gpu([model])
    network, time = model.model.diffusion_model, torch.tensor([0.5])
    family = model.model.model_config.unet_config["image_model"]
    if family == "flux":
        return network(noise(1, 16, 8, 8), time, noise(1, 8, TEXT_WIDTH), y=noise(1, 64), guidance=time)
    if family == "wan2.1":
        return network(noise(1, 16, 2, 8, 8), 1000 * time, noise(1, 8, 4096))
    streams = network([noise(1, 24, 2, 8, 8), noise(1, 32, 2, 4)], 1000 * time, noise(1, 8, TEXT_WIDTH))
    return torch.cat([stream.flatten() for stream in streams])


@cache
def stock_output(family):
    return forward(stock_load(saved(family)))


@torch.inference_mode()
def encode(clip):
    return clip.encode_from_tokens(clip.tokenize("a lighthouse in the fog"))
