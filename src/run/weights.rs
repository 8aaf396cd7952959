//! Describes a table as the model's weights: for each one, its format, its decoded shape and the tensors that store it.

use foldhash::HashSet;
use serde_json::Value;

use super::Context;
use crate::container::gguf;
use crate::format::{Element, Format, Planes, Role};
use crate::model::dialect::{Dialect, Layer, Quantized, Record, sibling};
use crate::model::survey::Survey;
use crate::support::error::Result;
use crate::table::{Table, TensorInfo};

pub(crate) struct Weight {
    /// The model's own name, such as `fc.weight` for the tensor `fc.weight_packed`.
    pub name: String,
    /// The name of a float type or of a ggml type, or of a format that is stored exactly as the encoder stores it.
    pub format: Option<&'static str>,
    /// Set for the quantized weights that have a format.
    pub dialect: Option<Dialect>,
    /// The name of the layout in reports.
    pub layout: String,
    pub ggml_type: Option<u32>,
    pub shape: Vec<usize>,
    /// The position in the table of each plane's tensor.
    pub parts: Planes<Option<usize>>,
    /// The same for the branch. It is empty if there is none.
    pub branch: Vec<Option<usize>>,
}

impl Context {
    /// Whether every tensor of the table is known to be unquantized.
    pub(crate) fn is_plain(&self, table: &Table) -> bool {
        let survey = Survey::of(table, &|name, start, len| self.peek(table, name, start, len), None);
        survey.is_ok_and(|survey| table.names().all(|key| survey.state(key).is_plain()))
    }

    /// Lists every tensor as a weight, except markers and the scales of the weights that can be decoded.
    pub(crate) fn weights(&self, table: &Table, source_config: Option<&Value>) -> Result<Vec<Weight>> {
        let survey = Survey::of(table, &|name, start, len| self.peek(table, name, start, len), source_config)?;
        if let Some(fault) = survey.faults.iter().find(|fault| fault.is_fatal) {
            return Err(fault.to_error());
        }
        let mut hidden = HashSet::default();
        for (key, layer) in survey.quantized() {
            let markers = layer.shared_record(key);
            let planes = layer.readable.side_planes.iter().map(|(_, key)| &**key).chain(layer.readable.branch_keys());
            hidden.extend(planes.chain(markers.as_deref()).filter_map(|key| table.position(key)));
            hidden.extend(table.position(&sibling(key, "weight_shape")));
        }
        let listed = table.infos().enumerate().filter(|(position, _)| !hidden.contains(position));
        Ok(listed.map(|(position, info)| describe(table, &survey, position, info)).collect())
    }
}

fn describe<'a>(table: &Table, survey: &Survey<'a>, position: usize, info: &'a TensorInfo) -> Weight {
    let state = survey.state(info.name());
    let mut weight = Weight {
        name: info.name().to_owned(),
        format: None,
        dialect: None,
        layout: state.label(),
        ggml_type: None,
        shape: info.shape().to_vec(),
        parts: Planes::default().with(Role::Codes, Some(position)),
        branch: Vec::new(),
    };
    if state.is_plain() {
        let is_it =
            |format: &Format| format.is_float() && Some(format.traits().element) == Element::of_float(info.dtype());
        weight.format = Format::all().find(is_it).map(Format::name);
        weight.ggml_type = gguf::plain_type(info.dtype());
    }
    if let Some(layer) = state.quantized() {
        weight.name = survey.model_key(info.name()).into_owned();
        weight.shape = layer.readable.shape.to_vec();
        (weight.format, weight.dialect) = exact_format(layer).map(|(format, dialect)| (format.name(), dialect)).unzip();
        layer.readable.side_planes.iter().for_each(|(role, key)| weight.parts[*role] = table.position(key));
        weight.branch = layer.readable.branch_keys().map(|key| table.position(key)).collect();
    }
    if let Some(Ok(Record { size, shape })) = Record::of(&table.metadata, info) {
        (weight.format, weight.dialect) = (Some(size.name), Some(Dialect::Ggml));
        (weight.name, weight.ggml_type, weight.shape) = (info.name().to_owned(), Some(size.number), shape);
    }
    weight
}

/// Other tools write variants, such as another rotation or scales in BF16. A loader that went by the name of the
/// nearest format would compute wrong values from those, so they get no name.
fn exact_format(layer: &Quantized) -> Option<(Format, Dialect)> {
    let (format, dialect, stored) = (layer.format()?, layer.dialect()?, &layer.readable);
    let is_written = dialect.formats().contains(&format) || dialect.has_with_input_scale(format);
    if !is_written || stored.column_scales.is_some() || stored.view.is_some() {
        return None;
    }
    let shape = [stored.packing.rows, stored.packing.width];
    // The rank has no effect on the packing.
    let ours = dialect.entries(&Layer { rank: 1, ..Layer::plain("layer.weight", format, &shape) }).ok()?;
    (ours.packing == stored.packing && ours.reciprocal == stored.reciprocal).then_some((format, dialect))
}
