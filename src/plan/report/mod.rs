//! The report of what a plan does and why, for people and for programs.

mod details;
mod summary;

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::Serialize;

use crate::engine::Speed;
use crate::format::accuracy::Accuracy;
use crate::format::{Format, Quality};
use crate::model::dialect::Dialect;
use crate::support::message::{self, Code, Message};
use crate::support::text;
pub use summary::ReportSummary;

/// The explanation of a plan.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The sentences that the report's text starts with.
    pub summary: ReportSummary,
    /// The engine that the result is for, as written in the `engine` option. If none was set, this may be a
    /// comma-separated list.
    pub engine: String,
    #[serde(skip)]
    pub(crate) engine_title: String,
    /// The recipe's name.
    pub recipe: String,
    /// The common prefix of the model's keys.
    pub prefix: String,
    /// How the converted layers are named and packed.
    pub dialect: Dialect,
    /// The GPU that was planned for, such as "sm_120".
    pub target: Option<String>,
    /// The number of layers that are converted.
    pub converted: usize,
    /// The lowest and highest numbered block with a converted layer.
    pub blocks: Option<[usize; 2]>,
    /// The unquantized bytes, by reason code.
    pub kept: BTreeMap<&'static str, u64>,
    /// The same bytes by a description of the cause, largest first.
    #[serde(skip)]
    pub(crate) kept_by_cause: Vec<(&'static str, u64)>,
    /// The number of layers that are skipped because the format does not support their width.
    pub kept_for_width: usize,
    /// The layers that are skipped because they are already quantized, by layout.
    pub kept_quantized: Vec<KeptQuantized>,
    #[serde(skip)]
    pub(crate) speed_basis: SpeedBasis,
    /// The size of all tensors before.
    pub bytes_before: u64,
    /// The size of all tensors after.
    pub bytes_after: u64,
    /// What the conversion gains on the target.
    pub speed: Option<Speed>,
    /// How many times as fast the quantized layers are expected to run, if the option `measured` shows that.
    pub speedup: Option<f64>,
    /// If the result is slower than the input: a format of the same bit width that was measured as at least twice as fast.
    pub faster_format: Option<Format>,
    #[serde(skip)]
    pub(crate) expected_error: Option<f64>,
    /// Whether the caller has dequantized layers, so that their error in the input is unknown.
    #[serde(skip)]
    pub(crate) has_decoded_layers: bool,
    /// The quality to expect from the formats that were chosen; none if no layer is quantized.
    pub expected_quality: Option<Quality>,
    /// The error of the layers that have been quantized; none in a plan that has not run.
    pub error: Option<MeasuredError>,
    /// How many layers the profile covers, if there is one.
    pub profile: Option<ProfileUse>,
    /// Notes that explain the plan.
    pub notes: Vec<String>,
    /// The code of each note, in the same order.
    pub note_codes: Vec<Code>,
    /// Warnings about anything that may not be as the caller expects.
    pub warnings: Vec<String>,
    /// The code of each warning, in the same order.
    pub warning_codes: Vec<Code>,
    /// The `quantization_config` that a serving engine needs.
    pub config: Option<serde_json::Value>,
    /// The serving engines that load the result.
    pub engines: Vec<String>,
    /// The files in the input folder that are not copied to the output.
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
    /// The tensor's key in the input.
    pub name: String,
    /// The new format, or `None` if the tensor is unchanged.
    pub format: Option<Format>,
    /// The format in the input, if the tensor is already quantized in one of loadquant's formats.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_format: Option<Format>,
    /// Whether the input's marker leaves the layer's activations unquantized.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub source_is_full_precision: bool,
    /// The reason for the decision, in words.
    pub reason: String,
    /// The reason's stable code, such as "unsupported-shape".
    pub code: &'static str,
    /// For the codes "fallback", "forced" and "unreadable-layout": the code of the reason behind it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<&'static str>,
    /// The expected output error, once the layer has been quantized with calibrated rounding.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_error: Option<OutputError>,
}

/// The layers of one layout that are skipped because they are already quantized.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct KeptQuantized {
    /// The layout, in words.
    pub layout: String,
    /// The bits per value, if the layout is one of loadquant's formats.
    pub bits: Option<usize>,
    /// How many layers have it.
    pub layers: usize,
    /// Whether at least half of them are multiplied natively on the target, or in a format measured as faster.
    pub is_fast: bool,
}

/// The expected relative L2 error of a layer's output on inputs like the profile's, estimated from a few rows.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct OutputError {
    /// The error without calibration.
    pub plain: f32,
    /// The error with calibration.
    pub guided: f32,
}

/// How a plan uses the calibration profile.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ProfileUse {
    /// The number of layers with calibrated rounding.
    pub guided: usize,
    /// The number of layers that are not calibrated, because the profile has no data for them.
    pub lacking: usize,
    /// The number of layers that have smoothing factors.
    pub smoothed: usize,
    /// The number of tokens recorded for a typical calibrated layer, or 0 if the profile does not say.
    pub tokens: u64,
}

/// A file or folder that is not copied to the output.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LeftOut {
    /// Its path in the input's folder.
    pub name: String,
    /// Why it is not copied.
    pub reason: String,
}

/// The relative L2 error of the weights, from a few rows of each layer.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MeasuredError {
    /// The median over the layers.
    pub typical: f64,
    /// The largest error of any layer.
    pub worst: f64,
    /// The input key of the layer with the largest error.
    pub worst_layer: String,
}

/// What was measured on one layer's rows.
#[derive(Clone, Debug)]
pub(crate) struct Sample {
    pub layer: std::sync::Arc<str>,
    pub accuracy: Accuracy,
    pub output_error: Option<OutputError>,
}

/// The information on which a report's `speed` is based.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SpeedBasis {
    Target,
    Measured,
    Unknown,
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
    pub(crate) fn insert_warnings(&mut self, index: usize, warnings: impl IntoIterator<Item = Message>) {
        let (codes, texts) = message::split(warnings);
        self.warning_codes.splice(index..index, codes);
        self.warnings.splice(index..index, texts);
    }

    /// Adds the measurements from running the steps.
    pub(crate) fn with_work(mut self, mut work: Work) -> Self {
        work.samples.sort_by(|a, b| b.accuracy.error.total_cmp(&a.accuracy.error));
        self.error = work.samples.first().map(|worst| MeasuredError {
            typical: work.samples[work.samples.len() / 2].accuracy.error,
            worst: worst.accuracy.error,
            worst_layer: worst.layer.to_string(),
        });
        let inaccurate = work.samples.iter().filter(|sample| sample.accuracy.is_inaccurate);
        let mut findings = text::Findings::default();
        findings.extend(
            inaccurate.map(|sample| ((&sample.layer, format!("{:.2}", sample.accuracy.error)), &*sample.layer)),
        );
        let warnings = findings.lines(|(_, error), layer| {
            Code::Outlier.message(format!(
                "The relative error of {layer} is {error}, because of an outlier or very small values. It was \
                 quantized anyway because allow_inaccurate is set."
            ))
        });
        self.insert_warnings(0, warnings);
        // The quality was rated from the formats' typical errors. A measured error that is far larger overrides that.
        if let (Some(expected), Some(error)) = (self.expected_error, &self.error) {
            let has_inaccurate_layer = work.samples.iter().any(|sample| sample.accuracy.is_inaccurate);
            if has_inaccurate_layer {
                self.expected_quality = Some(Quality::Low);
            } else if error.typical > 2.0 * self.usual_error() {
                self.expected_quality = Some(Quality::of_error(expected.max(error.typical)));
            }
        }
        let errors: IndexMap<_, _> =
            work.samples.iter().filter_map(|sample| Some((&*sample.layer, sample.output_error?))).collect();
        self.layers.iter_mut().for_each(|layer| layer.output_error = errors.get(layer.name.as_str()).copied());
        self.work = work;
        self.summarize();
        self
    }
}
