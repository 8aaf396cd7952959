//! Turns the decisions on layers into steps, each of which leaves the table loadable.

use std::borrow::Cow;

use foldhash::{HashMap, HashMapExt, HashSet, HashSetExt};
use indexmap::IndexMap;

use super::select::{Candidate, Selector};
use super::{Destination, Planner, Step};
use crate::dialect::{self, Entry, HEADER_MARKERS, LAYOUTS_KEY, Layer, Readable, is_companion, layer_of};
use crate::error::{Result, error};
use crate::format::{Element, Encoding, Scaling};
use crate::memory::Device;
use crate::options::Scales;
use crate::{Dialect, Format};

impl Planner<'_> {
    pub(super) fn assemble(
        &self,
        selector: &Selector,
        candidates: &[Candidate],
        destination: Destination,
    ) -> Result<Vec<Step>> {
        let mut layers = self.layer_steps(candidates)?;
        let mut converted = HashSet::with_capacity(candidates.len());
        converted.extend(candidates.iter().filter(|layer| layer.format.is_some()).map(|layer| layer.key));
        let mut housekeeping = self.housekeeping(selector, &converted)?;
        // A model with nothing to convert is left as it is, unless it is asked for in floats, or is a file to repair.
        let needs_repair =
            self.dialect.is_comfy() && self.survey.quantized.values().any(|layer| layer.repair.is_some());
        let is_wanted =
            (self.dequantizes() && !housekeeping.is_empty()) || (needs_repair && destination == Destination::File);
        if layers.is_empty() && !is_wanted {
            return Ok(layers);
        }

        let metadata = self.model.recipe.metadata.iter();
        housekeeping.metadata.extend(metadata.map(|(key, value)| (key.clone(), Some(value.clone()))));
        // The layers come last: while anything is left to do, a layer is too, so a second call takes up the job.
        let mut steps = vec![self.marker_step(selector)?, housekeeping];
        steps.retain(|step| !step.is_empty());
        if !layers.is_empty() {
            steps.extend(self.cast_steps(selector, &converted)?);
        }
        layers.splice(..0, steps);
        self.record_layouts(candidates, &mut layers);
        Ok(layers)
    }

    /// One step for each converted layer, or for each group that shares a marker or a scale.
    fn layer_steps(&self, candidates: &[Candidate]) -> Result<Vec<Step>> {
        let mut users: HashMap<&str, usize> = HashMap::default();
        self.survey
            .quantized
            .values()
            .filter_map(|layer| layer.shared.as_deref())
            .for_each(|key| *users.entry(key).or_default() += 1);

        let mut steps: Vec<Step> = Vec::with_capacity(candidates.len());
        let mut step_of_group: HashMap<Cow<str>, usize> = HashMap::with_capacity(candidates.len());
        for candidate in candidates {
            let (Some(format), Some(taken)) = (candidate.format, &candidate.taken) else { continue };
            let entries =
                self.entries(candidate, taken, format).map_err(|_| error!(Internal, "a chosen format does not fit"))?;
            let scheme = entries.packing.scheme;
            let fused = (self.dialect.has_config() && scheme.scaling.has_tensor_scale())
                .then(|| dialect::fused_group(&candidate.new_key))
                .flatten();
            let shares_amax = fused.is_some();
            let group = fused.map_or(Cow::from(layer_of(&candidate.new_key)), Cow::from);
            let index = *step_of_group.entry(group).or_insert_with(|| {
                steps.push(Step { shares_amax, ..Step::named(candidate.key) });
                steps.len() - 1
            });
            let step = &mut steps[index];

            let mut encoding = Encoding {
                search: self.options.scales != Some(Scales::Absmax),
                ..Encoding::new(scheme, entries.packing.width)
            };
            if matches!(scheme.element, Element::E4m3 | Element::E5m2) && scheme.scaling != Scaling::Mx {
                encoding.top =
                    taken.rule.and_then(|(_, rule)| rule.top).map_or(encoding.top, |top| top.min(encoding.top));
                if taken.source.packing.scheme.element == Element::F16 {
                    // A loader that computes in F16 must be able to invert the scale.
                    encoding.least_scale = 1.0 / Element::F16.largest();
                }
            } else if entries.reciprocal {
                encoding.least_scale = f32::MIN_POSITIVE;
            }
            step.add_job(self.table, candidate.key, &taken.source, entries, encoding, self.options.device)?;
            self.survey.companions(self.table, candidate.key).iter().for_each(|key| step.remove(key));
        }

        let flag = self.legacy_flag(candidates);
        for step in &mut steps {
            let shared = step.jobs.iter().filter_map(|job| self.survey.quantized.get(&job.name)?.shared.as_deref());
            for key in shared.collect::<Vec<_>>() {
                let left = users.entry(key).and_modify(|count| *count -= 1).or_default();
                if *left == 0 && flag.as_ref().is_none_or(|flag| flag.key != key) {
                    step.remove(key);
                }
            }
        }
        if let (Some(first), Some(flag)) = (steps.first_mut(), flag.filter(|flag| self.table.get(&flag.key).is_none()))
        {
            first.add_output(flag, Device::Cpu)?;
        }
        Ok(steps)
    }

    fn legacy_flag(&self, candidates: &[Candidate]) -> Option<Entry> {
        let needs_full_precision = |layer: &Candidate| {
            layer
                .format
                .zip(layer.taken.as_ref())
                .is_some_and(|(format, taken)| self.is_full_precision(layer, taken, format))
        };
        let is_legacy = self.dialect == Dialect::ComfyLegacy && !self.dequantizes();
        is_legacy.then(|| dialect::legacy_flag(&self.model.prefix, candidates.iter().any(needs_full_precision)))
    }

    /// Moves the header's markers into tensors, where they cannot go stale, and writes the markers
    /// that are missing. It comes first, so that each later step deals with tensors alone.
    fn marker_step(&self, selector: &Selector) -> Result<Step> {
        let mut step = Step::named("markers");
        let mut repairs: Vec<_> =
            self.survey.quantized.iter().filter_map(|(key, layer)| Some((key, layer.repair.as_ref()?))).collect();
        repairs.sort();
        let moved = self.survey.header_only.iter().map(|(key, json)| (key, json));
        let markers = moved.chain(repairs.into_iter().filter(|_| self.dialect.is_comfy()));
        let entries = markers
            .filter(|(key, _)| !selector.is_dropped(key))
            .map(|(key, json)| dialect::marker_entry(key, json.clone()));
        for (key, entry) in entries.map(|entry| (entry.key.clone(), entry)).collect::<IndexMap<_, _>>() {
            step.removed.extend(self.table.get(&key).map(|_| key));
            step.add_output(entry, Device::Cpu)?;
        }
        if self.table.metadata.contains_key(HEADER_MARKERS) {
            step.metadata.push((HEADER_MARKERS.to_owned(), None));
        }
        Ok(step)
    }

    /// Drops, renames and attaches what the recipe says.
    fn housekeeping(&self, selector: &Selector, converted: &HashSet<&str>) -> Result<Step> {
        let mut step = Step::named("renames and attachments");
        for key in self.table.names().filter(|key| !converted.contains(key)) {
            if selector.is_dropped(key) {
                step.removed.push(key.to_owned());
            } else if selector.new_key(key) != key && !self.survey.quantized.contains_key(key) && !self.is_cast(key) {
                step.renamed.push((key.to_owned(), selector.new_key(key).into_owned()));
            }
        }
        for (key, file) in self.model.recipe.attach.iter().filter(|(key, _)| self.table.get(key).is_none()) {
            let folder = self.options.folder.as_ref().ok_or_else(|| {
                error!(InvalidOptions, "recipe {} needs {file}; set folder to where it lies", self.model.recipe.name)
            })?;
            let path = folder.join(file);
            let bytes = std::fs::read(&path).map_err(|cause| {
                error!(
                    Io,
                    "{}: recipe {} needs this file beside the weights: {cause}",
                    path.display(),
                    self.model.recipe.name
                )
            })?;
            step.add_output(Entry::bytes(key.clone(), bytes), Device::Cpu)?;
        }
        Ok(step)
    }

    /// Whether `cast_rest` applies to `key`, if no rule converts it.
    fn is_cast(&self, key: &str) -> bool {
        let (Some(format), Some(info)) = (self.model.recipe.cast_rest, self.table.info(key)) else { return false };
        let differs = Element::of_float(info.dtype()).is_some_and(|element| element != format.traits().element);
        differs && info.elements() > 0 && self.relative(key).is_some() && !is_companion(self.table, key)
    }

    fn cast_steps(&self, selector: &Selector, converted: &HashSet<&str>) -> Result<Vec<Step>> {
        let format = self.model.recipe.cast_rest.unwrap_or(Format::Bf16);
        let mut steps = Vec::new();
        for info in self.table.infos().filter(|info| self.is_cast(info.name())) {
            let key = info.name();
            let layer = Layer {
                key: &selector.new_key(key),
                format,
                shape: info.shape(),
                is_bank: false,
                full_precision: false,
                input_scale: None,
            };
            if let (Ok(entries), false) =
                (self.dialect.entries(&layer), converted.contains(key) || selector.is_dropped(key))
            {
                let source = Readable::plain(info, Element::of_float(info.dtype()).unwrap_or(Element::F32));
                let encoding = Encoding::new(entries.packing.scheme, entries.packing.width);
                let mut step = Step::named(key);
                step.add_job(self.table, key, &source, entries, encoding, self.options.device)?;
                steps.push(step);
            }
        }
        Ok(steps)
    }

    /// Keeps the record of engine layouts true: old and new while both are in the table, and then
    /// those that remain.
    fn record_layouts(&self, candidates: &[Candidate], steps: &mut [Step]) {
        let format = candidates.iter().find_map(|layer| layer.format.filter(|format| !format.is_float()));
        let new = format.filter(|_| self.dialect.has_config()).map(|format| (self.dialect, format));
        let stays = |layout: &&(Dialect, Format)| {
            let remaining =
                candidates.iter().filter(|layer| layer.format.is_none()).filter_map(|layer| layer.quantized);
            remaining.into_iter().any(|layer| layer.dialect == Some(layout.0))
        };
        let old = || self.survey.layouts.iter().filter(|&&layout| Some(layout) != new);
        let during = dialect::layouts_text(&new.iter().chain(old()).copied().collect::<Vec<_>>());
        let after = dialect::layouts_text(&new.iter().chain(old().filter(stays)).copied().collect::<Vec<_>>());
        if let Some(first) = steps.first_mut().filter(|_| during.as_ref() != self.table.metadata.get(LAYOUTS_KEY)) {
            first.metadata.push((LAYOUTS_KEY.to_owned(), during.clone()));
        }
        if let Some(last) = steps.last_mut().filter(|_| after != during) {
            last.metadata.push((LAYOUTS_KEY.to_owned(), after));
        }
    }
}
