//! Estimates how much accuracy the model loses when one layer gets a format. Only ratios between estimates are
//! meaningful.
//!
//! The damage is the format's squared error times the layer's sensitivity. There are three sources for the sensitivity:
//! a measurement in the profile, a local estimate from the profile's statistics of the layer's inputs, and a prior.

use super::planner::Planner;
use crate::engine::{Decision, Selection};
use crate::format::Format;
use crate::options::LayerKind;

/// An embedding with fewer rows than this usually holds positions, which affect every token.
const LARGE_VOCABULARY: usize = 1 << 14;
/// The local estimate is the relative squared error of a layer's own output. It cannot tell how far that error reaches,
/// so it is only this part of a geometric mean with the prior. A larger part makes SmolLM2 worse at some sizes.
const LOCAL_WEIGHT: f64 = 0.25;

/// The sensitivity of each layer of a plan.
pub(super) struct Sensitivities {
    values: Vec<f64>,
    /// Whether the values come from measurements. If not, small differences between formats' errors are ignored.
    is_measured: bool,
}

impl Sensitivities {
    pub fn new(&Planner { request, engine, .. }: &Planner, decisions: &[Decision]) -> Self {
        let rules = request.model.recipe.layers.len();
        let typical = |layer: &Decision| engine.typical_sensitivity(layer.weight.key, layer.selection.as_ref()?);
        let typical: Vec<_> = decisions.iter().map(typical).collect();
        let prior = |layer: &Decision| layer.selection.as_ref().map_or(0.0, |it| it.values() as f64 * prior(it, rules));
        let mut values: Vec<_> =
            decisions.iter().zip(&typical).map(|(layer, typical)| typical.unwrap_or_else(|| prior(layer))).collect();
        let Some(profile) = &request.profile else {
            return Self { values, is_measured: typical.iter().any(Option::is_some) };
        };

        let remaining_error =
            |layer: &Decision| Some(layer.to(Format::Int8)?.input_stats(request)?.findings.remaining_error);
        let measured = |layer: &Decision| {
            let sensitivity = profile.sensitivity(&layer.weight.new_key).filter(|_| layer.selection.is_some())?;
            Some(sensitivity * remaining_error(layer).unwrap_or(1.0))
        };
        let mut estimates: Vec<_> = decisions.iter().map(measured).collect();
        if estimates.iter().all(Option::is_none) {
            for ((layer, prior), estimate) in decisions.iter().zip(&mut values).zip(&mut estimates) {
                let Some((selection, remaining)) = layer.selection.as_ref().zip(remaining_error(layer)) else {
                    continue;
                };
                match selection.kind {
                    // A head's prior is high because nothing dampens its error, but calibrated rounding does.
                    LayerKind::Head | LayerKind::TiedEmbedding => *prior *= remaining,
                    _ => *estimate = Some(remaining.powf(LOCAL_WEIGHT) * prior.powf(1.0 - LOCAL_WEIGHT)),
                }
            }
        }
        replace_priors(&mut values, &estimates);
        Self { values, is_measured: true }
    }

    /// Returns the damage of giving `format` to the decision at `index`.
    pub fn damage(&self, index: usize, format: Format) -> f64 {
        // Each bit less doubles the error, and the divergence grows with its square. INT4 has one scale for a whole
        // row.
        let by_bits = 0.25f64.powi(format.bits() as i32) * if format == Format::Int4Convrot { 3.0 } else { 1.0 };
        self.values[index] * if self.is_measured { format.traits().typical_error.powi(2) } else { by_bits }
    }
}

/// Replaces each prior for which there is an estimate. The estimates are scaled to the same geometric mean as the
/// priors that they replace, so that the other layers, such as those that never ran, remain comparable.
fn replace_priors(priors: &mut [f64], estimates: &[Option<f64>]) {
    let is_usable = |prior: f64, estimate: f64| prior > 0.0 && estimate > 0.0;
    let pairs = priors.iter_mut().zip(estimates).filter_map(|(prior, &estimate)| Some((prior, estimate?)));
    let pairs: Vec<_> = pairs.filter(|(prior, estimate)| is_usable(**prior, *estimate)).collect();
    let mean = pairs.iter().map(|(prior, estimate)| (**prior / estimate).ln()).sum::<f64>() / pairs.len() as f64;
    pairs.into_iter().for_each(|(prior, estimate)| *prior = estimate * mean.exp());
}

/// Returns how much an error in one of this layer's values matters. Layers that a rule selects get a factor from 1 to
/// 2: a recipe lists the least sensitive layers first, and the ends of a stack are more sensitive than its middle.
/// `rules` is the number of the recipe's rules.
fn prior(selection: &Selection, rules: usize) -> f64 {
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
