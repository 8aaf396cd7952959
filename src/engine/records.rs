//! Keeps the markers, flags and metadata that describe each layer's format correct during a conversion.

use std::collections::BTreeSet;

use foldhash::HashMap;
use indexmap::IndexMap;

use super::layer::{Conversion, Decision, quantizations};
use super::request::Request;
use crate::format::Format;
use crate::model::dialect::{
    self, Convention, Dialect, Entry, HEADER_MARKERS, LAYOUTS_KEY, Record, State, Tool, sibling,
};

/// Changes to a table that need no encoding.
#[derive(Default)]
pub(crate) struct Changes {
    pub removed: Vec<String>,
    pub renamed: Vec<(String, String)>,
    pub added: Vec<Entry>,
    pub metadata: Vec<(String, Option<String>)>,
}

pub(crate) struct Records<'a> {
    request: &'a Request<'a>,
    /// For each marker or flag that several weights share, the number of weights that still use it.
    users: HashMap<String, usize>,
    /// The key of the model-wide flag that the result needs, and its entry until a step has added it.
    flag_key: Option<String>,
    flag: Option<Entry>,
    /// A weight in an unknown layout may depend on any flag, so no flag is removed then.
    has_unknown_layouts: bool,
    /// The metadata value that lists the table's layouts: during the conversion (old and new), and after it.
    layouts_during: Option<String>,
    layouts_after: Option<String>,
}

impl<'a> Records<'a> {
    pub fn new(request: &'a Request<'a>, decisions: &[Decision], flag: Option<Entry>) -> Self {
        let mut users: HashMap<String, usize> = HashMap::default();
        let records = request.survey.quantized().filter_map(|(key, layer)| layer.shared_record(key));
        records.for_each(|record| *users.entry(record).or_default() += 1);

        let written = quantizations(decisions).filter(|_| request.dialect.has_config());
        let formats: BTreeSet<_> = written.map(|layer| layer.format).collect();
        let new: Vec<_> = formats.into_iter().map(|format| (request.dialect, format)).collect();
        let stays = |(dialect, _): &&(Dialect, Format)| {
            let may_be_in_it =
                |state: &State| state.dialect().map_or(!state.is_understood(), |theirs| theirs == *dialect);
            decisions.iter().any(|layer| layer.format.is_none() && may_be_in_it(layer.weight.state))
        };
        let old = || request.survey.layouts.iter().filter(|layout| !new.contains(layout));
        Self {
            request,
            users,
            flag_key: flag.as_ref().map(|flag| flag.key.clone()),
            flag: flag.filter(|flag| request.table.get(&flag.key).is_none()),
            has_unknown_layouts: request
                .survey
                .layers()
                .any(|(_, state)| !state.is_understood() && state.dialect().is_none()),
            layouts_during: dialect::layouts_text(&new.iter().chain(old()).copied().collect::<Vec<_>>()),
            layouts_after: dialect::layouts_text(&new.iter().chain(old().filter(stays)).copied().collect::<Vec<_>>()),
        }
    }

    /// The markers that the result needs and the source lacks, by their weights' keys.
    pub fn missing_markers(&self) -> Vec<(&'a str, String)> {
        let layers = self.request.survey.quantized().filter(|_| self.request.dialect.is_comfy());
        let mut markers: Vec<_> = layers.filter_map(|(key, layer)| Some((key, layer.repair()?))).collect();
        markers.sort();
        markers
    }

    /// Moves markers from the header into tensors, where they cannot go stale, and adds any missing markers.
    pub fn for_markers(&self, is_dropped: impl Fn(&'a str) -> bool) -> Changes {
        let table = self.request.table;
        let moved = self.request.survey.header_only.iter().map(|(key, json)| (key.as_str(), json.clone()));
        let markers = moved.chain(self.missing_markers()).filter(|(key, _)| !is_dropped(key));
        let entries = markers.map(|(key, json)| dialect::marker_entry(key, json));
        let entries: IndexMap<_, _> = entries.map(|entry| (entry.key.clone(), entry)).collect();
        Changes {
            removed: entries.keys().filter(|key| table.get(key).is_some()).cloned().collect(),
            renamed: Vec::new(),
            added: entries.into_values().collect(),
            metadata: Vec::from_iter(
                table.metadata.contains_key(HEADER_MARKERS).then(|| (HEADER_MARKERS.to_owned(), None)),
            ),
        }
    }

    /// Removes the records of the weight's old format, and adds those of its new one.
    pub fn for_layer(&mut self, layer: Conversion) -> Changes {
        let (request, weight, mut changes) = (self.request, layer.weight, Changes::default());
        let reused = layer.reusable_input_scale(request);
        let stale = request.survey.companions(weight.key).iter().filter(|&&key| Some(key) != reused);
        changes.removed.extend(stale.map(|&key| key.to_owned()).chain(self.release_shared_record(layer)));
        if let Some((old, name)) = reused.zip(request.dialect.input_scale_name()) {
            let new = sibling(old, name);
            changes.renamed.extend((new != old).then(|| (old.to_owned(), new)));
        }
        // torchao's files describe each quantized weight in the metadata, under the weight's key.
        let is_torchao =
            weight.state.quantized().is_some_and(|it| matches!(it.convention, Convention::Tool(Tool::Torchao)));
        if is_torchao && request.table.metadata.contains_key(&*weight.new_key) {
            changes.metadata.push((weight.new_key.to_string(), Some(r#"{"_type": "Tensor"}"#.to_owned())));
        }
        let (old, is_recorded) =
            (Record::key(weight.key), request.dialect == Dialect::Ggml && !layer.format.is_float());
        if request.table.metadata.contains_key(&old) && !(is_recorded && weight.key == weight.new_key) {
            changes.metadata.push((old, None));
        }
        changes
            .metadata
            .extend(is_recorded.then(|| (Record::key(&weight.new_key), Some(layer.format.name().to_owned()))));
        changes.added.extend(self.flag.take());
        changes
    }

    /// Returns the shared marker or flag that can be removed because this layer was its last user.
    fn release_shared_record(&mut self, layer: Conversion) -> Option<String> {
        let record = layer.weight.state.quantized()?.shared_record(layer.weight.key)?;
        let left = self.users.get_mut(&record)?;
        *left -= 1;
        let may_be_needed = self.has_unknown_layouts && record.ends_with(dialect::LEGACY_FLAG);
        (*left == 0 && self.flag_key.as_ref() != Some(&record) && !may_be_needed).then_some(record)
    }

    /// Updates the list of layouts in the metadata. Only the plan's first and last steps change it.
    pub fn for_step(&self, is_first: bool, is_last: bool) -> Changes {
        let mut changes = Changes::default();
        if is_first && self.layouts_during.as_ref() != self.request.table.metadata.get(LAYOUTS_KEY) {
            changes.metadata.push((LAYOUTS_KEY.to_owned(), self.layouts_during.clone()));
        }
        if is_last && self.layouts_after != self.layouts_during {
            changes.metadata.push((LAYOUTS_KEY.to_owned(), self.layouts_after.clone()));
        }
        changes
    }
}
