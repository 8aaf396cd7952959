//! What a plan does and why, for people and for programs.

use std::fmt;

use indexmap::IndexMap;
use serde::Serialize;

use crate::dialect::Dialect;
use crate::error::printable;
use crate::format::Format;
use crate::format::accuracy::Accuracy;
use crate::text;

/// The explanation of a plan.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The recipe's name.
    pub recipe: String,
    /// The prefix under which the model's keys lie.
    pub prefix: String,
    /// How the converted layers are named and packed.
    pub dialect: Dialect,
    /// The GPU that was planned for, such as "sm_120".
    pub target: Option<String>,
    /// The number of layers that are converted.
    pub converted: usize,
    /// The lowest and highest numbered block with a converted layer.
    pub blocks: Option<[usize; 2]>,
    /// How many layers stay because their width does not fit the format.
    pub kept_for_width: usize,
    /// The layers that stay because they are quantized already, by their layout.
    pub kept_quantized: Vec<KeptQuantized>,
    /// Whether `speed` comes from the option `measured`.
    #[serde(skip)]
    pub(crate) is_measured: bool,
    /// The size of all tensors before.
    pub bytes_before: u64,
    /// The size of all tensors after.
    pub bytes_after: u64,
    /// What the conversion gains on the target.
    pub speed: Option<Speed>,
    /// The error of the layers that have been quantized; none in a plan that has not run.
    pub error: Option<MeasuredError>,
    /// How far the profile reaches, if there is one.
    pub profile: Option<ProfileUse>,
    /// Why the plan is as it is.
    pub notes: Vec<String>,
    /// What may not be as the caller expects.
    pub warnings: Vec<String>,
    /// The `quantization_config` that an engine dialect's consumer needs.
    pub config: Option<serde_json::Value>,
    /// In an engine dialect: those of transformers, vLLM and SGLang that load the result.
    pub engines: Vec<String>,
    /// What the input's folder has, and the output lacks.
    pub left_out: Vec<LeftOut>,
    /// Where the encoding ran.
    pub work: Work,
    /// One row for each matrix.
    pub layers: Vec<LayerReport>,
}

/// The decision on one matrix.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LayerReport {
    /// Its key in the input.
    pub name: String,
    /// Its new format, or `None` if it stays as it is.
    pub format: Option<Format>,
    /// Why.
    pub reason: String,
    /// Once a profile has guided its rounding.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_error: Option<OutputError>,
}

/// The layers of one layout that only `requantize` would convert.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct KeptQuantized {
    /// The layout, in words.
    pub layout: String,
    /// The width of a code, if the layout is one of our formats.
    pub bits: Option<usize>,
    /// How many layers have it.
    pub layers: usize,
    /// Whether at least half of them are multiplied natively on the target, or in a format measured as faster.
    pub is_fast: bool,
}

/// The relative L2 error that a layer's output is expected to have on inputs like the profile's, from a few rows.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct OutputError {
    /// As it would be without the profile.
    pub plain: f32,
    /// As it is.
    pub guided: f32,
}

/// What a profile does in a plan.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ProfileUse {
    /// The number of layers whose rounding it guides.
    pub guided: usize,
    /// The number that are rounded plainly, because it lacks them.
    pub lacking: usize,
    /// The tokens that it has recorded for a typical guided layer; 0 if it does not say.
    pub tokens: u64,
}

/// A file or folder that is not carried over.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LeftOut {
    /// Its path in the input's folder.
    pub name: String,
    /// Why.
    pub reason: String,
}

/// The relative L2 error of the weights, from a few rows of each layer.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MeasuredError {
    /// The median over the layers.
    pub typical: f64,
    /// The largest.
    pub worst: f64,
    /// The key, in the input, of the layer that has it.
    pub worst_layer: String,
}

/// What was measured on one layer's rows.
#[derive(Clone, Debug)]
pub(crate) struct Sample {
    pub layer: std::sync::Arc<str>,
    pub accuracy: Accuracy,
    pub output_error: Option<OutputError>,
}

/// What a conversion gains on the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Speed {
    /// The target multiplies the result natively.
    Faster,
    /// The weights are decoded for each multiplication.
    OnlySmaller,
}

/// Where the encoding ran.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Work {
    /// The layers that the CPU encoded.
    pub cpu_layers: usize,
    /// The layers that a GPU encoded.
    pub gpu_layers: usize,
    /// The GPU failure after which the CPU took over.
    pub gpu_failure: Option<String>,
    #[serde(skip)]
    pub(crate) samples: Vec<Sample>,
}

impl Work {
    pub(crate) fn add(&mut self, more: Self) {
        self.cpu_layers += more.cpu_layers;
        self.gpu_layers += more.gpu_layers;
        self.gpu_failure = self.gpu_failure.take().or(more.gpu_failure);
        self.samples.extend(more.samples);
    }
}

impl Report {
    /// Adds what running the steps has shown.
    pub(crate) fn with_work(mut self, mut work: Work) -> Self {
        work.samples.sort_by(|a, b| b.accuracy.error.total_cmp(&a.accuracy.error));
        self.error = work.samples.first().map(|worst| MeasuredError {
            typical: work.samples[work.samples.len() / 2].accuracy.error,
            worst: worst.accuracy.error,
            worst_layer: worst.layer.to_string(),
        });
        let ruined = work.samples.iter().filter(|sample| sample.accuracy.is_ruined);
        let mut findings = text::Findings::default();
        findings
            .extend(ruined.map(|sample| ((&sample.layer, format!("{:.2}", sample.accuracy.error)), &*sample.layer)));
        let warnings = findings.lines(|(_, error), layer| {
            format!(
                "an outlier has ruined {layer}: its other values have an error of {error}. Exclude the layer, or choose \
                 a format with finer scales, such as mxfp8"
            )
        });
        self.warnings.splice(..0, warnings);
        let guided: IndexMap<_, _> =
            work.samples.iter().filter_map(|sample| Some((&*sample.layer, sample.output_error?))).collect();
        self.layers.iter_mut().for_each(|layer| layer.output_error = guided.get(layer.name.as_str()).copied());
        Self { work, ..self }
    }

    fn headline(&self) -> String {
        let mut formats: Vec<_> = self.layers.iter().filter_map(|layer| layer.format).collect();
        formats.sort();
        formats.dedup();
        let mut line = format!("Recipe {}: {}", self.recipe, text::count(self.converted, "layer"));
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
            line += &format!(" Quantized already, and converted only with requantize: {layers} ({layouts}).");
        }
        line
    }

    /// What happened, what it cost, and what to do about it.
    fn summary(&self) -> Vec<String> {
        let mut lines = vec![self.headline()];
        let target = self.target.as_deref().unwrap_or("a machine with no NVIDIA GPU");
        lines.extend(self.speed.map(|speed| match speed {
            _ if self.dialect == Dialect::Ggml => "Its speed is up to the engine that loads it.".to_owned(),
            Speed::Faster if self.is_measured && self.bytes_after >= self.bytes_before => {
                "Faster, as measured on this machine.".to_owned()
            }
            Speed::Faster if self.is_measured => "Smaller and faster, as measured on this machine.".to_owned(),
            Speed::OnlySmaller if self.is_measured => "Only smaller, not faster, on this machine.".to_owned(),
            Speed::Faster => format!("Smaller and faster: {target} multiplies it natively."),
            Speed::OnlySmaller => format!("Only smaller, not faster, on {target}."),
        }));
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
        lines.extend(typical(self.layers.iter()).map(|errors| format!("Expected output error: typically {errors}.")));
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
        let heading =
            (!layers.is_empty()).then(|| "  Expected output error, without the profile and with it".to_owned());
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
