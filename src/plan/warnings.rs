//! The warnings about the planner's own choices.

use super::budget::Fit;
use super::candidates::Candidates;
use super::planner::Planner;
use crate::engine::{Decision, Reason, quantizations};
use crate::format::Format;
use crate::support::message::{Code, Message};
use crate::support::text;

impl Planner<'_> {
    /// By how much the smallest plan misses the budget, and what would go further.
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
        let narrowest = quantizations(decisions).next().and(candidates.widths.last()).map(|formats| formats[0]);
        if narrowest.is_some() && self.engine.names().len() > 1 && !self.engine.mixes_formats() {
            advice.push("name the one engine that will load it");
        }
        if narrowest.is_some_and(|format| format.bits() > 4)
            && request.options.format.is_some()
            && self.engine.formats(&[]).iter().any(|it| it.bits() == 4)
        {
            advice.push("leave the format to auto");
        }
        if narrowest == Some(Format::W4a8) && request.allows(Format::Int4Convrot) {
            advice.push("ask for int4-convrot, which is a tenth smaller than w4a8 and far less accurate");
        }
        if narrowest.is_some_and(|format| format.bits() > 3) && request.lists(Format::W3a8) {
            advice.push("ask for w3a8, at twice the error of w4a8");
        }
        Some(Code::OverBudget.message(format!(
            "nothing fits the budget of {}. This is the smallest plan, and at {} ({smallest} bytes) it misses by {}{}",
            text::size(budget),
            text::size(smallest),
            text::size(smallest - budget),
            if advice.is_empty() { String::new() } else { format!(". To go further, {}", advice.join(", or ")) }
        )))
    }

    /// The layers that have another format, or none, because the first would have ruined them.
    pub fn about_inaccurate_layers(&self, decisions: &[Decision]) -> Option<Message> {
        let layers = text::name_layers(
            decisions.iter().map(|layer| layer.weight.key).filter(|key| self.history.was_ruined(key)),
        )?;
        Some(Code::Inaccurate.message(format!(
            "the planned format would have ruined {layers}, because of an outlier or values that are too small. Such a \
             layer gets another format or is left as it is, so the result may be larger than planned"
        )))
    }

    /// How much the recipe wanted and the format could not take.
    pub fn about_misfits(&self, decisions: &[Decision]) -> Option<Message> {
        let misfits = |layer: &&Decision| layer.weight.state.is_plain() && layer.reason.is_about_shape();
        let size =
            |layer: &Decision| self.request.table.info(layer.weight.key).map_or(0, |info| info.byte_len() as u64);
        let all = || decisions.iter().filter(misfits);
        // The example is the largest layer that is itself at fault.
        let largest =
            all().rev().max_by_key(|layer| (!matches!(layer.reason, Reason::FusedWithMisfit), size(layer)))?;
        let is_f32 = self.request.table.info(largest.weight.key)?.dtype() == safetensors::Dtype::F32;
        Some(Code::UnsupportedShape.message(format!(
            "{} in {} stayed in {} bits, because the format does not fit. For '{}', {}",
            text::size(all().map(size).fold(0, u64::saturating_add)),
            text::count(all().count(), "layer"),
            if is_f32 { 32 } else { 16 },
            largest.weight.key,
            largest.reason
        )))
    }
}
