//! The constants and plain structs of the C ABI. Their numbers and layouts never change.

use std::ffi::{c_char, c_void};

/// 0 for success, or one of the `LQ_ERROR_` numbers.
pub type lq_status = i32;

/// Success.
pub const LQ_OK: lq_status = 0;
/// A null pointer, or another misuse of a call.
pub const LQ_ERROR_INVALID_ARGUMENT: lq_status = 1;
/// A tensor or a quantized layer is inconsistent.
pub const LQ_ERROR_INVALID_TENSOR: lq_status = 2;
/// An unknown option, or a bad value.
pub const LQ_ERROR_INVALID_OPTIONS: lq_status = 3;
/// A recipe cannot be found or read.
pub const LQ_ERROR_INVALID_RECIPE: lq_status = 4;
/// A weight holds a NaN or an infinity.
pub const LQ_ERROR_NON_FINITE: lq_status = 5;
/// A buffer could not be allocated, on the host or on a GPU.
pub const LQ_ERROR_OUT_OF_MEMORY: lq_status = 6;
/// A hook asked to stop.
pub const LQ_ERROR_CANCELLED: lq_status = 7;
/// The request is valid, but its result would not load correctly.
pub const LQ_ERROR_UNSUPPORTED: lq_status = 8;
/// The CUDA driver is missing or failed.
pub const LQ_ERROR_CUDA: lq_status = 9;
/// Reading or writing a file failed.
pub const LQ_ERROR_IO: lq_status = 10;
/// A file is corrupt or of the wrong type.
pub const LQ_ERROR_INVALID_FILE: lq_status = 11;
/// A bug in loadquant.
pub const LQ_ERROR_INTERNAL: lq_status = 12;
/// A step did not run, because its format is too inaccurate for a layer. See `lq_plan_revise`.
pub const LQ_ERROR_INACCURATE: lq_status = 13;

/// One of the `LQ_DTYPE_` numbers, which are named as in safetensors. Data is little-endian.
/// F4 and F6 are packed, and their shapes count values.
pub type lq_dtype = u32;

pub const LQ_DTYPE_BF16: lq_dtype = 1;
pub const LQ_DTYPE_F16: lq_dtype = 2;
pub const LQ_DTYPE_F32: lq_dtype = 3;
pub const LQ_DTYPE_F64: lq_dtype = 4;
pub const LQ_DTYPE_F8_E4M3: lq_dtype = 5;
pub const LQ_DTYPE_F8_E5M2: lq_dtype = 6;
pub const LQ_DTYPE_F8_E8M0: lq_dtype = 7;
pub const LQ_DTYPE_U8: lq_dtype = 8;
pub const LQ_DTYPE_I8: lq_dtype = 9;
pub const LQ_DTYPE_U16: lq_dtype = 10;
pub const LQ_DTYPE_I16: lq_dtype = 11;
pub const LQ_DTYPE_U32: lq_dtype = 12;
pub const LQ_DTYPE_I32: lq_dtype = 13;
pub const LQ_DTYPE_U64: lq_dtype = 14;
pub const LQ_DTYPE_I64: lq_dtype = 15;
pub const LQ_DTYPE_BOOL: lq_dtype = 16;
pub const LQ_DTYPE_C64: lq_dtype = 17;
pub const LQ_DTYPE_F4: lq_dtype = 18;
pub const LQ_DTYPE_F6_E2M3: lq_dtype = 19;
pub const LQ_DTYPE_F6_E3M2: lq_dtype = 20;
pub const LQ_DTYPE_F8_E4M3FNUZ: lq_dtype = 21;
pub const LQ_DTYPE_F8_E5M2FNUZ: lq_dtype = 22;

/// Host memory.
pub const LQ_DEVICE_CPU: u32 = 0;
/// Memory of the CUDA device `ordinal`, in its primary context.
pub const LQ_DEVICE_CUDA: u32 = 1;

/// Allows the quantized data to overwrite this entry's own bytes. The entry must be contiguous host memory that no
/// other entry overlaps. If it is overwritten, it keeps its pointer and is not released. If that is impossible (padding
/// makes the result larger, or the source is quantized), the entry is replaced and released like any other.
pub const LQ_ENTRY_OVERWRITE: u32 = 1;
/// Set by loadquant: the table allocated or mapped the data, and frees it. Ignored in entries passed in.
pub const LQ_ENTRY_TABLE_OWNED: u32 = 2;

/// One tensor. Zero the fields that you do not need.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct lq_entry {
    /// The key, in UTF-8.
    pub name: *const c_char,
    /// The first element, at any alignment. It is only read, unless `flags` says otherwise.
    /// It may be null for an empty tensor, and in a table that is only planned; even there
    /// `comfy_quant` markers need their data.
    pub data: *mut c_void,
    /// Without strides, exactly the size that shape and dtype give. With strides, at least the
    /// distance from the lowest element to the end of the highest.
    pub byte_len: u64,
    /// `ndim` sizes, outermost first.
    pub shape: *const i64,
    /// `ndim` steps, in elements, or null for row-major order. They may be zero or negative.
    pub strides: *const i64,
    /// The number of dimensions, 32 at most; 0 for a scalar.
    pub ndim: u32,
    /// One of the `LQ_DTYPE_` numbers.
    pub dtype: lq_dtype,
    /// One of the `LQ_DEVICE_` numbers.
    pub device: u32,
    /// Which GPU, for `LQ_DEVICE_CUDA`.
    pub ordinal: u32,
    /// `LQ_ENTRY_` bits.
    pub flags: u64,
    /// An opaque value that identifies the allocation behind `data`. See `lq_hooks.release`.
    pub owner: *mut c_void,
}

/// Two strings: a metadata key and its value, or an old name and a new one.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct lq_pair {
    pub key: *const c_char,
    pub value: *const c_char,
}

/// One step of a plan. To commit it once `lq_run_step` has succeeded: delete `removed`, apply
/// `renamed`, insert `outputs`, and apply `metadata`. Later releases may add fields at the end.
#[repr(C)]
pub struct lq_step {
    /// The key of the first weight that it converts, or a description.
    pub name: *const c_char,
    /// The entries that it reads, with null data.
    pub inputs: *const lq_entry,
    pub input_count: usize,
    /// The entries that it writes, with null data, and the size and device that each needs.
    pub outputs: *const lq_entry,
    pub output_count: usize,
    /// The keys to remove from the table, including those of the inputs.
    pub removed: *const *const c_char,
    pub removed_count: usize,
    /// Entries that keep their data under a new name.
    pub renamed: *const lq_pair,
    pub renamed_count: usize,
    /// Metadata to set; a null value deletes its key.
    pub metadata: *const lq_pair,
    pub metadata_count: usize,
}

/// How far the work has come. Later releases may add fields at the end.
#[repr(C)]
pub struct lq_progress {
    /// The name of the current step.
    pub name: *const c_char,
    /// Source bytes done so far, over the whole plan.
    pub bytes_done: u64,
    pub bytes_total: u64,
}

/// `reduce_amax` is given one value per matrix.
pub const LQ_AMAX_TENSOR: u32 = 0;
/// `reduce_amax` is given one value per row. Reduce them only if the ranks split the columns.
pub const LQ_AMAX_ROWS: u32 = 1;

/// Optional callbacks. Zero the struct, set `struct_size`, and fill in those that you need.
/// They run on the calling thread. They must not unwind, or use the running call's context or table.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct lq_hooks {
    /// `sizeof(lq_hooks)`.
    pub struct_size: usize,
    /// Passed to every hook.
    pub user: *mut c_void,
    /// Called between and during steps. Return nonzero to cancel, and keep returning it, because a step that has begun
    /// to overwrite its source finishes first.
    pub progress: Option<unsafe extern "C" fn(user: *mut c_void, progress: *const lq_progress) -> i32>,
    /// For `lq_quantize`: point `entry->data` at `entry->byte_len` bytes on the entry's device,
    /// and set `entry->owner` if you like. Return nonzero on failure. The memory is yours to
    /// free. Without this hook the table allocates, and frees in `lq_table_free`.
    pub allocate: Option<unsafe extern "C" fn(user: *mut c_void, entry: *mut lq_entry) -> i32>,
    /// For `lq_quantize`: called when the table no longer uses your memory. This happens to a source after its step is
    /// committed, and to an output of `allocate` whose step failed. Entries that share an `owner` (or, without an
    /// owner, a `data` pointer) are released once, when the last of them is removed.
    pub release: Option<unsafe extern "C" fn(user: *mut c_void, entry: *const lq_entry)>,
    /// The `CUstream` on which GPU `ordinal`'s tensors are produced. The work is queued there,
    /// and is finished when the step returns. Without this hook it is the default stream.
    pub stream: Option<unsafe extern "C" fn(user: *mut c_void, ordinal: u32) -> *mut c_void>,
    /// For tensor parallelism: replace each of `count` values by its maximum over the ranks,
    /// before the scales are fixed. `scope` is an `LQ_AMAX_` number. Return nonzero to cancel.
    pub reduce_amax: Option<
        unsafe extern "C" fn(user: *mut c_void, name: *const c_char, scope: u32, amax: *mut f32, count: usize) -> i32,
    >,
}
