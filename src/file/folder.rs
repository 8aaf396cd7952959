//! The files that a conversion generates in a Hugging Face folder: shards, their index, and the configs.

use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use serde_json::json;

use super::checkpoint::Checkpoint;
use super::config::{CONFIG, MODELOPT_CONFIG};
use super::shards::split_series;
use crate::model::dialect::{Dialect, layer_of, modelopt_file};
use crate::plan::Plan;
use crate::support::error::{Result, bail};
use crate::table::TensorInfo;

/// The names that transformers and diffusers look for, without an extension.
const TRANSFORMERS_STEM: &str = "model";
const DIFFUSERS_STEM: &str = "diffusion_pytorch_model";
const SHARD_BYTES: usize = 5_000_000_000;
/// The maximum tensors per shard, which keeps the header well under the size that readers accept.
const SHARD_TENSORS: usize = 200_000;

/// Returns how the names of the output's shards and index start.
pub(super) fn stem(input: &Checkpoint) -> &'static str {
    let is_named_so = |path: &Path| path.file_name().is_some_and(|it| it.to_string_lossy().starts_with(DIFFUSERS_STEM));
    if input.is_saved_modules && input.weight_files().any(is_named_so) { DIFFUSERS_STEM } else { TRANSFORMERS_STEM }
}

pub(super) fn index_name(input: &Checkpoint) -> String {
    format!("{}.safetensors.index.json", stem(input))
}

/// Whether a conversion of `input` writes a file of this name, in some dialect or at some size.
pub(super) fn is_written_name(input: &Checkpoint, name: &str) -> bool {
    [CONFIG, MODELOPT_CONFIG, &index_name(input)].contains(&name)
        || name.strip_suffix(".safetensors") == Some(stem(input))
        || split_series(name).is_some_and(|(theirs, ..)| theirs == stem(input))
}

/// Splits tensors into shards of a few gigabytes, at layer boundaries. Returns each shard's name and tensor indices.
pub(super) fn shards<'a>(stem: &str, tensors: impl Iterator<Item = &'a TensorInfo>) -> Vec<(String, Range<usize>)> {
    let tensors: Vec<_> = tensors.collect();
    let (mut shards, mut last, mut filled) = (Vec::new(), 0..0, 0);
    for layer in tensors.chunk_by(|a, b| layer_of(a.name()) == layer_of(b.name())) {
        let bytes: usize = layer.iter().map(|info| info.byte_len()).sum();
        if (filled > 0 && filled + bytes > SHARD_BYTES) || last.len() >= SHARD_TENSORS {
            shards.push(last.clone());
            (last.start, filled) = (last.end, 0);
        }
        (last.end, filled) = (last.end + layer.len(), filled + bytes);
    }
    shards.push(last);
    let name = |number: usize, count: usize| match count {
        1 => format!("{stem}.safetensors"),
        _ => format!("{stem}-{number:05}-of-{count:05}.safetensors"),
    };
    let count = shards.len();
    (1..).zip(shards).map(|(number, places)| (name(number, count), places)).collect()
}

/// Streams the index from pairs of tensor name and shard name.
pub(super) fn write_index<'a>(
    out: &mut dyn Write,
    weight_map: impl Iterator<Item = (&'a str, &'a str)>,
    total_size: u64,
) -> io::Result<()> {
    write!(out, "{{\n  \"metadata\": {{\n    \"total_size\": {total_size}\n  }},\n  \"weight_map\": {{")?;
    for (number, (tensor, shard)) in weight_map.enumerate() {
        write!(out, "{}\n    {}: {}", if number == 0 { "" } else { "," }, json!(tensor), json!(shard))?;
    }
    writeln!(out, "\n  }}\n}}")
}

/// Returns the file name and text of each config.
pub(super) fn configs(input: &Checkpoint, plan: &Plan) -> Result<Vec<(&'static str, String)>> {
    let report = plan.report();
    let Some(config) = &input.config else {
        bail!(
            InvalidFile,
            "{}: there is no config.json, which a {} folder needs. To convert only the weights, name a \
                 .safetensors output",
            input.folder.display(),
            report.dialect
        );
    };
    if let (None, Some(key)) = (&report.config, &plan.needs_source_config) {
        if input.is_saved_modules {
            bail!(
                Unsupported,
                "'{key}' would remain quantized, in a layout that no engine loads from a folder. To decode the whole \
                 model, set the format to bf16 with no include or exclude. For ComfyUI, name a .safetensors output"
            );
        }
        bail!(
            Unsupported,
            "'{key}' would remain quantized, and a folder's config cannot describe a partly dequantized \
                 model. Remove include and exclude, or name a .safetensors output"
        );
    }
    let mut files = vec![(CONFIG, config.with(report.config.as_ref(), plan.dtype))];
    if let Some(quantization) = report.config.as_ref().filter(|_| report.dialect == Dialect::Modelopt) {
        files.push((MODELOPT_CONFIG, format!("{:#}\n", modelopt_file(quantization))));
    }
    Ok(files)
}
