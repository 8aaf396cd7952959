//! Gives each taken layer the best format that fits it.

use super::decision::{Conversion, Decision, Outcome, Selected, Taken, Weight};
use super::ladder::{Ladder, Rung};
use super::reason::{Reason, Remedy};
use super::request::Request;
use crate::consumer::KernelNeed;
use crate::format::Format;

pub(super) fn assign<'a>(request: &Request, ladder: &Ladder, selected: Vec<Selected<'a>>) -> Vec<Decision<'a>> {
    let decide = |Selected { weight, verdict }: Selected<'a>| {
        let own =
            verdict.as_ref().ok().and_then(|taken| taken.rule?.1.format).map(|format| Rung::fixed(request, format));
        let (outcome, reason) = match (verdict, ladder.rungs.first().or(own.as_ref())) {
            (Err(reason), _) => (Outcome::Left, reason),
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
        // A grouped format is chosen for its size, and what could take its place is far less accurate.
        let matters = |need: &KernelNeed| need.raises || format.traits().family.grouped().is_none();
        let need = must_be_fast.then(|| conversion.unmet_need(request)).flatten().filter(matters);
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
