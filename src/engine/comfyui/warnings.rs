//! The warnings and notes about loading the result in ComfyUI.

use std::collections::BTreeSet;

use super::catalogue::{Loading, release, version};
use crate::engine::layer::{Conversion, Decision, Weight, quantizations};
use crate::engine::reason::Reason;
use crate::engine::request::Request;
use crate::format::Format;
use crate::model::dialect::Convention;
use crate::options::LayerKind;
use crate::options::Release;
use crate::support::message::{Code, Message};
use crate::support::text::{Findings, name_layers};

/// Returns a warning if the version of ComfyUI in the catalogue does not load `format`.
pub(crate) fn about_format(format: Format) -> Option<Message> {
    if Release::needs_our_nodes(format) {
        let text = format!(
            "ComfyUI loads {format} only if loadquant's nodes are installed. Without them it refuses the file."
        );
        return Some(Code::NeedsLoadquantNodes.message(text));
    }
    let text = match Release::first_with(format) {
        Some(first) if first <= release() => return None,
        Some(first) => format!("The format {format} needs ComfyUI {first} or later."),
        None => format!("ComfyUI {} cannot load {format}, and no release is known to support it yet.", version()),
    };
    Some(Code::NeedsNewerComfyui.message(text))
}

/// Warns about the result's formats that ComfyUI does not load, unless the caller has listed them as loadable.
pub(super) fn about_new_formats(request: &Request, decisions: &[Decision]) -> Vec<Message> {
    let unchanged = decisions.iter().filter(|layer| layer.format.is_none());
    let kept = unchanged.filter_map(|layer| layer.weight.state.quantized()?.marked_format());
    let formats: BTreeSet<_> = quantizations(decisions).map(|layer| layer.format).chain(kept).collect();
    formats.into_iter().filter(|&format| !request.lists(format)).filter_map(about_format).collect()
}

/// Warns about layers that ComfyUI is known to load incorrectly, or is not known to load.
pub(super) fn about_loading(decisions: &[Decision], loading: impl Fn(&str) -> Loading) -> Vec<Message> {
    let (version, mut findings) = (version(), Findings::default());
    for layer in quantizations(decisions).filter(|layer| layer.selection.kind != LayerKind::Embedding) {
        let loading = loading(&layer.weight.new_key);
        findings.extend((loading != Loading::Quantized).then_some((loading, layer.weight.key)));
    }
    findings.sorted().lines(|loading, layers| match loading {
        Loading::Plain => Code::ScalesIgnored.message(format!(
            "ComfyUI {version} ignores the scales of {layers}, so its output will be wrong. Exclude such layers."
        )),
        Loading::UnknownLayer => Code::UnknownLayer.message(format!(
            "ComfyUI {version} supports this model, but may not read the scales of {layers}. Compare the result's \
             output with the original's."
        )),
        Loading::UnknownModel | Loading::Quantized => Code::UnknownModel.message(format!(
            "ComfyUI {version} does not recognize this model, so a loader may not read its scales. Compare the \
             result's output with the original's."
        )),
    })
}

pub(super) fn about_clipping(decisions: &[Decision], clips: impl Fn(Conversion) -> bool) -> Option<Message> {
    let layers = name_layers(quantizations(decisions).filter(|&layer| clips(layer)).map(|layer| layer.weight.key))?;
    Some(Code::ActivationsClipped.message(format!(
        "There is no input scale for {layers}, so on RTX 40 (sm_89) and newer GPUs ComfyUI clips the activations at \
         448. Pass a calibration profile, or use int8-convrot or mxfp8."
    )))
}

/// Warns about already quantized layers whose layout ComfyUI cannot read.
pub(super) fn about_kept_layers(decisions: &[Decision], is_unloadable: impl Fn(&Weight) -> bool) -> Vec<Message> {
    let mut findings = Findings::default();
    for Decision { weight, .. } in decisions.iter().filter(|layer| layer.format.is_none()) {
        let Some(layer) = weight.state.quantized() else { continue };
        if is_unloadable(weight) {
            findings
                .extend([((Code::UnloadableFormat, format!("{layer}, which this loader cannot load")), weight.key)]);
        } else if matches!(layer.convention, Convention::Tool(_)) {
            findings.extend([((Code::ScalesIgnored, format!("{layer}, whose scales ComfyUI ignores")), weight.key)]);
        }
    }
    findings.lines(|(code, layout), layers| {
        code.message(format!("The input has {layers} in {layout}. Set requantize to convert such layers."))
    })
}

pub(super) fn all_scales_ignored(request: &Request, decisions: &[Decision]) -> Option<Message> {
    let is_the_cause = decisions.iter().all(|layer| layer.selection.is_none())
        && decisions.iter().any(|layer| matches!(layer.reason, Reason::ScalesIgnored));
    is_the_cause.then(|| {
        Code::ScalesIgnored.message(format!(
            "ComfyUI {} would ignore this model's quantization scales. To quantize it for another loader, set the \
             engine, or a recipe such as {}.",
            version(),
            request.model.recipe.name
        ))
    })
}

pub(super) fn about_saved_layers(request: &Request, decisions: &[Decision]) -> Option<Message> {
    let is_kept =
        |layer: &&Decision| request.leaves_modules() && layer.format.is_none() && !layer.weight.state.is_plain();
    let layers = name_layers(decisions.iter().filter(is_kept).map(|layer| layer.weight.key))?;
    Some(Code::Engines.message(format!("The result has {layers} in ComfyUI's layout, with exactly the saved values.")))
}

pub(super) fn about_embeddings(decisions: &[Decision]) -> Option<Message> {
    let key = quantizations(decisions).find(|layer| layer.selection.kind == LayerKind::Embedding)?.weight.key;
    Some(Code::EmbeddingIgnoresLora.message(format!(
        "ComfyUI's LoRA node skips the quantized embedding '{key}'. If a LoRA changes it, merge that LoRA first or \
         exclude the embedding."
    )))
}
