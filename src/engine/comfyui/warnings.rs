//! What a report says about loading the result in ComfyUI.

use std::collections::BTreeSet;

use super::catalogue::{Loading, release, version};
use crate::engine::layer::{Conversion, Decision, quantizations};
use crate::engine::reason::Reason;
use crate::engine::request::Request;
use crate::format::Format;
use crate::model::dialect::{Convention, State};
use crate::options::Release;
use crate::support::message::{Code, Message};
use crate::support::text::{Findings, name_layers};

/// What to say of a format, if the catalogue's ComfyUI is too old for it.
pub(crate) fn too_new(format: Format) -> Option<Message> {
    let text = match Release::first_with(format) {
        Some(first) if first <= release() => return None,
        Some(first) => format!("{format} needs ComfyUI {first} or later"),
        None => format!("ComfyUI {} does not load {format}, and the first release that does is not known", version()),
    };
    Some(Code::NeedsNewerComfyui.message(text))
}

/// The formats that are too new, unless the caller has said that its own ComfyUI loads them.
pub(super) fn about_new_formats(request: &Request, decisions: &[Decision]) -> Vec<Message> {
    let formats: BTreeSet<_> = quantizations(decisions).map(|layer| layer.format).collect();
    formats.into_iter().filter(|&format| !request.lists(format)).filter_map(too_new).collect()
}

/// Layers that ComfyUI is known to misload, or not known to load.
pub(super) fn about_loading(decisions: &[Decision], loading: impl Fn(&str) -> Loading) -> Vec<Message> {
    let (version, mut findings) = (version(), Findings::default());
    for layer in quantizations(decisions).filter(|layer| !layer.selection.is_embedding) {
        let loading = loading(&layer.weight.new_key);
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

pub(super) fn about_clipping(decisions: &[Decision], clips: impl Fn(Conversion) -> bool) -> Option<Message> {
    let layers = name_layers(quantizations(decisions).filter(|&layer| clips(layer)).map(|layer| layer.weight.key))?;
    Some(Code::ActivationsClipped.message(format!(
        "there is no calibrated input scale for {layers}, so on SM 89 and later ComfyUI clips their activations at 448; a \
         profile gives one, and int8-convrot and mxfp8 need none"
    )))
}

/// Layers that stay quantized as they were, in a layout that ComfyUI does not read.
pub(super) fn about_kept_layers(decisions: &[Decision], is_unloadable: impl Fn(&State) -> bool) -> Vec<Message> {
    let mut findings = Findings::default();
    for Decision { weight, .. } in decisions.iter().filter(|layer| layer.format.is_none()) {
        let Some(layer) = weight.state.quantized() else { continue };
        if is_unloadable(weight.state) {
            findings
                .extend([((Code::UnloadableFormat, format!("{layer}, which this loader cannot load")), weight.key)]);
        } else if matches!(layer.convention, Convention::Tool(_)) {
            findings.extend([((Code::ScalesIgnored, format!("{layer}, whose scales ComfyUI ignores")), weight.key)]);
        }
    }
    findings.lines(|(code, layout), layers| {
        code.message(format!("in the input, {layers}: it stays in {layout}; set requantize"))
    })
}

pub(super) fn all_scales_ignored(request: &Request, decisions: &[Decision]) -> Option<Message> {
    let is_the_cause = decisions.iter().all(|layer| layer.selection.is_none())
        && decisions.iter().any(|layer| matches!(layer.reason, Reason::LoadedPlain));
    is_the_cause.then(|| {
        Code::ScalesIgnored.message(format!(
            "nothing is converted, because ComfyUI {} does not load this model quantized: it would ignore the scales. \
             For another loader, name its engine, or a recipe such as {}",
            version(),
            request.model.recipe.name
        ))
    })
}

pub(super) fn about_embeddings(decisions: &[Decision]) -> Option<Message> {
    let key = quantizations(decisions).find(|layer| layer.selection.is_embedding)?.weight.key;
    Some(Code::EmbeddingIgnoresLora.message(format!(
        "ComfyUI's LoRA node does not patch the quantized embedding '{key}'; merge such a LoRA first, or exclude it"
    )))
}
