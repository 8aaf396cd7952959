//! The option `modules`, in which the PyTorch bindings describe the layer that holds each weight.

use serde::Deserialize;

/// The layer that holds a weight.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Module {
    /// What the layer does with the weight.
    pub kind: LayerKind,
    /// The keys of the weights that are tied to this one. They are not in the table.
    #[serde(default)]
    pub aliases: Vec<String>,
}

/// What a layer does with its weight. The caller shows each weight in the shape that is given here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum LayerKind {
    /// A matmul with `[out, in]`.
    Linear,
    /// A matmul with each expert of `[experts, out, in]`.
    Experts,
    /// The matmul that computes a model's logits.
    Head,
    /// A lookup of rows in `[rows, width]`.
    Embedding,
    /// An embedding that is also the output head.
    TiedEmbedding,
    /// A convolution, flattened to `[out, in * kernel]`.
    Convolution,
}

impl LayerKind {
    /// Whether only a budget quantizes such a layer. A recipe's rules never select one.
    pub(crate) fn needs_budget(self) -> bool {
        matches!(self, Self::Embedding | Self::TiedEmbedding | Self::Convolution)
    }

    /// Whether the layer uses a quantized matmul. The other kinds dequantize what they need.
    pub(crate) fn uses_kernel(self) -> bool {
        !matches!(self, Self::Embedding | Self::Convolution)
    }
}
