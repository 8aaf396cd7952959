"""Checkpoints of models that ComfyUI knows only at full size. A matrix is one row repeated, to take no memory."""

import zlib

import comfy.diffusers_convert
import comfy.supported_models
import torch
from comfy.ldm.audio.embedders import NumberConditioner
from small_models import clip_l, random_state
from tensors import random_weight

UNET = {
    **{"use_checkpoint": False, "image_size": 32, "use_spatial_transformer": True, "legacy": False, "out_channels": 4},
    **{"num_res_blocks": [2, 2, 2, 2], "channel_mult": [1, 2, 4, 4], "transformer_depth_middle": 1},
    **{"transformer_depth": [1] * 6 + [0] * 2, "transformer_depth_output": [1] * 9 + [0] * 3},
    **{"use_temporal_resblock": False},
}
PREFIX = "model.diffusion_model."


def repeated_rows(config_class, prefix, beside, **settings):
    config = config_class({**settings, **config_class.unet_config})
    config.set_inference_dtype(torch.float32, None)
    network = config.get_model(dict(beside), device=torch.device("meta")).diffusion_model
    state = {}
    for name, tensor in network.state_dict().items():
        state[prefix + name] = random_weight(*tensor.shape[-1:], seed=zlib.crc32(name.encode())).expand(tensor.shape)
    return state


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def open_clip():
    """A small CLIP under OpenCLIP's names."""
    renamed = comfy.diffusers_convert.convert_text_enc_state_dict_v20(under("clip.transformer.", clip_l()))
    return {name.removeprefix("clip."): tensor for name, tensor in renamed.items()}


def conditioner(name):
    return under(f"conditioner.conditioners.{name}.", random_state(NumberConditioner(768)))


def stable_audio():
    conditioners = conditioner("seconds_start") | conditioner("seconds_total")
    return repeated_rows(comfy.supported_models.StableAudio, "model.model.", conditioners) | conditioners


def zero123():
    projection = under("cc_projection.", random_state(torch.nn.Linear(772, 768)))
    return repeated_rows(comfy.supported_models.Stable_Zero123, PREFIX, projection, **UNET) | projection


def sam31():
    clip = open_clip()
    clip["positional_embedding"] = clip["positional_embedding"][:32]
    encoder = under("detector.backbone.language_backbone.encoder.", clip)
    return repeated_rows(comfy.supported_models.SAM31, "", {}) | encoder


def svd():
    video = {"extra_ff_mix_layer": True, "use_spatial_context": True, "merge_strategy": "learned_with_images"}
    video |= {"merge_factor": 0.0, "video_kernel_size": [3, 1, 1], "num_classes": "sequential"}
    vision = under("conditioner.embedders.0.open_clip.model.visual.", open_clip())
    return repeated_rows(comfy.supported_models.SVD_img2vid, PREFIX, {}, **UNET, **video) | vision


def sdxl():
    """One that predicts V, which only a key beside the model says."""
    sizes = {"in_channels": 4, "num_res_blocks": [2, 2, 2], "channel_mult": [1, 2, 4], "num_classes": "sequential"}
    sizes |= {"transformer_depth_middle": 1, "transformer_depth_output": [0, 0, 0, 1, 1, 1, 1, 1, 1]}
    encoders = under("conditioner.embedders.0.transformer.", clip_l())
    encoders |= under("conditioner.embedders.1.model.", open_clip())
    return (
        repeated_rows(comfy.supported_models.SDXL, PREFIX, {}, **UNET | sizes) | encoders | {"v_pred": torch.empty(0)}
    )
