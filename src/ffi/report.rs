//! Reports, and the calls that only answer a question.

use std::ffi::{CString, c_char};
use std::fmt::Display;

use once_cell::sync::OnceCell;
use serde::Serialize;

use super::*;
use crate::plan::report::Report;

/// An answer, as text for people and as JSON for programs.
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

/// The same text, followed by what became of each layer and why. Never null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_report_details(report: *const lq_report) -> *const c_char {
    // SAFETY: it is null or a live report.
    let report = unsafe { report.as_ref() };
    let details = |it: &lq_report| it.details.get_or_init(|| c_string(&format!("{:#}", it.answer))).as_ptr();
    guard_or(c"".as_ptr(), || report.map(details))
}

/// The report as JSON. Never null. Later releases may add keys.
///
/// A plan's has "engine", "recipe", "converted", "bytes_before", "bytes_after", "notes", "warnings", and
/// "layers": a {"name", "format", "reason", "code"} for each matrix, "format" null if it stays as it is.
/// The texts may change between releases. Programs should read "code", "note_codes" and "warning_codes".
/// "summary" has the first lines of the text, as {"result", "speed", "quality", "calibration", "unquantized"}.
/// "expected_quality" is "near-lossless", "high", "good", "reduced" or "low". With the option `measured`, "speedup" says how
/// many times as fast the quantized layers run.
/// "kept" has the bytes that stay in floats, by the code of the reason.
/// "kept_quantized" has a {"layout", "bits", "layers", "is_fast"} for each layout of the layers that stay because they are
/// quantized already.
/// Once layers are converted, "error" is their {"typical", "worst", "worst_layer"} relative L2 error.
/// With a profile, "profile" counts the {"guided", "lacking"} layers and the "tokens", and each converted layer that it
/// guides has its expected {"plain", "guided"} "output_error".
/// In an engine dialect, "config" is the quantization_config, and "engines" names those that load the result.
/// After `lq_convert_file`, "left_out" has a {"name", "reason"} for each file of the input that the output lacks.
/// Show the warnings to your user: they say what may not load or compute as expected.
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

/// Asks the driver about the GPUs, without making a CUDA context. The JSON is {"gpus":
/// [{"ordinal", "name", "sm", "memory", "native"}], "driver", "reason"}. A missing or failing
/// driver is no error: there are no GPUs, and "reason" says why.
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

/// With a null `name`, lists the built-in recipes as [{"name", "description"}]. Otherwise gives
/// that recipe's JSON, from which to start your own.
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
