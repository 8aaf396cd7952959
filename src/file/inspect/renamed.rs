//! Finds the source of a saved module's tensors. transformers renames some tensors as it loads them, and a quantized
//! model is saved under the new names. So these tensors are matched by their size, their block and their first values.

use std::sync::Mutex;

use foldhash::HashMap;

use super::Surveyed;
use super::decode::{self, Opened};
use crate::file::checkpoint::Checkpoint;
use crate::format::Element;
use crate::model::dialect::{self, Readable, last_part};
use crate::support::error::Result;
use crate::support::lock::lock;
use crate::table::TensorInfo;

/// The number of values that are compared.
const SAMPLE: usize = 64;

/// Maps the file's keys to the source's, where they differ.
pub(super) type Renames<'a> = HashMap<&'a str, String>;

pub(super) fn find<'a>((file, survey): Surveyed<'a>, (source, source_survey): Surveyed) -> Result<Renames<'a>> {
    let (names, mut renames) = (survey.stored_names(), Renames::default());
    let is_left = |info: &&TensorInfo| {
        let is_floats = source_survey.state(info.name()).is_plain() && Element::of_float(info.dtype()).is_some();
        is_floats && names.get("", info.name()).is_none()
    };
    let (experts, mut left): (Vec<_>, Vec<_>) =
        source.table.infos().filter(is_left).partition(|info| dialect::is_one_expert(info.name()));
    let mut stacks: Vec<_> = experts.iter().filter_map(|info| dialect::expert_stack_of(info.name())).collect();
    stacks.dedup();

    for info in file.table.infos().filter(|info| survey.stands_alone(info.name())) {
        let key = survey.model_key(info.name());
        let ours = decode::readable(info, survey.state(info.name())).filter(|_| source.table.get(&key).is_none());
        let Some(ours) = ours else { continue };
        let in_block = |name: &str| numbers(name).eq(numbers(&key));
        let stack = stacks.iter().filter(|stack| dialect::expert_stack_of(&key).is_some() && in_block(stack));
        if let Some(stack) = stack.max_by_key(|stack| shared(stack.bytes(), key.bytes())) {
            renames.insert(info.name(), format!("{stack}.{}", last_part(&key)));
            continue;
        }
        let shape = ours.view.as_ref().map_or(&ours.shape[..], |view| &view.shape);
        let mut candidates: Vec<_> = (0..left.len()).filter(|&index| left[index].shape() == shape).collect();
        if candidates.iter().any(|&index| in_block(left[index].name())) {
            candidates.retain(|&index| in_block(left[index].name()));
        }
        let (values, mut best) = (first_values(file, info.name(), &ours)?, None);
        for index in candidates {
            let distance = distance(source, left[index], &ours, &values)?;
            // Equal values, such as those of untrained norms, are told apart by the ends of their names.
            let rank = (distance.to_bits(), usize::MAX - shared(left[index].name().bytes().rev(), key.bytes().rev()));
            best = best.into_iter().chain([(rank, index)]).min();
        }
        renames.extend(best.map(|(_, index)| (info.name(), left.swap_remove(index).name().to_owned())));
    }
    Ok(renames)
}

fn numbers(key: &str) -> impl Iterator<Item = usize> {
    key.split('.').filter_map(|part| part.parse().ok())
}

/// Returns the length of the common start of two sequences.
fn shared(a: impl Iterator<Item = u8>, b: impl Iterator<Item = u8>) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).count()
}

fn first_values(file: &Checkpoint, key: &str, readable: &Readable) -> Result<Vec<f32>> {
    let (opened, values) = (Opened::new(file, key, readable)?, Mutex::new(Vec::new()));
    let first_row = opened.expert_bands(0, 1).map(|band| [band]).collect();
    decode::for_each(first_row, &mut |_| Ok(()), |[row]| lock(&values).extend(row.iter().take(SAMPLE)))?;
    Ok(std::mem::take(&mut *lock(&values)))
}

/// Returns the squared distance between the first `values` of `ours` and the same values of `theirs`.
fn distance(source: &Checkpoint, theirs: &TensorInfo, ours: &Readable, values: &[f32]) -> Result<f32> {
    let element = Element::of_float(theirs.dtype()).unwrap_or(Element::F32);
    let stride = if ours.view.as_ref().is_some_and(|view| view.is_transposed) { ours.packing.rows } else { 1 };
    let bytes = source.peek(theirs.name(), 0, element.bytes(values.len() * stride))?;
    Ok(element.read_all(&bytes).step_by(stride).zip(values).map(|(a, b)| (a - b) * (a - b)).sum())
}
