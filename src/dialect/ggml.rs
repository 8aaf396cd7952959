//! ggml's blocks. A weight becomes U8 `[rows, bytes per row]`, ready to be a `GGML_TYPE_NVFP4` or
//! `GGML_TYPE_MXFP4` tensor. NVFP4's tensor scale is `<layer>.scale`, which multiplies the product.

use safetensors::Dtype;

use super::{Entries, Entry, Layer, Misfit, sibling};
use crate::Format;
use crate::format::{Layout, Placement};

pub(super) fn entries(layer: &Layer) -> Result<Entries, Misfit> {
    let packing = layer.packing(Layout { placement: Placement::Inline, ..Layout::PLAIN });
    let mut entries = Entries::new(packing, Entry::new(layer.key, Dtype::U8, [packing.rows, packing.row_bytes()]));
    if layer.format == Format::Nvfp4 {
        // ggml packs four blocks of 16 together.
        layer.require_width(64)?;
        entries.tensor_scale = Some(Entry::new(sibling(layer.key, "scale"), Dtype::F32, [1]));
    }
    Ok(entries)
}
