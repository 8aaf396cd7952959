//! How transformers loads the compressed-tensors dialect. `scripts/transformers_catalogue` generates both JSON files.

use foldhash::{HashMap, HashSet};
use once_cell::sync::Lazy;
use serde::Deserialize;

use crate::format::Format;
use crate::model::dialect::{Place, layer_of};

type Text = &'static str;

#[derive(Deserialize)]
#[serde(bound = "'de: 'static")]
struct Sweep {
    version: Text,
    /// The formats in which transformers correctly merges a file's quantized experts into stacked weights.
    expert_formats: Vec<Format>,
    /// The formats in which it also does so when the experts are not quantized.
    float_expert_formats: Vec<Format>,
    /// By `model_type`.
    architectures: HashMap<Text, Architecture>,
}

/// The test results for a small model of one architecture.
#[derive(Deserialize)]
#[serde(bound = "'de: 'static")]
pub(crate) struct Architecture {
    /// The layers that were quantized, by their names in a block, with `#` for each number.
    layers: Vec<Text>,
    fails: Vec<Format>,
    /// The failing formats for a mixture of experts whose experts are not quantized.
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
    /// The weights that are built from those tensors, in the same form.
    #[serde(default)]
    rebuilt_modules: Vec<[Text; 2]>,
}

static SWEEP: Lazy<Sweep> =
    Lazy::new(|| serde_json::from_str(include_str!("transformers.json")).expect("the built-in sweep is valid"));
static RENAMES: Lazy<Vec<Renames>> =
    Lazy::new(|| serde_json::from_str(include_str!("transformers_names.json")).expect("the built-in names are valid"));

/// The models whose stacked experts all three engines can load quantized, but only as one layer per expert.
const SPLIT_INTO_EXPERTS: [&str; 4] = ["llama4", "llama4_text", "qwen3_5_moe", "qwen3_5_moe_text"];

/// The models whose experts vLLM and SGLang load in the same way, but transformers loads only as float stacks.
const ONLY_FLOAT_STACKS: [&str; 2] = ["granitemoe", "qwen3_vl_moe"];

pub(crate) fn loads_experts_one_by_one(model_type: &str) -> bool {
    SPLIT_INTO_EXPERTS.contains(&model_type)
}

pub(super) fn loads_only_float_stacks(model_type: &str) -> bool {
    ONLY_FLOAT_STACKS.contains(&model_type)
}

/// Whether transformers cannot load an unquantized model that stores each expert separately.
pub(crate) fn needs_float_experts_stacked(model_type: &str) -> bool {
    splits_stacked_experts(model_type) || loads_only_float_stacks(model_type)
}

/// Whether transformers uses one linear layer per expert when there is a quantization config, and stacked experts
/// otherwise.
pub(super) fn splits_stacked_experts(model_type: &str) -> bool {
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

    /// Whether the tensor `key` is split, joined or rearranged on loading, which would lose its scales.
    pub fn rebuilds(&self, key: &str) -> bool {
        Place::of(key).is_some_and(|place| self.rebuilt_keys.contains(&[place.stack, place.rest]))
    }

    /// Whether `key` is the name that a renamed or rebuilt weight gets on loading.
    pub fn makes(&self, key: &str) -> bool {
        Place::of(key).is_some_and(|Place { stack, rest, .. }| {
            self.rebuilt_modules.contains(&[stack, rest])
                || self.layers.iter().any(|names| names[2..] == [stack, layer_of(rest)])
        })
    }

    /// If the tensor `key` is rebuilt on loading, returns the keys of all the rebuilt weights in its block.
    pub fn rebuilt_beside(&self, key: &str) -> Vec<String> {
        let Some(Place { tower, number, .. }) = Place::of(key).filter(|_| self.rebuilds(key)) else {
            return Vec::new();
        };
        self.rebuilt_modules.iter().map(|[stack, rest]| format!("{tower}{stack}.{number}.{rest}")).collect()
    }

    /// Maps a stack and layer name in the file to those of the loaded module.
    pub fn module(&self, stack: &str, name_in_block: &str) -> Option<(Text, Text)> {
        self.layers.iter().find(|names| names[..2] == [stack, name_in_block]).map(|&[.., stack, name]| (stack, name))
    }
}
