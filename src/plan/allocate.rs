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
    /// The preferred format, which each layer tries first.
    pub format: Option<Format>,
    /// Whether the budget is met, if there is one.
    pub fit: Option<Fit>,
    /// If all layers share a format: the next wider one, which missed the budget, and the size that it would need.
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
        let mut result = Allocation { decisions, format: None, fit: None, wider: None };
        let count = candidates.tiers.len().max(1);
        let Some(limit) = budget.filter(|_| !self.engine.mixes_formats()) else {
            self.attempt(&mut result, candidates, 0..count, None, budget)?;
            return Ok(result);
        };
        // All layers share one format: the widest that meets the budget, or else the one that comes closest.
        let source_fits = self.source_size() <= limit;
        let existing = self.existing_format(&result.decisions, source_fits || !self.request.requantizes());
        let only = candidates.tiers.iter().position(|formats| Some(formats[0]) == existing);
        let (kept, mut misses) = (existing.filter(|_| source_fits), Vec::new());
        for tier in only.map_or(0..count, |tier| tier..tier + 1) {
            self.attempt(&mut result, candidates, tier..tier + 1, kept, budget)?;
            let Some(Fit::Over { smallest, .. }) = result.fit else { return Ok(result) };
            misses.push((smallest, tier));
            result.wider = result.format.map(|format| (format, smallest));
        }
        // `result` holds the last attempt, which is usually also the closest. Otherwise the closest is repeated.
        if let Some(&(_, tier)) = misses.iter().min().filter(|&nearest| Some(nearest) != misses.last()) {
            self.attempt(&mut result, candidates, tier..tier + 1, kept, budget)?;
        }
        Ok(result)
    }

    /// Allocates formats from the candidate lists in `tiers`. `kept` is the format of a quantized source that already
    /// fits the budget.
    fn attempt(
        &self,
        result: &mut Allocation<'a>,
        candidates: &Candidates,
        tiers: Range<usize>,
        kept: Option<Format>,
        budget: Option<u64>,
    ) -> Result<()> {
        result.format = kept.or(candidates.tier(tiers.start).first().copied());
        let sizes = self.assign(&mut result.decisions, candidates, tiers.start);
        self.keep_groups_whole(&mut result.decisions)?;
        result.fit =
            budget.map(|budget| self.fit(&mut result.decisions, sizes, candidates, tiers, result.format, budget));
        Ok(())
    }

    /// Returns the format of layers that an earlier plan has converted or, if `keeps_source`, of the source's quantized
    /// layers.
    fn existing_format(&self, decisions: &[Decision], keeps_source: bool) -> Option<Format> {
        decisions.iter().find_map(|layer| {
            let stored =
                layer.weight.state.quantized().filter(|it| keeps_source && it.dialect() == Some(self.request.dialect));
            self.history.format_of(layer.weight.key).filter(|format| !format.is_float()).or_else(|| stored?.format())
        })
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
            Reason::UnsupportedShape(..) | Reason::NotInProfile | Reason::FailingShape(..) => true,
            Reason::Inaccurate(..) | Reason::RebuiltOnLoad => true,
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
