//! Chooses a format for each selected layer.

use std::ops::Range;

use foldhash::HashSet;

use super::budget::Fit;
use super::candidates::{Candidates, Choice};
use super::planner::Planner;
use crate::engine::{Decision, Layer, Reason};
use crate::format::Format;
use crate::support::error::{Result, error};

pub(super) struct Allocation<'a> {
    pub decisions: Vec<Decision<'a>>,
    /// The preferred format, which each layer tries first, or one for each bit width if the engine mixes only those.
    pub formats: Vec<Format>,
    /// Whether the budget is met, if there is one.
    pub fit: Option<Fit>,
    /// Unless formats mix freely: a wider format that missed the budget, and the size that it would need.
    pub wider: Option<(Format, u64)>,
}

impl<'a> Planner<'a> {
    /// With no budget, each layer gets the best format that fits it.
    pub fn allocate(
        &self,
        layers: Vec<Layer<'a>>,
        candidates: &Candidates,
        budget: Option<u64>,
    ) -> Result<Allocation<'a>> {
        let decisions = layers.into_iter().map(|layer| self.undecided(layer, candidates)).collect();
        let mut result = Allocation { decisions, formats: Vec::new(), fit: None, wider: None };
        let count = candidates.tiers.len().max(1);
        let Some(limit) = budget.filter(|_| !self.engine.mixes_formats()) else {
            self.attempt(&mut result, candidates, 0..count, None, budget)?;
            return Ok(result);
        };
        let source_fits = self.source_size() <= limit;
        let existing = self.existing_formats(&result.decisions, source_fits || !self.request.requantizes());
        let shared: Vec<_> = candidates.tiers.iter().map(|formats| formats[0]).collect();
        if count > 1 && self.engine.mixes_bit_widths(&result.decisions, &shared) {
            // The widest format alone is faster than a mix, so the others are used only if it misses the budget.
            if existing.iter().all(|&format| format == shared[0]) {
                self.attempt(&mut result, candidates, 0..1, None, budget)?;
            }
            match result.fit {
                Some(Fit::Within { .. }) => return Ok(result),
                Some(Fit::Over { smallest, .. }) => result.wider = Some((shared[0], smallest)),
                None => {}
            }
            self.attempt(&mut result, candidates, 0..count, Some(shared), budget)?;
            return Ok(result);
        }
        // All layers share one format: the widest that meets the budget, or else the one that comes closest.
        let existing = existing.first().copied();
        let only = shared.iter().position(|&format| Some(format) == existing);
        let (kept, mut misses) = (existing.filter(|_| source_fits).map(|format| vec![format]), Vec::new());
        for tier in only.map_or(0..count, |tier| tier..tier + 1) {
            self.attempt(&mut result, candidates, tier..tier + 1, kept.clone(), budget)?;
            let Some(Fit::Over { smallest, .. }) = result.fit else { return Ok(result) };
            misses.push((smallest, tier));
            result.wider = result.formats.first().map(|&format| (format, smallest));
        }
        // `result` holds the last attempt, which is usually also the closest. Otherwise the closest is repeated.
        if let Some(&(_, tier)) = misses.iter().min().filter(|&nearest| Some(nearest) != misses.last()) {
            self.attempt(&mut result, candidates, tier..tier + 1, kept, budget)?;
        }
        Ok(result)
    }

    /// Allocates formats from the candidate lists in `tiers`. `kept` are the formats in which quantized layers of the
    /// source may remain, if those are not just the first tier's.
    fn attempt(
        &self,
        result: &mut Allocation<'a>,
        candidates: &Candidates,
        tiers: Range<usize>,
        kept: Option<Vec<Format>>,
        budget: Option<u64>,
    ) -> Result<()> {
        result.formats = kept.unwrap_or_else(|| Vec::from_iter(candidates.tier(tiers.start).first().copied()));
        let sizes = self.assign(&mut result.decisions, candidates, tiers.start);
        self.keep_groups_whole(&mut result.decisions)?;
        result.fit =
            budget.map(|budget| self.fit(&mut result.decisions, sizes, candidates, tiers, &result.formats, budget));
        Ok(())
    }

    /// Returns the formats of layers that an earlier plan has converted or, if `keeps_source`, of the source's
    /// quantized layers.
    fn existing_formats(&self, decisions: &[Decision], keeps_source: bool) -> Vec<Format> {
        decisions.iter().filter_map(|layer| self.existing_format(layer, keeps_source)).collect()
    }

    pub fn existing_format(&self, layer: &Decision, keeps_source: bool) -> Option<Format> {
        let stored =
            layer.weight.state.quantized().filter(|it| keeps_source && it.dialect() == Some(self.request.dialect));
        self.history.format_of(layer.weight.key).filter(|format| !format.is_float()).or_else(|| stored?.format())
    }

    /// Creates a layer's initial decision. An already quantized layer is deselected, unless it is to be converted
    /// again.
    fn undecided(&self, Layer { weight, selection }: Layer<'a>, candidates: &Candidates) -> Decision<'a> {
        let mut layer = match selection {
            Ok(selection) => Decision { weight, selection: Some(selection), format: None, reason: Reason::Selected },
            Err(reason) => return Decision { weight, selection: None, format: None, reason },
        };
        if layer.weight.state.quantized().is_some() && !self.request.requantizes() && !self.request.dequantizes() {
            // `requantize` is advised only for a layer that does not have its format already.
            layer.reason = match self.choose(&layer, candidates, candidates.tiers.len().saturating_sub(1)) {
                Err(reason @ Reason::HasFormat(_)) => reason,
                _ => Reason::Stored(layer.weight.state),
            };
            layer.selection = None;
        }
        layer
    }

    /// Assigns each layer a format from tier number `tier`, and returns the layers' resulting sizes.
    fn assign(&self, decisions: &mut [Decision<'a>], candidates: &Candidates, tier: usize) -> Vec<u64> {
        let assign =
            |layer: &mut Decision<'a>| match layer.selection.as_ref().map(|_| self.choose(layer, candidates, tier)) {
                Some(Ok(Choice { format, bytes, reason })) => {
                    (layer.format, layer.reason) = (Some(format), reason);
                    bytes
                }
                Some(Err(reason)) => {
                    (layer.format, layer.reason) = (None, reason);
                    0
                }
                None => 0,
            };
        decisions.iter_mut().map(assign).collect()
    }

    /// Leaves a layer unquantized if the engine fuses it with one that cannot use the format.
    fn keep_groups_whole(&self, decisions: &mut [Decision<'a>]) -> Result<()> {
        let is_unsupported = |layer: &&Decision| match layer.reason.cause() {
            Reason::UnsupportedShape(..) | Reason::NoInputScale | Reason::FailingShape(..) => true,
            Reason::Inaccurate(..) | Reason::NotRecorded(_) | Reason::RebuiltOnLoad => true,
            Reason::OneSideUnder(_) => !self.request.obeys_recipe(),
            _ => false,
        };
        let group_of = |layer: &Decision| self.engine.fused_group(&layer.weight.new_key);
        let groups: HashSet<String> = decisions.iter().filter(is_unsupported).filter_map(group_of).collect();
        for layer in decisions.iter_mut().filter(|layer| layer.format.is_some() && !groups.is_empty()) {
            let Some(group) = group_of(layer).filter(|group| groups.contains(group)) else { continue };
            if self.history.format_of(layer.weight.key).is_some() {
                let clash = error!(
                    Unsupported,
                    "it has already been converted, but the engine fuses it with a layer for which the format is \
                     too inaccurate. Load the model again, and exclude all of {group}"
                );
                return Err(clash.in_tensor(layer.weight.key));
            }
            (layer.format, layer.reason) = (None, Reason::FusedWithKeptLayer);
        }
        Ok(())
    }
}
