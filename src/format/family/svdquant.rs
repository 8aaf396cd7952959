//! SVDQuant, in comfy-kitchen's layout. A weight is `residual / smooth_factor + proj_up · proj_down'`.
//!
//! The engine divides its input by `smooth_factor`, rounds it to INT4 and multiplies it by the residual. The *branch*,
//! which is the other three tensors, is stored in 16 bits and holds what four bits would round worst.
//!
//! The codec covers the residual: W4A16's groups, with each code in two's complement.

use std::ops::Range;

use super::int_groups::{BIAS, IntGroups};
use super::{Codec, Rows};
use crate::format::smoothing::{median, with_floor};
use crate::format::{Element, Encoding, Plane, Planes, Role};

pub(crate) const DEFAULT_RANK: usize = 32;
pub(crate) const MAX_RANK: usize = 256;
/// The type in which the scales and the branch are written.
pub(crate) const FLOATS: Element = Element::Bf16;
/// Turns a byte of two biased codes into two's complement, and back.
pub(crate) const SIGN_BITS: u8 = 0x11 * BIAS;

const GROUPS: IntGroups = IntGroups::WRITTEN;
/// A smoothing factor is within this ratio of the median one. Inputs may differ from the recorded ones, and a column
/// with a far smaller factor would then set the scale of its whole group.
const MAX_RATIO: f64 = 32.0;

/// One `T` for each tensor of the branch: `smooth_factor`, `proj_down` and `proj_up`.
pub(crate) type Branch<T> = [T; 3];

pub(crate) fn branch_shapes(rows: usize, width: usize, rank: usize) -> Branch<Vec<usize>> {
    [vec![width], vec![width, rank], vec![rows, rank]]
}

/// Returns `smooth_factor`, given each column's mean square in the residual and in the inputs.
/// Both sides are rounded to 4 bits, so the factors make them equally uneven.
pub(crate) fn smoothing(residual_energy: Vec<f64>, input_energy: Vec<f64>) -> Vec<f32> {
    let factor = |(input, residual): (f64, f64)| (input / residual).sqrt().sqrt();
    let factors: Vec<f64> = with_floor(input_energy).into_iter().zip(with_floor(residual_energy)).map(factor).collect();
    // One side is all zeros.
    if !factors.iter().all(|factor| factor.is_normal()) {
        return vec![1.0; factors.len()];
    }
    let median = median(&factors);
    factors.iter().map(|factor| stored((factor / median).clamp(MAX_RATIO.recip(), MAX_RATIO) as f32)).collect()
}

/// Rounds a value of the branch to the one that is stored.
pub(crate) fn stored(value: f32) -> f32 {
    FLOATS.decode(FLOATS.encode(value))
}

pub(super) struct Residual;

impl Codec for Residual {
    fn side_planes(&self, rows: usize, width: usize) -> Planes<Option<Plane>> {
        GROUPS.side_planes(rows, width)
    }

    fn encode(&self, encoding: &Encoding, rows: Rows, mut planes: Planes<&mut [u8]>) {
        GROUPS.encode(encoding, rows, planes.reborrow());
        flip_signs(planes[Role::Codes]);
    }

    fn decode(&self, _encoding: &Encoding, planes: Planes<&[u8]>, values: &mut [f32]) {
        GROUPS.decode_groups(planes[Role::Codes], SIGN_BITS, planes[Role::BlockScale], values);
    }

    fn float_scales(&self) -> Element {
        FLOATS
    }

    fn searches_by_importance(&self) -> bool {
        true
    }

    /// Below this, the squares in the scale search do not overflow.
    fn limit(&self, _element: Element) -> f32 {
        1e15
    }

    fn values_under_scale(&self, width: usize, group: usize) -> Option<Range<usize>> {
        GROUPS.values_under_scale(width, group)
    }
}

#[inline(always)]
pub(crate) fn flip_signs(codes: &mut [u8]) {
    codes.iter_mut().for_each(|pair| *pair ^= SIGN_BITS);
}
