//! Reads ComfyUI's markers, and checks each marked layer against its own.

use std::collections::{BTreeMap, HashMap};

use safetensors::Dtype;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::comfy::{self, HEADER_MARKERS, MARKER, MARKER_NAMES};
use super::{Dialect, Fault, Peek, Quantized, Readable, layer_of, rows_and_width, sibling};
use crate::error::Result;
use crate::format::rotate::GROUPS;
use crate::format::{Element, Packing, Scaling, Scheme};
use crate::table::{Table, TensorInfo};
use crate::{Format, text};

const EMBEDDINGS: [&str; 5] = ["embed_tokens", "token_embedding", "word_embeddings", "shared", "wte"];
const MAX_MARKER_BYTES: usize = 1 << 16;

pub(super) struct Marker {
    fields: Map<String, Value>,
    /// Whether it comes from the header, and no marker tensor says the same.
    pub is_header_only: bool,
}

impl Marker {
    pub fn naming(format: Format) -> Self {
        Self { fields: Map::from_iter([("format".into(), comfy::marker_name(format).into())]), is_header_only: false }
    }

    pub fn json(&self) -> String {
        Value::Object(self.fields.clone()).to_string()
    }

    fn field(&self, name: &str) -> Option<&Value> {
        self.fields.get(name).or_else(|| self.fields.get("params")?.get(name))
    }

    /// A flag, by Python's idea of truth.
    fn is_set(&self, name: &str) -> bool {
        self.field(name).is_some_and(|value| match value {
            Value::Bool(set) => *set,
            Value::String(text) => !text.is_empty(),
            _ => value.as_f64().is_some_and(|number| number != 0.0),
        })
    }
}

/// Each layer's marker.
pub(super) struct Markers(pub BTreeMap<String, Marker>);

impl Markers {
    /// Reads the marker tensors, and then the header's markers, which override them.
    pub fn read(table: &Table, peek: Peek, faults: &mut Vec<Fault>) -> Result<Self> {
        let mut markers = Self(BTreeMap::new());
        let mut fault = |name: &str, message, is_fatal| faults.push(Fault { name: name.to_owned(), message, is_fatal });
        for info in table.infos().filter(|info| info.name().rsplit('.').next() == Some(MARKER)) {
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
                    fault(info.name(), format!("the layer's marker is {why}; get the file again from its source"), true)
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
                fault(HEADER_MARKERS, format!("the header's markers cannot be read: {cause}"), true);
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
                fault(&name, "the header has a marker for it, which fits no single layer".to_owned(), false);
                continue;
            };
            let tensor = markers.0.get(layer).map(|marker| &marker.fields);
            if tensor.is_some_and(|tensor| {
                ["format", "convrot", "convrot_groupsize"].iter().any(|&key| tensor.get(key) != fields.get(key))
            }) {
                fault(layer, "its marker and the header's disagree, and ComfyUI takes the header's".to_owned(), false);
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

/// Finds the layer that a name in the header means. Either of the two may lack the other's prefix.
struct Resolver<'a> {
    /// Each quantized layer under each ending of its name.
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

/// A weight with a marker. `fault` hears of what loads wrongly, but can still be read.
pub(super) fn marked(
    table: &Table,
    weight: &TensorInfo,
    marker: &Marker,
    fault: &mut dyn FnMut(&str),
) -> Result<Quantized, String> {
    let key = weight.name();
    let mut repair = None;
    let name = match marker.fields.get("format").and_then(Value::as_str) {
        Some(name) => name,
        None => {
            let name = missing_format(table, weight, marker)
                .ok_or("its marker names no format, and it has more than one reading")?;
            fault("its marker has no \"format\", so ComfyUI refuses it; convert adds it");
            let mut fields = marker.fields.clone();
            fields.insert("format".into(), name.into());
            repair = Some(Value::Object(fields).to_string());
            name
        }
    };
    let mut layer = Quantized { label: name.to_owned(), dialect: Some(Dialect::Comfy), ..Quantized::default() };
    if let Some(&(format, _)) = MARKER_NAMES.iter().find(|(_, known)| *known == name) {
        let scale =
            [format!("{key}_scale"), format!("{key}.weight_scale")].into_iter().find_map(|key| table.info(&key));
        let scale = scale.ok_or_else(|| format!("its marker says {name}, but its scale '{key}_scale' is missing"))?;
        let (readable, may_be_padded) = describe(table, weight, scale, format, marker)?;
        let Scheme { element, scaling, group } = readable.packing.scheme;
        if readable.is_bank && group > 1 {
            fault("it is a rotated expert bank, which ComfyUI multiplies wrongly; requantize it to another format");
        }
        if scaling == Scaling::Row && element != Element::I4 && scale.shape().last() != Some(&1) {
            fault("its row scales are not a column, so ComfyUI applies them along the wrong side; requantize it");
        }
        if matches!(scaling, Scaling::Mx | Scaling::Nv) && EMBEDDINGS.iter().any(|name| layer_of(key).ends_with(name)) {
            fault("it is an embedding in a block format, which ComfyUI refuses or loads as garbage; dequantize it");
        }
        layer = Quantized { may_be_padded, ..Quantized::new(readable, Some(Dialect::Comfy)) };
    }
    let full_precision = marker.is_set("full_precision_matrix_mult");
    Ok(Quantized { marked: Some(name.to_owned()), full_precision, shared: Some(sibling(key, MARKER)), repair, ..layer })
}

/// The one format that a marker without any can mean.
fn missing_format(table: &Table, weight: &TensorInfo, marker: &Marker) -> Option<&'static str> {
    let format = match weight.dtype() {
        _ if marker.field("format").is_some() => {
            return MARKER_NAMES
                .iter()
                .map(|&(_, name)| name)
                .find(|&name| marker.field("format") == Some(&name.into()));
        }
        // INT4 is stored as I8 too, but its marker has no "convrot" and its scales are no column.
        Dtype::I8 if marker.is_set("convrot") => Format::Int8,
        Dtype::F8_E4M3 => Format::Fp8,
        Dtype::F8_E5M2 => Format::Fp8E5m2,
        _ => return None,
    };
    let scale = table.info(&format!("{}_scale", weight.name()))?;
    (Element::of_float(scale.dtype()).is_some() && (scale.shape().len() != 1 || scale.elements() == 1))
        .then(|| comfy::marker_name(format))
}

/// FP8 whose scale is called `scale_weight`.
pub(super) fn legacy(
    table: &Table,
    weight: &TensorInfo,
    flag: Option<&TensorInfo>,
    fault: &mut dyn FnMut(&str),
) -> Result<Quantized, String> {
    let scale = table.info(&sibling(weight.name(), "scale_weight")).ok_or("its scale is missing")?;
    let format = if weight.dtype() == Dtype::F8_E5M2 { Format::Fp8E5m2 } else { Format::Fp8 };
    if flag.is_none() || table.metadata.contains_key(HEADER_MARKERS) {
        fault("it has a legacy scale that ComfyUI ignores, for lack of a working scaled_fp8 flag; requantize it");
    }
    Ok(Quantized {
        marked: Some(comfy::marker_name(format).to_owned()),
        full_precision: flag.is_some_and(|flag| flag.elements() == 2),
        shared: flag.map(|flag| flag.name().to_owned()),
        ..Quantized::new(describe(table, weight, scale, format, &Marker::naming(format))?.0, Some(Dialect::ComfyLegacy))
    })
}

/// Checks a weight and its scales against `format`. Also says whether its true height is unknown.
fn describe(
    table: &Table,
    weight: &TensorInfo,
    scale: &TensorInfo,
    format: Format,
    marker: &Marker,
) -> Result<(Readable, bool), String> {
    let (key, stored, element) = (weight.name(), weight.shape(), format.traits().element);
    let misfit = |info: &TensorInfo| {
        format!("it is marked as {format}, which '{}', {} {:?}, does not fit", info.name(), info.dtype(), info.shape())
    };
    // numpy has no FP8, so its codes may come as bytes.
    let is_fp8_as_bytes = weight.dtype() == Dtype::U8 && matches!(element, Element::E4m3 | Element::E5m2);
    if (weight.dtype() != element.dtype() && !is_fp8_as_bytes) || weight.elements() == 0 {
        return Err(misfit(weight));
    }
    let is_bank = stored.len() == 3 && (key.ends_with(".weight") || scale.elements() > 1);
    let experts = if is_bank { stored[0] } else { 1 };
    let (stored_rows, stored_width) = rows_and_width(&stored[usize::from(is_bank)..]);
    let width = stored_width * 8 / element.bits();
    let mut scheme = Scheme { group: 1, ..format.scheme(width) };
    if format == Format::Int4Convrot || (format == Format::Int8 && marker.is_set("convrot")) {
        let group = marker.field("convrot_groupsize").map_or(Some(256), Value::as_u64).unwrap_or(0) as usize;
        if !GROUPS.contains(&group) || !width.is_multiple_of(group) {
            return Err(format!("its convrot_groupsize must be one of {GROUPS:?} and divide its width, {width}"));
        }
        scheme.group = group;
    }

    let mut packing = Packing { scheme, layout: comfy::layout(format), rows: stored_rows, width };
    let mut readable = Readable { is_bank, ..Readable::plain(weight, element) };
    let is_per_tensor =
        |info: &TensorInfo| Element::of_float(info.dtype()).is_some() && [1, experts].contains(&info.elements());
    let mut may_be_padded = false;
    if matches!(scheme.scaling, Scaling::Mx | Scaling::Nv) {
        if stored.len() != 2 + usize::from(is_bank) || !width.is_multiple_of(format.traits().width_multiple) {
            return Err(misfit(weight));
        }
        if scale.dtype().bitsize() != 8 || scale.byte_len() != experts * packing.scales_len() {
            return Err(misfit(scale));
        }
        if scheme.scaling == Scaling::Nv {
            let second = table.info(&format!("{key}_scale_2"));
            let second =
                second.ok_or_else(|| format!("its marker says nvfp4, but its scale '{key}_scale_2' is missing"))?;
            readable.tensor_scale =
                Some(is_per_tensor(second).then(|| second.name().to_owned()).ok_or_else(|| misfit(second))?);
        }
        readable.scales = Some(scale.name().to_owned());
        let rows = true_rows(table, weight, marker, &packing)?;
        (packing.rows, may_be_padded) = (rows.unwrap_or(stored_rows), rows.is_none());
    } else if is_per_tensor(scale) {
        packing.scheme.scaling = Scaling::Tensor;
        readable.tensor_scale = Some(scale.name().to_owned());
    } else if let Some(float) = Element::of_float(scale.dtype()).filter(|_| is_per_row(scale, experts * stored_rows)) {
        (packing.scheme.scaling, packing.layout.float_scales) = (Scaling::Row, float);
        readable.scales = Some(scale.name().to_owned());
    } else {
        return Err(misfit(scale));
    }
    match &mut readable.shape[usize::from(is_bank)..] {
        [rows, columns] => (*rows, *columns) = (packing.rows, width),
        _ if element.bits() == 4 => return Err(misfit(weight)),
        _ => {}
    }
    Ok((Readable { packing, ..readable }, may_be_padded))
}

/// Whether there is one scale for each row; `[1, N]` has one for each column.
fn is_per_row(scale: &TensorInfo, rows: usize) -> bool {
    scale.elements() == rows && !matches!(scale.shape(), [1, columns] if *columns > 1)
}

/// The number of rows before padding, if the marker or the bias tells.
fn true_rows(table: &Table, weight: &TensorInfo, marker: &Marker, stored: &Packing) -> Result<Option<usize>, String> {
    let fits = |rows: &usize| (1..=stored.rows).contains(rows) && stored.rows - rows < stored.layout.row_multiple;
    if let Some(given) = marker.field("orig_shape") {
        return match Vec::<usize>::deserialize(given).as_deref() {
            Ok([.., rows, width]) if fits(rows) && *width == stored.width => Ok(Some(*rows)),
            _ => Err(format!("its marker's orig_shape, {given}, does not fit its stored shape {:?}", weight.shape())),
        };
    }
    Ok(table.info(&sibling(weight.name(), "bias")).and_then(|bias| bias.shape().last().copied()).filter(fits))
}
