//! The files that a conversion writes anew in a Hugging Face folder: shards, their index, and the configs.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::json;

use super::checkpoint::Checkpoint;
use super::config::{CONFIG, MODELOPT_CONFIG};
use super::shards::split_series;
use crate::Dialect;
use crate::dialect::modelopt_file;
use crate::error::{Result, bail, error};
use crate::plan::Plan;
use crate::table::TensorInfo;

const INDEX: &str = "model.safetensors.index.json";
const ONLY_SHARD: &str = "model.safetensors";
const SHARD_BYTES: usize = 5_000_000_000;

/// Whether a conversion writes a file of this name, in some dialect or at some size.
pub(super) fn is_written_name(name: &str) -> bool {
    [CONFIG, MODELOPT_CONFIG, INDEX, ONLY_SHARD].contains(&name)
        || split_series(name).is_some_and(|(stem, ..)| stem == "model")
}

/// A safetensors file to write, and its tensors.
pub(super) type Shard<'a> = (String, Vec<&'a TensorInfo>);

/// Splits tensors into shards of a few gigabytes.
pub(super) fn shards<'a>(tensors: impl Iterator<Item = &'a TensorInfo>) -> Vec<Shard<'a>> {
    // Sorted by name, a layer's scales lie in the same shard as its weight.
    let mut tensors: Vec<_> = tensors.collect();
    tensors.sort_by_key(|info| info.name());
    let (mut shards, mut filled) = (vec![Vec::new()], 0);
    for layer in tensors.chunk_by(|a, b| crate::dialect::layer_of(a.name()) == crate::dialect::layer_of(b.name())) {
        let bytes: usize = layer.iter().map(|info| info.byte_len()).sum();
        if filled > 0 && filled + bytes > SHARD_BYTES {
            shards.push(Vec::new());
            filled = 0;
        }
        shards.last_mut().into_iter().for_each(|shard| shard.extend(layer));
        filled += bytes;
    }
    let name = |number: usize, count: usize| match count {
        1 => ONLY_SHARD.to_owned(),
        _ => format!("model-{number:05}-of-{count:05}.safetensors"),
    };
    let count = shards.len();
    (1..).zip(shards).map(|(number, tensors)| (name(number, count), tensors)).collect()
}

/// A file to write, and its text.
pub(super) type TextFile = (&'static str, String);

pub(super) fn index(shards: &[Shard], total_size: u64) -> Result<TextFile> {
    #[derive(Serialize)]
    struct Index<'a> {
        metadata: serde_json::Value,
        weight_map: BTreeMap<&'a str, &'a str>,
    }
    let places = shards.iter().flat_map(|(file, tensors)| tensors.iter().map(move |info| (info.name(), file.as_str())));
    let index = Index { metadata: json!({"total_size": total_size}), weight_map: places.collect() };
    Ok((INDEX, serde_json::to_string_pretty(&index).map_err(|cause| error!(Internal, "{cause}"))? + "\n"))
}

pub(super) fn configs(input: &Checkpoint, plan: &Plan) -> Result<Vec<TextFile>> {
    let report = plan.report();
    let Some(config) = &input.config else {
        bail!(
            InvalidFile,
            "{}: there is no config.json, which the {} dialect's folder needs; for the weights alone, name a .safetensors output",
            input.folder.display(),
            report.dialect
        );
    };
    if let (None, Some(key)) = (&report.config, &plan.needs_source_config) {
        bail!(
            Unsupported,
            "'{key}' would stay quantized, and a folder's config cannot describe a partly dequantized model; \
             drop include and exclude, or name a .safetensors output"
        );
    }
    let mut files = vec![(CONFIG, config.with(report.config.as_ref())?)];
    if let Some(quantization) = report.config.as_ref().filter(|_| report.dialect == Dialect::Modelopt) {
        files.push((MODELOPT_CONFIG, format!("{:#}\n", modelopt_file(quantization))));
    }
    Ok(files)
}
