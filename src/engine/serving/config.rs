//! Builds the `quantization_config` for a serving engine. The config declares exactly the quantized layers, and never
//! replaces an existing config that says something different.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};
use serde_json::Value;

use super::transformers::Renames;
use crate::engine::layer::{Decision, quantizations};
use crate::engine::request::Request;
use crate::format::{Element, Format};
use crate::model::dialect::{self, Declared, Dialect, LayerNames, SourceConfig, State};
use crate::model::survey;
use crate::support::error::{Result, bail, error};

/// Returns the layouts of the result's quantized layers, whether they are converted now or were before.
///
/// The first is for the layers that no pattern names. It is the experts', because transformers assumes that. If no
/// expert is quantized it is the widest, because transformers loads float experts only under FP8.
pub(super) fn served_layouts(request: &Request, decisions: &[Decision]) -> Vec<Declared> {
    let mut found: Vec<(Declared, bool)> = Vec::new();
    for (layer, layout) in decisions.iter().filter_map(|layer| Some((layer, layout_of(request, layer)?))) {
        let is_expert = dialect::expert_stack_of(layer.weight.key).is_some();
        match found.iter_mut().find(|(known, _)| known.format == layout.format) {
            Some((known, has_experts)) => {
                *has_experts |= is_expert;
                *known = if layer.format.is_some() { layout } else { *known };
            }
            None => found.push((layout, is_expert)),
        }
    }
    found.sort_by_key(|&(layout, has_experts)| (!has_experts, Reverse(layout.format.bits()), layout.format));
    let mut layouts: Vec<_> = found.into_iter().map(|(layout, _)| layout).collect();
    if quantizations(decisions).next().is_none() {
        let can_describe = layouts.len() == 1 || request.dialect == Dialect::CompressedTensors;
        let keeps_meaning = can_describe && source(request).is_none_or(|old| old.is(&layouts));
        layouts.retain(|_| keeps_meaning);
    }
    layouts
}

/// Returns the layout of a layer that is quantized in the result's dialect.
pub(super) fn layout_of(request: &Request, layer: &Decision) -> Option<Declared> {
    let dialect = request.dialect;
    match layer.format {
        Some(format) if format.is_float() => None,
        Some(format) => Some(Declared { dialect, format, needs_input_scale: request.needs_input_scale(format) }),
        None => unchanged_layout(request, layer),
    }
}

/// Whether the source's quantized layers could remain as they are in a config for `formats`.
pub(super) fn can_keep_source(request: &Request, formats: &[Format]) -> bool {
    let (dialect, source) = (request.dialect, source(request));
    let declared = |format| Declared { dialect, format, needs_input_scale: request.needs_input_scale(format) };
    let stored: BTreeSet<_> = request
        .survey
        .quantized()
        .filter(|(_, old)| old.dialect() == Some(dialect))
        .map(|(_, old)| old.format())
        .collect();
    let is_kept = |format| formats.contains(&format) && source.is_none_or(|old| old.agrees_with(declared(format)));
    stored.into_iter().all(|format| format.is_some_and(is_kept))
}

/// Returns the layout of an unchanged quantized layer, if it is in the result's dialect.
fn unchanged_layout(request: &Request, layer: &Decision) -> Option<Declared> {
    let old = layer.weight.state.quantized().filter(|old| old.dialect() == Some(request.dialect));
    let (dialect, format) = (request.dialect, old.filter(|_| layer.format.is_none())?.format()?);
    let has_scale = request.survey.companions(layer.weight.key).iter().any(|key| survey::is_input_scale(key));
    Some(Declared { dialect, format, needs_input_scale: has_scale && dialect.has_with_input_scale(format) })
}

/// Whether this weight is quantized in the result.
pub(super) fn ends_quantized(request: &Request, layer: &Decision) -> bool {
    let holds_codes =
        || request.table.info(layer.weight.key).is_some_and(|info| Element::of_float(info.dtype()).is_none());
    layer.format.map_or_else(|| !layer.weight.state.is_plain() && holds_codes(), |format| !format.is_float())
}

fn source<'a>(request: &Request<'a>) -> Option<SourceConfig<'a>> {
    SourceConfig::of(request.options.source_config.as_ref()?)
}

/// Refuses to replace a config that is still needed, or to write one for weights in an unknown layout.
pub(super) fn check_source(request: &Request, decisions: &[Decision], layouts: &[Declared]) -> Result<()> {
    let source = source(request);
    for layer in decisions.iter().filter(|layer| layer.format.is_none() && !layer.weight.state.is_plain()) {
        let (state, unchanged) = (layer.weight.state, unchanged_layout(request, layer));
        let own = layouts.iter().find(|layout| unchanged.is_some_and(|old| old.format == layout.format));
        let declared @ Declared { dialect, format, needs_input_scale } = *own.unwrap_or(&layouts[0]);
        let cause = match (state, &source) {
            (State::Quantized(stored), Some(old)) if state.dialect() == Some(dialect) && !old.agrees_with(declared) => {
                format!(
                    "it would remain {stored}, which a config for {format} would describe incorrectly. Convert the \
                 model to bf16 first, or use the original model"
                )
            }
            _ if unchanged.is_some_and(|old| old.needs_input_scale != needs_input_scale) => {
                let (has, others) = if needs_input_scale { ("no", "would") } else { ("an", "would not") };
                format!(
                    "it has {has} input scale, but the other layers {others}. Convert all layers at once from the \
                     original model"
                )
            }
            _ if state.dialect() == Some(dialect) => continue,
            // In memory, the layer may come from an earlier call whose layout metadata the caller has discarded.
            (_, None) if request.route.is_in_memory() || !ends_quantized(request, layer) => continue,
            (State::Unexplained(evidence), _) => {
                format!("{evidence}, so no {dialect} config can describe it. Use the original model")
            }
            _ => format!(
                "it is already {}, which a {dialect} config cannot describe. Set requantize to convert it",
                state.label()
            ),
        };
        return Err(error!(Unsupported, "{cause}").in_tensor(layer.weight.key));
    }
    match source.and_then(|old| old.unexplained(request.survey.quantized().next().is_some())) {
        Some(what) => bail!(
            Unsupported,
            "the model's quantization_config declares {what}, which loadquant cannot preserve. Use the original \
             model, or remove that config if it is out of date"
        ),
        None => Ok(()),
    }
}

pub(super) fn config(request: &Request, decisions: &[Decision], layouts: &[Declared]) -> Result<Value> {
    let mut names = LayerNames::default();
    let matrices = decisions.iter().map(|layer| (&*layer.weight.new_key, ends_quantized(request, layer)));
    // An engine may load a convolution, or stacked experts named `.weight`, as a linear layer, so these are listed too.
    let stacks = quantizations(decisions).filter(|layer| layer.selection.cut.is_some());
    let split: HashSet<&str> = stacks.map(|layer| layer.weight.key).collect();
    let is_deep = |info: &&crate::table::TensorInfo| {
        info.shape().len() == 3 && request.survey.state(info.name()).is_plain() && !split.contains(info.name())
    };
    let others = request.table.infos().filter(is_deep).map(|info| (info.name(), false));
    for (key, is_quantized) in matrices.chain(others.filter(|(key, _)| key.ends_with(".weight"))) {
        let is_bias = key.ends_with("bias");
        if !is_bias && !names.add(key, is_quantized) {
            let cause = "it is quantized in only some experts, which no engine can load. Select all of a block's experts, or none";
            return Err(error!(Unsupported, "{cause}").in_tensor(key));
        }
    }
    let renames = request.model_type.and_then(Renames::of);
    for layer in decisions.iter().filter(|layer| !ends_quantized(request, layer)) {
        for key in renames.map(|renames| renames.rebuilt_beside(&layer.weight.new_key)).unwrap_or_default() {
            names.add_float_alias(&key);
        }
    }
    names.add_tied_head();
    if request.model_type == Some("whisper") {
        // Its tied head has a name of its own, which a ModelOpt config must list.
        names.add_float_alias("proj_out.weight");
    }
    let with_aliases = |names: LayerNames| names.with_aliases(|stack, name| renames?.module(stack, name));
    let targeted = |&layout: &Declared| Ok((layout, with_aliases(layers_in(request, decisions, layout.format)?)));
    let others = layouts[1..].iter().map(targeted).collect::<Result<Vec<_>>>()?;
    let cache_scheme = source(request).and_then(|source| source.cache_scheme(request.dialect));
    Ok(layouts[0].config(&with_aliases(names), &others, cache_scheme))
}

/// Tells the layers in `format` from the other quantized layers, and refuses a fused group that has both.
fn layers_in(request: &Request, decisions: &[Decision], format: Format) -> Result<LayerNames> {
    let (mut names, mut groups) = (LayerNames::default(), HashMap::default());
    for (layer, layout) in decisions.iter().filter_map(|layer| Some((layer, layout_of(request, layer)?))) {
        let key = &*layer.weight.new_key;
        let of_group = dialect::fused_group(key).map(|group| *groups.entry(group).or_insert(layout.format));
        if of_group.is_some_and(|other| other != layout.format) || !names.add(key, layout.format != format) {
            let cause =
                "engines fuse it with a layer in another format. Convert all layers at once from the original model";
            return Err(error!(Unsupported, "{cause}").in_tensor(key));
        }
    }
    Ok(names)
}

/// Refuses to quantize a layer that must share its tensor scale with a layer that an earlier call has quantized.
pub(super) fn check_scales(request: &Request, decisions: &[Decision]) -> Result<()> {
    let earlier = decisions.iter().filter(|layer| layer.format.is_none() && ends_quantized(request, layer));
    let scaled: HashMap<String, &str> =
        earlier.filter_map(|layer| Some((dialect::scale_group(&layer.weight.new_key)?, layer.weight.key))).collect();
    let has_tensor_scale = |format: Format| format.traits().family.has_tensor_scale();
    for layer in quantizations(decisions).filter(|layer| !scaled.is_empty() && has_tensor_scale(layer.format)) {
        if let Some(other) = dialect::scale_group(&layer.weight.new_key).and_then(|group| scaled.get(&group)) {
            let clash = error!(
                Unsupported,
                "engines fuse it with '{other}' under one scale, but that layer is already quantized. Convert both \
                 at once from the original model"
            );
            return Err(clash.in_tensor(layer.weight.key));
        }
    }
    Ok(())
}
