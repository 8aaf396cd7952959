//! Plain data types that describe GPUs. Nothing here calls the driver.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use crate::format::{Element, Format};
use crate::support::error::{Error, Result, bail};
use crate::support::text;

/// A compute capability: 86 for SM 8.6.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Sm(pub u32);

impl Sm {
    /// Whether tensor cores multiply `format` at full speed. An unknown newer SM counts as Blackwell.
    pub fn is_native(self, format: Format) -> bool {
        match format.traits().element {
            _ if format.is_ggml() || format == Format::W4a16 => false,
            // comfy-kitchen's kernel starts at SM 80.
            _ if format == Format::Svdquant && self.0 < 80 => false,
            // SM 103 has only a slow legacy path for integers.
            Element::I8 => self.0 >= 75 && self.0 != 103,
            // From SM 90 on, INT4 is widened to INT8 for each matmul.
            Element::I4 => (75..90).contains(&self.0),
            Element::E4m3 if format != Format::Mxfp8 => self.0 >= 89,
            Element::E4m3 | Element::E2m1 => self.0 >= 100,
            // The activations would be E5M2 too, and cuBLAS cannot multiply two E5M2 operands.
            Element::E5m2 | Element::Bf16 | Element::F16 | Element::F32 => false,
        }
    }
}

impl fmt::Display for Sm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm_{}", self.0)
    }
}

impl FromStr for Sm {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        let folded = text::fold(given);
        let digits = folded.trim_start_matches("sm").trim_start_matches("compute").trim_end_matches(['a', 'f']);
        let has_one_minor_digit = given.trim().split_once('.').is_none_or(|(_, minor)| minor.len() == 1);
        match digits.parse() {
            Ok(number @ 30..=999) if has_one_minor_digit => Ok(Self(number)),
            _ => bail!(
                InvalidOptions,
                "unknown target '{given}'. Use auto, none, or a compute capability such as sm_86 (RTX 30), \
                 sm_89 (RTX 40) or sm_120 (RTX 50)"
            ),
        }
    }
}

/// One GPU.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Gpu {
    /// The CUDA device number.
    pub ordinal: u32,
    /// The product name.
    pub name: String,
    /// The compute capability.
    pub sm: Sm,
    /// The total memory, in bytes.
    pub memory: u64,
    /// Which of INT8, FP8, MXFP8 and NVFP4 this GPU multiplies natively.
    pub native: Vec<Format>,
}

/// What the driver says about this machine.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Probe {
    /// The GPUs, by ordinal.
    pub gpus: Vec<Gpu>,
    /// The newest CUDA version that the driver supports.
    pub driver: Option<String>,
    /// Why there is no GPU, if there is none.
    pub reason: Option<String>,
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = |gpu: &Gpu| {
            let native = if gpu.native.is_empty() { "none".to_owned() } else { text::list(&gpu.native) };
            let memory = bytesize::ByteSize(gpu.memory);
            format!("GPU {}: {}, {}, {memory}; native formats: {native}", gpu.ordinal, gpu.name, gpu.sm)
        };
        match &self.reason {
            Some(reason) => write!(f, "No GPU: {reason}"),
            None => f.write_str(&self.gpus.iter().map(line).collect::<Vec<_>>().join("\n")),
        }
    }
}
