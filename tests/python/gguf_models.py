"""Writes a transformers folder as an unquantized GGUF file. No package has llama.cpp's own converter."""

import json

import gguf
from real_ggml import write_gguf
from safetensors.torch import load_file

# The GGUF architecture and the name of the pre-tokenizer, for each `model_type`.
ARCHITECTURES = {
    "llama": (gguf.MODEL_ARCH.LLAMA, "smollm"),
    "granitemoe": (gguf.MODEL_ARCH.GRANITE_MOE, "refact"),
    "gpt2": (gguf.MODEL_ARCH.GPT2, "gpt-2"),
}


def llama_tensors(weights, config):
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for key, weight in weights.items():
        if count := heads.get(key.split(".")[-2]):
            yield key, weight.reshape(count, 2, -1, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
        elif key.endswith("input_linear.weight"):
            for name, half in zip(["gate", "up"], weight.chunk(2, 1)):
                yield f"blk.{key.split('.')[2]}.ffn_{name}_exps.weight", half
        else:
            yield key, weight


def describe_llama(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if config["model_type"] == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def gpt2_tensors(weights, _config):
    for key, weight in weights.items():
        if not key.endswith(".attn.bias"):
            yield key, weight.t() if ".c_" in key else weight


def describe_gpt2(writer, config):
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])


def describe_tokenizer(writer, tokenizer, config):
    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary = tokenizer["model"]["vocab"] | special
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in special else 1 for token in tokens])
    writer.add_token_merges([it if isinstance(it, str) else " ".join(it) for it in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def write_model(folder, path):
    config, tokenizer = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer.json"))
    architecture, pre_tokenizer = ARCHITECTURES[config["model_type"]]
    is_gpt2 = architecture == gguf.MODEL_ARCH.GPT2
    blocks = config["n_layer" if is_gpt2 else "num_hidden_layers"]
    names, tensors = gguf.get_tensor_name_map(architecture, blocks), {}
    for key, weight in (gpt2_tensors if is_gpt2 else llama_tensors)(load_file(folder / "model.safetensors"), config):
        name = names.get_name(key, try_suffixes=[".weight", ".bias"])
        is_f32 = weight.ndim == 1 or name.endswith(("position_embd.weight", "ffn_gate_inp.weight"))
        tensors[name] = weight.float() if is_f32 else weight.bfloat16()

    def describe(writer):
        writer.add_block_count(blocks)
        (describe_gpt2 if is_gpt2 else describe_llama)(writer, config)
        writer.add_tokenizer_pre(pre_tokenizer)
        describe_tokenizer(writer, tokenizer, config)

    return write_gguf(path, tensors, gguf.MODEL_ARCH_NAMES[architecture], describe)
