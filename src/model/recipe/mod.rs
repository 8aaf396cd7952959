//! Recipes: which layers, in which formats. They are JSON data; `docs/recipes.md` describes the keys.

mod builtin;
mod detect;
mod pattern;

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use crate::format::Format;
use crate::model::dialect::Dialect;
use crate::support::error::{Result, bail, error};
use crate::support::text;
pub(crate) use builtin::families;
pub use builtin::{RecipeJson, RecipeList, recipe_json, recipes};
pub(crate) use detect::{Model, identify, is_lora};
pub(crate) use pattern::{Matcher, Patterns};

/// The version of the recipe format.
const VERSION: u64 = 1;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Recipe {
    pub version: u64,
    pub name: String,
    pub description: String,
    pub kind: Kind,
    /// Signatures, of which one must be present. A key that starts with `!` must be absent.
    pub detect: Vec<Vec<String>>,
    /// A format that is used regardless of the target hardware.
    pub format: Option<Format>,
    /// Formats in order of preference; the dialect's own by default.
    pub formats: Vec<Format>,
    pub dialect: Option<Dialect>,
    pub requantize: bool,
    pub keep_first: usize,
    pub keep_last: usize,
    /// The first rule that selects a layer applies. A budget reduces the precision of earlier rules' layers first.
    pub layers: Vec<Rule>,
    /// Matrices whose stored width, or height, a loader reads to detect the model.
    pub columns_read: Patterns,
    pub rows_read: Patterns,
    /// Also respect `columns_read` and `rows_read` of every built-in family.
    pub protect_all_families: bool,
    /// Layers whose activations overflow uncalibrated FP8.
    pub fp8_full_precision: Patterns,
    pub require: Vec<Check>,
    pub forbid: Vec<Check>,
    pub drop: Patterns,
    /// Keys to which `.weight` is appended.
    pub append_weight: Patterns,
    /// The float type to which all other float tensors are cast.
    pub cast_rest: Option<Format>,
    /// Files to add as U8 tensors, by key.
    pub attach: BTreeMap<String, String>,
    pub metadata: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Kind {
    #[default]
    Diffusion,
    /// ComfyUI multiplies these at full precision, so they need no native format.
    TextEncoder,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Rule {
    #[serde(rename = "match")]
    pub patterns: Patterns,
    pub except: Patterns,
    pub take: Take,
    /// The format of this rule's layers, regardless of the other layers' format.
    pub format: Option<Format>,
    /// The format of this rule's layers, if the other layers get fewer bits.
    pub at_least: Option<Format>,
    /// Whether only a budget quantizes these layers, once no other layer can shrink. The recipe's `keep_first` and
    /// `keep_last` do not apply to them.
    pub last_resort: bool,
    /// Whether to select keys that do not end in `.weight`.
    pub bare: bool,
    /// Selects only layers whose marker names this format.
    pub marked: Option<String>,
    pub min_dimensions: usize,
    pub min_elements: usize,
    pub min_short_side: usize,
    pub min_long_side: usize,
    /// The value to which FP8 maps the amax.
    pub top: Option<f32>,
    /// The `scale_input` to write in the legacy dialect.
    pub input_scale: Option<f32>,
}

/// Which tensors a rule selects, and how they are quantized.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Take {
    /// 2-D weights.
    #[default]
    Matrix,
    /// 3-D stacked experts, each quantized separately.
    Experts,
    /// Tensors of any shape, with one scale for the whole tensor.
    Tensor,
}

/// A condition on the input's keys, with the error to give.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Check {
    #[serde(rename = "match")]
    pub patterns: Patterns,
    pub message: String,
}

impl Recipe {
    /// Finds a recipe by its built-in name, by its path, or as JSON text.
    pub fn load(given: &str) -> Result<Self> {
        if given.trim_start().starts_with('{') {
            return Self::parse(given, "custom").map_err(|failure| failure.within("recipe"));
        }
        let path = Path::new(given);
        match builtin::find(given) {
            Ok(builtin) => Ok(builtin.recipe.clone()),
            Err(unknown) if !path.exists() && !given.contains(['/', '\\']) && !given.ends_with(".json") => Err(unknown),
            Err(_) => {
                let json = text::read_text(path).map_err(|cause| error!(InvalidRecipe, "recipe {cause}"))?;
                let stem = path.file_stem().unwrap_or_default().to_string_lossy();
                Self::parse(&json, &stem).map_err(|failure| failure.within(format_args!("recipe {given}")))
            }
        }
    }

    /// Whether the user listed this recipe's formats, in which case other formats of the same width are not added.
    pub fn has_users_formats(&self) -> bool {
        !self.formats.is_empty() && !builtin::find(&self.name).is_ok_and(|ours| ours.recipe.formats == self.formats)
    }

    pub fn formats_of_rules(&self) -> impl Iterator<Item = Format> {
        self.layers.iter().filter_map(|rule| rule.format)
    }

    /// Each rule's `match` and `except`.
    pub fn compile_rules(&self) -> Result<Vec<(Matcher, Matcher)>> {
        let rules = self.layers.iter().map(|rule| Ok((rule.patterns.compile()?, rule.except.compile()?)));
        rules.collect::<Result<_>>().map_err(|failure| failure.within(format_args!("recipe {}", self.name)))
    }

    /// Reads one of the files that it attaches.
    pub fn read_attachment(&self, folder: Option<&Path>, file: &str) -> Result<Vec<u8>> {
        let name = &self.name;
        let path = folder
            .ok_or_else(|| {
                error!(InvalidOptions, "recipe {name} needs {file}. Set folder to the folder that contains it")
            })?
            .join(file);
        std::fs::read(&path).map_err(|cause| {
            error!(Io, "{}: recipe {name} needs this file next to the weights: {cause}", path.display())
        })
    }

    fn parse(json: &str, default_name: &str) -> Result<Self> {
        // Check the version first, because errors about a newer recipe's unknown keys would be confusing.
        let outline: serde_json::Value = text::parse_json(json).map_err(|cause| error!(InvalidRecipe, "{cause}"))?;
        if let Some(newer) = outline["version"].as_u64().filter(|&version| version > VERSION) {
            bail!(
                InvalidRecipe,
                "the recipe has version {newer}, but this loadquant reads only up to {VERSION}. Upgrade \
                 loadquant"
            );
        }
        let mut recipe: Self = text::parse_json(json).map_err(|cause| error!(InvalidRecipe, "{cause}"))?;
        if recipe.name.is_empty() {
            default_name.clone_into(&mut recipe.name);
        }
        recipe.check().map_err(|cause| error!(InvalidRecipe, "{cause}"))?;
        Ok(recipe)
    }

    fn check(&self) -> Result<(), &str> {
        let is_sane = |factor: &Option<f32>| factor.is_none_or(|factor| factor.is_normal() && factor > 0.0);
        let is_file_name = |name: &String| Path::new(name).file_name().is_some_and(|file| file == name.as_str());
        let is_float = |rule: &Rule| rule.format.into_iter().chain(rule.at_least).any(Format::is_float);
        let faults = [
            (
                self.layers.iter().any(is_float),
                "a rule's format must be a quantized format. Use \"except\" to leave a layer unquantized",
            ),
            (self.version != VERSION, "it needs \"version\": 1"),
            (self.layers.is_empty(), "it needs \"layers\", a list of rules"),
            (self.layers.iter().any(|rule| rule.patterns.is_empty()), "each rule in \"layers\" needs \"match\""),
            (!self.layers.iter().all(|rule| is_sane(&rule.top)), "\"top\" must be a positive number"),
            (!self.layers.iter().all(|rule| is_sane(&rule.input_scale)), "\"input_scale\" must be a positive number"),
            (self.cast_rest.is_some_and(|format| !format.is_float()), "\"cast_rest\" must be bf16, f16 or f32"),
            (self.formats.iter().any(|format| format.is_float()), "\"formats\" must list only quantized formats"),
            (!self.attach.values().all(is_file_name), "\"attach\" accepts only file names, without a folder"),
            (
                self.metadata.keys().any(|key| crate::model::dialect::is_reserved(key)),
                "\"metadata\" may not set markers",
            ),
        ];
        faults.into_iter().find(|&(is_broken, _)| is_broken).map_or(Ok(()), |(_, message)| Err(message))
    }
}
