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

    /// Whether this config describes all its quantized layers exactly as one of `declared` would.
    pub fn is(self, declared: &[Declared]) -> bool {
        declared.iter().all(|&it| self.agrees_with(it))
            && (self.dialect() == Some(Dialect::Modelopt)
                || self.groups().all(|group| declared.iter().any(|&it| is_group_of(group, it))))
    }

    /// Whether this config describes its layers in the format of `declared` exactly as that would.
    pub fn agrees_with(self, declared: Declared) -> bool {
        match self.dialect().filter(|&theirs| theirs == declared.dialect) {
            Some(Dialect::Modelopt) => {
                self.0["quant_algo"].as_str().zip(declared.algorithm()).is_some_and(|(a, b)| a.eq_ignore_ascii_case(b))
            }
            Some(_) => {
                let of_this_width = || self.groups().filter(|it| it["weights"]["num_bits"] == declared.format.bits());
                (self.groups().next().is_none() || of_this_width().next().is_some())
                    && of_this_width().all(|group| is_group_of(group, declared))
            }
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

    /// Whether some layers are symmetric INT4 packed into words, and none is packed at another bit width. The shapes
    /// do not tell the bit widths apart.
    fn packs_only_int4(self) -> bool {
        let is_packed = |group: &&Value| match group["format"].as_str().or(self.0["format"].as_str()) {
            Some("mixed-precision") => group["weights"]["type"] == "int",
            format => format == Some("pack-quantized"),
        };
        let packed = || self.groups().filter(is_packed).map(|group| &group["weights"]);
        packed().all(|weights| weights["num_bits"] == 4 && weights["type"] == "int")
            && packed().any(|weights| weights["symmetric"] == true)
    }

    fn groups(self) -> impl Iterator<Item = &'a Value> {
        self.0["config_groups"].as_object().into_iter().flat_map(|groups| groups.values())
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
                let is_ours =
                    |group: &Value| keys.iter().all(|key| ours[key].is_null() || ours[key] == group["weights"][key]);
                let is_declared = match format {
                    Format::W4a16 => self.packs_only_int4(),
                    _ => self.groups().any(is_ours),
                };
                if is_declared {
                    layouts.push((Dialect::CompressedTensors, format));
                }
            }
        }
        layouts
    }
}

fn is_group_of(group: &Value, declared: Declared) -> bool {
    let is_similar = |ours: &Value, theirs: &Value| {
        let keys = ["num_bits", "type", "strategy", "dynamic", "group_size"];
        keys.iter().all(|&key| ours[key] == theirs[key] || (key == "group_size" && ours[key].is_null()))
    };
    let ours = weights(declared.format);
    is_similar(&ours, &group["weights"])
        && group["weights"]["symmetric"] != false
        && is_similar(&declared.activations(), &group["input_activations"])
        && group["output_activations"].is_null()
}
