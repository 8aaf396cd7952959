//! Helpers for the scale searches. Reordering any sum would change the output bytes.

use super::Element;
use super::feedback::{Block, inverse};

/// Returns the candidate with the lowest error. The earlier candidate wins a tie.
pub(super) fn least_error<T: Copy>(first: T, others: impl IntoIterator<Item = T>, error: impl Fn(T) -> f32) -> T {
    let mut best = (first, error(first));
    for candidate in others {
        let error = error(candidate);
        if error < best.1 {
            best = (candidate, error);
        }
    }
    best.0
}

pub(super) fn squared_error(element: Element, value: f32, scale: f32) -> f32 {
    let error = value - element.decode(element.encode(value / scale)) * scale;
    error * error
}

/// The squared error of an E2M1 block.
pub(super) fn e2m1_error(block: &[f32], scale: f32) -> f32 {
    sum_by_halves(block.iter().map(|&value| squared_error(Element::E2m1, value, scale)))
}

/// One ULP of a magnitude times this constant is about E2M1's step at that magnitude. Adding and subtracting that
/// product nearly always rounds to the nearest E2M1 value, which is accurate enough to compare scales.
pub(crate) const E2M1_ROUNDER: f32 = (1 << 22) as f32;

/// Returns the squared error of E2M1 values, in units of the scale squared. For calibrated rounding, it is weighted by
/// the costs of the `block`'s columns.
pub(super) fn e2m1_cost(block: Option<&Block>, values: &[f32], scale: f32) -> f32 {
    values.iter().enumerate().fold(0.0, |sum, (position, value)| {
        let scaled = value.abs() * inverse(scale);
        let reachable = scaled.min(Element::E2m1.largest());
        let binade = reachable.max(1.0);
        let error = scaled - binade.mul_add(-E2M1_ROUNDER, binade.mul_add(E2M1_ROUNDER, reachable));
        block.map_or(error, |block| error * block.columns[position].cost).mul_add(error, sum)
    })
}

/// Adds the upper half to the lower until one value is left. The count is a power of two up to 32.
pub(crate) fn sum_by_halves(terms: impl ExactSizeIterator<Item = f32>) -> f32 {
    let mut count = terms.len();
    let mut sums = [0.0; 32];
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum = term);
    while count > 1 {
        count /= 2;
        (0..count).for_each(|index| sums[index] += sums[index + count]);
    }
    sums[0]
}
