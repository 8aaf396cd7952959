//! The table, and the call that rewrites it.

use std::ffi::{CString, c_char};
use std::path::Path;
use std::ptr::null;

use once_cell::sync::OnceCell;

use super::entry::{Exported, import_all};
use super::hooks::CHooks;
use super::weight::Weights;
use super::*;
use crate::file::Surroundings;
use crate::table::Table;

/// A state dict: named tensors, and the metadata of their file's header. It copies names and
/// shapes, and borrows data.
pub struct lq_table {
    pub(super) table: Table<'static>,
    pub(super) surroundings: Surroundings,
    exported: OnceCell<Contents>,
}

/// The table in C's terms, made when it is first read after a change.
pub(super) struct Contents {
    entries: Vec<Exported>,
    metadata: Vec<(CString, CString)>,
    pub weights: OnceCell<Weights>,
}

impl lq_table {
    pub(super) fn contents(&self) -> &Contents {
        self.exported.get_or_init(|| Contents {
            entries: self.table.tensors().map(Exported::new).collect(),
            metadata: self.table.metadata.iter().map(|(key, value)| (c_string(key), c_string(value))).collect(),
            weights: OnceCell::new(),
        })
    }

    pub(super) fn entry(&self, index: usize) -> Option<&lq_entry> {
        Some(&self.contents().entries.get(index)?.entry)
    }
}

/// Checks `count` entries and makes a table of them. Their data must stay valid and unchanged
/// until it is released, or the table is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_table_new(
    entries: *const lq_entry,
    count: usize,
    table: *mut *mut lq_table,
    error: *mut *mut lq_error,
) -> lq_status {
    // SAFETY: the header's conventions cover every pointer.
    unsafe {
        guard_new(table, "table", error, || {
            let mut table = Table::new();
            for tensor in import_all(array(entries, count, "entries")?, false)? {
                table.insert(tensor)?;
            }
            Ok(lq_table { table, surroundings: Surroundings::default(), exported: OnceCell::new() })
        })
    }
}

/// Makes a table of the model at `input`: a safetensors or GGUF file, any shard or part of a model, a shard index, or a
/// folder. The files are mapped read-only, and must not change while the table uses them. The entries have
/// `LQ_ENTRY_TABLE_OWNED`, and their data is valid until they leave the table.
///
/// The table has the files' metadata. GGUF's numbers, booleans and arrays are written as JSON. A folder's config gives
/// the defaults of the options source_config and model_type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_table_open(
    input: *const c_char,
    table: *mut *mut lq_table,
    error: *mut *mut lq_error,
) -> lq_status {
    // SAFETY: the header's conventions cover every pointer.
    unsafe {
        guard_new(table, "table", error, || {
            let (table, surroundings) = crate::file::map_model(Path::new(string(input, "input")?))?;
            Ok(lq_table { table, surroundings, exported: OnceCell::new() })
        })
    }
}

/// Frees a table, and the data that it allocated or mapped. Your own data is left alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_table_free(table: *mut lq_table) {
    // SAFETY: it is null, or came from `lq_table_new` and is freed once.
    unsafe { free(table) }
}

/// The number of entries.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_table_count(table: *const lq_table) -> usize {
    // SAFETY: it is null or a live table.
    unsafe { table.as_ref() }.map_or(0, |table| table.table.len())
}

/// The entry at `index`, or null past the end. It is valid until the table changes, and a
/// change may reorder the entries.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_table_entry(table: *const lq_table, index: usize) -> *const lq_entry {
    // SAFETY: it is null or a live table.
    let table = unsafe { table.as_ref() };
    guard_or(null(), || table?.entry(index).map(std::ptr::from_ref))
}

/// The entry called `name`, or null. It is valid until the table changes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_table_find(table: *const lq_table, name: *const c_char) -> *const lq_entry {
    // SAFETY: the header's conventions cover both pointers.
    guard_or(null(), || unsafe {
        Some(lq_table_entry(table, table.as_ref()?.table.position(string(name, "name").ok()?)?))
    })
}

/// Sets one key of the metadata, or deletes it if `value` is null. Pass in all of your file's
/// metadata before you plan: some files mark their quantized layers only there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_table_set_metadata(
    table: *mut lq_table,
    key: *const c_char,
    value: *const c_char,
    error: *mut *mut lq_error,
) -> lq_status {
    // SAFETY: the header's conventions cover every pointer.
    unsafe {
        guard(error, || {
            let table = required_mut(table, "table")?;
            crate::table::set_metadata(
                &mut table.table.metadata,
                string(key, "key")?,
                optional_string(value, "value")?,
            );
            table.exported.take();
            Ok(())
        })
    }
}

/// The metadata's key and value at `index`, or two nulls past the end. They are valid until the
/// table changes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_table_metadata(table: *const lq_table, index: usize) -> lq_pair {
    // SAFETY: it is null or a live table.
    let table = unsafe { table.as_ref() };
    guard_or(lq_pair { key: null(), value: null() }, || {
        let (key, value) = table?.contents().metadata.get(index)?;
        Some(lq_pair { key: key.as_ptr(), value: value.as_ptr() })
    })
}

/// Plans, runs and commits every step, rewriting `table`. Having nothing to convert is not an error, and the report
/// says why. After an error or a cancel, the table is still loadable with some layers converted, and a second call
/// finishes the job. `options`, `hooks` and `report` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn lq_quantize(
    context: *const lq_context,
    table: *mut lq_table,
    options: *const c_char,
    hooks: *const lq_hooks,
    report: *mut *mut lq_report,
    error: *mut *mut lq_error,
) -> lq_status {
    // SAFETY: the header's conventions cover every pointer.
    unsafe {
        guard_optional(report, error, || {
            let (context, table) = (required(context, "context")?, required_mut(table, "table")?);
            let (options, mut hooks) = (table.surroundings.fill(parse_options(options)?), CHooks::new(hooks)?);
            table.exported.take();
            let report = context.0.quantize(&mut table.table, &options, &mut hooks)?;
            // The config of an opened folder must go on describing the table.
            if let Some(old) = table.surroundings.source_config.take() {
                let kept = || (!context.0.is_plain(&table.table)).then_some(old);
                table.surroundings.source_config = report.config.clone().or_else(kept);
            }
            Ok(lq_report::of_plan(report))
        })
    }
}
