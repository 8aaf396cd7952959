//! The layout in which OpenAI publishes gpt-oss: stacked experts in MXFP4, and everything else in floats.

use safetensors::Dtype;
use serde_json::{Value, json};

use super::{Entries, Entry, Layer, Readable, UnsupportedShape};
use crate::format::{Format, Layout, Role};
use crate::table::Table;

/// The values that share a scale, and the bytes that they take.
const BLOCK: usize = 32;
const BLOCK_BYTES: usize = BLOCK / 2;

pub(super) fn entries(layer: &Layer) -> Result<Entries, UnsupportedShape> {
    let (&[experts, rows, width], true) = (layer.shape, layer.is_stacked) else {
        return Err(UnsupportedShape::NotExperts);
    };
    let (key, blocks) = (layer.key, width / BLOCK);
    let codes = Entry::new(format!("{key}_blocks"), Dtype::U8, [experts, rows, blocks, BLOCK_BYTES]);
    let scales = Entry::new(format!("{key}_scales"), Dtype::U8, [experts, rows, blocks]);
    Ok(Entries { side_planes: vec![(Role::BlockScale, scales)], ..Entries::new(layer.packing(Layout::PLAIN), codes) })
}

/// Finds the stacked experts `key` in `table`. Returns the key of their codes, and how to read them as
/// `[experts, out, in]`.
pub(crate) fn read<'t>(table: &'t Table, key: &str) -> Option<(&'t str, Readable)> {
    let codes = table.info(&format!("{key}_blocks")).filter(|codes| codes.elements() > 0)?;
    let &[experts, rows, blocks, _] = codes.shape() else { return None };
    let shape = [experts, rows, blocks * BLOCK];
    let expected = entries(&Layer { is_stacked: true, ..Layer::plain(key, Format::Mxfp4, &shape) }).ok()?;
    let (role, scales) = &expected.side_planes[0];
    (expected.codes.matches(codes) && scales.matches(table.info(&scales.key)?)).then_some(())?;
    let mut readable = Readable { is_stacked: true, ..Readable::new(expected.packing, &shape) };
    readable.add_plane(*role, &scales.key);
    Some((codes.name(), readable))
}

/// Returns the `quantization_config`, which is the same for every model.
pub(super) fn config() -> Value {
    let floats = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"];
    json!({"modules_to_not_convert": floats, "quant_method": "mxfp4"})
}
