//! Restores the shapes that ggml's own writers lose.
//!
//! ggml does not store leading dimensions of size 1. It also has at most four dimensions, so stable-diffusion.cpp
//! merges the first two of five. The bytes are unchanged, but PyTorch's loaders reject such shapes.

use globset::{Glob, GlobMatcher};
use safetensors::Dtype;

use crate::container::gguf::{Header, Stored};
use crate::engine::comfyui::Models;
use crate::support::error::Result;
use crate::table::{Names, Table, Tensor, TensorInfo};

/// The tensors whose first dimension is 1 and that have no bias to reveal it. Each row has a model family from
/// ComfyUI's catalogue, a name pattern, and the number of dimensions. test_shapes_from_gguf.py checks this list against
/// every model.
const LEADING_ONES: &[(&str, &str, usize)] = &[
    ("ACEStep15", "{null_condition_emb,*.scale_shift_table,*.special_token,*.special_tokens}", 3),
    ("AuraFlow", "{positional_encoding,register_tokens}", 3),
    ("CogVideoX_T2V", "patch_embed.pos_embedding", 3),
    ("DepthAnything3", "backbone.embeddings.{position_embeddings,cls_token,camera_token}", 3),
    ("HunyuanDiT", "style_embedder.weight", 2),
    ("JoyImage", "*.modulate_table", 3),
    ("Krea2", "txtfusion.projector.weight", 2),
    ("Lumina2", "*_pad_token", 2),
    ("PiD", "*y_pos_embedding", 3),
    ("PixelDiTT2I", "*y_pos_embedding", 3),
    ("RT_DETR_v4", "decoder.{anchors,valid_mask}", 3),
    ("SAM3", "*{trunk.pos_embed,no_mem_embed,no_mem_pos_enc}", 3),
    ("SAM3", "*{_token,_embed,point_embeddings.?}.weight", 2),
    ("SAM3", "*.{no_obj_embed_spatial,no_obj_ptr}", 2),
    ("SAM3", "*mask_downsample.weight", 4),
    ("SD3", "pos_embed", 3),
    ("Stable_Cascade_C", "*.channelwise.?.{gamma,beta}", 4),
    ("TripoSplat", "shift_table", 3),
    ("TripoSplat", "*.shift_table", 2),
    ("WAN21_T2V", "{*.modulation,img_emb.emb_pos}", 3),
    ("WAN21_T2V", "{casual_audio_encoder.weights,*.padding_tokens,motion_encoder.enc.net_app.convs.*.bias}", 4),
];

pub(super) fn restore(header: &mut Header) -> Result<()> {
    let stored = table_of(header.tensors.iter().map(|tensor| (tensor.info.name(), value_shape(tensor).to_vec())))?;
    // ComfyUI detects some models by these shapes, so restore what the biases reveal before detecting.
    let by_bias = |info: &TensorInfo| shape_by_bias(&stored, info).unwrap_or_else(|| info.shape().to_vec());
    let table = table_of(stored.infos().map(|info| (info.name(), by_bias(info))))?;
    let models = Models::find(&Names::new(&table, std::iter::empty()));
    let (prefix, family) = match models.diffusion_model() {
        Some(model) => model,
        // llama.cpp expects the shapes that its own files have.
        None if header.pairs.has_general_keys() => return Ok(()),
        None => ("", ""),
    };
    // A name that occurs twice is reported later.
    if table.len() != header.tensors.len() {
        return Ok(());
    }
    let patterns = leading_ones(family);
    for (tensor, info) in header.tensors.iter_mut().zip(table.infos()) {
        let listed = info.name().strip_prefix(prefix).and_then(|name| with_listed_ones(&patterns, name, info.shape()));
        reshape(tensor, listed.unwrap_or_else(|| info.shape().to_vec()))?;
    }
    Ok(())
}

fn value_shape(tensor: &Stored) -> &[usize] {
    tensor.blocks.as_ref().map_or(tensor.info.shape(), |(_, shape)| shape)
}

fn table_of<'a>(shapes: impl Iterator<Item = (&'a str, Vec<usize>)>) -> Result<Table<'static>> {
    let mut table = Table::new();
    for (name, shape) in shapes {
        table.replace(Tensor::described(TensorInfo::new(name, Dtype::U8, shape)?));
    }
    Ok(table)
}

fn leading_ones(family: &str) -> Vec<(GlobMatcher, usize)> {
    let compile = |pattern| Glob::new(pattern).expect("the built-in pattern is valid").compile_matcher();
    let listed = LEADING_ONES.iter().filter(|&&(name, ..)| name == family);
    listed.map(|&(_, pattern, dimensions)| (compile(pattern), dimensions)).collect()
}

fn with_listed_ones(patterns: &[(GlobMatcher, usize)], name: &str, shape: &[usize]) -> Option<Vec<usize>> {
    let (_, dimensions) = patterns.iter().find(|(pattern, _)| pattern.is_match(name))?;
    (shape.len() < *dimensions).then(|| [&vec![1; dimensions - shape.len()], shape].concat())
}

/// Restores a weight's shape from its bias, whose length equals the weight's first dimension.
fn shape_by_bias(table: &Table, weight: &TensorInfo) -> Option<Vec<usize>> {
    let bias = table.info(&format!("{}.bias", weight.name().strip_suffix(".weight")?))?;
    let &[outputs] = bias.shape() else { return None };
    match *weight.shape() {
        // A transposed convolution has that size second.
        [_, second, _, _] if outputs == second => None,
        [merged, depth, height, width] if merged > outputs && merged.is_multiple_of(outputs) => {
            Some(vec![outputs, merged / outputs, depth, height, width])
        }
        [_, 1, width] if width > 1 => None,
        [inputs] | [inputs, _] | [inputs, _, _] if outputs == 1 && inputs > 1 => Some([&[1], weight.shape()].concat()),
        _ => None,
    }
}

/// Sets the shape of `tensor` to `new`, which has the same last dimension as the old shape.
fn reshape(tensor: &mut Stored, mut new: Vec<usize>) -> Result<()> {
    let (stored, old) = (tensor.info.shape(), value_shape(tensor));
    // Skip a tensor that ComfyUI-GGUF's converter has reshaped to a different row length.
    let has_old_rows = stored.split_last().zip(old.split_last()).is_some_and(|((_, rows), (_, old))| rows == old);
    if let (true, Some(&width)) = (has_old_rows && old != new, stored.last()) {
        if let Some((_, shape)) = &mut tensor.blocks {
            shape.clone_from(&new);
        }
        new.pop();
        new.push(width);
        tensor.info = TensorInfo::new(tensor.info.name(), tensor.info.dtype(), new)?;
    }
    Ok(())
}
