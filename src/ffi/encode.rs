//! Encoding and decoding one matrix, for a caller that has its own rules and threads.

use std::ffi::{c_char, c_void};
use std::ops::Range;

use super::entry::dtype_of;
use super::*;
use crate::options::Scales;
use crate::run::{Encoder, PARTS};

/// The indices of a result's parts. ggml's types have only the codes.
pub const LQ_PART_CODES: usize = 0;
pub const LQ_PART_BLOCK_SCALES: usize = 1;
pub const LQ_PART_ROW_SCALES: usize = 2;
pub const LQ_PART_TENSOR_SCALE: usize = 3;
pub const LQ_PART_CODEBOOK: usize = 4;
pub const LQ_PART_COUNT: usize = 5;
/// Only an `lq_weight` in "svdquant" has these parts. Its `part_count` is then larger than `LQ_PART_COUNT`.
pub const LQ_PART_SMOOTH_FACTOR: usize = 5;
pub const LQ_PART_PROJ_DOWN: usize = 6;
pub const LQ_PART_PROJ_UP: usize = 7;

// Callers size their arrays by this number, so `lq_encode_sizes` can never write more. A format with more parts needs a
// new call that takes a count, as `lq_encode` and `lq_decode` do.
const _: () = assert!(PARTS == LQ_PART_COUNT);

/// Do not search for scales, as with the option `scales` set to "absmax".
pub const LQ_ENCODE_ABSMAX: u32 = 1;

/// Describes a matrix and how it is encoded. Zero the struct, set `struct_size`, and fill in the fields that you need.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct lq_encoding {
    /// `sizeof(lq_encoding)`.
    pub struct_size: usize,
    /// A format name, case-insensitive. The result of `ggml_type_name` is accepted.
    pub format: *const c_char,
    /// The layout to write, or null for the first of "comfy", "compressed-tensors" and "ggml" that supports the format.
    pub dialect: *const c_char,
    pub rows: usize,
    pub width: usize,
    /// The type of the unquantized values: `LQ_DTYPE_BF16`, `LQ_DTYPE_F16` or `LQ_DTYPE_F32`.
    pub dtype: lq_dtype,
    /// `LQ_ENCODE_` bits.
    pub flags: u32,
    /// Null, or `width` values as in ggml's imatrix: the mean square of each column's inputs, in any unit.
    pub importance: *const f32,
    /// The maximum number of threads. With 0 or 1, all the work is done on the calling thread.
    pub threads: usize,
}

/// Host memory, at any alignment.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct lq_buffer {
    pub data: *mut c_void,
    pub byte_len: usize,
}

/// Safety: `encoding` is null or as `lq_encoding` describes, for `'a`.
unsafe fn import<'a>(encoding: *const lq_encoding) -> Result<Encoder<'a>> {
    // SAFETY: the caller's promise. Zero is valid in every field.
    unsafe {
        let given = sized_struct(encoding, size_of::<lq_encoding>(), "encoding")?;
        if given.flags & !LQ_ENCODE_ABSMAX != 0 {
            bail!(InvalidArgument, "unknown flags {:#x}", given.flags);
        }
        let format = string(given.format, "format")?.parse()?;
        let mut encoder = Encoder::new(format, dtype_of(given.dtype)?, [given.rows, given.width]);
        encoder.dialect =
            optional_string(given.dialect, "dialect")?.filter(|name| !name.is_empty()).map(str::parse).transpose()?;
        encoder.scales = if given.flags & LQ_ENCODE_ABSMAX != 0 { Scales::Absmax } else { Scales::Search };
        encoder.threads = given.threads;
        if !given.importance.is_null() {
            encoder.importance = Some(array(given.importance, given.width, "importance")?);
        }
        Ok(encoder)
    }
}

fn span<T>(items: &[T]) -> Range<usize> {
    items.as_ptr_range().start.addr()..items.as_ptr_range().end.addr()
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// Sets `byte_len` in each of the `LQ_PART_COUNT` `parts`, to 0 if the format does not have that part. `data` is not
/// changed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_encode_sizes(
    encoding: *const lq_encoding,
    parts: *mut lq_buffer,
    error: *mut *mut lq_error,
) -> lq_status {
    // SAFETY: the header's conventions cover every pointer. The parts may be uninitialised, so they are only written.
    unsafe {
        guard(error, || {
            non_null(parts, "parts")?;
            for (place, len) in import(encoding)?.part_lens()?.into_iter().enumerate() {
                (&raw mut (*parts.add(place)).byte_len).write(len);
            }
            Ok(())
        })
    }
}

/// Encodes the row-major matrix at `values` (host memory, any alignment) on the CPU. The result is the same as with a
/// plan. `parts` is indexed by the `LQ_PART_` numbers, and trailing empty parts may be omitted. Each part must be at
/// least as large as `lq_encode_sizes` says, and must not overlap anything else. After a failure their contents are
/// unspecified.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_encode(
    encoding: *const lq_encoding,
    values: *const c_void,
    parts: *const lq_buffer,
    part_count: usize,
    error: *mut *mut lq_error,
) -> lq_status {
    // SAFETY: the header's conventions cover every pointer. No part is borrowed before it is known to overlap nothing.
    unsafe {
        guard(error, || {
            let (encoder, given) = (import(encoding)?, array(parts, part_count, "parts")?);
            let (lens, [rows, width]) = (encoder.part_lens()?, encoder.shape);
            let values = array(values.cast::<u8>(), rows * width * (encoder.dtype.bitsize() / 8), "values")?;
            let mut taken = vec![span(values), span(encoder.importance.unwrap_or_default()), span(given)];
            let mut parts: [&mut [u8]; PARTS] = Default::default();
            for (place, buffer) in given.iter().enumerate().take(PARTS).filter(|&(place, _)| lens[place] > 0) {
                let own = buffer.data.addr()..buffer.data.addr().saturating_add(buffer.byte_len.min(lens[place]));
                if taken.iter().any(|other| overlap(&own, other)) {
                    bail!(
                        InvalidArgument,
                        "part {place} overlaps the values, the importance, the list or another part"
                    );
                }
                if !own.is_empty() {
                    let data = non_null(buffer.data, "a part's data")?.cast();
                    parts[place] = std::slice::from_raw_parts_mut(data.as_ptr(), own.len());
                }
                taken.push(own);
            }
            encoder.encode(values, &mut parts)
        })
    }
}

/// The inverse of `lq_encode`: decodes `parts` into the row-major matrix at `values` (host memory, any alignment), whose
/// type is `encoding->dtype`. Flags and importance have no effect. `parts` is as for `lq_encode`, but is only read. In the
/// ggml dialect an omitted tensor scale is 1, as in ggml's own NVFP4. `values` must not overlap anything else. A value
/// that is not finite in that type is an error, and after a failure `values` is unspecified.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_decode(
    encoding: *const lq_encoding,
    parts: *const lq_buffer,
    part_count: usize,
    values: *mut c_void,
    error: *mut *mut lq_error,
) -> lq_status {
    // SAFETY: the header's conventions cover every pointer. The values are borrowed once they are known to overlap nothing.
    unsafe {
        guard(error, || {
            let mut encoder = import(encoding)?;
            encoder.importance = None;
            let (given, lens, [rows, width]) =
                (array(parts, part_count, "parts")?, encoder.part_lens()?, encoder.shape);
            let read = |(buffer, len): (&lq_buffer, usize)| {
                array(buffer.data.cast_const().cast::<u8>(), buffer.byte_len.min(len), "a part's data")
            };
            let parts = given.iter().zip(lens).map(read).collect::<Result<Vec<_>>>()?;
            let len = rows * width * (encoder.dtype.bitsize() / 8);
            let own = values.addr()..values.addr().saturating_add(len);
            if parts.iter().map(|part| span(part)).chain([span(given)]).any(|other| overlap(&own, &other)) {
                bail!(InvalidArgument, "the values overlap a part or the list of parts");
            }
            let values = match len {
                0 => &mut [],
                _ => std::slice::from_raw_parts_mut(non_null(values, "values")?.cast().as_ptr(), len),
            };
            encoder.decode(&parts, values)
        })
    }
}
