"""For each class in comfy.supported_models, sizes that build a model which ComfyUI detects as that class.

The class's own `unet_config` overrides the seed, and detection supplies the rest. A label is the class's name,
then "/variant" for a file with other layers or other names. The sizes are those of the published model, where known.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import comfy.ldm.audio.embedders
import torch

from . import published_names as names
from .specimen import META, StateDict


@dataclass(frozen=True)
class Seed:
    sizes: dict[str, Any] = field(default_factory=dict)
    # The numbers of blocks. Names do not depend on them, so they are cut to `shallow` where only names matter.
    depths: dict[str, int] = field(default_factory=dict)
    shallow: int = 2
    publish: names.Publish = names.UNCHANGED
    # The part of the config that comes only from the file's header.
    metadata: dict[str, Any] = field(default_factory=dict)
    # Tensors that the class needs, but that are not part of its network.
    beside: Callable[[], StateDict] = dict
    # None is for a class that computes with its own tensors while it is built.
    device: torch.device | None = META

    def sized(self, **sizes: Any) -> Seed:
        return replace(self, sizes=self.sizes | sizes)

    def deep(self, **depths: int) -> Seed:
        return replace(self, depths=self.depths | depths)

    def published(self, publish: names.Publish) -> Seed:
        return replace(self, publish=publish)

    def with_header(self, **config: Any) -> Seed:
        return replace(self, metadata=config)


def seed(shallow: int = 2, beside: Callable[[], StateDict] = dict, **sizes: Any) -> Seed:
    return Seed(sizes, shallow=shallow, beside=beside)


def unet(channels: list[int], depths: list[int], middle: int, blocks: int = 2) -> Seed:
    """`channels` and `depths` have an entry for each level."""
    return seed(
        image_size=32, in_channels=4, out_channels=4, use_spatial_transformer=True, legacy=False, context_dim=1024,
        channel_mult=channels, num_res_blocks=[blocks] * len(channels), transformer_depth_middle=middle,
        transformer_depth=[depth for depth in depths for _ in range(blocks)],
        transformer_depth_output=[depth for depth in depths for _ in range(blocks + 1)],
    )  # fmt: skip


def camera_projection() -> StateDict:
    return {"cc_projection.weight": torch.zeros(768, 772), "cc_projection.bias": torch.zeros(768)}


def durations(*inputs: str, **options: str) -> Callable[[], StateDict]:
    def build() -> StateDict:
        embedder = comfy.ldm.audio.embedders.NumberConditioner(768, **options)
        return {
            f"conditioner.conditioners.{name}.{key}": torch.zeros_like(tensor)
            for name in inputs
            for key, tensor in embedder.state_dict().items()
        }

    return build


# fmt: off
SD = unet([1, 2, 4, 4], [1, 1, 1, 0], 1)
SD_WITH_LABELS = SD.sized(num_classes="sequential")
SDXL = unet([1, 2, 4], [0, 2, 10], 10).sized(num_classes="sequential")
SVD = SD_WITH_LABELS.sized(extra_ff_mix_layer=True, use_spatial_context=True, video_kernel_size=[3, 1, 1],
                           merge_strategy="learned_with_images", merge_factor=0.0)
SD3 = seed(input_size=None, adm_in_channels=2048, num_patches=36864, pos_embed_max_size=192, qk_norm="rms",
           context_embedder_config={"target": "torch.nn.Linear",
                                    "params": {"in_features": 4096, "out_features": 2432}})
FLUX = seed(in_channels=16, out_channels=16, vec_in_dim=768, context_in_dim=4096, hidden_size=3072, mlp_ratio=4.0,
            num_heads=24, axes_dim=[16, 56, 56], theta=10000, patch_size=2, qkv_bias=True, guidance_embed=True,
            txt_ids_dims=[]).deep(depth=19, depth_single_blocks=38)
CHROMA = FLUX.sized(in_channels=64, out_channels=64, in_dim=64, out_dim=3072, hidden_dim=5120, n_layers=5)
RADIANCE = CHROMA.sized(in_channels=3, out_channels=3, patch_size=16, nerf_hidden_size=64, nerf_mlp_ratio=4,
                        nerf_depth=4, nerf_max_freqs=8, nerf_tile_size=512, nerf_final_head_type="conv",
                        nerf_embedder_dtype=None, use_x0=False, use_sequential_txt_ids=False)
del CHROMA.sizes["guidance_embed"], RADIANCE.sizes["guidance_embed"]
HUNYUAN = seed(in_channels=16, out_channels=16, vec_in_dim=768, context_in_dim=4096, hidden_size=3072, mlp_ratio=4.0,
               num_heads=24, axes_dim=[16, 56, 56], theta=256, patch_size=[1, 2, 2], qkv_bias=True, byt5=False,
               guidance_embed=True, meanflow=False, meanflow_sum=False, use_cond_type_embedding=False,
               vision_in_dim=None).deep(depth=20, depth_single_blocks=40)
HUNYUAN_IMAGE = HUNYUAN.sized(in_channels=64, out_channels=64, context_in_dim=3584, hidden_size=3584, num_heads=28,
                              patch_size=[1, 1], axes_dim=[64, 64], byt5=True, meanflow=True)
HUNYUAN_15 = HUNYUAN.sized(in_channels=65, out_channels=32, vec_in_dim=None, context_in_dim=3584, hidden_size=2048,
                           num_heads=16, patch_size=[1, 1, 1], byt5=True, guidance_embed=False,
                           use_cond_type_embedding=True).deep(depth=54, depth_single_blocks=0)
COSMOS = seed(max_img_h=240, max_img_w=240, max_frames=128, in_channels=16, out_channels=16, patch_spatial=2,
              patch_temporal=1, pos_emb_cls="rope3d", model_channels=4096, num_heads=32, num_blocks=1)
PREDICT2 = COSMOS.sized(model_channels=2048, num_heads=16).deep(num_blocks=28)
LUMINA = seed(dim=2304, n_heads=24, axes_dims=[32, 32, 32], cap_feat_dim=2304, qk_norm=True).deep(n_layers=26)
Z_IMAGE = LUMINA.sized(dim=3840, n_heads=30, axes_dims=[32, 48, 48], cap_feat_dim=2560, z_image_modulation=True,
                       pad_tokens_multiple=32).deep(n_layers=30)
WAN = seed(dim=5120, ffn_dim=13824, num_heads=40).deep(num_layers=40)
WAN_SMALL = seed(dim=1536, ffn_dim=8960, num_heads=12).deep(num_layers=30)
LTX2 = seed(shallow=5).deep(num_layers=48)
H3 = seed(shallow=6).deep(num_layers=50)
SEEDVR = seed(norm_eps=1e-5, mlp_type="swiglu", num_layers=36, vid_dim=3072, heads=24)
COGVIDEO = seed(num_attention_heads=48, use_rotary_positional_embeddings=True).deep(num_layers=42)
COGVIDEO_15 = COGVIDEO.sized(patch_size_t=2, ofs_embed_dim=512)

SEEDS = {
    "SD15": SD,
    "SD15_instructpix2pix": SD,
    "Stable_Zero123": replace(SD, beside=camera_projection),
    "SD20": SD,
    "SD21UnclipL": SD_WITH_LABELS,
    "SD21UnclipH": SD_WITH_LABELS,
    "LotusD": SD,
    "SD_X4Upscaler": unet([1, 2, 2, 4], [0, 1, 1, 1], 1),
    "SDXL": SDXL,
    "SDXL_instructpix2pix": SDXL,
    "SDXLRefiner": unet([1, 2, 4, 4], [0, 4, 4, 0], 4).sized(num_classes="sequential"),
    "SSD1B": SDXL.sized(transformer_depth_middle=-1, transformer_depth_output=[0, 0, 0, 1, 1, 2, 10, 4, 4]),
    "Segmind_Vega": unet([1, 2, 4], [0, 1, 2], -1).sized(num_classes="sequential"),
    "KOALA_700M": unet([1, 2, 4], [0, 2, 5], -2, blocks=1).sized(num_classes="sequential"),
    "KOALA_1B": unet([1, 2, 4], [0, 2, 6], 6, blocks=1).sized(num_classes="sequential"),
    "SVD_img2vid": SVD,
    "SV3D_u": SVD,
    "SV3D_p": SVD,
    "Stable_Cascade_C": seed(blocks=[[1, 1], [1, 1]]).published(names.CASCADE),
    "Stable_Cascade_B": seed(blocks=[[1, 1, 1, 1], [1, 1, 1, 1]]).published(names.CASCADE),
    "Stable_Cascade_B/split": seed(c_hidden=[320, 576, 1152, 1152], blocks=[[1, 1, 1, 1], [1, 1, 1, 1]]),
    # SD3's width is 64 times its depth.
    "SD3": SD3.sized(depth=38),
    "SD3/medium": SD3.sized(depth=24, x_block_self_attn_layers=list(range(13)), context_embedder_config={
        "target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 1536}}),
    "StableAudio": seed(beside=durations("seconds_start", "seconds_total")).deep(depth=24),
    "StableAudio3": seed(beside=durations("seconds_total", fourier_features_type="expo"), global_cond_type="adaLN",
                         timestep_features_type="expo", global_cond_dim=768, project_cond_tokens=True,
                         attn_kwargs={"qk_norm": "rms", "differential": True}, norm_type="rms_norm",
                         local_add_cond_dim=257, num_memory_tokens=64).deep(depth=24),
    "AuraFlow": seed(shallow=5, n_double_layers=4).deep(n_layers=36),
    "PixArtAlpha": seed(micro_condition=True).deep(depth=28),
    "PixArtSigma": seed(micro_condition=False).deep(depth=28),
    "HunyuanDiT": seed(shallow=4, hidden_size=1408).deep(depth=40),
    "HunyuanDiT1": seed(shallow=4, hidden_size=1408, size_cond=True, use_style_cond=True).deep(depth=40),
    "Flux": FLUX.published(names.SCALE_NORMS),
    "FluxInpaint": FLUX,
    "FluxSchnell": FLUX,
    "FluxSchnell/Ovis": FLUX.sized(vec_in_dim=None, context_in_dim=2048, yak_mlp=True, txt_norm=True)
                            .deep(depth=6, depth_single_blocks=27),
    "LongCatImage": FLUX.deep(depth=10, depth_single_blocks=20),
    "Flux2": FLUX.sized(in_channels=128, patch_size=1, vec_in_dim=None, context_in_dim=15360, hidden_size=6144,
                        num_heads=48, global_modulation=True).deep(depth=8, depth_single_blocks=48),
    "Chroma": CHROMA.published(names.SCALE_NORMS),
    "ChromaRadiance": RADIANCE,
    "ChromaRadiance/linear head": RADIANCE.sized(nerf_final_head_type="linear"),
    "GenmoMochi": seed(depth=1, hidden_size_x=3072, hidden_size_y=1536, num_heads=24, mlp_ratio_x=4.0,
                       use_t5=True, qk_norm=True),
    "LTXV": seed(shallow=5).deep(num_layers=28),
    "LTXAV": LTX2,
    "LTXAV/gated": LTX2.with_header(apply_gated_attention=True, connector_apply_gated_attention=True,
                                    cross_attention_adaln=True, caption_proj_before_connector=True),
    "MiniMaxH3": H3,
    "MiniMaxH3/pruned": H3.sized(adaln_curve_grid=1025, time_embed_dim=8),
    "HunyuanVideo": HUNYUAN,
    "HunyuanVideo/original names": HUNYUAN.published(names.HUNYUAN_VIDEO),
    "HunyuanVideoI2V": HUNYUAN,
    "HunyuanVideoSkyreelsI2V": HUNYUAN,
    "HunyuanImage21": HUNYUAN_IMAGE,
    "HunyuanImage21/original names": HUNYUAN_IMAGE.published(names.HUNYUAN_VIDEO),
    "HunyuanImage21Refiner": HUNYUAN.sized(in_channels=128, out_channels=64, hidden_size=3328, num_heads=26),
    "HunyuanVideo15": HUNYUAN_15,
    "HunyuanVideo15_SR_Distilled": HUNYUAN_15.sized(meanflow=True),
    "CosmosT2V": COSMOS,
    "CosmosI2V": COSMOS,
    "CosmosT2IPredict2": PREDICT2,
    "CosmosI2VPredict2": PREDICT2,
    "Anima": PREDICT2,
    "Lumina2": LUMINA,
    "Lumina2/NewBie": LUMINA.sized(cap_feat_dim=2560, clip_text_dim=1024).deep(n_layers=36),
    "ZImage": Z_IMAGE,
    "ZImage/Omni": Z_IMAGE.sized(siglip_feat_dim=1152),
    "ZImagePixelSpace": Z_IMAGE.sized(in_channels=3, patch_size=32),
    "PixelDiTT2I": seed().published(names.PIXELDIT),
    "PiD": seed().published(names.PID),
    "PiD/1.5": seed(pit_lq_inject=True, lq_gate_per_token=True).published(names.PID),
    "WAN21_T2V": WAN,
    "WAN21_CausalAR_T2V": WAN_SMALL.with_header(causal_ar=True),
    "WAN21_FlowRVS": WAN_SMALL.with_header(model_type="flow_rvs"),
    "WAN21_I2V": WAN.sized(flf_pos_embed_token_number=514),
    "WAN21_FunControl2V": WAN,
    "WAN21_Vace": WAN.sized(vace_in_dim=96).deep(vace_layers=8),
    "WAN21_Camera": WAN,
    "WAN21_HuMo": WAN.sized(in_dim=36),
    "WAN21_SCAIL": WAN,
    "WAN21_SCAIL2": WAN,
    "WAN22_T2V": seed(dim=3072, ffn_dim=14336, num_heads=24, in_dim=48).deep(num_layers=30),
    "WAN22_Camera": WAN,
    "WAN22_S2V": WAN,
    "WAN22_Animate": replace(WAN, shallow=5).sized(in_dim=36),
    "WAN_Animate2": WAN.sized(in_dim=36).with_header(model_type="animate2"),
    "WAN22_WanDancer": WAN.published(names.WAN_DANCER),
    "Hunyuan3Dv2": seed(guidance_embed=True).deep(depth=16, depth_single_blocks=32),
    "Hunyuan3Dv2mini": seed().deep(depth_single_blocks=16).published(names.SCALE_NORMS),
    "Hunyuan3Dv2_1": seed(shallow=8).deep(depth=21),
    "TripoSplat": seed(num_blocks=1),
    "Trellis2": seed(resolution=64, init_txt_model=True, num_blocks=1),
    "Trellis2/Pixal3D": seed(resolution=64, num_blocks=1, image_attn_mode_shape="proj", proj_in_channels_shape=2048,
                             image_attn_mode_structure="proj", proj_in_channels_structure=1024),
    "HiDream": seed(patch_size=2, num_layers=1, num_single_layers=1, caption_channels=[4096, 4096]),
    "HiDreamO1": seed(),
    "SeedVR2": SEEDVR.sized(num_layers=32, vid_dim=2560, heads=20),
    "SeedVR2/7B": SEEDVR.sized(mlp_type="normal", mm_layers=36),
    "SeedVR2/7B shared": SEEDVR,
    "ACEStep": seed(num_layers=1),
    "ACEStep15": Seed(device=None).deep(num_dit_layers=24),
    "MiniMaxMusic3": seed(),
    "Omnigen2": seed(num_layers=1),
    "Boogu": seed(hidden_size=3360).deep(num_layers=32, num_double_stream_layers=8),
    "QwenImage": seed().deep(num_layers=60),
    "QwenImage/layered": seed(use_additional_t_cond=True).deep(num_layers=60),
    "MageFlow": seed().deep(num_layers=12),
    "JoyImage": seed(hidden_size=4096, num_attention_heads=32).deep(num_layers=40),
    "Ideogram4": seed().deep(num_layers=34),
    "Krea2": seed().deep(layers=28),
    "Lens": seed().deep(num_layers=48),
    "Kandinsky5": seed().deep(num_visual_blocks=32),
    "Kandinsky5Image": seed(ff_dim=10240, axes_dims=(32, 48, 48)).deep(num_visual_blocks=50),
    "ErnieImage": seed(num_layers=1),
    "CogVideoX_T2V": COGVIDEO,
    "CogVideoX_I2V": COGVIDEO.sized(use_learned_positional_embeddings=True, sample_frames=1),
    "CogVideoX_I2V/1.5": COGVIDEO_15,
    "CogVideoX_Inpaint": COGVIDEO,
    "CogVideoX_Inpaint/1.5": COGVIDEO_15,
    "RT_DETR_v4": seed(),
    "SAM3": seed().published(names.SAM3),
    "SAM31": seed().published(names.SAM31),
    "DepthAnything3": seed(),
    **{
        f"DepthAnything3/{backbone}": seed(backbone_name=backbone, head_dim_in=2 * width, head_type="dualdpt",
                                           head_output_dim=2, alt_start=4, qknorm_start=4, rope_start=4,
                                           cat_token=True, has_cam_enc=True, has_cam_dec=True)
        for backbone, width in {"vits": 384, "vitb": 768, "vitg": 1536}.items()
    },
}
# fmt: on
