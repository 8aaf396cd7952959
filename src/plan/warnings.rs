//! What may not be as the caller expects, the gravest first.

use std::collections::BTreeSet;

use super::budget::Fit;
use super::decision::{Conversion, Decision, flags_all_layers, quantizations};
use super::ladder::{Ladder, check_loadable};
use super::reason::Reason;
use super::request::Request;
use crate::engine::{self as consumer, Loading, Release, transformers};
use crate::format::Format;
use crate::model::dialect::{Convention, Dialect, Peek, State, Tool, bank_of};
use crate::support::message::{Code, Message};
use crate::support::text::{self, Findings};

/// By how much the smallest plan misses the budget, and what would go further.
pub(super) fn about_the_budget(request: &Request, ladder: &Ladder, fit: Option<Fit>) -> Option<Message> {
    let Some(Fit::Over { budget, smallest }) = fit else { return None };
    let mut advice = Vec::new();
    if !request.requantize && request.survey.quantized().next().is_some() {
        advice.push("set requantize");
    }
    let narrowest = ladder.rungs.last().map(|rung| rung.format).filter(|_| request.dialect == Dialect::Comfy);
    if narrowest.is_some_and(|format| format.bits() > 4) && request.options.format.is_some() {
        advice.push("leave the format to auto");
    }
    let is_loadable = |format| check_loadable(format, request.dialect, request.options).is_ok();
    if narrowest == Some(Format::W4a8) && is_loadable(Format::Int4Convrot) {
        advice.push("ask for int4-convrot, which is a tenth smaller than w4a8 and far less accurate");
    }
    if narrowest.is_some_and(|format| format.bits() > 3) && request.options.lists(Format::W3a8) {
        advice.push("ask for w3a8, at twice the error of w4a8");
    }
    Some(Code::OverBudget.message(format!(
        "nothing fits the budget of {}. This is the smallest plan, and at {} ({smallest} bytes) it misses by {}{}",
        text::size(budget),
        text::size(smallest),
        text::size(smallest - budget),
        if advice.is_empty() { String::new() } else { format!(". To go further, {}", advice.join(", or ")) }
    )))
}

pub(super) fn warnings(request: &Request, decisions: &[Decision], fit: Option<Fit>, peek: Peek) -> Vec<Message> {
    let mut warnings = Vec::from_iter(about_ruined_layers(request, decisions));
    if request.is_for_comfyui() {
        warnings.extend(about_new_formats(request, decisions));
        warnings.extend(about_loading(request, decisions));
    }
    if request.has_kitchens_kernels() {
        warnings.extend(about_kernels(request, decisions));
    }
    if !matches!(fit, Some(Fit::Within { .. })) {
        warnings.extend(about_misfits(request, decisions));
    }
    warnings.extend(about_the_source(request, decisions, peek));
    warnings.extend(about_decoded_experts(request, decisions));
    warnings
}

/// The layers that have another format, or none, because the first would have ruined them.
fn about_ruined_layers(request: &Request, decisions: &[Decision]) -> Option<Message> {
    let mut ruined = decisions.iter().filter(|layer| request.history.was_ruined(layer.weight.key));
    let layers = text::first_and_more(ruined.next()?.weight.key, 1 + ruined.count());
    Some(Code::Inaccurate.message(format!(
        "the planned format would have ruined {layers}, because of an outlier or values that are too small. Such a layer \
         gets another format or is left as it is, so the result may be larger than planned"
    )))
}

fn about_decoded_experts(request: &Request, decisions: &[Decision]) -> Option<Message> {
    let model_type = request.model_type.filter(|&name| request.dequantizes() && transformers::unbanks_experts(name))?;
    decisions.iter().find(|layer| layer.format().is_some() && bank_of(layer.weight.key).is_some())?;
    Some(Code::ExpertsNotStacked.message(format!(
        "the experts stay one by one, and transformers loads those of a float {model_type} only as 3-D banks"
    )))
}

/// Formats that many a ComfyUI is too old for, unless the caller has said that its own is not.
fn about_new_formats(request: &Request, decisions: &[Decision]) -> Vec<Message> {
    let formats: BTreeSet<_> = quantizations(decisions).map(|layer| layer.format).collect();
    let unlisted = formats.into_iter().filter(|&format| !request.options.lists(format));
    let mut warnings: Vec<_> = unlisted.filter_map(consumer::too_new).collect();
    let is_known = request.options.checked || request.options.comfyui.is_some();
    let table = quantizations(decisions).find(|layer| layer.taken.is_token_table && !is_known);
    warnings.extend(table.map(|table| {
        let (key, first) = (table.weight.key, Release::FIRST_WITH_INT8_TABLES);
        Code::NeedsNewerComfyui.message(format!(
            "the token table '{key}' is in INT8, which needs ComfyUI {first} or later; for an older one, exclude it"
        ))
    }));
    warnings
}

/// Layers that ComfyUI is known to misload, or not known to load.
fn about_loading(request: &Request, decisions: &[Decision]) -> Vec<Message> {
    let (version, mut findings) = (consumer::comfyui_version(), Findings::default());
    for layer in quantizations(decisions).filter(|layer| !layer.taken.is_token_table) {
        let loading = request.loading(&layer.weight.new_key);
        findings.extend((loading != Loading::Quantized).then_some((loading, layer.weight.key)));
    }
    findings.sorted().lines(|loading, layers| match loading {
        Loading::Plain => Code::ScalesIgnored
            .message(format!("ComfyUI {version} ignores the scales of {layers}, and so computes nonsense")),
        Loading::UnknownLayer => Code::UnknownLayer.message(format!(
            "ComfyUI {version} knows this model, but not {layers}; whether a loader reads their scales is not known"
        )),
        Loading::UnknownModel | Loading::Quantized => Code::UnknownModel.message(format!(
            "ComfyUI {version} does not know this model, so whether a loader reads these scales is not known; \
             compare its output with the source's"
        )),
    })
}

/// Layers that ComfyUI loads, but multiplies slowly, wrongly or not at all.
fn about_kernels(request: &Request, decisions: &[Decision]) -> Vec<Message> {
    let (mut needs, mut clipped) = (Findings::default(), Findings::default());
    let flags_all = flags_all_layers(request, decisions);
    for layer in quantizations(decisions).filter(|_| !flags_all) {
        // With no target named, the file may be for any card.
        let is_for_any = request.sm.is_none() && request.options.measured.is_none();
        let would_be_native = || is_for_any || request.is_native(layer.format);
        let need = layer.unmet_need(request).filter(|need| need.raises || would_be_native());
        needs.extend(need.map(|need| ((layer.format, need), layer.weight.key)));
        let clips = request.software_allows(Format::Fp8) && layer.clips(request);
        clipped.extend(clips.then_some(((), layer.weight.key)));
    }
    let mut warnings = needs.lines(|&(format, need), layers| {
        let effect = if need.raises { "raises an error at" } else { "is slower, since it decodes on each call," };
        let advice =
            if request.format.is_some() { "exclude them, or use auto" } else { "exclude them if there is room" };
        let code = if need.raises { Code::KernelFails } else { Code::SlowKernel };
        let consumer = if request.is_for_comfyui() { "ComfyUI" } else { "comfy-kitchen" };
        code.message(format!("on a GPU, {consumer} {effect} {layers}: {}; {advice}", Reason::NoKernel(format, need)))
    });
    warnings.extend(clipped.lines(|(), layers| {
        Code::ActivationsClipped.message(format!(
            "there is no calibrated input scale for {layers}, so on SM 89 and later ComfyUI clips their activations \
             at 448; a profile gives one, and int8-convrot and mxfp8 need none"
        ))
    }));
    warnings
}

/// How much the recipe wanted and the format could not take.
fn about_misfits(request: &Request, decisions: &[Decision]) -> Option<Message> {
    let misfits = |layer: &&Decision| {
        let cause = layer.reason.cause();
        layer.weight.state.is_plain()
            && matches!(
                cause,
                Reason::Misfit(..) | Reason::NoKernel(..) | Reason::FailingShape(..) | Reason::FusedWithMisfit
            )
    };
    let size = |layer: &Decision| request.table.info(layer.weight.key).map_or(0, |info| info.byte_len() as u64);
    let all = || decisions.iter().filter(misfits);
    let rank = |layer: &&Decision| {
        (matches!(layer.reason, Reason::Remediable(..)), !matches!(layer.reason, Reason::FusedWithMisfit), size(layer))
    };
    let largest = all().rev().max_by_key(rank)?;
    let is_f32 = request.table.info(largest.weight.key)?.dtype() == safetensors::Dtype::F32;
    Some(Code::UnsupportedShape.message(format!(
        "{} in {} stayed in {} bits, because the format does not fit. For '{}', {}",
        text::size(all().map(size).fold(0, u64::saturating_add)),
        text::count(all().count(), "layer"),
        if is_f32 { 32 } else { 16 },
        largest.weight.key,
        largest.reason
    )))
}

/// What was quantized before.
fn about_the_source(request: &Request, decisions: &[Decision], peek: Peek) -> Vec<Message> {
    let mut findings = Findings::default();
    for decision in decisions {
        let message = match (decision.weight.state, decision.conversion()) {
            (State::Foreign(_) | State::Unexplained(_), _) if matches!(decision.reason, Reason::Dropped) => None,
            // It is the result's own layout, from an earlier call.
            (State::Foreign(Tool::Ggml), _) if request.dialect == Dialect::Ggml => None,
            (State::Foreign(tool), _) => Some(
                Code::ForeignFormat
                    .message(format!("it is in {tool}, which loadquant cannot decode; it is left whole")),
            ),
            (State::Unexplained(evidence), _) => {
                Some(Code::UnknownLayout.message(format!("{evidence}; it is left whole")))
            }
            (state @ State::Quantized(_), None) if request.unloadable(state).is_some() => Some(
                Code::UnloadableFormat
                    .message(format!("it stays in {}, which this loader cannot load; set requantize", state.label())),
            ),
            (State::Quantized(layer), None)
                if matches!(layer.convention, Convention::Tool(_)) && request.is_for_comfyui() =>
            {
                Some(
                    Code::ScalesIgnored
                        .message(format!("it stays in {layer}, whose scales ComfyUI ignores; set requantize")),
                )
            }
            (State::Quantized(layer), Some(conversion))
                if layer.may_be_padded() && ends_in_zeros(request, conversion, peek) =>
            {
                Some(
                    Code::PossiblePadding
                        .message("it ends in zero rows that may be padding; with no bias to tell, they are kept"),
                )
            }
            (State::Plain | State::Quantized(_), _) => None,
        };
        findings.extend(message.map(|message| (message, decision.weight.key)));
    }
    let faults = request.survey.faults.iter().filter(|_| request.dialect.is_comfy());
    findings.extend(faults.map(|fault| (fault.code.message(&fault.message), fault.name.as_str())));
    let mut warnings =
        findings.lines(|message, layers| message.code.message(format!("in the input, {layers}: {}", message.text)));

    let again = quantizations(decisions).filter(|layer| !layer.weight.state.is_plain()).count();
    if again > 0 {
        let layers = text::count(again, "layer");
        warnings.push(Code::Requantized.message(format!(
            "{layers} requantized: the losses of both formats add up, so a BF16 source gives a better result"
        )));
    }
    warnings
}

fn ends_in_zeros(request: &Request, Conversion { weight, taken, .. }: Conversion, peek: Peek) -> bool {
    let (end, row) =
        (request.table.info(weight.key).map_or(0, |info| info.byte_len()), taken.source.packing.row_bytes());
    // A table that is only planned has no data to look at.
    peek(weight.key, end - row, row).is_ok_and(|codes| codes.iter().all(|&byte| byte == 0))
}
