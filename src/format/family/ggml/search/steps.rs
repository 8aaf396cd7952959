//! The searches for types whose runs have a step and no offset.

use super::{BlockType, Line, Scales, Weights, errors, greatest};
use crate::format::lanes::Lanes;

/// The offsets that Q6_K tries from a run's absmax multiple.
const Q6_K_NUDGES: [f32; 9] = [0.0, -2.0, -1.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0];

/// Returns the points, on the scale of the levels, to which the trials map a run's value of the greatest magnitude.
/// They were chosen on the weights of language models. A weighted error has more local minima, so it gets more trials.
#[inline(always)]
fn trials(block_type: BlockType, is_weighted: bool) -> &'static [[f32; 3]] {
    let (all, unweighted): (&[[f32; 3]], _) = match block_type {
        BlockType::Q4_0 => (&[[-8.0, -7.4, -8.6], [-6.8, -7.1, -7.7], [-8.3, -8.9, -9.2]], 1),
        BlockType::Q5_0 => (&[[-16.0, -15.1, -16.5], [-17.0, -14.1, -15.7], [-13.0, -17.9, -14.7]], 1),
        BlockType::Q3K => (&[[-4.1, -4.6, -3.2], [-5.1, -3.8, -5.9]], 1),
        _ => (&[[-127.0, -137.0, 114.0], [-121.0, -109.0, 124.0], [-132.0, 109.0, -152.0]], 2),
    };
    if is_weighted { all } else { &all[..unweighted] }
}

/// Returns a run's step. Each trial rounds the values, and least squares gives the best step for those levels.
#[inline(always)]
pub(super) fn fit<L: Lanes, W: Weights<L>>(block_type: BlockType, search: bool, values: &[L], weights: W) -> L {
    let (zero, levels, greatest) = (L::of(0.0), block_type.levels(), greatest(values));
    let (mut best, mut max_explained) = (greatest / L::of(levels.lowest()), zero);
    // Three trials run side by side.
    for points in if search { trials(block_type, !W::ARE_EQUAL) } else { &[] } {
        let (mut inverses, mut products, mut squares) = ([greatest.inverse_or_zero(); 3], [zero; 3], [zero; 3]);
        for i in 0..3 {
            inverses[i] = inverses[i] * L::of(points[i]);
        }
        for (index, &value) in values.iter().enumerate() {
            for i in 0..3 {
                let level = levels.trial(value, inverses[i]);
                let weighted = weights.times(index, level);
                (products[i], squares[i]) = (weighted.mul_add(value, products[i]), weighted.mul_add(level, squares[i]));
            }
        }
        for i in 0..3 {
            let step = products[i] * squares[i].inverse_or_zero();
            let explained = step * products[i];
            (best, max_explained) = (max_explained.if_less(explained, step, best), max_explained.max(explained));
        }
    }
    best
}

/// Fits each run, derives the unit from the greatest step, and tries the 6-bit multiple on each side of each fit.
#[inline(always)]
pub(super) fn fit_multiples<L: Lanes>(
    block_type: BlockType,
    search: bool,
    values: &[L],
    weights: impl Weights<L>,
    scales: &mut Scales<L>,
) {
    const LOWEST: f32 = -32.0;
    const HIGHEST: f32 = 31.0;
    let (zero, len) = (L::of(0.0), block_type.row().run);
    let steps = &mut scales.multiples[..block_type.runs()];
    for (number, (step, run)) in steps.iter_mut().zip(values.chunks_exact(len)).enumerate() {
        *step = fit(block_type, search, run, weights.skip(len * number));
    }
    let greatest = greatest(steps);
    let unit = (greatest / L::of(LOWEST)).abs().f16_above();
    let unit = zero.if_less(greatest, zero - unit, unit);
    scales.units[0] = unit;
    for (number, (step, run)) in steps.iter_mut().zip(values.chunks_exact(len)).enumerate() {
        let exact = *step * unit.inverse_or_zero();
        *step = exact.round_within(LOWEST, HIGHEST);
        if search {
            let other = (*step + exact.if_less(*step, L::of(-1.0), L::of(1.0))).round_within(LOWEST, HIGHEST);
            let lines = [Line::new(unit * *step, zero), Line::new(unit * other, zero)];
            let [of_nearest, of_other] = errors(run, weights.skip(len * number), &lines, block_type.levels());
            *step = of_other.if_less(of_nearest, other, *step);
        }
    }
}

/// Searches for Q6_K's scales directly among the multiples that can be stored.
#[inline(always)]
pub(super) fn q6_k_scales<L: Lanes, W: Weights<L>>(search: bool, values: &[L], weights: W, scales: &mut Scales<L>) {
    let (zero, levels, runs) = (L::of(0.0), BlockType::Q6K.levels(), values.as_chunks::<16>().0);
    let (mut steps, mut largest) = ([zero; 16], zero);
    for (step, run) in steps.iter_mut().zip(runs) {
        *step = greatest(run) / L::of(levels.lowest());
        largest = largest.max(step.abs());
    }
    // 122 leaves headroom for `Q6_K_NUDGES`.
    let unit = (largest / L::of(if search { 122.0 } else { 127.0 })).f16_above();
    scales.units[0] = unit;
    for (number, (run, best)) in runs.iter().zip(&mut scales.multiples).enumerate() {
        let first = (steps[number] * unit.inverse_or_zero()).round_within(-127.0, 127.0);
        let (outwards, mut least) = (steps[number].if_less(zero, L::of(-1.0), L::of(1.0)), L::of(f32::MAX));
        *best = first;
        for nudges in Q6_K_NUDGES[..if search { Q6_K_NUDGES.len() } else { 0 }].as_chunks::<3>().0 {
            let (mut multiples, mut lines) = ([first; 3], [Line::new(zero, zero); 3]);
            for i in 0..3 {
                multiples[i] = outwards.mul_add(L::of(nudges[i]), first).round_within(-127.0, 127.0);
                lines[i] = Line::new(unit * multiples[i], zero);
            }
            for (multiple, error) in multiples.into_iter().zip(errors(run, weights.skip(16 * number), &lines, levels)) {
                (*best, least) = (error.if_less(least, multiple, *best), least.min(error));
            }
        }
        if search && !W::ARE_EQUAL {
            // A heavily weighted column with a small level may need a very different step.
            let (inverse, mut products, mut squares) = ((unit * *best).inverse_or_zero(), zero, zero);
            for (index, &value) in (16 * number..).zip(run) {
                let level = levels.trial(value, inverse);
                let weighted = weights.times(index, level);
                (products, squares) = (weighted.mul_add(value, products), weighted.mul_add(level, squares));
            }
            let multiple = (products * (squares * unit).inverse_or_zero()).round_within(-127.0, 127.0);
            let [error] = errors(run, weights.skip(16 * number), &[Line::new(unit * multiple, zero)], levels);
            *best = error.if_less(least, multiple, *best);
        }
    }
}
