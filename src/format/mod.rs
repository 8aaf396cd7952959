//! The numbers of each format. This module is the specification that every back end must match.

pub(crate) mod accuracy;
pub(crate) mod element;
pub(crate) mod layout;
pub(crate) mod reference;
pub(crate) mod rotate;

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};
use crate::text;
pub(crate) use element::Element;
pub(crate) use layout::{Layout, Nibbles, Packing, Placement};

/// A number format for weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Format {
    /// E4M3 with one scale per tensor.
    Fp8,
    /// E5M2 with one scale per tensor.
    Fp8E5m2,
    /// E4M3 with one scale per row.
    Fp8Channel,
    /// E4M3 with one scale per 128 x 128 tile.
    Fp8Block,
    /// E4M3 with a power-of-two scale per 32 values.
    Mxfp8,
    /// E2M1 with a power-of-two scale per 32 values.
    Mxfp4,
    /// E2M1 with an E4M3 scale per 16 values, under one scale per tensor.
    Nvfp4,
    /// 8-bit integers with one scale per row.
    Int8,
    /// `Int8` after a Hadamard rotation.
    Int8Convrot,
    /// 4-bit integers with one scale per row, after a Hadamard rotation.
    Int4Convrot,
    /// Dequantizes to BF16.
    Bf16,
    /// Dequantizes to F16.
    F16,
}

/// Which values share a scale. The numbers are shared with the CUDA kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scaling {
    /// Plain floats.
    None = 0,
    /// One float for the tensor.
    Tensor = 1,
    /// One float per row.
    Row = 2,
    /// One float per tile of [`TILE`] rows and columns.
    Tile = 3,
    /// One E8M0 byte per [`MX_BLOCK`] values.
    Mx = 4,
    /// One E4M3 byte per [`NV_BLOCK`] values, times one float for the tensor.
    Nv = 5,
}

pub(crate) const TILE: usize = 128;
pub(crate) const MX_BLOCK: usize = 32;
pub(crate) const NV_BLOCK: usize = 16;

impl Scaling {
    /// Whether the tensor's amax must be known before any value is encoded.
    pub fn has_tensor_scale(self) -> bool {
        matches!(self, Self::Tensor | Self::Nv)
    }
}

/// One row of the format table.
pub(crate) struct Traits {
    format: Format,
    name: &'static str,
    /// Other spellings that people type.
    aliases: &'static [&'static str],
    pub element: Element,
    pub scaling: Scaling,
    pub rotated: bool,
    /// The width must be a multiple of this.
    pub width_multiple: usize,
}

#[rustfmt::skip]
const TABLE: [Traits; 12] = {
    use {Element as E, Format as F, Scaling as S};
    const fn row(format: F, name: &'static str, element: E, scaling: S, rotated: bool, width_multiple: usize, aliases: &'static [&'static str]) -> Traits {
        Traits { format, name, aliases, element, scaling, rotated, width_multiple }
    }
    [
        row(F::Fp8,         "fp8",          E::E4m3, S::Tensor, false, 1,   &["fp8-e4m3", "fp8-e4m3fn", "float8-e4m3fn", "e4m3", "fp8-scaled"]),
        row(F::Fp8E5m2,     "fp8-e5m2",     E::E5m2, S::Tensor, false, 1,   &["float8-e5m2", "e5m2"]),
        row(F::Fp8Channel,  "fp8-channel",  E::E4m3, S::Row,    false, 1,   &[]),
        row(F::Fp8Block,    "fp8-block",    E::E4m3, S::Tile,   false, 128, &[]),
        row(F::Mxfp8,       "mxfp8",        E::E4m3, S::Mx,     false, 32,  &[]),
        row(F::Mxfp4,       "mxfp4",        E::E2m1, S::Mx,     false, 32,  &[]),
        row(F::Nvfp4,       "nvfp4",        E::E2m1, S::Nv,     false, 16,  &[]),
        row(F::Int8,        "int8",         E::I8,   S::Row,    false, 1,   &["int8-tensorwise"]),
        row(F::Int8Convrot, "int8-convrot", E::I8,   S::Row,    true,  16,  &[]),
        row(F::Int4Convrot, "int4-convrot", E::I4,   S::Row,    true,  64,  &["convrot-w4a4"]),
        row(F::Bf16,        "bf16",         E::Bf16, S::None,   false, 1,   &["bfloat16"]),
        row(F::F16,         "f16",          E::F16,  S::None,   false, 1,   &["fp16", "float16", "half"]),
    ]
};

impl Format {
    /// Every format.
    pub fn all() -> impl Iterator<Item = Self> {
        TABLE.iter().map(|row| row.format)
    }

    /// The name that options and reports use.
    pub fn name(self) -> &'static str {
        self.traits().name
    }

    /// Bits per weight, not counting scales.
    pub fn bits(self) -> usize {
        self.traits().element.bits()
    }

    /// Whether this format dequantizes.
    pub fn is_float(self) -> bool {
        self.traits().scaling == Scaling::None
    }

    pub(crate) fn traits(self) -> &'static Traits {
        TABLE.iter().find(|row| row.format == self).expect("every format has a row")
    }

    /// The numbers of this format for rows of `width` values.
    pub(crate) fn scheme(self, width: usize) -> Scheme {
        let row = self.traits();
        let rotation = if row.rotated { rotate::size_for(width) } else { 1 };
        Scheme { element: row.element, scaling: row.scaling, rotation }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let folded = text::fold(name);
        let is_alias = |row: &&Traits| row.aliases.iter().any(|alias| text::fold(alias) == folded);
        match TABLE.iter().find(is_alias) {
            Some(row) => Ok(row.format),
            None => text::choose("format", name, &TABLE.map(|row| (row.name, row.format))),
        }
    }
}

text::serde_as_text!(Format);

/// How stored codes become values. It covers more than [`Format`] does, because other
/// tools write combinations that we only read, such as INT8 with one scale per tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scheme {
    pub element: Element,
    pub scaling: Scaling,
    /// The size of the rotation; 1 for none.
    pub rotation: usize,
}

impl Scheme {
    /// Values with no scale.
    pub fn plain(element: Element) -> Self {
        Self { element, scaling: Scaling::None, rotation: 1 }
    }

    /// Whether the codes are the BF16, F16 or F32 values themselves.
    pub fn is_float(self) -> bool {
        self.element.bits() >= 16
    }

    /// The format that describes this scheme best.
    pub fn format(self) -> Option<Format> {
        let alike = || TABLE.iter().filter(|row| row.element == self.element && row.rotated == (self.rotation > 1));
        let nearest = alike().find(|row| row.scaling == self.scaling).or_else(|| alike().next());
        nearest.map(|row| row.format)
    }

    /// Refuses a magnitude that is not finite, or that would decode to infinity: a power-of-two scale
    /// is rounded up, so the largest values can round up to 2^128.
    #[inline]
    pub fn check_amax(self, amax: f32) -> Result<f32, NonFinite> {
        let limit = match (self.scaling, self.element) {
            (Scaling::Mx, Element::E4m3) => 248.0 * element::power_of_two(120),
            (Scaling::Mx, _) => 3.5 * element::power_of_two(126),
            _ => f32::INFINITY,
        };
        if amax < limit { Ok(amax) } else { Err(NonFinite) }
    }

    /// How many scales a row of `width` values reads, beside the tensor's own.
    pub fn scales_per_row(self, width: usize) -> usize {
        match self.scaling {
            Scaling::None | Scaling::Tensor => 0,
            Scaling::Row => 1,
            Scaling::Tile => width.div_ceil(TILE),
            Scaling::Mx => width / MX_BLOCK,
            Scaling::Nv => width / NV_BLOCK,
        }
    }
}

/// Everything that decides the codes of a run of whole rows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Encoding {
    pub scheme: Scheme,
    pub width: usize,
    /// Whether the even column goes in the high nibble.
    pub even_high: bool,
    /// Whether 4-bit formats try several scales and keep the best.
    pub search: bool,
    /// The value to which a float scale maps its amax.
    pub top: f32,
    /// The smallest float scale.
    pub least_scale: f32,
    /// The result of the amax phase; 1 where the scheme has no tensor scale.
    pub tensor_scale: f32,
}

impl Encoding {
    /// The standard absmax encoding of `scheme`.
    pub fn new(scheme: Scheme, width: usize) -> Self {
        let top = match scheme.scaling {
            Scaling::Nv => Element::E2m1.largest() * Element::E4m3.largest(),
            _ => scheme.element.largest(),
        };
        Self { scheme, width, even_high: false, search: false, top, least_scale: 0.0, tensor_scale: 1.0 }
    }

    /// The float scale of a tensor, row or tile whose largest magnitude is `amax`.
    #[inline]
    pub fn scale_for(&self, amax: f32) -> f32 {
        match self.scheme.element {
            Element::I8 => (amax / self.top).max(1e-30),
            Element::I4 => amax.max(1e-10) / self.top,
            _ if amax / self.top == 0.0 => 1.0,
            _ => (amax / self.top).max(self.least_scale),
        }
    }
}

/// A NaN, an infinity, or a value that overflows on its way to a code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NonFinite;

impl NonFinite {
    #[inline]
    pub fn check(amax: f32) -> Result<f32, Self> {
        if amax.is_finite() { Ok(amax) } else { Err(Self) }
    }
}

impl From<NonFinite> for Error {
    fn from(_: NonFinite) -> Self {
        crate::error::error!(
            NonFinite,
            "it holds a NaN or an infinity, or a value that overflows to one in this format; \
             check the source, or exclude the layer"
        )
    }
}
