//! The formats whose float scale spans a tensor, a row or a tile, and ConvRot's rotation.

use super::Run;
use super::codes::{AHEAD, Code, F32, Float, prefetch};
use super::vector::{Vector, fold, lanes};
use crate::format::family::rows::INT4_SEARCH;
use crate::format::rotate::{self, normaliser};
use crate::format::search::sum_by_halves;
use crate::format::{Element, Encoding, NonFinite, Planes, TILE, reference};

/// The largest magnitude; an infinity or a NaN wins.
#[inline(always)]
pub(super) fn amax<V: Vector, F: Float>(values: &[u8]) -> f32 {
    let (runs, rest) = values.as_chunks::<128>();
    let mut maxima = [V::splat_bits(0); 4];
    for run in runs {
        prefetch::<V>(run, AHEAD);
        maxima = lanes!(i in 4 => F::max_raw(maxima[i], V::load(&run.as_chunks().0[i])));
    }
    if !rest.is_empty() {
        let run = padded(rest);
        maxima = lanes!(i in 4 => F::max_raw(maxima[i], V::load(&run.as_chunks().0[i])));
    }
    let all = F::max_raw(F::max_raw(maxima[0], maxima[1]), F::max_raw(maxima[2], maxima[3]));
    reference::amax(&F::widen_settled(F::settle(all)).to_floats())
}

/// The end of a row, filled up with zeros.
#[inline(always)]
fn padded(rest: &[u8]) -> [u8; 128] {
    let mut run = [0; 128];
    run[..rest.len()].copy_from_slice(rest);
    run
}

/// Encodes values under one scale. Meanwhile it prefetches from `next` on.
#[inline(always)]
fn encode_run<V: Vector, F: Float, C: Code>(
    encoding: &Encoding,
    values: &[u8],
    scale: f32,
    codes: &mut [u8],
    next: *const u8,
) {
    let (scale, even_high) = (V::splat(scale), encoding.even_high);
    let (mut runs, mut outs) = (values.chunks_exact(32 * F::SIZE), codes.chunks_exact_mut(C::RUN_BYTES));
    for (index, (run, out)) in (&mut runs).zip(&mut outs).enumerate() {
        V::prefetch(next.wrapping_add(64 * index));
        C::store(lanes!(i in 4 => F::load::<V>(run, i).div(scale)), even_high, out);
    }
    let rest = outs.into_remainder();
    if !rest.is_empty() {
        let (run, mut out) = (padded(runs.remainder()), [0; 32]);
        C::store(lanes!(i in 4 => F::load::<V>(&run, i).div(scale)), even_high, &mut out[..C::RUN_BYTES]);
        rest.copy_from_slice(&out[..rest.len()]);
    }
}

/// Encodes values under the tensor's scale.
#[inline(always)]
pub(super) fn encode_tensor<V: Vector, F: Float, C: Code>(run: Run) -> Result<(), NonFinite> {
    let (encoding, values, Planes([codes, ..])) = (run.encoding, run.values.bytes, run.planes);
    encode_run::<V, F, C>(encoding, values, encoding.tensor_scale, codes, values.as_ptr().wrapping_add(AHEAD));
    Ok(())
}

/// Encodes rows that each have a scale.
#[inline(always)]
pub(super) fn encode_rows<V: Vector, F: Float, C: Code>(run: Run) -> Result<(), NonFinite> {
    let Run { encoding, values, row_amax, room: rotated, planes: Planes([codes, _, scales, ..]), .. } = run;
    let rows = values.bytes.chunks_exact(encoding.width * F::SIZE);
    for (index, (row, codes)) in rows.zip(codes.chunks_exact_mut(C::ELEMENT.bytes(encoding.width))).enumerate() {
        // While a row is encoded from the cache, the next one streams in.
        let next = row.as_ptr_range().end;
        let mut scale;
        if encoding.scheme.rotation == 1 {
            let amax = if let Some(given) = row_amax { given[index] } else { amax::<V, F>(row) };
            scale = encoding.scale_for(NonFinite::check(amax)?);
            encode_run::<V, F, C>(encoding, row, scale, codes, next);
        } else {
            widen::<V, F>(row, rotated);
            rotate::<V>(rotated, encoding.scheme.rotation);
            let row = bytemuck::cast_slice(rotated);
            scale = encoding.scale_for(NonFinite::check(amax::<V, F32>(row))?);
            if C::ELEMENT == Element::I4 && encoding.search {
                scale = search_int4::<V>(row, scale);
            }
            encode_run::<V, F32, C>(encoding, row, scale, codes, next);
        }
        scales[4 * index..][..4].copy_from_slice(&scale.to_le_bytes());
    }
    Ok(())
}

/// Encodes one band of tiles.
#[inline(always)]
pub(super) fn encode_tiles<V: Vector, F: Float, C: Code>(run: Run) -> Result<(), NonFinite> {
    let (encoding, values, Planes([codes, scales, ..])) = (run.encoding, run.values.bytes, run.planes);
    let (runs, columns) = (values.chunks_exact(TILE * F::SIZE), encoding.width / TILE);
    let mut tile_scales = vec![0.0; columns];
    for (column, run) in (0..columns).cycle().zip(runs.clone()) {
        tile_scales[column] = NonFinite::check(amax::<V, F>(run))?.max(tile_scales[column]);
    }
    tile_scales.iter_mut().for_each(|amax| *amax = encoding.scale_for(*amax));
    scales.copy_from_slice(bytemuck::cast_slice(&tile_scales));
    for ((run, codes), &scale) in runs.zip(codes.chunks_exact_mut(TILE)).zip(tile_scales.iter().cycle()) {
        encode_run::<V, F, C>(encoding, run, scale, codes, run.as_ptr_range().end);
    }
    Ok(())
}

#[inline(always)]
pub(super) fn widen<V: Vector, F: Float>(values: &[u8], out: &mut [f32]) {
    let (runs, rest) = out.as_chunks_mut::<8>();
    let done = 8 * runs.len();
    for (run, out) in values.chunks_exact(8 * F::SIZE).zip(runs) {
        *out = F::load::<V>(run, 0).to_floats();
    }
    for (index, out) in (done..).zip(rest) {
        *out = F::ELEMENT.read(values, index, false);
    }
}

/// One output of the radix-4 butterfly, in the reference's order of additions.
#[inline(always)]
fn butterfly<V: Vector>(own: V, first: V, second: V, third: V) -> V {
    own.add(first).add(second.sub(third))
}

/// The vector form of [`rotate::rotate`].
#[inline(always)]
pub(super) fn rotate<V: Vector>(values: &mut [f32], rotation: usize) {
    match rotation {
        1 => {}
        16 => rotate_runs::<V, 2>(values),
        64 => rotate_runs::<V, 8>(values),
        256 => rotate_runs::<V, 32>(values),
        _ => rotate::rotate(values, rotation),
    }
}

#[inline(always)]
fn rotate_runs<V: Vector, const VECTORS: usize>(values: &mut [f32]) {
    let normaliser = V::splat(normaliser(8 * VECTORS));
    for values in values.as_chunks_mut::<8>().0.as_chunks_mut::<VECTORS>().0 {
        // Strides 1 and 4 lie within two vectors.
        let mut x = [V::splat_bits(0); VECTORS];
        for (pair, out) in values.as_chunks::<2>().0.iter().zip(x.as_chunks_mut::<2>().0) {
            let [a, b] = lanes!(i in 2 => {
                let own = V::load(bytemuck::cast_ref(&pair[i]));
                own.add(own.swap::<1>()).add(own.sub(own.swap::<1>()).swap::<2>())
            });
            *out = [butterfly(a, a.swap::<4>(), b, b.swap::<4>()), butterfly(b, b.swap::<4>(), a, a.swap::<4>())];
        }
        // Strides 16 and 64 are whole vectors apart.
        for stride in [2, 8] {
            for run in x.chunks_exact_mut(4 * stride) {
                for first in 0..stride {
                    let four = lanes!(i in 4 => run[first + i * stride]);
                    for i in 0..4 {
                        run[first + i * stride] = butterfly(four[i], four[i ^ 1], four[i ^ 2], four[i ^ 3]);
                    }
                }
            }
        }
        for (out, vector) in values.iter_mut().zip(&x) {
            *out = vector.mul(normaliser).to_floats();
        }
    }
}

/// The multiple of `absmax_scale` with the least squared error over a rotated F32 row.
#[inline(always)]
fn search_int4<V: Vector>(row: &[u8], absmax_scale: f32) -> f32 {
    // Adding and subtracting 2^23 rounds a small magnitude to an integer.
    let (rounder, largest) = (V::splat(8_388_608.0), V::splat(Element::I4.largest()));
    let mut best = (absmax_scale, f32::INFINITY);
    for multiple in INT4_SEARCH {
        let scale = V::splat(absmax_scale * multiple);
        let mut sums = [V::splat_bits(0); 4];
        for (index, run) in row.as_chunks::<256>().0.iter().enumerate() {
            sums[index % 4] = sums[index % 4].add(fold::<V, false>(lanes!(i in 8 => {
                let magnitude = F32::load::<V>(run, i).abs();
                let error = magnitude.sub(magnitude.div(scale).min_bits(largest).add(rounder).sub(rounder).mul(scale));
                error.mul(error)
            })));
        }
        let error = sum_by_halves(sums[0].add(sums[2]).add(sums[1].add(sums[3])).to_floats().into_iter());
        if error < best.1 {
            best = (absmax_scale * multiple, error);
        }
    }
    best.0
}
