//! Encodes NVFP4 from 16-bit floats by comparing their bits with thresholds. This needs no division, and a whole block
//! fits in eight lanes.

use super::codes::{AHEAD, Float, prefetch};
use super::columns::store_words;
use super::scales::{e4m3, one_less};
use super::vector::{Vector, lanes};
use crate::format::Element;

/// The midpoints between E2M1's magnitudes.
const MIDPOINTS: [f32; 7] = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0];

/// For each E4M3 code of a scale, the largest magnitude that gets each E2M1 code. They are stored twice, once for each
/// half of a block.
pub(super) struct Thresholds([[u16; 16]; 128]);

impl Thresholds {
    pub const UNSET: Self = Self([[0; 16]; 128]);

    #[inline(always)]
    pub fn set<V: Vector, F: Float>(&mut self, tensor_scale: f32) {
        for (first, rows) in (0..).step_by(V::LANES).zip(self.0.chunks_exact_mut(V::LANES)) {
            let scales = V::splat(tensor_scale).mul(e4m3(V::from_fn(|lane| first + lane as u32)));
            let columns = lanes!(code in 8 => largest_with_code::<V, F>(code.min(6), scales));
            let words = lanes!(i in 8 => columns[2 * i % 8].or(columns[(2 * i + 1) % 8].shift_left(16)));
            store_words(words, bytemuck::cast_slice_mut(rows), 32);
        }
    }

    /// Encodes two vectors of blocks under their scales' codes, by a binary search.
    #[inline(always)]
    pub fn encode<V: Vector>(&self, blocks: &[u8], scales: &[u8], even_high: bool, out: &mut [u8]) {
        let codes = lanes!(i in 2 => {
            let raw = V::load(&blocks[4 * V::LANES * i..]);
            let of_block = |eight: usize| bytemuck::cast(self.0[usize::from(scales[V::LANES / 8 * i + eight]) % 128]);
            let (magnitudes, thresholds) = (raw.and(V::splat_bits(0x7fff_7fff)), V::of_eights(of_block));
            // Both bytes of a 16-bit lane hold the offset of the least threshold that it may still be below.
            let mut offsets = V::splat_bits(0);
            for (bit, middle) in [(0x0808_0808, 0x0706_0706), (0x0404_0404, 0x0302_0302)] {
                let threshold = offsets.or(V::splat_bits(middle)).look_up_bytes(thresholds);
                offsets = offsets.or(magnitudes.greater_halves(threshold).and(V::splat_bits(bit)));
            }
            let is_above = magnitudes.greater_halves(offsets.or(V::splat_bits(0x0100_0100)).look_up_bytes(thresholds));
            let even_codes = offsets.shift_right(1).and(V::splat_bits(0x0006_0006));
            // The comparison gives -1 where the threshold is passed.
            even_codes.or(raw.shift_right(12).and(V::splat_bits(0x0008_0008))).sub_halves(is_above)
        });
        prefetch::<V>(out, AHEAD);
        V::narrow_halves(codes).store_nibbles(even_high, out);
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
