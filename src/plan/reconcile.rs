//! Makes the layers that stay agree with those that change, or refuses the plan.

use foldhash::HashMap;

use super::decision::{Conversion, Decision, Outcome, Taken, quantizations};
use super::reason::Reason;
use super::request::Request;
use crate::format::Format;
use crate::model::dialect::{self, Convention, Evidence, State};
use crate::support::error::{Result, error};

/// `format` is the one that the layers go to first.
pub(super) fn reconcile<'a>(
    request: &Request,
    format: Option<Format>,
    decisions: Vec<Decision<'a>>,
) -> Result<Vec<Decision<'a>>> {
    let changes_marker = |layer: &&Decision| {
        request.dialect.is_comfy() || !(layer.weight.state.is_plain() || layer.weight.state.is_recorded_ggml())
    };
    let converted = decisions.iter().filter(changes_marker);
    let formats: HashMap<_, _> =
        converted.filter_map(|layer| Some((bank_group(request, layer)?, layer.format()?))).collect();
    let writes = quantizations(&decisions).next().is_some();
    let settle = |decision: Decision<'a>| {
        let decision = match bank_group(request, &decision).and_then(|group| formats.get(&group)) {
            Some(&format) if decision.format().is_none() => follow_group(request, decision, format)?,
            _ => decision,
        };
        if decision.format().is_some() { Ok(decision) } else { settle_leftover(request, decision, format, writes) }
    };
    decisions.into_iter().map(settle).collect()
}

/// Packed banks in one module share a marker.
fn bank_group(request: &Request, Decision { weight, .. }: &Decision) -> Option<(String, usize)> {
    let info = (!weight.new_key.ends_with(".weight")).then(|| request.table.info(weight.key))??;
    Some((dialect::sibling(weight.key, ""), info.shape().len()))
}

/// The shared marker would be false for a bank that stayed behind.
fn follow_group<'a>(request: &Request, decision: Decision<'a>, format: Format) -> Result<Decision<'a>> {
    let shares = decision.weight.state.quantized().and_then(|layer| layer.shared_record(decision.weight.key)).is_some();
    if format.is_float() && !shares {
        return Ok(decision);
    }
    let Decision { weight, outcome, reason } = decision;
    match outcome.into_taken().filter(|taken| Conversion { weight: &weight, taken, format }.entries(request).is_ok()) {
        Some(taken) => {
            Ok(Decision { weight, outcome: Outcome::Converted(taken, format), reason: Reason::SharesMarker })
        }
        None => {
            let shares = Reason::SharesMarker;
            Err(error!(Unsupported, "{reason}, but {shares}, so convert both or neither").in_tensor(weight.key))
        }
    }
}

/// Whether a layer that is not converted becomes BF16, because the result's consumer would misread it.
pub(super) fn goes_back_to_floats(request: &Request, state: &State, format: Option<Format>) -> bool {
    let is_tools = |layer: &dialect::Quantized| matches!(layer.convention, Convention::Tool(_));
    let is_misread = |layer| is_tools(layer) || !request.can_hold(state, format);
    request.requantize && (state.quantized().is_some_and(is_misread) || request.unloadable(state).is_some())
}

/// Deals with a layer that would stay. `writes` says whether any other is quantized.
fn settle_leftover<'a>(
    request: &Request,
    decision: Decision<'a>,
    format: Option<Format>,
    writes: bool,
) -> Result<Decision<'a>> {
    let (key, state, dialect) = (decision.weight.key, decision.weight.state, request.dialect);
    if matches!(state, State::Unexplained(Evidence::NoConfig)) && (request.requantize || request.dequantizes()) {
        let advice = "it is quantized, but no marker or config says in which layout, and layouts with equal shapes \
                      differ. Convert the folder that has its config.json, or pass source_config";
        return Err(error!(Unsupported, "{advice}").in_tensor(key));
    }
    // A budget has counted it as floats, even if it then found room for every layer.
    let is_counted = request.options.budget.is_some() && format.is_some();
    // Between the containers, it is the file that must be able to hold it.
    let writes = writes || request.enters_gguf() || (request.leaves_gguf() && format.is_some());
    let is_for_the_consumer = writes || is_counted || request.unloadable(state).is_some();
    if let Some(layer) =
        state.quantized().filter(|_| is_for_the_consumer && goes_back_to_floats(request, state, format))
    {
        let float = request.stored_format(&decision.weight.new_key, &layer.readable.shape, Format::Bf16);
        let outcome = Outcome::Converted(Taken::without_rule(layer.readable.clone()), float);
        let reason = match request.unloadable(state) {
            Some(format) => Reason::Unloadable(format),
            None => Reason::Misread(Box::new(decision.reason), dialect),
        };
        return Ok(Decision { outcome, reason, ..decision });
    }
    // ComfyUI would take another tool's codes for the weights. A recipe that is named is obeyed, under a warning.
    let loses_scales = request.is_for_comfyui()
        && request.options.recipe.is_none()
        && state.quantized().is_some_and(|layer| matches!(layer.convention, Convention::Tool(_)));
    if writes && (loses_scales || !request.can_hold(state, format)) {
        let advice = match state.is_understood() {
            true if request.dequantizes() => "do not exclude it",
            true => "set requantize",
            false => "convert the model that it was made from",
        };
        let label = state.label();
        let clash =
            error!(Unsupported, "it is already {label}, in a layout that a {dialect} loader would misread; {advice}");
        return Err(clash.in_tensor(key));
    }
    Ok(decision)
}

/// A weight that stays quantized in a way that only the source's config may describe.
pub(super) fn needs_source_config<'a>(decisions: &[Decision<'a>]) -> Option<&'a str> {
    let describes_itself = |state: &State| match state.quantized().map(|layer| &layer.convention) {
        Some(Convention::Cast) => true,
        _ => state.is_plain() || state.dialect().is_some_and(crate::model::dialect::Dialect::is_comfy),
    };
    let mut staying = decisions.iter().filter(|decision| decision.format().is_none());
    staying.find(|decision| !describes_itself(decision.weight.state)).map(|decision| decision.weight.key)
}
