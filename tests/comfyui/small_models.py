"""Small random models, built from ComfyUI's own classes and saved where its loaders look."""

import json
import zlib
from functools import cache
from pathlib import Path

import comfy.clip_model
import comfy.ops
import comfy.sd
import comfy.text_encoders.t5
import comfy.utils
import folder_paths
import torch
from comfy.ldm.flux.model import Flux
from comfy.ldm.minimax.model import MiniMaxH3Model
from comfy.ldm.wan.model import WanModel
from comfy.taesd.taesd import TAESD
from safetensors.torch import save_file
from shrinking import CLIP_L, T5, T5_XXL_SIGN, TEXT_WIDTH
from tensors import random_weight

WIDTH = 256
SHAPES_ONLY = {"dtype": torch.bfloat16, "device": "meta", "operations": comfy.ops.disable_weight_init}
FLUX = {
    **{"in_channels": 16, "out_channels": 16, "vec_in_dim": 64, "context_in_dim": TEXT_WIDTH, "hidden_size": WIDTH},
    **{"mlp_ratio": 4.0, "num_heads": 2, "depth": 1, "depth_single_blocks": 1, "axes_dim": [16, 56, 56]},
    **{"theta": 10000, "patch_size": 2, "qkv_bias": True, "guidance_embed": True, "txt_ids_dims": []},
}
H3 = {
    **{"hidden_size": WIDTH, "num_layers": 8, "num_attention_heads": 2, "ffn_hidden_size": 512},
    **{"text_dim": TEXT_WIDTH, "time_embed_hidden_size": WIDTH, "time_embed_dim": 64},
}


def random_state(module):
    """Matrices that keep the size of their input, so that every layer matters to the output."""
    state = {}
    for name, tensor in module.state_dict().items():
        seed = zlib.crc32(name.encode())
        if tensor.ndim > 1:
            state[name] = random_weight(*tensor.shape, scale=tensor[0].numel() ** -0.5, seed=seed)
        else:
            state[name] = random_weight(*tensor.shape, seed=seed) + name.endswith("weight")
    return state


def flux():
    return random_state(Flux(**FLUX, **SHAPES_ONLY))


def h3():
    return random_state(MiniMaxH3Model(**H3, **SHAPES_ONLY))


def wan(width=WIDTH, blocks=2):
    sizes = {"dim": width, "ffn_dim": 4 * width, "num_heads": width // 128, "num_layers": blocks}
    return random_state(WanModel(**sizes, **SHAPES_ONLY))


def flux_with_diffusers_names():
    state, renamed = flux(), {}
    # The map also has the names of Flux.2 and of LyCORIS for the same tensors.
    aliases = ".linear_in.", ".linear_out.", ".to_out.weight", ".to_qkv_mlp_proj."
    for name, source in comfy.utils.flux_to_diffusers(FLUX).items():
        source, part, *reorder = (source, None) if isinstance(source, str) else source
        if source in state and not any(alias in name for alias in aliases):
            tensor = state[source].narrow(*part) if part else state[source]
            renamed[name] = (reorder[0](tensor) if reorder else tensor).clone()
    return renamed


def text_encoder(model_class, config_file, sizes):
    config = json.loads((Path(comfy.sd.__file__).parent / config_file).read_text())
    return random_state(model_class(config | sizes, *SHAPES_ONLY.values()))


def t5():
    state = text_encoder(comfy.text_encoders.t5.T5, "text_encoders/t5_config_xxl.json", T5)
    # As T5 is initialised: tokens have size 1.
    state["shared.weight"] *= TEXT_WIDTH**0.5
    state[T5_XXL_SIGN] = random_weight(10240, 1)
    # T5 does not scale its attention scores: its queries start small instead.
    return {name: tensor / 8 if name.endswith(".q.weight") else tensor for name, tensor in state.items()}


def clip_l():
    return text_encoder(comfy.clip_model.CLIPTextModel, "sd1_clip_config.json", CLIP_L)


def vae():
    return random_state(TAESD(latent_channels=16))


def checkpoint():
    parts = {
        "model.diffusion_model.": flux(),
        "text_encoders.t5xxl.transformer.": t5(),
        "text_encoders.clip_l.transformer.": clip_l(),
        "vae.": vae(),
    }
    state = {prefix + name: tensor for prefix, part in parts.items() for name, tensor in part.items()}
    return state | {f"text_encoders.{name}.logit_scale": torch.tensor(4.6) for name in ("t5xxl", "clip_l")}


def path_of(folder, name):
    return Path(folder_paths.models_dir, folder, name)


def save(folder, name, state):
    """Returns the name that a loader node takes."""
    path = path_of(folder, f"{name}.safetensors")
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(state, path)
    return path.name


@cache
def saved(build, folder="diffusion_models"):
    return save(folder, build.__name__, build())


def lora(name, layer, shape, scale):
    """Saves a rank-1 LoRA whose values have about the size `scale`. Returns its name and what it adds to `layer`."""
    up = random_weight(shape[0], 1, dtype=torch.float32, scale=scale, seed=1)
    down = random_weight(1, shape[1], dtype=torch.float32, scale=1, seed=2)
    return save("loras", name, {f"{layer}.lora_up.weight": up, f"{layer}.lora_down.weight": down}), up @ down
