//! The table of formats, for bindings and users.

use std::fmt;

use serde::Serialize;

use super::{gguf, kitchen, serving};
use crate::format::family::svdquant::{DEFAULT_RANK, FLOATS};
use crate::format::{Format, Layout, Packing, Quality};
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
    /// The size of a 4096 x 4096 layer with its scales, as a share of its size in BF16.
    size: f64,
    /// The typical relative L2 error on trained weights.
    typical_error: f64,
    quality: Quality,
    width_multiple: usize,
    dialects: Vec<Dialect>,
    /// Its name in ComfyUI's markers.
    marker: Option<&'static str>,
    /// Whether `auto` or a budget may choose it.
    automatic: bool,
    needs_profile: bool,
}

fn relative_size(format: Format) -> f64 {
    const SIDE: usize = 4096;
    let packing = Packing {
        scheme: format.scheme(SIDE),
        layout: Layout::row_major(format.traits().family),
        rows: SIDE,
        width: SIDE,
    };
    let branch = if packing.scheme.family.has_branch() { FLOATS.bytes(SIDE * (2 * DEFAULT_RANK + 1)) } else { 0 };
    (packing.lens().total() + branch) as f64 / (2 * SIDE * SIDE) as f64
}

/// Lists the formats.
pub fn formats() -> FormatTable {
    let row = |format: Format| Row {
        name: format,
        aliases: format.traits().aliases,
        bits: format.bits(),
        is_float: format.is_float(),
        size: relative_size(format),
        typical_error: format.traits().typical_error,
        quality: Quality::of_error(format.traits().typical_error),
        width_multiple: format.traits().width_multiple,
        dialects: Dialect::ALL
            .iter()
            .copied()
            .filter(|it| it.formats().contains(&format) || it.has_with_input_scale(format))
            .collect(),
        marker: Some(dialect::marker_name(format)).filter(|name| !name.is_empty()),
        automatic: [kitchen::FORMATS, serving::FORMATS, gguf::FORMATS].concat().contains(&format),
        needs_profile: format.needs_profile(),
    };
    FormatTable(Format::all().map(row).collect())
}

impl fmt::Display for FormatTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<14}{:>14}{:>14}  {:<15}Dialects", "Format", "Size vs. BF16", "Weight error", "Quality")?;
        self.0.iter().try_for_each(|row| {
            let (size, error, dialects) = (100.0 * row.size, 100.0 * row.typical_error, text::list(&row.dialects));
            write!(f, "\n{:<14}{size:>13.0}%{error:>13.1}%  {:<15}{dialects}", row.name, row.quality)
        })
    }
}
