//! The layers that serving engines fuse into one matrix, or into one stack of experts. The lists come from the model
//! code of vLLM and SGLang.

use std::borrow::Cow;

use super::{last_part, layer_of, sibling};

struct Group {
    members: &'static [&'static str],
    /// What the engines call the fused layer.
    names: &'static [&'static str],
}

const ATTENTION: Group = Group { members: &["q_proj", "k_proj", "v_proj"], names: &["qkv_proj", "qkv", "kv_proj"] };

/// Some models fuse these with [`ATTENTION`], and others do not.
const BESIDE_ATTENTION: [&str; 10] = [
    "a_proj",
    "b_proj",
    "f_a_proj",
    "f_proj",
    "g_a_proj",
    "g_proj",
    "index_k_proj",
    "index_q_proj",
    "o_gate_proj",
    "output_gate_proj",
];

const GROUPS: [Group; 17] = [
    ATTENTION,
    Group { members: &["gate_proj", "up_proj"], names: &["gate_up_proj"] },
    Group { members: &["w1", "w3"], names: &["gate_up_proj", "w13"] },
    Group { members: &["q_a_proj", "kv_a_proj_with_mqa"], names: &["fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"] },
    Group { members: &["query", "key", "value"], names: &["qkv_proj"] },
    Group { members: &["q", "k", "v"], names: &["qkv", "qkv_proj"] },
    Group { members: &["q_lin", "k_lin", "v_lin"], names: &["qkv_proj"] },
    Group { members: &["wq", "wk", "wv"], names: &["qkv_proj", "merged_qkv"] },
    Group { members: &["query_net", "key_net", "value_net"], names: &["qkv_proj", "kv_proj"] },
    Group { members: &["key_proj", "value_proj"], names: &["kv_proj"] },
    Group { members: &["in_proj_qkv", "in_proj_z"], names: &["in_proj_qkvz"] },
    Group { members: &["in_proj_b", "in_proj_a"], names: &["in_proj_ba"] },
    Group { members: &["f_b_proj", "g_b_proj"], names: &["fused_fg_b_proj"] },
    Group { members: &["wq_a", "wkv", "wgate"], names: &["fused_wqa_wkv", "fused_wkv_wgate"] },
    Group { members: &["wq_du", "wk_dv", "wv_dv", "wr_du"], names: &["qkvr"] },
    Group { members: &["fc1", "fc3"], names: &["fc13"] },
    Group { members: &["c_fc_0", "c_fc_1"], names: &["gate_up_proj"] },
];

/// SGLang asks for an expert's layers under these names, whatever the model calls them.
pub(super) const EXPERT_LAYERS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

fn group_of(layer: &str) -> Option<&'static Group> {
    GROUPS.iter().find(|group| group.members.contains(&last_part(layer)) && !is_attention_gate(layer))
}

fn is_attention_gate(layer: &str) -> bool {
    last_part(layer) == "gate_proj" && ["attn", "attention"].iter().any(|end| layer_of(layer).ends_with(end))
}

/// Returns a name shared by all weights that an engine fuses with `key`. They must all get the same format.
pub(crate) fn fused_group(key: &str) -> Option<String> {
    let layer = layer_of(key);
    match expert_stack_of(key) {
        Some(stacked) => Some(stacked.to_owned()),
        None => Some(sibling(layer, &group_of(layer)?.members.join("+"))),
    }
}

/// Whether an engine appends the rows of another layer to those of the weight `key`.
pub(crate) fn is_followed_when_fused(key: &str) -> bool {
    let layer = layer_of(key);
    group_of(layer).is_some_and(|group| group.members.last() != Some(&last_part(layer)))
}

/// Returns a name shared by all weights that some engine gives the same tensor scale as `key`.
pub(crate) fn scale_group(key: &str) -> Option<String> {
    let layer = layer_of(key);
    let may_join = BESIDE_ATTENTION.contains(&last_part(layer)) || is_attention_gate(layer);
    Some(sibling(layer, &group_of(layer).or(may_join.then_some(&ATTENTION))?.members.join("+")))
}

/// The names that engines give to the matrix that `layer` becomes a part of.
pub(super) fn fused_names(layer: &str) -> impl Iterator<Item = String> {
    group_of(layer).into_iter().flat_map(|group| group.names).map(|name| sibling(layer, name))
}

pub(super) fn is_fused_name(word: &str) -> bool {
    GROUPS.iter().any(|group| group.names.contains(&word))
}

/// The experts that `key` belongs to: `mlp.experts` for `mlp.experts.3.w1.weight` and for `mlp.experts.down_proj`.
pub(crate) fn expert_stack_of(key: &str) -> Option<&str> {
    let is_stacked = || last_part(layer_of(key)) == "experts" && !key.ends_with("bias");
    let of_granite = || granite_stack(key).map(|(module, _)| module);
    split_expert(key).map(|(stacked, _)| stacked).or_else(|| is_stacked().then(|| layer_of(key))).or_else(of_granite)
}

/// Whether `key` belongs to a single expert, as `mlp.experts.3.w1.weight` does.
pub(crate) fn is_one_expert(key: &str) -> bool {
    split_expert(key).is_some()
}

/// Granite's names for its stacked experts, and the usual ones.
pub(super) const GRANITE_STACKS: [(&str, &str); 2] =
    [(".input_linear.weight", "gate_up_proj"), (".output_linear.weight", "down_proj")];

/// If `key` is one of Granite's stacks, returns its module and its usual name.
fn granite_stack(key: &str) -> Option<(&str, &'static str)> {
    let split = |&(ending, usual)| Some((key.strip_suffix::<&str>(ending).filter(|it| it.ends_with("moe"))?, usual));
    GRANITE_STACKS.iter().find_map(split)
}

/// Returns the name that engines give to the tensor `key`. It differs only for Granite's stacked experts.
pub(super) fn usual_name(key: &str) -> Cow<'_, str> {
    granite_stack(key).map_or(key.into(), |(module, name)| format!("{module}.experts.{name}").into())
}

/// Splits a name around the expert's number: `mlp.experts.3.w1` gives `mlp.experts` and `w1`.
pub(super) fn split_expert(name: &str) -> Option<(&str, &str)> {
    name.match_indices("experts.").find_map(|(start, found)| {
        let (stacked, after) = (&name[..start + found.len() - 1], &name[start + found.len()..]);
        let (number, rest) = after.split_once('.')?;
        let is_number = !number.is_empty() && number.bytes().all(|byte| byte.is_ascii_digit());
        (is_number && (start == 0 || name[..start].ends_with('.'))).then_some((stacked, rest))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn experts_are_fused_together_and_scaled_separately() {
        assert_eq!(fused_group("a.experts.12.w2.weight").as_deref(), Some("a.experts"));
        assert_eq!(fused_group("a.experts.down_proj").as_deref(), Some("a.experts"));
        assert_eq!(fused_group("a.shared_experts.0.w2.weight"), None);
        assert_eq!(scale_group("a.experts.12.w3.weight").as_deref(), Some("a.experts.12.w1+w3"));
    }

    #[test]
    fn a_gate_in_an_attention_shares_its_scale_and_nothing_else() {
        assert_eq!(scale_group("self_attn.gate_proj.weight"), scale_group("self_attn.q_proj.weight"));
        assert_eq!(fused_group("self_attn.gate_proj.weight"), None);
        assert_eq!(scale_group("mlp.gate_proj.weight"), scale_group("mlp.up_proj.weight"));
    }
}
