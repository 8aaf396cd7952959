//! Turns the decisions on layers into a report.

use super::Planner;
use super::select::Candidate;
use crate::report::{LayerReport, Report, Speed, Work};
use crate::{Dialect, Format, dialect, text};

impl Planner<'_> {
    /// The part of the report that follows from the layers alone.
    pub(super) fn report(&self, candidates: Vec<Candidate>) -> Report {
        let converted = || candidates.iter().filter_map(|layer| Some((layer, layer.taken.as_ref()?, layer.format?)));
        let quantized = || converted().filter(|(.., format)| !format.is_float());
        let blocks = || converted().filter_map(|(_, taken, _)| Some(taken.block?.0));
        let is_faster = !self.gains_memory_only()
            && self.dialect != Dialect::Ggml
            && quantized()
                .any(|(layer, taken, format)| self.is_native(format) && !self.is_full_precision(layer, taken, format));
        Report {
            recipe: self.model.recipe.name.clone(),
            prefix: self.model.prefix.clone(),
            dialect: self.dialect,
            target: self.machine.sm.map(|sm| sm.to_string()),
            converted: converted().count(),
            blocks: blocks().min().zip(blocks().max()).map(Into::into),
            kept_for_width: 0,
            bytes_before: self.table.byte_len(),
            bytes_after: 0,
            speed: quantized().next().map(|_| if is_faster { Speed::Faster } else { Speed::OnlySmaller }),
            notes: Vec::new(),
            warnings: Vec::new(),
            config: self.config(&candidates),
            work: Work::default(),
            layers: candidates
                .into_iter()
                .map(|layer| LayerReport { name: layer.key.to_owned(), format: layer.format, reason: layer.reason })
                .collect(),
        }
    }

    /// The engine's config for the result, whether its layers are converted now or were before.
    fn config(&self, candidates: &[Candidate]) -> Option<serde_json::Value> {
        let final_format = |layer: &Candidate| {
            let earlier = || layer.quantized.filter(|earlier| earlier.dialect == Some(self.dialect))?.format();
            layer.format.or_else(earlier).filter(|format| !format.is_float())
        };
        let format = candidates.iter().find_map(final_format).filter(|_| self.dialect.has_config())?;
        let is_float = |layer: &&Candidate| layer.format.map_or(layer.quantized.is_none(), Format::is_float);
        let mut ignore: Vec<_> =
            candidates.iter().filter(is_float).filter_map(|layer| layer.new_key.strip_suffix(".weight")).collect();
        // A tied head is a linear layer to the engine, though the file does not hold it.
        if candidates.iter().all(|layer| layer.new_key != "lm_head.weight") {
            ignore.push("lm_head");
        }
        Some(dialect::config(self.dialect, format, &ignore))
    }
}

/// Sums up why no layer is converted, by the commonest reasons.
pub(super) fn nothing_to_convert(candidates: &[Candidate]) -> String {
    let mut counts: indexmap::IndexMap<&str, usize> = indexmap::IndexMap::new();
    candidates.iter().for_each(|layer| *counts.entry(&layer.reason).or_default() += 1);
    counts.sort_by(|_, a, _, b| b.cmp(a));
    let reasons: Vec<_> =
        counts.iter().take(4).map(|(reason, &count)| format!("{}: {reason}", text::count(count, "layer"))).collect();
    format!(
        "there is nothing to convert ({})",
        if reasons.is_empty() { "no matrix was found".to_owned() } else { reasons.join("; ") }
    )
}
