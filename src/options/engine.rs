//! The names of the engines.

use std::fmt;
use std::str::FromStr;

use super::release::Release;
use crate::support::error::{Error, Result};
use crate::support::text::{self, serde_as_text};

/// The program that will load the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EngineName {
    /// ComfyUI. Without a release, this means the version that the built-in catalogue describes.
    ComfyUi(Option<Release>),
    /// loadquant's own PyTorch modules, which use comfy-kitchen's kernels.
    PyTorch,
    /// Hugging Face transformers, with compressed-tensors.
    Transformers,
    /// vLLM.
    Vllm,
    /// SGLang.
    Sglang,
    /// llama.cpp.
    LlamaCpp,
    /// stable-diffusion.cpp.
    StableDiffusionCpp,
    /// The ComfyUI-GGUF nodes.
    ComfyUiGguf,
}

/// Each engine's name in the options, and its name in a sentence.
const NAMES: [(EngineName, &str, &str); 8] = [
    (EngineName::ComfyUi(None), "comfyui", "ComfyUI"),
    (EngineName::PyTorch, "pytorch", "PyTorch"),
    (EngineName::Transformers, "transformers", "transformers"),
    (EngineName::Vllm, "vllm", "vLLM"),
    (EngineName::Sglang, "sglang", "SGLang"),
    (EngineName::LlamaCpp, "llama.cpp", "llama.cpp"),
    (EngineName::StableDiffusionCpp, "stable-diffusion.cpp", "stable-diffusion.cpp"),
    (EngineName::ComfyUiGguf, "comfyui-gguf", "ComfyUI-GGUF"),
];

impl EngineName {
    /// Returns the name to use in a sentence, such as "ComfyUI 0.38".
    pub(crate) fn title(self) -> String {
        match self {
            Self::ComfyUi(Some(release)) => format!("ComfyUI {release}"),
            _ => NAMES.iter().filter(|row| row.0 == self).map(|row| row.2).collect(),
        }
    }
}

impl fmt::Display for EngineName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ComfyUi(Some(release)) => write!(f, "comfyui-{release}"),
            _ => f.write_str(NAMES.iter().find(|row| row.0 == *self).map_or("", |row| row.1)),
        }
    }
}

impl FromStr for EngineName {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        match text::fold(given).as_str() {
            "comfy" => Ok(Self::ComfyUi(None)),
            "torch" => Ok(Self::PyTorch),
            "sdcpp" => Ok(Self::StableDiffusionCpp),
            name if name.starts_with("comfyui") && name.contains(|letter: char| letter.is_ascii_digit()) => {
                given.parse().map(|release| Self::ComfyUi(Some(release)))
            }
            _ => text::choose("engine", given, &NAMES.map(|(engine, name, _)| (name, engine))),
        }
    }
}

serde_as_text!(EngineName);
