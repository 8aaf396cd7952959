//! Gives each taken layer the best format that fits it.

use super::decision::{Conversion, Decision, Outcome, Selected, Taken, Weight};
use super::ladder::{Ladder, Rung};
use super::reason::{Reason, Remedy};
use super::request::Request;
use crate::format::Format;

pub(super) fn assign<'a>(request: &Request, ladder: &Ladder, selected: Vec<Selected<'a>>) -> Vec<Decision<'a>> {
    let decide = |Selected { weight, verdict }: Selected<'a>| {
        let own =
            verdict.as_ref().ok().and_then(|taken| taken.rule?.1.format).map(|format| Rung::fixed(request, format));
        let (outcome, reason) = match (verdict, ladder.rungs.first().or(own.as_ref())) {
            (Err(reason), _) => (Outcome::Left, reason),
            (Ok(taken), _) if weight.state.quantized().is_some() && !request.requantize && !request.dequantizes() => {
                (Outcome::Left, reason_not_requantized(request, ladder, &weight, &taken))
            }
            (Ok(taken), _) if taken.is_token_table => (Outcome::Spared(taken), Reason::RoomInBudget),
            (Ok(taken), None) => (Outcome::Spared(taken), Reason::NoFormat),
            (Ok(taken), Some(rung)) => match choose(request, rung, &weight, &taken) {
                Ok(Choice { format, reason, .. }) => (Outcome::Converted(taken, format), reason),
                Err(reason) => (Outcome::Spared(taken), reason),
            },
        };
        Decision { weight, outcome, reason }
    };
    selected.into_iter().map(decide).collect()
}

/// `requantize` is advised only for a layer that does not have its format already.
fn reason_not_requantized<'a>(request: &Request, ladder: &Ladder, weight: &Weight<'a>, taken: &Taken) -> Reason<'a> {
    let mut rungs = ladder.descent().into_iter().rev();
    let narrowest = rungs.find(|&(_, is_for_token_tables)| is_for_token_tables == taken.is_token_table);
    match narrowest.map(|(rung, _)| choose(request, rung, weight, taken)) {
        Some(Err(reason @ Reason::HasFormat(_))) => reason,
        _ => Reason::Stored(weight.state),
    }
}

pub(super) struct Choice<'a> {
    pub format: Format,
    /// The size of all its entries.
    pub bytes: u64,
    pub reason: Reason<'a>,
}

/// The format that a layer gets on this rung, or why it gets none.
pub(super) fn choose<'a>(
    request: &Request,
    rung: &Rung,
    weight: &Weight<'a>,
    taken: &Taken,
) -> Result<Choice<'a>, Reason<'a>> {
    let own = taken.rule.map_or(Ok(None), |(_, rule)| rung.under(request, rule))?;
    let rung = own.as_ref().unwrap_or(rung);
    let size_in = |format: Format, must_be_fast: bool| {
        let conversion = Conversion { weight, taken, format };
        let bytes = conversion.entries(request)?.byte_len();
        if !rung.is_fixed && request.avoids_clipping() && conversion.clips(request) {
            return Err(Reason::WouldClip);
        }
        // A grouped format is chosen for its size, and what could take its place is far less accurate.
        let is_too_slow = must_be_fast && format.traits().family.grouped().is_none();
        // A recipe and a format that are both named are obeyed, under a warning.
        let must_run = must_be_fast || (request.options.recipe.is_none() && request.is_for_comfyui());
        let need = conversion.unmet_need(request).filter(|need| is_too_slow || (need.raises && must_run));
        need.map_or(Ok(bytes), |need| Err(Reason::NoKernel(format, need)))
    };
    let cause = match size_in(rung.format, !rung.is_fixed) {
        Ok(bytes) => {
            let conversion = Conversion { weight, taken, format: rung.format };
            let reason = match rung.is_fixed.then(|| conversion.unmet_need(request)).flatten() {
                Some(need) => Reason::Despite(Box::new(Reason::NoKernel(rung.format, need))),
                None if weight.state.is_plain() => Reason::Taken,
                None => Reason::Decoded(weight.state),
            };
            let format = request.stored_format(&weight.new_key, &taken.source.shape, rung.format);
            return Ok(Choice { format, bytes, reason });
        }
        Err(reason @ Reason::HasFormat(_)) => return Err(reason),
        Err(cause) => Box::new(cause),
    };
    // A released caller may have no kernel for a further format, so it must have listed it.
    let is_allowed = |format: Format| match format.is_ggmls() {
        true => request.options.loadable.is_none() || request.options.lists(format),
        false => !rung.is_fixed && request.options.lists(format),
    };
    let mut remedy = None;
    for &format in &rung.others {
        match size_in(format, true) {
            Ok(bytes) if is_allowed(format) => return Ok(Choice { format, bytes, reason: Reason::Fallback(cause) }),
            Ok(_) => {
                remedy = remedy.or(Some(if rung.is_fixed { Remedy::Choose(format) } else { Remedy::List(format) }))
            }
            Err(reason @ Reason::HasFormat(_)) => return Err(reason),
            Err(_) => {}
        }
    }
    Err(match remedy {
        Some(remedy) => Reason::Remediable(cause, remedy),
        None => *cause,
    })
}
