//! The `quantization_config` of the engine dialects, written and read.

use serde_json::{Value, json};

use super::Dialect;
use crate::Format;

/// ModelOpt's `quant_algo` for each format. The first of a format is the one that is written:
/// the one that needs no calibrated `input_scale`.
const ALGORITHMS: [(Format, &str); 11] = [
    (Format::Fp8Channel, "FP8_PER_CHANNEL_PER_TOKEN"),
    (Format::Fp8Block, "FP8_PB_WO"),
    (Format::Mxfp8, "MXFP8"),
    (Format::Nvfp4, "W4A16_NVFP4"),
    (Format::Mxfp4, "W4A16_MXFP4"),
    (Format::Int8, "W8A16"),
    (Format::Nvfp4, "NVFP4"),
    (Format::Nvfp4, "NVFP4_AWQ"),
    (Format::Mxfp4, "MXFP4"),
    (Format::Mxfp4, "W4A8_MXFP4_FP8"),
    (Format::Fp8, "FP8"),
];

/// compressed-tensors' name for a format, its `weights` and its `input_activations`. Activations
/// are scaled at run time or not at all, because nothing here is calibrated.
fn scheme(format: Format) -> (&'static str, Value, Value) {
    let arguments = |strategy: &str, dynamic: bool, extra: Value| {
        let kind = if format == Format::Int8 { "int" } else { "float" };
        let mut all = json!({"num_bits": format.bits(), "type": kind, "symmetric": true, "dynamic": dynamic, "strategy": strategy});
        extra.as_object().into_iter().flatten().for_each(|(key, value)| all[key] = value.clone());
        all
    };
    let per_row = |name| (name, arguments("channel", false, Value::Null), arguments("token", true, Value::Null));
    let mx = |dynamic| arguments("group", dynamic, json!({"group_size": 32, "scale_dtype": "torch.uint8"}));
    match format {
        Format::Int8 => per_row("int-quantized"),
        Format::Fp8Channel => per_row("float-quantized"),
        Format::Fp8Block => {
            let weights = arguments("block", false, json!({"block_structure": [128, 128]}));
            ("float-quantized", weights, arguments("group", true, json!({"group_size": 128})))
        }
        Format::Mxfp8 => ("mxfp8-quantized", mx(false), mx(true)),
        Format::Mxfp4 => ("mxfp4-pack-quantized", mx(false), Value::Null),
        Format::Nvfp4 => {
            let blocks = json!({"group_size": 16, "scale_dtype": "torch.float8_e4m3fn"});
            ("nvfp4-pack-quantized", arguments("tensor_group", false, blocks), Value::Null)
        }
        _ => ("float-quantized", arguments("tensor", false, Value::Null), Value::Null),
    }
}

fn algorithm(format: Format) -> Option<&'static str> {
    ALGORITHMS.iter().find(|&&(known, _)| known == format).map(|&(_, name)| name)
}

/// The config of a model whose linear layers are all in `format`, except those in `ignore`.
pub(crate) fn config(dialect: Dialect, format: Format, ignore: &[&str]) -> Value {
    let (name, weights, activations) = scheme(format);
    let mut group = json!({"targets": ["Linear"], "weights": weights, "input_activations": activations});
    if dialect == Dialect::Modelopt {
        if matches!(format, Format::Fp8Block | Format::Int8) {
            group["input_activations"] = Value::Null;
        }
        let producer = json!({"name": "modelopt", "version": concat!("loadquant-", env!("CARGO_PKG_VERSION"))});
        return json!({
            "quant_method": "modelopt", "quant_algo": algorithm(format), "producer": producer,
            "ignore": ignore, "config_groups": {"group_0": group},
        });
    }
    json!({
        "quant_method": "compressed-tensors", "format": name, "quantization_status": "compressed",
        "ignore": ignore, "config_groups": {"group_0": group},
    })
}

/// The `hf_quant_config.json` that goes with a ModelOpt config. vLLM needs all four inner keys.
pub(crate) fn modelopt_file(config: &Value) -> Value {
    let quantization = json!({
        "quant_algo": config["quant_algo"], "kv_cache_quant_algo": null,
        "group_size": config["config_groups"]["group_0"]["weights"]["group_size"], "exclude_modules": config["ignore"],
    });
    json!({"producer": config["producer"], "quantization": quantization})
}

/// The layouts that a config declares and that we read. It may be a whole `config.json`, its
/// `quantization_config`, or an `hf_quant_config.json`.
pub(super) fn layouts(config: &Value) -> Vec<(Dialect, Format)> {
    let config = config.get("quantization_config").or(config.get("quantization")).unwrap_or(config);
    let members = |key: &str| config[key].as_object().into_iter().flat_map(|members| members.values());
    let mut layouts = Vec::new();
    if config["quant_algo"].is_string() {
        let names = || members("quantized_layers").chain([config]).filter_map(|layer| layer["quant_algo"].as_str());
        let declared = ALGORITHMS.iter().filter(|(_, known)| names().any(|name| name.eq_ignore_ascii_case(known)));
        layouts.extend(declared.map(|&(format, _)| (Dialect::Modelopt, format)));
    } else if config["quant_method"] == "compressed-tensors"
        && config["transform_config"].as_object().is_none_or(|t| t.is_empty())
    {
        let keys = ["num_bits", "type", "symmetric", "strategy", "group_size", "block_structure"];
        for &format in Dialect::CompressedTensors.formats().iter().chain(&[Format::Fp8]) {
            let ours = scheme(format).1;
            if members("config_groups")
                .any(|group| keys.iter().all(|key| ours[key].is_null() || ours[key] == group["weights"][key]))
            {
                layouts.push((Dialect::CompressedTensors, format));
            }
        }
    }
    layouts
}
