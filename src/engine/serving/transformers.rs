//! What transformers does with the compressed-tensors dialect. `scripts/transformers_catalogue` derives both files.

use foldhash::{HashMap, HashSet};
use once_cell::sync::Lazy;
use serde::Deserialize;

use crate::format::Format;
use crate::model::dialect::Place;

type Text = &'static str;

#[derive(Deserialize)]
#[serde(bound = "'de: 'static")]
struct Sweep {
    version: Text,
    /// The formats in which it merges a file's quantized experts rightly into its banks.
    expert_formats: Vec<Format>,
    /// Those in which it does so for experts that are left in floats.
    float_expert_formats: Vec<Format>,
    /// By `model_type`.
    architectures: HashMap<Text, Architecture>,
}

/// What became of one small model in each format.
#[derive(Deserialize)]
#[serde(bound = "'de: 'static")]
pub(crate) struct Architecture {
    /// The layers that were quantized, by their names in a block, with `#` for each number.
    layers: Vec<Text>,
    fails: Vec<Format>,
    /// The same for a mixture whose experts are left in floats.
    fails_with_float_experts: Option<Vec<Format>>,
}

/// The layers that some models rename or rebuild as they load.
#[derive(Deserialize)]
#[serde(bound = "'de: 'static")]
pub(crate) struct Renames {
    model_types: Vec<Text>,
    /// A stack's name and a layer's name in its block: those of the file, and those of the module.
    #[serde(default)]
    layers: Vec<[Text; 4]>,
    /// The tensors that are split, joined or rearranged as they load: a stack's name, and the rest of the key.
    #[serde(default)]
    rebuilt_keys: Vec<[Text; 2]>,
    /// The weights that are made of them, in the same form.
    #[serde(default)]
    rebuilt_modules: Vec<[Text; 2]>,
}

static SWEEP: Lazy<Sweep> =
    Lazy::new(|| serde_json::from_str(include_str!("transformers.json")).expect("the built-in sweep is valid"));
static RENAMES: Lazy<Vec<Renames>> =
    Lazy::new(|| serde_json::from_str(include_str!("transformers_names.json")).expect("the built-in names are valid"));

/// The models whose banks of experts all three engines also load as a layer for each expert, and quantized only so.
const CUT_INTO_EXPERTS: [&str; 4] = ["llama4", "llama4_text", "qwen3_5_moe", "qwen3_5_moe_text"];

pub(crate) fn loads_experts_one_by_one(model_type: &str) -> bool {
    CUT_INTO_EXPERTS.contains(&model_type)
}

/// Whether transformers has a linear layer for each expert under a quantization config, and banks without one.
pub(crate) fn splits_stacked_experts(model_type: &str) -> bool {
    model_type.starts_with("llama4")
}

pub(crate) fn version() -> &'static str {
    SWEEP.version
}

pub(super) fn merges_experts(format: Format, are_quantized: bool) -> bool {
    if are_quantized { &SWEEP.expert_formats } else { &SWEEP.float_expert_formats }.contains(&format)
}

/// Whether a layer of this name, in a block, was quantized in any of the tests.
pub(crate) fn has_tested(last_part: &str) -> bool {
    static NAMES: Lazy<HashSet<Text>> = Lazy::new(|| {
        SWEEP
            .architectures
            .values()
            .flat_map(|tested| &tested.layers)
            .filter_map(|name| name.rsplit('.').next())
            .collect()
    });
    NAMES.contains(last_part)
}

impl Architecture {
    pub fn tested(model_type: &str) -> Option<&'static Self> {
        SWEEP.architectures.get(model_type)
    }

    pub(super) fn always_fails(&self, format: Format) -> bool {
        self.fails.contains(&format)
            && self.fails_with_float_experts.as_ref().is_none_or(|fails| fails.contains(&format))
    }
}

impl Renames {
    pub fn of(model_type: &str) -> Option<&'static Self> {
        RENAMES.iter().find(|renames| renames.model_types.contains(&model_type))
    }

    /// Whether the tensor `key` is split, joined or rearranged as it loads. Its scales would not follow it.
    pub fn rebuilds(&self, key: &str) -> bool {
        Place::of(key).is_some_and(|place| self.rebuilt_keys.contains(&[place.stack, place.rest]))
    }

    /// If the tensor `key` is rebuilt, the keys of the weights in its block that are made in that way.
    pub fn rebuilt_beside(&self, key: &str) -> Vec<String> {
        let Some(Place { tower, number, .. }) = Place::of(key).filter(|_| self.rebuilds(key)) else {
            return Vec::new();
        };
        self.rebuilt_modules.iter().map(|[stack, rest]| format!("{tower}{stack}.{number}.{rest}")).collect()
    }

    /// The module's stack and name for those of a key.
    pub fn module(&self, stack: &str, name_in_block: &str) -> Option<(Text, Text)> {
        self.layers.iter().find(|names| names[..2] == [stack, name_in_block]).map(|&[.., stack, name]| (stack, name))
    }
}
