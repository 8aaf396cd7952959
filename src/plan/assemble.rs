//! Turns the decisions on layers into steps, each of which leaves the table loadable.

use std::borrow::Cow;

use foldhash::{HashMap, HashMapExt, HashSet};

use super::decision::{Conversion, Decision, quantizations};
use super::edits::Edits;
use super::explain::flags_all_layers;
use super::request::Request;
use super::{Medium, Step, housekeeping};
use crate::dialect::{self, Convention, Entries, LAYOUTS_KEY, Tool, layer_of, sibling};
use crate::error::{Result, error};
use crate::format::{Element, Encoding, Scaling};
use crate::memory::Device;
use crate::options::Scales;
use crate::table::Table;
use crate::{Dialect, Format};

/// The steps, and the table's size after the last.
pub(super) fn assemble<'a>(
    request: &'a Request<'a>,
    edits: &Edits<'a>,
    decisions: &[Decision<'a>],
    medium: Medium,
) -> Result<(Vec<Step>, u64)> {
    let mut layers = layer_steps(request, decisions)?;
    let converted: HashSet<_> =
        decisions.iter().filter(|layer| layer.format().is_some()).map(|layer| layer.weight.key).collect();
    let mut renames = housekeeping::renames(request, edits, &converted)?;
    // A model with nothing to convert is left as it is, unless it is asked for in floats, or is a file to repair.
    let needs_repair =
        || request.dialect.is_comfy() && request.survey.quantized().any(|(_, layer)| layer.repair().is_some());
    let has_other_work =
        || (request.dequantizes() && !renames.is_empty()) || (medium == Medium::File && needs_repair());
    if layers.is_empty() && !has_other_work() {
        return Ok((layers, request.table.byte_len()));
    }

    let metadata = request.model.recipe.metadata.iter();
    renames.metadata.extend(metadata.map(|(key, value)| (key.clone(), Some(value.clone()))));
    // The layers come last: while anything is left to do, a layer is too, so a second call takes up the job.
    let mut before = vec![housekeeping::markers(request, edits)?, renames];
    before.retain(|step| !step.is_empty());
    if !layers.is_empty() {
        before.extend(housekeeping::casts(request, edits, &converted)?);
    }
    layers.splice(..0, before);
    record_layouts(request, decisions, &mut layers);
    let bytes_after = walk_through(request.table, &mut layers)?;
    Ok((layers, bytes_after))
}

/// One step for each converted layer, or for each group that shares a marker or a scale.
fn layer_steps(request: &Request, decisions: &[Decision]) -> Result<Vec<Step>> {
    let mut steps: Vec<Step> = Vec::with_capacity(decisions.len());
    let mut step_of_group: HashMap<Cow<str>, usize> = HashMap::with_capacity(decisions.len());
    for conversion in decisions.iter().filter_map(Decision::conversion) {
        let weight = conversion.weight;
        let entries = conversion.entries(request).map_err(|_| error!(Internal, "a chosen format does not fit"))?;
        let is_fusable = request.dialect.has_config() && entries.packing.scheme.scaling.has_tensor_scale();
        let fused = is_fusable.then(|| dialect::scale_group(&weight.new_key)).flatten();
        let shares_amax = fused.is_some();
        let group = fused.map_or(Cow::from(layer_of(&weight.new_key)), Cow::from);
        let index = *step_of_group.entry(group).or_insert_with(|| {
            steps.push(Step { shares_amax, ..Step::named(weight.key) });
            steps.len() - 1
        });
        let (encoding, device) = (encoding(request, conversion, &entries), request.options.device);
        let source = &conversion.taken.source;
        match conversion.taken.cut.as_deref() {
            None => steps[index].add_job(request.table, weight.key, source, entries, encoding, device)?,
            Some(&cut) => {
                let targets = cut.keys(weight.key).filter_map(|key| conversion.entries_under(request, &key).ok());
                steps[index].add_bank(request.table, weight.key, source, cut, targets, encoding, device)?;
            }
        }
        retire_companions(request, conversion, &mut steps[index]);
    }

    let is_legacy = request.dialect == Dialect::ComfyLegacy && !request.dequantizes();
    let flag = is_legacy.then(|| dialect::legacy_flag(&request.model.prefix, flags_all_layers(request, decisions)));
    retire_shared_records(request, &mut steps, flag.as_ref().map(|flag| flag.key.as_str()));
    if let (Some(first), Some(flag)) = (steps.first_mut(), flag.filter(|flag| request.table.get(&flag.key).is_none())) {
        first.add_output(flag, Device::Cpu)?;
    }
    Ok(steps)
}

fn encoding(request: &Request, Conversion { taken, .. }: Conversion, entries: &Entries) -> Encoding {
    let scheme = entries.packing.scheme;
    let search = request.options.scales != Some(Scales::Absmax);
    let mut encoding = Encoding { search, ..Encoding::new(scheme, entries.packing.width) };
    if matches!(scheme.element, Element::E4m3 | Element::E5m2) && scheme.scaling != Scaling::Mx {
        encoding.top = taken.rule.and_then(|(_, rule)| rule.top).map_or(encoding.top, |top| top.min(encoding.top));
        if taken.source.packing.scheme.element == Element::F16 {
            // A loader that computes in F16 must be able to invert the scale.
            encoding.least_scale = 1.0 / Element::F16.largest();
        }
    } else if entries.reciprocal {
        encoding.least_scale = f32::MIN_POSITIVE;
    }
    encoding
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

/// Removes each marker or flag with the last weight that uses it, unless it is the `lasting` one.
fn retire_shared_records(request: &Request, steps: &mut [Step], lasting: Option<&str>) {
    let mut users: HashMap<String, usize> = HashMap::new();
    let records = request.survey.quantized().filter_map(|(key, layer)| layer.shared_record(key));
    records.for_each(|record| *users.entry(record).or_default() += 1);
    // A weight that is not understood may depend on any flag.
    let has_doubts = request.survey.layers().any(|(_, state)| !state.is_understood() && state.dialect().is_none());
    for step in steps {
        let record_of = |key: &str| request.survey.state(key).quantized()?.shared_record(key);
        for record in step.jobs.iter().filter_map(|job| record_of(&job.name)).collect::<Vec<_>>() {
            let left = users.get_mut(&record).map_or(0, |count| {
                *count -= 1;
                *count
            });
            if left == 0 && lasting != Some(&record) && !(has_doubts && record.ends_with(dialect::LEGACY_FLAG)) {
                step.remove(&record);
            }
        }
    }
}

/// Keeps the record of engine layouts true: old and new while both are in the table, and then
/// those that remain.
fn record_layouts(request: &Request, decisions: &[Decision], steps: &mut [Step]) {
    let format = quantizations(decisions).next().map(|layer| layer.format);
    let new = format.filter(|_| request.dialect.has_config()).map(|format| (request.dialect, format));
    let stays = |(dialect, _): &&(Dialect, Format)| {
        let may_be_in_it =
            |state: &dialect::State| state.dialect().map_or(!state.is_understood(), |theirs| theirs == *dialect);
        decisions.iter().any(|layer| layer.format().is_none() && may_be_in_it(layer.weight.state))
    };
    let old = || request.survey.layouts.iter().filter(|&&layout| Some(layout) != new);
    let during = dialect::layouts_text(&new.iter().chain(old()).copied().collect::<Vec<_>>());
    let after = dialect::layouts_text(&new.iter().chain(old().filter(stays)).copied().collect::<Vec<_>>());
    if let Some(first) = steps.first_mut().filter(|_| during.as_ref() != request.table.metadata.get(LAYOUTS_KEY)) {
        first.metadata.push((LAYOUTS_KEY.to_owned(), during.clone()));
    }
    if let Some(last) = steps.last_mut().filter(|_| after != during) {
        last.metadata.push((LAYOUTS_KEY.to_owned(), after));
    }
}

/// Numbers the steps, drops removals of keys that are not there, refuses an output whose name is
/// taken, and gives the final size.
fn walk_through(table: &Table, steps: &mut [Step]) -> Result<u64> {
    let mut read = 0u64;
    for (number, step) in steps.iter_mut().enumerate() {
        (step.number, step.bytes_before) = (number, read);
        read = read.saturating_add(step.source_bytes());
    }
    let mut total = table.byte_len();
    let mut changed: HashMap<&str, Option<u64>> = HashMap::with_capacity(3 * steps.len());
    let size = |changed: &HashMap<&str, Option<u64>>, key: &str| {
        changed.get(key).copied().unwrap_or_else(|| table.info(key).map(|info| info.byte_len() as u64))
    };
    for Step { inputs, removed, renamed, outputs, .. } in steps {
        if let Some(gone) = inputs.iter().find(|input| changed.contains_key(input.name())) {
            let clash = error!(InvalidRecipe, "the recipe drops or replaces it, but its layer's conversion needs it");
            return Err(clash.in_tensor(gone.name()));
        }
        removed.retain(|key| size(&changed, key).is_some());
        renamed.retain(|(old, _)| size(&changed, old).is_some());
        let mut arriving: Vec<_> =
            outputs.iter().map(|output| (output.info.name(), output.info.byte_len() as u64)).collect();
        arriving.extend(renamed.iter().map(|(old, new)| (new.as_str(), size(&changed, old).unwrap_or(0))));
        for key in removed.iter().chain(renamed.iter().map(|(old, _)| old)) {
            total = total.saturating_sub(size(&changed, key).unwrap_or(0));
            changed.insert(key, None);
        }
        for (key, bytes) in arriving {
            if size(&changed, key).is_some() {
                let clash = error!(InvalidTensor, "the conversion needs this name, but it is taken; exclude its layer");
                return Err(clash.in_tensor(key));
            }
            total = total.saturating_add(bytes);
            changed.insert(key, Some(bytes));
        }
    }
    Ok(total)
}
