//! [`Scheme`] describes how codes are decoded, and [`Encoding`] how they are chosen.

use super::{Element, Family, Format, NonFinite};

/// The element type, scale family and rotation that determine how codes are decoded. Schemes cover more than
/// [`Format`], because other tools write combinations that loadquant only reads, such as INT8 with one scale per
/// tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scheme {
    pub element: Element,
    pub family: Family,
    /// The size of the rotation; 1 for none.
    pub rotation: usize,
}

impl Scheme {
    /// Values with no scale.
    pub fn plain(element: Element) -> Self {
        Self { element, family: Family::Unscaled, rotation: 1 }
    }

    /// Whether the codes are the BF16, F16 or F32 values themselves.
    pub fn is_float(self) -> bool {
        self.element.bits() >= 16
    }

    /// Whether it is FP8 under a float scale.
    pub fn is_scaled_fp8(self) -> bool {
        matches!(self.element, Element::E4m3 | Element::E5m2) && self.family != Family::Mx
    }

    /// Bits per weight, not counting scales.
    pub fn bits(self) -> usize {
        self.family.codec().code_bits(self.element)
    }

    /// The format that describes this scheme best.
    pub fn format(self) -> Option<Format> {
        if let Family::Ggml(block_type) = self.family {
            return Format::all().find(|format| format.name() == block_type.size().name);
        }
        let is_alike = |format: &Format| {
            let row = format.traits();
            (row.element, format.bits(), row.rotated) == (self.element, self.bits(), self.rotation > 1)
        };
        let alike = || Format::all().filter(is_alike);
        alike().find(|format| format.traits().family == self.family).or_else(|| alike().next())
    }

    /// Rejects a magnitude that is not finite, or that would decode to infinity.
    pub fn check_amax(self, amax: f32) -> Result<f32, NonFinite> {
        NonFinite::check_below(amax, self.family.codec().limit(self.element))
    }
}

/// Everything that decides the codes of a run of whole rows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Encoding {
    pub scheme: Scheme,
    pub width: usize,
    /// Whether the even column goes in the high nibble.
    pub even_high: bool,
    /// Whether the formats below 8 bits try several scales and keep the best.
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
        let top = scheme.family.codec().top(scheme.element);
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
