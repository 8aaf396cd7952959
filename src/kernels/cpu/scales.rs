//! The codes and the values of block scales, one in each lane.

use super::codes::Code;
use super::vector::Vector;

/// Returns the E8M0 byte of the smallest scale that can represent `amax`.
#[inline(always)]
pub(super) fn mx_byte<V: Vector, C: Code>(amax: V) -> V {
    let largest = C::ELEMENT.largest().to_bits();
    // The addition carries into the exponent just when the mantissa exceeds the largest code's.
    let exponent = amax.add_bits(V::splat_bits(0x7f_ffff - (largest & 0x7f_ffff))).shift_right(23);
    let offset = (largest >> 23) - 127;
    exponent.max_bits(V::splat_bits(offset)).add_bits(V::splat_bits(offset.wrapping_neg()))
}

/// Subtracts one from each integer, saturating at zero.
#[inline(always)]
pub(super) fn one_less<V: Vector>(integers: V) -> V {
    integers.max_bits(V::splat_bits(1)).add_bits(V::splat_bits(u32::MAX))
}

/// Returns `code + offset`, clamped to the E4M3 codes of positive finite values.
#[inline(always)]
pub(super) fn nearby_code<V: Vector>(code: V, offset: i32) -> V {
    let biased = code.add_bits(V::splat_bits((offset + 2) as u32));
    let in_range = biased.max_bits(V::splat_bits(1 + 2)).min_bits(V::splat_bits(126 + 2));
    in_range.add_bits(V::splat_bits(2u32.wrapping_neg()))
}

/// The values of E8M0 bytes. Byte 0 is the one subnormal.
#[inline(always)]
pub(super) fn e8m0<V: Vector>(bytes: V) -> V {
    bytes.shift_left(23).max_bits(V::splat_bits(1 << 22))
}

/// The values of positive E4M3 codes.
#[inline(always)]
pub(super) fn e4m3<V: Vector>(codes: V) -> V {
    let normal = codes.shift_left(20).add_bits(V::splat_bits(120 << 23));
    let least_normal = V::splat(1.0 / 64.0);
    normal.less_than(least_normal).select(normal.add(normal).sub(least_normal), normal)
}

/// The vector form of `feedback::inverse`.
#[inline(always)]
pub(super) fn inverse<V: Vector>(scale: V) -> V {
    V::splat(1.0).div(scale).min_bits(V::splat(f32::MAX))
}
