//! Reads ComfyUI's markers, from their tensors and from the header.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::comfy::{HEADER_MARKERS, MARKER};
use super::{Fault, Peek, last_part, layer_of};
use crate::format::rotate;
use crate::support::error::Result;
use crate::support::message::Code;
use crate::support::text;
use crate::table::Table;

const MAX_MARKER_BYTES: usize = 1 << 16;

#[derive(Default)]
pub(crate) struct Marker {
    pub fields: Map<String, Value>,
    /// Whether it comes from the header, and no marker tensor says the same.
    pub is_header_only: bool,
}

impl Marker {
    pub fn json(&self) -> String {
        Value::Object(self.fields.clone()).to_string()
    }

    pub fn field(&self, name: &str) -> Option<&Value> {
        self.fields.get(name).or_else(|| self.fields.get("params")?.get(name))
    }

    /// Reads an integer field. Returns 0 if the value is not a non-negative integer.
    pub fn count(&self, name: &str, default: usize) -> usize {
        self.field(name).map_or(default, |value| value.as_u64().unwrap_or(0) as usize)
    }

    /// The size of the rotation of rows of `width` values.
    pub fn rotation(&self, width: usize) -> Result<usize, String> {
        Some(self.count("convrot_groupsize", 256))
            .filter(|size| rotate::SIZES.contains(size) && width.is_multiple_of(*size))
            .ok_or_else(|| {
                format!("its convrot_groupsize must be one of {:?} and divide its width, {width}", rotate::SIZES)
            })
    }

    /// Reads a flag, using Python's truthiness.
    pub fn is_set(&self, name: &str) -> bool {
        self.field(name).is_some_and(|value| match value {
            Value::Bool(set) => *set,
            Value::String(text) => !text.is_empty(),
            _ => value.as_f64().is_some_and(|number| number != 0.0),
        })
    }
}

/// Each layer's marker.
pub(crate) struct Markers(pub BTreeMap<String, Marker>);

impl Markers {
    /// Reads the marker tensors, and then the header's markers, which override them.
    pub fn read(table: &Table, peek: Peek, faults: &mut Vec<Fault>) -> Result<Self> {
        let mut markers = Self(BTreeMap::new());
        for info in table.infos().filter(|info| last_part(info.name()) == MARKER) {
            let parsed = match info.byte_len() {
                0 => Err("empty".to_owned()),
                len if len > MAX_MARKER_BYTES => Err(format!("larger than {MAX_MARKER_BYTES} bytes")),
                len => parse(&peek(info.name(), 0, len)?),
            };
            match parsed {
                Ok(fields) => {
                    drop(markers.0.insert(layer_of(info.name()).to_owned(), Marker { fields, is_header_only: false }))
                }
                Err(why) => {
                    let text = format!("the layer's marker is {why}. Download or copy the file again");
                    faults.push(Fault::fatal(info.name(), Code::InvalidMarker.message(text)));
                }
            }
        }

        #[derive(Deserialize)]
        struct Header {
            layers: BTreeMap<String, Value>,
        }
        let layers = match table.metadata.get(HEADER_MARKERS).map(|json| text::parse_json::<Header>(json)) {
            None => return Ok(markers),
            Some(Ok(header)) => header.layers,
            Some(Err(cause)) => {
                let text = format!("the header's markers cannot be read: {cause}");
                faults.push(Fault::fatal(HEADER_MARKERS, Code::InvalidMarker.message(text)));
                return Ok(markers);
            }
        };
        let resolver = Resolver::new(table);
        for (name, value) in layers {
            let fields = match value {
                Value::Object(fields) => fields,
                format => Map::from_iter([("format".to_owned(), format)]),
            };
            let Some(layer) = resolver.resolve(&name) else {
                let text = "the header has a marker for this name, but no layer matches it";
                faults.push(Fault::new(&name, Code::StrayMarker.message(text)));
                continue;
            };
            let tensor = markers.0.get(layer).map(|marker| &marker.fields);
            if tensor.is_some_and(|tensor| {
                ["format", "convrot", "convrot_groupsize"].iter().any(|&key| tensor.get(key) != fields.get(key))
            }) {
                let text = "the layer's marker disagrees with the one in the header, which ComfyUI uses";
                faults.push(Fault::new(layer, Code::InvalidMarker.message(text)));
            }
            if tensor != Some(&fields) {
                markers.0.insert(layer.to_owned(), Marker { fields, is_header_only: true });
            }
        }
        Ok(markers)
    }
}

fn parse(bytes: &[u8]) -> Result<Map<String, Value>, String> {
    if bytes.iter().all(|&byte| byte == 0) {
        return Err("all zeros".to_owned());
    }
    serde_json::from_slice(bytes).map_err(|cause| format!("not a JSON object ({cause})"))
}

/// Finds the layer that a name in the header refers to. Either name may have a prefix that the other lacks.
struct Resolver<'a> {
    /// The quantized layers, indexed by every suffix of their names.
    by_ending: HashMap<&'a str, Vec<&'a str>>,
    table: &'a Table<'a>,
}

fn endings(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |rest| Some(rest.split_once('.')?.1)).take(8)
}

impl<'a> Resolver<'a> {
    fn new(table: &'a Table) -> Self {
        let mut by_ending: HashMap<_, Vec<_>> = HashMap::new();
        let codes = table.infos().filter(|info| info.dtype().bitsize() <= 8 && info.shape().len() >= 2);
        for layer in codes.map(|info| layer_of(info.name())) {
            endings(layer).for_each(|ending| by_ending.entry(ending).or_default().push(layer));
        }
        Self { by_ending, table }
    }

    fn resolve(&self, name: &'a str) -> Option<&'a str> {
        let exists = |layer: &&str| self.table.get(&format!("{layer}.weight")).is_some();
        // Of `blocks.0` and `refiner.blocks.0`, the header means the shorter.
        let prefixed = || self.by_ending.get(name)?.iter().copied().min_by_key(|layer| layer.len());
        Some(name).filter(exists).or_else(prefixed).or_else(|| endings(name).find(exists))
    }
}
