//! Splits 3-D stacked expert weights into the 2-D layers that engines can load quantized.

use super::fused::{EXPERT_LAYERS, GRANITE_STACKS, expert_stack_of, split_expert, usual_name};
use super::{Place, last_part, layer_of, sibling};
use crate::table::{Table, TensorInfo};

/// Several times as many as any model has.
const MAX_EXPERTS: usize = 4096;

/// A weight of one expert, or of all of a block's experts, whatever the model calls it.
pub(crate) struct ExpertLayer {
    /// The block, and the usual name of the stacked tensor that holds such layers: `layers.3.gate_up_proj`.
    pub stack: String,
    /// `None` if the weight is the whole stack.
    pub expert: Option<usize>,
    /// How many such layers each expert has in the stack.
    pub layers: usize,
}

impl ExpertLayer {
    pub fn of(key: &str) -> Option<Self> {
        let key = &*usual_name(key);
        let (module, block) = (expert_stack_of(key)?, &key[..key.len() - Place::of(key)?.rest.len()]);
        let (expert, name) = match split_expert(key) {
            Some((_, rest)) => (Some(key[module.len() + 1..].split('.').next()?.parse().ok()?), layer_of(rest)),
            None => (None, last_part(key)),
        };
        let (stack, layers) = match name {
            "gate_up_proj" => ("gate_up_proj", 1),
            "gate_proj" | "up_proj" | "w1" | "w3" => ("gate_up_proj", 2),
            "down_proj" | "w2" => ("down_proj", 1),
            _ => return None,
        };
        Some(Self { stack: [block, stack].concat(), expert, layers })
    }
}

/// How a stacked tensor is split into its experts' layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cut {
    pub experts: usize,
    /// The layers of each expert, in the order of their outputs.
    pub layers: &'static [&'static str],
    /// Each layer's `[out, in]`.
    pub shape: [usize; 2],
    /// Whether an expert is stored as `[in, out]`.
    pub is_transposed: bool,
    /// Whether the encoded experts are written as one stack again, under the source's name.
    pub is_restacked: bool,
}

impl Cut {
    /// Returns the split for `experts.gate_up_proj` or `experts.down_proj`. The two shapes together show whether the
    /// tensors are transposed.
    pub fn of(table: &Table, stacked: &TensorInfo) -> Option<Self> {
        let key = &*usual_name(stacked.name());
        let shape_of = |(of_granite, usual)| {
            let info = table.info(&sibling(key, usual));
            let info = info.or_else(|| table.info(&[layer_of(layer_of(key)), of_granite].concat()))?;
            <[usize; 3]>::try_from(info.shape()).ok()
        };
        let (gate_up, down) = (shape_of(GRANITE_STACKS[0])?, shape_of(GRANITE_STACKS[1])?);
        let (experts, is_transposed, hidden, inner) = match down {
            [experts, hidden, inner] if gate_up == [experts, 2 * inner, hidden] => (experts, false, hidden, inner),
            [experts, inner, hidden] if gate_up == [experts, hidden, 2 * inner] => (experts, true, hidden, inner),
            _ => return None,
        };
        let (layers, shape) = match last_part(key) {
            "gate_up_proj" => (&EXPERT_LAYERS[..2], [inner, hidden]),
            "down_proj" => (&EXPERT_LAYERS[2..], [hidden, inner]),
            _ => return None,
        };
        let has_bias = table.get(&format!("{key}_bias")).is_some();
        let is_stacked = last_part(layer_of(key)) == "experts" && (1..=MAX_EXPERTS).contains(&experts) && !has_bias;
        is_stacked.then_some(Self { experts, layers, shape, is_transposed, is_restacked: false })
    }

    /// Returns the split for gpt-oss's `[experts, in, out]`. Its gate and up columns alternate, so they are one layer.
    pub fn restacked(table: &Table, stacked: &TensorInfo) -> Option<Self> {
        let &[experts @ 1..=MAX_EXPERTS, width, rows] = stacked.shape() else { return None };
        let layers: &[&str] = match last_part(stacked.name()) {
            "gate_up_proj" => &["gate_up_proj"],
            "down_proj" => &["down_proj"],
            _ => return None,
        };
        let cut = Self { experts, layers, shape: [rows, width], is_transposed: true, is_restacked: true };
        (table.info(&format!("{}_bias", stacked.name()))?.shape() == [experts, rows]).then_some(cut)
    }

    /// Returns the number of weights that are written.
    pub fn outputs(self) -> usize {
        if self.is_restacked { 1 } else { self.experts * self.layers.len() }
    }

    /// Returns the shape of each weight that is written.
    pub fn output_shape(self) -> Vec<usize> {
        self.is_restacked.then_some(self.experts).into_iter().chain(self.shape).collect()
    }

    /// Returns the keys of the weights that the stacked tensor `key` is split into, expert by expert.
    pub fn keys(self, key: &str) -> impl Iterator<Item = String> {
        let key = usual_name(key);
        (0..self.outputs()).map(move |number| {
            let (expert, layer) = (number / self.layers.len(), self.layers[number % self.layers.len()]);
            if self.is_restacked { key.to_string() } else { sibling(&key, &format!("{expert}.{layer}.weight")) }
        })
    }
}
