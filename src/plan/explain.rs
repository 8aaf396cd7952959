//! Turns the decisions on layers into a report: its verdict, its notes and its rows.

use indexmap::IndexMap;

use super::budget::Fit;
use super::decision::{Conversion, Decision, flags_all_layers, quantizations};
use super::ladder::Ladder;
use super::reason::Reason;
use super::request::Request;
use super::serving::Verdict;
use super::{declare, gguf, profiling, warnings};
use crate::engine as consumer;
use crate::format::Format;
use crate::model::dialect::Peek;
use crate::options::Backend;
use crate::plan::report::{KeptQuantized, LayerReport, Report, Speed, Work};
use crate::support::message::{self, Code, Message};
use crate::support::text;

/// The rows take the decisions' place in memory.
pub(super) fn rows(decisions: Vec<Decision>) -> Vec<LayerReport> {
    let row = |layer: Decision| LayerReport {
        name: layer.weight.key.to_owned(),
        format: layer.format(),
        reason: layer.reason.to_string(),
        code: layer.reason.code(),
        cause: layer.reason.underlying_code(),
        output_error: None,
    };
    let mut rows: Vec<_> = decisions.into_iter().map(row).collect();
    rows.shrink_to_fit();
    rows
}

/// What the phases have found, besides the decisions.
pub(super) struct Found<'a> {
    pub ladder: &'a Ladder,
    pub fit: Option<Fit>,
    /// The complaints about `include` and `exclude`.
    pub unmatched: Vec<String>,
    pub config: Option<serde_json::Value>,
    pub engines: Verdict,
    pub has_work: bool,
    pub bytes_after: u64,
}

/// The report, but for its rows.
pub(super) fn report(request: &Request, decisions: &[Decision], found: Found, peek: Peek) -> Report {
    let Found { ladder, fit, unmatched, config, engines, has_work, bytes_after } = found;
    let profile = profiling::describe(request, decisions);
    let mut warnings = Vec::from_iter(warnings::about_the_budget(request, ladder, fit));
    warnings.extend(unmatched.into_iter().map(|text| Code::UnmatchedPattern.message(text)).chain(engines.warnings));
    warnings.extend(warnings::warnings(request, decisions, fit, peek));
    warnings.extend(gguf::warnings(request, decisions));
    warnings.extend(profiling::warnings(request, decisions, profile.as_ref()));
    warnings.extend(declare::lost_cache_scheme(request, config.is_some()).filter(|_| has_work));
    let mut notes = [engines.notes, notes(request, ladder, decisions, fit, !has_work)].concat();
    notes.extend(profiling::note(request));
    let ((note_codes, notes), (warning_codes, warnings)) = (message::split(notes), message::split(warnings));

    let converted = || decisions.iter().filter_map(Decision::conversion);
    let blocks = || converted().filter_map(|layer| Some(layer.taken.block?.0));
    Report {
        recipe: request.model.recipe.name.clone(),
        prefix: request.model.prefix.clone(),
        dialect: request.dialect,
        target: request.sm.map(|sm| sm.to_string()),
        converted: converted().count(),
        blocks: blocks().min().zip(blocks().max()).map(Into::into),
        kept_for_width: decisions.iter().filter(|layer| layer.reason.is_width()).count(),
        kept_quantized: kept_quantized(request, decisions),
        is_measured: request.options.measured.is_some(),
        bytes_before: request.table.byte_len(),
        bytes_after,
        speed: speed(request, decisions),
        error: None,
        profile,
        notes,
        note_codes,
        warnings,
        warning_codes,
        config,
        engines: engines.engines,
        left_out: Vec::new(),
        work: Work::default(),
        layers: Vec::new(),
    }
}

/// The layers that the recipe selects, but that are quantized already and stay without `requantize`, the commonest layout first.
fn kept_quantized(request: &Request, decisions: &[Decision]) -> Vec<KeptQuantized> {
    // Each layout, and how many of its layers are fast.
    let mut layouts: IndexMap<String, (KeptQuantized, usize)> = IndexMap::new();
    for decision in decisions {
        let is_kept = matches!(decision.reason, Reason::Stored(_) | Reason::HasFormat(_)) && decision.taken().is_none();
        let Some(layer) = decision.weight.state.quantized().filter(|_| is_kept) else { continue };
        let bits = layer.format().map(Format::bits);
        let first = |layout: &String| (KeptQuantized { layout: layout.clone(), bits, layers: 0, is_fast: false }, 0);
        let (kept, fast) = layouts.entry(layer.to_string()).or_insert_with_key(first);
        // With no marker, or one that asks for full precision, ComfyUI widens the weight for each product.
        let multiplied = layer.marked_format().and(layer.format()).filter(|_| !layer.is_full_precision());
        kept.layers += 1;
        *fast += usize::from(multiplied.is_some_and(|format| request.is_native(format)));
        kept.is_fast = 2 * *fast >= kept.layers;
    }
    layouts.sort_by(|_, (a, _), _, (b, _)| b.layers.cmp(&a.layers));
    layouts.into_values().map(|(kept, _)| kept).collect()
}

/// Faster, if at least half of the values that are quantized are multiplied natively.
fn speed(request: &Request, decisions: &[Decision]) -> Option<Speed> {
    quantizations(decisions).next()?;
    let is_native = |layer: &Conversion| {
        request.is_native(layer.format) && layer.uses_kernel(request) && layer.unmet_need(request).is_none()
    };
    let values = |layer: Conversion| layer.taken.source.shape.iter().product::<usize>() as u128;
    let native: u128 = quantizations(decisions).filter(is_native).map(values).sum();
    let is_faster = 2 * native >= quantizations(decisions).map(values).sum() && !flags_all_layers(request, decisions);
    Some(if is_faster { Speed::Faster } else { Speed::OnlySmaller })
}

/// Why the plan is as it is.
fn notes(
    request: &Request,
    ladder: &Ladder,
    decisions: &[Decision],
    fit: Option<Fit>,
    has_no_steps: bool,
) -> Vec<Message> {
    let is_loaded_plain = |layer: &Decision| matches!(layer.reason, Reason::LoadedPlain);
    if decisions.iter().any(is_loaded_plain) && decisions.iter().all(|layer| layer.taken().is_none()) {
        return vec![Code::ScalesIgnored.message(format!(
            "nothing is converted, because ComfyUI {} does not load this model quantized: it would ignore the scales. \
             For another loader, name a recipe, such as {}",
            consumer::comfyui_version(),
            request.model.recipe.name
        ))];
    }
    let mut notes = Vec::new();
    if ladder.rungs.is_empty() && quantizations(decisions).next().is_none() {
        notes.push(Code::NoFormat.message(no_format(request)));
    } else if has_no_steps && !(request.leaves_gguf() && request.dequantizes()) {
        notes.push(Code::NothingToConvert.message(nothing_to_convert(decisions)));
    }
    if request.options.recipe.is_none() && request.model.recipe.name == "generic" {
        notes.push(
            Code::GenericRecipe
                .message("the model is of no known family of recipes, so the careful generic recipe applies"),
        );
    }
    if let Some(Fit::Within { budget }) = fit {
        notes.push(Code::WithinBudget.message(format!("the model fits the budget of {}", text::size(budget))));
    }
    let is_lowered_to_int4 = |layer: &Decision| layer.format() == Some(Format::Int4Convrot) && fit.is_some();
    if request.format.is_none() && request.options.loadable.is_none() && decisions.iter().any(is_lowered_to_int4) {
        notes.push(
            Code::BetterFormatExists.message(
                "with loadable set to comfyui-0.31 or later, the budget uses w4a8, which is far more accurate",
            ),
        );
    }
    if let Some(table) = quantizations(decisions).find(|layer| layer.taken.is_token_table) {
        notes.push(Code::EmbeddingIgnoresLora.message(format!(
            "ComfyUI's LoRA node does not patch the quantized token table '{}'; merge such a LoRA first, or exclude it",
            table.weight.key
        )));
    }
    let is_ggmls = |layer: Conversion| layer.format.is_ggmls() || layer.taken.source.packing.scheme.family.is_ggml();
    if request.options.backend == Some(Backend::Cuda) && decisions.iter().filter_map(Decision::conversion).any(is_ggmls)
    {
        notes.push(
            Code::CpuOnly.message("no GPU kernel reads or writes ggml's own types, so the CPU converts those layers"),
        );
    }
    let flagged = quantizations(decisions).filter(|layer| layer.is_full_precision()).count();
    if flagged > 0 && request.dialect.is_comfy() {
        let slowed = if flags_all_layers(request, decisions) { "in this dialect no layer is" } else { "those are not" };
        let layers = text::count(flagged, "layer");
        notes.push(Code::FullPrecision.message(format!(
            "the source or the recipe asks for full-precision products in {layers}, so {slowed} faster"
        )));
    }
    let loses_scale = |layer: &Conversion| {
        layer.input_scale(request) != layer.lasting_input_scale(request) && layer.input_reach(request).is_none()
    };
    let mut losing = decisions.iter().filter_map(Decision::conversion).filter(loses_scale);
    if let Some(key) = losing.next().and_then(|first| first.input_scale(request)) {
        let keys = text::first_and_more(key, 1 + losing.count());
        notes.push(
            Code::InputScalesDropped.message(format!(
                "calibrated input scales are dropped where they do not hold for the new layer: {keys}"
            )),
        );
    }
    notes
}

/// Why `auto` has no format to offer.
fn no_format(request: &Request) -> String {
    if request.options.measured.is_some() {
        return match request.gains_memory_only() || request.options.budget.is_some() {
            true => "nothing is converted, because none of the recipe's formats works on this machine",
            false => {
                "nothing is converted, because none of the recipe's formats is faster on this machine. To save memory \
                 all the same, choose a format or a budget"
            }
        }
        .to_owned();
    }
    if let (Some(sm), Some(loadable), None) = (&request.sm, &request.options.loadable, &request.options.native) {
        return format!(
            "nothing is converted, because none of the recipe's formats is both loadable and native on {sm}. To save \
             memory all the same, choose a format from: {}",
            text::list(loadable)
        );
    }
    let cause = match (&request.sm, &request.no_gpu_reason) {
        (Some(sm), _) => format!("none of the recipe's formats is native on {sm} with this software"),
        (None, Some(reason)) => format!("no GPU was found ({reason})"),
        (None, None) => "the target has no NVIDIA GPU".to_owned(),
    };
    // A caller that says what is native runs the model itself, so its user has no other target to name.
    let advice = match request.options.native {
        Some(_) => "Choose a format",
        None => "Set target to the GPU that will run the model, such as sm_120, or choose a format",
    };
    format!("nothing is converted, because {cause}. {advice}")
}

/// Sums up why no layer is converted, by the commonest reasons.
fn nothing_to_convert(decisions: &[Decision]) -> String {
    let mut counts: IndexMap<String, usize> = IndexMap::new();
    decisions.iter().for_each(|layer| *counts.entry(layer.reason.to_string()).or_default() += 1);
    counts.sort_by(|_, a, _, b| b.cmp(a));
    let reasons: Vec<_> =
        counts.iter().take(4).map(|(reason, &count)| format!("{}: {reason}", text::count(count, "layer"))).collect();
    format!(
        "there is nothing to convert ({})",
        if reasons.is_empty() { "no matrix was found".to_owned() } else { reasons.join("; ") }
    )
}
