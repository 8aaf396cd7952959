//! Defines the number formats. This module is the specification that every back end must match.

pub(crate) mod accuracy;
pub(crate) mod element;
pub(crate) mod family;
pub(crate) mod feedback;
pub(crate) mod lanes;
pub(crate) mod layout;
pub(crate) mod magnitude;
mod moment;
mod plane;
mod quality;
pub(crate) mod reference;
pub(crate) mod rotate;
mod scheme;
pub(crate) mod search;
pub(crate) mod smoothing;

use std::fmt;
use std::str::FromStr;

use crate::support::error::{Error, Result, bail};
use crate::support::text;
pub(crate) use element::Element;
pub(crate) use family::Family;
pub(crate) use family::ggml::{BlockSize, BlockType};
pub(crate) use family::grouped::Grouped;
pub(crate) use family::int_groups::IntGroups;
pub(crate) use family::mx::MX_BLOCK;
pub(crate) use family::nv::NV_BLOCK;
pub(crate) use family::tiles::TILE;
pub(crate) use feedback::ErrorFeedback;
pub(crate) use layout::{Layout, Nibbles, Packing, Placement};
pub(crate) use magnitude::NonFinite;
pub(crate) use moment::Moment;
pub(crate) use plane::{Plane, Planes, Role};
pub use quality::Quality;
pub(crate) use scheme::{Encoding, Scheme};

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
    /// 4-bit codes for the levels of a codebook, with an E4M3 scale per 16 values. They decode to `Int8Convrot`.
    W4a8,
    /// As `W4a8`, with 6-bit integers.
    W6a8,
    /// As `W4a8`, with 5-bit integers.
    W5a8,
    /// As `W4a8`, with 3-bit codes for the levels of a codebook.
    W3a8,
    /// ggml's 8-bit integers, with a scale per 32 values.
    Q8_0,
    /// ggml's 6-bit K-quant, with a scale per 16 values.
    Q6K,
    /// ggml's 5-bit K-quant, with a scale and an offset per 32 values.
    Q5K,
    /// ggml's 4-bit K-quant, with a scale and an offset per 32 values.
    Q4K,
    /// ggml's 4-bit integers, with a scale per 32 values.
    Q4_0,
    /// Dequantizes to F32.
    F32,
    /// ggml's 5-bit integers, with a scale and an offset per 32 values.
    Q5_1,
    /// ggml's 5-bit integers, with a scale per 32 values.
    Q5_0,
    /// ggml's 4-bit integers, with a scale and an offset per 32 values.
    Q4_1,
    /// ggml's 4-bit codes for unevenly spaced levels, with a scale per 32 values.
    Iq4Nl,
    /// As `Iq4Nl`, with 6-bit scales in blocks of 256 values.
    Iq4Xs,
    /// ggml's 3-bit K-quant, with a scale per 16 values.
    Q3K,
    /// ggml's 2-bit K-quant, with a scale and an offset per 16 values.
    Q2K,
    /// 4-bit integers with a scale per 64 values, as serving engines load GPTQ and AWQ models.
    W4a16,
    /// Smoothed 4-bit integers with a scale per 64 values, plus a 16-bit low-rank branch. It needs a profile.
    Svdquant,
}

/// One row of the format table.
pub(crate) struct Traits {
    format: Format,
    name: &'static str,
    /// The typical relative L2 error on trained weights, with the default scales.
    pub typical_error: f64,
    /// Other spellings that people type.
    pub aliases: &'static [&'static str],
    /// The type of a code. For grouped formats, this is the type that codes expand to for the matmul.
    pub element: Element,
    pub family: Family,
    pub rotated: bool,
    /// The width must be a multiple of this.
    pub width_multiple: usize,
}

#[rustfmt::skip]
const TABLE: &[Traits] = &{
    use {Element as E, Format as F, Family as S};
    const INT_GROUPS: S = S::IntGroups(IntGroups::WRITTEN);
    #[expect(clippy::too_many_arguments, reason = "each argument is a column of the table")]
    const fn row(format: F, name: &'static str, error: f64, element: E, family: S, rotated: bool, width_multiple: usize, aliases: &'static [&'static str]) -> Traits {
        Traits { format, name, typical_error: error, aliases, element, family, rotated, width_multiple }
    }
    const fn grouped(format: F, name: &'static str, error: f64, bits: u8, width_multiple: usize, aliases: &'static [&'static str]) -> Traits {
        row(format, name, error, E::I8, S::Grouped(Grouped::written(bits)), true, width_multiple, aliases)
    }
    const fn ggml(format: F, name: &'static str, error: f64, block_type: BlockType, width_multiple: usize) -> Traits {
        row(format, name, error, E::I8, S::Ggml(block_type), false, width_multiple, &[])
    }
    [
        row(F::Fp8,         "fp8",          0.0270, E::E4m3, S::Tensor,   false, 1,   &["fp8-e4m3", "fp8-e4m3fn", "float8-e4m3fn", "e4m3", "fp8-scaled"]),
        row(F::Fp8E5m2,     "fp8-e5m2",     0.0530, E::E5m2, S::Tensor,   false, 1,   &["float8-e5m2", "e5m2"]),
        row(F::Fp8Channel,  "fp8-channel",  0.0260, E::E4m3, S::Rows,     false, 1,   &[]),
        row(F::Fp8Block,    "fp8-block",    0.0270, E::E4m3, S::Tiles,    false, 128, &[]),
        row(F::Mxfp8,       "mxfp8",        0.0270, E::E4m3, S::Mx,       false, 32,  &[]),
        row(F::Mxfp4,       "mxfp4",        0.1130, E::E2m1, S::Mx,       false, 32,  &[]),
        row(F::Nvfp4,       "nvfp4",        0.0810, E::E2m1, S::Nv,       false, 16,  &[]),
        row(F::W4a16,       "w4a16",        0.1000, E::I4,   INT_GROUPS,  false, 64,  &[]),
        row(F::Int8,        "int8",         0.0085, E::I8,   S::Rows,     false, 1,   &["int8-tensorwise"]),
        row(F::Int8Convrot, "int8-convrot", 0.0077, E::I8,   S::Rows,     true,  16,  &[]),
        row(F::Int4Convrot, "int4-convrot", 0.1130, E::I4,   S::Rows,     true,  64,  &["convrot-w4a4"]),
        row(F::Svdquant,    "svdquant",     0.0950, E::I4,   S::Svdquant, false, 64,  &["svdquant-w4a4"]),
        grouped(F::W4a8,    "w4a8",         0.0710, 4, 16, &["asym-w4a8-int8", "w4a8-int8"]),
        grouped(F::W6a8,    "w6a8",         0.0200, 6, 32, &["w6a8-int8"]),
        grouped(F::W5a8,    "w5a8",         0.0400, 5, 64, &["w5a8-int8"]),
        grouped(F::W3a8,    "w3a8",         0.1450, 3, 64, &["w3a8-int8"]),
        ggml(F::Q8_0,       "q8_0",         0.0054, BlockType::Q8_0,  32),
        ggml(F::Q6K,        "q6_k",         0.0170, BlockType::Q6K,   256),
        ggml(F::Q5_1,       "q5_1",         0.0350, BlockType::Q5_1,  32),
        ggml(F::Q5K,        "q5_k",         0.0350, BlockType::Q5K,   256),
        ggml(F::Q5_0,       "q5_0",         0.0410, BlockType::Q5_0,  32),
        ggml(F::Q4_1,       "q4_1",         0.0720, BlockType::Q4_1,  32),
        ggml(F::Q4K,        "q4_k",         0.0700, BlockType::Q4K,   256),
        ggml(F::Iq4Nl,      "iq4_nl",       0.0740, BlockType::Iq4Nl, 32),
        ggml(F::Q4_0,       "q4_0",         0.0820, BlockType::Q4_0,  32),
        ggml(F::Iq4Xs,      "iq4_xs",       0.0750, BlockType::Iq4Xs, 256),
        ggml(F::Q3K,        "q3_k",         0.1470, BlockType::Q3K,   256),
        ggml(F::Q2K,        "q2_k",         0.2620, BlockType::Q2K,   256),
        row(F::Bf16,        "bf16",         0.0000, E::Bf16, S::Unscaled, false, 1,   &["bfloat16"]),
        row(F::F16,         "f16",          0.0000, E::F16,  S::Unscaled, false, 1,   &["fp16", "float16", "half"]),
        row(F::F32,         "f32",          0.0000, E::F32,  S::Unscaled, false, 1,   &["fp32", "float32"]),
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
        self.traits().family.codec().code_bits(self.traits().element)
    }

    /// Whether this format dequantizes.
    pub fn is_float(self) -> bool {
        self.traits().family == Family::Unscaled
    }

    /// Whether a layer can get this format only if a profile has recorded its inputs.
    pub fn needs_profile(self) -> bool {
        self.traits().family.has_branch()
    }

    /// Returns whether this is a ggml block type, which no other dialect supports.
    pub(crate) fn is_ggml(self) -> bool {
        self.traits().family.is_ggml()
    }

    pub(crate) fn traits(self) -> &'static Traits {
        TABLE.iter().find(|row| row.format == self).expect("every format has a row")
    }

    /// Returns this format's scheme for rows of `width` values.
    pub(crate) fn scheme(self, width: usize) -> Scheme {
        let row = self.traits();
        let rotation = if row.rotated { rotate::size_for(width) } else { 1 };
        Scheme { element: row.element, family: row.family, rotation }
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
        // `lq_encode` parses a name in every call.
        if let Some(row) = TABLE.iter().find(|row| row.name.eq_ignore_ascii_case(name)) {
            return Ok(row.format);
        }
        let folded = text::fold(name);
        let is_it = |row: &&Traits| [row.name].iter().chain(row.aliases).any(|known| text::fold(known) == folded);
        match TABLE.iter().find(is_it) {
            Some(row) => Ok(row.format),
            None => bail!(InvalidOptions, "{}", unknown_name(name, "These formats are", Self::all().collect())),
        }
    }
}

/// The bit width that a name such as `int4`, `Q4_K_M` or `8bit` mentions, or that one such as `gptq` implies.
pub(crate) fn bits_in_name(name: &str) -> Option<usize> {
    let digits = name.split(|letter: char| !letter.is_ascii_digit()).find(|digits| !digits.is_empty());
    let mentioned = digits.and_then(|digits| digits.parse().ok()).filter(|bits| (1..=8).contains(bits));
    mentioned.or(names_int4_method(name).then_some(4))
}

/// Whether a name such as `int4`, `gptq` or `AWQ-4bit` asks for what serving engines call W4A16.
fn names_int4_method(name: &str) -> bool {
    let folded = text::fold(name);
    ["int4", "gptq", "awq", "w4a16", "marlin"].iter().any(|word| folded.contains(word))
}

/// Builds the error for an unknown format: `introduction`, then the `choices` closest to `name` in bit width.
pub(crate) fn unknown_name(name: &str, introduction: &str, choices: Vec<Format>) -> String {
    let widths = choices.iter().map(|format| format.bits());
    let is_int4_method = names_int4_method(name);
    let wanted = bits_in_name(name);
    let Some(bits) = wanted.and_then(|wanted| widths.min_by_key(|bits| (bits.abs_diff(wanted), usize::MAX - bits)))
    else {
        return text::unknown("format", name, &choices.iter().map(|format| format.name()).collect::<Vec<_>>());
    };
    let mut nearest: Vec<_> = choices.into_iter().filter(|format| format.bits() == bits).collect();
    nearest.sort_by(|a, b| a.traits().typical_error.total_cmp(&b.traits().typical_error));
    let start: String = name.chars().take(80).collect();
    let is_gguf_name = start.to_lowercase().trim_start_matches('i').starts_with('q');
    let mut message = format!("unknown format '{start}'. {introduction} nearest in size: {}", text::list(&nearest));
    if is_gguf_name && nearest.iter().any(|format| format.is_ggml()) {
        message += ". The mixes Q5_K_M, Q5_K_S, Q4_K_M, Q4_K_S, Q3_K_L, Q3_K_M, Q3_K_S and Q2_K_S are accepted by the \
                    option format";
    } else if is_gguf_name {
        message += ". For a GGUF type, write a .gguf file";
    } else if is_int4_method && nearest.contains(&Format::W4a16) {
        message +=
            ". w4a16 is INT4 in groups, as GPTQ and AWQ models are served. Add a profile for GPTQ-style rounding";
    } else if is_int4_method {
        message +=
            ". For INT4 as GPTQ and AWQ models are served, use w4a16 with the engine transformers, vllm or sglang";
    }
    message
}

text::serde_as_text!(Format);
