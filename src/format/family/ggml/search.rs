//! Searches for a block's scales and levels. Each lane holds one block. Reordering a sum would change the output.

use super::BlockType;
use crate::format::element::HALF;
use crate::format::lanes::{Lanes, ROUNDER};

/// The levels (negated) that Q4_0 tries for a block's largest-magnitude value. Weighted searches try all of them.
const Q4_0_TOPS: [f32; 9] = [8.0, 7.4, 8.6, 6.8, 7.1, 7.7, 8.3, 8.9, 9.2];
const Q4_0_TOPS_UNWEIGHTED: usize = 3;
/// The offsets that Q6_K tries from a run's absmax multiple.
const Q6_K_NUDGES: [f32; 9] = [0.0, -2.0, -1.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0];
/// The margins, in steps, by which Q4_K and Q5_K let a run extend past its levels. Each is tried at both ends.
const MARGINS: [f32; 3] = [0.0, -0.5, 0.4];

/// The scales of a block, as they are stored.
#[derive(Clone, Copy)]
pub(crate) struct Scales<L> {
    /// For K-quants, the F16 super-block scales of the steps and offsets. For other types, `units[0]` is the step.
    pub units: [L; 2],
    /// The sub-block scales as multiples of `units`: either 16 steps, or 8 steps followed by 8 offsets.
    pub multiples: [L; 16],
}

/// The weight of the squared error at each position in a block.
pub(crate) trait Weights<L>: Copy {
    const ARE_EQUAL: bool;
    fn times(self, index: usize, value: L) -> L;
    fn skip(self, count: usize) -> Self;
}

#[derive(Clone, Copy)]
pub(crate) struct Equal;

impl<L> Weights<L> for Equal {
    const ARE_EQUAL: bool = true;

    #[inline(always)]
    fn times(self, _: usize, value: L) -> L {
        value
    }

    #[inline(always)]
    fn skip(self, _: usize) -> Self {
        self
    }
}

impl<L: Lanes> Weights<L> for &[L] {
    const ARE_EQUAL: bool = false;

    #[inline(always)]
    fn times(self, index: usize, value: L) -> L {
        self[index] * value
    }

    #[inline(always)]
    fn skip(self, count: usize) -> Self {
        &self[count..]
    }
}

/// The affine map from a run's levels to values.
#[derive(Clone, Copy)]
pub(crate) struct Line<L> {
    pub step: L,
    pub offset: L,
    pub inverse: L,
}

impl<L: Lanes> Line<L> {
    #[inline(always)]
    pub fn new(step: L, offset: L) -> Self {
        Self { step, offset, inverse: step.inverse_or_zero() }
    }

    #[inline(always)]
    pub fn nearest(self, value: L, (low, high): (f32, f32)) -> L {
        ((value + self.offset) * self.inverse).round_within(low, high)
    }

    #[inline(always)]
    pub fn value(self, level: L) -> L {
        self.step * level - self.offset
    }
}

/// Replaces a block's values with their levels, and returns its scales.
#[inline(always)]
pub(crate) fn quantize<L: Lanes, W: Weights<L>>(
    block_type: BlockType,
    search: bool,
    values: &mut [L],
    weights: W,
) -> Scales<L> {
    let (zero, range) = (L::of(0.0), block_type.level_range());
    let mut scales = Scales { units: [zero; 2], multiples: [L::of(1.0); 16] };
    match block_type {
        BlockType::Q8_0 => scales.units[0] = (greatest(values).abs() / L::of(range.1)).nearest_f16(),
        BlockType::Q4_0 => scales.units[0] = q4_0_step(search, values, weights),
        BlockType::Q6K => q6_k_scales(search, values, weights, &mut scales),
        BlockType::Q4K | BlockType::Q5K => scales_with_offsets(search, range.1, values, weights, &mut scales),
        _ => unreachable!("{block_type:?} is only decoded"),
    }
    if search && !W::ARE_EQUAL && block_type.size().values > block_type.row().run {
        refit_units(block_type, values, weights, &mut scales);
    }
    for (run, values) in values.chunks_exact_mut(block_type.row().run).enumerate() {
        let (steps, offsets) = multiples_of(block_type, &scales, run);
        let line = Line::new(scales.units[0] * steps, scales.units[1] * offsets);
        for value in values {
            *value = line.nearest(*value, range);
        }
    }
    scales
}

/// Returns the multiples for a run's step and offset.
#[inline(always)]
fn multiples_of<L: Lanes>(block_type: BlockType, scales: &Scales<L>, run: usize) -> (L, L) {
    let has_offsets = matches!(block_type, BlockType::Q4K | BlockType::Q5K);
    (scales.multiples[run], if has_offsets { scales.multiples[8 + run] } else { L::of(0.0) })
}

/// Refits a K-quant's units by least squares. If one column has most of the weight, this nearly removes its error.
#[inline(always)]
fn refit_units<L: Lanes>(block_type: BlockType, values: &[L], weights: impl Weights<L>, scales: &mut Scales<L>) {
    let (zero, range, len, [step_unit, offset_unit]) =
        (L::of(0.0), block_type.level_range(), block_type.row().run, scales.units);
    // A value is `a * step_unit - b * offset_unit`, with error `e`. These are the weighted sums of their products.
    let [mut aa, mut ab, mut bb, mut ae, mut be] = [zero; 5];
    for (run, values) in values.chunks_exact(len).enumerate() {
        let (steps, b) = multiples_of(block_type, scales, run);
        let line = Line::new(step_unit * steps, offset_unit * b);
        let [mut weight, mut levels, mut squares, mut misses, mut products] = [zero; 5];
        for (index, &value) in (run * len..).zip(values) {
            let level = line.nearest(value, range);
            let (miss, weighted) = (value - line.value(level), weights.times(index, level));
            (weight, levels) = (weight + weights.times(index, L::of(1.0)), levels + weighted);
            (squares, products) = (weighted.mul_add(level, squares), weighted.mul_add(miss, products));
            misses = misses + weights.times(index, miss);
        }
        (aa, ab, bb) = (aa + steps * steps * squares, ab + steps * b * levels, bb + b * b * weight);
        (ae, be) = (ae + steps * products, be + b * misses);
    }
    // The factor 0.999 regularizes the case where the two units are interchangeable.
    let share = ab * bb.inverse_or_zero() * L::of(0.999);
    let new_step = (step_unit + (ae - share * be) * (aa - share * ab).inverse_or_zero())
        .max(zero)
        .min(L::of(HALF.largest))
        .nearest_f16();
    let more_step = new_step - step_unit;
    let new_offset =
        (offset_unit + (ab * more_step - be) * bb.inverse_or_zero()).max(zero).min(L::of(HALF.largest)).nearest_f16();
    let more_offset = new_offset - offset_unit;
    // Rounding to F16 may have undone the gain.
    let cost = more_step * (aa * more_step - ab * more_offset) + more_offset * (bb * more_offset - ab * more_step);
    let gain = L::of(2.0) * (ae * more_step - be * more_offset);
    scales.units = [cost.if_less(gain, new_step, step_unit), cost.if_less(gain, new_offset, offset_unit)];
}

/// Returns the minimum and maximum.
#[inline(always)]
fn ends<L: Lanes>(values: &[L]) -> (L, L) {
    // Two accumulators each shorten the dependency chains.
    let (mut low, mut high) = ([values[0]; 2], [values[0]; 2]);
    for pair in values.as_chunks::<2>().0 {
        for i in 0..2 {
            (low[i], high[i]) = (low[i].min(pair[i]), high[i].max(pair[i]));
        }
    }
    (low[0].min(low[1]), high[0].max(high[1]))
}

/// The value of the greatest magnitude.
#[inline(always)]
fn greatest<L: Lanes>(values: &[L]) -> L {
    let (low, high) = ends(values);
    high.if_less(L::of(0.0) - low, low, high)
}

/// A faster rounding for searches, which may differ slightly from [`Line::nearest`].
#[inline(always)]
fn trial_level<L: Lanes>(value: L, inverse: L, (low, high): (f32, f32)) -> L {
    value.mul_add(inverse, L::of(ROUNDER)).max(L::of(ROUNDER + low)).min(L::of(ROUNDER + high)) - L::of(ROUNDER)
}

/// Each trial rounds the values, and least squares gives the best step for those levels. Three trials run side by side.
#[inline(always)]
fn q4_0_step<L: Lanes, W: Weights<L>>(search: bool, values: &[L], weights: W) -> L {
    let (zero, range, greatest) = (L::of(0.0), BlockType::Q4_0.level_range(), greatest(values));
    let (mut best, mut max_explained) = (greatest / L::of(range.0), zero);
    let count = if W::ARE_EQUAL { Q4_0_TOPS_UNWEIGHTED } else { Q4_0_TOPS.len() };
    for tops in Q4_0_TOPS[..if search { count } else { 0 }].as_chunks::<3>().0 {
        let (mut inverses, mut products, mut squares) = ([greatest.inverse_or_zero(); 3], [zero; 3], [zero; 3]);
        for i in 0..3 {
            inverses[i] = inverses[i] * L::of(-tops[i]);
        }
        for (index, &value) in values.iter().enumerate() {
            for i in 0..3 {
                let level = trial_level(value, inverses[i], range);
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
    best.nearest_f16()
}

/// Returns a run's weighted squared error for each candidate in `lines`.
#[inline(always)]
fn errors<L: Lanes, const COUNT: usize>(
    values: &[L],
    weights: impl Weights<L>,
    lines: &[Line<L>; COUNT],
    range: (f32, f32),
) -> [L; COUNT] {
    let mut sums = [L::of(0.0); COUNT];
    for (index, &value) in values.iter().enumerate() {
        for (sum, line) in sums.iter_mut().zip(lines) {
            let shifted = if range.0 < 0.0 { value } else { value + line.offset };
            let error = trial_level(shifted, line.inverse, range).mul_add(L::of(0.0) - line.step, shifted);
            *sum = weights.times(index, error).mul_add(error, *sum);
        }
    }
    sums
}

/// Searches for Q6_K's scales directly among the multiples that can be stored.
#[inline(always)]
fn q6_k_scales<L: Lanes, W: Weights<L>>(search: bool, values: &[L], weights: W, scales: &mut Scales<L>) {
    let (zero, range, runs) = (L::of(0.0), BlockType::Q6K.level_range(), values.as_chunks::<16>().0);
    let (mut steps, mut largest) = ([zero; 16], zero);
    for (step, run) in steps.iter_mut().zip(runs) {
        *step = greatest(run) / L::of(range.0);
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
            for (multiple, error) in multiples.into_iter().zip(errors(run, weights.skip(16 * number), &lines, range)) {
                (*best, least) = (error.if_less(least, multiple, *best), least.min(error));
            }
        }
        if search && !W::ARE_EQUAL {
            // A heavily weighted column with a small level may need a very different step.
            let (inverse, mut products, mut squares) = ((unit * *best).inverse_or_zero(), zero, zero);
            for (index, &value) in (16 * number..).zip(run) {
                let level = trial_level(value, inverse, range);
                let weighted = weights.times(index, level);
                (products, squares) = (weighted.mul_add(value, products), weighted.mul_add(level, squares));
            }
            let multiple = (products * (squares * unit).inverse_or_zero()).round_within(-127.0, 127.0);
            let [error] = errors(run, weights.skip(16 * number), &[Line::new(unit * multiple, zero)], range);
            *best = error.if_less(least, multiple, *best);
        }
    }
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

/// Fits each run independently, derives the units from the largest fits, and tries the multiples around each fit.
#[inline(always)]
fn scales_with_offsets<L: Lanes>(
    search: bool,
    top: f32,
    values: &[L],
    weights: impl Weights<L>,
    scales: &mut Scales<L>,
) {
    const LARGEST_MULTIPLE: f32 = 63.0;
    let (zero, runs) = (L::of(0.0), values.as_chunks::<32>().0);
    let (mut fits, mut largest) = ([Fit { step: zero, mean_level: zero, mean_value: zero }; 8], [zero; 2]);
    for (number, (fit, run)) in fits.iter_mut().zip(runs).enumerate() {
        *fit = fit_run(search, top, run, weights.skip(32 * number));
        largest = [largest[0].max(fit.step), largest[1].max(fit.offset_for(fit.step))];
    }
    let [step_unit, offset_unit] = [largest[0] / L::of(LARGEST_MULTIPLE), largest[1] / L::of(LARGEST_MULTIPLE)];
    scales.units = [step_unit.f16_above(), offset_unit.f16_above()];
    let ([step_unit, offset_unit], side) = (scales.units, if search { 0.5 } else { 0.0 });
    for (number, (fit, run)) in fits.iter().zip(runs).enumerate() {
        let (mut multiples, mut lines) = ([[zero; 2]; 4], [Line::new(zero, zero); 4]);
        for (i, (step_side, offset_side)) in
            [(-side, -side), (-side, side), (side, -side), (side, side)].into_iter().enumerate()
        {
            let steps =
                fit.step.mul_add(step_unit.inverse_or_zero(), L::of(step_side)).round_within(0.0, LARGEST_MULTIPLE);
            let offsets = fit.offset_for(step_unit * steps).mul_add(offset_unit.inverse_or_zero(), L::of(offset_side));
            multiples[i] = [steps, offsets.round_within(0.0, LARGEST_MULTIPLE)];
            lines[i] = Line::new(step_unit * steps, offset_unit * multiples[i][1]);
        }
        let errors = if search { errors(run, weights.skip(32 * number), &lines, (0.0, top)) } else { [zero; 4] };
        let (mut best, mut least) = (multiples[0], errors[0]);
        for ([steps, offsets], error) in multiples.into_iter().zip(errors).skip(1) {
            best = [error.if_less(least, steps, best[0]), error.if_less(least, offsets, best[1])];
            least = least.min(error);
        }
        [scales.multiples[number], scales.multiples[8 + number]] = best;
    }
}

#[inline(always)]
fn fit_run<L: Lanes>(search: bool, top: f32, values: &[L; 32], weights: impl Weights<L>) -> Fit<L> {
    let (zero, (low, high)) = (L::of(0.0), ends(values));
    // An offset is subtracted, and is not negative.
    let low = low.min(zero);
    let plain = Fit { step: (high - low) / L::of(top), mean_level: zero, mean_value: low };
    if !search {
        return plain;
    }
    let (mut weight, mut sum) = (zero, zero);
    for (index, &value) in values.iter().enumerate() {
        (weight, sum) = (weight + weights.times(index, L::of(1.0)), sum + weights.times(index, value));
    }
    let (mean_value, mut best, mut max_explained) = (sum / weight, plain, zero);
    for below in MARGINS {
        // Centre the levels on the mean. Otherwise one heavily weighted column would use up the sums' precision.
        let (mut inverses, mut shifts, mut middles) = ([zero; 3], [zero; 3], [zero; 3]);
        for i in 0..3 {
            inverses[i] = L::of(top + below + MARGINS[i]) * (high - low).inverse_or_zero();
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
            // Nearly equal levels do not determine a step, and a negative offset cannot be stored.
            let explained = spread.if_less(squares[i] * L::of(1e-4), zero, step * products[i]);
            let explained = (step * mean_level).if_less(mean_value - step * L::of(0.25), zero, explained);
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
