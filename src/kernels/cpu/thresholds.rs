//! Encodes NVFP4 from 16-bit floats by comparing their bits with thresholds. This needs no division, and a whole block
//! fits in one vector.

use super::codes::{AHEAD, Float, prefetch};
use super::scales::{e4m3, one_less};
use super::vector::{Vector, lanes, transpose};
use crate::format::Element;

/// The midpoints between E2M1's magnitudes.
const MIDPOINTS: [f32; 7] = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0];

/// For each E4M3 code of a scale, the largest magnitude that gets each E2M1 code, in both halves of a word.
pub(super) struct Thresholds([[u32; 8]; 128]);

impl Thresholds {
    pub const UNSET: Self = Self([[0; 8]; 128]);

    #[inline(always)]
    pub fn set<V: Vector, F: Float>(&mut self, tensor_scale: f32) {
        for (first, rows) in (0..).step_by(8).zip(self.0.as_chunks_mut::<8>().0) {
            let scales =
                V::splat(tensor_scale).mul(e4m3(V::of_bits([0, 1, 2, 3, 4, 5, 6, 7]).add_bits(V::splat_bits(first))));
            let columns = lanes!(code in 8 => largest_with_code::<V, F>(code.min(6), scales));
            for (row, thresholds) in rows.iter_mut().zip(transpose(columns)) {
                *row = thresholds.or(thresholds.shift_left(16)).to_bits();
            }
        }
    }

    /// Encodes two blocks under their scales' codes.
    #[inline(always)]
    pub fn encode<V: Vector>(&self, blocks: &[u8; 64], scales: [u8; 2], even_high: bool, out: &mut [u8; 16]) {
        let codes = lanes!(i in 2 => {
            let (raw, thresholds) = (V::load(&blocks.as_chunks().0[i]), &self.0[usize::from(scales[i]) % 128]);
            let magnitudes = raw.and(V::splat_bits(0x7fff_7fff));
            let mut codes = raw.shift_right(12).and(V::splat_bits(0x0008_0008));
            for &threshold in &thresholds[..MIDPOINTS.len()] {
                // The comparison gives -1 where the threshold is passed.
                codes = codes.sub_halves(magnitudes.greater_halves(V::splat_bits(threshold)));
            }
            codes
        });
        prefetch::<V>(out, AHEAD);
        *out = V::narrow_halves(codes).join_nibbles(even_high);
    }
}

/// The bits of the largest 16-bit magnitude whose code is at most `code`, under each of `scales`.
///
/// The result is the midpoint truncated to 16 bits, or a neighbour of it. The reference's division decides which.
#[inline(always)]
fn largest_with_code<V: Vector, F: Float>(code: usize, scales: V) -> V {
    let guess = cut_off::<V, F>(scales.mul(V::splat(MIDPOINTS[code])));
    // A tie goes to the even code.
    let beyond = V::splat(if code.is_multiple_of(2) { MIDPOINTS[code].next_up() } else { MIDPOINTS[code] });
    let [own, next] = lanes!(step in 2 => {
        let value = F::widen_settled(guess.add_bits(V::splat_bits(step as u32)).shift_left(16));
        value.div(scales).less_than(beyond).shift_right(31)
    });
    // One less than the guess, plus 1 if the guess still gets this code, plus 1 if the value after it does too.
    one_less(guess).add_bits(own.min_bits(guess)).add_bits(next)
}

/// The bits of the 16-bit float at or below each magnitude.
#[inline(always)]
fn cut_off<V: Vector, F: Float>(magnitudes: V) -> V {
    if F::ELEMENT == Element::Bf16 {
        return magnitudes.shift_right(16);
    }
    let normal = magnitudes.shift_right(13).add_bits(V::splat_bits((112u32 << 10).wrapping_neg()));
    let subnormal = magnitudes.mul(V::splat(16_777_216.0)).truncate_to_int();
    magnitudes.less_than(V::splat(1.0 / 16384.0)).select(subnormal, normal.min_bits(V::splat_bits(0x7c00)))
}
