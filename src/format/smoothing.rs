//! Smoothing multiplies each input column by a factor and divides the weight's column by it. The product is unchanged,
//! but the values that share a scale become more alike, so both sides are rounded more finely.
//!
//! The factors use only arithmetic and square roots, which are exact on every platform. Reordering any sum would change
//! the output bytes.

use super::{Element, Family, Moment, NV_BLOCK, Scheme};

/// The type in which the factors are stored. Their values are also exact in BF16, in which an engine may apply them.
pub(crate) const FACTOR_TYPE: Element = Element::F16;
/// The factors lie between this and 1. So no input overflows F16, and small inputs keep their precision.
const MIN_FACTOR: f64 = 1.0 / 64.0;
/// At strength `n`, a factor is `(weight's RMS / input's RMS) ^ (n / 8)`. The highest makes both sides equally uneven.
const MAX_STRENGTH: usize = 4;
/// NVFP4 stores the largest value of each block almost exactly, so a dominant input column should stay the largest.
const MAX_NV_STRENGTH: usize = 3;
/// This fraction of the median is added to each column's mean square, because a column that seems unused may not be.
const MEDIAN_FLOOR: f64 = 0.1;
/// The same for the mean, in case most columns are zero.
const MEAN_FLOOR: f64 = 1e-4;
/// The fraction of a column's energy that calibrated rounding is assumed not to compensate for, on inputs that differ
/// from the recorded ones.
const UNCOMPENSATED: f64 = 0.1;
/// A smaller predicted gain than this is within the error of the prediction.
const MIN_GAIN: f64 = 0.02;

/// Whether smoothing lowers the error of this scheme. It does not for FP8, whose precision is the same at any magnitude.
pub(crate) fn gains(scheme: Scheme) -> bool {
    scheme.family == Family::Nv || scheme.family.grouped().is_some() || is_integer_with_row_scales(scheme)
}

fn is_integer_with_row_scales(scheme: Scheme) -> bool {
    scheme.family == Family::Rows && matches!(scheme.element, Element::I8 | Element::I4)
}

/// Returns the factors of each strength that is predicted to beat no smoothing, the best first.
///
/// `weight_energy` is proportional to the mean square of each of the weight's columns. `rounds_inputs` tells whether
/// the engine also rounds the layer's inputs.
pub(crate) fn candidates(weight_energy: &[f64], moment: &Moment, scheme: Scheme, rounds_inputs: bool) -> Vec<Vec<f32>> {
    let columns = || moment.columns().map(|(energy, rest)| (f64::from(energy), f64::from(rest)));
    let layer = Layer {
        weights: weight_energy,
        inputs: with_floor(columns().map(|(energy, _)| energy).collect()),
        costs: with_floor(columns().map(|(energy, rest)| rest + UNCOMPENSATED * energy).collect()),
        group: if scheme.family == Family::Nv { NV_BLOCK } else { weight_energy.len() },
        is_rotated: scheme.rotation > 1,
        input_noise: if rounds_inputs { input_noise(scheme) } else { 0.0 },
    };
    let ratios =
        with_floor(weight_energy.to_vec()).into_iter().zip(&layer.inputs).map(|(weight, input)| weight / input);
    let steps: Vec<f64> = ratios.map(|ratio| ratio.sqrt().sqrt().sqrt().sqrt()).collect();
    // One side is all zeros, or a weight is not finite.
    if !steps.iter().all(|step| step.is_normal()) {
        return Vec::new();
    }

    let (mut powers, mut found) = (vec![1.0; steps.len()], Vec::new());
    let limit = (1.0 - MIN_GAIN) * layer.predicted_error(&stored(&powers));
    for _ in 0..if scheme.family == Family::Nv { MAX_NV_STRENGTH } else { MAX_STRENGTH } {
        powers.iter_mut().zip(&steps).for_each(|(power, step)| *power *= step);
        let factors = stored(&powers);
        found.extend(Some((layer.predicted_error(&factors), factors)).filter(|(error, _)| *error < limit));
    }
    found.sort_by(|a, b| a.0.total_cmp(&b.0));
    found.into_iter().map(|(_, factors)| factors).collect()
}

/// The squared relative error of the rounded inputs, over that of the weights. The grouped formats have 8-bit inputs.
fn input_noise(scheme: Scheme) -> f64 {
    if scheme.family.grouped().is_some() { 1.0 / f64::from(1 << (2 * (8 - scheme.bits()))) } else { 1.0 }
}

pub(super) fn median(values: &[f64]) -> f64 {
    *values.to_vec().select_nth_unstable_by(values.len() / 2, f64::total_cmp).1
}

/// Raises each column's mean square a little, so that none is zero unless all are.
pub(super) fn with_floor(mut values: Vec<f64>) -> Vec<f64> {
    let floor = MEDIAN_FLOOR * median(&values) + MEAN_FLOOR * values.iter().sum::<f64>() / values.len() as f64;
    values.iter_mut().for_each(|value| *value += floor);
    values
}

/// Scales the factors to their range, and rounds them to the values that will be stored.
fn stored(factors: &[f64]) -> Vec<f32> {
    let largest = factors.iter().copied().fold(0.0, f64::max);
    let round = |factor: f64| Element::Bf16.decode(Element::Bf16.encode(factor as f32));
    factors.iter().map(|factor| round((factor / largest).max(MIN_FACTOR))).collect()
}

/// What the prediction needs to know about a layer. The lists have a mean square for each column.
struct Layer<'a> {
    weights: &'a [f64],
    inputs: Vec<f64>,
    /// The part of `inputs` through which a weight's rounding error still reaches the output.
    costs: Vec<f64>,
    /// The number of columns that share a scale.
    group: usize,
    is_rotated: bool,
    input_noise: f64,
}

impl Layer<'_> {
    /// Predicts the squared error of the output, in an arbitrary unit. All values under one scale get the same noise,
    /// which the other side of the product then multiplies.
    fn predicted_error(&self, factors: &[f32]) -> f64 {
        let mut error = 0.0;
        for (start, factors) in (0..).step_by(self.group).zip(factors.chunks(self.group)) {
            let squares = || factors.iter().map(|&factor| f64::from(factor) * f64::from(factor));
            let weights = || self.weights[start..].iter().zip(squares()).map(|(weight, square)| weight / square);
            let inputs = self.inputs[start..].iter().zip(squares()).map(|(input, square)| input * square);
            let costs = self.costs[start..].iter().zip(squares()).map(|(cost, square)| cost * square);
            error += self.noise(weights()) * costs.sum::<f64>();
            error += self.input_noise * self.noise(inputs) * weights().sum::<f64>();
        }
        error
    }

    /// The noise of values with these mean squares under one scale. It follows the largest values, unless a rotation
    /// spreads those over the other columns.
    fn noise(&self, mean_squares: impl Iterator<Item = f64>) -> f64 {
        if self.is_rotated { mean_squares.sum() } else { mean_squares.map(|value| value * value).sum::<f64>().sqrt() }
    }
}
