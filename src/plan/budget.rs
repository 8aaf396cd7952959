//! Chooses the formats that lose the least accuracy within a budget.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use foldhash::HashMap;

use super::candidates::Candidates;
use super::damage::Sensitivities;
use super::planner::Planner;
use crate::engine::{Conversion, Decision, Layer, Reason, Weight};
use crate::format::Format;
use crate::kernels::gpu::Probe;
use crate::options::{Budget, Preset};
use crate::support::error::{Result, error};
use crate::table::TensorInfo;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fit {
    Within { budget: u64 },
    Over { budget: u64, smallest: u64 },
}

/// The model's size. The recipe's removals, casts and attachments apply only once at least one layer changes.
struct Size {
    source: u64,
    edited: u64,
    is_changed: bool,
}

impl Size {
    fn bytes(&self) -> u64 {
        if self.is_changed { self.edited } else { self.source }
    }

    fn replace(&mut self, old: u64, new: u64) {
        (self.edited, self.is_changed) = (self.edited.saturating_add(new).saturating_sub(old), true);
    }
}

/// The state of one layer as it is moved to narrower formats.
#[derive(Clone, Copy)]
struct Member {
    /// The layer's index among the decisions, and the index of the first layer that must change format with it.
    index: usize,
    group: usize,
    bytes: u64,
    /// The layer's current format, and the next narrower format with its size.
    format: Option<Format>,
    next: Option<(Format, u64)>,
}

/// What the member at `place` was before its group moved to `tier`.
struct Earlier {
    place: usize,
    group: usize,
    tier: usize,
    format: Option<Format>,
    bytes: u64,
}

/// Undoes moves, latest first, until one does not fit. The group that moved last keeps its format.
fn undo_needless_moves(history: &[Earlier], members: &mut [Member], size: &mut Size, budget: u64) {
    let last_group = history.last().map(|earlier| earlier.group);
    let moves = history.chunk_by(|a, b| (a.group, a.tier) == (b.group, b.tier));
    for changes in moves.rev().filter(|changes| Some(changes[0].group) != last_group) {
        let now: u64 = changes.iter().map(|earlier| members[earlier.place].bytes).sum();
        let before: u64 = changes.iter().map(|earlier| earlier.bytes).sum();
        if size.bytes().saturating_add(before).saturating_sub(now) > budget {
            return;
        }
        size.replace(now, before);
        for earlier in changes {
            (members[earlier.place].format, members[earlier.place].bytes) = (earlier.format, earlier.bytes);
        }
    }
}

/// What every move of one allocation is chosen from.
#[derive(Clone, Copy)]
struct Choices<'c, 'a> {
    decisions: &'c [Decision<'a>],
    candidates: &'c Candidates,
    sensitivities: &'c Sensitivities,
}

/// The next way to make a group smaller. The order of the fields is the order of preference.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Move<'a> {
    /// Whether the recipe allows this move only when no other is left.
    is_last_resort: bool,
    /// The added damage per byte saved, stored as the bits of a positive float, which sort in the same order as the
    /// float.
    cost: u64,
    key: &'a str,
    /// The start and the end of the group among the members.
    group: (usize, usize),
    tier: usize,
}

impl<'a> Planner<'a> {
    pub fn budget_in_bytes<'p>(
        &self,
        budget: Budget,
        layers: &[Layer<'a>],
        probe: &dyn Fn() -> &'p Probe,
    ) -> Result<u64> {
        const MIN_FREE_BYTES: u64 = 2 << 30;
        match budget {
            Budget::Bytes(bytes) => Ok(bytes),
            Budget::Share(millionths) => {
                let original = self.source_size().saturating_sub(self.request.options.decoded_bytes);
                Ok((u128::from(original) * u128::from(millionths) / 1_000_000) as u64)
            }
            Budget::Preset(preset) => Ok(self.size_in_preset(preset, layers)),
            Budget::Gpu => {
                let no_gpu =
                    || error!(InvalidOptions, "the budget is gpu, but no GPU was found. Use a size such as 12GB");
                let memory = probe().gpus.first().ok_or_else(no_gpu)?.memory;
                // A fifth of the memory is left for activations.
                Ok(memory.saturating_sub((memory / 5).max(MIN_FREE_BYTES)))
            }
        }
    }

    /// Returns the model's expected size if its selected layers had the formats of `preset`.
    fn size_in_preset(&self, preset: Preset, layers: &[Layer<'a>]) -> u64 {
        let mut total: f64 = self.model_tensors().map(|info| self.size_after_edits(info) as f64).sum();
        for Layer { weight, selection } in layers {
            let may_change = weight.state.is_plain() || self.request.requantizes();
            let (Ok(selection), true) = (selection, may_change) else { continue };
            let stored = self.stored_size(weight);
            let size = |format| match self.entries(Conversion { weight, selection, format }) {
                Ok(entries) => Some(self.engine.layer_size(&entries)),
                Err(reason) => matches!(reason, Reason::HasFormat(_)).then_some(stored),
            };
            for (format, share) in self.engine.formats_in_preset(preset, weight.key) {
                let mut formats = [format].into_iter().chain(self.engine.fallbacks(format).iter().copied());
                total += share * (formats.find_map(size).unwrap_or(stored) as f64 - stored as f64);
            }
        }
        total.ceil() as u64
    }

    /// A budget is for the tensors under the model's prefix.
    fn model_tensors(&self) -> impl Iterator<Item = &'a TensorInfo> {
        self.request.table.infos().filter(|info| self.request.relative(info.name()).is_some())
    }

    pub fn source_size(&self) -> u64 {
        self.model_tensors().map(|info| info.byte_len() as u64).fold(0, u64::saturating_add)
    }

    /// Starting from the source, repeatedly makes the move that adds the least damage per byte saved, until the model
    /// fits or cannot shrink further. If the last move saves more than was needed, the moves before it are undone for
    /// as long as the model still fits. Every budget makes the same sequence of moves, so a tighter one never gives a
    /// larger model.
    ///
    /// On entry, `decisions` have formats from the first list in `tiers`, with the given `sizes`. Already quantized
    /// layers that are left unchanged must be compatible with `formats`.
    pub fn fit(
        &self,
        decisions: &mut [Decision<'a>],
        sizes: Vec<u64>,
        candidates: &Candidates,
        tiers: Range<usize>,
        formats: &[Format],
        budget: u64,
    ) -> Fit {
        let (mut members, mut size) = self.start(decisions, sizes, formats, tiers.len() > 1);
        let sensitivities = Sensitivities::new(self, decisions);
        let choices = Choices { decisions, candidates, sensitivities: &sensitivities };
        let (mut moves, mut start) = (BinaryHeap::new(), 0);
        for group in members.chunk_by_mut(|a, b| a.group == b.group) {
            moves.extend(self.next_move(choices, group, start, tiers.clone(), true).map(Reverse));
            start += group.len();
        }
        let (mut history, mut may_undo) = (Vec::new(), false);
        while size.bytes() > budget
            && let Some(Reverse(Move { group: (start, end), tier, is_last_resort, .. })) = moves.pop()
        {
            let group = &mut members[start..end];
            for (place, member) in (start..).zip(&mut *group) {
                let Some((format, bytes)) = member.next else { continue };
                history.push(Earlier { place, group: start, tier, format: member.format, bytes: member.bytes });
                size.replace(member.bytes, bytes);
                (member.format, member.bytes) = (Some(format), bytes);
            }
            may_undo = !is_last_resort;
            moves.extend(self.next_move(choices, group, start, tier + 1..tiers.end, false).map(Reverse));
        }
        if may_undo {
            undo_needless_moves(&history, &mut members, &mut size, budget);
        }

        members.iter().for_each(|member| decisions[member.index].format = member.format);
        let smallest = size.bytes();
        for layer in decisions {
            if layer.format.is_some() {
                layer.reason = Reason::ForBudget;
            } else if smallest > budget && matches!(layer.reason, Reason::WithinBudget) {
                layer.reason = Reason::NoSmaller;
            }
        }
        if smallest > budget { Fit::Over { budget, smallest } } else { Fit::Within { budget } }
    }

    /// Resets the layers to their source formats. Returns the layers that can shrink, sorted by group, and the model's
    /// size.
    fn start(
        &self,
        decisions: &mut [Decision<'a>],
        sizes: Vec<u64>,
        formats: &[Format],
        has_more_tiers: bool,
    ) -> (Vec<Member>, Size) {
        let flag = self.engine.flag(decisions).filter(|flag| self.request.table.get(&flag.key).is_none());
        let added = self.attached_bytes() + flag.and_then(|flag| flag.constant).map_or(0, |bytes| bytes.len() as u64);
        let edited = self.model_tensors().map(|info| self.size_after_edits(info)).fold(added, u64::saturating_add);
        let mut size = Size { source: self.source_size(), edited, is_changed: false };

        let is_all_or_none =
            formats.first().is_some_and(|&format| !self.engine.loads_partly_quantized(decisions, format));
        let group_of = |layer: &Decision| match has_more_tiers {
            _ if is_all_or_none => Some(String::new()),
            true => self.engine.format_group(&layer.weight.new_key),
            false => self.engine.fused_group(&layer.weight.new_key),
        };
        // Where a group must agree, a layer whose format can no longer change decides for the others.
        let groups_agree = has_more_tiers && !self.engine.mixes_formats();
        let settled = |layer: &Decision| {
            let format = self.existing_format(layer, layer.selection.is_none())?;
            Some((group_of(layer)?, format))
        };
        let settled: HashMap<_, _> = decisions.iter().filter(|_| groups_agree).filter_map(settled).collect();
        let (mut members, mut firsts) = (Vec::with_capacity(decisions.len()), HashMap::default());
        for (index, (layer, bytes)) in decisions.iter_mut().zip(sizes).enumerate() {
            let next = layer.format.map(|format| (format, bytes));
            // An earlier plan's conversions cannot be undone, so the other layers must make up for an inaccurate one.
            layer.format =
                self.history.format_of(layer.weight.key).filter(|it| !it.is_float() && layer.selection.is_some());
            let of_group = (!settled.is_empty()).then(|| settled.get(&group_of(layer)?).copied()).flatten();
            layer.format =
                layer.format.or(of_group.filter(|&it| layer.to(it).is_some_and(|it| self.size_of(it).is_ok())));
            let (stored, converted) =
                (self.stored_size(&layer.weight), layer.conversion().and_then(|it| self.size_of(it).ok()));
            let changed = converted.or_else(|| self.size_as_floats(&layer.weight, formats));
            changed.into_iter().for_each(|bytes| size.replace(stored, bytes));
            if next.is_some() {
                layer.reason = Reason::WithinBudget;
            }
            // A layer that the first tier has left in floats may be fused with others that cannot be quantized.
            let may_skip_tier = has_more_tiers && (!groups_agree || matches!(layer.reason, Reason::HasFormat(_)));
            let may_move = next.is_some() || (may_skip_tier && layer.selection.is_some());
            if may_move && of_group.is_none() && !self.history.is_done(layer.weight.key) {
                let group = group_of(layer).map_or(index, |name| *firsts.entry(name).or_insert(index));
                members.push(Member { index, group, bytes: changed.unwrap_or(stored), format: None, next });
            }
        }
        members.sort_by_key(|member| member.group);
        (members, size)
    }

    /// Finds the first of `tiers` that makes `group` smaller, and sets each member's `next`. `has_first` means that
    /// `next` is already set for the first tier.
    fn next_move(
        &self,
        Choices { decisions, candidates, sensitivities }: Choices<'_, 'a>,
        group: &mut [Member],
        start: usize,
        tiers: Range<usize>,
        has_first: bool,
    ) -> Option<Move<'a>> {
        let first = tiers.start;
        tiers.into_iter().find_map(|tier| {
            let (mut saved, mut added) = (0.0, 0.0);
            for member in &mut *group {
                let layer = &decisions[member.index];
                if tier > first || !has_first {
                    member.next = match self.choose(layer, candidates, tier) {
                        Ok(choice) => Some((choice.format, choice.bytes)),
                        Err(reason) if self.engine.mixes_formats() || matches!(reason, Reason::HasFormat(_)) => None,
                        // The whole group keeps its format, because its members must agree.
                        Err(_) => return None,
                    };
                }
                let Some((format, bytes)) = member.next else { continue };
                let damage = |format| sensitivities.damage(member.index, format);
                saved += member.bytes as f64 - bytes as f64;
                added += damage(format) - member.format.map_or(0.0, damage);
            }
            let (cost, key) = ((added.max(0.0) / saved).to_bits(), decisions[group[0].index].weight.key);
            let rule = |member: &Member| decisions[member.index].selection.as_ref()?.rule;
            let is_last_resort = group.iter().filter_map(rule).any(|(_, rule)| rule.last_resort);
            (saved > 0.0).then_some(Move { is_last_resort, cost, key, group: (start, start + group.len()), tier })
        })
    }

    /// Returns the total size of the tensors that are removed when a weight is converted.
    fn stored_size(&self, weight: &Weight<'a>) -> u64 {
        let record = weight.state.quantized().and_then(|layer| layer.shared_record(weight.key));
        let companions = self.request.survey.companions(weight.key).iter().copied();
        let keys = [weight.key].into_iter().chain(companions).chain(record.as_deref());
        keys.filter_map(|key| self.request.table.info(key)).map(|info| self.size_after_edits(info)).sum()
    }

    /// Returns the weight's size in BF16, if it will be dequantized unless the budget gives it a format.
    fn size_as_floats(&self, weight: &Weight, formats: &[Format]) -> Option<u64> {
        let layer = weight.state.quantized().filter(|_| self.goes_back_to_floats(weight, formats))?;
        Some(2 * layer.readable.shape.iter().product::<usize>() as u64)
    }
}
