//! The names that engines use to look up a model's layers in a config.
//!
//! These names differ from the file's keys. Each engine adds its own prefix before a stack of blocks, and some rename
//! the layers within a block. Engines also look up fused layers, and the first of a set of stacked experts.

use indexmap::IndexSet;

use super::fused::{EXPERT_LAYERS, fused_names, split_expert, usual_name};
use super::{last_part, layer_of, sibling};

/// A placeholder for any expert's number in a name. No real key contains it.
pub(super) const ANY_EXPERT: &str = "\0";

pub(super) const HEAD: &str = "lm_head";

pub(super) type NameSet = IndexSet<String, foldhash::fast::RandomState>;

/// The names of the quantized and unquantized layers. No name is in both sets.
///
/// For the targets of a config group, `float` has the group's layers instead, and `quantized` those of other groups.
#[derive(Default)]
pub(crate) struct LayerNames {
    pub(super) quantized: NameSet,
    pub(super) float: NameSet,
}

impl LayerNames {
    /// Adds the layer of the weight `key`, or the layers of stacked experts. Returns false if the layer is quantized in
    /// only some experts, which no pattern can express.
    #[must_use]
    pub fn add(&mut self, key: &str, is_quantized: bool) -> bool {
        let key = &*usual_name(key);
        let (own, other) = match is_quantized {
            true => (&mut self.quantized, &self.float),
            false => (&mut self.float, &self.quantized),
        };
        let expert = |stacked: &str, layer: &str| [stacked, ANY_EXPERT, layer].join(".");
        let names = match (key.strip_suffix(".weight"), split_expert(key)) {
            (Some(_), Some((stacked, rest))) => vec![expert(stacked, layer_of(rest))],
            (Some(layer), None) => vec![layer.to_owned()],
            (None, _) if last_part(layer_of(key)) == "experts" => {
                let holds = |layer: &&&str| (**layer == "down_proj") == last_part(key).starts_with("down");
                EXPERT_LAYERS.iter().filter(holds).map(|layer| expert(layer_of(key), layer)).collect()
            }
            (None, _) => Vec::new(),
        };
        let is_new = names.iter().all(|name| !other.contains(name));
        own.extend(names);
        is_new
    }

    /// Adds the layer of a float weight that a loader makes, unless a quantized layer has its name.
    pub fn add_float_alias(&mut self, key: &str) {
        if !self.quantized.contains(layer_of(key)) {
            self.float.insert(layer_of(key).to_owned());
        }
    }

    /// Adds a tied head, which is a linear layer to an engine, though the file does not hold it.
    pub fn add_tied_head(&mut self) {
        if self.quantized.iter().all(|name| last_part(name) != HEAD) {
            self.float.insert(HEAD.to_owned());
        }
    }

    /// Adds the aliases of each layer. `renamed` returns transformers' name for a layer within a block.
    pub fn with_aliases(mut self, renamed: impl Fn(&str, &str) -> Option<(&'static str, &'static str)>) -> Self {
        // DeepSeek's multi-token prediction module is an extra block of the stack. SGLang calls it `model.decoder`.
        let all = || self.quantized.iter().chain(&self.float);
        let prediction_blocks: NameSet =
            all().filter_map(|name| name.strip_suffix("eh_proj")).map(str::to_owned).collect();
        let aliases = |names: &NameSet, taken: &NameSet| -> NameSet {
            let moved = |name: &str| {
                let Place { tower, stack, number, rest } = Place::of(name)?;
                if prediction_blocks.contains(&name[..name.len() - rest.len()]) {
                    return Some(format!("model.decoder.{rest}"));
                }
                renamed(stack, rest).map(|(stack, rest)| format!("{tower}{stack}.{number}.{rest}"))
            };
            let of = |name: &String| {
                let moved = moved(name);
                [of_engines(name), moved.iter().flat_map(|moved| of_engines(moved)).collect(), Vec::from_iter(moved)]
            };
            names.iter().flat_map(of).flatten().filter(|alias| !taken.contains(alias)).collect()
        };
        let more = aliases(&self.quantized, &self.float);
        self.quantized.extend(more);
        let more = aliases(&self.float, &self.quantized);
        self.float.extend(more);
        self
    }
}

fn of_engines(name: &str) -> Vec<String> {
    let Some((stacked, layer)) = name.split_once(ANY_EXPERT) else {
        return fused_names(name).chain((last_part(name) == "out_proj").then(|| sibling(name, "o_proj"))).collect();
    };
    let [gate, up, down] = EXPERT_LAYERS;
    let usual: &[&str] = match &layer[1..] {
        "w1" => &[gate],
        "w3" => &[up],
        "w2" => &[down],
        // An expert without a gate still needs a name that matches the gate lookup.
        "up_proj" | "gate_up_proj" => &[gate, up],
        _ => &[],
    };
    let layers = usual.iter().map(|layer| format!("{stacked}{ANY_EXPERT}.{layer}"));
    layers.chain([stacked.trim_end_matches('.').to_owned()]).collect()
}

/// A name split at a block's number, such as `model.vision.`, `layers`, 3 and `mlp.fc1`.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub tower: &'a str,
    pub stack: &'a str,
    pub number: u32,
    pub rest: &'a str,
}

impl<'a> Place<'a> {
    pub fn of(name: &'a str) -> Option<Self> {
        Self::all(name).next()
    }

    /// Returns every way to split `name`, outermost first, because stacks of blocks can be nested.
    pub(super) fn all(name: &'a str) -> impl Iterator<Item = Self> {
        const MAX_LEVELS: usize = 16;
        let at = move |(dot, _): (usize, &str)| {
            let (digits, rest) = name[dot + 1..].split_once('.')?;
            let is_plain = digits == "0" || digits.starts_with(|first| matches!(first, '1'..='9'));
            let (number, stack) = (digits.parse().ok().filter(|_| is_plain)?, last_part(&name[..dot]));
            Some(Self { tower: &name[..dot - stack.len()], stack, number, rest })
        };
        name.match_indices('.').filter_map(at).take(MAX_LEVELS)
    }

    /// Moves the last part of the tower into the stack's name, which tells `encoder.layers` from `decoder.layers`.
    pub(super) fn with_parent(self, name: &'a str) -> Option<Self> {
        let start = self.tower.len() - last_part(self.tower.strip_suffix('.')?).len() - 1;
        Some(Self { tower: &name[..start], stack: &name[start..self.tower.len() + self.stack.len()], ..self })
    }

    /// The end of `rest` that says which layer it is.
    pub(super) fn leaf(&self) -> &'a str {
        let rest = self.rest;
        match rest.split_once(ANY_EXPERT) {
            Some((stacked, _)) => &rest[stacked.len().saturating_sub("experts.".len())..],
            None if last_part(rest).parse::<u32>().is_ok() => last_two_parts(rest),
            None => last_part(rest),
        }
    }
}

pub(super) fn last_two_parts(name: &str) -> &str {
    name.rmatch_indices('.').nth(1).map_or(name, |(dot, _)| &name[dot + 1..])
}
