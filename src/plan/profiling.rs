//! What a report says about the profile.

use super::report::ProfileUse;
use crate::engine::{Decision, Reason, Request, quantizations};
use crate::model::profile;
use crate::support::message::{Code, Message};
use crate::support::text::Findings;

pub(super) fn describe(request: &Request, decisions: &[Decision]) -> Option<ProfileUse> {
    request.profile.as_ref()?;
    let guided = || quantizations(decisions).filter_map(|layer| layer.input_stats(request));
    Some(ProfileUse {
        guided: guided().count(),
        lacking: lacking(request, decisions).count(),
        tokens: profile::median_tokens(guided()),
    })
}

/// The layers that are rounded plainly.
fn lacking<'d>(request: &Request, decisions: &'d [Decision]) -> impl Iterator<Item = &'d str> {
    let layers = quantizations(decisions).filter(|layer| request.profile.is_some() && layer.has_inputs());
    layers.filter(|layer| layer.input_stats(request).is_none()).map(|layer| layer.weight.key)
}

pub(super) fn warnings(request: &Request, decisions: &[Decision], used: Option<&ProfileUse>) -> Vec<Message> {
    let (mut plain, mut kept) = (Findings::default(), Findings::default());
    plain.extend(lacking(request, decisions).map(|key| ((), key)));
    let mut dominated = Findings::default();
    let guided = quantizations(decisions).filter_map(|layer| Some((layer.input_stats(request)?, layer.weight.key)));
    dominated.extend(guided.filter(|(stats, _)| stats.is_dominated).map(|(_, key)| ((), key)));
    let unconfirmed = request.profile.as_ref().filter(|matched| !matched.is_confirmed && matched.is_importance_matrix);
    let is_kept = |layer: &&Decision| matches!(layer.reason.cause(), Reason::NotInProfile);
    kept.extend(decisions.iter().filter(is_kept).map(|layer| ((), layer.weight.key)));
    [
        plain.lines(|(), layers| {
            Code::NotInProfile.message(format!("the profile lacks {layers}, so there the rounding is plain"))
        }),
        kept.lines(|(), layers| {
            Code::NoInputScale.message(format!("the profile has no input scale for {layers}, so there the floats stay"))
        }),
        dominated.lines(|(), layers| {
            Code::OversizedTokens.message(format!(
                "a few oversized tokens dominate the profile of {layers}, so there the rounding is plain. Record a \
                 new profile with loadquant, which limits such tokens"
            ))
        }),
        Vec::from_iter(unconfirmed.map(|_| {
            Code::ProfileUnconfirmed.message(
                "nothing shows whether the importance matrix was made for this model. One of another model with the \
                 same shapes gives a worse result than none, so check where it came from",
            )
        })),
        Vec::from_iter(used.and_then(|used| profile::too_few(used.tokens))),
    ]
    .concat()
}

pub(super) fn note(request: &Request) -> Option<Message> {
    let words =
        "no landmark could be compared, so a profile of another model with these names and widths would pass too";
    // For an importance matrix it is a warning.
    let unconfirmed = request.profile.as_ref().filter(|matched| !matched.is_confirmed && !matched.is_importance_matrix);
    unconfirmed.map(|_| Code::ProfileUnconfirmed.message(words))
}
