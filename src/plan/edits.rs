//! The steps that run before the layers are converted: markers, renames, attachments and casts.

use foldhash::HashSet;

use super::planner::Planner;
use super::step::Step;
use crate::engine::{Decision, Records};
use crate::format::{Element, Encoding, Format, Scheme};
use crate::model::dialect::{Entry, Layer, Readable};
use crate::support::error::Result;
use crate::support::memory::Device;
use crate::table::TensorInfo;

impl<'a> Planner<'a> {
    pub fn edit_steps(&self, decisions: &[Decision], records: &Records<'a>) -> Result<Vec<Step>> {
        let request = self.request;
        let converted: HashSet<_> =
            decisions.iter().filter(|layer| layer.format.is_some()).map(|layer| layer.weight.key).collect();
        let mut renames = self.renames(&converted)?;
        // A model with nothing to convert is left unchanged, unless it is being dequantized or is a file with missing
        // markers.
        let is_repacked = request.changes_container() && request.dequantizes();
        let is_repaired = || !request.route.is_in_memory() && !records.missing_markers().is_empty();
        if converted.is_empty() && !(is_repacked || (request.dequantizes() && !renames.is_empty()) || is_repaired()) {
            return Ok(Vec::new());
        }

        let of_recipe = request.model.recipe.metadata.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        let metadata = self.engine.metadata().into_iter().chain(of_recipe);
        renames.metadata.extend(metadata.map(|(key, value)| (key.to_owned(), Some(value.to_owned()))));
        // The markers come first, so that each later step deals with tensors alone.
        let mut markers = Step::named("markers");
        markers.apply(records.for_markers(|key| self.is_dropped(key)))?;
        let mut steps = vec![markers, renames];
        steps.retain(|step| !step.is_empty());
        if !converted.is_empty() || is_repacked {
            steps.extend(self.casts(&converted)?);
        }
        Ok(steps)
    }

    /// Builds the step that removes, renames and attaches tensors as the recipe specifies.
    fn renames(&self, converted: &HashSet<&str>) -> Result<Step> {
        let (request, mut step) = (self.request, Step::named("renames and attachments"));
        for info in request.table.infos().filter(|info| !converted.contains(info.name())) {
            let key = info.name();
            if self.is_dropped(key) {
                step.removed.push(key.to_owned());
            } else if self.new_key(key) != key && self.is_free(key) && self.cast_of(info).is_none() {
                step.renamed.push((key.to_owned(), self.new_key(key).into_owned()));
            }
        }
        let recipe = &request.model.recipe;
        for (key, file) in recipe.attach.iter().filter(|(key, _)| request.table.get(key).is_none()) {
            let bytes = recipe.read_attachment(request.options.folder.as_deref(), file)?;
            step.add_output(Entry::bytes(key.clone(), bytes), Device::Cpu)?;
        }
        Ok(step)
    }

    /// Returns the size of the files that the recipe attaches. An unreadable file is ignored here, and reported by the
    /// step.
    pub fn attached_bytes(&self) -> u64 {
        let request = self.request;
        let is_new = |key: &str| request.relative(key).is_some() && request.table.get(key).is_none();
        let new = request.model.recipe.attach.iter().filter(|(key, _)| is_new(key));
        new.filter_map(|(_, file)| Some(request.options.folder.as_ref()?.join(file).metadata().ok()?.len())).sum()
    }

    /// The size of a tensor that no rule converts, once it is dropped or cast.
    pub fn size_after_edits(&self, info: &'a TensorInfo) -> u64 {
        match self.cast_of(info) {
            _ if self.is_dropped(info.name()) => 0,
            Some((_, format)) => info.elements() as u64 * (format.bits() as u64 / 8),
            None => info.byte_len() as u64,
        }
    }

    /// Whether no quantized weight depends on this tensor's name or type.
    pub fn is_free(&self, key: &str) -> bool {
        self.request.survey.state(key).is_plain() && self.request.survey.stands_alone(key)
    }

    /// Returns the old and new type of an unconverted tensor, if the recipe's `cast_rest` or the engine requires a
    /// cast.
    fn cast_of(&self, info: &TensorInfo) -> Option<(Element, Format)> {
        let (request, key, cast_rest) = (self.request, info.name(), self.request.model.recipe.cast_rest);
        let element = Element::of_float(info.dtype()).filter(|_| cast_rest.is_some() || request.changes_container())?;
        let own = Scheme::plain(element).format()?;
        let target = self.engine.stored_format(key, info.shape(), cast_rest.unwrap_or(own));
        let applies = info.elements() > 0 && request.relative(key).is_some() && self.is_free(key);
        (applies && target != own).then_some((element, target))
    }

    fn casts(&self, converted: &HashSet<&str>) -> Result<Vec<Step>> {
        let (request, mut steps) = (self.request, Vec::new());
        for info in
            request.table.infos().filter(|info| !converted.contains(info.name()) && !self.is_dropped(info.name()))
        {
            let Some((element, format)) = self.cast_of(info) else { continue };
            if let Ok(entries) =
                request.dialect.entries(&Layer::plain(&self.new_key(info.name()), format, info.shape()))
            {
                let encoding = Encoding::of(&entries.packing);
                let (mut step, source) = (Step::named(info.name()), Readable::plain(info, element));
                step.add_job(request.table, info.name(), &source, entries, encoding, request.options.device)?;
                steps.push(step);
            }
        }
        Ok(steps)
    }
}
