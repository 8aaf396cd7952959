//! The C ABI. The conventions that make each call sound are stated once, at the top of the header
//! (`include/cbindgen.toml`).

#![allow(non_camel_case_types, missing_docs, clippy::missing_safety_doc)]

mod encode;
mod entry;
mod error;
mod file;
mod hooks;
mod plan;
mod report;
mod table;
mod types;
mod weight;

use std::ffi::{CStr, CString, c_char};
use std::ptr::NonNull;

use crate::options::Options;
use crate::run::Context;
use crate::support::error::{Result, bail, error};
pub use {encode::*, error::*, file::*, plan::*, report::*, table::*, types::*, weight::*};

/// Caches expensive resources, such as CUDA modules and pinned buffers, and creates them on first use. Several threads
/// may use one context at once.
pub struct lq_context(Context);

/// The library's version, such as "0.3.0".
#[unsafe(no_mangle)]
pub extern "C" fn lq_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Makes a context. This does not touch the GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_context_new(context: *mut *mut lq_context, error: *mut *mut lq_error) -> lq_status {
    // SAFETY: the header's conventions cover both pointers.
    unsafe { guard_new(context, "context", error, || Ok(lq_context(Context::new()))) }
}

/// Frees a context. Tables, plans and reports may outlive it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_context_free(context: *mut lq_context) {
    // SAFETY: it is null, or came from `lq_context_new` and is freed once.
    unsafe { free(context) }
}

fn non_null<T>(pointer: *const T, what: &str) -> Result<NonNull<T>> {
    NonNull::new(pointer.cast_mut()).ok_or_else(|| error!(InvalidArgument, "{what} is a null pointer"))
}

/// Safety: `pointer` is null or valid for `'a`.
unsafe fn required<'a, T>(pointer: *const T, what: &str) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    Ok(unsafe { non_null(pointer, what)?.as_ref() })
}

/// Safety: `pointer` is null or valid for `'a`, and not used elsewhere meanwhile.
unsafe fn required_mut<'a, T>(pointer: *mut T, what: &str) -> Result<&'a mut T> {
    // SAFETY: the caller's promise.
    Ok(unsafe { non_null(pointer, what)?.as_mut() })
}

/// Safety: `pointer` is null or points to `count` values that are valid for `'a`.
unsafe fn array<'a, T>(pointer: *const T, count: usize, what: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    non_null(pointer, what)?;
    if !pointer.is_aligned() || count > isize::MAX as usize / size_of::<T>() {
        bail!(InvalidArgument, "{what} is misaligned, or cannot have {count} items");
    }
    // SAFETY: the caller's promise and the checks above.
    Ok(unsafe { std::slice::from_raw_parts(pointer, count) })
}

/// Copies a struct that starts with its size, which is at least `least`. The fields that an older caller lacks are zero.
///
/// Safety: `pointer` is null or points to as many bytes as it says. `T` is valid when zeroed, and has no padding.
unsafe fn sized_struct<T>(pointer: *const T, least: usize, what: &str) -> Result<T> {
    const MAX_BYTES: usize = 4096;
    non_null(pointer, what)?;
    // SAFETY: the caller's promise. The size is read first, since a short struct may have nothing else.
    unsafe {
        let size = pointer.cast::<usize>().read_unaligned();
        if !(least..=MAX_BYTES).contains(&size) || !size.is_multiple_of(size_of::<usize>()) {
            bail!(InvalidArgument, "{what}.struct_size is {size}; set it to sizeof(lq_{what})");
        }
        let (shared, newer) = std::slice::from_raw_parts(pointer.cast::<u8>(), size).split_at(size.min(size_of::<T>()));
        if newer.iter().any(|&byte| byte != 0) {
            bail!(InvalidArgument, "{what} sets a field that this version of the library does not support");
        }
        let mut known = std::mem::zeroed::<T>();
        (&raw mut known).cast::<u8>().copy_from(shared.as_ptr(), shared.len());
        Ok(known)
    }
}

/// Safety: `pointer` is null or a C string that is valid for `'a`.
unsafe fn string<'a>(pointer: *const c_char, what: &str) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(non_null(pointer, what)?.as_ptr()) };
    text.to_str().map_err(|_| error!(InvalidArgument, "{what} is not UTF-8: {text:?}"))
}

/// Safety: as for [`string`].
unsafe fn optional_string<'a>(pointer: *const c_char, what: &str) -> Result<Option<&'a str>> {
    // SAFETY: the caller's promise.
    (!pointer.is_null()).then(|| unsafe { string(pointer, what) }).transpose()
}

/// Safety: as for [`string`].
unsafe fn parse_options(json: *const c_char) -> Result<Options> {
    // SAFETY: the caller's promise.
    Options::from_json(unsafe { optional_string(json, "options") }?.unwrap_or("{}"))
}

/// Safety: `object` is null, or a box that this library handed out and that is freed only here.
unsafe fn free<T>(object: *mut T) {
    if !object.is_null() {
        // SAFETY: the caller's promise; there is no error pointer.
        unsafe {
            guard(std::ptr::null_mut(), || {
                drop(Box::from_raw(object));
                Ok(())
            })
        };
    }
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}
