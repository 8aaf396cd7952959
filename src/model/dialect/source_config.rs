//! The `quantization_config` that a source comes with, whoever wrote it.

use serde_json::{Value, json};

use super::Dialect;
use super::engine_config::{ALGORITHMS, Declared, weights};
use crate::format::Format;

#[derive(Clone, Copy)]
pub(crate) struct SourceConfig<'a>(&'a Value);

impl<'a> SourceConfig<'a> {
    /// Finds the quantization config in a whole `config.json`, in an `hf_quant_config.json`, or given directly.
    pub fn of(given: &'a Value) -> Option<Self> {
        let places =
            [&given["quantization_config"], &given["text_config"]["quantization_config"], &given["quantization"]];
        let says_something = |config: &&Value| {
            let keys = ["quant_method", "quant_algo", "config_groups", "kv_cache_scheme", "kv_cache_quant_algo"];
            keys.iter().chain(&["weight_block_size"]).any(|&key| !config[key].is_null())
        };
        places.into_iter().chain([given]).find(says_something).map(Self)
    }

    /// Returns the quantization method's name, truncated for use in a message.
    pub fn method(self) -> Option<String> {
        let name = ["quant_method", "quant_algo"].iter().find_map(|&key| self.0[key].as_str())?;
        Some(name.chars().take(80).collect())
    }

    pub fn block_size(self) -> Option<&'a Value> {
        self.0.get("weight_block_size").filter(|size| !size.is_null())
    }

    fn dialect(self) -> Option<Dialect> {
        match self.0["quant_method"].as_str() {
            Some("compressed-tensors") => Some(Dialect::CompressedTensors),
            Some("modelopt") => Some(Dialect::Modelopt),
            _ => ["quant_algo", "kv_cache_quant_algo"]
                .iter()
                .any(|&key| self.0[key].is_string())
                .then_some(Dialect::Modelopt),
        }
    }

    fn has(self, key: &str) -> bool {
        !self.0[key].is_null() && self.0[key] != json!({})
    }

    /// Whether this config describes its quantized layers exactly as `declared` would.
    pub fn is(self, declared: Declared) -> bool {
        let Declared { dialect, format, .. } = declared;
        let is_similar = |ours: &Value, theirs: &Value| {
            let keys = ["num_bits", "type", "strategy", "dynamic", "group_size"];
            keys.iter().all(|&key| ours[key] == theirs[key] || (key == "group_size" && ours[key].is_null()))
        };
        let is_ours = |group: &Value| {
            is_similar(&weights(format), &group["weights"])
                && is_similar(&declared.activations(), &group["input_activations"])
                && group["output_activations"].is_null()
        };
        match self.dialect().filter(|&theirs| theirs == dialect) {
            Some(Dialect::Modelopt) => {
                self.0["quant_algo"].as_str().zip(declared.algorithm()).is_some_and(|(a, b)| a.eq_ignore_ascii_case(b))
            }
            Some(_) => self.0["config_groups"].as_object().is_none_or(|groups| groups.values().all(is_ours)),
            None => false,
        }
    }

    /// Describes anything that this config declares and no decoded layer accounts for, which a new config would lose.
    pub fn unexplained(self, has_decoded_layers: bool) -> Option<String> {
        let is_about_weights = self.has("config_groups") || self.has("quant_algo") || self.dialect().is_none();
        if self.has("transform_config") {
            Some("transforms that its engine applies at run time".to_owned())
        } else {
            self.method()
                .filter(|_| is_about_weights && !has_decoded_layers)
                .map(|method| format!("the method '{method}'"))
        }
    }

    pub fn has_cache_scheme(self) -> bool {
        self.has("kv_cache_scheme") || self.has("kv_cache_quant_algo")
    }

    /// Returns the `kv_cache_scheme` if it is valid in `dialect`. The dialects name the cache's scales differently.
    pub fn cache_scheme(self, dialect: Dialect) -> Option<Value> {
        let fp8 = || json!({"dynamic": false, "num_bits": 8, "type": "float"});
        let scheme = &self.0["kv_cache_scheme"];
        match self.dialect().filter(|&theirs| theirs == dialect)? {
            Dialect::Modelopt => {
                let is_fp8 = ["num_bits", "type"].iter().all(|&key| scheme[key] == fp8()[key]);
                (is_fp8 || self.0["kv_cache_quant_algo"] == "FP8").then(fp8)
            }
            _ => self.has("kv_cache_scheme").then(|| scheme.clone()),
        }
    }

    /// Returns the declared layouts that we can decode.
    pub(super) fn layouts(self) -> Vec<(Dialect, Format)> {
        let config = self.0;
        let members = |key: &str| config[key].as_object().into_iter().flat_map(|members| members.values());
        let mut layouts = Vec::new();
        if config["quant_algo"].is_string() {
            let names = || members("quantized_layers").chain([config]).filter_map(|layer| layer["quant_algo"].as_str());
            let declared = ALGORITHMS.iter().filter(|(_, known)| names().any(|name| name.eq_ignore_ascii_case(known)));
            layouts.extend(declared.map(|&(format, _)| (Dialect::Modelopt, format)));
        } else if config["quant_method"] == "compressed-tensors" && !self.has("transform_config") {
            let keys = ["num_bits", "type", "symmetric", "strategy", "group_size", "block_structure"];
            for &format in Dialect::CompressedTensors.formats().iter().chain(&[Format::Fp8]) {
                let ours = weights(format);
                if members("config_groups")
                    .any(|group| keys.iter().all(|key| ours[key].is_null() || ours[key] == group["weights"][key]))
                {
                    layouts.push((Dialect::CompressedTensors, format));
                }
            }
        }
        layouts
    }
}
