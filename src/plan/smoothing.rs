//! Decides which layers get smoothing factors. A plan reads no weights, so each step chooses the factors' values.

use super::planner::Planner;
use crate::engine::{Conversion, Decision, Reason, SmoothingSupport, quantizations};
use crate::format::smoothing;
use crate::model::dialect::Entries;
use crate::support::message::{Code, Message};
use crate::support::text;

impl Planner<'_> {
    /// Returns the tensors that are stored for a layer, including its smoothing factors.
    pub fn entries(&self, layer: Conversion) -> Result<Entries, Reason<'static>> {
        let entries = layer.entries(self.request)?;
        Ok(if self.has_separate_factors(layer) { entries.with_smoothing() } else { entries })
    }

    /// Whether the layer is smoothed, either with separate factors or as a part of its format.
    pub fn is_smoothed(&self, layer: Conversion) -> bool {
        self.has_separate_factors(layer) || layer.format.traits().family.has_branch()
    }

    fn has_separate_factors(&self, layer: Conversion) -> bool {
        let is_wanted = |support| self.request.options.smooth.unwrap_or(support == SmoothingSupport::ByDefault);
        self.smoothing_support(layer).is_some_and(is_wanted)
    }

    /// Returns `None` unless the layer could gain from smoothing, and the engine would apply its factors.
    fn smoothing_support(&self, layer: Conversion) -> Option<SmoothingSupport> {
        let (request, source) = (self.request, &layer.selection.source);
        let is_recorded = layer.input_stats(request).is_some_and(|stats| stats.allows_smoothing());
        // Layers that share a weight have different inputs.
        let is_one_layer = source.shape.len() == 2 && request.aliases(layer.weight.key).is_empty();
        let gains = is_recorded && is_one_layer && smoothing::gains(layer.format.scheme(source.packing.width));
        gains.then(|| self.engine.smoothing(layer))?
    }

    pub fn about_smoothing(&self, decisions: &[Decision]) -> Vec<Message> {
        let (request, layers, mut notes) = (self.request, || quantizations(decisions), Vec::new());
        let drawback = |layer| match self.smoothing_support(layer)? {
            SmoothingSupport::OnRequest(drawback) => Some(drawback),
            SmoothingSupport::ByDefault => None,
        };
        if let Some(drawback) = request.options.smooth.is_none().then(|| layers().find_map(drawback)).flatten() {
            notes.push(Code::SmoothingAvailable.message(format!(
                "Turn on the option smooth for a more accurate result. It is off by default, because {drawback}."
            )));
        }
        if request.options.smooth == Some(true) && layers().next().is_some() && !layers().any(|it| self.is_smoothed(it))
        {
            notes.push(Code::NotSmoothed.message(
                "No layer is smoothed. Smoothing needs a recorded profile, and a format for which the engine applies \
                 the factors.",
            ));
        }
        let converted = decisions.iter().filter_map(Decision::conversion);
        let folded = converted.filter(|layer| !request.dequantizes() && layer.has_saved_factors(request));
        if let Some(layers) = text::name_layers(folded.map(|layer| layer.weight.key)) {
            notes.push(Code::SmoothingRemoved.message(format!(
                "The saved model has smoothing factors in {layers}, so the codes of such layers cannot be copied. To \
                 export a model exactly, quantize it with smooth turned off."
            )));
        }
        notes
    }
}
