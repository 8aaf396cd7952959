//! What llama.cpp's tensor names say about a language model's layers.

use crate::engine::layer::Selection;
use crate::options::LayerKind;
use crate::support::text;
use crate::table::Table;

const EMBEDDING: &str = "token_embd.weight";
const HEAD: &str = "output.weight";

/// The names of the stack of decoder blocks in transformers.
const STACKS: [&str; 5] = ["layers.", "model.layers.", "model.language_model.layers.", "h.", "transformer.h."];

/// Maps transformers' names in a decoder block to llama.cpp's. llama.cpp reorders and splits rows, but never columns.
const LAYER_NAMES: [(&str, &[&str]); 21] = [
    ("self_attn.q_proj", &["attn_q"]),
    ("self_attn.k_proj", &["attn_k"]),
    ("self_attn.v_proj", &["attn_v"]),
    ("self_attn.qkv_proj", &["attn_qkv"]),
    ("self_attn.o_proj", &["attn_output"]),
    ("mlp.gate_proj", &["ffn_gate"]),
    ("mlp.up_proj", &["ffn_up"]),
    ("mlp.gate_up_proj", &["ffn_up", "ffn_gate"]),
    ("mlp.down_proj", &["ffn_down"]),
    ("experts.gate_up_proj", &["ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps"]),
    ("experts.down_proj", &["ffn_down_exps"]),
    ("shared_experts.gate_proj", &["ffn_gate_shexp"]),
    ("shared_experts.up_proj", &["ffn_up_shexp"]),
    ("shared_experts.down_proj", &["ffn_down_shexp"]),
    ("input_layernorm", &["attn_norm"]),
    ("self_attn.q_norm", &["attn_q_norm"]),
    ("attn.c_attn", &["attn_qkv"]),
    ("attn.c_proj", &["attn_output"]),
    ("mlp.c_fc", &["ffn_up"]),
    ("mlp.c_proj", &["ffn_down"]),
    ("ln_1", &["attn_norm"]),
];

pub(crate) fn has_llama_cpp_names(table: &Table) -> bool {
    [EMBEDDING, "blk.0.attn_norm.weight"].iter().any(|key| table.get(key).is_some())
}

/// Returns the tensors of `table` that hold the weight that transformers calls `key`.
pub(crate) fn llama_cpp_names(table: &Table, key: &str) -> Vec<String> {
    let in_block = || {
        let (_, number, rest) = text::split_block(key).filter(|(stack, ..)| STACKS.contains(stack))?;
        let rest = rest.strip_suffix(".weight")?.replace("shared_expert.", "shared_experts.");
        // Models differ in what they call the module that holds the experts.
        let is_it = |name: &str| {
            let parent = rest.strip_suffix(name).and_then(|parent| parent.strip_suffix('.'));
            parent.is_some_and(|parent| parent.is_empty() || name.contains("experts."))
        };
        let (_, names) = LAYER_NAMES.iter().find(|(theirs, _)| is_it(theirs))?;
        Some(names.iter().map(|name| format!("blk.{number}.{name}.weight")).collect())
    };
    let mut names: Vec<String> = match key {
        "lm_head.weight" => vec![head(table).to_owned()],
        "model.embed_tokens.weight" | "transformer.wte.weight" => vec![EMBEDDING.to_owned()],
        _ => in_block().unwrap_or_default(),
    };
    names.retain(|name| table.get(name).is_some());
    names
}

/// A model with no head of its own uses its embedding.
fn head(table: &Table) -> &'static str {
    if table.get(HEAD).is_some() { HEAD } else { EMBEDDING }
}

/// Returns the kind of the head or of an embedding.
pub(super) fn kind(table: &Table, key: &str) -> Option<LayerKind> {
    // Encoders such as BERT's and T5's have no output head, so their embedding is not tied to one.
    let has = |key| table.get(key).is_some();
    let is_encoder =
        || has("blk.0.attn_output_norm.weight") || (has("enc.output_norm.weight") && !has("dec.output_norm.weight"));
    let is_tied = || head(table) == EMBEDDING && !is_encoder();
    match key {
        HEAD => Some(LayerKind::Head),
        EMBEDDING if is_tied() => Some(LayerKind::TiedEmbedding),
        EMBEDDING | "per_layer_token_embd.weight" => Some(LayerKind::Embedding),
        _ => None,
    }
}

/// The layers that llama.cpp's mixes or the sensitivities tell apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Head,
    Embedding,
    QueryOrKey,
    /// Also the layers in which the values are fused with the queries or keys.
    Value,
    AttentionOutput,
    Down,
    Other,
}

impl Role {
    pub fn of(table: &Table, key: &str) -> Self {
        let name = text::split_block(key).and_then(|(.., rest)| rest.split('.').nth(1)).unwrap_or("");
        match name.trim_start_matches("cross_") {
            _ if key == head(table) => Self::Head,
            _ if kind(table, key).is_some() => Self::Embedding,
            "attn_q" | "attn_k" => Self::QueryOrKey,
            "attn_v" | "attn_qkv" | "attn_kv_b" => Self::Value,
            "attn_output" | "attn_o" => Self::AttentionOutput,
            "ffn_down" | "ffn_down_exps" | "ffn_down_shexp" => Self::Down,
            _ => Self::Other,
        }
    }
}

/// Returns a layer's typical sensitivity. The figures are rounded from measurements of SmolLM2 and Granite, in which it
/// depends on a layer's role and position, and hardly on its size. The head's is doubled, because some models have a
/// far higher one.
pub(super) fn typical_sensitivity(table: &Table, key: &str, selection: &Selection) -> f64 {
    const MEASURED_BLOCKS: f64 = 30.0;
    let role = Role::of(table, key);
    let in_the_middle = match role {
        _ if selection.kind == LayerKind::Embedding => return 0.5,
        Role::Head | Role::Embedding => return 15.0,
        Role::QueryOrKey | Role::AttentionOutput => 0.04,
        Role::Value => 0.15,
        Role::Down | Role::Other => 0.08,
    };
    let Some((number, count)) = selection.block else { return in_the_middle };
    let by_position = match role {
        Role::Down | Role::Other if number + 1 == count => 8.0,
        Role::Down | Role::Other if 8 * (count - number) <= count => 2.0,
        Role::Down | Role::Other | Role::AttentionOutput if 8 * number < count => 2.0,
        _ => 1.0,
    };
    in_the_middle * by_position * MEASURED_BLOCKS / count as f64
}
