//! The table of formats, for bindings and users.

use std::fmt;

use serde::Serialize;

use super::{gguf, kitchen, serving};
use crate::format::Format;
use crate::model::dialect::{self, Dialect};
use crate::support::text;

/// Every format, with what a caller needs to offer it or to test it.
#[derive(Clone, Debug, Serialize)]
pub struct FormatTable(Vec<Row>);

#[derive(Clone, Debug, Serialize)]
struct Row {
    name: Format,
    aliases: &'static [&'static str],
    bits: usize,
    is_float: bool,
    width_multiple: usize,
    dialects: Vec<Dialect>,
    /// Its name in ComfyUI's markers.
    marker: Option<&'static str>,
    /// Whether `auto` or a budget may choose it.
    automatic: bool,
}

/// Lists the formats.
pub fn formats() -> FormatTable {
    let row = |format: Format| Row {
        name: format,
        aliases: format.traits().aliases,
        bits: format.bits(),
        is_float: format.is_float(),
        width_multiple: format.traits().width_multiple,
        dialects: Dialect::ALL
            .iter()
            .copied()
            .filter(|it| it.formats().contains(&format) || it.has_calibrated(format))
            .collect(),
        marker: Some(dialect::marker_name(format)).filter(|name| !name.is_empty()),
        automatic: [kitchen::FORMATS, serving::FORMATS, gguf::FORMATS].concat().contains(&format),
    };
    FormatTable(Format::all().map(row).collect())
}

impl fmt::Display for FormatTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = |row: &Row| format!("{:<14}{:>2} bits  {}", row.name, row.bits, text::list(&row.dialects));
        f.write_str(&self.0.iter().map(line).collect::<Vec<_>>().join("\n"))
    }
}
