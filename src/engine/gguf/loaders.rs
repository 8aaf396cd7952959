//! The requirements of ComfyUI-GGUF, taken from its source of December 2025.

use crate::engine::comfyui::{Loading, Models};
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
