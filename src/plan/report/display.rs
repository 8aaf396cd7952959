//! The report in words. The verdict comes first, and the layers last.

use std::fmt;

use indexmap::IndexMap;

use super::{LayerReport, MeasuredError, OutputError, ProfileUse, Report, SpeedBasis};
use crate::engine::Speed;
use crate::support::error::printable;
use crate::support::text;

impl Report {
    fn headline(&self) -> String {
        let mut formats: Vec<_> = self.layers.iter().filter_map(|layer| layer.format).collect();
        formats.sort();
        formats.dedup();
        let mut line =
            format!("For {}, with recipe {}: {}", self.engine_title, self.recipe, text::count(self.converted, "layer"));
        if !formats.is_empty() {
            line += &format!(" to {}", text::list(formats));
        }
        if let Some([first, last]) = self.blocks {
            line += &format!(", in blocks {first} to {last}");
        }
        line += &format!("; {} -> {}.", text::size(self.bytes_before), text::size(self.bytes_after));
        if !self.kept_quantized.is_empty() {
            let layers = text::count(self.kept_quantized.iter().map(|kept| kept.layers).sum(), "layer");
            let layouts = text::list(self.kept_quantized.iter().take(3).map(|kept| &kept.layout));
            let has_other_format = self.layers.iter().any(|layer| layer.code == "already-quantized");
            let advice = if has_other_format { " Set requantize to convert those in another format." } else { "" };
            line += &format!(" Quantized already: {layers} ({layouts}).{advice}");
        }
        line
    }

    fn verdict(&self, speed: Speed) -> String {
        if self.speed_basis == SpeedBasis::Unknown {
            return "Its speed is up to the engine that loads it.".to_owned();
        }
        let gain = match (speed, self.bytes_after < self.bytes_before) {
            (Speed::Faster, true) => "Smaller and faster",
            (Speed::Faster, false) => "Faster",
            (Speed::OnlySmaller, true) => "Only smaller, not faster",
            (Speed::OnlySmaller, false) => "Neither smaller nor faster",
        };
        let target = self.target.as_deref().unwrap_or("a machine with no NVIDIA GPU");
        match (speed, self.speed_basis == SpeedBasis::Measured) {
            (Speed::Faster, true) => format!("{gain}, as measured on this machine."),
            (Speed::Faster, false) => format!("{gain}: {target} multiplies it natively."),
            (Speed::OnlySmaller, true) => format!("{gain}, on this machine."),
            (Speed::OnlySmaller, false) => format!("{gain}, on {target}."),
        }
    }

    /// What happened, what it cost, and what to do about it.
    fn summary(&self) -> Vec<String> {
        let mut lines = vec![self.headline()];
        lines.extend(self.speed.map(|speed| self.verdict(speed)));
        lines.extend(self.warnings.iter().map(|warning| format!("Warning: {warning}")));
        lines.extend(self.error.iter().map(|MeasuredError { typical, worst, worst_layer }| {
            format!("Weight error, from sampled rows: typically {typical:.4}; at worst {worst:.4}, in {worst_layer}.")
        }));
        lines.extend(self.profile.iter().map(|ProfileUse { guided, lacking, tokens }| {
            let layers = text::count(*guided, "layer");
            match guided {
                0 => format!("The profile guides no layer, and lacks {lacking}."),
                _ if *tokens == 0 => format!("The profile guides {layers} on the CPU, and lacks {lacking}."),
                _ => format!("The profile, of {tokens} tokens, guides {layers} on the CPU, and lacks {lacking}."),
            }
        }));
        lines.extend(
            typical(self.layers.iter())
                .map(|errors| format!("Expected output error on the recorded inputs: typically {errors}.")),
        );
        lines.extend(self.notes.iter().map(|note| format!("Note: {note}")));
        lines.extend(self.lines_on_left_out());
        if self.work.gpu_layers > 0 {
            lines.push(format!("Encoded {} on the GPU and {} on the CPU.", self.work.gpu_layers, self.work.cpu_layers));
        }
        lines.extend(
            self.work.gpu_failure.iter().map(|cause| format!("Note: the GPU failed, so the CPU took over: {cause}")),
        );
        lines
    }

    fn lines_on_left_out(&self) -> Vec<String> {
        const MOST_NAMES: usize = 20;
        let mut by_reason: IndexMap<&str, Vec<&str>> = IndexMap::new();
        self.left_out.iter().for_each(|file| by_reason.entry(&file.reason).or_default().push(&file.name));
        let line = |(reason, names): (&str, Vec<&str>)| {
            let more = (names.len() > MOST_NAMES).then(|| format!(" and {} more", names.len() - MOST_NAMES));
            format!(
                "Left out, since {reason}: {}{}",
                text::list(names.iter().take(MOST_NAMES)),
                more.unwrap_or_default()
            )
        };
        by_reason.into_iter().map(line).collect()
    }

    /// Each guided layer's expected errors, the largest first.
    fn output_errors(&self) -> Vec<String> {
        let mut layers: Vec<_> =
            self.layers.iter().filter_map(|layer| Some((layer.output_error?, &layer.name))).collect();
        layers.sort_by(|a, b| b.0.guided.total_cmp(&a.0.guided));
        let heading = (!layers.is_empty())
            .then(|| "  Expected output error on the recorded inputs, without the profile and with it".to_owned());
        let row = |(OutputError { plain, guided }, name)| format!("      {plain:.4}  {guided:.4}  {name}");
        heading.into_iter().chain(layers.into_iter().map(row)).collect()
    }

    /// The layers, by what becomes of them and why.
    fn layer_lists(&self) -> Vec<String> {
        let mut decisions: IndexMap<_, Vec<&str>> = IndexMap::new();
        for layer in &self.layers {
            decisions.entry((layer.format, layer.reason.as_str())).or_default().push(&layer.name);
        }
        decisions.sort_by(|a, _, b, _| a.0.is_none().cmp(&b.0.is_none()));
        let mut lines = Vec::new();
        for ((format, reason), names) in decisions {
            let outcome = format.map_or("kept".to_owned(), |format| format!("to {format}"));
            lines.push(format!("  {} {outcome}: {reason}", names.len()));
            lines.extend(abbreviate(&names).into_iter().map(|name| format!("      {name}")));
        }
        lines
    }
}

/// The summary, a blank line, and the layers.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts =
            [self.summary(), self.layer_lists(), self.output_errors()].into_iter().filter(|lines| !lines.is_empty());
        let paragraphs = parts.map(|lines| lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n"));
        f.write_str(&paragraphs.collect::<Vec<_>>().join("\n\n"))
    }
}

/// The medians of the guided layers' expected errors.
fn typical<'l>(layers: impl Iterator<Item = &'l LayerReport>) -> Option<String> {
    let errors: Vec<_> = layers.filter_map(|layer| layer.output_error).collect();
    let median = |pick: fn(&OutputError) -> f32| {
        let mut values: Vec<_> = errors.iter().map(pick).collect();
        values.sort_by(f32::total_cmp);
        values.get(values.len() / 2).copied()
    };
    Some(format!("{:.4}, and {:.4} without the profile", median(|error| error.guided)?, median(|error| error.plain)?))
}

/// Merges names that differ in their block number: `blocks.{0-1,47-49}.mlp.fc1.weight`.
fn abbreviate(names: &[&str]) -> Vec<String> {
    const MOST_LINES: usize = 40;
    let mut families: IndexMap<_, Vec<usize>> = IndexMap::new();
    for &name in names {
        match text::split_block(name) {
            Some((stack, number, rest)) => families.entry((stack, rest)).or_default().push(number),
            None => drop(families.entry((name, "")).or_default()),
        }
    }
    let more = families.len().checked_sub(MOST_LINES + 1).map(|more| format!("... and {} more", more + 1));
    let line = |((stack, rest), mut numbers): ((&str, &str), Vec<usize>)| {
        numbers.sort_unstable();
        let span = |run: &[usize]| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => text::list(run),
        };
        let spans = numbers.chunk_by(|a, b| a + 1 == *b).map(span).collect::<Vec<_>>().join(",");
        if numbers.len() > 1 { format!("{stack}{{{spans}}}{rest}") } else { format!("{stack}{spans}{rest}") }
    };
    families.into_iter().take(MOST_LINES).map(line).chain(more).collect()
}
