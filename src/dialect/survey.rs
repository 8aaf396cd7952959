//! Finds the layers of a table that are quantized already, however they are marked.

use std::collections::{HashMap, HashSet};

use safetensors::Dtype;
use serde::Serialize;
use serde_json::Value;

use super::comfy::{LEGACY_FLAG, MARKER};
use super::comfy_read::{Marker, Markers};
use super::{Dialect, comfy_read, engine, engine_config, layer_of, rows_and_width, sibling};
use crate::Format;
use crate::error::{Error, Result, error};
use crate::format::{Element, Layout, Packing, Scheme};
use crate::table::{Table, TensorInfo};

/// Reads a few bytes of a tensor: its name, the start and the length.
pub(crate) type Peek<'a> = &'a dyn Fn(&str, usize, usize) -> Result<Vec<u8>>;

/// What goes stale beside a weight when it is encoded anew.
const COMPANIONS: [&str; 9] = [
    "weight_scale",
    "weight_scale_2",
    "weight_global_scale",
    "weight_shape",
    "scale_weight",
    "input_scale",
    "input_global_scale",
    "scale_input",
    "pre_quant_scale",
];

/// A stored weight that we can decode.
#[derive(Clone, Debug)]
pub(crate) struct Readable {
    pub packing: Packing,
    /// The shape of its values.
    pub shape: Vec<usize>,
    pub is_bank: bool,
    pub scales: Option<String>,
    pub tensor_scale: Option<String>,
    pub reciprocal: bool,
}

impl Readable {
    pub fn experts(&self) -> usize {
        if self.is_bank { self.shape[0] } else { 1 }
    }

    /// Values with no scale: floats, or FP8 that was merely cast.
    pub fn plain(info: &TensorInfo, element: Element) -> Self {
        let (rows, width) = rows_and_width(info.shape());
        let packing = Packing { scheme: Scheme::plain(element), layout: Layout::PLAIN, rows, width };
        Self {
            packing,
            shape: info.shape().to_vec(),
            is_bank: false,
            scales: None,
            tensor_scale: None,
            reciprocal: false,
        }
    }
}

/// A quantized weight.
#[derive(Debug, Default)]
pub(crate) struct Quantized {
    /// How to decode it, if we can.
    pub readable: Option<Readable>,
    /// Its format in words.
    pub label: String,
    /// Who can load it. Plain FP8 and unidentified layouts have none.
    pub dialect: Option<Dialect>,
    /// The format that its marker names.
    pub marked: Option<String>,
    pub full_precision: bool,
    /// A marker or flag that it may share with other weights, and that goes with the last of them.
    pub shared: Option<String>,
    /// The marker that it should have and lacks.
    pub repair: Option<String>,
    /// Whether its last rows may be padding, with nothing to say how many.
    pub may_be_padded: bool,
}

impl Quantized {
    pub fn format(&self) -> Option<Format> {
        self.readable.as_ref()?.packing.scheme.format()
    }

    pub(super) fn new(readable: Readable, dialect: Option<Dialect>) -> Self {
        let label = readable.packing.scheme.format().map_or("", Format::name).to_owned();
        Self { readable: Some(readable), label, dialect, ..Self::default() }
    }
}

/// Something that would load wrongly, or not at all.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Fault {
    pub name: String,
    pub message: String,
    /// Whether it stops a conversion.
    #[serde(skip)]
    pub is_fatal: bool,
}

impl Fault {
    /// A fault that does not stop a conversion.
    pub fn new(name: &str, message: &str) -> Self {
        Self { name: name.to_owned(), message: message.to_owned(), is_fatal: false }
    }

    pub fn to_error(&self) -> Error {
        error!(InvalidTensor, "{}", self.message).in_tensor(&self.name)
    }
}

#[derive(Default)]
pub(crate) struct Survey {
    /// The quantized weights, by key.
    pub quantized: HashMap<String, Quantized>,
    pub faults: Vec<Fault>,
    /// The header's markers that no marker tensor repeats: a weight's key, and the JSON.
    pub header_only: Vec<(String, String)>,
    /// The engine layouts that the source is declared to be in.
    pub layouts: Vec<(Dialect, Format)>,
    /// The keys named in [`COMPANIONS`], by layer.
    companions: HashMap<String, Vec<String>>,
}

impl Survey {
    pub fn of(table: &Table, peek: Peek, source_config: Option<&Value>) -> Result<Self> {
        let mut survey = Self { layouts: engine::recorded_layouts(&table.metadata), ..Self::default() };
        survey.layouts.extend(source_config.map(engine_config::layouts).unwrap_or_default());
        for key in table.names().filter(|key| COMPANIONS.contains(&last_part(key))) {
            survey.companions.entry(layer_of(key).to_owned()).or_default().push(key.to_owned());
        }
        let markers = Markers::read(table, peek, &mut survey.faults)?;
        let flags = table.infos().filter(|info| last_part(info.name()) == LEGACY_FLAG).collect();
        let is_weight_scale = |name: &&str| {
            let part = last_part(name);
            part.contains("scale") && !["input", "pre_quant", LEGACY_FLAG].iter().any(|other| part.contains(other))
        };
        let scaled_layers = table.names().filter(is_weight_scale).map(layer_of).collect();
        let reader = Reader { table, markers: &markers, flags, scaled_layers };

        for info in table.infos().filter(|info| !is_companion(table, info.name())) {
            match reader.recognise(info, &survey.layouts, &mut survey.faults) {
                Ok(None) => {}
                Ok(Some(layer)) => drop(survey.quantized.insert(info.name().to_owned(), layer)),
                Err(message) => survey.faults.push(Fault { name: info.name().to_owned(), message, is_fatal: true }),
            }
        }
        let named = survey.quantized.keys().chain(survey.faults.iter().map(|fault| &fault.name));
        let claimed: HashSet<String> = named.map(|key| layer_of(key).to_owned()).collect();
        for (layer, marker) in &markers.0 {
            let key = if layer.is_empty() { "weight".to_owned() } else { format!("{layer}.weight") };
            if !claimed.contains(layer) {
                survey.faults.push(Fault::new(&key, "it has a marker, but no quantized weight"));
            } else if marker.is_header_only {
                survey.header_only.push((key, marker.json()));
            }
        }
        Ok(survey)
    }

    /// The keys beside the weight `key` that go stale when it is encoded anew.
    pub fn companions(&self, table: &Table, key: &str) -> Vec<String> {
        if ["weight", "weight_packed"].contains(&last_part(key)) {
            return self.companions.get(layer_of(key)).cloned().unwrap_or_default();
        }
        [format!("{key}_scale"), format!("{key}.weight_scale")]
            .into_iter()
            .filter(|key| table.get(key).is_some())
            .collect()
    }
}

fn last_part(key: &str) -> &str {
    key.rsplit_once('.').map_or(key, |(_, part)| part)
}

/// Whether `key` is a marker, a flag or a scale, and not a model's own tensor.
pub(crate) fn is_companion(table: &Table, key: &str) -> bool {
    let part = last_part(key);
    let scales_codes = |owner: &str| table.info(owner).is_some_and(|info| info.dtype().bitsize() <= 8);
    [MARKER, LEGACY_FLAG].contains(&part)
        || COMPANIONS.contains(&part)
        || part.starts_with("weight_s")
        || part == "weight_codebook"
        || key.strip_suffix("_scale").is_some_and(scales_codes)
}

struct Reader<'a> {
    table: &'a Table<'a>,
    markers: &'a Markers,
    flags: Vec<&'a TensorInfo>,
    /// The layers that hold anything like a weight's scale.
    scaled_layers: HashSet<&'a str>,
}

impl Reader<'_> {
    /// What `info` is, if it is a quantized weight; or the fault that makes it unreadable.
    fn recognise(
        &self,
        info: &TensorInfo,
        layouts: &[(Dialect, Format)],
        faults: &mut Vec<Fault>,
    ) -> Result<Option<Quantized>, String> {
        let key = info.name();
        let mut fault = |message: &str| faults.push(Fault::new(key, message));
        let fp8 = [Element::E4m3, Element::E5m2].into_iter().find(|element| element.dtype() == info.dtype());
        let is_weight = last_part(key) == "weight";
        let is_bank = fp8.is_some() && info.shape().len() >= 2;
        if let Some(marker) = self.markers.0.get(layer_of(key)).filter(|_| is_weight || is_bank) {
            return comfy_read::marked(self.table, info, marker, &mut fault).map(Some);
        }
        if info.dtype().bitsize() > 8 && last_part(key) != "weight_packed" {
            return Ok(None);
        }
        if let Some(layer) =
            layouts.iter().find_map(|&(dialect, format)| engine::read(self.table, info, dialect, format))
        {
            return Ok(Some(layer));
        }
        // Any scale beside a weight may be its own. A bare parameter's is named after it.
        let is_scaled = match last_part(key).starts_with("weight") {
            true => self.scaled_layers.contains(layer_of(key)),
            false => ["_scale", ".weight_scale"].iter().any(|end| self.table.get(&format!("{key}{end}")).is_some()),
        };
        let has = |name: &str| self.table.get(&sibling(key, name)).is_some();
        match fp8 {
            Some(element) if !is_scaled => Ok(Some(Quantized::new(Readable::plain(info, element), None))),
            Some(_) if is_weight && has("scale_weight") => {
                let flag = self
                    .flags
                    .iter()
                    .find(|flag| key.starts_with(&flag.name()[..flag.name().len() - LEGACY_FLAG.len()]));
                comfy_read::legacy(self.table, info, flag.copied(), &mut fault).map(Some)
            }
            _ if !is_scaled || !(is_bank || last_part(key).starts_with("weight")) => Ok(None),
            _ => {
                // Only FP8 under float scales has one reading. Four-bit layouts can have equal shapes.
                let name = if info.dtype() == Dtype::F8_E5M2 { Format::Fp8E5m2 } else { Format::Fp8 };
                let guess = Marker::naming(name);
                let read = fp8.and_then(|_| comfy_read::marked(self.table, info, &guess, &mut |_| {}).ok());
                Ok(Some(match read.filter(|_| !has("weight_scale_2")) {
                    Some(layer) => {
                        fault(
                            "it is FP8 with a scale but no marker, so ComfyUI ignores the scale; convert adds the marker",
                        );
                        Quantized { repair: Some(guess.json()), dialect: None, ..layer }
                    }
                    None => {
                        fault("it is quantized, but no marker or config says how, and shapes alone cannot tell");
                        Quantized { label: "an unidentified layout".to_owned(), ..Quantized::default() }
                    }
                }))
            }
        }
    }
}
