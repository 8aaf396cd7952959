//! The calls that work on files. `input` is a safetensors or GGUF file, a shard index, or a folder of
//! shards, and paths are UTF-8.

use std::ffi::c_char;
use std::path::Path;

use super::hooks::CHooks;
use super::*;

/// Plans from the headers and markers of `input`: a safetensors or GGUF file, a shard index, or a folder
/// of shards. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_plan_file(
    context: *const lq_context,
    input: *const c_char,
    options: *const c_char,
    report: *mut *mut lq_report,
    error: *mut *mut lq_error,
) -> lq_status {
    // SAFETY: the header's conventions cover every pointer.
    unsafe {
        guard_new(report, "report", error, || {
            let (context, input) = (required(context, "context")?, Path::new(string(input, "input")?));
            context.0.plan_file(input, &parse_options(options)?).map(lq_report::of_plan)
        })
    }
}

/// Converts `input` to `output` in bounded memory. The output is written atomically, as a GGUF file if its name ends in
/// .gguf. Having nothing to convert is an error. `options`, `hooks` and `report` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_convert_file(
    context: *const lq_context,
    input: *const c_char,
    output: *const c_char,
    options: *const c_char,
    hooks: *const lq_hooks,
    report: *mut *mut lq_report,
    error: *mut *mut lq_error,
) -> lq_status {
    // SAFETY: the header's conventions cover every pointer.
    unsafe {
        guard_optional(report, error, || {
            let (input, output) = (Path::new(string(input, "input")?), Path::new(string(output, "output")?));
            let (options, mut hooks) = (parse_options(options)?, CHooks::new(hooks)?);
            required(context, "context")?.0.convert_file(input, output, &options, &mut hooks).map(lq_report::of_plan)
        })
    }
}

/// Counts the formats and dtypes in `input`, and lists under "faults" anything that would load incorrectly. A fault
/// does not make the call fail. If `against` is the original model, each layer's error is measured too. `against` and
/// `hooks` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_inspect_file(
    input: *const c_char,
    against: *const c_char,
    hooks: *const lq_hooks,
    report: *mut *mut lq_report,
    error: *mut *mut lq_error,
) -> lq_status {
    // SAFETY: the header's conventions cover every pointer.
    unsafe {
        guard_new(report, "report", error, || {
            let (input, against) = (Path::new(string(input, "input")?), optional_string(against, "against")?);
            crate::file::inspect_file(input, against.map(Path::new), &mut CHooks::new(hooks)?).map(lq_report::new)
        })
    }
}

/// Finds all the files of a model, given any of its shards, their index or their folder. The JSON is {"files",
/// "metadata"}: the paths in order, and their merged header metadata. A missing shard, a tensor that is in two shards,
/// or an unfinished download is an error. A single unsharded file may be of any type, and its "metadata" is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_model_files(
    input: *const c_char,
    report: *mut *mut lq_report,
    error: *mut *mut lq_error,
) -> lq_status {
    // SAFETY: the header's conventions cover every pointer.
    unsafe {
        guard_new(report, "report", error, || {
            crate::file::model_files(Path::new(string(input, "input")?)).map(lq_report::new)
        })
    }
}

/// Like `lq_gguf_contents`, for a model that may be split. The JSON is {"parts", "metadata"}, and each part has a "path"
/// and "tensors".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_gguf_parts(
    input: *const c_char,
    report: *mut *mut lq_report,
    error: *mut *mut lq_error,
) -> lq_status {
    // SAFETY: the header's conventions cover every pointer.
    unsafe {
        guard_new(report, "report", error, || {
            crate::file::gguf_parts(Path::new(string(input, "input")?)).map(lq_report::new)
        })
    }
}

/// Reads the header of a GGUF file, for a loader that maps it without `lq_table_open`. The JSON is {"tensors",
/// "metadata"}. Each tensor has a "name", "dtype", "shape" and "offset". Quantized tensors have the dtype U8, and also a
/// "decoded_shape". A table with these tensors and this metadata can be planned and converted. A split model is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_gguf_contents(
    input: *const c_char,
    report: *mut *mut lq_report,
    error: *mut *mut lq_error,
) -> lq_status {
    // SAFETY: the header's conventions cover every pointer.
    unsafe {
        guard_new(report, "report", error, || {
            crate::file::gguf_contents(Path::new(string(input, "input")?)).map(lq_report::new)
        })
    }
}
