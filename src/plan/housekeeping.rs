//! The steps that come before the layers': markers, renames, attachments and casts.

use foldhash::HashSet;
use indexmap::IndexMap;

use super::decision::Decision;
use super::edits::Edits;
use super::request::Request;
use super::{Medium, Step};
use crate::format::{Element, Encoding, Format, Scheme};
use crate::model::dialect::{self, Entry, HEADER_MARKERS, Layer, Readable};
use crate::support::error::Result;
use crate::support::memory::Device;
use crate::table::TensorInfo;

pub(super) fn steps<'a>(request: &'a Request<'a>, edits: &Edits<'a>, decisions: &[Decision]) -> Result<Vec<Step>> {
    let converted: HashSet<_> =
        decisions.iter().filter(|layer| layer.format().is_some()).map(|layer| layer.weight.key).collect();
    let mut renames = renames(request, edits, &converted)?;
    // A model with nothing to convert is left as it is, unless it is asked for in floats, or is a file to repair.
    let needs_repair =
        || request.dialect.is_comfy() && request.survey.quantized().any(|(_, layer)| layer.repair().is_some());
    let enters_gguf = request.enters_gguf() && request.dequantizes();
    let has_other_work = || {
        enters_gguf
            || (request.dequantizes() && !renames.is_empty())
            || (request.medium != Medium::Memory && needs_repair())
    };
    if converted.is_empty() && !has_other_work() {
        return Ok(Vec::new());
    }

    renames.metadata.extend(request.gguf_metadata().map(|(key, value)| (key.to_owned(), Some(value.to_owned()))));
    let metadata = request.model.recipe.metadata.iter();
    renames.metadata.extend(metadata.map(|(key, value)| (key.clone(), Some(value.clone()))));
    let mut steps = vec![markers(request, edits)?, renames];
    steps.retain(|step| !step.is_empty());
    if !converted.is_empty() || enters_gguf {
        steps.extend(casts(request, edits, &converted)?);
    }
    Ok(steps)
}

/// Moves the header's markers into tensors, where they cannot go stale, and writes the markers
/// that are missing. It comes first, so that each later step deals with tensors alone.
fn markers<'a>(request: &'a Request<'a>, edits: &Edits<'a>) -> Result<Step> {
    let mut step = Step::named("markers");
    let mut repairs: Vec<_> =
        request.survey.quantized().filter_map(|(key, layer)| Some((key, layer.repair()?))).collect();
    repairs.sort();
    let moved = request.survey.header_only.iter().map(|(key, json)| (key.as_str(), json.clone()));
    let markers = moved.chain(repairs.into_iter().filter(|_| request.dialect.is_comfy()));
    let entries = markers.filter(|(key, _)| !edits.is_dropped(key)).map(|(key, json)| dialect::marker_entry(key, json));
    for (key, entry) in entries.map(|entry| (entry.key.clone(), entry)).collect::<IndexMap<_, _>>() {
        step.removed.extend(request.table.get(&key).map(|_| key));
        step.add_output(entry, Device::Cpu)?;
    }
    if request.table.metadata.contains_key(HEADER_MARKERS) {
        step.metadata.push((HEADER_MARKERS.to_owned(), None));
    }
    Ok(step)
}

/// Drops, renames and attaches what the recipe says.
fn renames<'a>(request: &'a Request<'a>, edits: &Edits<'a>, converted: &HashSet<&str>) -> Result<Step> {
    let mut step = Step::named("renames and attachments");
    for info in request.table.infos().filter(|info| !converted.contains(info.name())) {
        let key = info.name();
        if edits.is_dropped(key) {
            step.removed.push(key.to_owned());
        } else if edits.new_key(key) != key && is_free(request, key) && cast_of(request, info).is_none() {
            step.renamed.push((key.to_owned(), edits.new_key(key).into_owned()));
        }
    }
    let recipe = &request.model.recipe;
    for (key, file) in recipe.attach.iter().filter(|(key, _)| request.table.get(key).is_none()) {
        let bytes = recipe.read_attachment(request.options.folder.as_deref(), file)?;
        step.add_output(Entry::bytes(key.clone(), bytes), Device::Cpu)?;
    }
    Ok(step)
}

/// The bytes that the recipe attaches to the model. A file that cannot be read is for the step to report.
pub(super) fn attached_bytes(request: &Request) -> u64 {
    let (recipe, folder) = (&request.model.recipe, request.options.folder.as_deref());
    let new =
        recipe.attach.iter().filter(|(key, _)| request.relative(key).is_some() && request.table.get(key).is_none());
    new.filter_map(|(_, file)| Some(folder?.join(file).metadata().ok()?.len())).sum()
}

/// The size of a tensor that no rule converts, once it is dropped or cast.
pub(super) fn size_after<'a>(request: &Request, edits: &Edits<'a>, info: &'a TensorInfo) -> u64 {
    match cast_of(request, info) {
        _ if edits.is_dropped(info.name()) => 0,
        Some((_, format)) => info.elements() as u64 * (format.bits() as u64 / 8),
        None => info.byte_len() as u64,
    }
}

/// Whether no quantized weight depends on this tensor's name or type.
fn is_free(request: &Request, key: &str) -> bool {
    request.survey.state(key).is_plain() && request.survey.stands_alone(key)
}

/// The tensor's type and its new one, if `cast_rest` or the file's loader has it cast where no rule converts it.
fn cast_of(request: &Request, info: &TensorInfo) -> Option<(Element, Format)> {
    let cast_rest = request.model.recipe.cast_rest;
    let element = Element::of_float(info.dtype()).filter(|_| cast_rest.is_some() || request.enters_gguf())?;
    let own = Scheme::plain(element).format()?;
    let target = request.stored_format(info.name(), info.shape(), cast_rest.unwrap_or(own));
    let applies = info.elements() > 0 && request.relative(info.name()).is_some() && is_free(request, info.name());
    (applies && target != own).then_some((element, target))
}

fn casts<'a>(request: &'a Request<'a>, edits: &Edits<'a>, converted: &HashSet<&str>) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    for info in request.table.infos().filter(|info| !converted.contains(info.name()) && !edits.is_dropped(info.name()))
    {
        let Some((element, format)) = cast_of(request, info) else { continue };
        if let Ok(entries) = request.dialect.entries(&Layer::plain(&edits.new_key(info.name()), format, info.shape())) {
            let encoding = Encoding::of(&entries.packing);
            let (mut step, source) = (Step::named(info.name()), Readable::plain(info, element));
            step.add_job(request.table, info.name(), &source, entries, encoding, request.options.device)?;
            steps.push(step);
        }
    }
    Ok(steps)
}
