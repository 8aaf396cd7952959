//! Turns the decisions on layers into steps, each of which leaves the table loadable.

use std::borrow::Cow;

use foldhash::{HashMap, HashMapExt};

use super::decision::{Conversion, Decision, flags_all_layers, quantizations};
use super::edits::Edits;
use super::request::Request;
use super::{Step, housekeeping};
use crate::format::{Encoding, Format};
use crate::model::dialect::{self, Convention, Dialect, Entries, LAYOUTS_KEY, Record, Tool, layer_of, sibling};
use crate::options::Scales;
use crate::support::error::{Result, error};
use crate::support::memory::Device;

pub(crate) type Visit<'v> = &'v mut dyn FnMut(Step) -> Result<()>;

/// Gives `visit` each step in turn. There may be millions, so none is kept.
pub(super) fn assemble<'a>(
    request: &'a Request<'a>,
    edits: &Edits<'a>,
    decisions: &[Decision<'a>],
    visit: Visit,
) -> Result<()> {
    let members = group_members(request, decisions);
    let groups = || members.chunk_by(|a, b| a.group == b.group);
    let before = housekeeping::steps(request, edits, decisions)?;
    let (count, layouts) = (before.len() + groups().count(), Layouts::new(request, decisions));
    let (mut number, mut bytes_before) = (0, 0u64);
    let mut emit = |mut step: Step| {
        layouts.record(request, &mut step, number == 0, number + 1 == count);
        (step.number, step.bytes_before) = (number, bytes_before);
        (number, bytes_before) = (number + 1, bytes_before.saturating_add(step.source_bytes()));
        visit(step)
    };
    // The layers come last: while anything is left to do, a layer is too, so a second call takes up the job.
    before.into_iter().try_for_each(&mut emit)?;

    let is_legacy = request.dialect == Dialect::ComfyLegacy && !request.dequantizes();
    let mut flag = is_legacy.then(|| dialect::legacy_flag(&request.model.prefix, flags_all_layers(request, decisions)));
    let mut records = SharedRecords::new(request, flag.as_ref().map(|flag| flag.key.clone()));
    for group in groups() {
        let conversions = group.iter().filter_map(|member| decisions[member.decision].conversion());
        let mut step = layer_step(request, conversions)?;
        records.retire(request, &mut step);
        if let Some(flag) = flag.take().filter(|flag| request.table.get(&flag.key).is_none()) {
            step.add_output(flag, Device::Cpu)?;
        }
        emit(step)?;
    }
    Ok(())
}

/// A converted layer, by its place among the decisions; and its group, by the place of the group's first.
struct Member {
    group: usize,
    decision: usize,
}

/// The converted layers, with those together that share a marker or a scale.
fn group_members(request: &Request, decisions: &[Decision]) -> Vec<Member> {
    let mut firsts: HashMap<Cow<str>, usize> = HashMap::with_capacity(decisions.len());
    let mut members = Vec::with_capacity(decisions.len());
    for (decision, conversion) in (0..).zip(decisions).filter_map(|(place, layer)| Some((place, layer.conversion()?))) {
        let name = scale_group(request, conversion).map_or(Cow::from(layer_of(&conversion.weight.new_key)), Cow::from);
        members.push(Member { group: *firsts.entry(name).or_insert(decision), decision });
    }
    // What an earlier plan has converted comes first: the first step adds the legacy flag, and the last removes old records.
    members.sort_by_key(|member| (!request.history.is_settled(decisions[member.group].weight.key), member.group));
    members
}

fn scale_group(request: &Request, conversion: Conversion) -> Option<String> {
    let is_fusable = request.dialect.has_config() && conversion.format.traits().family.has_tensor_scale();
    is_fusable.then(|| dialect::scale_group(&conversion.weight.new_key)).flatten()
}

fn layer_step<'a>(request: &Request, group: impl Iterator<Item = Conversion<'a>>) -> Result<Step> {
    let mut started = None;
    for conversion in group {
        let (key, source) = (conversion.weight.key, &conversion.taken.source);
        let shares_amax = || scale_group(request, conversion).is_some();
        let step = started.get_or_insert_with(|| Step { shares_amax: shares_amax(), ..Step::named(key) });
        let misfit = |_| error!(Internal, "a chosen format does not fit");
        let entries = conversion.entries(request).map_err(misfit)?;
        let (encoding, device) = (encoding(request, conversion, &entries), request.options.device);
        match conversion.taken.cut.as_deref() {
            None => {
                step.add_job(request.table, key, source, entries, encoding, device)?;
                step.jobs
                    .last_mut()
                    .into_iter()
                    .for_each(|job| job.input_stats = conversion.input_stats(request).cloned());
            }
            Some(&cut) => {
                let targets = cut.keys(key).map(|key| conversion.entries_under(request, &key).map_err(misfit));
                step.add_bank(request.table, key, source, cut, targets, encoding, device)?;
            }
        }
        retire_companions(request, conversion, step);
        record_blocks(request, conversion, step);
    }
    Ok(started.unwrap_or_default())
}

fn encoding(request: &Request, Conversion { taken, .. }: Conversion, entries: &Entries) -> Encoding {
    let mut encoding = Encoding::between(taken.source.packing.scheme, &entries.packing, entries.reciprocal);
    encoding.search = request.options.scales != Some(Scales::Absmax);
    if let Some(top) = taken.rule.and_then(|(_, rule)| rule.top).filter(|_| encoding.scheme.is_scaled_fp8()) {
        encoding.top = top.min(encoding.top);
    }
    encoding
}

/// Keeps the metadata's record of ggml's blocks true.
fn record_blocks(request: &Request, Conversion { weight, format, .. }: Conversion, step: &mut Step) {
    let (old, new) = (Record::key(weight.key), Record::key(&weight.new_key));
    let is_recorded = request.dialect == Dialect::Ggml && !format.is_float();
    if request.table.metadata.contains_key(&old) && !(is_recorded && old == new) {
        step.metadata.push((old, None));
    }
    step.metadata.extend(is_recorded.then(|| (new, Some(format.name().to_owned()))));
}

/// Removes what described the weight as it was.
fn retire_companions(request: &Request, conversion: Conversion, step: &mut Step) {
    let (weight, lasting) = (conversion.weight, conversion.lasting_input_scale(request));
    let companions = request.survey.companions(weight.key).iter();
    companions.filter(|&&key| Some(key) != lasting).for_each(|key| step.remove(key));
    if let Some((old, name)) = lasting.zip(request.dialect.input_scale_name()) {
        let new = sibling(old, name);
        step.renamed.extend((new != old).then(|| (old.to_owned(), new)));
    }
    // torchao's files say in the metadata, under each weight's key, how to put it together.
    let is_torchao =
        weight.state.quantized().is_some_and(|layer| matches!(layer.convention, Convention::Tool(Tool::Torchao)));
    if is_torchao && request.table.metadata.contains_key(&*weight.new_key) {
        step.metadata.push((weight.new_key.to_string(), Some(r#"{"_type": "Tensor"}"#.to_owned())));
    }
}

/// The markers and flags that several weights use, each with the number of those that are left.
struct SharedRecords {
    users: HashMap<String, usize>,
    /// The flag that the result needs too.
    lasting: Option<String>,
    /// A weight that is not understood may depend on any flag.
    has_doubts: bool,
}

impl SharedRecords {
    fn new(request: &Request, lasting: Option<String>) -> Self {
        let mut users: HashMap<String, usize> = HashMap::new();
        let records = request.survey.quantized().filter_map(|(key, layer)| layer.shared_record(key));
        records.for_each(|record| *users.entry(record).or_default() += 1);
        let has_doubts = request.survey.layers().any(|(_, state)| !state.is_understood() && state.dialect().is_none());
        Self { users, lasting, has_doubts }
    }

    /// Removes each with the last weight that uses it.
    fn retire(&mut self, request: &Request, step: &mut Step) {
        let record_of = |key: &str| request.survey.state(key).quantized()?.shared_record(key);
        for record in step.jobs.iter().filter_map(|job| record_of(&job.name)).collect::<Vec<_>>() {
            let left = self.users.get_mut(&record).map_or(0, |count| {
                *count -= 1;
                *count
            });
            let may_be_needed = self.has_doubts && record.ends_with(dialect::LEGACY_FLAG);
            if left == 0 && self.lasting.as_ref() != Some(&record) && !may_be_needed {
                step.remove(&record);
            }
        }
    }
}

/// The record of engine layouts: old and new while both are in the table, and then those that remain.
struct Layouts {
    during: Option<String>,
    after: Option<String>,
}

impl Layouts {
    fn new(request: &Request, decisions: &[Decision]) -> Self {
        let format = quantizations(decisions).next().map(|layer| layer.format);
        let new = format.filter(|_| request.dialect.has_config()).map(|format| (request.dialect, format));
        let stays = |(dialect, _): &&(Dialect, Format)| {
            let may_be_in_it =
                |state: &dialect::State| state.dialect().map_or(!state.is_understood(), |theirs| theirs == *dialect);
            decisions.iter().any(|layer| layer.format().is_none() && may_be_in_it(layer.weight.state))
        };
        let old = || request.survey.layouts.iter().filter(|&&layout| Some(layout) != new);
        Self {
            during: dialect::layouts_text(&new.iter().chain(old()).copied().collect::<Vec<_>>()),
            after: dialect::layouts_text(&new.iter().chain(old().filter(stays)).copied().collect::<Vec<_>>()),
        }
    }

    fn record(&self, request: &Request, step: &mut Step, is_first: bool, is_last: bool) {
        if is_first && self.during.as_ref() != request.table.metadata.get(LAYOUTS_KEY) {
            step.metadata.push((LAYOUTS_KEY.to_owned(), self.during.clone()));
        }
        if is_last && self.after != self.during {
            step.metadata.push((LAYOUTS_KEY.to_owned(), self.after.clone()));
        }
    }
}
