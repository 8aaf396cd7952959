//! The block formats, eight blocks at a time: one lane finds each block's scale.

use super::codec::{Code, E2m1, Float, code_of, round};
use super::vector::{Vector, fold, lanes};
use crate::format::element::{E2M1, E4M3};
use crate::format::reference::NV_SEARCH;
use crate::format::{Element, Encoding, MX_BLOCK, NV_BLOCK, NonFinite};

/// Encodes MXFP8 or MXFP4. `scales` has a multiple of eight bytes.
#[inline(always)]
pub(super) fn encode_mx<V: Vector, F: Float, C: Code>(
    encoding: &Encoding,
    values: &[u8],
    codes: &mut [u8],
    scales: &mut [u8],
) -> Result<(), NonFinite> {
    let largest = C::ELEMENT.largest().to_bits();
    let mut overall = V::splat_bits(0);
    let batches = values.chunks_exact(8 * MX_BLOCK * F::SIZE).zip(codes.chunks_exact_mut(8 * C::RUN_BYTES));
    for ((values, codes), scales) in batches.zip(scales.as_chunks_mut::<8>().0) {
        F::prefetch::<V>(values);
        let amax = block_amax::<V, F>(values, MX_BLOCK);
        overall = overall.max_bits(amax);
        // The addition carries into the exponent just when the mantissa exceeds the largest code's.
        let exponent = amax.add_bits(V::splat_bits(0x7f_ffff - (largest & 0x7f_ffff))).shift_right(23);
        let offset = (largest >> 23) - 127;
        let mut byte = exponent.max_bits(V::splat_bits(offset)).add_bits(V::splat_bits(offset.wrapping_neg()));
        if C::ELEMENT == Element::E2m1 && encoding.search {
            let lower = byte.max_bits(V::splat_bits(1)).add_bits(V::splat_bits(u32::MAX));
            let error = block_errors::<V, F, 4>(values, e8m0(byte));
            byte = block_errors::<V, F, 4>(values, e8m0(lower)).less_than(error).select(lower, byte);
        }
        *scales = low_bytes(byte);

        // Dividing by a power of two is multiplying by its inverse, exactly.
        let inverse = V::splat(1.0).div(e8m0(byte)).to_floats();
        for (block, codes) in codes.chunks_exact_mut(C::RUN_BYTES).enumerate() {
            let scaled = lanes!(i in 4 => F::load::<V>(values, 4 * block + i).mul(V::splat(inverse[block])));
            C::store(scaled, encoding.even_high, codes);
        }
        clear_blocks(amax, codes);
    }
    check(overall)
}

/// Encodes NVFP4, whose amax phase has ruled out non-finite values. `scales` has a multiple of
/// eight bytes.
#[inline(always)]
pub(super) fn encode_nv<V: Vector, F: Float>(encoding: &Encoding, values: &[u8], codes: &mut [u8], scales: &mut [u8]) {
    let tensor_scale = V::splat(encoding.tensor_scale);
    let batches = values.chunks_exact(8 * NV_BLOCK * F::SIZE).zip(codes.as_chunks_mut::<64>().0);
    for ((values, codes), scales) in batches.zip(scales.as_chunks_mut::<8>().0) {
        F::prefetch::<V>(values);
        let wanted = block_amax::<V, F>(values, NV_BLOCK).div(V::splat(E2M1.largest)).div(tensor_scale);
        let (mut code, mut scale) = (code_of(E4M3, wanted), tensor_scale.mul(round(E4M3, wanted)));
        if encoding.search {
            let (first, mut least) = (code, block_errors::<V, F, 2>(values, scale));
            for offset in NV_SEARCH {
                // Out of range, a candidate repeats an earlier one, and so cannot win.
                let biased = first.add_bits(V::splat_bits((offset + 2) as u32));
                let in_range = biased.max_bits(V::splat_bits(1 + 2)).min_bits(V::splat_bits(126 + 2));
                let candidate = in_range.add_bits(V::splat_bits(2u32.wrapping_neg()));
                let candidate_scale = tensor_scale.mul(e4m3(candidate));
                let error = block_errors::<V, F, 2>(values, candidate_scale);
                let is_better = error.less_than(least);
                code = is_better.select(candidate, code);
                scale = is_better.select(candidate_scale, scale);
                least = is_better.select(error, least);
            }
        }
        *scales = low_bytes(code);

        let divisors = scale.to_floats();
        for (pair, codes) in codes.chunks_exact_mut(E2m1::RUN_BYTES).enumerate() {
            let scaled = lanes!(i in 4 => F::load::<V>(values, 4 * pair + i).div(V::splat(divisors[2 * pair + i / 2])));
            E2m1::store(scaled, encoding.even_high, codes);
        }
        clear_blocks(scale, codes);
    }
}

/// The amax of each of eight blocks.
#[inline(always)]
fn block_amax<V: Vector, F: Float>(values: &[u8], block: usize) -> V {
    let (raw, per_block) = (values.as_chunks::<32>().0, block * F::SIZE / 32);
    let maxima = lanes!(index in 8 => {
        let mut maxima = V::splat_bits(0);
        for part in 0..per_block {
            maxima = F::max_raw(maxima, V::load(&raw[index * per_block + part]));
        }
        F::settle(maxima)
    });
    F::widen_settled(fold::<V, true>(maxima))
}

/// The squared error of each of eight E2M1 blocks of `VECTORS` vectors, under its scale.
#[inline(always)]
fn block_errors<V: Vector, F: Float, const VECTORS: usize>(values: &[u8], scales: V) -> V {
    let scales = scales.to_floats();
    fold::<V, false>(lanes!(block in 8 => {
        let scale = V::splat(scales[block]);
        let squares = lanes!(i in VECTORS => {
            let magnitude = F::load::<V>(values, VECTORS * block + i).abs();
            let error = magnitude.sub(round(E2M1, magnitude.div(scale)).mul(scale));
            error.mul(error)
        });
        match squares[..] {
            [a, b, c, d] => a.add(c).add(b.add(d)),
            _ => squares[0].add(squares[1]),
        }
    }))
}

/// Zeroes the codes of each block whose lane of `marks` is zero, signs and all.
#[inline(always)]
fn clear_blocks<V: Vector>(marks: V, codes: &mut [u8]) {
    let marks = marks.to_bits();
    if marks.iter().fold(false, |any, &mark| any | (mark == 0)) {
        let blocks = codes.chunks_exact_mut(codes.len() / 8);
        blocks.zip(marks).filter(|&(_, mark)| mark == 0).for_each(|(block, _)| block.fill(0));
    }
}

#[inline(always)]
fn low_bytes<V: Vector>(lanes: V) -> [u8; 8] {
    let (bits, mut bytes) = (lanes.to_bits(), [0; 8]);
    for lane in 0..8 {
        bytes[lane] = bits[lane] as u8;
    }
    bytes
}

/// The values of E8M0 bytes. Byte 0 is the one subnormal.
#[inline(always)]
fn e8m0<V: Vector>(bytes: V) -> V {
    bytes.shift_left(23).max_bits(V::splat_bits(1 << 22))
}

/// The values of positive E4M3 codes.
#[inline(always)]
fn e4m3<V: Vector>(codes: V) -> V {
    let normal = codes.shift_left(20).add_bits(V::splat_bits(120 << 23));
    let least_normal = V::splat(1.0 / 64.0);
    normal.less_than(least_normal).select(normal.add(normal).sub(least_normal), normal)
}

#[inline(always)]
fn check<V: Vector>(amax: V) -> Result<(), NonFinite> {
    NonFinite::check(crate::format::reference::amax(&amax.to_floats())).map(drop)
}
