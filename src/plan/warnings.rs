//! The warnings about the planner's own choices.

use super::budget::Fit;
use super::candidates::Candidates;
use super::kept::Kept;
use super::planner::Planner;
use crate::engine::{Decision, Reason, quantizations};
use crate::format::Format;
use crate::support::message::{Code, Message};
use crate::support::text;

impl Planner<'_> {
    /// Warns if the smallest plan exceeds the budget, and suggests how to make it smaller.
    pub fn about_the_budget(
        &self,
        decisions: &[Decision],
        candidates: &Candidates,
        fit: Option<Fit>,
    ) -> Option<Message> {
        let Some(Fit::Over { budget, smallest }) = fit else { return None };
        let (request, mut advice) = (self.request, Vec::new());
        if !request.requantizes() && request.survey.quantized().next().is_some() {
            advice.push("set requantize");
        }
        let narrowest = quantizations(decisions).next().and(candidates.tiers.last()).map(|formats| formats[0]);
        if narrowest.is_some_and(|format| format.bits() > 4)
            && self.engine.names().len() > 1
            && !self.engine.mixes_formats()
        {
            advice.push("set the engine to the one that you will use");
        }
        if narrowest.is_some_and(|format| format.bits() > 4)
            && request.options.format.is_some()
            && self.engine.formats(&[]).iter().any(|it| it.bits() == 4)
        {
            advice.push("set the format to auto");
        }
        if narrowest == Some(Format::W4a8) && request.allows(Format::Int4Convrot) {
            advice.push("use int4-convrot (11% smaller than w4a8, but far less accurate)");
        }
        if narrowest.is_some_and(|format| format.bits() > 3) && request.lists(Format::W3a8) {
            advice.push("use w3a8 (twice the error of w4a8)");
        }
        Some(Code::OverBudget.message(format!(
            "The model does not fit the budget of {}. The smallest result is {} ({smallest} bytes), which is {} too \
             large.{}",
            text::size(budget),
            text::size(smallest),
            text::size(smallest - budget),
            if advice.is_empty() { String::new() } else { format!(" To make it smaller, {}.", advice.join(", or ")) }
        )))
    }

    /// Warns about layers whose planned format turned out too inaccurate, and was replaced or dropped.
    pub fn about_inaccurate_layers(&self, decisions: &[Decision]) -> Option<Message> {
        let layers = text::name_layers(
            decisions.iter().map(|layer| layer.weight.key).filter(|key| self.history.was_inaccurate(key)),
        )?;
        Some(Code::Inaccurate.message(format!(
            "The planned format was too inaccurate for {layers}, because of an outlier or very small values. Such \
             layers get another format or are not quantized, so the result may be larger than planned."
        )))
    }

    /// Warns if most of the model is not quantized, although the user has not restricted the layers.
    pub fn about_little_saving(&self, decisions: &[Decision], kept: &Kept) -> Option<Message> {
        const MAX_UNQUANTIZED: f64 = 0.75;
        let share = kept.unwanted as f64 / self.source_size() as f64;
        let is_default = !self.request.obeys_recipe() && self.request.options.budget.is_none();
        (is_default && share > MAX_UNQUANTIZED && quantizations(decisions).next().is_some()).then(|| {
            let share = 100.0 * share;
            let budget_helps = decisions.iter().any(|layer| matches!(layer.reason, Reason::NeedsBudget));
            let advice = if budget_helps { " Set a budget to also quantize embeddings and convolutions." } else { "" };
            Code::MostlyUnquantized
                .message(format!("{share:.0}% of the model stays unquantized, so little memory is saved.{advice}"))
        })
    }

    /// Warns about selected layers whose shape the format does not support, if they make up at least 1% of the result.
    pub fn about_unsupported_shapes(&self, decisions: &[Decision], bytes_after: u64) -> Option<Message> {
        let is_unsupported = |layer: &&Decision| layer.weight.state.is_plain() && layer.reason.is_about_shape();
        let size =
            |layer: &Decision| self.request.table.info(layer.weight.key).map_or(0, |info| info.byte_len() as u64);
        let all = || decisions.iter().filter(is_unsupported);
        // The example is the largest layer that is itself at fault.
        let largest =
            all().rev().max_by_key(|layer| (!matches!(layer.reason, Reason::FusedWithKeptLayer), size(layer)))?;
        let bytes = all().map(size).fold(0, u64::saturating_add);
        (bytes >= bytes_after / 100).then(|| {
            Code::UnsupportedShape.message(format!(
                "The format does not support the shape of {} ({}), which stays unquantized. For example, '{}': {}.",
                text::count(all().count(), "layer"),
                text::size(bytes),
                largest.weight.key,
                largest.reason
            ))
        })
    }
}
