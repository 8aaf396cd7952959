//! Estimates how much accuracy the model loses when one layer gets a format. Only ratios between estimates are
//! meaningful.

use crate::engine::Selection;
use crate::format::Format;

/// `rules` is the number of the recipe's rules.
pub(super) fn estimate(selection: &Selection, format: Format, rules: usize) -> f64 {
    // Each bit less doubles the error, and the divergence grows with its square. INT4 has one scale for a whole row.
    let squared_error = 0.25f64.powi(format.bits() as i32) * if format == Format::Int4Convrot { 3.0 } else { 1.0 };
    selection.values() as f64 * squared_error * sensitivity(selection, rules)
}

/// Returns a factor from 1 to 2. A recipe lists the least sensitive layers first, and the ends of a stack are more
/// sensitive than its middle.
fn sensitivity(selection: &Selection, rules: usize) -> f64 {
    let from_middle =
        selection.block.map_or(0.999, |(number, count)| (2 * number + 1).abs_diff(count) as f64 / count as f64);
    1.0 + selection.rule.map_or(1.0, |(index, _)| (index as f64 + from_middle) / rules as f64)
}
