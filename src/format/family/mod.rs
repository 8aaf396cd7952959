//! The families of formats. Each has a module with its planes, and with the scalar codec that defines its bytes.

pub(crate) mod ggml;
pub(crate) mod grouped;
pub(crate) mod int_groups;
pub(crate) mod mx;
pub(crate) mod nv;
pub(crate) mod rows;
pub(crate) mod svdquant;
mod tensor;
pub(crate) mod tiles;
mod unscaled;

use std::ops::Range;

use safetensors::Dtype;

use super::feedback::{Block, inverse};
use super::{Element, Encoding, ErrorFeedback, Plane, Planes, Role};

/// A group of formats with the same scale granularity, such as per tensor, per row or per block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Family {
    Unscaled,
    Tensor,
    Rows,
    Tiles,
    Mx,
    Nv,
    IntGroups(int_groups::IntGroups),
    Svdquant,
    Grouped(grouped::Grouped),
    Ggml(ggml::BlockType),
}

impl Family {
    pub fn codec(&self) -> &dyn Codec {
        match self {
            Self::Unscaled => &unscaled::Unscaled,
            Self::Tensor => &tensor::TensorScaled,
            Self::Rows => &rows::RowScaled,
            Self::Tiles => &tiles::TileScaled,
            Self::Mx => &mx::Mx,
            Self::Nv => &nv::Nv,
            Self::IntGroups(groups) => groups,
            Self::Svdquant => &svdquant::Residual,
            Self::Grouped(grouped) => grouped,
            Self::Ggml(block_type) => block_type,
        }
    }

    pub fn is_ggml(self) -> bool {
        matches!(self, Self::Ggml(_))
    }

    /// Whether the codes are only a residual, which is stored with a [`svdquant::Branch`].
    pub fn has_branch(self) -> bool {
        self == Self::Svdquant
    }

    pub fn grouped(self) -> Option<grouped::Grouped> {
        if let Self::Grouped(form) = self { Some(form) } else { None }
    }

    /// Whether the tensor's amax must be known before any value is encoded.
    pub fn has_tensor_scale(self) -> bool {
        self.codec().side_planes(0, 0)[Role::TensorScale].is_some()
    }
}

/// Whole rows to encode: finite, and rotated if the scheme rotates.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub values: &'a [f32],
    /// Overrides each row's amax when rows are split across ranks.
    pub amax: Option<&'a [f32]>,
    pub feedback: Option<&'a ErrorFeedback>,
}

/// A family's scalar reference implementation. A codec ignores threads and layouts: its planes are row-major and
/// unpadded, with float scales in F32. The tensor scale is passed in the [`Encoding`].
///
/// The provided methods describe the family to other modules.
pub(crate) trait Codec {
    /// Returns the planes other than the codes.
    fn side_planes(&self, _rows: usize, _width: usize) -> Planes<Option<Plane>> {
        Planes::default()
    }

    /// Writes every byte of every plane but the tensor scale.
    fn encode(&self, encoding: &Encoding, rows: Rows, planes: Planes<&mut [u8]>);

    /// Decodes the values, without undoing the rotation.
    fn decode(&self, encoding: &Encoding, planes: Planes<&[u8]>, values: &mut [f32]);

    /// Bits per weight, not counting scales.
    fn code_bits(&self, element: Element) -> usize {
        element.bits()
    }

    fn codes_dtype(&self, element: Element) -> Dtype {
        element.dtype()
    }

    /// The type in which float scales for rows or blocks are stored. The encoder chooses values that it holds exactly.
    fn float_scales(&self) -> Element {
        Element::F32
    }

    /// The bytes of one row in the plane of the codes.
    fn row_bytes(&self, element: Element, width: usize) -> usize {
        width * self.code_bits(element) / 8
    }

    /// The value to which a float scale maps its amax.
    fn top(&self, element: Element) -> f32 {
        element.largest()
    }

    /// Returns the smallest magnitude that would decode to infinity.
    fn limit(&self, _element: Element) -> f32 {
        f32::INFINITY
    }

    /// How many rows share scales, and so must be encoded together.
    fn rows_together(&self) -> usize {
        1
    }

    /// Whether [`Rows::amax`] is used.
    fn takes_row_amax(&self) -> bool {
        false
    }

    /// Whether the scale search weighs the columns by [`ErrorFeedback::importance`], before any value is rounded.
    fn searches_by_importance(&self) -> bool {
        false
    }

    /// Whether a code whose bits are all zero stands for zero.
    fn has_zero_code(&self) -> bool {
        true
    }

    /// Returns the first range of values that float scale `index` applies to, or `None` if it applies to all.
    fn values_under_scale(&self, _width: usize, _index: usize) -> Option<Range<usize>> {
        None
    }
}

/// Writes the codes of `run` from value `start` on. A scale of zero marks a block whose codes are all zero.
fn write_run(encoding: &Encoding, codes: &mut [u8], start: usize, run: &[f32], scale: f32) {
    let element = encoding.scheme.element;
    for (index, value) in (start..).zip(run) {
        let code = if scale == 0.0 { 0 } else { element.encode(value / scale) };
        element.write(codes, index, encoding.even_high, code);
    }
}

/// Writes the codes with calibrated rounding. `choose` returns a block's scale, given its row and expected values.
fn write_calibrated(
    encoding: &Encoding,
    feedback: &ErrorFeedback,
    values: &[f32],
    codes: &mut [u8],
    mut choose: impl FnMut(usize, &Block, &[f32]) -> f32,
) {
    let (element, width) = (encoding.scheme.element, encoding.width);
    for (row, values) in values.chunks_exact(width).enumerate() {
        let round = |scale: f32, column, value: f32| {
            let code = element.encode(value * inverse(scale));
            element.write(codes, row * width + column, encoding.even_high, code);
            element.decode(code) * scale
        };
        feedback.round_row(values, |block, expected| choose(row, block, expected), round);
    }
}

/// Multiplies each code by the scale that its index has.
fn read_scaled(encoding: &Encoding, codes: &[u8], values: &mut [f32], scale_at: impl Fn(usize) -> f32) {
    for (index, value) in values.iter_mut().enumerate() {
        *value = encoding.scheme.element.read(codes, index, encoding.even_high) * scale_at(index);
    }
}
