//! Finds the most precise mix of formats that fits a budget.

use super::assign::{Choice, choose};
use super::decision::{Decision, Outcome, Taken};
use super::explain::flags_all_layers;
use super::ladder::Ladder;
use super::reason::Reason;
use super::request::Request;
use crate::dialect::{self, Dialect};
use crate::error::{Result, error};
use crate::gpu::Probe;
use crate::options::Budget;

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
    request: &Request,
    ladder: &Ladder,
    decisions: Vec<Decision<'a>>,
    budget: u64,
) -> (Vec<Decision<'a>>, Option<Fit>) {
    let model = request.table.infos().filter(|info| request.relative(info.name()).is_some());
    let mut total = model.fold(0u64, |sum, info| sum.saturating_add(info.byte_len() as u64));
    let mut sizes = Vec::with_capacity(decisions.len());
    for decision in &decisions {
        let (stored, unlowered) = sizes_of(request, ladder, decision);
        total = total.saturating_add(unlowered).saturating_sub(stored);
        sizes.push(unlowered);
    }

    let mut order: Vec<_> =
        (0..).zip(&decisions).filter_map(|(index, layer)| Some((index, layer, layer.taken()?))).collect();
    order.sort_by_key(|(_, layer, taken)| (taken.rule.map(|(order, _)| order), from_middle(taken), layer.weight.key));
    let mut lowered = vec![None; decisions.len()];
    let mut flag_bytes = flag_bytes(request, &decisions);
    for (rung, is_for_tables) in ladder.descent() {
        for &(index, layer, taken) in order.iter().filter(|(.., taken)| taken.is_token_table == is_for_tables) {
            if total <= budget {
                break;
            }
            if let Ok(Choice { format, bytes, .. }) = choose(request, rung, &layer.weight, taken)
                && bytes < sizes[index]
            {
                total = total.saturating_sub(sizes[index] - bytes) + std::mem::take(&mut flag_bytes);
                (sizes[index], lowered[index]) = (bytes, Some(format));
            }
        }
    }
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
    (decisions.into_iter().zip(lowered).map(decide).collect(), Some(fit))
}

/// The most that the first layer in the legacy dialect adds with its flag.
fn flag_bytes(request: &Request, decisions: &[Decision]) -> u64 {
    let flag = dialect::legacy_flag(&request.model.prefix, flags_all_layers(request, decisions));
    let is_added = request.dialect == Dialect::ComfyLegacy && request.table.get(&flag.key).is_none();
    flag.constant.filter(|_| is_added).map_or(0, |bytes| bytes.len() as u64)
}

/// A layer's size now, and its size in the result if it is not lowered.
fn sizes_of(request: &Request, ladder: &Ladder, Decision { weight, .. }: &Decision) -> (u64, u64) {
    let size_of = |key: &str| request.table.info(key).map_or(0, |info| info.byte_len() as u64);
    let layer = weight.state.quantized();
    let record = layer.and_then(|layer| layer.shared_record(weight.key)).map_or(0, |key| size_of(&key));
    let companions: u64 = request.survey.companions(weight.key).iter().map(|key| size_of(key)).sum();
    let stored = size_of(weight.key) + companions + record;
    match layer.filter(|_| super::reconcile::goes_back_to_floats(request, weight.state, ladder.first())) {
        Some(layer) => (stored, 2 * layer.readable.shape.iter().product::<usize>() as u64),
        None => (stored, stored),
    }
}

/// Weight error is nearly the same in every layer and ranks nothing. The ends of a stack are known
/// to be the sensitive part, so the middle goes first.
fn from_middle(taken: &Taken) -> usize {
    taken.block.map_or(usize::MAX, |(number, count)| (2 * number + 1).abs_diff(count) * 1000 / count)
}
