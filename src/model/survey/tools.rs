//! Other tools' layouts: the names by which each is known, and how the FP8 ones are read.

use safetensors::Dtype;

use super::module::{Module, Purpose, holds_codes};
use crate::format::{Element, TILE};
use crate::model::dialect::{Convention, Quantized, Reach, Readable, SourceConfig, Tool, is_ggml_blocks};
use crate::table::TensorInfo;

/// Whether the source's block size is known to equal [`TILE`], given that the scale's shape matches.
fn has_our_tiles(config: Option<SourceConfig>, codes: &Readable) -> bool {
    // 192 rows under two scales may as well be two blocks of 96.
    let is_clear = |size: usize| size <= TILE || size.is_multiple_of(TILE) || !size.is_multiple_of(size.div_ceil(TILE));
    match config.and_then(SourceConfig::block_size) {
        Some(size) => *size == serde_json::json!([TILE, TILE]),
        None => is_clear(codes.packing.rows) && is_clear(codes.packing.width),
    }
}

/// The tool whose names the module has.
pub(super) fn identify(module: &Module) -> Option<Tool> {
    let names = || module.tensors.iter().map(|info| module.name_of(info));
    let has = |wanted: &str| names().any(|name| name == wanted);
    let has_start = |start: &str| names().any(|name| name.starts_with(start));
    let codes = module.with_purpose(Purpose::Weight).find(|info| holds_codes(info));
    let is_float_matrix = |info: &TensorInfo| info.shape().len() >= 2 && Element::of_float(info.dtype()).is_some();
    Some(match codes.map(|info| module.name_of(info)) {
        // bitsandbytes may store its packed codes under a float dtype.
        _ if has("weight.quant_state.bitsandbytes__fp4") => Tool::BitsandbytesFp4,
        _ if has("weight.absmax") || has_start("weight.quant_state") => Tool::BitsandbytesNf4,
        Some("weight") if has("SCB") => Tool::Bitsandbytes8,
        Some("weight") if is_ggml_blocks(codes?, module.get("scale")) && !has_start("weight_") => Tool::Ggml,
        Some("weight") if module.get("scale").is_some_and(is_float_matrix) => Tool::Sdnq,
        Some("weight") if codes?.dtype() == Dtype::U32 && has("scales") => Tool::Mlx,
        Some("qweight") if has("wscales") => Tool::Nunchaku,
        // GPTQ packs the inputs, and AWQ the outputs.
        Some("qweight") if codes?.shape().last() == module.get("scales")?.shape().last() => Tool::Gptq,
        Some("qweight") => Tool::Awq,
        Some("weight._data" | "weight._data._data") => Tool::Quanto,
        Some("_weight_qdata" | "weight:qdata") => Tool::Torchao,
        None if module.tensors.iter().any(|info| is_gpt_oss_blocks(module, info)) => Tool::GptOss,
        _ => return None,
    })
}

fn is_gpt_oss_blocks<'a>(module: &Module<'a>, info: &'a TensorInfo) -> bool {
    let stem = module.name_of(info).strip_suffix("blocks").filter(|_| info.dtype() == Dtype::U8);
    stem.is_some_and(|stem| module.get(&format!("{stem}scales")).is_some())
}

/// Reads FP8 codes whose scale has another tool's name. All of these scales are multipliers, despite names such as
/// `scale_inv`.
pub(super) fn read_fp8<'a>(
    module: &Module<'a>,
    codes: &'a TensorInfo,
    config: Option<SourceConfig>,
) -> Option<Quantized> {
    let (tool, scale) = match module.name_of(codes) {
        "weight._data" => (Tool::Quanto, module.get("weight._scale")?),
        "_weight_qdata" => (Tool::Torchao, module.get("_weight_scale")?),
        "weight:qdata" => (Tool::Torchao, module.get("weight:scale")?),
        name => (Tool::ScaleInv, module.get(&format!("{name}_scale_inv"))?),
    };
    let plain = Readable::plain(codes, Element::of_fp8(codes.dtype()).filter(|_| codes.elements() > 0)?);
    let plain = if codes.shape().len() == 3 { plain.into_stacked() } else { plain };
    let reach = Reach::of(scale, &plain)?;
    let is_matrix = matches!(codes.shape().len(), 2 | 3);
    if (reach != Reach::Matrix && !is_matrix) || (reach == Reach::Tiles && !has_our_tiles(config, &plain)) {
        return None;
    }
    Some(Quantized { readable: reach.apply(scale, plain), convention: Convention::Tool(tool) })
}
