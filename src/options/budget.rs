//! The option `budget`.

use std::fmt;
use std::str::FromStr;

use super::Preset;
use crate::support::error::{Error, Result, bail};
use crate::support::text::{self, serde_as_text};

/// A limit on the size of the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Budget {
    /// A number of bytes.
    Bytes(u64),
    /// The GPU's memory, minus a reserve for activations.
    Gpu,
    /// A share of the source's size, in millionths.
    Share(u32),
    /// The size of one of llama.cpp's mixes. It implies the ggml dialect.
    Preset(Preset),
}

impl FromStr for Budget {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        if text::fold(given) == "gpu" {
            return Ok(Self::Gpu);
        }
        if let Ok(preset) = given.parse() {
            return Ok(Self::Preset(preset));
        }
        if let Some(percent) = given.trim().strip_suffix('%') {
            return match percent.trim().parse::<f64>() {
                Ok(percent @ 1e-4..=100.0) => Ok(Self::Share((percent * 1e4).round() as u32)),
                _ => {
                    bail!(InvalidOptions, "invalid budget '{given}'. A share is above 0% and at most 100%, such as 40%")
                }
            };
        }
        // "12B" usually means a model with 12 billion parameters. "1B" is accepted, as a way to ask for the smallest
        // plan.
        let in_bytes = given.trim().strip_suffix(['B', 'b']).and_then(|number| number.trim().parse::<f64>().ok());
        if let Some(number) = in_bytes.filter(|&number| number > 1.0 && number < 1000.0) {
            bail!(
                InvalidOptions,
                "the budget '{given}' means {number} bytes. A budget is the size of the result, not a parameter count. \
                 Use a size such as {number}GB, or a share such as 40%"
            );
        }
        // No model is this small, so a smaller number must have been meant as gigabytes, megabytes or a share.
        const MIN_BARE_BYTES: f64 = 1e5;
        let bytes = match given.trim().parse::<f64>() {
            Ok(number) if number > 0.0 && number < MIN_BARE_BYTES => {
                let unit = if number < 1000.0 { "GB" } else { "MB" };
                let share = if number < 1.0 {
                    format!(", or use a share such as {:.0}%", number * 100.0)
                } else {
                    String::new()
                };
                bail!(
                    InvalidOptions,
                    "the budget {number} has no unit and is too small to be bytes. Add a unit, as in \
                     {number}{unit}{share}"
                )
            }
            Ok(number) => number.is_finite().then_some(number as u64),
            Err(_) => given.trim().parse::<bytesize::ByteSize>().ok().map(|size| size.0),
        };
        match bytes {
            Some(bytes) if bytes > 0 => Ok(Self::Bytes(bytes)),
            _ => {
                bail!(
                    InvalidOptions,
                    "invalid budget '{given}'. Use a size such as 12GB, a share such as 40%, gpu, or a GGUF mix such as Q4_K_M"
                )
            }
        }
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bytes(bytes) => write!(f, "{bytes}B"),
            Self::Preset(preset) => preset.fmt(f),
            Self::Gpu => f.write_str("gpu"),
            Self::Share(millionths) => write!(f, "{}%", f64::from(*millionths) / 1e4),
        }
    }
}

serde_as_text!(Budget);
