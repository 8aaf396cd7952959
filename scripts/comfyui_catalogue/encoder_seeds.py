"""For each member of comfy.sd.TEModel, the class that has its layers and the files that it is loaded with."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from . import published_names as names


@dataclass(frozen=True)
class Seed:
    model_class: str  # Under `comfy.`.
    config: str | dict[str, Any] = field(default_factory=dict)  # A file under `comfy/`, or what to override.
    model_type: str | None = None
    publish: names.Publish = names.UNCHANGED
    # The intended CLIP type, if other types mistake the encoder for a different model.
    only_type: str | None = None
    # For a file that is only loaded with others: a key whose row count distinguishes it within its TEModel.
    told_by_rows_of: str | None = None


def clip(config: str) -> Seed:
    return Seed("clip_model.CLIPTextModel", config)


def t5(config: str) -> Seed:
    return Seed("text_encoders.t5.T5", f"text_encoders/{config}.json")


def llama(model_class: str, **config: Any) -> Seed:
    return Seed(f"text_encoders.llama.{model_class}", config, publish=names.with_lm_head)


def ace(model_class: str) -> Seed:
    """ACE-Step's encoders have their own vocabularies, which do not fit any other loader's model."""
    return replace(llama(model_class), told_by_rows_of="model.embed_tokens.weight")


def gemma4(size: str) -> Seed:
    return Seed(f"text_encoders.gemma4.Gemma4_{size}")


def qwen35(size: str) -> Seed:
    return Seed("text_encoders.qwen35.Qwen35", model_type=f"qwen35_{size}", publish=names.LANGUAGE_MODEL)


def qwen3_vl(size: str) -> Seed:
    return Seed("text_encoders.qwen3vl.Qwen3VL", model_type=f"qwen3vl_{size}", publish=names.LANGUAGE_MODEL)


def music3(**config: bool) -> Seed:
    return Seed("text_encoders.minimax_music.MiniMaxMusic3TEModel", config, only_type="MINIMAX")


CLIPS = {
    "CLIP_L": clip("sd1_clip_config.json"),
    "CLIP_H": clip("text_encoders/sd2_clip_config.json"),
    "CLIP_G": clip("clip_config_bigg.json"),
}
LTX_PROJECTION = names.adding(
    {
        "text_embedding_projection.video_aggregate_embed.weight": (4096, 188160),
        "text_embedding_projection.audio_aggregate_embed.weight": (2048, 188160),
    }
)
MERGED = {"merged_qkv": True, "merged_mlp": True, "decoder_merged_qkv": True, "decoder_merged_mlp": True}

SEEDS = {
    **CLIPS,
    **{f"{name}/OpenCLIP": replace(seed, publish=names.OPEN_CLIP) for name, seed in CLIPS.items()},
    "T5_XXL": t5("t5_config_xxl"),
    "T5_XXL/UMT5": replace(t5("umt5_config_xxl"), only_type="WAN"),
    "T5_XXL_OLD": t5("t5_old_config_xxl"),
    "T5_XL": t5("t5_pile_config_xl"),
    "T5_BASE": t5("t5_config_base"),
    "T5_BASE/UMT5": replace(t5("umt5_config_base"), only_type="ACE"),
    "BYT5_SMALL_GLYPH": t5("byt5_config_small_glyph"),
    "T5_GEMMA": Seed("text_encoders.sa3.T5GemmaModel"),
    "JINA_CLIP_2": Seed("text_encoders.jina_clip_2.XLMRobertaModel"),
    "LLAMA3_8": llama("Llama2"),
    "MISTRAL3_24B": llama("Mistral3Small24B"),
    "MISTRAL3_24B_PRUNED_FLUX2": llama("Mistral3Small24B", num_hidden_layers=30, final_norm=False),
    "MINISTRAL_3_3B": llama("Ministral3_3B"),
    "QWEN25_3B": llama("Qwen25_3B"),
    "QWEN25_7B": llama("Qwen25_7BVLI"),
    "QWEN3_06B": llama("Qwen3_06B"),
    "QWEN3_2B": llama("Ovis25_2B"),
    "QWEN3_4B": llama("Qwen3_4B"),
    "QWEN3_06B/ACE": ace("Qwen3_06B_ACE15"),
    "QWEN3_2B/ACE": ace("Qwen3_2B_ACE15_lm"),
    "QWEN3_4B/ACE": ace("Qwen3_4B_ACE15_lm"),
    "QWEN3_8B": llama("Qwen3_8B"),
    "QWEN3_8B/Music3": replace(music3(), publish=names.MUSIC3),
    "QWEN3_8B/Music3 pruned": replace(music3(**MERGED), publish=names.MUSIC3_PRUNED),
    "GEMMA_2_2B": llama("Gemma2_2B"),
    "GEMMA_3_4B": llama("Gemma3_4B"),
    "GEMMA_3_4B_VISION": llama("Gemma3_4B_Vision"),
    "GEMMA_3_12B": llama("Gemma3_12B"),
    "GEMMA_4_E2B": gemma4("E2B"),
    "GEMMA_4_E4B": gemma4("E4B"),
    "GEMMA_4_12B": gemma4("12B"),
    "GEMMA_4_12B/LTX": replace(gemma4("12B"), publish=LTX_PROJECTION),
    "GEMMA_4_31B": gemma4("31B"),
    "GPT_OSS_20B": Seed("text_encoders.gpt_oss.LensGptOssClipModel", publish=names.renaming((r"^transformer\.", ""))),
    "QWEN35_08B": qwen35("08b"),
    "QWEN35_2B": qwen35("2b"),
    "QWEN35_4B": qwen35("4b"),
    "QWEN35_9B": qwen35("9b"),
    "QWEN35_27B": qwen35("27b"),
    "QWEN3VL_4B": qwen3_vl("4b"),
    "QWEN3VL_8B": qwen3_vl("8b"),
    "QWEN3VL_32B": Seed("text_encoders.minimax.MiniMaxQwen3VL"),
}

# The combinations of files that are loaded together: a CLIP type, followed by the files.
COMBINATIONS = [
    ("STABLE_DIFFUSION", "CLIP_L", "CLIP_G"),
    ("SD3", "CLIP_L", "CLIP_G", "T5_XXL"),
    ("FLUX", "CLIP_L", "T5_XXL"),
    ("HUNYUAN_VIDEO", "CLIP_L", "LLAMA3_8"),
    ("HIDREAM", "CLIP_L", "CLIP_G", "T5_XXL", "LLAMA3_8"),
    ("HUNYUAN_IMAGE", "QWEN25_7B", "BYT5_SMALL_GLYPH"),
    ("KANDINSKY5", "QWEN25_7B", "CLIP_L"),
    ("NEWBIE", "GEMMA_3_4B", "JINA_CLIP_2"),
    ("ACE", "QWEN3_06B/ACE", "QWEN3_2B/ACE"),
    ("ACE", "QWEN3_06B/ACE", "QWEN3_4B/ACE"),
    ("LTXV", "GEMMA_3_12B", "LTX projection"),
]
# Files in these combinations that are not a TEModel.
ACCESSORIES = {"LTX projection": LTX_PROJECTION({})}
