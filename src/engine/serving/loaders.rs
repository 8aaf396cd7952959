//! Which of transformers, vLLM and SGLang load a model in an engine dialect.
//!
//! The facts about transformers are measured. Those about the other two, in `engines.json`, are read from their source;
//! `scripts/engine_matchers` lists the tested models that they lack.

use std::collections::BTreeMap;
use std::fmt;

use foldhash::HashMap;
use once_cell::sync::Lazy;
use serde::Deserialize;

use super::transformers::{self, Architecture, Renames};
use crate::engine::request::Request;
use crate::format::Format;
use crate::kernels::gpu::Sm;
use crate::model::dialect::{self, Dialect};
use crate::options::EngineName;

type Text = &'static str;

#[derive(Deserialize)]
#[serde(bound = "'de: 'static")]
pub(super) struct Server {
    name: Text,
    version: Text,
    loads: Vec<Support>,
    /// In the modelopt dialect, it takes every layer with one of these in its name for floats.
    float_in_modelopt: Vec<Text>,
}

#[derive(Deserialize)]
struct Support {
    dialect: Dialect,
    format: Format,
    least_sm: u32,
    experts: bool,
}

static SERVERS: Lazy<Vec<Server>> =
    Lazy::new(|| serde_json::from_str(include_str!("engines.json")).expect("the built-in engines are valid"));
/// By engine: the tested model types for which it has no class.
static LACKING: Lazy<HashMap<Text, Vec<Text>>> =
    Lazy::new(|| serde_json::from_str(include_str!("engines_lack.json")).expect("the built-in lists are valid"));

/// A converted model, as far as loading it goes.
pub(super) struct Served<'a> {
    pub dialect: Dialect,
    pub model_type: Option<&'a str>,
    pub sm: Option<Sm>,
    /// The keys of its quantized weights.
    pub quantized: Vec<&'a str>,
    pub has_quantized_experts: bool,
    /// Float experts as 2-D layers, and as 3-D banks.
    pub has_float_experts: bool,
    pub has_stacked_float_experts: bool,
    /// Layers that the servers fuse, and of which only some are quantized.
    pub mixed_group: Option<String>,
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

impl<'a> Served<'a> {
    /// `layers` has each weight's key, and whether it ends quantized.
    pub fn of(request: &Request<'a>, layers: impl Iterator<Item = (&'a str, bool)>) -> Self {
        let (mut quantized, mut experts, mut groups) = (Vec::new(), Seen::default(), BTreeMap::<_, Seen>::new());
        let mut has_stacked_float_experts = false;
        for (key, is_quantized) in layers {
            quantized.extend(is_quantized.then_some(key));
            match dialect::expert_stack_of(key) {
                Some(_) if !is_quantized && !key.ends_with(".weight") => has_stacked_float_experts = true,
                Some(_) => experts.add(is_quantized),
                None => {}
            }
            if let Some(group) = dialect::fused_group(key) {
                groups.entry(group).or_default().add(is_quantized);
            }
        }
        Self {
            dialect: request.dialect,
            model_type: request.model_type,
            sm: request.machine.sm,
            quantized,
            has_quantized_experts: experts.quantized,
            has_float_experts: experts.floats,
            has_stacked_float_experts,
            mixed_group: groups.into_iter().find(|(_, seen)| seen.floats && seen.quantized).map(|(group, _)| group),
        }
    }

    /// Whether each of `loaders` that has a class for the model loads it in `format`.
    pub fn is_loaded_by(&self, loaders: &[Loader], format: Format) -> bool {
        loaders.iter().all(|loader| matches!(loader.obstacle(self, format), None | Some(Obstacle::NoSuchModel)))
    }
}

#[derive(Clone, Copy)]
pub(super) enum Loader {
    Transformers,
    Server(&'static Server),
}

/// Why an engine does not load a model, or loads it wrongly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Obstacle<'a> {
    NoSuchModel,
    Format,
    FormatOfModel,
    QuantizedExperts,
    FloatExperts,
    MixedGroup(&'a str),
    TakenForFloats(&'a str),
    Rebuilt(&'a str),
    NeedsSm(Sm),
}

impl Loader {
    /// Those that read this dialect at all.
    pub fn all(dialect: Dialect) -> impl Iterator<Item = Self> {
        let transformers = (dialect == Dialect::CompressedTensors).then_some(Self::Transformers);
        transformers.into_iter().chain(SERVERS.iter().map(Self::Server))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Transformers => "transformers",
            Self::Server(server) => server.name,
        }
    }

    pub fn engine(self) -> EngineName {
        self.name().parse().expect("each built-in server is an engine")
    }

    /// What is known to keep it from loading `model` in `format`.
    pub fn obstacle<'a>(self, model: &'a Served, format: Format) -> Option<Obstacle<'a>> {
        match self {
            Self::Transformers => transformers_obstacle(model, format),
            Self::Server(server) => server.obstacle(model, format),
        }
    }
}

impl fmt::Display for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Transformers => write!(f, "{} {}", self.name(), transformers::version()),
            Self::Server(Server { name, version, .. }) => write!(f, "{name} {version}"),
        }
    }
}

fn transformers_obstacle<'a>(model: &'a Served, format: Format) -> Option<Obstacle<'a>> {
    if let Some(renames) = model.model_type.and_then(Renames::of)
        && let Some(key) = model.quantized.iter().find(|key| renames.rebuilds(key))
    {
        return Some(Obstacle::Rebuilt(key));
    }
    if model.model_type.is_some_and(transformers::splits_stacked_experts) {
        if model.has_stacked_float_experts {
            return Some(Obstacle::FloatExperts);
        }
    } else if model.has_quantized_experts && !transformers::merges_experts(format, true) {
        return Some(Obstacle::QuantizedExperts);
    } else if model.has_float_experts && !transformers::merges_experts(format, false) {
        return Some(Obstacle::FloatExperts);
    }
    // A mixture that failed only one way failed for its experts, which are judged above.
    Architecture::tested(model.model_type?)?.always_fails(format).then_some(Obstacle::FormatOfModel)
}

impl Server {
    fn obstacle<'a>(&self, model: &'a Served, format: Format) -> Option<Obstacle<'a>> {
        if model.model_type.is_some_and(|model_type| LACKING[self.name].contains(&model_type)) {
            return Some(Obstacle::NoSuchModel);
        }
        let Some(support) = self.loads.iter().find(|row| (row.dialect, row.format) == (model.dialect, format)) else {
            return Some(Obstacle::Format);
        };
        let is_skipped = |key: &&&str| self.float_in_modelopt.iter().any(|word| key.contains(word));
        let skipped = (model.dialect == Dialect::Modelopt).then(|| model.quantized.iter().find(is_skipped)).flatten();
        let least = Sm(support.least_sm);
        (model.has_quantized_experts && !support.experts)
            .then_some(Obstacle::QuantizedExperts)
            .or(model.mixed_group.as_deref().map(Obstacle::MixedGroup))
            .or(skipped.copied().map(Obstacle::TakenForFloats))
            .or(model.sm.is_some_and(|sm| sm < least).then_some(Obstacle::NeedsSm(least)))
    }
}
