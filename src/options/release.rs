//! The formats that each release of ComfyUI can load. The release numbers come from third-party notes on its history.

use std::fmt;
use std::str::FromStr;

use crate::format::Format;
use crate::support::error::{Error, Result, error};

/// A release of ComfyUI, by the first two numbers of its version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(u32, u32);

/// W3A8 and W5A8 are missing because ComfyUI has merged them, but no known release includes them.
const FIRST_RELEASES: [(Format, Release); 9] = [
    (Format::Fp8, Release(0, 0)),
    (Format::Fp8E5m2, Release(0, 0)),
    (Format::Mxfp8, Release(0, 18)),
    (Format::Nvfp4, Release(0, 8)),
    (Format::Int8, Release(0, 27)),
    (Format::Int8Convrot, Release(0, 27)),
    (Format::Int4Convrot, Release(0, 28)),
    (Format::W4a8, Release(0, 31)),
    (Format::W6a8, Release(0, 38)),
];

impl Release {
    /// The first release that loads `format`, if one is known.
    pub(crate) fn first_with(format: Format) -> Option<Self> {
        FIRST_RELEASES.into_iter().find(|&(known, _)| known == format).map(|(_, first)| first)
    }

    /// Whether no release loads `format` by itself, but all do with loadquant's nodes.
    pub(crate) fn needs_our_nodes(format: Format) -> bool {
        format == Format::Svdquant
    }

    /// Whether `text` is meant to name a release, and not a format.
    pub(crate) fn is_named_by(text: &str) -> bool {
        let text = text.trim().to_lowercase();
        text.starts_with("comfy") || text.trim_start_matches('v').starts_with(|first: char| first.is_ascii_digit())
    }

    pub(crate) fn formats(self) -> impl Iterator<Item = Format> {
        FIRST_RELEASES.into_iter().filter(move |&(_, first)| first <= self).map(|(format, _)| format)
    }

    /// Whether this release may use a comfy-kitchen whose W4A8 kernel raises an error for some widths, as 0.33 does.
    pub(crate) fn may_raise_on_w4a8_widths(self) -> bool {
        self < Self(0, 38)
    }

    /// ComfyUI 0.30 is the oldest release that was seen to apply the `pre_quant_scale` of an NVFP4 layer.
    pub(crate) fn applies_smoothing(self) -> bool {
        self >= Self(0, 30)
    }

    /// ComfyUI 0.30 is the oldest release that was seen to load INT8 embeddings.
    pub(crate) fn loads_int8_embeddings(self) -> bool {
        self >= Self(0, 30)
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

impl FromStr for Release {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        let lowered = given.trim().to_lowercase();
        let version = lowered.trim_start_matches("comfyui").trim_start_matches(['-', '_', ' ', '=', '@', 'v']);
        let mut numbers = version.split('.').map(|number| number.parse().ok());
        numbers.next().flatten().zip(numbers.next().flatten()).map(|(major, minor)| Self(major, minor)).ok_or_else(
            || error!(InvalidOptions, "invalid ComfyUI release '{given}'. Use a version such as comfyui-0.38"),
        )
    }
}
