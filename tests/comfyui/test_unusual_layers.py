"""Recipes that select layers other than plain attention and MLPs. ComfyUI's own classes load and run the results."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import comfy.ops
import pytest
import small_models
import torch
from comfy.ldm.minimax.model import MiniMaxH3Model
from comfy.ldm.modules.attention import SpatialVideoTransformer
from comfy.text_encoders import gpt_oss, qwen35
from sweeps import sampled
from tensors import chosen, random_weight, relative_error

import loadquant
from comfyui_catalogue.savings import COMFY_FORMATS
from comfyui_catalogue.specimen import stored_tensors

WIDTH = small_models.WIDTH
TOKENS = torch.arange(3, 19)[None]
ON_CPU = {"dtype": torch.float32, "device": "cpu"}


def noise(*shape):
    return random_weight(*shape, dtype=torch.float32, scale=1, seed=len(shape))


def build_gpt_oss(operations):
    sizes = {"vocab_size": 32, "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1}
    # Every token goes to every expert, so that a small error cannot send it elsewhere.
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 3, "num_experts_per_tok": 3}
    return gpt_oss.GptOssModel(gpt_oss.GptOss20BConfig(**sizes), ops=operations, **ON_CPU)


def build_qwen35(operations):
    sizes = {"vocab_size": 32, "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1}
    sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    vision = {"hidden_size": WIDTH, "num_heads": 4, "intermediate_size": WIDTH, "depth": 1, "out_hidden_size": WIDTH}
    vision = qwen35.QWEN35_VISION_DEFAULTS | vision | {"patch_size": 4, "num_position_embeddings": 16}
    parts = {
        "language_model": qwen35.Qwen35Transformer(qwen35.Qwen35Config(**sizes), ops=operations, **ON_CPU),
        "visual": qwen35.Qwen35VisionModel(vision, ops=operations, **ON_CPU),
    }
    return torch.nn.ModuleDict({"model": torch.nn.ModuleDict(parts)})


def run_qwen35(model):
    image = model.model.visual(noise(16, 3 * 2 * 4 * 4), torch.tensor([[1, 4, 4]]))
    return model.model.language_model(None, embeds=torch.cat([image[None], noise(1, 4, WIDTH)], dim=1))[0]


def build_svd(operations):
    sizes = {"use_linear": True, "context_dim": WIDTH, "use_spatial_context": True, "ff_in": True}
    block = SpatialVideoTransformer(WIDTH, 4, 64, operations=operations, **sizes, **ON_CPU)
    return torch.nn.ModuleDict({"middle_block": torch.nn.ModuleDict({"1": block})})


def run_svd(model):
    return model.middle_block["1"](noise(2, WIDTH, 4, 4), noise(2, 3, WIDTH), timesteps=2)


def build_h3(operations):
    sizes = {"num_layers": 1, "token_refiner_num_layers": 1, "text_dim": 64, "time_embed_dim": WIDTH}
    return MiniMaxH3Model(**small_models.H3 | sizes, operations=operations, **ON_CPU)


def run_h3(model):
    latents = [noise(1, 24, 2, 4, 4), noise(1, 32, 2, 8)]
    return model(latents, torch.tensor([500.0]), model.preprocess_text_embeds(noise(1, 4, 64)))[0]


@dataclass
class Case:
    build: Callable
    run: Callable
    options: dict
    # Parts of the names of layers that must be quantized.
    layers: list


CASES = {
    "gpt-oss": Case(build_gpt_oss, lambda model: model(TOKENS)["last_hidden_state"], {}, ["gate_up_proj", "down_proj"]),
    "qwen3.5": Case(build_qwen35, run_qwen35, {}, ["in_proj_qkv", "in_proj_z", "out_proj", "visual.blocks"]),
    "sdxl": Case(build_svd, run_svd, {"recipe": "sdxl"}, ["time_stack.0.ff_in", "time_stack.0.attn2"]),
    "minimax-h3": Case(build_h3, run_h3, {"budget": "1B"}, ["adaln_proj", "token_refiner", "blocks.0.attn.out_proj"]),
}


def output_of(case, state):
    is_text_encoder = case.build in (build_gpt_oss, build_qwen35)
    # ComfyUI decodes the formats for which the device has no kernel.
    settings = {"full_precision_mm": is_text_encoder, "disabled": {"mxfp8", "nvfp4"}}
    model = case.build(comfy.ops.mixed_precision_ops({}, torch.float32, **settings))
    model.load_state_dict(dict(state))
    return case.run(model.requires_grad_(False))


def random_state(case):
    shapes = stored_tensors(case.build(comfy.ops.mixed_precision_ops({}, torch.float32)))
    state = {}
    for seed, (key, tensor) in enumerate(shapes.items()):
        is_matrix = tensor.ndim > 1 and not key.endswith("bias")
        weight = random_weight(*tensor.shape, scale=WIDTH**-0.5 if is_matrix else 0.02, seed=seed)
        state[key] = weight + (key.endswith("weight") and not is_matrix)
    return state


SAMPLE = [*product(CASES, ["auto"]), ("gpt-oss", "nvfp4"), ("gpt-oss", "mxfp8")]


# ComfyUI computes rotated stacked experts incorrectly, so loadquant does not write them.
ROTATED = set(product(["gpt-oss"], ["int8-convrot", "int4-convrot", "w4a8"]))
ALL = [case for case in product(CASES, ["auto", *COMFY_FORMATS]) if case not in ROTATED]


@pytest.mark.parametrize(("recipe", "format"), sampled(ALL, SAMPLE))
def test_the_quantized_model_runs(recipe, format):
    case = CASES[recipe]
    state = random_state(case)
    expected = output_of(case, state)
    loadable = {"loadable": ["int8-convrot", "int8"]} if format == "auto" else {}
    report = loadquant.quantize_state_dict(state, format=format, target="sm_86", **loadable, **case.options)
    assert report.recipe == recipe
    assert all(any(part in name for name in chosen(report)) for part in case.layers)
    weight_error = max(row["typical_error"] for row in loadquant.formats() if row["name"] in chosen(report).values())
    # Each layer adds an independent error for its weight, and may add another for its input.
    assert 0 < relative_error(output_of(case, state), expected) < (2 * report.converted) ** 0.5 * weight_error
