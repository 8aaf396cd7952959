//! ConvRot's rotation, in the reference's order of additions.

use super::codes::{F32, Float, prefetch};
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
                // While a row is worked on in the cache, the next one streams in.
                prefetch::<V>(run, row.len());
                maxima = maxima.max_bits(rotate_run::<V, F, $size, SIGNED_ZEROS>(run, out, index * $size, &mut take));
            }
        };
    }
    match rotation {
        16 => in_runs_of!(16),
        64 => in_runs_of!(64),
        256 => in_runs_of!(256),
        _ => unreachable!("no format rotates runs of {rotation} values"),
    }
    magnitude::amax(&maxima.to_floats())
}

/// The vector form of [`rotate::rotate`].
#[inline(always)]
pub(super) fn rotate<V: Vector>(values: &mut [f32], rotation: usize) {
    macro_rules! in_runs_of {
        ($size:literal) => {
            for run in values.as_chunks_mut::<$size>().0 {
                rotate_run::<V, F32, $size, true>(bytemuck::cast_slice(&{ *run }), run, 0, &mut |_, _| ());
            }
        };
    }
    match rotation {
        1 => {}
        16 => in_runs_of!(16),
        64 => in_runs_of!(64),
        256 => in_runs_of!(256),
        _ => rotate::rotate(values, rotation),
    }
}

/// Returns the largest magnitude in each lane of the result.
#[inline(always)]
fn rotate_run<V: Vector, F: Float, const SIZE: usize, const SIGNED_ZEROS: bool>(
    run: &[u8],
    out: &mut [f32; SIZE],
    start: usize,
    take: &mut impl FnMut(usize, &[f32; 64]),
) -> V {
    let (out, mut maxima) = (out.as_chunks_mut::<8>().0, V::splat_bits(0));
    macro_rules! finish {
        ($place:expr, $sums:expr) => {{
            let values = $sums.mul(V::splat(normaliser(SIZE)));
            (out[$place], maxima) = (values.to_floats(), maxima.max_bits(values.abs()));
        }};
    }
    if SIZE == 16 {
        for (place, sums) in sixteen::<V, F, SIGNED_ZEROS>(run).into_iter().enumerate() {
            finish!(place, sums);
        }
        return maxima;
    }
    // Sixty-four values fit in registers.
    for (quarter, values) in run.chunks_exact(64 * F::SIZE).enumerate() {
        take(start + 64 * quarter, bytemuck::cast_ref(&out.as_chunks::<8>().0[quarter]));
        let mut parts = [[maxima; 2]; 4];
        for (part, values) in parts.iter_mut().zip(values.chunks_exact(16 * F::SIZE)) {
            *part = sixteen::<V, F, SIGNED_ZEROS>(values);
        }
        #[expect(clippy::needless_range_loop, reason = "it indexes each of the four parts")]
        for half in 0..2 {
            for (part, sums) in butterflies::<V, SIGNED_ZEROS>(lanes!(i in 4 => parts[i][half])).into_iter().enumerate()
            {
                let place = 8 * quarter + 2 * part + half;
                if SIZE == 64 { finish!(place, sums) } else { out[place] = sums.to_floats() }
            }
        }
    }
    if SIZE == 256 {
        for first in 0..8 {
            for (quarter, sums) in butterflies::<V, SIGNED_ZEROS>(lanes!(i in 4 => V::of_floats(&out[first + 8 * i])))
                .into_iter()
                .enumerate()
            {
                finish!(first + 8 * quarter, sums);
            }
        }
    }
    maxima
}

/// Applies the first two stages, whose strides of 1 and 4 fit within two vectors.
#[inline(always)]
fn sixteen<V: Vector, F: Float, const SIGNED_ZEROS: bool>(values: &[u8]) -> [V; 2] {
    let (even, odd) = F::load_split::<V>(values);
    let (even, odd) = across::<V, 1, SIGNED_ZEROS>(even, odd);
    // Values 0 to 3 and 8 to 11 go in the first vector, and the others in the second.
    let (first, second) = V::zip(even, odd);
    let (first, second) = across::<V, 4, SIGNED_ZEROS>(first, second);
    V::pair_up::<4>(first, second).into()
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
