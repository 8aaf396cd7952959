//! Estimates how much accuracy the model loses when one layer gets a format. Only ratios between estimates are
//! meaningful.

use crate::engine::Selection;
use crate::format::Format;
use crate::options::LayerKind;

/// An embedding with fewer rows than this usually holds positions, which affect every token.
const LARGE_VOCABULARY: usize = 1 << 14;

/// `rules` is the number of the recipe's rules.
pub(super) fn estimate(selection: &Selection, format: Format, rules: usize) -> f64 {
    // Each bit less doubles the error, and the divergence grows with its square. INT4 has one scale for a whole row.
    let squared_error = 0.25f64.powi(format.bits() as i32) * if format == Format::Int4Convrot { 3.0 } else { 1.0 };
    selection.values() as f64 * squared_error * sensitivity(selection, rules)
}

/// Returns how much an error in this layer matters. Layers that a rule selects get a factor from 1 to 2: a recipe lists
/// the least sensitive layers first, and the ends of a stack are more sensitive than its middle.
fn sensitivity(selection: &Selection, rules: usize) -> f64 {
    let from_middle =
        selection.block.map_or(0.999, |(number, count)| (2 * number + 1).abs_diff(count) as f64 / count as f64);
    match (selection.kind, selection.rule) {
        // An error in the head goes straight into the logits.
        (LayerKind::Head | LayerKind::TiedEmbedding, _) => 8.0,
        (_, Some((index, _))) => 1.0 + (index as f64 + from_middle) / rules as f64,
        // Each row of a large vocabulary affects few tokens.
        (LayerKind::Embedding, None) if selection.source.shape[0] >= LARGE_VOCABULARY && !selection.has_drawback => {
            0.25
        }
        (LayerKind::Embedding | LayerKind::Experts, None) => 2.0,
        (LayerKind::Convolution, None) => 4.0,
        // A recipe skips the layers that are small or known to be sensitive.
        (LayerKind::Linear, None) => 8.0,
    }
}
