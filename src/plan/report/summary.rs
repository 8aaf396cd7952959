//! The text of a report: the result first, then its speed, quality and warnings.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use indexmap::IndexMap;
use serde::Serialize;

use super::{ProfileUse, Report, SpeedBasis};
use crate::engine::Speed;
use crate::format::{Format, Quality};
use crate::support::error::printable;
use crate::support::message::Code;
use crate::support::text;

/// The first lines of a report's text, for a program that lays them out itself. Their wording may change.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct ReportSummary {
    /// The engine, the formats and the sizes; or why nothing was quantized.
    pub result: String,
    /// Whether the result runs faster.
    pub speed: Option<String>,
    /// How close the result is expected to be to the original.
    pub quality: Option<String>,
    /// What the profile has done, if there is one.
    pub calibration: Option<String>,
    /// What is not quantized, and why.
    pub unquantized: Option<String>,
}

impl Report {
    /// Writes the summary. It is called again whenever the fields that it describes have changed.
    pub(crate) fn summarize(&mut self) {
        let quantizes = self.expected_quality.is_some();
        self.summary = ReportSummary {
            result: self.result(),
            speed: self.speed.map(|speed| self.describe_speed(speed)),
            quality: self.expected_quality.map(|quality| self.describe_quality(quality)),
            calibration: self.profile.as_ref().filter(|_| quantizes).map(|it| self.describe_calibration(it)),
            unquantized: self.describe_unquantized().filter(|_| quantizes),
        };
    }

    /// Returns the number of layers that get each format.
    fn layers_by_format(&self) -> BTreeMap<Format, usize> {
        let mut counts = BTreeMap::new();
        self.layers.iter().filter_map(|layer| layer.format).for_each(|format| *counts.entry(format).or_default() += 1);
        counts
    }

    /// Returns the largest typical error of the formats that layers get.
    pub(super) fn usual_error(&self) -> f64 {
        self.layers_by_format().keys().map(|format| format.traits().typical_error).fold(0.0, f64::max)
    }

    /// Returns the index of the note that explains why no layer is converted.
    fn cause_of_no_change(&self) -> Option<usize> {
        let causes = [Code::WithinBudget, Code::NoFormat, Code::ScalesIgnored, Code::NothingToConvert];
        let place_of = |cause| self.note_codes.iter().position(|&code| code == cause);
        causes.into_iter().find_map(place_of).filter(|_| self.converted == 0)
    }

    fn result(&self) -> String {
        let (engine, before, after) = (&self.engine_title, text::size(self.bytes_before), text::size(self.bytes_after));
        let has_run = self.work.cpu_layers + self.work.gpu_layers > 0;
        let mut line = if self.converted == 0 {
            let size = if self.bytes_before == self.bytes_after { before } else { format!("{before} -> {after}") };
            let cause = self.cause_of_no_change().map_or("The tensors keep their dtypes.", |place| &self.notes[place]);
            let was_quantized = self.has_decoded_layers
                || !self.kept_quantized.is_empty()
                || self.layers.iter().any(|layer| layer.source_format.is_some());
            format!("{} ({size}, for {engine}). {cause}", if was_quantized { "Not converted" } else { "Not quantized" })
        } else {
            let mut counts = Vec::from_iter(self.layers_by_format());
            counts.sort_by_key(|&(_, count)| Reverse(count));
            let verb = match (counts.iter().any(|(format, _)| format.is_float()), has_run) {
                (true, true) => "Converted",
                (true, false) => "Would convert",
                (false, true) => "Quantized",
                (false, false) => "Would quantize",
            };
            let part = |(index, &(format, count)): (usize, &(Format, usize))| {
                format!("{} to {format}", if index == 0 { text::count(count, "layer") } else { count.to_string() })
            };
            let layers = text::list_with_and(counts.iter().enumerate().map(part));
            let share = 100.0 * self.bytes_after as f64 / self.bytes_before.max(1) as f64;
            format!("{verb} {layers}, for {engine}: {before} -> {after} ({share:.0}%).")
        };
        if !self.kept_quantized.is_empty() {
            let layers = text::count(self.kept_quantized.iter().map(|kept| kept.layers).sum(), "layer");
            let layouts = text::list(self.kept_quantized.iter().take(3).map(|kept| &kept.layout));
            line += &format!(" The input has {layers} already quantized ({layouts}).");
            if self.layers.iter().any(|layer| layer.code == "already-quantized") {
                line += " To change their format, set requantize.";
            }
        }
        line
    }

    fn describe_speed(&self, speed: Speed) -> String {
        const HOW: &str = "One test layer was timed on this machine.";
        let factor = |factor: f64| format!("{factor:.*}x", usize::from(factor < 10.0));
        match (self.speed_basis, speed, self.speedup, &self.target) {
            (SpeedBasis::Unknown, ..) => "Not estimated, because it depends on the engine's back end.".to_owned(),
            (_, Speed::Faster, Some(speedup), _) => {
                format!("The quantized layers run about {} faster. {HOW}", factor(speedup))
            }
            (_, _, Some(speedup @ 0.001..0.9), _) => {
                let advice = self.faster_format.map(|format| format!(" The format {format} would be faster here."));
                format!(
                    "The quantized layers run about {} slower. {HOW}{}",
                    factor(1.0 / speedup),
                    advice.unwrap_or_default()
                )
            }
            (_, _, Some(_), _) => format!("About the same as before, so this only saves memory. {HOW}"),
            (SpeedBasis::Measured, Speed::Faster, ..) => format!("Faster. {HOW}"),
            (SpeedBasis::Measured, ..) => "No faster on this machine; it only saves memory.".to_owned(),
            (_, Speed::Faster, _, Some(target)) => format!("Expected to be faster: {target} has kernels for it."),
            (_, _, _, Some(target)) => format!("No faster on {target}; it only saves memory."),
            (_, _, _, None) => {
                "Unknown without an NVIDIA GPU. Set target to the GPU that will run the model.".to_owned()
            }
        }
    }

    fn describe_quality(&self, quality: Quality) -> String {
        let was_quantized = self.layers.iter().any(|layer| layer.format.is_some() && layer.source_format.is_some());
        let reference = if self.has_decoded_layers { "the quantized input's" } else { "the original's" };
        let mut line = format!("Rated {quality}: the output should be {} {reference}.", quality.comparison());
        if let Some(error) = &self.error {
            let formats = self.layers_by_format().into_keys().filter(|format| !format.is_float());
            let widths: BTreeSet<_> = formats.map(Format::bits).collect();
            let judgement = if error.typical <= 2.0 * self.usual_error() { "normal" } else { "more than usual" };
            line += &format!(
                " The weights differ {}by {}, which is {judgement} for {}.",
                if was_quantized { "from the quantized input " } else { "" },
                text::percent(error.typical),
                if widths.len() == 1 { format!("{} bits", text::list(widths)) } else { "these formats".to_owned() }
            );
        }
        if matches!(quality, Quality::Reduced | Quality::Low) && self.profile.is_none() && !was_quantized {
            line += " Calibrating with a profile would improve it.";
        }
        line
    }

    fn describe_calibration(
        &self,
        &ProfileUse { guided: calibrated, lacking, smoothed, tokens }: &ProfileUse,
    ) -> String {
        let layers = match (calibrated, lacking) {
            (0, _) => return "None, because the profile has no data for these layers.".to_owned(),
            (2.., 0) => format!("All {calibrated} layers"),
            _ => format!("{calibrated} of {}", text::count(calibrated + lacking, "layer")),
        };
        let mut line =
            if tokens == 0 { format!("{layers}.") } else { format!("{layers}, from {tokens} recorded tokens.") };
        if smoothed > 0 {
            line += &format!(" Smoothing is used in {}.", text::count(smoothed, "layer"));
        }
        let errors = || self.layers.iter().filter_map(|layer| layer.output_error);
        let (plain, calibrated) = (median(errors().map(|it| it.plain)), median(errors().map(|it| it.guided)));
        if let Some((plain, calibrated)) = plain.zip(calibrated) {
            let (plain, calibrated) = (text::percent(plain.into()), text::percent(calibrated.into()));
            line +=
                &format!(" On the recorded inputs, a typical layer's output error goes from {plain} to {calibrated}.");
        }
        line
    }

    /// The largest causes. One that accounts for under 1% of the result is not worth the reader's time.
    fn describe_unquantized(&self) -> Option<String> {
        let notable = self.kept_by_cause.iter().filter(|(_, bytes)| *bytes > self.bytes_after / 100).take(3);
        let causes: Vec<_> = notable.map(|(cause, bytes)| format!("{} in {cause}", text::size(*bytes))).collect();
        (!causes.is_empty()).then(|| format!("{}.", causes.join("; ")))
    }

    fn lines(&self) -> Vec<String> {
        let ReportSummary { result, speed, quality, calibration, unquantized } = &self.summary;
        let labelled =
            [("Speed", speed), ("Quality", quality), ("Calibrated", calibration), ("Not quantized", unquantized)];
        let mut lines = vec![result.clone()];
        lines.extend(labelled.iter().filter_map(|(label, line)| Some(format!("{label}: {}", line.as_ref()?))));
        lines.extend(self.warnings.iter().map(|warning| format!("Warning: {warning}")));
        // The first line has the cause, and the rest of the plan's notes would only repeat it.
        let is_repeated = |place: usize| {
            self.cause_of_no_change()
                .is_some_and(|cause| cause == place || self.note_codes[place] == Code::NothingToConvert)
        };
        let notes = self.notes.iter().enumerate().filter(|&(place, _)| !is_repeated(place));
        lines.extend(notes.map(|(_, note)| format!("Note: {note}")));
        lines.extend(self.files_left_out());
        if self.work.gpu_layers > 0 {
            let (on_gpu, on_cpu) = (text::count(self.work.gpu_layers, "layer"), self.work.cpu_layers);
            lines.push(format!("Note: The GPU converted {on_gpu}, and the CPU {on_cpu}."));
        }
        lines.extend(
            self.work.gpu_failure.iter().map(|cause| format!("Note: The GPU failed, so the CPU took over: {cause}")),
        );
        lines
    }

    fn files_left_out(&self) -> Vec<String> {
        const MAX_NAMES: usize = 20;
        let mut by_reason: IndexMap<&str, Vec<&str>> = IndexMap::new();
        self.left_out.iter().for_each(|file| by_reason.entry(&file.reason).or_default().push(&file.name));
        let line = |(reason, names): (&str, Vec<&str>)| {
            let more = (names.len() > MAX_NAMES).then(|| format!(" and {} more", names.len() - MAX_NAMES));
            format!(
                "Not copied, because {reason}: {}{}",
                text::list(names.iter().take(MAX_NAMES)),
                more.unwrap_or_default()
            )
        };
        by_reason.into_iter().map(line).collect()
    }
}

/// A few lines. The alternate form, `{:#}`, adds the lists of layers after a blank line.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let details = f.alternate().then(|| self.details()).into_iter().flatten();
        let parts = [self.lines()].into_iter().chain(details).filter(|lines| !lines.is_empty());
        let paragraphs = parts.map(|lines| lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n"));
        f.write_str(&paragraphs.collect::<Vec<_>>().join("\n\n"))
    }
}

fn median(values: impl Iterator<Item = f32>) -> Option<f32> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f32::total_cmp);
    values.get(values.len() / 2).copied()
}
