//! Which engines load the result, in words; and the refusal of a result that none does.

use std::collections::BTreeMap;

use serde_json::Value;

use super::decision::{Decision, quantizations};
use super::declare::{self, ends_quantized};
use super::request::Request;
use super::{Medium, fusing};
use crate::engine::transformers::{self, Architecture};
use crate::engine::{Engine, Obstacle, Served};
use crate::format::Format;
use crate::model::dialect::{self, Dialect, Place};
use crate::support::error::{Result, bail};
use crate::support::message::{Code, Message};
use crate::support::text::{self, Findings};

#[derive(Default)]
pub(super) struct Verdict {
    pub engines: Vec<String>,
    pub warnings: Vec<Message>,
    pub notes: Vec<Message>,
}

/// The config of a result in an engine dialect, and who loads it.
pub(super) fn describe(request: &Request, decisions: &[Decision]) -> Result<(Option<Value>, Verdict)> {
    let Some(declared) = declare::served_layout(request, decisions) else { return Ok(Default::default()) };
    let converts = quantizations(decisions).next().is_some();
    if converts {
        declare::check_source(request, decisions, declared, request.medium != Medium::Memory)?;
        fusing::check_scales(request, decisions)?;
    }
    let config = declare::config(request, decisions, declared)?;
    Ok((Some(config), if converts { judge(request, decisions, declared.format)? } else { Verdict::default() }))
}

fn judge(request: &Request, decisions: &[Decision], format: Format) -> Result<Verdict> {
    let as_warnings = |causes: Vec<String>| causes.iter().map(|cause| Code::EngineCannotLoad.message(cause)).collect();
    // A recipe that is named is obeyed, under a warning.
    let refuse = |causes: Vec<String>| match request.options.recipe {
        Some(_) => Ok(Verdict { warnings: as_warnings(causes), ..Verdict::default() }),
        None => bail!(
            Unsupported,
            "no engine would load the result: {}. For another loader, name a recipe, such as {}",
            causes.join(". "),
            request.model.recipe.name
        ),
    };
    if let Some(key) = first_transposed(request, decisions) {
        return refuse(vec![format!(
            "'{key}' is stored as [in, out], as GPT-2's Conv1D layers are, and transformers, vLLM and SGLang drop or \
             misread the scales of such a model"
        )]);
    }
    let (model, dialect) = (served(request, decisions), request.dialect);
    let obstacles: Vec<_> = Engine::all(dialect).map(|engine| (engine, engine.obstacle(&model, format))).collect();
    let complaints = |skips_absent: bool| {
        let found = obstacles.iter().filter_map(|&(engine, obstacle)| Some((engine, obstacle?)));
        let found = found.filter(|&(_, obstacle)| !(skips_absent && obstacle == Obstacle::NoSuchModel));
        found.map(|(engine, obstacle)| complaint(engine, obstacle, &model, format)).collect::<Vec<_>>()
    };
    // The file may be for another card; and TensorRT-LLM, of which nothing is known here, reads ModelOpt's dialect.
    let is_hopeless = |(_, obstacle): &(_, Option<_>)| !matches!(obstacle, None | Some(Obstacle::NeedsSm(_)));
    if dialect == Dialect::CompressedTensors && obstacles.iter().all(is_hopeless) {
        return refuse(complaints(false));
    }

    let loaders = || obstacles.iter().filter(|(_, obstacle)| obstacle.is_none()).map(|&(engine, _)| engine);
    let mut warnings: Vec<_> = as_warnings(complaints(true));
    let mut notes = vec![Code::Engines.message(match loaders().next() {
        Some(_) => format!("engines that load this format: {}", text::list(loaders())),
        None => "no engine is known to load it".to_owned(),
    })];
    if !warnings.is_empty() {
        notes[0].text += &common_formats(&model);
    }
    warnings.extend(untested(&model));
    if !request.quantizes_activations(format) {
        notes.push(
            Code::WeightOnly.message(format!(
                "the config is weight-only: activations stay in floats, so {format} saves memory only"
            )),
        );
    }
    Ok(Verdict { engines: loaders().map(|engine| engine.name().to_owned()).collect(), warnings, notes })
}

/// What some layers end as.
#[derive(Default)]
struct Seen {
    floats: bool,
    quantized: bool,
}

impl Seen {
    fn add(&mut self, is_quantized: bool) {
        self.floats |= !is_quantized;
        self.quantized |= is_quantized;
    }
}

fn served<'a>(request: &Request<'a>, decisions: &'a [Decision]) -> Served<'a> {
    let (mut quantized, mut experts, mut groups) = (Vec::new(), Seen::default(), BTreeMap::<_, Seen>::new());
    let mut has_float_banks = false;
    for layer in decisions {
        let (key, is_quantized) = (&*layer.weight.new_key, ends_quantized(request, layer));
        quantized.extend(is_quantized.then_some(key));
        match dialect::bank_of(key) {
            Some(_) if !is_quantized && !key.ends_with(".weight") => has_float_banks = true,
            Some(_) => experts.add(is_quantized),
            None => {}
        }
        if let Some(group) = dialect::fused_group(key) {
            groups.entry(group).or_default().add(is_quantized);
        }
    }
    Served {
        dialect: request.dialect,
        model_type: request.model_type,
        sm: request.sm,
        quantized,
        has_quantized_experts: experts.quantized,
        has_float_experts: experts.floats,
        has_float_banks,
        mixed_group: groups.into_iter().find(|(_, seen)| seen.floats && seen.quantized).map(|(group, _)| group),
    }
}

/// A block's weight whose bias fits its columns and not its rows. Its square siblings are stored alike.
fn first_transposed<'a>(request: &Request, decisions: &[Decision<'a>]) -> Option<&'a str> {
    let is_transposed = |key: &&str| {
        let shape_of = |key: &str| request.table.info(key).map(|info| info.shape());
        let Some(&[rows, columns]) = shape_of(key).filter(|shape| shape.first() != shape.last()) else { return false };
        let is_layer = request.survey.state(key).is_plain() && key.ends_with(".weight") && Place::of(key).is_some();
        is_layer && rows > 1 && shape_of(&dialect::sibling(key, "bias")) == Some(&[columns])
    };
    decisions.iter().map(|layer| layer.weight.key).find(is_transposed)
}

fn complaint(engine: Engine, obstacle: Obstacle, model: &Served, format: Format) -> String {
    let (name, dialect) = (model.model_type.unwrap_or("this model"), model.dialect);
    let fails = if matches!(engine, Engine::Transformers) { "fails on, or misloads," } else { "does not load" };
    let cause = match obstacle {
        Obstacle::NoSuchModel => format!("has no class for {name}"),
        Obstacle::Format => format!("{fails} {format} in the {dialect} dialect"),
        Obstacle::FormatOfModel => format!("{fails} {name} in {format}"),
        Obstacle::QuantizedExperts => format!("{fails} experts in {format}"),
        Obstacle::FloatExperts => format!("{fails} {name} in {format} with any experts left in floats"),
        Obstacle::MixedGroup(group) => format!("fuses {group}, and refuses them since only some are quantized"),
        Obstacle::TakenForFloats(key) => format!("takes '{key}' for floats in this dialect; exclude that tower"),
        Obstacle::Rebuilt(key) => format!("splits or rearranges '{key}', and loses its scales; exclude such layers"),
        Obstacle::NeedsSm(least) => format!("loads {format} only from {least} on"),
    };
    let others: Vec<_> = dialect.formats().iter().filter(|&&other| engine.obstacle(model, other).is_none()).collect();
    let advice = if others.is_empty() { String::new() } else { format!("; it loads {}", text::list(others)) };
    format!("{engine} {cause}{advice}")
}

/// The end of a sentence that names the formats that every engine with this model loads.
fn common_formats(model: &Served) -> String {
    let suits_all = |model: &Served, format: Format| {
        Engine::all(model.dialect)
            .all(|engine| matches!(engine.obstacle(model, format), None | Some(Obstacle::NoSuchModel)))
    };
    let find = |model: &Served| text::list(model.dialect.formats().iter().filter(|&&format| suits_all(model, format)));
    let on_any_card = find(&Served {
        sm: None,
        quantized: model.quantized.clone(),
        mixed_group: model.mixed_group.clone(),
        ..*model
    });
    match (find(model), model.sm) {
        (formats, _) if !formats.is_empty() => format!(". Formats that every engine loads: {formats}"),
        (_, Some(sm)) if !on_any_card.is_empty() => {
            format!(". On {sm} no format suits every engine; on newer cards: {on_any_card}")
        }
        _ => ". No format suits every engine".to_owned(),
    }
}

/// Says what the tests of the engines have not covered.
fn untested(model: &Served) -> Vec<Message> {
    const ADVICE: &str = "compare its output with the source's";
    let Some(model_type) = model.model_type else {
        return vec![Code::UnknownModel.message(format!(
            "the architecture is not known, so it counts as not tested; set model_type, or {ADVICE}"
        ))];
    };
    if Architecture::tested(model_type).is_none() {
        let (name, version) = (model_type.chars().take(80).collect::<String>(), transformers::version());
        return vec![Code::UnknownModel.message(format!(
            "the architecture '{name}' is not tested in transformers {version} or any engine; {ADVICE}"
        ))];
    }
    let is_covered = |key: &str| {
        let layer = key.strip_suffix(".weight").unwrap_or(key);
        Place::of(layer).is_some() && transformers::has_tested(dialect::last_part(layer))
    };
    let mut findings = Findings::default();
    findings.extend(model.quantized.iter().filter(|key| !is_covered(key)).map(|&key| ((), key)));
    findings.lines(|(), layers| {
        Code::UnknownLayer.message(format!("{model_type} is tested, but not with {layers} quantized; {ADVICE}"))
    })
}
