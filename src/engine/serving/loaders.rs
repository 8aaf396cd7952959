//! Determines which of transformers, vLLM and SGLang can load a quantized model.
//!
//! The data on transformers comes from running it. The data on vLLM and SGLang is in `engines.json`.
//! `tests/vllm_loader` checks vLLM's against its loader. SGLang's, and the GPUs that each needs, come from reading
//! their source.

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
    /// For each model type, the formats in which the server cannot load it, although it loads other models so.
    fails: HashMap<Text, Vec<Format>>,
    /// The model types for which the server misreads separate experts once it has seen stacked ones.
    needs_all_experts_split: Vec<Text>,
    /// In the modelopt dialect, the server assumes that a layer is unquantized if its name contains one of these.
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
/// For each engine, the tested model types that it does not support.
static LACKING: Lazy<HashMap<Text, Vec<Text>>> =
    Lazy::new(|| serde_json::from_str(include_str!("engines_lack.json")).expect("the built-in lists are valid"));

/// The properties of a converted model that determine whether an engine can load it.
#[derive(Clone)]
pub(super) struct Served<'a> {
    pub dialect: Dialect,
    pub model_type: Option<&'a str>,
    pub sm: Option<Sm>,
    /// The keys of its quantized weights.
    pub quantized: Vec<&'a str>,
    pub has_quantized_experts: bool,
    /// Whether there are unquantized experts as 2-D layers, and as 3-D stacks.
    pub has_float_experts: bool,
    pub has_stacked_float_experts: bool,
    /// Whether the experts of some blocks have another format than those of others.
    pub has_mixed_experts: bool,
    /// Layers that the servers fuse, and of which only some are quantized.
    pub mixed_group: Option<String>,
}

/// Whether a set of layers includes unquantized ones, and quantized ones.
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
    /// `layers` yields each weight's key, and whether it is quantized in the result.
    pub fn of(request: &Request<'a>, layers: impl Iterator<Item = (&'a str, bool)>) -> Self {
        let (mut quantized, mut experts, mut groups) = (Vec::new(), Seen::default(), BTreeMap::<_, Seen>::new());
        let mut has_stacked_float_experts = false;
        for (key, is_quantized) in layers {
            quantized.extend(is_quantized.then_some(key));
            match dialect::expert_stack_of(key) {
                Some(_) if !is_quantized && !dialect::is_one_expert(key) => has_stacked_float_experts = true,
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
            has_mixed_experts: false,
            mixed_group: groups.into_iter().find(|(_, seen)| seen.floats && seen.quantized).map(|(group, _)| group),
        }
    }

    /// Whether all `loaders` that support the architecture can load the model in `format`.
    pub fn is_loaded_by(&self, loaders: &[Loader], format: Format) -> bool {
        loaders
            .iter()
            .all(|loader| matches!(loader.incompatibility(self, format), None | Some(Incompatibility::NoSuchModel)))
    }
}

#[derive(Clone, Copy)]
pub(super) enum Loader {
    Transformers,
    Server(&'static Server),
}

/// Why an engine does not load a model, or loads it wrongly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Incompatibility<'a> {
    NoSuchModel,
    Format,
    FormatOfModel,
    QuantizedExperts,
    FloatExperts,
    MixedExperts,
    MixedGroup(&'a str),
    AssumedUnquantized(&'a str),
    Rebuilt(&'a str),
    NeedsSm(Sm),
}

impl Loader {
    /// Returns the loaders that can read `dialect`.
    pub fn all(dialect: Dialect) -> impl Iterator<Item = Self> {
        let transformers = (dialect != Dialect::Modelopt).then_some(Self::Transformers);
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

    /// Returns the known reason, if any, why this loader cannot load `model` in `format`.
    pub fn incompatibility<'a>(self, model: &'a Served, format: Format) -> Option<Incompatibility<'a>> {
        match self {
            // The engines do not read from this dialect's config which experts are quantized.
            _ if model.dialect == Dialect::GptOss && model.has_stacked_float_experts => {
                Some(Incompatibility::FloatExperts)
            }
            Self::Transformers if model.dialect == Dialect::GptOss => None,
            Self::Transformers => transformers_incompatibility(model, format),
            Self::Server(server) => server.incompatibility(model, format),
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

fn transformers_incompatibility<'a>(model: &'a Served, format: Format) -> Option<Incompatibility<'a>> {
    if let Some(renames) = model.model_type.and_then(Renames::of)
        && let Some(key) = model.quantized.iter().find(|key| renames.rebuilds(key))
    {
        return Some(Incompatibility::Rebuilt(key));
    }
    if model.model_type.is_some_and(transformers::splits_stacked_experts) {
        if model.has_stacked_float_experts {
            return Some(Incompatibility::FloatExperts);
        }
    } else if model.has_mixed_experts {
        return Some(Incompatibility::MixedExperts);
    } else if model.has_quantized_experts
        && (model.model_type.is_some_and(transformers::loads_only_float_stacks)
            || !transformers::merges_experts(format, true))
    {
        return Some(Incompatibility::QuantizedExperts);
    } else if model.has_float_experts && !transformers::merges_experts(format, false) {
        return Some(Incompatibility::FloatExperts);
    }
    // If a mixture of experts failed in only one of its two tests, the cause was its experts, which are checked above.
    Architecture::tested(model.model_type?)?.always_fails(format).then_some(Incompatibility::FormatOfModel)
}

impl Server {
    fn incompatibility<'a>(&self, model: &'a Served, format: Format) -> Option<Incompatibility<'a>> {
        if model.model_type.is_some_and(|model_type| LACKING[self.name].contains(&model_type)) {
            return Some(Incompatibility::NoSuchModel);
        }
        let Some(support) = self.loads.iter().find(|row| (row.dialect, row.format) == (model.dialect, format)) else {
            return Some(Incompatibility::Format);
        };
        if model.model_type.and_then(|model_type| self.fails.get(model_type)).is_some_and(|it| it.contains(&format)) {
            return Some(Incompatibility::FormatOfModel);
        }
        let is_skipped = |key: &&&str| self.float_in_modelopt.iter().any(|word| key.contains(word));
        let skipped = (model.dialect == Dialect::Modelopt).then(|| model.quantized.iter().find(is_skipped)).flatten();
        let least = Sm(support.least_sm);
        let mixes_experts = model.has_quantized_experts
            && model.has_stacked_float_experts
            && model.model_type.is_some_and(|model_type| self.needs_all_experts_split.contains(&model_type));
        (model.has_quantized_experts && !support.experts)
            .then_some(Incompatibility::QuantizedExperts)
            .or(mixes_experts.then_some(Incompatibility::FloatExperts))
            .or(model.mixed_group.as_deref().map(Incompatibility::MixedGroup))
            .or(skipped.copied().map(Incompatibility::AssumedUnquantized))
            .or(model.sm.is_some_and(|sm| sm < least).then_some(Incompatibility::NeedsSm(least)))
    }
}
