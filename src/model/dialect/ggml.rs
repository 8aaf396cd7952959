//! ggml's block formats. A weight is stored as U8 with the bytes per row as its last dimension, like the `data` of a
//! ggml tensor. Shapes cannot distinguish the types, so the metadata has a record for each weight. NVFP4's tensor scale
//! is `<layer>.scale`.

use safetensors::Dtype;

use super::{
    Convention, Entries, Entry, Layer, Quantized, Readable, State, Tool, UnsupportedShape, rows_and_width, sibling,
};
use crate::format::{BlockSize, BlockType, Element, Family, Format, Layout, Packing, Placement, Role, Scheme};
use crate::table::{Metadata, Table, TensorInfo};

const RECORD_PREFIX: &str = "loadquant.ggml.";

pub(super) const FORMATS: &[Format] = {
    use Format::*;
    &[Q8_0, Q6K, Q5_1, Q5K, Q5_0, Q4_1, Q4K, Iq4Nl, Q4_0, Iq4Xs, Q3K, Q2K, Nvfp4, Mxfp4]
};

pub(super) fn entries(layer: &Layer) -> Result<Entries, UnsupportedShape> {
    let placement = if layer.format.is_ggml() { Placement::Plain } else { Placement::Inline };
    let packing = layer.packing(Layout { placement, ..Layout::PLAIN });
    let shape = [&layer.shape[..layer.shape.len() - 1], &[packing.row_bytes()]].concat();
    let mut entries = Entries::new(packing, Entry::new(layer.key, Dtype::U8, shape));
    if layer.format == Format::Nvfp4 {
        // ggml packs four blocks of 16 together.
        layer.require_width(64)?;
        if !layer.key.ends_with(".weight") {
            return Err(UnsupportedShape::NotMatrixIn(super::Dialect::Ggml));
        }
        let count = if layer.is_stacked { layer.shape[0] } else { 1 };
        entries.side_planes.push((Role::TensorScale, Entry::new(sibling(layer.key, "scale"), Dtype::F32, [count])));
    }
    Ok(entries)
}

/// A tensor's ggml type as stored in the metadata: `q4_k`, or `q4_k 640x640` if the decoded shape differs from the
/// shape that the blocks imply.
pub(crate) struct Record {
    pub size: BlockSize,
    /// The shape after decoding.
    pub shape: Vec<usize>,
}

impl Record {
    pub fn key(tensor: &str) -> String {
        [RECORD_PREFIX, tensor].concat()
    }

    pub fn is_key(key: &str) -> bool {
        key.starts_with(RECORD_PREFIX)
    }

    /// Returns the decoded shape that the bytes of `info` imply, if each row is a whole number of blocks.
    fn stored_shape(size: BlockSize, info: &TensorInfo) -> Option<Vec<usize>> {
        let (bytes, rows) = info.shape().split_last().filter(|(bytes, _)| bytes.is_multiple_of(size.bytes))?;
        Some([rows, &[bytes / size.bytes * size.values]].concat())
    }

    pub fn text(&self, info: &TensorInfo) -> String {
        match Self::stored_shape(self.size, info).as_ref() == Some(&self.shape) {
            true => self.size.name.to_owned(),
            false => {
                format!("{} {}", self.size.name, self.shape.iter().map(usize::to_string).collect::<Vec<_>>().join("x"))
            }
        }
    }

    /// Returns the record of `info` if it is U8 and has one. The inner error explains an invalid record.
    pub fn of(metadata: &Metadata, info: &TensorInfo) -> Option<Result<Self, String>> {
        let text = (info.dtype() == Dtype::U8).then(|| metadata.get(&Self::key(info.name())))??;
        let read = || {
            let (name, sizes) = text.split_once(' ').map_or((&**text, None), |(name, sizes)| (name, Some(sizes)));
            let size = BlockSize::all().find(|size| size.name == name)?;
            let stored = Self::stored_shape(size, info)?;
            let parse = |sizes: &str| sizes.split('x').map(|size| size.parse().ok()).collect::<Option<Vec<usize>>>();
            let shape = sizes.map_or(Some(stored.clone()), parse)?;
            let count = TensorInfo::new("", Dtype::U8, shape.clone()).ok()?.elements();
            (count == stored.iter().product::<usize>()).then_some(Self { size, shape })
        };
        Some(read().ok_or_else(|| format!("the metadata says '{text:.80}', which does not match the tensor's size")))
    }

    pub fn state(self, table: &Table, key: &str) -> Result<State, String> {
        let Some(block_type) = self.size.decodable().filter(|_| !self.shape.contains(&0)) else {
            return Ok(State::Foreign(Tool::GgmlType(self.size.name)));
        };
        let (rows, width) = match rows_and_width(&self.shape) {
            (rows, width) if width.is_multiple_of(self.size.values) => (rows, width),
            // The blocks cross row boundaries.
            (rows, width) => (rows * width / self.size.values, self.size.values),
        };
        let scheme = Scheme { element: Element::I8, family: Family::Ggml(block_type), rotation: 1 };
        let mut readable = Readable::new(Packing { scheme, layout: Layout::PLAIN, rows, width }, &self.shape);
        if let Some(scale) = table.info(&sibling(key, "scale")).filter(|_| block_type == BlockType::Nvfp4) {
            match (scale.dtype(), scale.elements(), &self.shape[..]) {
                (Dtype::F32, 1, _) => {}
                (Dtype::F32, count, &[experts, _, columns]) if (count, width) == (experts, columns) => {
                    readable = readable.into_stacked();
                }
                _ => return Err(format!("'{}' must be one F32, or one for each expert", scale.name())),
            }
            readable.add_plane(Role::TensorScale, scale.name());
        }
        Ok(Quantized { readable, convention: Convention::Ggml(self.size.name) }.into())
    }
}

/// Whether a weight and its `scale` could have been written by this dialect. Without a record they cannot be decoded,
/// but a second conversion must still be able to skip them.
pub(crate) fn is_ggml_blocks(weight: &TensorInfo, scale: Option<&TensorInfo>) -> bool {
    let has_scale = match scale.map(TensorInfo::shape) {
        None => false,
        Some(&[count]) if count == 1 || weight.shape().first() == Some(&count) => true,
        Some(_) => return false,
    };
    let is_written = |size: &BlockSize| FORMATS.iter().any(|format| format.name() == size.name);
    let mut sizes = BlockSize::all().filter(is_written).filter(|size| has_scale == (size.name == Format::Nvfp4.name()));
    weight.dtype() == Dtype::U8
        && matches!(weight.shape(), [_, bytes] | [_, _, bytes] if sizes.any(|size| bytes % size.bytes == 0))
}
