//! Searches for a block's scales and levels. Each lane holds one block. Reordering a sum would change the output.

mod offsets;
mod steps;

use super::BlockType;
use super::levels::{LevelSet, Line};
use crate::format::element::HALF;
use crate::format::lanes::Lanes;

/// The most sub-block scales that a block has.
pub(crate) const MULTIPLES: usize = 32;

/// The scales of a block, as they are stored.
#[derive(Clone, Copy)]
pub(crate) struct Scales<L> {
    /// For a block of one run, its step and its offset. Otherwise, the F16 super-block scales of the steps and offsets.
    pub units: [L; 2],
    /// The sub-block scales as multiples of `units`: one for each run's step, followed by those for the offsets.
    pub multiples: [L; MULTIPLES],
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

/// Replaces a block's values with their codes, which lack the type's bias, and returns its scales.
#[inline(always)]
pub(crate) fn quantize<L: Lanes, W: Weights<L>>(
    block_type: BlockType,
    search: bool,
    values: &mut [L],
    weights: W,
) -> Scales<L> {
    use BlockType::*;
    let mut scales = Scales { units: [L::of(0.0); 2], multiples: [L::of(1.0); MULTIPLES] };
    match block_type {
        Q8_0 => scales.units[0] = (greatest(values).abs() / L::of(127.0)).nearest_f16(),
        Q4_0 | Q5_0 | Iq4Nl => scales.units[0] = steps::fit(block_type, search, values, weights).nearest_f16(),
        Q3K | Iq4Xs => steps::fit_multiples(block_type, search, values, weights, &mut scales),
        Q6K => steps::q6_k_scales(search, values, weights, &mut scales),
        Q4_1 | Q5_1 => scales.units = offsets::fit_block(block_type, search, values, weights),
        Q2K | Q4K | Q5K => offsets::fit_multiples(block_type, search, values, weights, &mut scales),
        Mxfp4 | Nvfp4 => unreachable!("{block_type:?} is encoded by its own family"),
    }
    if search && !W::ARE_EQUAL && block_type.runs() > 1 {
        refit_units(block_type, values, weights, &mut scales);
    }
    for (run, values) in values.chunks_exact_mut(block_type.row().run).enumerate() {
        let (steps, offsets) = multiples_of(block_type, &scales, run);
        let line = Line::new(scales.units[0] * steps, scales.units[1] * offsets);
        for value in values {
            *value = line.nearest(*value, block_type.levels()).0;
        }
    }
    scales
}

/// Returns the multiples for a run's step and offset.
#[inline(always)]
fn multiples_of<L: Lanes>(block_type: BlockType, scales: &Scales<L>, run: usize) -> (L, L) {
    let offsets = if block_type.has_offsets() { scales.multiples[block_type.runs() + run] } else { L::of(0.0) };
    (scales.multiples[run], offsets)
}

/// Refits a K-quant's units by least squares. If one column has most of the weight, this nearly removes its error.
#[inline(always)]
fn refit_units<L: Lanes>(block_type: BlockType, values: &[L], weights: impl Weights<L>, scales: &mut Scales<L>) {
    let (zero, len, [step_unit, offset_unit]) = (L::of(0.0), block_type.row().run, scales.units);
    let lowest_unit = if block_type.has_offsets() { zero } else { L::of(-HALF.largest) };
    // A value is `a * step_unit - b * offset_unit`, with error `e`. These are the weighted sums of their products.
    let [mut aa, mut ab, mut bb, mut ae, mut be] = [zero; 5];
    for (run, values) in values.chunks_exact(len).enumerate() {
        let (steps, b) = multiples_of(block_type, scales, run);
        let line = Line::new(step_unit * steps, offset_unit * b);
        let [mut weight, mut levels, mut squares, mut misses, mut products] = [zero; 5];
        for (index, &value) in (run * len..).zip(values) {
            let (_, level) = line.nearest(value, block_type.levels());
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
        .max(lowest_unit)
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

/// Returns a run's weighted squared error for each candidate in `lines`.
#[inline(always)]
fn errors<L: Lanes, const COUNT: usize>(
    values: &[L],
    weights: impl Weights<L>,
    lines: &[Line<L>; COUNT],
    levels: LevelSet,
) -> [L; COUNT] {
    let mut sums = [L::of(0.0); COUNT];
    for (index, &value) in values.iter().enumerate() {
        for (sum, line) in sums.iter_mut().zip(lines) {
            let shifted = if levels.lowest() < 0.0 { value } else { value + line.offset };
            let error = levels.trial(shifted, line.inverse).mul_add(L::of(0.0) - line.step, shifted);
            *sum = weights.times(index, error).mul_add(error, *sum);
        }
    }
    sums
}
