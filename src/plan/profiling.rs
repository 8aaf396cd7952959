//! The parts of a report that concern the calibration profile.

use super::planner::Planner;
use super::report::ProfileUse;
use crate::engine::{Decision, Reason, Request, quantizations};
use crate::model::profile;
use crate::support::message::{Code, Message};
use crate::support::text::name_layers;

pub(super) fn describe(planner: &Planner, decisions: &[Decision]) -> Option<ProfileUse> {
    let request = planner.request;
    request.profile.as_ref()?;
    let calibrated = || quantizations(decisions).filter_map(|layer| layer.input_stats(request));
    Some(ProfileUse {
        guided: calibrated().count(),
        lacking: lacking(request, decisions).count(),
        smoothed: quantizations(decisions).filter(|&layer| planner.is_smoothed(layer)).count(),
        tokens: profile::median_tokens(calibrated()),
    })
}

/// Returns the quantized layers for which the profile has no data.
fn lacking<'d>(request: &Request, decisions: &'d [Decision]) -> impl Iterator<Item = &'d str> {
    let layers = quantizations(decisions).filter(|layer| request.profile.is_some() && layer.has_inputs());
    layers.filter(|layer| layer.input_stats(request).is_none()).map(|layer| layer.weight.key)
}

pub(super) fn warnings(request: &Request, decisions: &[Decision], used: Option<&ProfileUse>) -> Vec<Message> {
    let Some((matched, used)) = request.profile.as_ref().zip(used) else { return Vec::new() };
    let mut warnings = Vec::new();
    let mut warn = |code: Code, text: String| warnings.push(code.message(text));
    if let Some(layers) = name_layers(lacking(request, decisions)) {
        warn(Code::NotInProfile, format!("The profile has no data for {layers}, so rounding is not calibrated there."));
    }
    let kept = decisions.iter().filter(|layer| matches!(layer.reason.cause(), Reason::NoInputScale));
    if let Some(layers) = name_layers(kept.map(|layer| layer.weight.key)) {
        warn(
            Code::NoInputScale,
            format!("The profile has no input scale for {layers}. Such layers are not quantized."),
        );
    }
    let kept = decisions.iter().filter(|layer| matches!(layer.reason.cause(), Reason::NotRecorded(_)));
    if let Some(layers) = name_layers(kept.map(|layer| layer.weight.key)) {
        warn(
            Code::NotInProfile,
            format!(
                "The profile has no usable data for {layers}, which this format needs. Such layers are not quantized."
            ),
        );
    }
    let with_outliers = quantizations(decisions)
        .filter(|layer| layer.input_stats(request).is_some_and(|it| it.findings.has_outlier_tokens));
    if let Some(layers) = name_layers(with_outliers.map(|layer| layer.weight.key)) {
        let cause =
            format!("A few outlier tokens dominate the profile of {layers}, so rounding is not calibrated there");
        warn(Code::OversizedTokens, format!("{cause}. Record a new profile with loadquant, which limits such tokens."));
    }
    if !matched.is_confirmed && matched.is_importance_matrix {
        let text = "There is no way to verify that the importance matrix belongs to this model. Check where it came from, \
         because one from another model is worse than none.";
        warn(Code::ProfileUnconfirmed, text.to_owned());
    }
    warnings.extend(profile::too_few(used.tokens));
    warnings
}

pub(super) fn note(request: &Request) -> Option<Message> {
    let words = "The profile matches by layer names and sizes only; its weight fingerprints could not be checked.";
    // A model that is still to be loaded has no values yet, and its loader checks the profile when it has them.
    if request.options.checked && request.table.tensors().any(|tensor| tensor.require_data().is_err()) {
        return None;
    }
    // For an importance matrix it is a warning.
    let unconfirmed = request.profile.as_ref().filter(|matched| !matched.is_confirmed && !matched.is_importance_matrix);
    unconfirmed.map(|_| Code::ProfileUnconfirmed.message(words))
}
