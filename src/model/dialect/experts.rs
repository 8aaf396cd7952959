//! Splits 3-D stacked expert weights into the 2-D layers that engines can load quantized.

use super::fused::EXPERT_LAYERS;
use super::{last_part, layer_of, sibling};
use crate::table::{Table, TensorInfo};

/// Several times as many as any model has.
const MAX_EXPERTS: usize = 4096;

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
}

impl Cut {
    /// Returns the split for `experts.gate_up_proj` or `experts.down_proj`. The two shapes together show whether the
    /// tensors are transposed.
    pub fn of(table: &Table, stacked: &TensorInfo) -> Option<Self> {
        let key = stacked.name();
        let shape_of = |name| <[usize; 3]>::try_from(table.info(&sibling(key, name))?.shape()).ok();
        let (gate_up, down) = (shape_of("gate_up_proj")?, shape_of("down_proj")?);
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
        is_stacked.then_some(Self { experts, layers, shape, is_transposed })
    }

    /// Returns the keys of the weights that the stacked tensor `key` is split into, expert by expert.
    pub fn keys(self, key: &str) -> impl Iterator<Item = String> {
        let of_expert =
            move |expert| self.layers.iter().map(move |layer| sibling(key, &format!("{expert}.{layer}.weight")));
        (0..self.experts).flat_map(of_expert)
    }
}
