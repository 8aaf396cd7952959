//! The error object, and the guard around every call that can fail.

use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{null, null_mut};

use super::{LQ_OK, c_string, free, lq_status, non_null};
use crate::support::error::{Result, bail};

/// Why a call failed.
pub struct lq_error {
    code: lq_status,
    message: CString,
    tensor: Option<CString>,
}

/// Runs `body`, turning a failure or a panic into a status and an error object.
///
/// Safety: `error` is null or writable.
pub(super) unsafe fn guard(error: *mut *mut lq_error, body: impl FnOnce() -> Result<()>) -> lq_status {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        bail!(Internal, "a bug in loadquant: {}", text.unwrap_or("it panicked"))
    });
    let failure = outcome.err().map(|failure| lq_error {
        code: failure.kind() as lq_status,
        message: c_string(&failure.to_string()),
        tensor: failure.tensor().map(c_string),
    });
    let status = failure.as_ref().map_or(LQ_OK, |failure| failure.code);
    if !error.is_null() {
        // SAFETY: the caller's promise.
        unsafe { error.write(failure.map_or(null_mut(), |failure| Box::into_raw(Box::new(failure)))) };
    }
    status
}

/// Guards a getter, which has no status. A panic in `body` returns `default`.
pub(super) fn guard_or<T>(default: T, body: impl FnOnce() -> Option<T>) -> T {
    catch_unwind(AssertUnwindSafe(body)).ok().flatten().unwrap_or(default)
}

/// A [`guard`] for a call whose purpose is to hand out an object.
///
/// Safety: `out` and `error` are null or writable.
pub(super) unsafe fn guard_new<T>(
    out: *mut *mut T,
    what: &str,
    error: *mut *mut lq_error,
    make: impl FnOnce() -> Result<T>,
) -> lq_status {
    // SAFETY: the caller's promise.
    unsafe { guard_optional(out, error, || non_null(out, what).and_then(|_| make())) }
}

/// A [`guard`] for a call that hands out an object only if the caller wants it.
///
/// Safety: `out` and `error` are null or writable.
pub(super) unsafe fn guard_optional<T>(
    out: *mut *mut T,
    error: *mut *mut lq_error,
    make: impl FnOnce() -> Result<T>,
) -> lq_status {
    let mut made = None;
    // SAFETY: the caller's promise covers both pointers.
    unsafe {
        let status = guard(error, || make().map(|object| made = Some(Box::new(object))));
        if !out.is_null() {
            out.write(made.map_or(null_mut(), Box::into_raw));
        }
        status
    }
}

/// The status that the failed call returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_error_code(error: *const lq_error) -> lq_status {
    // SAFETY: it is null or a live error.
    unsafe { error.as_ref() }.map_or(LQ_OK, |error| error.code)
}

/// A message that names the tensor or file and the cause. Never null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_error_message(error: *const lq_error) -> *const c_char {
    // SAFETY: it is null or a live error.
    unsafe { error.as_ref() }.map_or(c"".as_ptr(), |error| error.message.as_ptr())
}

/// The name of the tensor at fault, or null if the error is not about one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_error_tensor(error: *const lq_error) -> *const c_char {
    // SAFETY: it is null or a live error.
    unsafe { error.as_ref() }.and_then(|error| error.tensor.as_ref()).map_or(null(), |name| name.as_ptr())
}

/// Frees an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_error_free(error: *mut lq_error) {
    // SAFETY: it is null, or came from `guard` and is freed once.
    unsafe { free(error) }
}
