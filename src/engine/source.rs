//! Checks and warnings about the input model. They apply regardless of the engine.

use super::gguf::has_llama_cpp_names;
use super::layer::{Conversion, Decision, quantizations};
use super::reason::Reason;
use super::request::{Output, Request};
use super::serving::transformers;
use crate::model::dialect::{Dialect, Peek, SourceConfig, State, Tool, is_one_expert, sibling};
use crate::model::recipe::{self, Check};
use crate::options::EngineName;
use crate::support::error::{Result, bail, error};
use crate::support::message::{Code, Message};
use crate::support::text::{self, Findings};

/// Rejects an input whose result would load, but compute wrong values.
pub(crate) fn check(request: &Request) -> Result<()> {
    if let Some(fault) = request.survey.faults.iter().find(|fault| fault.is_fatal) {
        return Err(fault.to_error());
    }
    if !request.obeys_recipe() && !request.dequantizes() && recipe::is_lora(request.table) {
        bail!(
            Unsupported,
            "this is a LoRA, not a model, and loaders ignore quantization scales in a LoRA. Merge it into its model \
             during conversion, or set a recipe to quantize it anyway"
        );
    }
    if request.leaves_gguf() && !request.dequantizes() && has_llama_cpp_names(request.table) {
        bail!(
            Unsupported,
            "this model uses llama.cpp's tensor names and row order, which no {} loader can read. Write a .gguf \
             file, or convert the model's safetensors release",
            request.dialect
        );
    }
    if request.dialect != Dialect::Ggml {
        refuse_scales_beside_blocks(request)?;
    }
    if request.options.budget.is_some() && request.dequantizes() {
        bail!(Unsupported, "a budget cannot be combined with a float format. Remove either the format or the budget");
    }
    let recipe = &request.model.recipe;
    let first_match = |check: &Check| -> Result<Option<&str>> {
        let matcher = check.patterns.compile()?;
        Ok(request.table.names().find(|key| request.relative(key).is_some_and(|name| matcher.matches(name))))
    };
    for check in &recipe.forbid {
        if let Some(key) = first_match(check)? {
            return Err(error!(Unsupported, "recipe {}: {}", recipe.name, check.message).in_tensor(key));
        }
    }
    for check in &recipe.require {
        first_match(check)?.ok_or_else(|| error!(Unsupported, "recipe {}: {}", recipe.name, check.message))?;
    }
    Ok(())
}

/// Rejects GGUF blocks that have a separate scale tensor. ggml engines apply that scale, but other loaders would not.
fn refuse_scales_beside_blocks(request: &Request) -> Result<()> {
    let is_blocks = |key: &&str| request.survey.state(key).is_recorded_ggml();
    for key in request.table.names().filter(is_blocks) {
        let is_loose = |scale: &String| {
            request.table.get(scale).is_some() && !request.survey.companions(key).contains(&scale.as_str())
        };
        if let Some(scale) =
            ["weight_scale", "scale_weight", "scale"].map(|name| sibling(key, name)).into_iter().find(is_loose)
        {
            let cause =
                format!("its GGUF blocks come with an extra scale, '{scale}', and it is unknown how to apply that");
            return Err(error!(Unsupported, "{cause}. Write a .gguf file, which keeps the scale").in_tensor(key));
        }
    }
    Ok(())
}

/// `has_config` says whether the result has a `quantization_config`.
pub(crate) fn warnings(
    request: &Request,
    decisions: &[Decision],
    has_config: bool,
    peek: Peek,
) -> Result<Vec<Message>> {
    let mut warnings = about_the_source(request, decisions, peek);
    warnings.extend(about_decoded_experts(request, decisions)?);
    let source = request.options.source_config.as_ref().and_then(SourceConfig::of).filter(|it| it.has_cache_scheme());
    let converts = decisions.iter().any(|layer| layer.format.is_some());
    if source.is_some_and(|source| converts && (!has_config || source.cache_scheme(request.dialect).is_none())) {
        let text = "The input's kv_cache_scheme is dropped, because only a config in the same dialect can store it.";
        warnings.push(Code::CacheSchemeDropped.message(text));
    }
    if let Some(engine) = request.options.engine.filter(|_| request.named_engine.is_none()) {
        let text = format!(
            "The result will not load in {}, which cannot read the {} dialect. Remove the dialect option to use the \
             engine's own.",
            engine.title(),
            request.dialect
        );
        warnings.insert(0, Code::EngineCannotLoad.message(text));
    }
    Ok(warnings)
}

/// Rejects or warns about dequantized experts that are not stacked, which transformers replaces with random weights.
fn about_decoded_experts(request: &Request, decisions: &[Decision]) -> Result<Option<Message>> {
    let model_type =
        request.model_type.filter(|&name| request.dequantizes() && transformers::needs_float_experts_stacked(name));
    let has_experts = || decisions.iter().any(|layer| layer.format.is_some() && is_one_expert(layer.weight.key));
    let Some(model_type) = model_type.filter(|_| has_experts()) else { return Ok(None) };
    let text = format!("transformers loads an unquantized {model_type} only with stacked experts");
    let is_for_transformers = matches!(request.named_engine, None | Some(EngineName::Transformers));
    if request.route.output == Some(Output::Other) && is_for_transformers && !request.obeys_recipe() {
        bail!(
            Unsupported,
            "{text}, but the result would store each expert separately. Use the original model, or set another engine"
        );
    }
    Ok(Some(Code::ExpertsNotStacked.message(format!("The result stores each expert separately, but {text}."))))
}

/// Warns about layers that are already quantized in the input.
fn about_the_source(request: &Request, decisions: &[Decision], peek: Peek) -> Vec<Message> {
    let mut findings = Findings::default();
    for decision in decisions {
        let message = match (decision.weight.state, decision.conversion()) {
            (State::Foreign(_) | State::Unexplained(_), _) if matches!(decision.reason, Reason::Dropped) => None,
            // ggml blocks need no warning when the output is for ggml too. An earlier call has usually written them.
            (State::Foreign(Tool::Ggml), _) if request.dialect == Dialect::Ggml => None,
            (State::Foreign(tool), _) => Some(
                Code::ForeignFormat.message(format!("loadquant cannot decode {tool}, so the data is left unchanged")),
            ),
            (State::Unexplained(evidence), _) => {
                Some(Code::UnknownLayout.message(format!("{evidence}, so the data is left unchanged")))
            }
            (State::Quantized(layer), Some(conversion))
                if layer.may_be_padded() && ends_in_zeros(request, conversion, peek) =>
            {
                Some(Code::PossiblePadding.message(
                    "the last rows are zero and may be padding. They are kept, because there is no bias to show \
                         the real size",
                ))
            }
            (State::Plain | State::Quantized(_), _) => None,
        };
        findings.extend(message.map(|message| (message, decision.weight.key)));
    }
    let faults = request.survey.faults.iter().filter(|_| request.dialect.is_comfy());
    findings.extend(faults.map(|fault| (fault.code.message(&fault.message), fault.name.as_str())));
    let mut warnings =
        findings.lines(|message, layers| message.code.message(format!("In the input, {layers}: {}.", message.text)));

    let again =
        quantizations(decisions).filter(|layer| !layer.weight.state.is_plain() && !layer.keeps_codes(request)).count();
    if again > 0 {
        let layers = text::count(again, "layer");
        warnings.push(Code::Requantized.message(format!(
            "The input already had {layers} quantized, so the errors of both formats add up. A BF16 original gives \
             a better result."
        )));
    }
    warnings
}

fn ends_in_zeros(request: &Request, Conversion { weight, selection, .. }: Conversion, peek: Peek) -> bool {
    let (end, row) =
        (request.table.info(weight.key).map_or(0, |info| info.byte_len()), selection.source.packing.row_bytes());
    // A table that is only used for planning may have no data to read.
    peek(weight.key, end - row, row).is_ok_and(|codes| codes.iter().all(|&byte| byte == 0))
}
