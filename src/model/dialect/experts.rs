//! Cuts a 3-D bank of experts into the 2-D layers that engines load quantized.

use super::fused::EXPERT_LAYERS;
use super::{last_part, layer_of, sibling};
use crate::table::{Table, TensorInfo};

/// Several times as many as any model has.
const MOST_EXPERTS: usize = 4096;

/// How a bank holds its experts' layers.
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
    /// That of `experts.gate_up_proj` or `experts.down_proj`. Their shapes together tell which way both are stored.
    pub fn of(table: &Table, bank: &TensorInfo) -> Option<Self> {
        let key = bank.name();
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
        let is_stacked = last_part(layer_of(key)) == "experts" && (1..=MOST_EXPERTS).contains(&experts) && !has_bias;
        is_stacked.then_some(Self { experts, layers, shape, is_transposed })
    }

    /// The keys of the weights that the bank `key` becomes, an expert at a time.
    pub fn keys(self, key: &str) -> impl Iterator<Item = String> {
        let of_expert =
            move |expert| self.layers.iter().map(move |layer| sibling(key, &format!("{expert}.{layer}.weight")));
        (0..self.experts).flat_map(of_expert)
    }
}
