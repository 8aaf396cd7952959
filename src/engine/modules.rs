//! Determines which kind of PyTorch module holds each weight.
//!
//! A caller that has the modules lists them in the option `modules`. For the plan of a checkpoint, they are predicted
//! from the names and shapes of its tensors, so that the plan gives the size that `from_pretrained` will.

use super::request::Request;
use super::serving::first_transposed_layer;
use crate::model::dialect::{self, last_part, layer_of, sibling};
use crate::options::{EngineName, LayerKind};
use crate::support::text;
use crate::table::{Shape, TensorInfo};

const HEADS: [&str; 2] = ["lm_head", "embed_out"];
/// The module names of embeddings, besides those of token embeddings and those that end in `embedding` or `embeddings`.
const EMBEDDINGS: [&str; 6] = ["wpe", "embed_in", "embed_positions", "pos_embed", "emb", "relative_attention_bias"];

/// A weight as its module uses it.
pub(crate) struct View {
    pub kind: LayerKind,
    /// The shape that [`LayerKind`] gives for this kind.
    pub shape: Shape,
}

#[derive(Clone, Copy)]
pub(super) struct Modules<'a> {
    request: &'a Request<'a>,
    /// Whether the modules are predicted. Such a plan is never run, so it may treat a weight as transposed or flattened.
    is_predicted: bool,
    /// Whether the checkpoint's blocks store their weights as `[in, out]`, like GPT-2's `Conv1D`.
    pub has_conv1d: bool,
    has_head: bool,
}

impl<'a> Modules<'a> {
    pub fn new(request: &'a Request<'a>) -> Self {
        let is_checkpoint = request.named_engine == Some(EngineName::PyTorch) && !request.options.checked;
        let is_plan = !request.route.is_in_memory() && request.route.output.is_none() && !request.dequantizes();
        Self {
            request,
            is_predicted: is_checkpoint && is_plan,
            has_conv1d: is_checkpoint && request.model_type.is_some() && first_transposed_layer(request).is_some(),
            has_head: is_checkpoint && request.table.names().any(is_head),
        }
    }

    /// Whether the result is for loadquant's own modules. Otherwise it is a file or a state dict of linear layers.
    pub fn are_known(&self) -> bool {
        self.is_predicted || self.request.module_list().is_some()
    }

    /// Returns `None` for an ordinary linear layer's weight, and for a tensor that is not a layer's weight.
    pub fn view(&self, info: &TensorInfo) -> Option<View> {
        match self.request.module_list() {
            Some(modules) => Some(View { kind: modules.get(info.name())?.kind, shape: info.shape().into() }),
            None if self.is_predicted && self.request.survey.state(info.name()).is_plain() => self.predict(info),
            None => None,
        }
    }

    fn predict(&self, info: &TensorInfo) -> Option<View> {
        let (key, view) = (info.name(), |kind, shape: &[usize]| Some(View { kind, shape: shape.into() }));
        let (module, is_weight) = (last_part(layer_of(key)), last_part(key) == "weight");
        match *info.shape() {
            [experts, a, b] if dialect::expert_stack_of(key).is_some() || module.ends_with("put_linear") => view(
                LayerKind::Experts,
                &if self.has_transposed_experts(key) { [experts, b, a] } else { [experts, a, b] },
            ),
            // Aria's experts are `[experts, in, out]`.
            [experts, a, b] if last_part(layer_of(layer_of(key))) == "experts" => {
                view(LayerKind::Experts, &[experts, b, a])
            }
            // DBRX concatenates its experts, and stores `w2` transposed.
            [rows, hidden] if layer_of(key).ends_with(".experts.mlp") => {
                let router = format!("{}.router.layer.weight", layer_of(layer_of(layer_of(key))));
                let experts = *self.request.table.info(&router)?.shape().first()?;
                let inner = rows.checked_div(experts)?;
                let shape = if last_part(key) == "w2" { [experts, hidden, inner] } else { [experts, inner, hidden] };
                view(LayerKind::Experts, &shape).filter(|_| experts * inner == rows)
            }
            _ if !is_weight || info.elements() == 0 => None,
            [_, _] if dialect::expert_stack_of(key).is_some() => view(LayerKind::Experts, info.shape()),
            [_, _] if is_head(key) => view(LayerKind::Head, info.shape()),
            [_, _] if dialect::is_embedding(key) && !self.has_head => view(LayerKind::TiedEmbedding, info.shape()),
            [_, _] if is_embedding(key) => view(LayerKind::Embedding, info.shape()),
            [a, b] if self.has_conv1d && text::split_block(key).is_some() => view(LayerKind::Linear, &[b, a]),
            [rows, _, _, ..] => view(LayerKind::Convolution, &[rows, info.elements() / rows]),
            _ => None,
        }
    }

    fn has_transposed_experts(&self, key: &str) -> bool {
        let shape_of = |name| Some(self.request.table.info(&sibling(key, name))?.shape());
        matches!(
            (shape_of("gate_up_proj"), shape_of("down_proj")),
            (Some(&[_, hidden, both]), Some(&[_, inner, out])) if hidden == out && both == 2 * inner
        )
    }

    /// Returns the stack that transformers builds from `key`, if the checkpoint stores its experts one by one.
    pub fn stack_of(&self, key: &str) -> Option<String> {
        let experts = dialect::expert_stack_of(key).filter(|_| self.is_predicted)?;
        let is_down = layer_of(key).ends_with(".w2") || key.contains(".down_proj");
        Some(format!("{experts}.{}", if is_down { "down_proj" } else { "gate_up_proj" }))
    }
}

fn is_head(key: &str) -> bool {
    last_part(key) == "weight" && HEADS.contains(&last_part(layer_of(key)))
}

fn is_embedding(key: &str) -> bool {
    let module = last_part(layer_of(key));
    dialect::is_embedding(key) || EMBEDDINGS.contains(&module) || module.trim_end_matches('s').ends_with("embedding")
}
