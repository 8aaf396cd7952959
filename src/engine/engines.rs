//! Which of transformers, vLLM and SGLang load a model in an engine dialect.
//!
//! The facts about transformers are measured. Those about the other two, in `engines.json`, are read from their source;
//! `scripts/engine_matchers` lists the tested models that they lack.

use std::fmt;

use foldhash::HashMap;
use once_cell::sync::Lazy;
use serde::Deserialize;

use super::transformers::{self, Architecture, Renames};
use crate::format::Format;
use crate::kernels::gpu::Sm;
use crate::model::dialect::Dialect;

type Text = &'static str;

#[derive(Deserialize)]
#[serde(bound = "'de: 'static")]
pub(crate) struct Server {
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
pub(crate) struct Served<'a> {
    pub dialect: Dialect,
    pub model_type: Option<&'a str>,
    pub sm: Option<Sm>,
    /// The keys of its quantized weights.
    pub quantized: Vec<&'a str>,
    pub has_quantized_experts: bool,
    /// Float experts as 2-D layers, and as 3-D banks.
    pub has_float_experts: bool,
    pub has_float_banks: bool,
    /// Layers that the servers fuse, and of which only some are quantized.
    pub mixed_group: Option<String>,
}

#[derive(Clone, Copy)]
pub(crate) enum Engine {
    Transformers,
    Server(&'static Server),
}

/// Why an engine does not load a model, or loads it wrongly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Obstacle<'a> {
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

impl Engine {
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

    /// What is known to keep it from loading `model` in `format`.
    pub fn obstacle<'a>(self, model: &'a Served, format: Format) -> Option<Obstacle<'a>> {
        match self {
            Self::Transformers => transformers_obstacle(model, format),
            Self::Server(server) => server.obstacle(model, format),
        }
    }
}

impl fmt::Display for Engine {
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
    if model.model_type.is_some_and(transformers::unbanks_experts) {
        if model.has_float_banks {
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
