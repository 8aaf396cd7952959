//! The formats whose float scale spans a tensor, a row or a tile.

use super::Run;
use super::codes::{AHEAD, Code, F32, Float, padded, prefetch};
use super::rotation::load_rotated;
use super::search::search_int4;
use super::vector::{MAX_LANES, Vector, lanes};
use crate::format::{Element, Encoding, NonFinite, Planes, TILE, magnitude};

/// The bytes of four of the widest vectors.
const LONGEST_RUN: usize = 16 * MAX_LANES;

/// Returns the largest magnitude. Infinities and NaNs propagate.
#[inline(always)]
pub(super) fn amax<V: Vector, F: Float>(values: &[u8]) -> f32 {
    let runs = values.chunks_exact(16 * V::LANES);
    let (rest, mut maxima) = (runs.remainder(), [V::splat_bits(0); 4]);
    for run in runs {
        prefetch::<V>(run, AHEAD);
        maxima = lanes!(i in 4 => F::max_raw(maxima[i], V::load(&run[4 * V::LANES * i..])));
    }
    if !rest.is_empty() {
        let run = padded::<LONGEST_RUN>(rest);
        maxima = lanes!(i in 4 => F::max_raw(maxima[i], V::load(&run[4 * V::LANES * i..])));
    }
    let all = F::max_raw(F::max_raw(maxima[0], maxima[1]), F::max_raw(maxima[2], maxima[3]));
    magnitude::amax(F::widen_settled(F::settle(all)).floats())
}

/// Encodes values that share one scale, while prefetching from `next`.
#[inline(always)]
fn encode_run<V: Vector, F: Float, C: Code>(
    encoding: &Encoding,
    values: &[u8],
    scale: f32,
    codes: &mut [u8],
    next: Option<*const u8>,
) {
    let (scale, even_high) = (V::splat(scale), encoding.even_high);
    let (mut runs, mut outs) =
        (values.chunks_exact(4 * V::LANES * F::SIZE), codes.chunks_exact_mut(C::run_bytes::<V>()));
    for (index, (run, out)) in (&mut runs).zip(&mut outs).enumerate() {
        if let Some(next) = next {
            for line in 0..V::LANES / 8 {
                V::prefetch(next.wrapping_add(8 * V::LANES * index + 64 * line));
            }
        }
        C::store(lanes!(i in 4 => F::load::<V>(run, i).div(scale)), even_high, out);
    }
    let rest = outs.into_remainder();
    if !rest.is_empty() {
        let (run, mut out) = (padded::<LONGEST_RUN>(runs.remainder()), [0; 4 * MAX_LANES]);
        C::store(lanes!(i in 4 => F::load::<V>(&run, i).div(scale)), even_high, &mut out[..C::run_bytes::<V>()]);
        rest.copy_from_slice(&out[..rest.len()]);
    }
}

/// Encodes values under the tensor's scale.
#[inline(always)]
pub(super) fn encode_tensor<V: Vector, F: Float, C: Code>(run: Run) -> Result<(), NonFinite> {
    let (encoding, values, Planes([codes, ..])) = (run.encoding, run.values.bytes, run.planes);
    encode_run::<V, F, C>(encoding, values, encoding.tensor_scale, codes, Some(values.as_ptr().wrapping_add(AHEAD)));
    Ok(())
}

/// Encodes rows that each have a scale, and are not rotated.
#[inline(always)]
pub(super) fn encode_rows<V: Vector, F: Float, C: Code>(run: Run) -> Result<(), NonFinite> {
    let Run { encoding, values, row_amax, planes: Planes([codes, _, scales, ..]), .. } = run;
    let rows = values.bytes.chunks_exact(encoding.width * F::SIZE);
    for (index, (row, codes)) in rows.zip(codes.chunks_exact_mut(C::ELEMENT.bytes(encoding.width))).enumerate() {
        let amax = if let Some(given) = row_amax { given[index] } else { amax::<V, F>(row) };
        let scale = encoding.scale_for(NonFinite::check(amax)?);
        // While a row is encoded from the cache, the next one streams in.
        encode_run::<V, F, C>(encoding, row, scale, codes, Some(row.as_ptr_range().end));
        scales[4 * index..][..4].copy_from_slice(&scale.to_le_bytes());
    }
    Ok(())
}

/// Encodes rotated rows as integers. Each row's divisions are interleaved with the next row's rotation, because the two
/// use different execution units.
#[inline(always)]
pub(super) fn encode_rotated<V: Vector, F: Float, C: Code>(run: Run) -> Result<(), NonFinite> {
    let Run { encoding, values, scratch: rotated, planes: Planes([codes, _, scales, ..]), .. } = run;
    let (rotation, even_high, rotated) = (encoding.scheme.rotation, encoding.even_high, &mut rotated[..encoding.width]);
    let rows = values.bytes.chunks_exact(encoding.width * F::SIZE);
    let rows = rows.zip(codes.chunks_exact_mut(C::ELEMENT.bytes(encoding.width))).zip(scales.as_chunks_mut::<4>().0);
    let (mut waiting, last): (Option<(V, &mut [u8])>, _) = (None, rows.len().saturating_sub(1));
    for (index, ((row, codes), stored_scale)) in rows.enumerate() {
        let amax = load_rotated::<V, F, false>(
            row,
            rotation,
            rotated,
            #[inline(always)]
            |start, old| {
                let Some((scale, codes)) = &mut waiting else { return };
                let outs =
                    codes[C::ELEMENT.bytes(start)..][..C::ELEMENT.bytes(64)].chunks_exact_mut(C::run_bytes::<V>());
                for (run, out) in old.chunks_exact(4 * V::LANES).zip(outs) {
                    C::store(lanes!(i in 4 => V::of_floats(&run[V::LANES * i..]).div(*scale)), even_high, out);
                }
            },
        );
        let (row, mut scale) = (bytemuck::cast_slice(rotated), encoding.scale_for(NonFinite::check(amax)?));
        if C::ELEMENT == Element::I4 && encoding.search {
            scale = search_int4::<V>(row, scale);
        }
        *stored_scale = scale.to_le_bytes();
        if index < last && rotation >= 64 {
            waiting = Some((V::splat(scale), codes));
        } else {
            encode_run::<V, F32, C>(encoding, row, scale, codes, None);
        }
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
        encode_run::<V, F, C>(encoding, run, scale, codes, Some(run.as_ptr_range().end));
    }
    Ok(())
}

#[inline(always)]
pub(super) fn widen<V: Vector, F: Float>(values: &[u8], out: &mut [f32]) {
    let done = out.len() / V::LANES * V::LANES;
    let (runs, rest) = out.split_at_mut(done);
    for (run, out) in values.chunks_exact(V::LANES * F::SIZE).zip(runs.chunks_exact_mut(V::LANES)) {
        prefetch::<V>(run, AHEAD);
        out.copy_from_slice(F::load::<V>(run, 0).floats());
    }
    for (index, out) in (done..).zip(rest) {
        *out = F::ELEMENT.read(values, index, false);
    }
}
