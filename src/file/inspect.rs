//! A census of a file, and the faults that would make it load wrongly.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use safetensors::Dtype;
use serde::Serialize;

use super::checkpoint::Checkpoint;
use super::compare::{LayerError, compare};
use crate::dialect::{self, Fault, Quantized, Survey};
use crate::error::{Result, printable};
use crate::format::{Element, Scaling};
use crate::memory::Scratch;
use crate::run::Hooks;
use crate::{Dialect, recipe, text};

/// What a file holds, and what is wrong with it.
#[derive(Debug, Serialize)]
pub struct Inspection {
    tensors: usize,
    bytes: u64,
    /// The number of quantized layers in each format.
    formats: BTreeMap<String, usize>,
    dtypes: BTreeMap<String, Census>,
    faults: Vec<Fault>,
    /// With a source: each layer's relative L2 error, worst first.
    errors: Vec<LayerError>,
}

#[derive(Debug, Default, Serialize)]
struct Census {
    tensors: usize,
    bytes: u64,
}

/// Inspects a safetensors file, a shard index, or a folder of shards. With `against`, the model
/// that it was made from, it also measures each quantized layer's error.
pub fn inspect_file(input: &Path, against: Option<&Path>, hooks: &mut dyn Hooks) -> Result<Inspection> {
    let file = Checkpoint::open(input)?;
    let survey = survey_of(&file)?;
    let (mut formats, mut dtypes) = (BTreeMap::new(), BTreeMap::new());
    let mut faults = survey.faults.clone();
    let detection = DetectionKeys::of(&file)?;
    for info in file.table.infos() {
        let census: &mut Census = dtypes.entry(info.dtype().to_string()).or_default();
        (census.tensors, census.bytes) = (census.tensors + 1, census.bytes + info.byte_len() as u64);
        if let Some(layer) = survey.quantized.get(info.name()) {
            *formats.entry(layer.label.clone()).or_default() += 1;
            let found = [detection.fault(info.name(), layer), scale_fault(&file, layer)?];
            faults.extend(found.into_iter().flatten().map(|message| Fault::new(info.name(), message)));
        }
    }
    let comfy_layer = survey
        .quantized
        .iter()
        .filter(|(_, layer)| layer.dialect.is_some_and(Dialect::is_comfy))
        .map(|(key, _)| key)
        .min();
    if let (Some(key), Err(refusal)) = (comfy_layer, dialect::refuse_diffusers_names(&file.table)) {
        faults.push(Fault::new(key, &refusal.to_string()));
    }
    let mut errors = Vec::new();
    if let Some(source) = against {
        let source = Checkpoint::open(source)?;
        errors = compare((&file, &survey), (&source, &survey_of(&source)?), &mut faults, hooks)?;
    }
    Ok(Inspection { tensors: file.table.len(), bytes: file.table.byte_len(), formats, dtypes, faults, errors })
}

fn survey_of(file: &Checkpoint) -> Result<Survey> {
    Survey::of(&file.table, &|name, start, len| file.peek(name, start, len), file.quantization_config.as_ref())
}

/// The matrices whose stored width ComfyUI reads to detect this model.
struct DetectionKeys(Option<(String, recipe::Matcher)>);

impl DetectionKeys {
    fn of(file: &Checkpoint) -> Result<Self> {
        let family = recipe::identify(&file.table, None)?.family;
        Ok(Self(
            family
                .map(|(family, prefix)| family.columns_read.compile().map(|matcher| (prefix, matcher)))
                .transpose()?,
        ))
    }

    fn fault(&self, key: &str, layer: &Quantized) -> Option<&'static str> {
        let (prefix, columns_read) = self.0.as_ref()?;
        let is_packed = layer.dialect == Some(Dialect::Comfy) && layer.format()?.bits() == 4;
        (is_packed && columns_read.matches(key.strip_prefix(prefix)?))
            .then_some("it is packed, but ComfyUI reads its stored width to detect the model; convert the source again")
    }
}

/// Reads all of a layer's scales, padding included, because a NaN there reaches the product.
fn scale_fault(file: &Checkpoint, layer: &Quantized) -> Result<Option<&'static str>> {
    const PIECE: usize = 1 << 20;
    let Some(readable) = &layer.readable else { return Ok(None) };
    let mut scratch = Scratch::default();
    for key in readable.scales.iter().chain(&readable.tensor_scale) {
        let (source, dtype) = (file.source(key)?, file.table.info(key).map_or(Dtype::U8, |info| info.dtype()));
        for start in (0..source.len).step_by(PIECE) {
            let bytes = source.slice(start, PIECE.min(source.len - start)).read(&mut scratch)?;
            let is_sound = match Element::of_float(dtype) {
                Some(float) => float.read_all(bytes).all(f32::is_finite),
                None if readable.packing.scheme.scaling == Scaling::Mx => !bytes.contains(&0xff),
                None => !bytes.contains(&0xff) && !bytes.contains(&0x7f),
            };
            if !is_sound {
                return Ok(Some("one of its scales is a NaN or an infinity; convert the source again"));
            }
        }
    }
    Ok(None)
}

impl Inspection {
    /// Whether anything would load wrongly.
    pub fn has_faults(&self) -> bool {
        !self.faults.is_empty()
    }
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = vec![format!("{}, {}", text::count(self.tensors, "tensor"), text::size(self.bytes))];
        let dtype = |(dtype, census): (&String, &Census)| {
            format!("  {dtype:<14}{:>8}{:>12}", census.tensors, text::size(census.bytes))
        };
        lines.extend(self.dtypes.iter().map(dtype));
        lines.push(text::count(self.formats.values().sum(), "quantized layer"));
        lines.extend(self.formats.iter().map(|(format, layers)| format!("  {format:<14}{layers:>8}")));
        if !self.errors.is_empty() {
            lines.push("Relative L2 error, worst first".to_owned());
            lines.extend(
                self.errors.iter().map(|layer| format!("  {:.4}  {:<14}{}", layer.error, layer.format, layer.name)),
            );
        }
        lines.push(if self.has_faults() { text::count(self.faults.len(), "fault") } else { "No faults".to_owned() });
        lines.extend(self.faults.iter().map(|fault| format!("  {}: {}", fault.name, fault.message)));
        f.write_str(&lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n"))
    }
}
