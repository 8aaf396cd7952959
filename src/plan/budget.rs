//! Finds the most precise mix of formats that fits a budget.

use std::borrow::Cow;

use super::assign::{Choice, choose};
use super::decision::{Conversion, Decision, Outcome, Taken, Weight, flags_all_layers};
use super::edits::Edits;
use super::housekeeping;
use super::ladder::Ladder;
use super::reason::Reason;
use super::reconcile::goes_back_to_floats;
use super::request::Request;
use crate::kernels::gpu::Probe;
use crate::model::dialect::{self, Dialect};
use crate::options::Budget;
use crate::support::error::{Result, error};
use crate::table::TensorInfo;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fit {
    Within { budget: u64 },
    Over { budget: u64, smallest: u64 },
}

pub(super) fn bytes<'p>(budget: Budget, probe: &dyn Fn() -> &'p Probe) -> Result<u64> {
    const LEAST_ROOM: u64 = 2 << 30;
    match budget {
        Budget::Bytes(bytes) => Ok(bytes),
        Budget::Gpu => {
            let gpu = probe()
                .gpus
                .first()
                .ok_or_else(|| error!(InvalidOptions, "budget gpu needs a GPU to ask; give a size such as 12GiB"))?;
            // A fifth of the memory is left for activations.
            Ok(gpu.memory.saturating_sub((gpu.memory / 5).max(LEAST_ROOM)))
        }
    }
}

/// Lowers layers one at a time, and all of them to one rung before any goes to the next, until the model fits or
/// can get no smaller. Every budget takes the same path, so a tighter one never gives a larger model.
pub(super) fn fit<'a>(
    request: &'a Request<'a>,
    edits: &Edits<'a>,
    ladder: &Ladder,
    decisions: Vec<Decision<'a>>,
    budget: u64,
) -> (Vec<Decision<'a>>, Fit) {
    // The first layer that changes brings the recipe's drops, casts and attachments with it, and the legacy flag.
    let size_after = |info: &'a TensorInfo| housekeeping::size_after(request, edits, info);
    let model = || request.table.infos().filter(|info| request.relative(info.name()).is_some());
    let untouched = model().map(|info| info.byte_len() as u64).fold(0, u64::saturating_add);
    let added = housekeeping::attached_bytes(request) + flag_bytes(request, &decisions);
    let mut total = model().map(size_after).fold(added, u64::saturating_add);
    let (mut sizes, mut is_changed) = (Vec::with_capacity(decisions.len()), false);
    for Decision { weight, .. } in &decisions {
        let stored: u64 = keys_of(request, weight).filter_map(|key| request.table.info(&key)).map(size_after).sum();
        let as_floats = size_as_floats(request, ladder, weight);
        total = total.saturating_add(as_floats.unwrap_or(stored)).saturating_sub(stored);
        sizes.push(as_floats.unwrap_or(stored));
        is_changed |= as_floats.is_some();
    }

    let mut order: Vec<_> =
        (0..).zip(&decisions).filter_map(|(index, layer)| Some((index, layer, layer.taken()?))).collect();
    order.sort_by_key(|(_, layer, taken)| (taken.rule.map(|(order, _)| order), from_middle(taken), layer.weight.key));
    let mut lowered = vec![None; decisions.len()];
    // What an earlier plan has done stands, so the other layers must make up for a ruined one.
    for &(index, Decision { weight, .. }, taken) in &order {
        if let Some(format) = request.history.format_of(weight.key).filter(|format| !format.is_float())
            && let Ok(entries) = (Conversion { weight, taken, format }).entries(request)
        {
            (total, is_changed) = (total.saturating_sub(sizes[index]).saturating_add(entries.byte_len()), true);
            lowered[index] = Some(format);
        }
    }
    order.retain(|(_, layer, _)| !request.history.is_settled(layer.weight.key));
    for (rung, is_for_token_tables) in ladder.descent() {
        for &(index, layer, taken) in order.iter().filter(|(.., taken)| taken.is_token_table == is_for_token_tables) {
            if (if is_changed { total } else { untouched }) <= budget {
                break;
            }
            if let Ok(Choice { format, bytes, .. }) = choose(request, rung, &layer.weight, taken)
                && bytes < sizes[index]
            {
                (total, is_changed) = (total.saturating_sub(sizes[index] - bytes), true);
                (sizes[index], lowered[index]) = (bytes, Some(format));
            }
        }
    }
    let total = if is_changed { total } else { untouched };
    let fit = if total > budget { Fit::Over { budget, smallest: total } } else { Fit::Within { budget } };
    let unlowered = if total > budget { Reason::NoSmaller } else { Reason::RoomInBudget };
    let decide = |(Decision { weight, outcome, reason }, format)| match (outcome, format) {
        (Outcome::Converted(taken, _) | Outcome::Spared(taken), Some(format)) => {
            Decision { weight, outcome: Outcome::Converted(taken, format), reason: Reason::Lowered }
        }
        (Outcome::Converted(taken, _), None) => {
            Decision { weight, outcome: Outcome::Spared(taken), reason: unlowered.clone() }
        }
        (outcome, None) if matches!(reason, Reason::RoomInBudget) => {
            Decision { weight, outcome, reason: unlowered.clone() }
        }
        (outcome, _) => Decision { weight, outcome, reason },
    };
    (decisions.into_iter().zip(lowered).map(decide).collect(), fit)
}

/// The most that the first layer in the legacy dialect adds with its flag.
fn flag_bytes(request: &Request, decisions: &[Decision]) -> u64 {
    let flag = dialect::legacy_flag(&request.model.prefix, flags_all_layers(request, decisions));
    let is_added = request.dialect == Dialect::ComfyLegacy && request.table.get(&flag.key).is_none();
    flag.constant.filter(|_| is_added).map_or(0, |bytes| bytes.len() as u64)
}

/// All the tensors that leave with a weight.
fn keys_of<'a>(request: &'a Request<'a>, weight: &Weight<'a>) -> impl Iterator<Item = Cow<'a, str>> {
    let record = weight.state.quantized().and_then(|layer| layer.shared_record(weight.key));
    let companions = request.survey.companions(weight.key).iter().copied();
    [weight.key].into_iter().chain(companions).map(Cow::from).chain(record.map(Cow::from))
}

/// Its size in BF16, if `reconcile` takes it there unless it is lowered.
fn size_as_floats(request: &Request, ladder: &Ladder, weight: &Weight) -> Option<u64> {
    let layer = weight.state.quantized().filter(|_| goes_back_to_floats(request, weight.state, ladder.first()))?;
    Some(2 * layer.readable.shape.iter().product::<usize>() as u64)
}

/// Weight error is nearly the same in every layer and ranks nothing. The ends of a stack are known
/// to be the sensitive part, so the middle goes first.
fn from_middle(taken: &Taken) -> usize {
    taken.block.map_or(usize::MAX, |(number, count)| (2 * number + 1).abs_diff(count) * 1000 / count)
}
