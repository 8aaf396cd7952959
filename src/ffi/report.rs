//! Reports, and the calls that only return information.

use std::ffi::{CString, c_char};
use std::fmt::Display;

use once_cell::sync::OnceCell;
use serde::Serialize;

use super::*;
use crate::plan::report::Report;

/// The result of a call, as text for people and as JSON for programs.
pub struct lq_report {
    answer: Box<dyn Answer>,
    converted: usize,
    text: OnceCell<CString>,
    details: OnceCell<CString>,
    json: OnceCell<CString>,
}

pub(super) trait Answer: Display + Send + Sync {
    fn json(&self) -> String;
}

impl<T: Display + Serialize + Send + Sync> Answer for T {
    fn json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

impl lq_report {
    pub(super) fn new(answer: impl Answer + 'static) -> Self {
        Self {
            answer: Box::new(answer),
            converted: 0,
            text: OnceCell::new(),
            details: OnceCell::new(),
            json: OnceCell::new(),
        }
    }

    pub(super) fn of_plan(report: Report) -> Self {
        Self { converted: report.converted, ..Self::new(report) }
    }
}

/// The report for people: a few lines on the result, its speed and quality, and any warnings. Never null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_report_text(report: *const lq_report) -> *const c_char {
    // SAFETY: it is null or a live report.
    let report = unsafe { report.as_ref() };
    guard_or(c"".as_ptr(), || report.map(|it| it.text.get_or_init(|| c_string(&it.answer.to_string())).as_ptr()))
}

/// The text of `lq_report_text`, followed by what happened to each layer and why. Never null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_report_details(report: *const lq_report) -> *const c_char {
    // SAFETY: it is null or a live report.
    let report = unsafe { report.as_ref() };
    let details = |it: &lq_report| it.details.get_or_init(|| c_string(&format!("{:#}", it.answer))).as_ptr();
    guard_or(c"".as_ptr(), || report.map(details))
}

/// The report as JSON. Never null. Later releases may add keys.
///
/// A plan's report has these keys, among others:
/// - "engine", "recipe", "converted", "bytes_before", "bytes_after".
/// - "summary": the first lines of the text, as {"result", "speed", "quality", "calibration", "unquantized"}.
/// - "warnings" and "notes". Show the warnings to your user, because they say what may not load or compute as expected.
///   The texts may change between releases, so programs should read "warning_codes", "note_codes" and "code".
/// - "layers": {"name", "format", "reason", "code"} for each matrix. "format" is null if the matrix is unchanged.
/// - "faster_format": if the result is slower, a format of the same bit width that is at least twice as fast.
/// - "expected_quality": "near-lossless", "high", "medium", "reduced" or "low".
/// - "speedup": how many times as fast the quantized layers run, if the option `measured` is set.
/// - "kept": the unquantized bytes, by reason code.
/// - "kept_quantized": {"layout", "bits", "layers", "is_fast"} for each layout of the layers that are skipped because
///   they are already quantized.
/// - "error": the relative L2 error of the converted layers, as {"typical", "worst", "worst_layer"}.
/// - "profile": the number of calibrated ("guided"), uncalibrated ("lacking") and "smoothed" layers, and of recorded
///   "tokens". Each calibrated layer has an "output_error": its expected error without ("plain") and with ("guided")
///   calibration.
/// - "config" and "engines": for a serving engine, the quantization_config and the engines that can load the result.
/// - "left_out": after `lq_convert_file`, {"name", "reason"} for each input file that was not copied to the output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_report_json(report: *const lq_report) -> *const c_char {
    // SAFETY: it is null or a live report.
    let report = unsafe { report.as_ref() };
    guard_or(c"null".as_ptr(), || report.map(|it| it.json.get_or_init(|| c_string(&it.answer.json())).as_ptr()))
}

/// The number of layers that were, or would be, converted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_report_converted(report: *const lq_report) -> usize {
    // SAFETY: it is null or a live report.
    unsafe { report.as_ref() }.map_or(0, |report| report.converted)
}

/// Frees a report.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_report_free(report: *mut lq_report) {
    // SAFETY: it is null, or came from this library and is freed once.
    unsafe { free(report) }
}

/// Lists the GPUs without creating a CUDA context. The JSON is {"gpus": [{"ordinal", "name", "sm", "memory",
/// "native"}], "driver", "reason"}. A missing or failing driver is not an error: the list is empty, and "reason" says
/// why.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_probe(report: *mut *mut lq_report, error: *mut *mut lq_error) -> lq_status {
    // SAFETY: the header's conventions cover both pointers.
    unsafe { guard_new(report, "report", error, || Ok(lq_report::new(crate::kernels::cuda::probe()))) }
}

/// Lists the formats as [{"name", "aliases", "bits", "is_float", "size", "typical_error", "quality", "width_multiple",
/// "dialects", "marker", "automatic"}]. "size" is relative to BF16, and "typical_error" is the relative L2 error of trained weights.
/// "marker" is the format's name in ComfyUI, or null. "automatic" says whether `auto` or a budget may choose it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_formats(report: *mut *mut lq_report, error: *mut *mut lq_error) -> lq_status {
    // SAFETY: the header's conventions cover both pointers.
    unsafe { guard_new(report, "report", error, || Ok(lq_report::new(crate::engine::formats()))) }
}

/// With a null `name`, lists the built-in recipes as [{"name", "description"}]. Otherwise returns that recipe's JSON,
/// which you can use as a starting point for your own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_recipes(
    name: *const c_char,
    report: *mut *mut lq_report,
    error: *mut *mut lq_error,
) -> lq_status {
    // SAFETY: the header's conventions cover every pointer.
    unsafe {
        guard_new(report, "report", error, || match optional_string(name, "name")? {
            Some(name) => crate::model::recipe::recipe_json(name).map(lq_report::new),
            None => Ok(lq_report::new(crate::model::recipe::recipes())),
        })
    }
}
