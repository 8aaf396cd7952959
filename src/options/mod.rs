//! The options of a conversion. Each option has the same name in JSON, in Python and on the command line.

mod budget;
mod engine;
mod module;
mod preset;
mod release;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use crate::format::{self, Format};
use crate::kernels::gpu::Sm;
use crate::model::dialect::Dialect;
use crate::support::error::{Error, Result, error};
use crate::support::memory::Device;
use crate::support::text::{self, named_enum};
pub use budget::Budget;
pub use engine::EngineName;
pub use module::{LayerKind, Module};
pub use preset::Preset;
pub use release::Release;

/// The options of a plan. `None` leaves the choice to the recipe or the machine.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Options {
    /// The program that will load the result. It implies the dialect, the recipe and the loadable formats.
    #[serde(deserialize_with = "auto_or")]
    pub engine: Option<EngineName>,
    /// A built-in recipe's name, a path, or a recipe's JSON. `None` detects the model.
    #[serde(deserialize_with = "auto_or")]
    pub recipe: Option<String>,
    /// The format to write, regardless of the target.
    #[serde(deserialize_with = "auto_or")]
    pub format: Option<Format>,
    /// A format name such as `int4` that only states a bit width. It is rejected once the engine is known, so that the
    /// error can list that engine's formats.
    #[serde(skip)]
    pub(crate) unknown_format: Option<String>,
    /// The GPU that will run the model. `None` probes this machine.
    #[serde(deserialize_with = "auto_or")]
    pub target: Option<Target>,
    /// Where the encoding runs. It never changes the result.
    #[serde(deserialize_with = "auto_or")]
    pub backend: Option<Backend>,
    /// How scales are chosen below 8 bits; by default, by search.
    #[serde(deserialize_with = "auto_or")]
    pub scales: Option<Scales>,
    /// A calibration profile of the model's activations. It enables calibrated rounding and provides FP8's input
    /// scales.
    pub profile: Option<PathBuf>,
    /// Plan a format that needs a profile, although none has been recorded yet. Such a plan cannot run.
    pub profile_pending: bool,
    /// Makes a serving engine quantize the activations of `nvfp4` layers to 4 bits too, with scales from the profile.
    pub quantize_activations: bool,
    /// Whether layers get smoothing factors from the profile, where the engine applies them. By default only
    /// loadquant's own PyTorch modules do, because ComfyUI's LoRA nodes ignore the factors.
    pub smooth: Option<bool>,
    /// The rank of the 16-bit branch of `svdquant`, from 1 to 256; by default 32.
    #[serde(deserialize_with = "auto_or")]
    pub rank: Option<usize>,
    /// The checkpoint layout: how a quantized layer's tensors are named and packed.
    #[serde(deserialize_with = "auto_or")]
    pub dialect: Option<Dialect>,
    /// The device for the results; by default, the device of each source tensor.
    #[serde(deserialize_with = "auto_or")]
    pub device: Option<Device>,
    /// Also convert layers that are quantized already.
    pub requantize: bool,
    /// Quantize a layer even if its error is too large, and warn about it.
    pub allow_inaccurate: bool,
    /// Quantize only as much as is needed to fit this size.
    pub budget: Option<Budget>,
    /// Globs. If there are any, only the recipe's layers that match one are converted.
    #[serde(deserialize_with = "text::one_or_many")]
    pub include: Vec<String>,
    /// Globs for layers that must not be converted.
    #[serde(deserialize_with = "text::one_or_many")]
    pub exclude: Vec<String>,
    /// The number of blocks to leave unchanged at the start of each stack of blocks.
    pub keep_first: Option<usize>,
    /// The number of blocks to leave unchanged at the end of each stack of blocks.
    pub keep_last: Option<usize>,
    /// Restricts the formats that are considered fast on the target.
    pub native: Option<Vec<Format>>,
    /// The caller's measurements of the formats that work on the target machine. They override `target` and `native` in
    /// deciding what is fast, and `auto` chooses only among these formats.
    pub measured: Option<BTreeMap<Format, Measurement>>,
    /// For each format, the `[rows, width]` shapes on which its kernel fails on the target machine. Such a shape is
    /// treated as unsupported by that format.
    pub failing_shapes: BTreeMap<Format, Vec<[usize; 2]>>,
    /// All the formats that the caller's loader can load. [`Self::from_json`] also accepts a release, such as
    /// `comfyui-0.38`.
    pub loadable: Option<Vec<Format>>,
    /// The engine dequantizes this model's weights for every matmul, so quantization only saves memory.
    pub weight_only: bool,
    /// Maps a weight's exact key to a format in which its activations must not be quantized. A caller that has
    /// dequantized a layer uses this to preserve the flag from the layer's marker.
    pub full_precision: BTreeMap<String, Format>,
    /// The bytes that the caller has added by dequantizing layers itself. The report's `bytes_before` and a percentage
    /// budget refer to the size without them.
    pub decoded_bytes: u64,
    /// Maps the exact key of each weight that must not be quantized to the reason to show in the report.
    pub held: BTreeMap<String, String>,
    /// For the `pytorch` engine: the result goes into loadquant's own modules. Maps a weight's exact key to its layer,
    /// unless that is an ordinary linear one.
    pub modules: Option<BTreeMap<String, Module>>,
    /// The caller has checked each layer against its own loader, and excludes those that cannot be loaded quantized.
    /// The built-in knowledge of the engine's models then skips no layer, and an unknown model causes no warning.
    pub checked: bool,
    /// The number of CPU threads; 0 for all cores.
    pub threads: usize,
    /// The source's `quantization_config`, if it is in the compressed-tensors or modelopt dialect.
    pub source_config: Option<Value>,
    /// The `model_type` from the model's `config.json`, which is used to look up which engines support the model.
    pub model_type: Option<String>,
    /// The folder with the files that a recipe embeds in the model; by default, the input file's folder.
    pub folder: Option<PathBuf>,
    /// Let a conversion replace an existing output file.
    pub overwrite: bool,
}

impl Options {
    /// Parses a JSON object. An unknown key is an error, and null selects the default.
    pub fn from_json(json: &str) -> Result<Self> {
        let parse = || {
            let mut given: Map<String, Value> = match json.trim() {
                "" => Map::new(),
                object if object.starts_with('{') => text::parse_json(object)?,
                _ => return Err(r#"expected a JSON object, such as {"format":"int8"}"#.to_owned()),
            };
            given.retain(|_, value| !value.is_null());
            // A position in this rewritten text would mean nothing to the caller.
            let without_position = |cause: String| cause.split(" at line 1 column ").next().unwrap_or("").to_owned();
            let loadable = given.remove("loadable").map(|names| Loadable::read(&names)).transpose();
            let is_a_preset = |name: &&str| name.parse::<Preset>().is_ok() && name.parse::<Format>().is_err();
            if let Some(preset) = given.get("format").and_then(Value::as_str).filter(is_a_preset).map(str::to_owned) {
                given.remove("format");
                if given.insert("budget".to_owned(), preset.as_str().into()).is_some() {
                    return Err(format!("format: '{preset}' already sets the size. Remove the budget, or the format"));
                }
            }
            let is_a_size = |name: &str| {
                name.parse::<Budget>().is_ok_and(|budget| !matches!(budget, Budget::Gpu | Budget::Preset(_)))
            };
            if let Some(size) = given.get("format").and_then(Value::as_str).filter(|name| is_a_size(name)) {
                return Err(format!("format: '{size}' is a size, not a format. Pass it as the budget"));
            }
            let is_only_a_width = |name: &&str| format::bits_in_name(name).is_some() && name.parse::<Format>().is_err();
            let unknown_format = given.get("format").and_then(Value::as_str).filter(is_only_a_width).map(str::to_owned);
            given.retain(|key, _| key != "format" || unknown_format.is_none());
            let options: Self = text::parse_json(&Value::Object(given).to_string()).map_err(without_position)?;
            let options = Self { unknown_format, ..options };
            Ok(match loadable.map_err(|cause| format!("loadable: {cause}"))? {
                Some(Loadable { formats, engine }) => {
                    let is_open = matches!(options.engine, None | Some(EngineName::ComfyUi(_)));
                    Self { loadable: Some(formats), engine: engine.filter(|_| is_open).or(options.engine), ..options }
                }
                None => options,
            })
        };
        parse().map_err(|cause: String| match cause.split_once(": ") {
            _ if cause.starts_with("unknown key 'bits'") || cause.starts_with("unknown key 'load_in_") => {
                error!(InvalidOptions, "there is no option for the number of bits. Use format, or budget")
            }
            _ if cause.starts_with("unknown key") => error!(InvalidOptions, "{}", cause.replacen("key", "option", 1)),
            // The option's name need not be repeated if the message has it already.
            Some((option, message)) if message.contains(option) => error!(InvalidOptions, "{message}"),
            _ => error!(InvalidOptions, "invalid options: {cause}"),
        })
    }

    pub(crate) fn preset(&self) -> Option<Preset> {
        if let Some(Budget::Preset(preset)) = self.budget { Some(preset) } else { None }
    }

    pub(crate) fn thread_count(&self) -> usize {
        match self.threads {
            0 => std::thread::available_parallelism().map_or(1, usize::from),
            given => given,
        }
    }
}

fn auto_or<'de, D: Deserializer<'de>, T: FromStr<Err: fmt::Display>>(from: D) -> Result<Option<T>, D::Error> {
    match text::any_as_text(from)? {
        given if text::fold(&given) == "auto" => Ok(None),
        given => given.parse().map(Some).map_err(serde::de::Error::custom),
    }
}

/// The option `loadable` as it is written: formats and a release, in a list or with commas between them.
struct Loadable {
    formats: Vec<Format>,
    engine: Option<EngineName>,
}

impl Loadable {
    fn read(names: &Value) -> Result<Self, String> {
        let (mut formats, mut release, mut is_kitchen) = (Vec::new(), None, false);
        let names = text::one_or_many(names).map_err(|cause| cause.to_string())?;
        for name in names.iter().flat_map(|names| names.split(',')) {
            if name.trim().eq_ignore_ascii_case("comfy-kitchen") {
                is_kitchen = true;
            } else if !Release::is_named_by(name) {
                formats.push(
                    name.parse()
                        .map_err(|cause| format!("{cause}. A release, such as comfyui-0.38, is also accepted"))?,
                );
            } else if release.replace(name.parse().map_err(|cause: Error| cause.to_string())?).is_some() {
                return Err(
                    "more than one release is listed. List only the oldest that must load the result".to_owned()
                );
            }
        }
        let more: Vec<_> = release.into_iter().flat_map(Release::formats).filter(|it| !formats.contains(it)).collect();
        formats.extend(more);
        if is_kitchen && formats.is_empty() {
            formats.extend(Dialect::Comfy.formats());
        }
        let engine =
            if is_kitchen { Some(EngineName::PyTorch) } else { release.map(|it| EngineName::ComfyUi(Some(it))) };
        Ok(Self { formats, engine })
    }
}

named_enum! {
    /// Where the encoding runs.
    Backend, "backend" {
        /// On the CPU's cores.
        Cpu = "cpu",
        /// On a GPU; a failure there is an error.
        Cuda = "cuda",
    }
}

named_enum! {
    /// How the scales of the formats below 8 bits are chosen.
    Scales, "scales" {
        /// Scales come from the largest magnitude. Except for the grouped formats, the bytes match comfy-kitchen's.
        Absmax = "absmax",
        /// Several scales are tried and the best is kept. The layout is the same, and the error is lower.
        Search = "search",
    }
}

/// How one layer in a format compares with the same layer unquantized.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Measurement {
    /// The speedup; under 1 means slower.
    #[serde(deserialize_with = "not_negative")]
    pub speed: f64,
    /// The relative L2 error of the layer's output.
    #[serde(deserialize_with = "not_negative")]
    pub error: f64,
}

fn not_negative<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    Some(f64::deserialize(from)?)
        .filter(|&value| value >= 0.0)
        .ok_or_else(|| serde::de::Error::custom("the value must not be negative"))
}

impl Measurement {
    /// A measured speed and error.
    pub fn new(speed: f64, error: f64) -> Self {
        Self { speed, error }
    }
}

/// Whether a measured speed counts as faster. A smaller gain may be noise in the timing, and is not worth the error.
pub(crate) fn is_faster(speed: f64) -> bool {
    speed >= 1.05
}

/// The GPU that will run the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// No NVIDIA GPU.
    None,
    /// A GPU of this compute capability.
    Sm(Sm),
}

/// The compute capabilities of common GPUs, by the start of their folded names. Workstation cards such as the RTX 4000
/// and 5000 are not in the same generations as the GeForce series, so those are listed by model.
#[rustfmt::skip]
const CARDS: &[(&str, u32)] = &[
    ("a100", 80), ("l40", 89), ("h100", 90), ("h200", 90), ("b200", 100),
    ("rtx206", 75), ("rtx207", 75), ("rtx208", 75),
    ("rtx305", 86), ("rtx306", 86), ("rtx307", 86), ("rtx308", 86), ("rtx309", 86),
    ("rtx406", 89), ("rtx407", 89), ("rtx408", 89), ("rtx409", 89),
    ("rtx506", 120), ("rtx507", 120), ("rtx508", 120), ("rtx509", 120),
];

impl FromStr for Target {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        let name = text::fold(given);
        let model = name.trim_start_matches("nvidia").trim_start_matches("geforce");
        let card = CARDS.iter().find(|(start, _)| model.starts_with(start) && !model.starts_with("a1000"));
        match (name.as_str(), card) {
            ("none" | "cpu", _) => Ok(Self::None),
            (_, Some(&(_, sm))) => Ok(Self::Sm(Sm(sm))),
            _ => given.parse().map(Self::Sm).map_err(|cause| {
                error!(
                    InvalidOptions,
                    "{cause}. A name such as H100 or RTX 4090 also works, and `loadquant probe` shows this machine's"
                )
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_is_understood_or_refused_and_never_half_read() {
        let json = r#"{"loadable": ["comfyui-0.27"]}"#;
        assert!(Options::from_json(json).unwrap().engine.is_some());
        assert!(serde_json::from_str::<Options>(json).is_err());
        assert_eq!(
            serde_json::from_str::<Options>(r#"{"loadable": ["fp8"]}"#).unwrap().loadable,
            Some(vec![Format::Fp8])
        );
    }
}
