//! Makes the unchanged layers consistent with the converted ones, or rejects the plan.

use std::mem;

use foldhash::HashMap;

use super::planner::Planner;
use crate::engine::{Decision, Reason, Selection, Weight, quantizations};
use crate::format::Format;
use crate::model::dialect::{self, Convention, Evidence, State};
use crate::support::error::{Result, error};

impl<'a> Planner<'a> {
    /// `formats` are the preferred formats, which the layers try first.
    pub fn reconcile(&self, mut decisions: Vec<Decision<'a>>, formats: &[Format]) -> Result<Vec<Decision<'a>>> {
        let converted = decisions.iter().filter(|layer| self.request.changes_marker(layer.weight.state));
        let of_groups: HashMap<_, _> =
            converted.filter_map(|layer| Some((self.marker_group(layer)?, layer.format?))).collect();
        let quantizes_any = quantizations(&decisions).next().is_some();
        for layer in decisions.iter_mut().filter(|layer| layer.format.is_none()) {
            if let Some(&format) = self.marker_group(layer).and_then(|group| of_groups.get(&group)) {
                self.follow_group(layer, format)?;
            }
            if layer.format.is_none() {
                self.reconcile_unconverted(layer, formats, quantizes_any)?;
            }
        }
        Ok(decisions)
    }

    /// Stacked experts in one module share a marker.
    fn marker_group(&self, Decision { weight, .. }: &Decision) -> Option<(String, usize)> {
        let info = (!weight.new_key.ends_with(".weight")).then(|| self.request.table.info(weight.key))??;
        Some((dialect::sibling(weight.key, ""), info.shape().len()))
    }

    /// Converts `layer` along with its group, because their shared marker would otherwise be wrong for it.
    fn follow_group(&self, layer: &mut Decision<'a>, format: Format) -> Result<()> {
        let key = layer.weight.key;
        if format.is_float() && layer.weight.state.quantized().and_then(|it| it.shared_record(key)).is_none() {
            return Ok(());
        }
        if layer.to(format).is_none_or(|conversion| self.size_of(conversion).is_err()) {
            let (reason, shares) = (&layer.reason, Reason::SharesMarker);
            return Err(error!(
                Unsupported,
                "it cannot be converted ({reason}), but {shares}. Convert both or neither"
            )
            .in_tensor(key));
        }
        (layer.format, layer.reason) = (Some(format), Reason::SharesMarker);
        Ok(())
    }

    /// Whether a layer that is not converted becomes BF16, because the engine would misread it.
    pub fn goes_back_to_floats(&self, weight: &Weight, formats: &[Format]) -> bool {
        let state = weight.state;
        let is_misread = |layer: &dialect::Quantized| {
            matches!(layer.convention, Convention::Tool(_)) || !self.request.can_hold(state, formats)
        };
        let is_unloadable =
            || state.quantized().is_some_and(is_misread) || self.engine.unloadable_format(weight).is_some();
        state.has_module_view() || (self.request.requantizes() && is_unloadable())
    }

    /// Dequantizes or rejects an unconverted layer that the engine would misread.
    fn reconcile_unconverted(&self, layer: &mut Decision<'a>, formats: &[Format], quantizes_any: bool) -> Result<()> {
        let (request, key, state) = (self.request, layer.weight.key, layer.weight.state);
        if matches!(state, State::Unexplained(Evidence::NoConfig)) && (request.requantizes() || request.dequantizes()) {
            let advice = "it is quantized, but no marker or config gives its layout, and the shapes alone are ambiguous. Convert \
             the folder that has its config.json, or pass source_config";
            return Err(error!(Unsupported, "{advice}").in_tensor(key));
        }
        // If the output is another kind of file, it must be able to store the layer even if nothing is quantized.
        let writes = quantizes_any || (request.changes_container() && !formats.is_empty());
        // A budget assumes that this layer gets dequantized. Do so even if the budget then quantized nothing, so that
        // the size is as planned.
        let is_counted = request.options.budget.is_some() && !formats.is_empty();
        let unloadable = self.engine.unloadable_format(&layer.weight);
        let is_decoded = (writes || is_counted || unloadable.is_some() || state.has_module_view())
            && self.goes_back_to_floats(&layer.weight, formats);
        if let Some(stored) = state.quantized().filter(|_| is_decoded) {
            let cause = mem::replace(&mut layer.reason, Reason::Selected);
            layer.reason = unloadable.map_or(Reason::Misread(Box::new(cause), request.dialect), Reason::Unloadable);
            layer.format = Some(self.engine.stored_format(&layer.weight.new_key, &stored.readable.shape, Format::Bf16));
            layer.selection = Some(Selection::without_rule(stored.readable.clone()));
        } else if writes && (!request.can_hold(state, formats) || self.engine.misreads(state)) {
            let advice = match state.is_understood() {
                true if request.dequantizes() => "Do not exclude it",
                true => "Set requantize to convert it",
                false => "Convert the original model instead",
            };
            let (label, dialect) = (state.label(), request.dialect);
            let clash = error!(
                Unsupported,
                "it is already {label}, in a layout that a {dialect} loader would misread. {advice}"
            );
            return Err(clash.in_tensor(key));
        }
        Ok(())
    }
}
