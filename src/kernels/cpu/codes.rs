//! Loading floats and storing codes.

use super::vector::{MAX_LANES, Vector, lanes};
use crate::format::Element;
use crate::format::element::{E4M3, E5M2, Minifloat};

/// How far ahead of a plain stream of loads or stores a kernel prefetches, in bytes.
pub(super) const AHEAD: usize = 2048;

/// Prefetches `bytes.len()` bytes, starting `distance` bytes after the start of `bytes`. The sum may wrap around.
#[inline(always)]
pub(super) fn prefetch<V: Vector>(bytes: &[u8], distance: usize) {
    for line in 0..bytes.len().div_ceil(64) {
        V::prefetch(bytes.as_ptr().wrapping_add(distance).wrapping_add(64 * line));
    }
}

/// The end of a row, filled up with zeros.
#[inline(always)]
pub(super) fn padded<const LEN: usize>(rest: &[u8]) -> [u8; LEN] {
    let mut run = [0; LEN];
    run[..rest.len()].copy_from_slice(rest);
    run
}

/// A type of source float.
pub(super) trait Float {
    const ELEMENT: Element;
    const SIZE: usize = Self::ELEMENT.bytes(1);

    /// The `index`-th vector of values of `bytes`.
    fn load<V: Vector>(bytes: &[u8], index: usize) -> V;

    /// Loads the first two vectors of values, split into even and odd indices.
    #[inline(always)]
    fn load_split<V: Vector>(bytes: &[u8]) -> (V, V) {
        if Self::ELEMENT == Element::Bf16 {
            let pairs = V::load(bytes);
            return (pairs.shift_left(16), pairs.and(V::splat_bits(0xffff_0000)));
        }
        let (low, high) = V::unzip_fours(Self::load(bytes, 0), Self::load(bytes, 1));
        V::pair_up::<1>(low, high)
    }

    /// Folds another vector of bytes into running maxima of magnitudes, without widening them.
    #[inline(always)]
    fn max_raw<V: Vector>(maxima: V, raw: V) -> V {
        if Self::SIZE == 2 {
            maxima.max_halves(raw.and(V::splat_bits(0x7fff_7fff)))
        } else {
            maxima.max_bits(raw.abs())
        }
    }

    /// Reduces the running maxima to one per lane. The results can still be compared as integers.
    #[inline(always)]
    fn settle<V: Vector>(maxima: V) -> V {
        if Self::SIZE == 2 { maxima.max_halves(maxima.shift_left(16)) } else { maxima }
    }

    /// Turns settled maxima into floats.
    #[inline(always)]
    fn widen_settled<V: Vector>(maxima: V) -> V {
        match Self::ELEMENT {
            Element::Bf16 => maxima.and(V::splat_bits(0xffff_0000)),
            Element::F16 => {
                let mut halves = [0u16; MAX_LANES];
                for (half, bits) in halves.iter_mut().zip(maxima.bits()) {
                    *half = (bits >> 16) as u16;
                }
                V::widen_f16(bytemuck::cast_slice(&halves))
            }
            _ => maxima,
        }
    }
}

macro_rules! float {
    ($name:ident, $load:ident) => {
        pub(super) struct $name;

        impl Float for $name {
            const ELEMENT: Element = Element::$name;

            #[inline(always)]
            fn load<V: Vector>(bytes: &[u8], index: usize) -> V {
                V::$load(&bytes[index * V::LANES * Self::SIZE..])
            }
        }
    };
}

float!(Bf16, widen_bf16);
float!(F16, widen_f16);
float!(F32, load);

/// Calls a kernel with the type of `$element` as its second type argument.
macro_rules! for_source {
    ($element:expr, $($kernel:ident)::+($($argument:expr),*)) => {
        match $element {
            Element::Bf16 => $($kernel)::+::<V, super::codes::Bf16>($($argument),*),
            Element::F16 => $($kernel)::+::<V, super::codes::F16>($($argument),*),
            _ => $($kernel)::+::<V, super::codes::F32>($($argument),*),
        }
    };
}

pub(super) use for_source;

/// A code type. Using a type instead of a value lets each kernel be specialized at compile time.
pub(super) trait Code {
    const ELEMENT: Element;

    /// The bytes that [`Self::store`] writes.
    #[inline(always)]
    fn run_bytes<V: Vector>() -> usize {
        Self::ELEMENT.bytes(4 * V::LANES)
    }

    /// Rounds four vectors of scaled values and stores their codes.
    #[inline(always)]
    fn store<V: Vector>(scaled: [V; 4], even_high: bool, out: &mut [u8]) {
        let codes = match Self::ELEMENT {
            Element::E4m3 => fp8_codes(E4M3, scaled),
            Element::E5m2 => fp8_codes(E5M2, scaled),
            Element::E2m1 => e2m1_codes(scaled),
            // A row's scale keeps INT8 in range.
            Element::I8 => V::narrow(lanes!(i in 4 => scaled[i].round_to_int())),
            _ => {
                let clamp = V::splat(Element::I4.largest());
                let signs = V::splat_bits(1 << 31);
                let clamped = lanes!(i in 4 => scaled[i].abs().min_bits(clamp).or(scaled[i].and(signs)));
                V::narrow(lanes!(i in 4 => clamped[i].round_to_int())).and(V::splat_bits(0x0f0f_0f0f))
            }
        };
        prefetch::<V>(out, AHEAD);
        if Self::ELEMENT.bits() == 8 {
            out.copy_from_slice(bytemuck::bytes_of(&codes))
        } else {
            codes.store_nibbles(even_high, out)
        }
    }
}

macro_rules! codes {
    ($($name:ident),*) => {$(
        pub(super) struct $name;

        impl Code for $name {
            const ELEMENT: Element = Element::$name;
        }
    )*};
}

codes!(E4m3, E5m2, E2m1, I8, I4);

/// Rounds a magnitude by adding a power of two so large that one ULP of the sum is the minifloat's step. Returns the
/// sum and that power of two.
#[inline(always)]
fn add_rounder<V: Vector>(float: Minifloat, magnitude: V) -> (V, V) {
    let magnitude = magnitude.min_bits(V::splat(float.largest));
    let least_normal = V::splat_bits(((float.least_exponent + 127) as u32) << 23);
    let binade = magnitude.and(V::splat_bits(0x7f80_0000)).max_bits(least_normal);
    let rounder = binade.add_bits(V::splat_bits((23 - float.mantissa_bits) << 23));
    (magnitude.add(rounder), rounder)
}

/// The nearest value of the minifloat to a magnitude.
#[inline(always)]
pub(super) fn round<V: Vector>(float: Minifloat, magnitude: V) -> V {
    let (sum, rounder) = add_rounder(float, magnitude);
    sum.sub(rounder)
}

/// The minifloat's code for a magnitude.
#[inline(always)]
pub(super) fn code_of<V: Vector>(float: Minifloat, magnitude: V) -> V {
    // The sum holds the count of steps in its low bits, and the binade in its exponent.
    let (sum, _) = add_rounder(float, magnitude);
    let first_binade = ((float.least_exponent + 127) as u32 + 23 - float.mantissa_bits) << float.mantissa_bits;
    let code = sum.add_bits(sum.shift_right(23 - float.mantissa_bits));
    code.add_bits(V::splat_bits(first_binade.wrapping_neg())).and(V::splat_bits(float.sign - 1))
}

/// The sign of each value, in the top bit of a byte: narrowing with saturation keeps it.
#[inline(always)]
fn signs<V: Vector>(scaled: [V; 4]) -> V {
    V::narrow(scaled).and(V::splat_bits(0x8080_8080))
}

#[inline(always)]
fn fp8_codes<V: Vector>(float: Minifloat, scaled: [V; 4]) -> V {
    V::narrow(lanes!(i in 4 => code_of(float, scaled[i].abs()))).or(signs(scaled))
}

/// The E2M1 code of a magnitude `m` is `round(min(2m, m + 2, m / 2 + 4, 7))`. Each addition below leaves one of those
/// terms, rounded, in its low bits.
#[inline(always)]
fn e2m1_codes<V: Vector>(scaled: [V; 4]) -> V {
    const UNIT: f32 = 8_388_608.0;
    let codes = lanes!(i in 4 => {
        let m = scaled[i].abs();
        let steep = m.add(V::splat(UNIT / 2.0)).min_halves(m.add(V::splat(UNIT + 2.0)));
        // The constant's upper half is zero, which clears the exponents.
        steep.min_halves(m.add(V::splat(2.0 * UNIT + 8.0)).min_halves(V::splat_bits(7)))
    });
    V::narrow(codes).or(signs(scaled).shift_right(4))
}

/// Joins each two codes, of a byte each, into a byte. Only their low four bits count.
#[inline(always)]
pub(super) fn pack_nibbles<V: Vector>(codes: &[u8], even_high: bool, out: &mut [u8]) {
    let (runs, low_bits) = (codes.chunks_exact(4 * V::LANES), V::splat_bits(0x0f0f_0f0f));
    let (out, rest) = out[..codes.len() / 2].split_at_mut(runs.len() * 2 * V::LANES);
    for (byte, &[even, odd]) in rest.iter_mut().zip(runs.remainder().as_chunks().0) {
        *byte = if even_high { even << 4 | odd & 15 } else { even & 15 | odd << 4 };
    }
    for (run, out) in runs.zip(out.chunks_exact_mut(2 * V::LANES)) {
        prefetch::<V>(out, AHEAD);
        V::load(run).and(low_bits).store_nibbles(even_high, out);
    }
}
