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

/// Converts `input` to `output` in bounded memory. The output appears whole or not at all.
/// It is a GGUF file if its name ends in .gguf.
/// Having nothing to convert is an error. `options`, `hooks` and `report` may be null.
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

/// Takes a census of `input`, and lists under "faults" what would load wrongly; a fault is no
/// error. With `against`, the file that it was made from, it also measures each layer's error.
/// `against` and `hooks` may be null.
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

/// Finds the files of a model from any one of its shards, from their index or from their folder. The JSON is
/// {"files", "metadata"}: the paths in order, and their headers' metadata together. A missing shard, or a tensor that
/// is in two, is an error. So is an unfinished download. A file that stands alone may be of any kind, and its "metadata"
/// is null.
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

/// Reads the header of a GGUF file, for a loader that maps it. The JSON is {"tensors", "metadata"}. Each tensor has its
/// "name", "dtype", "shape" and "offset". Blocks are U8, and have the "decoded_shape" of their values. A table of those
/// tensors, with that metadata, can be planned and converted.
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
