//! The names under which consumers ask a config about a model's layers.
//!
//! They are not the file's keys. Each consumer puts its own words before a stack of blocks, some rename the layers in a
//! block, and the engines ask about fused layers and about a bank's first expert.

use indexmap::IndexSet;

use super::fused::{EXPERT_LAYERS, fused_names, split_expert};
use super::{last_part, layer_of, sibling};

/// In a name, it stands for every expert's number. No key holds it.
pub(super) const ANY_EXPERT: &str = "\0";

pub(super) const HEAD: &str = "lm_head";

pub(super) type NameSet = IndexSet<String, foldhash::fast::RandomState>;

/// No name is in both sets.
#[derive(Default)]
pub(crate) struct LayerNames {
    pub(super) quantized: NameSet,
    pub(super) float: NameSet,
}

impl LayerNames {
    /// Adds the layer of the weight `key`, or the experts of a bank. It fails if that layer is quantized in some
    /// experts only, which no pattern could say.
    #[must_use]
    pub fn add(&mut self, key: &str, is_quantized: bool) -> bool {
        let (own, other) = match is_quantized {
            true => (&mut self.quantized, &self.float),
            false => (&mut self.float, &self.quantized),
        };
        let expert = |bank: &str, layer: &str| [bank, ANY_EXPERT, layer].join(".");
        let names = match (key.strip_suffix(".weight"), split_expert(key)) {
            (Some(_), Some((bank, rest))) => vec![expert(bank, layer_of(rest))],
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

    /// Adds the other names of each layer. `renamed` gives transformers' for what lies in a block.
    pub fn with_aliases(mut self, renamed: impl Fn(&str, &str) -> Option<(&'static str, &'static str)>) -> Self {
        // DeepSeek's multi-token prediction is one more block of the stack. To SGLang it is `model.decoder`.
        let all = || self.quantized.iter().chain(&self.float);
        let drafts: NameSet = all().filter_map(|name| name.strip_suffix("eh_proj")).map(str::to_owned).collect();
        let aliases = |names: &NameSet, taken: &NameSet| -> NameSet {
            let moved = |name: &str| {
                let Place { tower, stack, number, rest } = Place::of(name)?;
                if drafts.contains(&name[..name.len() - rest.len()]) {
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
        // A tied head is a linear layer to an engine, though the file does not hold it.
        if self.quantized.iter().all(|name| last_part(name) != HEAD) {
            self.float.insert(HEAD.to_owned());
        }
        let more = aliases(&self.quantized, &self.float);
        self.quantized.extend(more);
        let more = aliases(&self.float, &self.quantized);
        self.float.extend(more);
        self
    }
}

fn of_engines(name: &str) -> Vec<String> {
    let Some((bank, layer)) = name.split_once(ANY_EXPERT) else {
        return fused_names(name).chain((last_part(name) == "out_proj").then(|| sibling(name, "o_proj"))).collect();
    };
    let [gate, up, down] = EXPERT_LAYERS;
    let usual: &[&str] = match &layer[1..] {
        "w1" => &[gate],
        "w3" => &[up],
        "w2" => &[down],
        // An expert with no gate has none to answer for it.
        "up_proj" | "gate_up_proj" => &[gate, up],
        _ => &[],
    };
    let layers = usual.iter().map(|layer| format!("{bank}{ANY_EXPERT}.{layer}"));
    layers.chain([bank.trim_end_matches('.').to_owned()]).collect()
}

/// A name, cut at a block's number: `model.vision.`, `layers`, 3 and `mlp.fc1`.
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

    /// Stacks may be nested. The outermost comes first.
    pub(super) fn all(name: &'a str) -> impl Iterator<Item = Self> {
        const MOST_LEVELS: usize = 16;
        let at = move |(dot, _): (usize, &str)| {
            let (digits, rest) = name[dot + 1..].split_once('.')?;
            let is_plain = digits == "0" || digits.starts_with(|first| matches!(first, '1'..='9'));
            let (number, stack) = (digits.parse().ok().filter(|_| is_plain)?, last_part(&name[..dot]));
            Some(Self { tower: &name[..dot - stack.len()], stack, number, rest })
        };
        name.match_indices('.').filter_map(at).take(MOST_LEVELS)
    }

    /// The end of `rest` that says which layer it is.
    pub(super) fn leaf(&self) -> &'a str {
        let rest = self.rest;
        match rest.split_once(ANY_EXPERT) {
            Some((bank, _)) => &rest[bank.len().saturating_sub("experts.".len())..],
            None if last_part(rest).parse::<u32>().is_ok() => last_two_parts(rest),
            None => last_part(rest),
        }
    }
}

pub(super) fn last_two_parts(name: &str) -> &str {
    name.rmatch_indices('.').nth(1).map_or(name, |(dot, _)| &name[dot + 1..])
}
