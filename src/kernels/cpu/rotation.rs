//! ConvRot's rotation, in the reference's order of additions.

use super::codes::{AHEAD, F32, Float, padded, prefetch};
use super::vector::{Vector, lanes};
use crate::format::magnitude;
use crate::format::rotate::{self, normaliser};

/// Rotates a row of floats into `out`, and returns the amax of the result. Disabling `SIGNED_ZEROS` saves operations
/// but may flip the sign of a zero, which does not affect integer codes.
///
/// If `rotation` is at least 64, `take` is called with the offset and old contents of each 64 values of `out`, just
/// before they are overwritten.
#[inline(always)]
pub(super) fn load_rotated<V: Vector, F: Float, const SIGNED_ZEROS: bool>(
    row: &[u8],
    rotation: usize,
    out: &mut [f32],
    mut take: impl FnMut(usize, &[f32; 64]),
) -> f32 {
    let mut maxima = V::splat_bits(0);
    macro_rules! in_runs_of {
        ($size:literal) => {
            for (index, (run, out)) in row.chunks_exact($size * F::SIZE).zip(out.as_chunks_mut::<$size>().0).enumerate()
            {
                maxima = maxima.max_bits(rotate_run::<V, F, $size, SIGNED_ZEROS>(run, out, index * $size, &mut take));
            }
        };
    }
    match rotation {
        16 => maxima = rotate_sixteens::<V, F>(row, out),
        64 => in_runs_of!(64),
        256 => in_runs_of!(256),
        _ => unreachable!("no format rotates runs of {rotation} values"),
    }
    magnitude::amax(maxima.floats())
}

/// Widens up to 256 values into `out`, and rotates them if `rotation` is above 1.
#[inline(always)]
pub(super) fn load_part<V: Vector, F: Float>(values: &[u8], rotation: usize, out: &mut [f32]) {
    macro_rules! in_runs_of {
        ($size:literal) => {
            for (run, out) in values.chunks_exact($size * F::SIZE).zip(out.as_chunks_mut::<$size>().0) {
                rotate_run::<V, F, $size, true>(run, out, 0, &mut |_, _| ());
            }
        };
    }
    match rotation {
        16 => drop(rotate_sixteens::<V, F>(values, out)),
        64 => in_runs_of!(64),
        256 => in_runs_of!(256),
        _ => {
            super::rows::widen::<V, F>(values, out);
            rotate::rotate(out, rotation);
        }
    }
}

/// The vector form of [`rotate::rotate`].
#[inline(always)]
pub(super) fn rotate<V: Vector>(values: &mut [f32], rotation: usize) {
    if rotation > 1 {
        let mut copy = [0.0; 256];
        for part in values.chunks_mut(copy.len()) {
            copy[..part.len()].copy_from_slice(part);
            load_part::<V, F32>(bytemuck::cast_slice(&copy[..part.len()]), rotation, part);
        }
    }
}

/// Rotates runs of 16, and returns the largest magnitude in each lane of the result.
#[inline(always)]
fn rotate_sixteens<V: Vector, F: Float>(values: &[u8], out: &mut [f32]) -> V {
    let mut maxima = V::splat_bits(0);
    for (run, out) in values.chunks(2 * V::LANES * F::SIZE).zip(out.chunks_mut(2 * V::LANES)) {
        prefetch::<V>(run, AHEAD);
        let is_whole = out.len() == 2 * V::LANES;
        let sums = if is_whole { sixteen::<V, F, true>(run) } else { sixteen::<V, F, true>(&padded::<128>(run)) };
        for (out, sums) in out.chunks_exact_mut(V::LANES).zip(sums) {
            let values = sums.mul(V::splat(normaliser(16)));
            out.copy_from_slice(values.floats());
            maxima = maxima.max_bits(values.abs());
        }
    }
    maxima
}

/// Rotates a run of 64 or 256 values, and returns the largest magnitude in each lane of the result.
#[inline(always)]
fn rotate_run<V: Vector, F: Float, const SIZE: usize, const SIGNED_ZEROS: bool>(
    run: &[u8],
    out: &mut [f32; SIZE],
    start: usize,
    take: &mut impl FnMut(usize, &[f32; 64]),
) -> V {
    let mut maxima = V::splat_bits(0);
    macro_rules! finish {
        ($column:expr, $sums:expr) => {{
            let values = $sums.mul(V::splat(normaliser(SIZE)));
            out[$column..][..V::LANES].copy_from_slice(values.floats());
            maxima = maxima.max_bits(values.abs());
        }};
    }
    // Sixty-four values fit in registers.
    let per_sixteen = 16 / V::LANES;
    for (quarter, values) in run.chunks_exact(64 * F::SIZE).enumerate() {
        prefetch::<V>(values, AHEAD);
        take(start + 64 * quarter, &out.as_chunks().0[quarter]);
        let mut pairs = [[maxima; 2]; 4];
        for (pair, values) in pairs.iter_mut().zip(values.chunks_exact(2 * V::LANES * F::SIZE)) {
            *pair = sixteen::<V, F, SIGNED_ZEROS>(values);
        }
        for first in 0..per_sixteen {
            let parts = lanes!(i in 4 => pairs.as_flattened()[first + per_sixteen * i]);
            for (part, sums) in butterflies::<V, SIGNED_ZEROS>(parts).into_iter().enumerate() {
                let column = 64 * quarter + 16 * part + V::LANES * first;
                if SIZE == 64 {
                    finish!(column, sums)
                } else {
                    out[column..][..V::LANES].copy_from_slice(sums.floats())
                }
            }
        }
    }
    if SIZE == 256 {
        for first in 0..64 / V::LANES {
            let parts = lanes!(i in 4 => V::of_floats(&out[V::LANES * first + 64 * i..]));
            for (quarter, sums) in butterflies::<V, SIGNED_ZEROS>(parts).into_iter().enumerate() {
                finish!(V::LANES * first + 64 * quarter, sums);
            }
        }
    }
    maxima
}

/// Applies the first two stages, whose strides are 1 and 4, to two vectors of values.
#[inline(always)]
fn sixteen<V: Vector, F: Float, const SIGNED_ZEROS: bool>(values: &[u8]) -> [V; 2] {
    let (even, odd) = F::load_split::<V>(values);
    let (even, odd) = across::<V, 1, SIGNED_ZEROS>(even, odd);
    // Of each sixteen, values 0 to 3 and 8 to 11 go in the first vector, and the others in the second.
    let (first, second) = V::zip(even, odd);
    let (first, second) = across::<V, 4, SIGNED_ZEROS>(first, second);
    V::zip_fours(first, second).into()
}

/// A stage where one lane of `a` and `b` has two of four values, and the lane `DISTANCE` away has the other two.
#[inline(always)]
fn across<V: Vector, const DISTANCE: usize, const SIGNED_ZEROS: bool>(a: V, b: V) -> (V, V) {
    let (sum, difference) = (a.add(b), a.sub(b).swap::<DISTANCE>());
    (sum.add(difference), if SIGNED_ZEROS { sum.add(b.sub(a).swap::<DISTANCE>()) } else { sum.sub(difference) })
}

/// A stage whose stride is whole vectors.
#[inline(always)]
fn butterflies<V: Vector, const SIGNED_ZEROS: bool>(x: [V; 4]) -> [V; 4] {
    lanes!(i in 4 => {
        let sum = x[i & 2].add(x[i & 2 | 1]);
        if SIGNED_ZEROS || i % 2 == 0 { sum.add(x[i ^ 2].sub(x[i ^ 3])) } else { sum.sub(x[i ^ 3].sub(x[i ^ 2])) }
    })
}
