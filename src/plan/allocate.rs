//! Gives each selected layer its format.

use foldhash::HashSet;

use super::budget::Fit;
use super::candidates::{Candidates, Choice};
use super::planner::Planner;
use crate::engine::{Decision, Layer, Reason};
use crate::support::error::{Result, error};

impl<'a> Planner<'a> {
    /// With no budget, each layer gets the best format that fits it. With one, the result says whether it is met.
    pub fn allocate(
        &self,
        layers: Vec<Layer<'a>>,
        candidates: &Candidates,
        budget: Option<u64>,
    ) -> Result<(Vec<Decision<'a>>, Option<Fit>)> {
        let mut decisions: Vec<_> = layers.into_iter().map(|layer| self.undecided(layer, candidates)).collect();
        let count = candidates.widths.len().max(1);
        // Where all layers share one format, a budget gets the widest with which it is met. An earlier plan's choice stands.
        let settled =
            decisions.iter().find_map(|layer| self.history.format_of(layer.weight.key).filter(|it| !it.is_float()));
        let mut attempts: Vec<_> = match self.engine.mixes_formats() {
            true => Vec::from_iter(Some(0..count)),
            false => (0..count).map(|width| width..width + 1).collect(),
        };
        attempts.retain(|widths| {
            widths.len() == count || settled.is_none_or(|it| candidates.of_width(widths.start) == [it])
        });
        let mut fit = None;
        for widths in attempts {
            let sizes = self.assign(&mut decisions, candidates, widths.start);
            self.keep_groups_whole(&mut decisions)?;
            fit = budget.map(|budget| self.fit(&mut decisions, sizes, candidates, widths, budget));
            if !matches!(fit, Some(Fit::Over { .. })) {
                break;
            }
        }
        Ok((decisions, fit))
    }

    /// A layer that is quantized already is not selected after all, unless it is to be converted again.
    fn undecided(&self, Layer { weight, selection }: Layer<'a>, candidates: &Candidates) -> Decision<'a> {
        let mut layer = match selection {
            Ok(selection) => Decision { weight, selection: Some(selection), format: None, reason: Reason::Selected },
            Err(reason) => return Decision { weight, selection: None, format: None, reason },
        };
        if layer.weight.state.quantized().is_some() && !self.request.requantizes() && !self.request.dequantizes() {
            // `requantize` is advised only for a layer that does not have its format already.
            layer.reason = match self.choose(&layer, candidates, candidates.widths.len().saturating_sub(1)) {
                Err(reason @ Reason::HasFormat(_)) => reason,
                _ => Reason::Stored(layer.weight.state),
            };
            layer.selection = None;
        }
        layer
    }

    /// Gives each layer its format of the list number `width`. Returns the sizes that they then have.
    fn assign(&self, decisions: &mut [Decision<'a>], candidates: &Candidates, width: usize) -> Vec<u64> {
        let assign =
            |layer: &mut Decision<'a>| match layer.selection.as_ref().map(|_| self.choose(layer, candidates, width)) {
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

    /// Leaves in floats the layers that the engine fuses with one that the format does not fit.
    fn keep_groups_whole(&self, decisions: &mut [Decision<'a>]) -> Result<()> {
        let misfits = |layer: &&Decision| match layer.reason.cause() {
            Reason::Misfit(..) | Reason::NotInProfile | Reason::FailingShape(..) => true,
            Reason::Inaccurate(..) | Reason::RebuiltOnLoad => true,
            Reason::OneSideUnder(_) => !self.request.obeys_recipe(),
            _ => false,
        };
        let group_of = |layer: &Decision| self.engine.fused_group(&layer.weight.new_key);
        let groups: HashSet<String> = decisions.iter().filter(misfits).filter_map(group_of).collect();
        for layer in decisions.iter_mut().filter(|layer| layer.format.is_some() && !groups.is_empty()) {
            let Some(group) = group_of(layer).filter(|group| groups.contains(group)) else { continue };
            if self.history.format_of(layer.weight.key).is_some() {
                let clash = error!(
                    Unsupported,
                    "it is converted already, but the format has turned out too inaccurate for a layer that the engine \
                     fuses with it. Load the model again, and exclude all of {group}"
                );
                return Err(clash.in_tensor(layer.weight.key));
            }
            (layer.format, layer.reason) = (None, Reason::FusedWithMisfit);
        }
        Ok(())
    }
}
