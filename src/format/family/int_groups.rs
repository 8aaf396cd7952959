//! W4A16: integers from -8 to 7, with a float scale for each group of a row. A code is its integer plus 8.
//!
//! The scale search is written over [`Lanes`], with one group in each lane. Reordering a sum would change the output.

use std::ops::Range;

use safetensors::Dtype;

use super::ggml::search::{Equal, Weights};
use super::{Codec, Rows};
use crate::format::element::power_of_two;
use crate::format::feedback::inverse;
use crate::format::lanes::{Lanes, ROUNDER};
use crate::format::{Element, Encoding, Plane, Planes, Role};

/// The size of the groups that are written. All of vLLM's INT4 kernels for NVIDIA GPUs accept 64 and 128. Only 64
/// divides widths such as 576 and 2880, or the shards of a narrow expert.
pub(crate) const INT_GROUP: usize = 64;
/// Below this magnitude every scale fits F16, to which an engine may convert it.
const LIMIT: f32 = 131_072.0;
/// The code of zero.
pub(crate) const BIAS: u8 = 8;

const LOWEST: f32 = -8.0;
const HIGHEST: f32 = 7.0;
/// A scale is never zero, because loaders may divide by it.
const LEAST_SCALE: f32 = power_of_two(-96);
/// The search divides the scale that clips no value by each of these. Only a weighted search gains from the last three.
const DIVISORS: [[f32; 3]; 2] = [[1.02, 1.08, 1.15], [0.96, 1.23, 1.33]];

/// Groups of this many values. Other tools also write other sizes than [`INT_GROUP`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct IntGroups(pub u32);

impl IntGroups {
    pub const WRITTEN: Self = Self(INT_GROUP as u32);

    pub fn size(self) -> usize {
        self.0 as usize
    }
}

impl Codec for IntGroups {
    fn side_planes(&self, rows: usize, width: usize) -> Planes<Option<Plane>> {
        Planes::default().and(Role::BlockScale, Dtype::F32, [rows, width / self.size()])
    }

    fn encode(&self, encoding: &Encoding, rows: Rows, Planes([codes, scales, ..]): Planes<&mut [u8]>) {
        let (size, width) = (self.size(), encoding.width);
        // Writes the code of the value at `index`, and returns the decoded value.
        let mut round = |index: usize, value: f32, scale: f32| {
            let level = nearest_level(value, inverse(scale));
            Element::I4.write(codes, index, false, (level + f32::from(BIAS)) as u32);
            level * scale
        };
        for (group, values) in rows.values.chunks_exact(size).enumerate() {
            let scale = match rows.feedback {
                None => choose_scale(encoding.search, values, Equal),
                Some(feedback) => choose_scale(encoding.search, values, &feedback.importance[group * size % width..]),
            };
            Element::F32.write(scales, group, false, scale.to_bits());
            for (index, &value) in (group * size..).zip(values) {
                round(index, value, scale);
            }
        }
        let Some(feedback) = rows.feedback.filter(|feedback| feedback.carries_errors()) else { return };
        for (start, row) in (0..).step_by(width).zip(rows.values.chunks_exact(width)) {
            feedback.round_row(
                row,
                |block, _| Element::F32.read(scales, (start + block.start) / size, false),
                |scale, column, value| round(start + column, value, scale),
            );
        }
    }

    fn decode(&self, _encoding: &Encoding, planes: Planes<&[u8]>, values: &mut [f32]) {
        self.decode_groups(planes[Role::Codes], 0, planes[Role::BlockScale], values);
    }

    fn codes_dtype(&self, _element: Element) -> Dtype {
        Dtype::I32
    }

    /// Engines convert the scales to the model's dtype. BF16 survives that exactly, in F16 too unless it is tiny.
    fn float_scales(&self) -> Element {
        Element::Bf16
    }

    fn searches_by_importance(&self) -> bool {
        true
    }

    fn limit(&self, _element: Element) -> f32 {
        LIMIT
    }

    fn has_zero_code(&self) -> bool {
        false
    }

    fn values_under_scale(&self, _width: usize, group: usize) -> Option<Range<usize>> {
        Some(group * self.size()..(group + 1) * self.size())
    }
}

impl IntGroups {
    /// Always inlined, so that back ends can compile it for wider vectors. `scales` are F32, and `flipped` are
    /// the bits that must be inverted in each byte to get biased codes.
    #[inline(always)]
    pub fn decode_groups(self, codes: &[u8], flipped: u8, scales: &[u8], values: &mut [f32]) {
        let groups = values.chunks_exact_mut(self.size()).zip(codes.chunks_exact(self.size() / 2));
        for ((values, codes), &scale) in groups.zip(scales.as_chunks().0) {
            let scale = f32::from_le_bytes(scale);
            for (pair, code) in values.as_chunks_mut::<2>().0.iter_mut().zip(codes) {
                let code = code ^ flipped;
                pair[0] = (f32::from(code & 0xf) - f32::from(BIAS)) * scale;
                pair[1] = (f32::from(code >> 4) - f32::from(BIAS)) * scale;
            }
        }
    }
}

#[inline(always)]
pub(crate) fn nearest_level<L: Lanes>(value: L, inverse: L) -> L {
    (value * inverse).round_within(LOWEST, HIGHEST)
}

/// Returns a group's scale, which is a positive BF16 value. A negative scale would fit slightly better, but not every
/// kernel is known to accept one.
///
/// Each trial of the search rounds the values, and least squares gives the best scale for those levels.
#[inline(always)]
pub(crate) fn choose_scale<L: Lanes, W: Weights<L>>(search: bool, values: &[L], weights: W) -> L {
    let zero = L::of(0.0);
    // Two accumulators each shorten the dependency chains.
    let (mut low, mut high) = ([zero; 2], [zero; 2]);
    for pair in values.as_chunks::<2>().0 {
        for i in 0..2 {
            (low[i], high[i]) = (low[i].min(pair[i]), high[i].max(pair[i]));
        }
    }
    let unclipped =
        (low[0].min(low[1]) / L::of(LOWEST)).max(high[0].max(high[1]) / L::of(HIGHEST)).max(L::of(LEAST_SCALE));
    let (mut best, mut max_explained) = (unclipped, zero);
    let rounds = if W::ARE_EQUAL { 1 } else { DIVISORS.len() };
    for divisors in &DIVISORS[..if search { rounds } else { 0 }] {
        let (mut inverses, mut products, mut squares) = ([zero; 3], [zero; 3], [zero; 3]);
        for i in 0..3 {
            inverses[i] = L::of(divisors[i]) / unclipped;
        }
        for (index, &value) in values.iter().enumerate() {
            for i in 0..3 {
                let shifted = value.mul_add(inverses[i], L::of(ROUNDER));
                let level = shifted.max(L::of(ROUNDER + LOWEST)).min(L::of(ROUNDER + HIGHEST)) - L::of(ROUNDER);
                let weighted = weights.times(index, level);
                (products[i], squares[i]) = (weighted.mul_add(value, products[i]), weighted.mul_add(level, squares[i]));
            }
        }
        for i in 0..3 {
            let scale = products[i] * squares[i].inverse_or_zero();
            let explained = scale * products[i];
            (best, max_explained) = (max_explained.if_less(explained, scale, best), max_explained.max(explained));
        }
    }
    let scale = best.max(L::of(LEAST_SCALE));
    // BF16 has seven bits after the leading one.
    let rounder = scale.masked(0x7f80_0000) * L::of(ROUNDER / 128.0);
    scale + rounder - rounder
}
