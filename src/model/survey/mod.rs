//! The survey determines how each weight of a table is stored (its [`State`]), and which tensors belong to it.

mod ambiguity;
mod module;
mod read;
#[cfg(test)]
mod tests;
mod tools;

use std::borrow::Cow;

use foldhash::{HashMap, HashSet};
use serde_json::Value;

use crate::format::Format;
use crate::model::dialect::{
    self, Dialect, Fault, LEGACY_FLAG, Markers, Peek, Quantized, Record, State, last_part, layer_of,
};
use crate::support::error::Result;
use crate::support::message::Code;
use crate::table::{Names, Table, Tensor, TensorInfo};

use ambiguity::Checker;
use module::{Module, Purpose};
use read::{Reader, Weights};

pub(crate) struct Survey<'a> {
    table: &'a Table<'a>,
    /// If the table has ggml's blocks, a copy of its descriptions with the decoded shapes.
    decoded: Option<Table<'static>>,
    /// The weights that are not plain.
    states: HashMap<&'a str, State>,
    /// For each weight, the tensors that become invalid when it is re-encoded.
    companions: HashMap<&'a str, Vec<&'a str>>,
    /// For each auxiliary tensor, such as a scale, the weight that it belongs to.
    owners: HashMap<&'a str, &'a str>,
    /// The calibrated scale of a layer's input, by its weight.
    input_scales: HashMap<&'a str, &'a str>,
    pub faults: Vec<Fault>,
    /// The header's markers that no marker tensor repeats: a weight's key, and the JSON.
    pub header_only: Vec<(String, String)>,
    /// The engine layouts that the source is declared to be in.
    pub layouts: Vec<(Dialect, Format)>,
}

impl<'a> Survey<'a> {
    pub fn of(table: &'a Table<'a>, peek: Peek, source_config: Option<&Value>) -> Result<Self> {
        let config = source_config.and_then(dialect::SourceConfig::of);
        let layouts = dialect::declared_layouts(&table.metadata, config);
        let mut faults = Vec::new();
        let markers = Markers::read(table, peek, &mut faults)?;
        let flags = table.infos().filter(|info| last_part(info.name()) == LEGACY_FLAG);
        let reader = Reader {
            table,
            peek,
            checker: Checker::new(table, peek, !layouts.is_empty()),
            markers: &markers,
            flags: flags.map(|flag| (&flag.name()[..flag.name().len() - LEGACY_FLAG.len()], flag)).collect(),
            layouts: &layouts,
            config,
        };

        let mut survey = Self {
            table,
            decoded: with_decoded_shapes(table)?,
            states: HashMap::default(),
            companions: HashMap::default(),
            owners: HashMap::default(),
            input_scales: HashMap::default(),
            faults,
            header_only: Vec::new(),
            layouts: layouts.clone(),
        };
        survey.add_ggml_blocks();
        let is_described = |name: &str| markers.0.contains_key(name) || reader.checker.scales_above.contains_key(name);
        let is_done = |key: &str| survey.states.contains_key(key) || survey.owners.contains_key(key);
        for module in &Module::all(table, is_described, is_done) {
            let weights = reader.read(module, &mut survey.faults);
            survey.add(&reader, module, weights);
        }
        survey.match_markers(&markers);
        Ok(survey)
    }

    /// Adds the tensors that have a ggml record. The record determines the format, regardless of names and neighbours.
    fn add_ggml_blocks(&mut self) {
        let table = self.table;
        for (info, record) in table.infos().filter_map(|info| Some((info, Record::of(&table.metadata, info)?))) {
            let key = info.name();
            match record.and_then(|record| record.state(table, key)) {
                Ok(state) => {
                    let scale = state.quantized().and_then(|layer| layer.readable.scale_keys().next());
                    let input_scale = scale.map(|_| dialect::sibling(key, "input_scale"));
                    let beside = scale.into_iter().chain(input_scale.as_deref());
                    let companions: Vec<_> = beside.filter_map(|key| table.info(key)).map(TensorInfo::name).collect();
                    self.owners.extend(companions.iter().map(|&companion| (companion, key)));
                    self.companions.insert(key, companions);
                    self.states.insert(key, state);
                }
                Err(message) => self.faults.push(Fault::fatal(key, Code::InvalidLayer.message(message))),
            }
        }
    }

    fn add(&mut self, reader: &Reader<'a, '_>, module: &Module<'a>, weights: Weights<'a>) {
        if let Some((ambiguous, _)) = weights.iter().find(|(_, state)| !state.is_understood()) {
            // Any tensor in the module may be needed to decode the weight.
            let above = reader.checker.scales_above.get(module.name).into_iter().flatten().copied();
            let beside = module.tensors.iter().map(|info| info.name()).chain(above);
            self.owners.extend(beside.map(|key| (key, ambiguous.name())));
        }
        for (info, state) in weights {
            let key = info.name();
            self.owners.remove(key);
            if state.is_understood() {
                let mut companions: Vec<_> = read::companions(module, info, &state).map(TensorInfo::name).collect();
                if state.is_plain() && module.purpose_of(info) == Purpose::Weight {
                    // These scales are all 1, or the weight would not be plain.
                    let scales = module.tensors.iter().filter(|info| module::is_weight_scale(module.name_of(info)));
                    companions.extend(scales.map(|info| info.name()));
                }
                self.owners.extend(companions.iter().map(|&companion| (companion, key)));
                let needs_input_scale =
                    |scale: &&str| self.table.info(scale).is_some_and(|scale| !reader.checker.is_one(scale));
                let input_scale =
                    companions.iter().copied().filter(|key| is_input_scale(key)).filter(needs_input_scale).min();
                self.input_scales.extend(input_scale.map(|scale| (key, scale)));
                self.companions.insert(key, companions);
            }
            if !state.is_plain() {
                self.states.insert(key, state);
            }
        }
    }

    /// Finds the markers that have no weight, and those that only the header has.
    fn match_markers(&mut self, markers: &Markers) {
        let named = self.states.keys().copied().chain(self.faults.iter().map(|fault| fault.name.as_str()));
        let claimed: HashSet<String> = named.map(|key| layer_of(key).to_owned()).collect();
        for (layer, marker) in &markers.0 {
            let key = weight_of(layer);
            if !claimed.contains(layer) {
                self.faults.push(Fault::new(
                    &key,
                    Code::StrayMarker.message("this layer has a marker, but no quantized weight"),
                ));
            } else if marker.is_header_only {
                self.header_only.push((key, marker.json()));
            }
        }
    }

    pub fn state(&self, key: &str) -> &State {
        self.states.get(key).unwrap_or(&State::Plain)
    }

    /// The weights that are not plain, in the table's order.
    pub fn layers(&self) -> impl Iterator<Item = (&'a TensorInfo, &State)> {
        self.table.infos().filter_map(|info| Some((info, self.states.get(info.name())?)))
    }

    /// Returns the quantized weights that we can decode.
    pub fn quantized(&self) -> impl Iterator<Item = (&'a str, &Quantized)> {
        self.layers().filter_map(|(info, state)| Some((info.name(), state.quantized()?)))
    }

    /// Returns the keys of the tensors that become invalid when the weight `key` is re-encoded.
    pub fn companions(&self, key: &str) -> &[&'a str] {
        self.companions.get(key).map_or(&[], Vec::as_slice)
    }

    /// The calibrated scale of the input that the weight `key` multiplies.
    pub fn input_scale(&self, key: &str) -> Option<&'a str> {
        self.input_scales.get(key).copied()
    }

    /// Whether `key` is one of the model's own tensors, rather than a scale, marker or other part of a weight.
    pub fn stands_alone(&self, key: &str) -> bool {
        self.states.contains_key(key) || !(self.owners.contains_key(key) || module::is_quantizers_name(last_part(key)))
    }

    /// Returns the weight with an unknown layout that `key` is or belongs to, if any.
    pub fn ambiguous_weight(&self, key: &'a str) -> Option<&'a str> {
        Some(self.owners.get(key).copied().unwrap_or(key)).filter(|weight| !self.state(weight).is_understood())
    }

    /// The key that the model has for the stored weight `key`: `fc.weight` for `fc.weight_packed`.
    pub fn model_key(&self, key: &'a str) -> Cow<'a, str> {
        let view = self.state(key).quantized().and_then(|layer| layer.readable.view.as_ref());
        match self.states.contains_key(key).then(|| module::layer_of_weight(key)).flatten() {
            Some(layer) if view.is_some_and(|view| view.is_bare) => layer.to_owned().into(),
            Some(layer) if last_part(key) != "weight" => weight_of(layer).into(),
            _ => key.into(),
        }
    }

    /// The names and shapes by which the model is recognised. ggml's blocks have the shapes of their values.
    pub fn names(&self) -> Names<'_> {
        Names::new(self.decoded.as_ref().unwrap_or(self.table), self.renamed())
    }

    /// The stored tensors, under those names.
    pub fn stored_names(&self) -> Names<'_> {
        Names::new(self.table, self.renamed())
    }

    /// The model's own names for the weights that a tool has renamed.
    fn renamed(&self) -> impl Iterator<Item = (String, &TensorInfo)> {
        self.layers().filter_map(|(info, _)| match self.model_key(info.name()) {
            Cow::Owned(key) => Some((key, info)),
            Cow::Borrowed(_) => None,
        })
    }
}

fn with_decoded_shapes(table: &Table) -> Result<Option<Table<'static>>> {
    if !table.metadata.keys().any(|key| Record::is_key(key)) {
        return Ok(None);
    }
    let mut decoded = Table::new();
    for info in table.infos() {
        decoded.replace(Tensor::described(match Record::of(&table.metadata, info) {
            Some(Ok(record)) => TensorInfo::new(info.name(), info.dtype(), record.shape)?,
            _ => info.clone(),
        }));
    }
    Ok(Some(decoded))
}

/// The smoothing factors for the columns of the weight `key`, if it has them.
pub(crate) fn pre_quant_scale<'t>(table: &'t Table, key: &str) -> Option<&'t TensorInfo> {
    table.info(&dialect::sibling(&weight_of(module::layer_of_weight(key)?), dialect::PRE_QUANT_SCALE))
}

/// Whether `key` is a calibrated scale of a layer's input.
pub(crate) fn is_input_scale(key: &str) -> bool {
    module::INPUT_SCALES.contains(&last_part(key))
}

fn weight_of(layer: &str) -> String {
    if layer.is_empty() { "weight".to_owned() } else { format!("{layer}.weight") }
}
