"""Small random models of transformers' own classes, and inputs for them."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

# Each config receives only the sizes that it defines. Every width is a multiple of 128, so that each format supports
# each layer. An expert has several such tiles, because a single scale could be applied correctly by accident.
SIZES: dict[str, Any] = {
    **dict.fromkeys(["hidden_size", "d_model", "dim", "embed_dim", "out_hidden_size", "word_embed_proj_dim"], 128),
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "ffn_dim", "d_ff", "hidden_dim", "n_inner"], 256),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 256),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 256),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "num_decoder_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_heads", "encoder_attention_heads", "decoder_attention_heads"], 4),
    # Every token goes to every expert, so that a small error cannot send it elsewhere.
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"], 3),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["head_dim", "d_kv"], 32),
    **dict.fromkeys(["depth", "num_key_value_heads"], 2),
    "vocab_size": 320,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
PUBLISHED_AS_BANKS = ["qwen3_5_moe", "qwen3_5_moe_text"]
IMAGE_TOKEN = 300
IMAGE = {"image_size": 32, "patch_size": 8}
LATENT_ATTENTION = {
    **{"q_lora_rank": 128, "kv_lora_rank": 128, "num_key_value_heads": 4},
    **{"qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32},
}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32},
}
MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}


def rope(*sections: int) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


@dataclass(frozen=True)
class Specimen:
    """`settings` override the small sizes. A sub-config's settings go under its name, such as `text_config`."""

    kind: str
    class_name: str
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def model_class(self) -> Any:
        return getattr(transformers, self.class_name)

    @property
    def model_type(self) -> str:
        return str(self.model_class.config_class.model_type)

    def save(self, model: Any, folder: Path) -> None:
        """Saves the model in the layout of its published checkpoints."""
        model.save_pretrained(folder, save_original_format=self.model_type not in PUBLISHED_AS_BANKS)

    def build(self) -> Any:
        config_class = self.model_class.config_class
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return self.model_class(config_class(**shrunk(config_class(), self.settings))).bfloat16().eval()


def shrunk(default: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """The arguments for a small config of the same class as `default`."""
    own = vars(default)
    arguments = {name: size for name, size in SIZES.items() if default.attribute_map.get(name, name) in own}
    arguments = {default.attribute_map.get(name, name): size for name, size in (arguments | settings).items()}
    for name in default.sub_configs:
        if own.get(name) is not None:
            arguments[name] = shrunk(own[name], settings.get(name, {})) | {"model_type": own[name].model_type}
    return arguments


def of_kind(kind: str, ending: str, *plain: str, **others: dict[str, Any]) -> list[Specimen]:
    named: dict[str, dict[str, Any]] = {name: {} for name in plain} | others
    return [Specimen(kind, name if "For" in name else name + ending, settings) for name, settings in named.items()]


QWEN_VL = {"image_token_id": IMAGE_TOKEN, "text_config": rope(4, 6, 6)}
QWEN3_VL = QWEN_VL | {"vision_config": {"deepstack_visual_indexes": [0]}}
QWEN3_5: dict[str, Any] = QWEN_VL | {"text_config": LINEAR_ATTENTION | rope(2, 1, 1)}
LLAVA = {"image_token_index": IMAGE_TOKEN, "vision_config": IMAGE}

SPECIMENS = [
    *of_kind(
        "dense",
        "ForCausalLM",
        *["Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2", "Gemma3", "Phi", "Phi3", "Olmo2", "Cohere", "Granite"],
        *["Glm4", "SmolLM3", "Starcoder2", "GPTNeoX", "GPTBigCode", "OPT", "Bloom", "Falcon"],
        GPTJ={"rotary_dim": 16},
    ),
    Specimen("dense", "GPT2LMHeadModel"),
    *of_kind(
        "mixture",
        "ForCausalLM",
        *["Mixtral", "Qwen2Moe", "Qwen3Moe", "Olmoe", "Glm4Moe", "GraniteMoe", "GptOss", "Llama4"],
        DeepseekV3=LATENT_ATTENTION,
        Qwen3Next=LINEAR_ATTENTION,
        Qwen3_5Moe=QWEN3_5["text_config"],
    ),
    *of_kind(
        "vision-language",
        "ForConditionalGeneration",
        Qwen2VL=QWEN_VL,
        Qwen2_5_VL=QWEN_VL | {"vision_config": {"fullatt_block_indexes": [1]}},
        Qwen3VL=QWEN3_VL,
        Qwen3VLMoe=QWEN3_VL,
        Qwen3_5=QWEN3_5,
        Qwen3_5Moe=QWEN3_5,
        Gemma3=LLAVA | {"mm_tokens_per_image": 16},
        Llava=LLAVA,
        Mistral3=LLAVA | {"spatial_merge_size": 1},
        Llama4=LLAVA
        | {
            "vision_config": {"image_size": 64, "patch_size": 8, "intermediate_size": 512}
            | dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 128)
        },
    ),
    *of_kind("encoder", "ForMaskedLM", "Bert", "Roberta", "XLMRoberta", "DistilBert", "ModernBert"),
    *of_kind("encoder", "", ViTForImageClassification=IMAGE),
    *of_kind("encoder-decoder", "ForConditionalGeneration", "T5", "UMT5", "Bart"),
    *of_kind("speech", "ForConditionalGeneration", Whisper={"max_source_positions": 16}),
    *of_kind("speech", "", Wav2Vec2ForCTC={"conv_dim": [32] * 7}),
    *of_kind(
        "state-space",
        "ForCausalLM",
        "Mamba",
        Mamba2={"num_heads": 8, "n_groups": 1, "state_size": 16, "chunk_size": 16},
        Jamba={"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
        Bamba=MAMBA_2 | {"attn_layer_indices": [1]},
        Lfm2={"full_attn_idxs": [1], "block_auto_adjust_ff_dim": False},
    ),
]


def inputs_for(model: Any) -> dict[str, torch.Tensor]:
    """Returns token inputs, plus an image or audio if the model accepts one."""
    config, random = model.config, torch.Generator().manual_seed(1)
    tokens = torch.randint(3, IMAGE_TOKEN, (1, 24), generator=random)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=random).bfloat16()

    if model.main_input_name == "pixel_values":
        return {"pixel_values": noise(4, 3, config.image_size, config.image_size)}
    if model.main_input_name == "input_values":
        return {"input_values": noise(1, 4000)}
    if model.main_input_name == "input_features":
        features = noise(1, config.num_mel_bins, 2 * config.max_source_positions)
        return {"input_features": features, "decoder_input_ids": tokens}
    if config.is_encoder_decoder:
        return {"input_ids": tokens, "decoder_input_ids": tokens}
    vision = getattr(config, "vision_config", None)
    if vision is None:
        return {"input_ids": tokens}

    tokens[0, 2:18] = IMAGE_TOKEN
    if hasattr(vision, "temporal_patch_size"):
        return {
            "input_ids": tokens,
            "pixel_values": noise(64, 3 * vision.temporal_patch_size * vision.patch_size**2),
            "image_grid_thw": torch.tensor([[1, 8, 8]]),
            "mm_token_type_ids": (tokens == IMAGE_TOKEN).int(),
        }
    inputs = {"input_ids": tokens, "pixel_values": noise(1, 3, vision.image_size, vision.image_size)}
    if vision.model_type == "pixtral":
        inputs["image_sizes"] = torch.tensor([[vision.image_size] * 2])
    return inputs
