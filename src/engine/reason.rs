//! The reasons why a layer is or is not converted, with their codes and their text.

use std::fmt;
use std::sync::Arc;

use safetensors::Dtype;

use crate::format::Format;
use crate::model::dialect::{Dialect, State, UnsupportedShape};
use crate::support::text;

#[derive(Clone, Debug)]
pub(crate) enum Reason<'a> {
    // Converted.
    Selected,
    Decoded(&'a State),
    /// A fallback format is used, because the preferred one is ruled out for the inner reason.
    Fallback(Box<Reason<'a>>),
    /// The requested format is used in spite of the inner reason.
    Forced(Box<Reason<'a>>),
    ForBudget,
    SharesMarker,
    /// The layer would be skipped for the inner reason, but is dequantized because the loader would misread it.
    Misread(Box<Reason<'a>>, Dialect),
    /// The layer is dequantized, because the engine cannot load this format.
    Unloadable(Format),

    // Skipped because of the tensor itself.
    Stored(&'a State),
    NotQuantized,
    NotFloat(Dtype),
    Empty,
    ScalesIgnored,
    RebuiltOnLoad,
    /// The text comes from the caller or the engine.
    Held(&'a str),

    // Skipped by the recipe or the options.
    Dropped,
    OutsidePrefix(&'a str),
    NotListed,
    NeedsBudget,
    SkippedByRecipe,
    NotALayer,
    Dimensions(usize),
    NotMarked {
        wanted: &'a str,
        marked: Option<&'static str>,
    },
    FewElements(usize),
    OneSideUnder(usize),
    BothSidesUnder(usize),
    FirstBlocks(usize),
    LastBlocks(usize),
    Excluded,
    NotIncluded,

    // Selected, but not converted.
    NoFormat,
    WithinBudget,
    NoSmaller,
    HasFormat(Format),
    UnsupportedShape(Format, UnsupportedShape),
    NeedsAtLeast(Format),
    FusedWithKeptLayer,
    NoInputScale,
    /// The format needs a recording of the layer's inputs.
    NotRecorded(Format),
    ShapeIsRead(Format),
    NoKernel(Format, KernelNeed),
    FailingShape(Format, [usize; 2]),
    WouldClip,
    /// The format is too inaccurate for this layer, or for the named layer with which it shares a marker or a scale.
    Inaccurate(Format, f64, Option<Arc<str>>),
    /// The layer is skipped for the inner reason, although the given format would work.
    WithAlternative(Box<Reason<'a>>, Format),
}

/// A kernel's size requirement that a layer does not meet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct KernelNeed {
    pub is_width: bool,
    pub size: usize,
    pub requirement: Requirement,
    /// Whether the kernel then raises an error. Otherwise it dequantizes the weight for every matmul.
    pub raises: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Requirement {
    MultipleOf(u32),
    Under(u32),
}

impl Reason<'_> {
    /// Returns the reason without any suggested alternative format.
    pub fn cause(&self) -> &Self {
        match self {
            Self::WithAlternative(cause, _) => cause,
            _ => self,
        }
    }

    /// The stable name of the reason, for programs.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Selected => "selected",
            Self::Decoded(_) => "dequantized",
            Self::Fallback(_) => "fallback",
            Self::Forced(_) => "forced",
            Self::ForBudget => "lowered-for-budget",
            Self::SharesMarker => "shares-marker",
            Self::Misread(..) => "unreadable-layout",
            Self::Unloadable(_) => "unloadable-format",

            Self::Stored(State::Foreign(_)) => "foreign-format",
            Self::Stored(State::Unexplained(_)) => "unknown-layout",
            Self::Stored(_) => "already-quantized",
            Self::NotQuantized => "not-quantized",
            Self::NotFloat(_) => "not-float",
            Self::Empty => "empty",
            Self::ScalesIgnored | Self::RebuiltOnLoad => "scales-ignored",
            Self::Held(_) => "held",

            Self::Dropped => "dropped",
            Self::OutsidePrefix(_) => "outside-prefix",
            Self::NotListed => "not-in-recipe",
            Self::NeedsBudget => "needs-budget",
            Self::SkippedByRecipe => "skipped-by-recipe",
            Self::NotALayer => "not-a-layer",
            Self::Dimensions(_) => "not-a-matrix",
            Self::NotMarked { .. } => "not-marked",
            Self::FewElements(_) | Self::OneSideUnder(_) | Self::BothSidesUnder(_) => "too-small",
            Self::FirstBlocks(_) => "first-blocks",
            Self::LastBlocks(_) => "last-blocks",
            Self::Excluded => "excluded",
            Self::NotIncluded => "not-included",

            Self::NoFormat => "no-format",
            Self::WithinBudget => "within-budget",
            Self::NoSmaller => "no-smaller-format",
            Self::HasFormat(_) => "same-format",
            Self::UnsupportedShape(..) => "unsupported-shape",
            Self::NeedsAtLeast(_) => "needs-wider-format",
            Self::FusedWithKeptLayer => "fused-with-kept-layer",
            Self::NoInputScale | Self::WouldClip => "no-input-scale",
            Self::NotRecorded(_) => "not-recorded",
            Self::Inaccurate(..) => "inaccurate",
            Self::ShapeIsRead(_) => "shape-changed",
            Self::NoKernel(..) | Self::FailingShape(..) => "no-kernel",
            Self::WithAlternative(cause, _) => cause.code(),
        }
    }

    /// Describes the layers that are not quantized for this reason, for a report's summary.
    pub fn kept_layers(&self) -> &'static str {
        match self.cause() {
            Self::NotListed | Self::SkippedByRecipe | Self::NotALayer | Self::NotMarked { .. } => {
                "embeddings, output heads and other layers that the recipe skips"
            }
            Self::NeedsBudget => "embeddings and convolutions, which only a budget quantizes",
            Self::FirstBlocks(_) | Self::LastBlocks(_) => "the first and last blocks",
            Self::Dimensions(..2) => "norms and biases",
            Self::Dimensions(_) => "convolutions and other tensors with more than two dimensions",
            Self::FewElements(_) | Self::OneSideUnder(_) | Self::BothSidesUnder(_) => "small layers",
            Self::OutsidePrefix(_) => "other models in the same file, such as a VAE",
            Self::Excluded | Self::NotIncluded => "layers that you excluded",
            Self::WithinBudget => "layers that fit the budget unquantized",
            Self::ScalesIgnored | Self::RebuiltOnLoad | Self::Held(_) | Self::ShapeIsRead(_) => {
                "layers that the engine cannot load quantized"
            }
            Self::NoInputScale | Self::NotRecorded(_) | Self::WouldClip => "layers that the profile lacks",
            Self::Inaccurate(..) => "layers that would lose too much accuracy",
            reason if reason.is_about_shape() => "layers whose shape the format does not support",
            _ => "other layers",
        }
    }

    /// The code of the reason that led to this one, if there is one.
    pub fn underlying_code(&self) -> Option<&'static str> {
        match self.cause() {
            Self::Fallback(cause) | Self::Forced(cause) | Self::Misread(cause, _) => Some(cause.code()),
            _ => None,
        }
    }

    pub fn is_about_shape(&self) -> bool {
        matches!(
            self.cause(),
            Self::UnsupportedShape(..) | Self::NoKernel(..) | Self::FailingShape(..) | Self::FusedWithKeptLayer
        )
    }

    pub fn is_width(&self) -> bool {
        matches!(
            self.cause(),
            Self::UnsupportedShape(_, UnsupportedShape::Width { .. })
                | Self::NoKernel(_, KernelNeed { is_width: true, .. })
        )
    }
}

impl fmt::Display for Reason<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Selected => f.write_str("selected by the recipe"),
            Self::Decoded(state) => write!(f, "decoded from {}", state.label()),
            Self::Fallback(cause) => write!(f, "{cause}, so the next best format is used"),
            Self::Forced(cause) => write!(f, "the format was requested, although {cause}"),
            Self::ForBudget => f.write_str("quantized to fit the budget"),
            Self::SharesMarker => f.write_str("the tensor shares its quantization marker with one that is converted"),
            Self::Misread(cause, dialect) => {
                write!(f, "{cause}, and a {dialect} loader cannot read its current layout")
            }
            Self::Unloadable(format) => write!(f, "the engine cannot load {format}"),

            Self::Stored(State::Foreign(tool)) => write!(f, "stored in {tool}, which loadquant cannot decode"),
            Self::Stored(State::Unexplained(evidence)) => evidence.fmt(f),
            Self::Stored(state) => write!(f, "already quantized as {} (set requantize to convert)", state.label()),
            Self::NotQuantized => f.write_str("not quantized in the input"),
            Self::NotFloat(dtype) => write!(f, "the dtype is {dtype}, not BF16, F16 or F32"),
            Self::Empty => f.write_str("the tensor is empty"),
            Self::Held(reason) => f.write_str(reason),
            Self::ScalesIgnored => f.write_str("ComfyUI would ignore the quantization scales"),
            Self::RebuiltOnLoad => {
                f.write_str("transformers splits or rearranges the weight when loading, and would lose its scales")
            }

            Self::Dropped => f.write_str("removed by the recipe"),
            Self::OutsidePrefix(prefix) => write!(f, "outside the model's prefix, {prefix}"),
            Self::NotListed => f.write_str("not selected by the recipe"),
            Self::NeedsBudget => f.write_str("embeddings and convolutions are quantized only to fit a budget"),
            Self::SkippedByRecipe => f.write_str("excluded by the recipe"),
            Self::NotALayer => f.write_str("a standalone parameter, not a layer's weight"),
            Self::Dimensions(count) => write!(f, "the tensor has {}", text::count(*count, "dimension")),
            Self::NotMarked { wanted, marked: Some(marked) } => {
                write!(f, "marked as {marked}, but the recipe selects {wanted}")
            }
            Self::NotMarked { wanted, marked: None } => write!(f, "not marked as {wanted}"),
            Self::FewElements(least) => write!(f, "too small (fewer than {least} elements)"),
            Self::OneSideUnder(least) => write!(f, "too small (one dimension is under {least})"),
            Self::BothSidesUnder(least) => write!(f, "too small (both dimensions are under {least})"),
            Self::FirstBlocks(1) => f.write_str("in the first block"),
            Self::FirstBlocks(count) => write!(f, "in the first {count} blocks"),
            Self::LastBlocks(1) => f.write_str("in the last block"),
            Self::LastBlocks(count) => write!(f, "in the last {count} blocks"),
            Self::Excluded => f.write_str("matched by an exclude pattern"),
            Self::NotIncluded => f.write_str("not matched by any include pattern"),

            Self::NoFormat => f.write_str("no suitable format for the target GPU"),
            Self::WithinBudget => f.write_str("the model fits the budget without converting more"),
            Self::NoSmaller => f.write_str("no available format is smaller"),
            Self::HasFormat(format) => write!(f, "already in {format}"),
            Self::UnsupportedShape(format, unsupported) => f.write_str(&unsupported.explain(*format)),
            Self::NeedsAtLeast(format) => {
                write!(f, "the recipe requires {format} or wider, which is not available here")
            }
            Self::FusedWithKeptLayer => f.write_str("the engine fuses the layer with one that cannot be quantized"),
            Self::NoInputScale => f.write_str("the format needs an input scale, which the profile does not have"),
            Self::NotRecorded(format) => {
                write!(f, "{format} needs a recording of the layer's inputs, which the profile lacks")
            }
            Self::ShapeIsRead(format) => {
                write!(f, "ComfyUI detects the model from this tensor's shape, which {format} would change")
            }
            Self::NoKernel(format, need) => write!(f, "{need}, which comfy-kitchen's {format} kernel requires"),
            Self::FailingShape(format, [rows, width]) => {
                write!(f, "the {format} kernel fails on this machine for the shape {rows} x {width}")
            }
            Self::WouldClip => {
                f.write_str("the profile has no input scale for the layer, so fp8 would clip its activations")
            }
            Self::Inaccurate(format, error, None) => {
                write!(f, "{format} would be too inaccurate (relative error {error:.2})")
            }
            Self::Inaccurate(format, error, Some(other)) => {
                write!(
                    f,
                    "the format must match that of '{other}', for which {format} would be too inaccurate (relative \
                     error {error:.2})"
                )
            }
            Self::WithAlternative(cause, format) => write!(f, "{cause} ({format} would work)"),
        }
    }
}

impl fmt::Display for KernelNeed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (side, size) = (if self.is_width { "width" } else { "height" }, self.size);
        match self.requirement {
            Requirement::MultipleOf(multiple) => write!(f, "the {side}, {size}, is not divisible by {multiple}"),
            Requirement::Under(limit) => write!(f, "the {side}, {size}, is not under {limit}"),
        }
    }
}
