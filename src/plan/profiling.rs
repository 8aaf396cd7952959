//! The profile's part in a plan: finding its layers, and saying how far it reaches.

use std::path::Path;

use foldhash::HashSet;

use super::decision::{Decision, quantizations};
use super::ladder::Ladder;
use super::reason::Reason;
use super::request::Request;
use crate::engine::gguf;
use crate::format::Element;
use crate::model::dialect::{Peek, State};
use crate::model::profile::{self, LANDMARK, Matched, Profile};
use crate::model::survey::Survey;
use crate::plan::report::ProfileUse;
use crate::support::error::{Result, bail};
use crate::support::message::{Code, Message};
use crate::support::text::Findings;
use crate::table::{Table, TensorInfo};

/// Opens a profile of the model that lies under `prefix`.
pub(super) fn open(path: &Path, table: &Table, peek: Peek, survey: &Survey, prefix: &str) -> Result<Matched> {
    let mut profile = Profile::open(path)?;
    if gguf::has_llama_cpp_names(table) {
        profile.rename(gguf::llama_cpp_name);
    }
    let matrix = |info: &TensorInfo| {
        let shape = match survey.state(info.name()) {
            State::Plain => info.shape(),
            State::Quantized(layer) => &layer.readable.shape,
            State::Foreign(_) | State::Unexplained(_) => return None,
        };
        let (&[_, width] | &[_, _, width]) = shape else { return None };
        let experts = if shape.len() == 3 { shape[0] } else { 1 };
        let is_layer = survey.stands_alone(info.name()) && (shape.len() == 2 || profile.is_diagonal());
        is_layer.then(|| (profile::unwrapped(&survey.model_key(info.name())), [experts, width]))
    };
    let matrices: Vec<_> = table.infos().filter(|info| info.name().starts_with(prefix)).filter_map(matrix).collect();
    let glimpse = |key: &str| {
        let info = table.info(key).filter(|info| info.elements() >= LANDMARK)?;
        // The first FP8 codes of a row share their scale, if they have one.
        let element = Element::of_float(info.dtype()).or(Element::of_fp8(info.dtype()))?;
        let values: Vec<_> = element.read_all(&peek(key, 0, element.bytes(LANDMARK)).ok()?).collect();
        // With few levels, the differences are mostly rounding.
        (values.iter().map(|value| value.to_bits()).collect::<HashSet<_>>().len() >= 8).then_some(values)
    };
    profile.find_in(&matrices, &glimpse)
}

pub(super) fn check_options(request: &Request, ladder: &Ladder) -> Result<()> {
    let asked = ladder.first().filter(|format| request.options.quantize_activations && !format.is_float());
    match asked.filter(|&format| !request.dialect.is_comfy() && !request.dialect.quantizes_activations(format, false)) {
        Some(format) if !request.dialect.has_calibrated(format) => bail!(
            Unsupported,
            "quantize_activations: in the {} dialect, {format} is for weights only. It applies to nvfp4, in the \
             compressed-tensors and modelopt dialects",
            request.dialect
        ),
        Some(_) if request.profile.is_none() => {
            bail!(InvalidOptions, "quantize_activations needs a profile for its scales")
        }
        _ => Ok(()),
    }
}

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
    let layers = quantizations(decisions).filter(|layer| request.profile.is_some() && !layer.taken.is_token_table);
    // llama.cpp's token table has no inputs either.
    let layers = layers.filter(|layer| !layer.weight.key.ends_with("token_embd.weight"));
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
