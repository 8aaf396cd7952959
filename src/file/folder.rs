//! The files beside the weights in a Hugging Face folder: config, tokenizer and index.

use std::path::PathBuf;

use serde_json::{Map, Value, json};

use super::checkpoint::Checkpoint;
use super::shards::list;
use crate::Dialect;
use crate::dialect::modelopt_file;
use crate::error::{Result, bail};
use crate::report::Report;
use crate::table::TensorInfo;

pub(super) const INDEX: &str = "model.safetensors.index.json";
const SHARD_BYTES: usize = 5_000_000_000;

/// The endings of weights in any framework's format, and of what we write anew.
const NOT_COPIED: [&str; 14] = [
    ".safetensors",
    ".index.json",
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".gguf",
    ".h5",
    ".msgpack",
    ".onnx",
    ".ot",
    ".tflite",
    "hf_quant_config.json",
    "recipe.yaml",
];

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
        1 => "model.safetensors".to_owned(),
        _ => format!("model-{number:05}-of-{count:05}.safetensors"),
    };
    let count = shards.len();
    (1..).zip(shards).map(|(number, tensors)| (name(number, count), tensors)).collect()
}

pub(super) enum Contents {
    Json(Value),
    CopyOf(PathBuf),
}

/// The other files of the output folder, by name.
pub(super) fn side_files(
    input: &Checkpoint,
    report: &Report,
    shards: &[Shard],
    stays_quantized: Option<&str>,
) -> Result<Vec<(String, Contents)>> {
    let Some(Value::Object(mut config)) = input.json("config.json")? else {
        bail!(
            InvalidFile,
            "{}: there is no config.json, which the {} dialect's folder needs; for the weights alone, name a .safetensors output",
            input.folder.display(),
            report.dialect
        );
    };
    match (&report.config, stays_quantized) {
        (Some(quantization), _) => drop(config.insert("quantization_config".to_owned(), quantization.clone())),
        (None, Some(key)) => bail!(
            Unsupported,
            "'{key}' would stay quantized, and a folder's config cannot describe a partly dequantized model; \
             drop include and exclude, or name a .safetensors output"
        ),
        (None, None) => drop(config.shift_remove("quantization_config")),
    }
    let places =
        shards.iter().flat_map(|(file, tensors)| tensors.iter().map(move |info| (info.name().to_owned(), json!(file))));
    let index = json!({"metadata": {"total_size": report.bytes_after}, "weight_map": places.collect::<Map<_, _>>()});

    let mut files =
        vec![("config.json".to_owned(), Contents::Json(config.into())), (INDEX.to_owned(), Contents::Json(index))];
    if let Some(quantization) = report.config.as_ref().filter(|_| report.dialect == Dialect::Modelopt) {
        files.push(("hf_quant_config.json".to_owned(), Contents::Json(modelopt_file(quantization))));
    }
    for name in list(&input.folder)? {
        let path = input.folder.join(&name);
        if path.is_file() && name != "config.json" && !NOT_COPIED.iter().any(|end| name.ends_with(end)) {
            files.push((name, Contents::CopyOf(path)));
        }
    }
    Ok(files)
}
