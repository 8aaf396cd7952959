//! The block formats. Eight blocks are processed at a time, with one block per lane.

use super::Run;
use super::codes::{Code, E2m1, Float, code_of, prefetch};
use super::scales::{e4m3, e8m0, mx_byte, one_less};
use super::search::{block_errors, search_nv};
use super::thresholds::Thresholds;
use super::vector::{MAX_BITS, MAX_HALVES, Vector, fold, lanes, transpose};
use crate::format::element::{E2M1, E4M3};
use crate::format::{Element, MX_BLOCK, NV_BLOCK, NonFinite, Planes, magnitude};

/// The number of eight-block batches whose scales are computed before any codes. Each scale is a long dependency chain,
/// and the CPU overlaps such chains only when they are adjacent.
const BATCHES: usize = 8;

/// Encodes MXFP8 or MXFP4.
#[inline(always)]
pub(super) fn encode_mx<V: Vector, F: Float, C: Code>(mut run: Run) -> Result<(), NonFinite> {
    run.split_off_odd_blocks(MX_BLOCK).encode_by_reference()?;
    // A local copy of the encoding stays in registers, whereas the original would be reloaded after each store.
    let (encoding, values, Planes([codes, scales, ..])) = (*run.encoding, run.values.bytes, run.planes);
    let batch_bytes = 8 * MX_BLOCK * F::SIZE;
    let mut overall = V::splat_bits(0);
    let groups = values.chunks(BATCHES * batch_bytes).zip(codes.chunks_mut(BATCHES * 8 * C::RUN_BYTES));
    for ((values, codes), scales) in groups.zip(scales.as_chunks_mut::<8>().0.chunks_mut(BATCHES)) {
        let (mut inverses, mut smallest) = ([[0.0; 8]; BATCHES], V::splat_bits(u32::MAX));
        for ((values, scales), inverses) in values.chunks_exact(batch_bytes).zip(scales).zip(&mut inverses) {
            let amax = block_amax::<V, F>(values, MX_BLOCK);
            (overall, smallest) = (overall.max_bits(amax), smallest.min_bits(amax));
            let mut byte = mx_byte::<V, C>(amax);
            if C::ELEMENT == Element::E2m1 && encoding.search {
                let columns = magnitude_columns::<V, F, MX_BLOCK>(values);
                let lower = one_less(byte);
                byte = block_errors(&columns, e8m0(lower))
                    .less_than(block_errors(&columns, e8m0(byte)))
                    .select(lower, byte);
            }
            *scales = byte.low_bytes();
            // Dividing by a power of two is multiplying by its inverse, exactly. Zero marks a zero block.
            *inverses = V::splat(1.0).div(e8m0(byte)).and(V::splat(0.0).less_than(amax)).to_floats();
        }
        let blocks = values.chunks_exact(MX_BLOCK * F::SIZE).zip(codes.chunks_exact_mut(C::RUN_BYTES));
        for ((block, codes), &inverse) in blocks.zip(inverses.as_flattened()) {
            prefetch::<V>(block, BATCHES * batch_bytes);
            C::store(lanes!(i in 4 => F::load::<V>(block, i).mul(V::splat(inverse))), encoding.even_high, codes);
        }
        clear_zero_blocks(smallest, &inverses, codes, C::RUN_BYTES);
    }
    encoding.scheme.check_amax(magnitude::amax(&overall.to_floats())).map(drop)
}

/// Encodes NVFP4, whose amax phase has ruled out non-finite values.
#[inline(always)]
pub(super) fn encode_nv<V: Vector, F: Float>(mut run: Run) -> Result<(), NonFinite> {
    run.split_off_odd_blocks(NV_BLOCK).encode_by_reference()?;
    let (encoding, values, Planes([codes, scales, ..])) = (*run.encoding, run.values.bytes, run.planes);
    let (batch_bytes, tensor_scale) = (8 * NV_BLOCK * F::SIZE, V::splat(encoding.tensor_scale));
    let mut thresholds = Thresholds::UNSET;
    if F::SIZE == 2 {
        thresholds.set::<V, F>(encoding.tensor_scale);
    }
    let groups = values.chunks(BATCHES * batch_bytes).zip(codes.chunks_mut(BATCHES * 8 * NV_BLOCK / 2));
    for ((values, codes), scales) in groups.zip(scales.as_chunks_mut::<8>().0.chunks_mut(BATCHES)) {
        // Each stage is a separate short loop, so that the CPU can overlap its iterations.
        let mut found = [V::splat_bits(0); BATCHES];
        for (values, amax) in values.chunks_exact(batch_bytes).zip(&mut found) {
            *amax = block_amax::<V, F>(values, NV_BLOCK);
        }
        for found in &mut found {
            *found = code_of(E4M3, found.div(V::splat(E2M1.largest)).div(tensor_scale));
        }
        if encoding.search {
            for (values, code) in values.chunks_exact(batch_bytes).zip(&mut found) {
                prefetch::<V>(values, BATCHES * batch_bytes);
                *code = search_nv(&magnitude_columns::<V, F, NV_BLOCK>(values), *code, encoding.tensor_scale);
            }
        }
        let (mut divisors, mut smallest) = ([[0.0; 8]; BATCHES], V::splat_bits(u32::MAX));
        for ((&code, scales), divisors) in found.iter().zip(&mut *scales).zip(&mut divisors) {
            let scale = tensor_scale.mul(e4m3(code));
            (*scales, *divisors, smallest) = (code.low_bytes(), scale.to_floats(), smallest.min_bits(scale));
        }

        let pairs = values.chunks_exact(2 * NV_BLOCK * F::SIZE).zip(codes.as_chunks_mut::<NV_BLOCK>().0);
        let factors = scales.as_flattened().as_chunks::<2>().0.iter().zip(divisors.as_flattened().as_chunks::<2>().0);
        for ((pair, codes), (&scales, divisors)) in pairs.zip(factors) {
            prefetch::<V>(pair, BATCHES * batch_bytes);
            if F::SIZE == 2 {
                let pair = pair.try_into().expect("two blocks of 16-bit values");
                thresholds.encode::<V>(pair, scales, encoding.even_high, codes);
            } else {
                let scaled = lanes!(i in 4 => F::load::<V>(pair, i).div(V::splat(divisors[i / 2])));
                E2m1::store(scaled, encoding.even_high, codes);
            }
        }
        clear_zero_blocks(smallest, &divisors, codes, NV_BLOCK / 2);
    }
    Ok(())
}

/// The amax of each of eight blocks.
#[inline(always)]
pub(super) fn block_amax<V: Vector, F: Float>(values: &[u8], block: usize) -> V {
    let (raw, per_block) = (values.as_chunks::<32>().0, block * F::SIZE / 32);
    let maxima = lanes!(index in 8 => {
        let mut maxima = V::splat_bits(0);
        for part in 0..per_block {
            maxima = F::max_raw(maxima, V::load(&raw[index * per_block + part]));
        }
        maxima
    });
    F::widen_settled(F::settle(if F::SIZE == 2 { fold::<V, MAX_HALVES>(maxima) } else { fold::<V, MAX_BITS>(maxima) }))
}

/// The magnitudes of eight blocks, with one block in each lane.
#[inline(always)]
fn magnitude_columns<V: Vector, F: Float, const BLOCK: usize>(values: &[u8]) -> [V; BLOCK] {
    let mut columns = [V::splat_bits(0); BLOCK];
    for (part, columns) in columns.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        *columns = transpose(lanes!(block in 8 => F::load::<V>(values, block * BLOCK / 8 + part).abs()));
    }
    columns
}

/// Zeroes the codes, including the sign bits, of each block whose factor is zero. The scan is skipped unless `smallest`
/// has a zero lane.
#[inline(always)]
fn clear_zero_blocks<V: Vector>(smallest: V, factors: &[[f32; 8]; BATCHES], codes: &mut [u8], block_bytes: usize) {
    if smallest.to_bits().contains(&0) {
        let blocks = codes.chunks_exact_mut(block_bytes).zip(factors.as_flattened());
        blocks.filter(|&(_, &factor)| factor == 0.0).for_each(|(block, _)| block.fill(0));
    }
}
