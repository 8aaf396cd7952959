//! ggml's blocks. A weight becomes U8 `[rows, bytes per row]`, ready to be a `GGML_TYPE_NVFP4` or
//! `GGML_TYPE_MXFP4` tensor. NVFP4's tensor scale is `<layer>.scale`, which multiplies the product.

use safetensors::Dtype;

use super::{Entries, Entry, Layer, Misfit, sibling};
use crate::format::{Format, Layout, Placement, Role};
use crate::table::TensorInfo;

pub(super) fn entries(layer: &Layer) -> Result<Entries, Misfit> {
    let packing = layer.packing(Layout { placement: Placement::Inline, ..Layout::PLAIN });
    let mut entries = Entries::new(packing, Entry::new(layer.key, Dtype::U8, [packing.rows, packing.row_bytes()]));
    if layer.format == Format::Nvfp4 {
        // ggml packs four blocks of 16 together.
        layer.require_width(64)?;
        entries.side_planes.push((Role::TensorScale, Entry::new(sibling(layer.key, "scale"), Dtype::F32, [1])));
    }
    Ok(entries)
}

/// Whether a weight and its `scale` are entries that we write. These blocks are never read back,
/// but a second call must get past them.
pub(crate) fn is_ggml_blocks(weight: &TensorInfo, scale: Option<&TensorInfo>) -> bool {
    let block_bytes = match scale.map(TensorInfo::shape) {
        None => 17,
        Some([1]) => 36,
        Some(_) => return false,
    };
    weight.dtype() == Dtype::U8 && matches!(weight.shape(), [_, bytes] if bytes % block_bytes == 0)
}
