//! The requirements of GGUF loaders, taken from the source of ComfyUI-GGUF (December 2025) and llama.cpp.

use crate::engine::comfyui::{Loading, Models};
use crate::support::text;
use crate::table::Table;

/// Maps a family in the ComfyUI catalogue to its GGUF architecture. ComfyUI-GGUF loads only these architectures.
const ARCHITECTURES: [(&str, &str); 11] = [
    ("Flux", "flux"),
    ("SD15", "sd1"),
    ("SD3", "sd3"),
    ("AuraFlow", "aura"),
    ("HiDream", "hidream"),
    ("CosmosT2IPredict2", "cosmos"),
    ("LTXV", "ltxv"),
    ("HunyuanVideo", "hyvid"),
    ("WAN21_T2V", "wan"),
    ("Lumina2", "lumina2"),
    ("QwenImage", "qwen_image"),
];

/// Maps transformers' names in a decoder layer to llama.cpp's. llama.cpp reorders some rows, but never columns.
const LAYER_NAMES: [(&str, &str); 11] = [
    ("self_attn.q_proj.weight", "attn_q"),
    ("self_attn.k_proj.weight", "attn_k"),
    ("self_attn.v_proj.weight", "attn_v"),
    ("self_attn.qkv_proj.weight", "attn_qkv"),
    ("self_attn.o_proj.weight", "attn_output"),
    ("mlp.gate_proj.weight", "ffn_gate"),
    ("mlp.up_proj.weight", "ffn_up"),
    ("mlp.gate_up_proj.weight", "ffn_up"),
    ("mlp.down_proj.weight", "ffn_down"),
    ("input_layernorm.weight", "attn_norm"),
    ("self_attn.q_norm.weight", "attn_q_norm"),
];

pub(crate) fn architecture(models: &Models, table: &Table) -> Option<&'static str> {
    let (prefix, family) = models.diffusion_model()?;
    let name = ARCHITECTURES.iter().find(|(known, _)| *known == family)?.1;
    let is_xl = name == "sd1" && table.get(&format!("{prefix}label_emb.0.0.weight")).is_some();
    Some(if is_xl { "sdxl" } else { name })
}

/// ComfyUI-GGUF holds BF16 as bytes, and only its linear and 2-D convolution layers decode them.
pub(crate) fn loads_bf16(models: &Models, key: &str, shape: &[usize]) -> bool {
    const MIN_VALUES: usize = 1025;
    // Only a UNet has large convolutions that all use ComfyUI's own layer classes.
    let is_convolution = shape.len() == 4 && models.diffusion_model().is_some_and(|(_, family)| family == "SD15");
    // Lumina's pixel decoder casts its input to this weight's dtype.
    let is_linear = shape.len() == 2 && !key.ends_with("dec_net.cond_embed.weight");
    let is_layer = is_convolution || (is_linear && models.loading(key) == Loading::Quantized);
    key.ends_with(".weight") && is_layer && shape.iter().product::<usize>() >= MIN_VALUES
}

pub(crate) fn has_llama_cpp_names(table: &Table) -> bool {
    ["token_embd.weight", "blk.0.attn_norm.weight"].iter().any(|key| table.get(key).is_some())
}

/// llama.cpp's name for a tensor of a Llama-like model in transformers.
pub(crate) fn llama_cpp_name(key: &str) -> Option<String> {
    if key == "lm_head.weight" {
        return Some("output.weight".to_owned());
    }
    let (stack, number, rest) = text::split_block(key)?;
    let name = LAYER_NAMES.iter().find(|(theirs, _)| rest.strip_prefix('.') == Some(theirs))?.1;
    let is_decoder = ["layers.", "model.layers.", "model.language_model.layers."].contains(&stack);
    is_decoder.then(|| format!("blk.{number}.{name}.weight"))
}
