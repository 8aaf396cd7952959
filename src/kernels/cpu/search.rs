//! The searches for the scales of NVFP4, MXFP4 and INT4.

use super::codes::{code_of, padded, round};
use super::scales::{e4m3, inverse, nearby_code};
use super::vector::{SUM, Vector, first, fold, lanes};
use crate::format::Element;
use crate::format::element::{E2M1, E4M3};
use crate::format::family::nv::{NV_NUDGE, NV_TRIALS};
use crate::format::family::rows::{INT4_FIRST_TRIALS, INT4_SEARCH, int4_second_trials};
use crate::format::feedback::Column;
use crate::format::search::{E2M1_ROUNDER, sum_by_halves};

/// The squared error of each lane's E2M1 block under its scale, summed by halves.
#[inline(always)]
pub(super) fn block_errors<V: Vector, const BLOCK: usize>(columns: &[V; BLOCK], scale: V) -> V {
    let mut sums = lanes!(i in BLOCK => {
        let error = columns[i].sub(round(E2M1, columns[i].div(scale)).mul(scale));
        error.mul(error)
    });
    for half in [16, 8, 4, 2, 1] {
        if half < BLOCK {
            for i in 0..half {
                sums[i] = sums[i].add(sums[i + half]);
            }
        }
    }
    sums[0]
}

/// The vector form of `search::e2m1_cost`, given the scales' inverses. Evaluating several scales at once hides the
/// latency of each sum.
#[inline(always)]
pub(super) fn e2m1_costs<V: Vector, const BLOCK: usize, const SCALES: usize>(
    columns: Option<&[Column; BLOCK]>,
    magnitudes: &[V; BLOCK],
    inverses: [V; SCALES],
) -> [V; SCALES] {
    let mut sums = [V::splat(0.0); SCALES];
    for (position, magnitude) in magnitudes.iter().enumerate() {
        sums = lanes!(i in SCALES => {
            let scaled = magnitude.mul(inverses[i]);
            let reachable = scaled.min_bits(V::splat(E2M1.largest));
            let binade = reachable.max_bits(V::splat(1.0));
            let error = scaled.sub(binade.mul_add(V::splat(-E2M1_ROUNDER), binade.mul_add(V::splat(E2M1_ROUNDER), reachable)));
            match columns {
                Some(columns) => error.mul(V::splat(columns[position].cost)).mul_add(error, sums[i]),
                None => error.mul_add(error, sums[i]),
            }
        });
    }
    sums
}

/// The vector form of `nv::searched_scale`: two groups of scale codes, with their values and the inverses of their
/// scales.
#[derive(Clone, Copy)]
pub(super) struct NvTrials<V>([[[V; 3]; 3]; 2]);

impl<V: Vector> NvTrials<V> {
    #[inline(always)]
    pub fn new(absmax_scale: V, tensor_scale: V) -> Self {
        let mut groups = [[[absmax_scale; 3]; 3]; 2];
        for (group, (multiple, offsets)) in groups.iter_mut().zip(NV_TRIALS) {
            let centre = code_of(E4M3, absmax_scale.mul(V::splat(multiple)));
            let codes = lanes!(i in 3 => nearby_code(centre, offsets[i]));
            let factors = lanes!(i in 3 => e4m3(codes[i]));
            *group = [codes, factors, lanes!(i in 3 => inverse(tensor_scale.mul(V::splat(NV_NUDGE)).mul(factors[i])))];
        }
        Self(groups)
    }

    #[inline(always)]
    pub fn best(&self, columns: Option<&[Column; 16]>, magnitudes: &[V; 16]) -> V {
        let (mut best, mut least) = (self.0[0][0][0], V::splat(f32::INFINITY));
        for [codes, factors, inverses] in &self.0 {
            let costs = e2m1_costs(columns, magnitudes, *inverses);
            for i in 0..3 {
                let cost = costs[i].mul(factors[i]).mul(factors[i]);
                let is_better = cost.less_than(least);
                (best, least) = (is_better.select(codes[i], best), is_better.select(cost, least));
            }
        }
        best
    }
}

/// Adding and subtracting 2^23 rounds a small magnitude to an integer.
const INTEGER_ROUNDER: f32 = 8_388_608.0;
/// With a scale in this range, no square overflows and no significant square underflows.
const SAFE_SCALES: std::ops::Range<f32> = 1e-15..1e12;

/// An index into `INT4_SEARCH`, and the estimate of its error.
type Trial = (usize, f32);

/// The multiple of `absmax_scale` with the least squared error over a rotated F32 row.
///
/// It first estimates the errors with fused operations and no division. Estimates differ from the reference only by
/// rounding, so a clear winner matches the reference. Near-ties are recomputed exactly.
#[inline(always)]
pub(super) fn search_int4<V: Vector>(row: &[u8], absmax_scale: f32) -> f32 {
    let first = best_int4::<V>(row, absmax_scale, &estimate_int4::<V, 4>(row, absmax_scale, INT4_FIRST_TRIALS));
    let [a, b] = estimate_int4::<V, 2>(row, absmax_scale, int4_second_trials(first.0));
    absmax_scale * INT4_SEARCH[best_int4::<V>(row, absmax_scale, &[first, a, b]).0]
}

#[inline(always)]
fn best_int4<V: Vector>(row: &[u8], absmax_scale: f32, trials: &[Trial]) -> Trial {
    // A value's estimated error is off by at most 2^-18 steps, so the row's error `E` is off by 2^-18 (E + count). Each
    // addition in a lane, here and in the reference, may add 2^-24 E. `reach` covers two such errors.
    let (count, least) = ((row.len() / 4) as f32, trials.iter().map(|trial| trial.1).fold(f32::INFINITY, f32::min));
    let reach = least + (least + count) / 65536.0 + least * count * f32::EPSILON / 4.0;
    let close = trials.iter().filter(|trial| trial.1 <= reach);
    let (is_clear, mut best) = (close.clone().count() == 1, (trials[0], f32::INFINITY));
    for &trial in close {
        let error = if is_clear { 0.0 } else { int4_error::<V>(row, absmax_scale * INT4_SEARCH[trial.0]) };
        if error < best.1 {
            best = (trial, error);
        }
    }
    best.0
}

/// Estimates the row's squared errors, in units of `absmax_scale` squared. They are all zero if that is not safe.
#[inline(always)]
fn estimate_int4<V: Vector, const COUNT: usize>(
    row: &[u8],
    absmax_scale: f32,
    indices: [usize; COUNT],
) -> [Trial; COUNT] {
    let mut trials = indices.map(|index| (index, 0.0));
    if !SAFE_SCALES.contains(&absmax_scale) {
        return trials;
    }
    let (rounder, largest) = (V::splat(INTEGER_ROUNDER), V::splat(INTEGER_ROUNDER + Element::I4.largest()));
    let inverses = lanes!(i in COUNT => V::splat(1.0 / (absmax_scale * INT4_SEARCH[indices[i]])));
    let mut sums = [V::splat(0.0); COUNT];
    for values in row.chunks_exact(4 * V::LANES) {
        let magnitude = V::load(values).abs();
        sums = lanes!(i in COUNT => {
            let nearest = magnitude.mul_add(inverses[i], rounder).min_bits(largest).sub(rounder);
            let error = magnitude.mul_sub(inverses[i], nearest);
            error.mul_add(error, sums[i])
        });
    }
    for ((index, estimate), sums) in trials.iter_mut().zip(sums) {
        *estimate = sums.floats().iter().sum::<f32>() * INT4_SEARCH[*index] * INT4_SEARCH[*index];
    }
    trials
}

/// The reference's `row_error`.
#[inline(always)]
fn int4_error<V: Vector>(row: &[u8], scale: f32) -> f32 {
    V::apart(
        #[inline(always)]
        || {
            let (rounder, largest, scale) =
                (V::splat(INTEGER_ROUNDER), V::splat(Element::I4.largest()), V::splat(scale));
            let mut sums = [V::splat_bits(0); 4];
            for (index, runs) in row.chunks(32 * V::LANES).enumerate() {
                let (runs, sums) = (padded::<512>(runs), &mut sums[index % (32 / V::LANES)]);
                *sums = sums.add(fold::<V, SUM>(lanes!(i in 8 => {
                    let magnitude = V::of_eights(|eight| first(&runs[32 * (8 * eight + i)..])).abs();
                    let error = magnitude.sub(magnitude.div(scale).min_bits(largest).add(rounder).sub(rounder).mul(scale));
                    error.mul(error)
                })));
            }
            sum_by_halves(bytemuck::cast_slice(&sums)[..32].iter().copied())
        },
    )
}
