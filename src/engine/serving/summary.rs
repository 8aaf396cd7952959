//! Reports which engines can load the result, and rejects a result that the intended engines cannot load.

use std::collections::BTreeSet;

use super::config::{ends_quantized, layout_of};
use super::loaders::{Incompatibility, Loader, Served};
use super::transformers::{self, Architecture};
use crate::engine::interface::Summary;
use crate::engine::layer::Decision;
use crate::engine::request::{Output, Request};
use crate::format::Format;
use crate::model::dialect::{self, Dialect, Place};
use crate::support::error::{Result, bail};
use crate::support::message::{Code, Message};
use crate::support::text;

/// `wanted` are the loaders that the result is meant for. The first of `formats` is the one that targets `Linear`.
pub(super) fn of(request: &Request, wanted: &[Loader], decisions: &[Decision], formats: &[Format]) -> Result<Summary> {
    let as_warning =
        |cause: &String| Code::EngineCannotLoad.message(format!("The result will not load in every engine: {cause}."));
    let as_warnings = |causes: &[String]| causes.iter().map(as_warning).collect();
    let recipe = &request.model.recipe.name;
    // With no recipe named, `check_input` has refused such a model already.
    if let Some(cause) = request.obeys_recipe().then(|| transposition(request)).flatten() {
        return Ok(Summary { warnings: as_warnings(&[cause]), ..Summary::default() });
    }
    let model =
        Served::of(request, decisions.iter().map(|layer| (&*layer.weight.new_key, ends_quantized(request, layer))));
    let experts = decisions.iter().filter(|layer| dialect::expert_stack_of(layer.weight.key).is_some());
    let of_experts: BTreeSet<_> = experts.filter_map(|layer| Some(layout_of(request, layer)?.format)).collect();
    // Each format is judged by the experts that it governs.
    let part_in = |format: Format| Served {
        has_quantized_experts: model.has_quantized_experts && (format == formats[0] || of_experts.contains(&format)),
        has_float_experts: model.has_float_experts && format == formats[0],
        has_mixed_experts: of_experts.len() > 1,
        ..model.clone()
    };
    let parts: Vec<_> = formats.iter().map(|&format| (format, part_in(format))).collect();
    let problem = |loader: Loader| {
        let all = parts.iter().filter_map(|(format, part)| Some((loader.incompatibility(part, *format)?, *format)));
        all.min_by_key(|(incompatibility, _)| matches!(incompatibility, Incompatibility::NeedsSm(_)))
    };
    let loaded_by: Vec<_> = Loader::all(request.dialect).filter(|&loader| problem(loader).is_none()).collect();
    let problems: Vec<_> = wanted.iter().filter_map(|&loader| Some((loader, problem(loader)?))).collect();
    let is_refused = is_refused(request, wanted.len(), &Vec::from_iter(problems.iter().map(|(_, (it, _))| *it)));
    // When several engines are wanted, one that does not support the architecture is simply ignored.
    let causes: Vec<_> = problems
        .into_iter()
        .filter(|&(_, (incompatibility, _))| incompatibility != Incompatibility::NoSuchModel || wanted.len() == 1)
        .map(|(loader, (incompatibility, format))| describe(loader, incompatibility, &model, format))
        .collect();
    let (untested, names) = (untested(&model), text::list_with_and(&loaded_by));
    let mut note = if loaded_by.is_empty() {
        "No engine is known to load the result.".to_owned()
    } else if untested.is_some() || request.route.output == Some(Output::Safetensors) {
        format!("This format and dialect are supported by {names}.")
    } else {
        format!("The result can be loaded by {names}.")
    };
    let common: Vec<_> = request.dialect.formats().iter().filter(|&&it| model.is_loaded_by(wanted, it)).collect();
    if !causes.is_empty() && !common.is_empty() && wanted.len() > 1 {
        note += &format!(" Formats that all the engines load: {}.", text::list(common));
    }
    if is_refused && !request.obeys_recipe() {
        let advice = match loaded_by.first() {
            Some(loader) => {
                format!("Choose another format, or set the engine to one that loads it, such as {}", loader.engine())
            }
            None => format!("To convert anyway for another loader, set a recipe such as {recipe}"),
        };
        bail!(Unsupported, "the result would not load: {}. {advice}", causes.join(". "));
    }
    let mut warnings: Vec<_> = as_warnings(&causes);
    warnings.extend(untested);
    let loaded_by = loaded_by.iter().map(|loader| loader.name().to_owned()).collect();
    Ok(Summary { loaded_by, warnings, notes: vec![Code::Engines.message(note)], ..Summary::default() })
}

/// Whether these incompatibilities are serious enough to reject the conversion. `wanted` is the number of wanted
/// loaders.
fn is_refused(request: &Request, wanted: usize, incompatibilities: &[Incompatibility]) -> bool {
    // A GPU that is too old does not count, because the result may be meant for another GPU than the target.
    let on_any_gpu = || incompatibilities.iter().copied().filter(|it| !matches!(it, Incompatibility::NeedsSm(_)));
    match request.named_engine {
        // TensorRT-LLM also reads this dialect, and we do not know what it supports.
        None if request.dialect == Dialect::Modelopt => false,
        // A caller that sets the dialect may use any of its formats, but cannot be expected to know the limits on
        // experts.
        None if request.options.dialect.is_some() => {
            on_any_gpu().count() == wanted
                || on_any_gpu()
                    .any(|it| matches!(it, Incompatibility::QuantizedExperts | Incompatibility::FloatExperts))
        }
        // A missing architecture does not count, because a newer version of the engine may support it.
        _ => on_any_gpu().any(|incompatibility| incompatibility != Incompatibility::NoSuchModel),
    }
}

/// Describes the problem if the model's weights are stored transposed. No engine loads such weights quantized.
pub(super) fn transposition(request: &Request) -> Option<String> {
    let key = first_transposed_layer(request)?;
    Some(format!(
        "'{key}' is stored transposed ([in, out], like GPT-2's Conv1D layers), and transformers, vLLM and SGLang \
         drop or misread the scales of such a model"
    ))
}

/// Finds a weight in a block whose bias matches its columns rather than its rows. The model's square weights are then
/// transposed too.
pub(crate) fn first_transposed_layer<'a>(request: &Request<'a>) -> Option<&'a str> {
    let is_transposed = |key: &str, shape: &[usize]| {
        let &[rows, columns] = shape else { return false };
        let is_layer = || request.survey.state(key).is_plain() && key.ends_with(".weight") && Place::of(key).is_some();
        let bias = || request.table.info(&dialect::sibling(key, "bias"));
        rows != columns && rows > 1 && is_layer() && bias().is_some_and(|bias| bias.shape() == [columns])
    };
    request.table.infos().find(|info| is_transposed(info.name(), info.shape())).map(|info| info.name())
}

fn describe(engine: Loader, incompatibility: Incompatibility, model: &Served, format: Format) -> String {
    let (name, dialect) = (model.model_type.unwrap_or("this model"), model.dialect);
    let fails = if matches!(engine, Loader::Transformers) { "cannot correctly load" } else { "cannot load" };
    let cause = match incompatibility {
        Incompatibility::NoSuchModel => format!("does not support the {name} architecture"),
        Incompatibility::Format => format!("{fails} {format} in the {dialect} dialect"),
        Incompatibility::FormatOfModel => format!("{fails} {name} in {format}"),
        Incompatibility::QuantizedExperts => format!("{fails} experts in {format}"),
        Incompatibility::FloatExperts => format!("{fails} {name} in {format} if any experts are unquantized"),
        Incompatibility::MixedExperts => format!("{fails} experts in more than one format"),
        Incompatibility::MixedGroup(group) => format!("fuses {group}, so all or none of them must be quantized"),
        Incompatibility::AssumedUnquantized(key) => {
            format!("assumes that '{key}' is unquantized in this dialect, so exclude that part of the model")
        }
        Incompatibility::Rebuilt(key) => {
            format!("splits or rearranges '{key}' and loses its scales, so exclude such layers")
        }
        Incompatibility::NeedsSm(least) => format!("needs a GPU with {least} or newer for {format}"),
    };
    let others: Vec<_> =
        dialect.formats().iter().filter(|&&other| engine.incompatibility(model, other).is_none()).collect();
    let advice = if others.is_empty() { String::new() } else { format!(" (it can load {})", text::list(others)) };
    format!("{engine} {cause}{advice}")
}

/// Warns if the architecture or some of the quantized layers have not been tested in any engine.
fn untested(model: &Served) -> Option<Message> {
    const ADVICE: &str = "Compare the result's output with the original's.";
    let Some(model_type) = model.model_type else {
        return Some(Code::UnknownModel.message(format!(
            "The model's architecture is unknown, so it may not load correctly. Set model_type to have it checked. \
             {ADVICE}"
        )));
    };
    if Architecture::tested(model_type).is_none() {
        let (name, version) = (model_type.chars().take(80).collect::<String>(), transformers::version());
        return Some(Code::UnknownModel.message(format!(
            "The architecture '{name}' has not been tested with transformers {version} or any other engine. {ADVICE}"
        )));
    }
    let is_covered = |key: &str| {
        let layer = key.strip_suffix(".weight").unwrap_or(key);
        let is_stack = dialect::expert_stack_of(key).is_some() && !dialect::is_one_expert(key);
        is_stack || (Place::of(layer).is_some() && transformers::has_tested(dialect::last_part(layer)))
    };
    let layers = text::name_layers(model.quantized.iter().copied().filter(|key| !is_covered(key)))?;
    Some(
        Code::UnknownLayer.message(format!(
            "The architecture {model_type} has been tested, but not with {layers} quantized. {ADVICE}"
        )),
    )
}
