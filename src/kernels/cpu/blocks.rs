//! The block formats. A *batch* is one block for each lane.

use std::mem::{replace, take};

use super::codes::{Code, E2m1, Float, code_of, prefetch};
use super::scales::{e4m3, e8m0, mx_byte, one_less};
use super::search::{NvTrials, block_errors};
use super::thresholds::Thresholds;
use super::vector::{MAX_BITS, MAX_HALVES, MAX_LANES, Vector, first, fold, lanes};
use super::{Run, columns};
use crate::format::element::{E2M1, E4M3};
use crate::format::{Element, MX_BLOCK, NV_BLOCK, NonFinite, Planes, magnitude};

/// The number of batches whose scales are computed before any codes. Each scale is a long dependency chain, and the CPU
/// overlaps such chains only when they are adjacent.
pub(super) const BATCHES: usize = 8;

/// Calls `kernel` with the values, codes and scales of up to [`BATCHES`] whole batches at a time. The last batch is
/// filled up with zeros. The lengths are the bytes of one block's values, codes and scale.
#[inline(always)]
pub(super) fn for_batches<V: Vector>(
    run: Run,
    [values_len, codes_len, scale_len]: [usize; 3],
    mut kernel: impl FnMut(&[u8], &mut [u8], &mut [u8]),
) {
    let (mut values, Planes([mut codes, mut scales, ..])) = (run.values.bytes, run.planes);
    let mut last = ([0; MAX_LANES * 128], [0; MAX_LANES * 64], [0; MAX_LANES]);
    while !values.is_empty() {
        let blocks = (values.len() / values_len / V::LANES).min(BATCHES) * V::LANES;
        let (some_values, some_codes, some_scales) = if blocks > 0 {
            let some_codes = codes.split_off_mut(..blocks * codes_len).unwrap_or_default();
            let some_scales = scales.split_off_mut(..blocks * scale_len).unwrap_or_default();
            (values.split_off(..blocks * values_len).unwrap_or_default(), some_codes, some_scales)
        } else {
            last.0[..values.len()].copy_from_slice(take(&mut values));
            (&last.0[..V::LANES * values_len], &mut last.1[..V::LANES * codes_len], &mut last.2[..V::LANES * scale_len])
        };
        kernel(some_values, some_codes, some_scales);
    }
    codes.copy_from_slice(&last.1[..codes.len()]);
    scales.copy_from_slice(&last.2[..scales.len()]);
}

/// Encodes MXFP8 or MXFP4.
#[inline(always)]
pub(super) fn encode_mx<V: Vector, F: Float, C: Code>(run: Run) -> Result<(), NonFinite> {
    // A local copy of the encoding stays in registers, whereas the original would be reloaded after each store.
    let (encoding, batch_bytes, mut overall) = (*run.encoding, V::LANES * MX_BLOCK * F::SIZE, V::splat_bits(0));
    for_batches::<V>(
        run,
        [MX_BLOCK * F::SIZE, C::ELEMENT.bytes(MX_BLOCK), 1],
        #[inline(always)]
        |values, codes, scales| {
            let (mut inverses, mut smallest) = ([V::splat(0.0); BATCHES], V::splat_bits(u32::MAX));
            let batches = values.chunks_exact(batch_bytes).zip(scales.chunks_exact_mut(V::LANES));
            for ((values, scales), inverses) in batches.zip(&mut inverses) {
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
                byte.store_low_bytes(scales);
                // Dividing by a power of two is multiplying by its inverse, exactly. Zero marks a zero block.
                *inverses = V::splat(1.0).div(e8m0(byte)).and(V::splat(0.0).less_than(amax));
            }
            let runs = values.chunks_exact(4 * V::LANES * F::SIZE).zip(codes.chunks_exact_mut(C::run_bytes::<V>()));
            for ((run, codes), inverses) in runs.zip(by_run(&inverses, MX_BLOCK)) {
                prefetch::<V>(run, BATCHES * batch_bytes);
                let scaled = lanes!(i in 4 => F::load::<V>(run, i).mul(V::splat(inverses[i * V::LANES / MX_BLOCK])));
                C::store(scaled, encoding.even_high, codes);
            }
            clear_zero_blocks(smallest, &inverses, codes, C::ELEMENT.bytes(MX_BLOCK));
        },
    );
    encoding.scheme.check_amax(magnitude::amax(overall.floats())).map(drop)
}

/// Encodes NVFP4, whose amax phase has ruled out non-finite values.
#[inline(always)]
pub(super) fn encode_nv<V: Vector, F: Float>(run: Run) -> Result<(), NonFinite> {
    let (encoding, batch_bytes) = (*run.encoding, V::LANES * NV_BLOCK * F::SIZE);
    let (tensor_scale, mut thresholds) = (V::splat(encoding.tensor_scale), Thresholds::UNSET);
    if F::SIZE == 2 {
        thresholds.set::<V, F>(encoding.tensor_scale);
    }
    for_batches::<V>(
        run,
        [NV_BLOCK * F::SIZE, NV_BLOCK / 2, 1],
        #[inline(always)]
        |values, codes, scales| {
            // Each stage is a separate short loop, so that the CPU can overlap its iterations.
            let mut found = [V::splat_bits(0); BATCHES];
            for (values, amax) in values.chunks_exact(batch_bytes).zip(&mut found) {
                *amax = block_amax::<V, F>(values, NV_BLOCK);
            }
            for found in &mut found {
                *found = found.div(V::splat(E2M1.largest)).div(tensor_scale);
            }
            if encoding.search {
                let mut next = NvTrials::new(found[0], tensor_scale);
                for (index, values) in values.chunks_exact(batch_bytes).enumerate().take(BATCHES) {
                    prefetch::<V>(values, BATCHES * batch_bytes);
                    // The next batch's divisions overlap with this one's search.
                    let trials = replace(&mut next, NvTrials::new(found[(index + 1).min(BATCHES - 1)], tensor_scale));
                    let code = trials.best(None, &magnitude_columns::<V, F, NV_BLOCK>(values));
                    found[index] = code.and(V::splat(0.0).less_than(found[index]));
                }
            } else {
                found = lanes!(i in BATCHES => code_of(E4M3, found[i]));
            }
            let (mut divisors, mut smallest) = ([V::splat(0.0); BATCHES], V::splat_bits(u32::MAX));
            for ((&code, scales), divisors) in found.iter().zip(scales.chunks_exact_mut(V::LANES)).zip(&mut divisors) {
                code.store_low_bytes(scales);
                *divisors = tensor_scale.mul(e4m3(code));
                smallest = smallest.min_bits(*divisors);
            }

            let runs = values.chunks_exact(4 * V::LANES * F::SIZE).zip(codes.chunks_exact_mut(2 * V::LANES));
            let factors = scales.chunks_exact(4 * V::LANES / NV_BLOCK).zip(by_run(&divisors, NV_BLOCK));
            for ((run, codes), (scales, divisors)) in runs.zip(factors) {
                prefetch::<V>(run, BATCHES * batch_bytes);
                if F::SIZE == 2 {
                    thresholds.encode::<V>(run, scales, encoding.even_high, codes);
                } else {
                    let scaled =
                        lanes!(i in 4 => F::load::<V>(run, i).div(V::splat(divisors[i * V::LANES / NV_BLOCK])));
                    E2m1::store(scaled, encoding.even_high, codes);
                }
            }
            clear_zero_blocks(smallest, &divisors, codes, NV_BLOCK / 2);
        },
    );
    Ok(())
}

/// Splits the factors of blocks of `block` values into those for each run of four vectors of values.
#[inline(always)]
pub(super) fn by_run<V: Vector>(factors: &[V; BATCHES], block: usize) -> std::slice::ChunksExact<'_, f32> {
    bytemuck::cast_slice(factors).chunks_exact(4 * V::LANES / block)
}

/// The amax of each block of a batch.
#[inline(always)]
pub(super) fn block_amax<V: Vector, F: Float>(values: &[u8], block: usize) -> V {
    let maxima = lanes!(index in 8 => {
        let mut maxima = V::splat_bits(0);
        for part in 0..block * F::SIZE / 32 {
            let raw = V::of_eights(|eight| first(&values[(8 * eight + index) * block * F::SIZE + 32 * part..]));
            maxima = F::max_raw(maxima, raw);
        }
        maxima
    });
    F::widen_settled(F::settle(if F::SIZE == 2 { fold::<V, MAX_HALVES>(maxima) } else { fold::<V, MAX_BITS>(maxima) }))
}

/// The magnitudes of a batch, with one block in each lane.
#[inline(always)]
fn magnitude_columns<V: Vector, F: Float, const BLOCK: usize>(values: &[u8]) -> [V; BLOCK] {
    let mut all = [V::splat_bits(0); BLOCK];
    for (part, magnitudes) in all.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let columns = columns::load::<V, F>(|lane| &values[(lane * BLOCK + 16 * part) * F::SIZE..]);
        *magnitudes = lanes!(i in 16 => columns[i].abs());
    }
    all
}

/// Zeroes the codes, including the sign bits, of each block whose factor is zero. The scan is skipped unless `smallest`
/// has a zero lane.
#[inline(always)]
fn clear_zero_blocks<V: Vector>(smallest: V, factors: &[V; BATCHES], codes: &mut [u8], block_bytes: usize) {
    if smallest.bits().contains(&0) {
        let blocks = codes.chunks_exact_mut(block_bytes).zip(bytemuck::cast_slice::<V, f32>(factors));
        blocks.filter(|&(_, &factor)| factor == 0.0).for_each(|(block, _)| block.fill(0));
    }
}
