//! The `quantization_config` of the engine dialects, as we write it.

use serde_json::{Value, json};

use super::{Dialect, LayerNames, gpt_oss, patterns};
use crate::format::{Format, IntGroups};

/// ModelOpt's `quant_algo` for each format. A format's first entry is the one written, unless the model is calibrated.
pub(super) const ALGORITHMS: [(Format, &str); 11] = [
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

/// Returns compressed-tensors' name for a format, its `weights`, and its uncalibrated `input_activations`. Without
/// calibration, activations are either scaled at run time or not quantized.
fn scheme(format: Format) -> (&'static str, Value, Value) {
    let arguments = |strategy: &str, dynamic: bool, extra: Value| {
        let kind = if matches!(format, Format::Int8 | Format::W4a16) { "int" } else { "float" };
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
        Format::W4a16 => {
            ("pack-quantized", arguments("group", false, json!({"group_size": IntGroups::WRITTEN.0})), Value::Null)
        }
        Format::Fp8 => ("float-quantized", arguments("tensor", false, Value::Null), Value::Null),
        // No serving engine's dialect has the remaining formats.
        _ => ("", Value::Null, Value::Null),
    }
}

pub(super) fn weights(format: Format) -> Value {
    scheme(format).1
}

/// What a config says of the layers in one format.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Declared {
    pub dialect: Dialect,
    pub format: Format,
    /// Whether each layer has a calibrated input scale.
    pub needs_input_scale: bool,
}

impl Declared {
    /// Returns the `input_activations`, which are null for a weight-only config.
    pub(super) fn activations(self) -> Value {
        let mut like_the_weights = weights(self.format);
        match (self.dialect, self.format) {
            (Dialect::CompressedTensors, Format::Nvfp4) if self.needs_input_scale => {
                // Block scales are computed at run time, relative to the calibrated tensor scale.
                like_the_weights["dynamic"] = "local".into();
                like_the_weights
            }
            _ if self.needs_input_scale => like_the_weights,
            (Dialect::Modelopt, Format::Fp8Block | Format::Int8) => Value::Null,
            _ => scheme(self.format).2,
        }
    }

    pub(super) fn algorithm(self) -> Option<&'static str> {
        match self.format {
            Format::Nvfp4 if self.needs_input_scale => Some("NVFP4"),
            format => ALGORITHMS.iter().find(|&&(known, _)| known == format).map(|&(_, name)| name),
        }
    }

    fn group(self, targets: &[impl serde::Serialize]) -> Value {
        json!({"targets": targets, "weights": weights(self.format), "input_activations": self.activations()})
    }

    /// The whole config, in which quantized layers have this format unless `others` name them. Only compressed-tensors
    /// has `others`. `cache_scheme` is the `kv_cache_scheme`.
    pub fn config(self, names: &LayerNames, others: &[(Self, LayerNames)], cache_scheme: Option<Value>) -> Value {
        if self.dialect == Dialect::GptOss {
            return gpt_oss::config();
        }
        let group = self.group(&["Linear"]);
        let mut config = if self.dialect == Dialect::Modelopt {
            let producer = json!({"name": "modelopt", "version": concat!("loadquant-", env!("CARGO_PKG_VERSION"))});
            json!({
                "quant_method": "modelopt", "quant_algo": self.algorithm(), "producer": producer,
                "ignore": patterns::excluded_modules(names), "config_groups": {"group_0": group},
            })
        } else {
            json!({
                "quant_method": "compressed-tensors", "format": scheme(self.format).0, "quantization_status": "compressed",
                "ignore": patterns::ignore(names), "config_groups": {"group_0": group},
            })
        };
        for (number, (other, names)) in (1..).zip(others) {
            let mut group = other.group(&patterns::targets(names));
            group["format"] = scheme(other.format).0.into();
            config["config_groups"][format!("group_{number}")] = group;
        }
        if !others.is_empty() {
            config["config_groups"]["group_0"]["format"] = scheme(self.format).0.into();
            config["format"] = "mixed-precision".into();
        }
        if let Some(scheme) = cache_scheme {
            config["kv_cache_scheme"] = scheme;
        }
        config
    }
}

/// The `hf_quant_config.json` that goes with a ModelOpt config. vLLM needs all four inner keys.
pub(crate) fn modelopt_file(config: &Value) -> Value {
    let cache_algorithm = config.get("kv_cache_scheme").map(|_| "FP8");
    let quantization = json!({
        "quant_algo": config["quant_algo"], "kv_cache_quant_algo": cache_algorithm,
        "group_size": config["config_groups"]["group_0"]["weights"]["group_size"], "exclude_modules": config["ignore"],
    });
    json!({"producer": config["producer"], "quantization": quantization})
}
