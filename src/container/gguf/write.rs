//! Writes a header.

use foldhash::HashMap;

use super::{MAGIC, PLAIN_TYPES, Pairs};
use crate::format::BlockSize;
use crate::support::error::{Result, bail, error};
use crate::support::text::MAX_JSON_BYTES;
use crate::table::TensorInfo;

const VERSION: u32 = 3;
/// The version of ggml's block layouts.
const QUANTIZATION_VERSION: u32 = 2;
/// The longest tensor name that any loader accepts.
const MAX_NAME_BYTES: usize = 127;
/// Maps the name of a file's most common type to llama.cpp's `general.file_type`. A K-quant counts as its smallest mix.
#[rustfmt::skip]
const FILE_TYPES: [(&str, u32); 16] = [
    ("f32", 0), ("f16", 1), ("bf16", 32), ("q4_0", 2), ("q4_1", 3), ("q5_0", 8), ("q5_1", 9), ("q8_0", 7),
    ("q2_k", 21), ("q3_k", 11), ("q4_k", 14), ("q5_k", 16), ("q6_k", 18), ("iq4_nl", 25), ("iq4_xs", 30), ("mxfp4", 38),
];

/// A tensor, and the type of its blocks if it has any.
pub(crate) type Description<'a> = (&'a TensorInfo, Option<BlockSize>);

/// Returns the header, without padding. The tensors must follow in the given order, each padded to the alignment. The
/// default `file_type` is that of the most common type.
pub(crate) fn header(tensors: &[Description], mut pairs: Pairs, file_type: Option<u32>) -> Result<Vec<u8>> {
    let (mut listed, mut offset, mut values_by_type) = (Vec::new(), 0u64, HashMap::<String, usize>::default());
    for &(info, blocks) in tensors {
        let (number, shape) = type_and_shape(info, blocks).map_err(|failure| failure.in_tensor(info.name()))?;
        let name = blocks.map_or_else(|| info.dtype().to_string().to_lowercase(), |size| size.name.to_owned());
        *values_by_type.entry(name).or_default() += shape.iter().product::<usize>();
        push_text(&mut listed, info.name());
        listed.extend((shape.len() as u32).to_le_bytes());
        listed.extend(shape.iter().rev().flat_map(|&size| (size as u64).to_le_bytes()));
        listed.extend(number.to_le_bytes());
        listed.extend(offset.to_le_bytes());
        offset += (info.byte_len() as u64).next_multiple_of(pairs.alignment());
    }
    pairs.set_count(super::QUANTIZATION_VERSION, QUANTIZATION_VERSION);
    let most_common = values_by_type.iter().max_by_key(|&(name, values)| (values, name));
    let of_most_common = FILE_TYPES.iter().find(|(name, _)| most_common.is_some_and(|it| it.0 == name));
    if let Some(file_type) = file_type.or(of_most_common.map(|it| it.1)) {
        pairs.set_count("general.file_type", file_type);
    }

    let mut bytes = [*MAGIC, VERSION.to_le_bytes()].concat();
    bytes.extend([tensors.len(), pairs.0.len()].into_iter().flat_map(|count| (count as u64).to_le_bytes()));
    for (key, value) in &pairs.0 {
        push_text(&mut bytes, key);
        bytes.extend(value);
    }
    bytes.append(&mut listed);
    if bytes.len() > MAX_JSON_BYTES {
        bail!(Unsupported, "the output's header would exceed the limit of {MAX_JSON_BYTES} bytes");
    }
    Ok(bytes)
}

fn type_and_shape(info: &TensorInfo, blocks: Option<BlockSize>) -> Result<(u32, Vec<usize>)> {
    if info.name().len() > MAX_NAME_BYTES {
        bail!(Unsupported, "the name is longer than GGUF's limit of {MAX_NAME_BYTES} bytes");
    }
    // Scalars are stored with shape [1], because ComfyUI-GGUF fails on 0-d tensors and torch accepts either shape.
    let mut shape = if info.shape().is_empty() { vec![1] } else { info.shape().to_vec() };
    if let (Some(size), Some(width)) = (blocks, shape.last_mut()) {
        *width = *width / size.bytes * size.values;
        return Ok((size.number, shape));
    }
    let plain = PLAIN_TYPES.iter().find(|&&(_, dtype)| dtype == info.dtype()).ok_or_else(|| {
        error!(Unsupported, "GGUF cannot store {} tensors. List the tensor under \"drop\" in a recipe", info.dtype())
    })?;
    Ok((plain.0, shape))
}

fn push_text(bytes: &mut Vec<u8>, text: &str) {
    bytes.extend((text.len() as u64).to_le_bytes());
    bytes.extend(text.as_bytes());
}
