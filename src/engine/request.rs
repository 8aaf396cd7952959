//! The read-only inputs of planning: everything that is known before any layer's format is decided.

use std::collections::BTreeMap;

use super::machine::Machine;
use crate::format::family::svdquant::{DEFAULT_RANK, MAX_RANK};
use crate::format::{self, Format};
use crate::model::dialect::{Dialect, State};
use crate::model::profile::Matched;
use crate::model::recipe::Model;
use crate::model::survey::Survey;
use crate::options::{EngineName, LayerKind, Module, Options, Release};
use crate::support::error::{Result, bail};
use crate::support::text;
use crate::table::Table;

/// Where a model comes from, and where it goes.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub source: Source,
    /// None for a table in memory, and for a plan of a file.
    pub output: Option<Output>,
    /// Whether the source was saved from loadquant's PyTorch modules.
    pub is_saved_modules: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    Memory,
    Safetensors,
    /// A folder of safetensors files whose `config.json` has a `model_type`.
    TransformersFolder,
    Gguf,
}

/// The kind of output, according to its file name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Output {
    Safetensors,
    Gguf,
    /// Any other name. It is treated as a folder if the engine loads folders.
    Other,
}

impl Route {
    pub const MEMORY: Self = Self { source: Source::Memory, output: None, is_saved_modules: false };

    pub fn is_in_memory(self) -> bool {
        self.source == Source::Memory
    }
}

pub(crate) struct Request<'a> {
    pub table: &'a Table<'a>,
    pub options: &'a Options,
    pub route: Route,
    pub survey: Survey<'a>,
    pub model: Model,
    pub machine: Machine<'a>,
    /// The engine that the caller has named, if it reads the dialect.
    pub named_engine: Option<EngineName>,
    pub dialect: Dialect,
    /// The loadable formats that the caller has listed, or else those of the requested ComfyUI release.
    pub loadable: Option<Vec<Format>>,
    /// What the model's `config.json` calls its architecture.
    pub model_type: Option<&'a str>,
    /// The format that the caller or the recipe has named.
    pub format: Option<Format>,
    pub profile: Option<Matched>,
}

impl Request<'_> {
    pub fn dequantizes(&self) -> bool {
        self.format.is_some_and(Format::is_float)
    }

    /// Whether already quantized layers are converted. This is implied from GGUF to safetensors, because no safetensors
    /// loader reads ggml's blocks, and likewise when saved modules go to another engine.
    pub fn requantizes(&self) -> bool {
        self.options.requantize || self.model.recipe.requantize || self.leaves_gguf() || self.leaves_modules()
    }

    /// Whether a model that was saved from loadquant's PyTorch modules is being converted for another engine.
    pub fn leaves_modules(&self) -> bool {
        self.route.is_saved_modules && self.named_engine != Some(EngineName::PyTorch)
    }

    /// Whether the layers of saved modules should keep their formats, because the caller has asked for no other.
    pub(super) fn prefers_saved_formats(&self) -> bool {
        self.leaves_modules() && self.format.is_none() && self.options.budget.is_none() && !self.options.requantize
    }

    /// Whether the caller has set a recipe. Such a recipe is followed, with a warning, even where the engine is known
    /// to fail.
    pub fn obeys_recipe(&self) -> bool {
        self.options.recipe.is_some()
    }

    /// Whether a budget may give a layer fewer bits than the `at_least` of a detected recipe. A head needs a measured
    /// sensitivity for that, because heads differ widely: GPT-2's is far more sensitive than SmolLM2's.
    pub fn budget_overrides_minimum(&self, key: &str, kind: LayerKind) -> bool {
        let is_measured = || self.profile.as_ref().is_some_and(|profile| profile.sensitivity(key).is_some());
        let is_known = match kind {
            LayerKind::Embedding => true,
            LayerKind::Head | LayerKind::TiedEmbedding => is_measured(),
            _ => false,
        };
        is_known && self.options.budget.is_some() && self.format.is_none() && !self.obeys_recipe()
    }

    /// Returns `key` without the model's prefix, or `None` if it is outside the model.
    pub fn relative<'k>(&self, key: &'k str) -> Option<&'k str> {
        key.strip_prefix(self.model.prefix.as_str())
    }

    /// The option `modules`, if it applies to the engine.
    pub(super) fn module_list(&self) -> Option<&BTreeMap<String, Module>> {
        self.options.modules.as_ref().filter(|_| self.named_engine == Some(EngineName::PyTorch))
    }

    /// Returns the keys of the weights that are tied to `key`.
    pub fn aliases(&self, key: &str) -> &[String] {
        self.module_list().and_then(|modules| modules.get(key)).map_or(&[], |module| &module.aliases)
    }

    /// Whether a safetensors model is being converted to GGUF.
    pub(super) fn enters_gguf(&self) -> bool {
        self.dialect == Dialect::Ggml && !matches!(self.route.source, Source::Memory | Source::Gguf)
    }

    pub(super) fn leaves_gguf(&self) -> bool {
        self.dialect != Dialect::Ggml && self.route.source == Source::Gguf
    }

    /// Whether the conversion is between safetensors and GGUF. Each can store layouts that the other cannot.
    pub fn changes_container(&self) -> bool {
        self.enters_gguf() || self.leaves_gguf()
    }

    /// Whether the output's dialect and file type can store a weight in `state` alongside layers in `formats`.
    pub fn can_hold(&self, state: &State, formats: &[Format]) -> bool {
        match self.route.source {
            _ if self.enters_gguf() => state.is_plain() || state.is_recorded_ggml(),
            Source::Gguf => self.dialect == Dialect::Ggml || !state.is_recorded_ggml(),
            _ => self.dialect.can_hold(state, formats),
        }
    }

    /// Whether converting a weight in `state` writes or removes a marker, which other weights may share.
    pub fn changes_marker(&self, state: &State) -> bool {
        self.dialect.is_comfy() || !(state.is_plain() || state.is_recorded_ggml())
    }

    /// Whether a layer in `format` cannot be written without a scale for its input.
    pub fn needs_input_scale(&self, format: Format) -> bool {
        self.dialect.has_with_input_scale(format) && (format == Format::Fp8 || self.options.quantize_activations)
    }

    /// Whether the caller has said that its loader loads `format`.
    pub fn lists(&self, format: Format) -> bool {
        self.loadable.as_ref().is_some_and(|formats| formats.contains(&format))
    }

    /// Whether the dialect has `format`, and the caller has not ruled it out.
    pub fn allows(&self, format: Format) -> bool {
        self.dialect_has(format) && (self.loadable.is_none() || self.lists(format))
    }

    /// Returns the allowed subset of `formats`.
    pub fn allowed(&self, formats: &[Format]) -> Vec<Format> {
        formats.iter().copied().filter(|&format| self.allows(format)).collect()
    }

    fn dialect_has(&self, format: Format) -> bool {
        self.dialect.formats().contains(&format)
            || (self.dialect.has_with_input_scale(format) && self.options.profile.is_some())
    }

    /// Refuses a name such as `int4`, and lists the nearest formats that the `engines` load.
    pub fn check_format_name(&self, engines: &[EngineName], loads: impl Fn(Format) -> bool) -> Result<()> {
        let Some(name) = &self.options.unknown_format else { return Ok(()) };
        let introduction =
            format!("For {}, these are", text::list_with_and(engines.iter().map(|engine| engine.title())));
        let formats = self.writable_formats().into_iter().filter(|&format| loads(format)).collect();
        bail!(InvalidOptions, "{}", format::unknown_name(name, &introduction, formats))
    }

    /// The quantized formats that can be written for this request.
    fn writable_formats(&self) -> Vec<Format> {
        let fits_the_file =
            |format: Format| self.dialect != Dialect::Ggml || self.route.is_in_memory() || format.is_ggml();
        Format::all().filter(|&format| !format.is_float() && self.allows(format) && fits_the_file(format)).collect()
    }

    /// The rank of the branch, in a format that has one.
    pub fn rank(&self) -> usize {
        self.options.rank.unwrap_or(DEFAULT_RANK)
    }

    pub(super) fn check_rank(&self) -> Result<()> {
        let (Some(rank), recipe) = (self.options.rank, &self.model.recipe) else { return Ok(()) };
        if !(1..=MAX_RANK).contains(&rank) {
            bail!(InvalidOptions, "the rank must be from 1 to {MAX_RANK}, not {rank}");
        }
        let mut named = self.format.into_iter().chain(recipe.formats_of_rules()).chain(recipe.formats.iter().copied());
        if !named.any(|format| format.traits().family.has_branch()) {
            bail!(InvalidOptions, "the option rank applies only to the format svdquant");
        }
        Ok(())
    }

    /// Refuses a named format that is not allowed.
    pub(super) fn check_format(&self, format: Format) -> Result<()> {
        if self.allows(format) {
            return Ok(());
        }
        let is_guessed = self.route.source == Source::TransformersFolder
            && self.options.engine.is_none()
            && self.options.dialect.is_none();
        let (problem, remedy) = if self.dialect_has(format) {
            let engine = self.named_engine.map_or("this loader".to_owned(), EngineName::title);
            let is_for_our_nodes = Release::needs_our_nodes(format) && self.options.loadable.is_none();
            let remedy = "To write a file that needs loadquant's nodes, leave out the engine";
            (format!("{engine} cannot load {format}"), is_for_our_nodes.then_some(remedy))
        } else if self.dialect.has_with_input_scale(format) {
            (format!("in a {} folder, {format} needs input scales", self.dialect), Some("Pass a calibration profile"))
        } else if format.is_ggml() {
            (format!("{format} is a GGUF format"), Some("Write a .gguf file"))
        } else if Dialect::Comfy.formats().contains(&format) {
            let remedy = match self.options.dialect {
                Some(_) => "Set the dialect to comfy",
                None if is_guessed || self.route.output == Some(Output::Gguf) => "Write a .safetensors file",
                None => "Set the engine to comfyui or pytorch",
            };
            (format!("{format} is a ComfyUI format, which the {} dialect cannot hold", self.dialect), Some(remedy))
        } else if self.dialect.has_config() && Dialect::CompressedTensors.formats().contains(&format) {
            (
                format!("the {} dialect cannot hold {format}", self.dialect),
                Some("Set the dialect to compressed-tensors"),
            )
        } else {
            (
                format!("{format} is a format of serving engines, which the {} dialect cannot hold", self.dialect),
                Some("Set the engine to transformers, vllm or sglang"),
            )
        };
        let mut others = self.writable_formats();
        // The nearest in size come first, and among those the most accurate.
        others.sort_by(|a, b| a.traits().typical_error.total_cmp(&b.traits().typical_error));
        others.sort_by_key(|other| other.bits().abs_diff(format.bits()));
        let others = if others.is_empty() { "bf16".to_owned() } else { text::list(others) };
        match remedy {
            Some(remedy) => bail!(Unsupported, "{problem}. {remedy}, or use one of: {others}"),
            None => bail!(Unsupported, "{problem}. Use one of: {others}"),
        }
    }
}
