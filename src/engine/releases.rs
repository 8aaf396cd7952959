//! What each release of ComfyUI loads. The first releases are read from others' notes on its history.

use std::fmt;
use std::str::FromStr;

use super::comfyui::comfyui_version;
use crate::format::Format;
use crate::support::error::{Error, Result, error};
use crate::support::message::{Code, Message};

/// A release of ComfyUI, by the first two numbers of its version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Release(u32, u32);

/// W3A8 and W5A8 are merged, but in no release that is known.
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
    /// The oldest release that was seen to look tokens up in INT8 tables.
    pub const FIRST_WITH_INT8_TABLES: Self = Self(0, 30);

    /// Whether `text` is meant to name a release, and not a format.
    pub fn is_named_by(text: &str) -> bool {
        let text = text.trim().to_lowercase();
        text.starts_with("comfy") || text.trim_start_matches('v').starts_with(|first: char| first.is_ascii_digit())
    }

    pub fn formats(self) -> impl Iterator<Item = Format> {
        FIRST_RELEASES.into_iter().filter(move |&(_, first)| first <= self).map(|(format, _)| format)
    }

    /// Whether its comfy-kitchen may be one whose W4A8 kernel raises for a width that is not divisible by 256, as the one
    /// that ComfyUI 0.33 pins does.
    pub fn may_raise_on_w4a8_widths(self) -> bool {
        self < Self(0, 38)
    }

    pub fn loads_int8_tables(self) -> bool {
        self >= Self::FIRST_WITH_INT8_TABLES
    }
}

/// What to say of a format of the `comfy` dialect, if the catalogue's ComfyUI is too old for it.
pub(crate) fn too_new(format: Format) -> Option<Message> {
    let version = comfyui_version();
    match FIRST_RELEASES.into_iter().find(|&(known, _)| known == format) {
        Some((_, first)) => (first > version.parse().ok()?)
            .then(|| Code::NeedsNewerComfyui.message(format!("{format} needs ComfyUI {first} or later"))),
        None => Some(Code::NeedsNewerComfyui.message(format!(
            "ComfyUI {version} does not load {format}, and the first release that does is not known"
        ))),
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
            || error!(InvalidOptions, "'{given}' names no release of ComfyUI; give its version, as in comfyui-0.38"),
        )
    }
}
