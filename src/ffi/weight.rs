//! A table's entries, grouped into the model's weights.

use std::ffi::{CString, c_char};
use std::ptr::null;

use indexmap::IndexMap;

use super::*;
use crate::run::Weight;

/// One of the model's tensors as a loader needs to know it, whether or not it is quantized. Later releases may add
/// fields at the end.
#[repr(C)]
pub struct lq_weight {
    /// The model's own name for it. That is the name of its codes, except that `x.weight_packed` is `x.weight`.
    pub name: *const c_char,
    /// "bf16", "f16" or "f32"; a ggml type in lower case; or a format that is stored exactly as loadquant stores it.
    /// Null for anything else, such as integers or another tool's layout.
    pub format: *const c_char,
    /// The dialect of a quantized `format`, and otherwise null.
    pub dialect: *const c_char,
    /// A few words on how it is stored, for messages. Never null.
    pub layout: *const c_char,
    /// `ndim` sizes of the decoded values, outermost first. For a layout that loadquant cannot decode, other than ggml's
    /// types, it is the stored shape.
    pub shape: *const i64,
    pub ndim: u32,
    /// The `ggml_type` of the codes, or -1 if ggml has no such type.
    pub ggml_type: i32,
    /// The entries that store it, indexed by the `LQ_PART_` numbers, with null for a part that it does not have. The
    /// codes are never null. Stacked experts lie one after another in each part.
    pub parts: *const *const lq_entry,
    pub part_count: usize,
}

/// An `lq_weight` together with the strings and arrays that it points to.
pub(super) struct ExportedWeight {
    weight: lq_weight,
    _backing: ([Option<CString>; 4], Vec<i64>, Vec<*const lq_entry>),
}

pub(super) type Weights = IndexMap<String, ExportedWeight>;

impl ExportedWeight {
    fn new(table: &lq_table, weight: &Weight) -> Self {
        let dialect = weight.dialect.map(|dialect| dialect.to_string());
        let texts = [Some(&*weight.name), weight.format, dialect.as_deref(), Some(&*weight.layout)];
        let texts = texts.map(|text| text.map(c_string));
        let [name, format, dialect, layout] =
            texts.each_ref().map(|text| text.as_ref().map_or(null(), |it| it.as_ptr()));
        let shape: Vec<_> = weight.shape.iter().map(|&size| size as i64).collect();
        let entry =
            |position: &Option<usize>| position.and_then(|it| table.entry(it)).map_or(null(), std::ptr::from_ref);
        let parts: Vec<_> = weight.parts.0.iter().chain(&weight.branch).map(entry).collect();
        let weight = lq_weight {
            name,
            format,
            dialect,
            layout,
            shape: shape.as_ptr(),
            ndim: shape.len() as u32,
            ggml_type: weight.ggml_type.map_or(-1, u32::cast_signed),
            parts: parts.as_ptr(),
            part_count: parts.len(),
        };
        Self { weight, _backing: (texts, shape, parts) }
    }
}

/// Writes the weight that `choose` returns, or null, to `out`.
///
/// Safety: `table` is null or a live table, and `out` and `error` are null or writable.
unsafe fn hand_out(
    table: *const lq_table,
    out: *mut *const lq_weight,
    error: *mut *mut lq_error,
    choose: impl FnOnce(&Weights) -> Result<Option<&ExportedWeight>>,
) -> lq_status {
    // SAFETY: the caller's promise.
    unsafe {
        guard(error, || {
            non_null(out, "weight")?.write(null());
            let table = required(table, "table")?;
            let weights = table.contents().weights.get_or_try_init(|| -> Result<Weights> {
                let all = Context::new().weights(&table.table, table.surroundings.source_config.as_ref())?;
                Ok(all.iter().map(|weight| (weight.name.clone(), ExportedWeight::new(table, weight))).collect())
            })?;
            out.write(choose(weights)?.map_or(null(), |chosen| &raw const chosen.weight));
            Ok(())
        })
    }
}

/// Sets `weight` to the table's weight at `index`, or to null past the end. It is valid until the table changes.
///
/// Every entry is a weight, a part of one, or a marker. So a tensor that applies to a layer's input, such as
/// `pre_quant_scale`, is listed as a weight of its own. A damaged quantized layer is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_table_weight(
    table: *const lq_table,
    index: usize,
    weight: *mut *const lq_weight,
    error: *mut *mut lq_error,
) -> lq_status {
    // SAFETY: the header's conventions cover every pointer.
    unsafe { hand_out(table, weight, error, |weights| Ok(weights.get_index(index).map(|(_, weight)| weight))) }
}

/// Like `lq_table_weight`, for the weight called `name`. It sets `weight` to null if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_table_find_weight(
    table: *const lq_table,
    name: *const c_char,
    weight: *mut *const lq_weight,
    error: *mut *mut lq_error,
) -> lq_status {
    // SAFETY: the header's conventions cover every pointer.
    unsafe { hand_out(table, weight, error, |weights| Ok(weights.get(string(name, "name")?))) }
}
