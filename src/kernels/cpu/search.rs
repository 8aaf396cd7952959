//! The searches for the scales of NVFP4 and INT4.
//!
//! Each search first estimates every candidate's error with fused operations and no division. Estimates differ from the
//! reference only by rounding, so a clear winner matches the reference. Near-ties are recomputed exactly.

use super::codes::{F32, Float, round};
use super::scales::{e4m3, nearby_code};
use super::vector::{SUM, Vector, fold, lanes};
use crate::format::element::E2M1;
use crate::format::family::nv::NV_SEARCH;
use crate::format::family::rows::INT4_SEARCH;
use crate::format::search::{E2M1_ROUNDER, sum_by_halves};
use crate::format::{Element, NV_BLOCK};

/// With a scale in this range, no square overflows and no significant square underflows.
const SAFE_SCALES: std::ops::Range<f32> = 1e-15..1e12;

/// The squared error of each of eight E2M1 blocks under its scale, summed by halves.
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

/// The scale code with the least error for each of eight blocks, near its absmax code `first`.
#[inline(always)]
pub(super) fn search_nv<V: Vector>(columns: &[V; NV_BLOCK], first: V, tensor_scale: f32) -> V {
    if SAFE_SCALES.contains(&tensor_scale)
        && let Some(winners) = clear_nv_winners(columns, first, V::splat(tensor_scale))
    {
        return winners;
    }
    let tensor_scale = V::splat(tensor_scale);
    let (mut best, mut least) = (first, block_errors(columns, tensor_scale.mul(e4m3(first))));
    for offset in NV_SEARCH {
        // Out of range, a candidate repeats an earlier one, and so cannot win.
        let candidate = nearby_code(first, offset);
        let error = block_errors(columns, tensor_scale.mul(e4m3(candidate)));
        let is_better = error.less_than(least);
        (best, least) = (is_better.select(candidate, best), is_better.select(error, least));
    }
    best
}

/// The winners, if each of the eight blocks has a clear one.
#[inline(always)]
fn clear_nv_winners<V: Vector>(columns: &[V; NV_BLOCK], first: V, tensor_scale: V) -> Option<V> {
    // In units of the scale, a value's estimated error is off by at most 2^-19. With the rounding of the sums, a
    // block's error `E` is off by less than 2^-16 (E + scale²), and no candidate scale exceeds 1.75 times the first.
    // The margin covers two such errors.
    const MARGIN: f32 = 1.0 / 8192.0;
    const CANDIDATES: usize = NV_SEARCH.len() + 1;
    const LAST_CODE: f32 = 448.0;
    // The candidates are the codes from `lowest` on. Those below 8 are subnormal, and too far apart for `estimates`.
    // The last may have saturated, under a tensor scale that a hook has lowered.
    let code = first.int_to_float();
    if !V::splat(9.0).less_than(code).and(code.less_than(V::splat(126.0))).all() {
        return None;
    }
    let lowest = first.add_bits(V::splat_bits(NV_SEARCH[0] as u32));
    let factors =
        lanes!(i in CANDIDATES => lowest.shift_left(20).add_bits(V::splat_bits((120 << 23) + ((i as u32) << 20))));

    let inverses = lanes!(i in CANDIDATES => V::splat(1.0).div(tensor_scale.mul(factors[i])));
    let threes = inverses.as_chunks::<3>().0;
    // Only scales below the first can clip values to E2M1's maximum.
    let sums = [
        estimates::<V, 2>(columns, threes[0]),
        estimates::<V, 0>(columns, threes[1]),
        estimates::<V, 0>(columns, threes[2]),
    ];

    let (mut best, mut second) = (V::splat(f32::INFINITY), V::splat(f32::INFINITY));
    for (number, (sum, &factor)) in sums.as_flattened().iter().zip(&factors).enumerate() {
        let error = V::splat(LAST_CODE).less_than(factor).select(V::splat(f32::MAX), sum.mul(factor.mul(factor)));
        // Packing the candidate's index into the low bits makes `min_bits` return it too.
        let error = error.and(V::splat_bits(!0xf)).or(V::splat_bits(number as u32));
        (best, second) = (best.min_bits(error), second.min_bits(best.max_bits(error)));
    }
    let first_factor = factors[NV_SEARCH[0].unsigned_abs() as usize];
    let is_clear = first_factor.mul_add(first_factor, best).mul_add(V::splat(MARGIN), best).less_than(second);
    is_clear.all().then_some(lowest.add_bits(best.and(V::splat_bits(0xf))))
}

/// The blocks' squared errors under three neighbouring scales, each in units of its own square.
///
/// A quotient is rounded by adding a power of two whose ULP is E2M1's step. The step changes at 2 and at 4, but within
/// an eighth of those points either step gives the same result, so the middle scale's step works for all three.
#[inline(always)]
fn estimates<V: Vector, const CLIPPED: usize>(columns: &[V; NV_BLOCK], inverses: [V; 3]) -> [V; 3] {
    let (mut sums, to_rounder) = ([V::splat(0.0); 3], inverses[1].mul(V::splat(E2M1_ROUNDER)));
    for &magnitude in columns {
        let rounder = magnitude.mul(to_rounder).and(V::splat_bits(0x7f80_0000)).max_bits(V::splat(E2M1_ROUNDER));
        sums = lanes!(i in 3 => {
            let nearest = magnitude.mul_add(inverses[i], rounder).sub(rounder);
            let nearest = if i < CLIPPED { nearest.min_bits(V::splat(E2M1.largest)) } else { nearest };
            let error = magnitude.mul_sub(inverses[i], nearest);
            error.mul_add(error, sums[i])
        });
    }
    sums
}

/// Adding and subtracting 2^23 rounds a small magnitude to an integer.
const INTEGER_ROUNDER: f32 = 8_388_608.0;

/// The multiple of `absmax_scale` with the least squared error over a rotated F32 row.
#[inline(always)]
pub(super) fn search_int4<V: Vector>(row: &[u8], absmax_scale: f32) -> f32 {
    let mut estimates = [0.0; INT4_SEARCH.len()];
    if SAFE_SCALES.contains(&absmax_scale) {
        estimate_int4::<V, 6>(row, absmax_scale, &INT4_SEARCH[..6], &mut estimates[..6]);
        estimate_int4::<V, 5>(row, absmax_scale, &INT4_SEARCH[6..], &mut estimates[6..]);
    }
    // A value's estimated error is off by at most 2^-18 steps, so the row's error `E` is off by 2^-18 (E + count). Each
    // addition in a lane, here and in the reference, may add 2^-24 E. `reach` covers two such errors.
    let (count, least) = ((row.len() / 4) as f32, estimates.into_iter().fold(f32::INFINITY, f32::min));
    let reach = least + (least + count) / 65536.0 + least * count * f32::EPSILON / 4.0;
    let is_clear = estimates.iter().filter(|&&estimate| estimate <= reach).count() == 1;

    let mut best = (absmax_scale, f32::INFINITY);
    for (multiple, _) in INT4_SEARCH.into_iter().zip(estimates).filter(|&(_, estimate)| estimate <= reach) {
        let error = if is_clear { 0.0 } else { int4_error::<V>(row, absmax_scale * multiple) };
        if error < best.1 {
            best = (absmax_scale * multiple, error);
        }
    }
    best.0
}

/// The row's squared error under each of `COUNT` multiples, in units of `absmax_scale` squared.
#[inline(always)]
fn estimate_int4<V: Vector, const COUNT: usize>(row: &[u8], absmax_scale: f32, multiples: &[f32], out: &mut [f32]) {
    let (rounder, largest) = (V::splat(INTEGER_ROUNDER), V::splat(INTEGER_ROUNDER + Element::I4.largest()));
    let inverses = lanes!(i in COUNT => V::splat(1.0 / (absmax_scale * multiples[i])));
    let mut sums = [V::splat(0.0); COUNT];
    for values in row.as_chunks::<32>().0 {
        let magnitude = V::load(values).abs();
        sums = lanes!(i in COUNT => {
            let nearest = magnitude.mul_add(inverses[i], rounder).min_bits(largest).sub(rounder);
            let error = magnitude.mul_sub(inverses[i], nearest);
            error.mul_add(error, sums[i])
        });
    }
    for ((out, sums), multiple) in out.iter_mut().zip(sums).zip(multiples) {
        *out = sums.to_floats().iter().sum::<f32>() * multiple * multiple;
    }
}

/// The reference's `row_error`.
#[inline(always)]
fn int4_error<V: Vector>(row: &[u8], scale: f32) -> f32 {
    let (rounder, largest, scale) = (V::splat(INTEGER_ROUNDER), V::splat(Element::I4.largest()), V::splat(scale));
    let mut sums = [V::splat_bits(0); 4];
    for (index, run) in row.as_chunks::<256>().0.iter().enumerate() {
        sums[index % 4] = sums[index % 4].add(fold::<V, SUM>(lanes!(i in 8 => {
            let magnitude = F32::load::<V>(run, i).abs();
            let error = magnitude.sub(magnitude.div(scale).min_bits(largest).add(rounder).sub(rounder).mul(scale));
            error.mul(error)
        })));
    }
    sum_by_halves(sums[0].add(sums[2]).add(sums[1].add(sums[3])).to_floats().into_iter())
}
