//! The searches for types whose runs have a step and an offset.

use super::{BlockType, Line, Scales, Weights, ends, errors};
use crate::format::element::HALF;
use crate::format::lanes::{Lanes, ROUNDER};

/// Returns each trial's margins: the steps by which a run may extend below its levels and above them. They were chosen
/// on the weights of language models. A weighted error has more local minima, so it gets more trials.
#[rustfmt::skip]
#[inline(always)]
fn trials(block_type: BlockType, is_weighted: bool) -> &'static [[(f32, f32); 3]] {
    let (all, unweighted): (&[[(f32, f32); 3]], _) = match block_type {
        BlockType::Q2K => (&[
            [(0.4, 0.4), (0.6, 0.0), (0.0, 0.5)], [(0.0, 0.0), (0.4, 0.2), (0.3, 0.9)], [(1.0, 0.0), (0.0, 1.0), (0.0, -1.0)],
        ], 2),
        BlockType::Q4_1 => (&[
            [(0.1, 0.1), (-0.2, 0.45), (0.4, -0.2)], [(0.2, -0.8), (0.2, 0.3), (-0.8, 0.0)],
            [(-0.2, -0.8), (0.8, 0.2), (-0.2, 0.0)], [(0.2, 0.7), (0.25, -0.05), (0.0, 0.3)],
        ], 1),
        BlockType::Q5_1 => (&[
            [(0.0, 0.0), (0.2, -0.8), (0.2, -0.2)], [(-0.2, 0.3), (-0.8, -0.8), (-0.8, -0.2)],
            [(-0.2, -0.8), (0.2, 0.4), (0.4, -0.2)], [(0.0, 0.6), (0.6, 0.2), (-0.8, 0.3)],
        ], 1),
        _ => (&[
            [(0.0, 0.0), (0.0, -0.5), (0.0, 0.4)], [(-0.5, 0.0), (-0.5, -0.5), (-0.5, 0.4)], [(0.4, 0.0), (0.4, -0.5), (0.4, 0.4)],
        ], 3),
    };
    if is_weighted { all } else { &all[..unweighted] }
}

/// A least-squares line for a run. The line passes through the mean value and the mean level.
#[derive(Clone, Copy)]
struct Fit<L> {
    step: L,
    mean_level: L,
    mean_value: L,
}

impl<L: Lanes> Fit<L> {
    /// Returns the best offset for these levels, given `step`.
    #[inline(always)]
    fn offset_for(self, step: L) -> L {
        step * self.mean_level - self.mean_value
    }
}

/// Returns the step and the offset of a block that is one run.
#[inline(always)]
pub(super) fn fit_block<L: Lanes>(
    block_type: BlockType,
    search: bool,
    values: &[L],
    weights: impl Weights<L>,
) -> [L; 2] {
    let (fit, largest) = (fit_run(block_type, search, values, weights), L::of(HALF.largest));
    let step = fit.step.min(largest).nearest_f16();
    [step, fit.offset_for(step).max(L::of(-HALF.largest)).min(largest).nearest_f16()]
}

/// Fits each run independently, derives the units from the largest fits, and tries the multiples around each fit.
#[inline(always)]
pub(super) fn fit_multiples<L: Lanes>(
    block_type: BlockType,
    search: bool,
    values: &[L],
    weights: impl Weights<L>,
    scales: &mut Scales<L>,
) {
    let (zero, len, most) = (L::of(0.0), block_type.row().run, if block_type == BlockType::Q2K { 15.0 } else { 63.0 });
    let (mut fits, mut largest) = ([Fit { step: zero, mean_level: zero, mean_value: zero }; 16], [zero; 2]);
    for (number, (fit, run)) in fits.iter_mut().zip(values.chunks_exact(len)).enumerate() {
        *fit = fit_run(block_type, search, run, weights.skip(len * number));
        largest = [largest[0].max(fit.step), largest[1].max(fit.offset_for(fit.step))];
    }
    let [step_unit, offset_unit] = [largest[0] / L::of(most), largest[1] / L::of(most)];
    scales.units = [step_unit.f16_above(), offset_unit.f16_above()];
    let ([step_unit, offset_unit], side) = (scales.units, if search { 0.5 } else { 0.0 });
    for (number, (fit, run)) in fits.iter().zip(values.chunks_exact(len)).enumerate() {
        let (mut multiples, mut lines) = ([[zero; 2]; 4], [Line::new(zero, zero); 4]);
        for (i, (step_side, offset_side)) in
            [(-side, -side), (-side, side), (side, -side), (side, side)].into_iter().enumerate()
        {
            let steps = fit.step.mul_add(step_unit.inverse_or_zero(), L::of(step_side)).round_within(0.0, most);
            let offsets = fit.offset_for(step_unit * steps).mul_add(offset_unit.inverse_or_zero(), L::of(offset_side));
            multiples[i] = [steps, offsets.round_within(0.0, most)];
            lines[i] = Line::new(step_unit * steps, offset_unit * multiples[i][1]);
        }
        let errors =
            if search { errors(run, weights.skip(len * number), &lines, block_type.levels()) } else { [zero; 4] };
        let (mut best, mut least) = (multiples[0], errors[0]);
        for ([steps, offsets], error) in multiples.into_iter().zip(errors).skip(1) {
            best = [error.if_less(least, steps, best[0]), error.if_less(least, offsets, best[1])];
            least = least.min(error);
        }
        [scales.multiples[number], scales.multiples[block_type.runs() + number]] = best;
    }
}

#[inline(always)]
fn fit_run<L: Lanes, W: Weights<L>>(block_type: BlockType, search: bool, values: &[L], weights: W) -> Fit<L> {
    let (zero, top, (low, high)) = (L::of(0.0), ((1 << block_type.bits()) - 1) as f32, ends(values));
    // An offset is subtracted, and a K-quant cannot store a negative one.
    let is_signed = block_type.runs() == 1;
    let low = if is_signed { low } else { low.min(zero) };
    let plain = Fit { step: (high - low) / L::of(top), mean_level: zero, mean_value: low };
    if !search {
        return plain;
    }
    let (mut weight, mut sum) = (zero, zero);
    for (index, &value) in values.iter().enumerate() {
        (weight, sum) = (weight + weights.times(index, L::of(1.0)), sum + weights.times(index, value));
    }
    let (mean_value, mut best, mut max_explained) = (sum / weight, plain, zero);
    for margins in trials(block_type, !W::ARE_EQUAL) {
        // Centre the levels on the mean. Otherwise one heavily weighted column would use up the sums' precision.
        let (mut inverses, mut shifts, mut middles) = ([zero; 3], [zero; 3], [zero; 3]);
        for (i, &(below, above)) in margins.iter().enumerate() {
            inverses[i] = L::of(top + below + above) * (high - low).inverse_or_zero();
            shifts[i] = (mean_value - low) * inverses[i] - L::of(below);
            middles[i] = shifts[i].round_within(0.0, top) + L::of(ROUNDER);
        }
        let (mut levels, mut squares, mut products) = ([zero; 3], [zero; 3], [zero; 3]);
        for (index, &value) in values.iter().enumerate() {
            let centred = value - mean_value;
            for i in 0..3 {
                let level =
                    centred.mul_add(inverses[i], shifts[i]).max(zero).min(L::of(top)) + L::of(ROUNDER) - middles[i];
                let weighted = weights.times(index, level);
                levels[i] = levels[i] + weighted;
                (squares[i], products[i]) =
                    (weighted.mul_add(level, squares[i]), weighted.mul_add(centred, products[i]));
            }
        }
        for i in 0..3 {
            let from_middle = levels[i] / weight;
            let (mean_level, spread) =
                (middles[i] - L::of(ROUNDER) + from_middle, squares[i] - levels[i] * from_middle);
            let step = products[i] * spread.inverse_or_zero();
            // Nearly equal levels do not determine a step.
            let mut explained = spread.if_less(squares[i] * L::of(1e-4), zero, step * products[i]);
            if !is_signed {
                explained = (step * mean_level).if_less(mean_value - step * L::of(0.25), zero, explained);
            }
            best = Fit {
                step: max_explained.if_less(explained, step, best.step),
                mean_level: max_explained.if_less(explained, mean_level, best.mean_level),
                mean_value: max_explained.if_less(explained, mean_value, best.mean_value),
            };
            max_explained = max_explained.max(explained);
        }
    }
    best
}
