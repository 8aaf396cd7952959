//! The quality to expect from a given weight error, in words that need no knowledge of formats.

use crate::support::text::named_enum;

named_enum! {
    /// How close a quantized model's output is expected to be to the original's. It is a rule of thumb, based on the
    /// weight error alone.
    Quality, "quality" {
        /// As in INT8.
        NearLossless = "near-lossless",
        /// As in FP8 and at 6 bits.
        High = "high",
        /// As at 5 bits.
        Medium = "medium",
        /// As in the better 4-bit formats.
        Reduced = "reduced",
        /// As in the coarser 4-bit formats and below.
        Low = "low",
    }
}

impl Quality {
    /// The quality for a relative L2 error of the weights.
    pub(crate) fn of_error(error: f64) -> Self {
        match error {
            ..0.012 => Self::NearLossless,
            ..0.03 => Self::High,
            ..0.06 => Self::Medium,
            ..0.1 => Self::Reduced,
            _ => Self::Low,
        }
    }

    /// Completes "The output should be ... the original".
    pub(crate) fn comparison(self) -> &'static str {
        match self {
            Self::NearLossless => "practically the same as",
            Self::High => "very close to",
            Self::Medium => "slightly worse than",
            Self::Reduced => "noticeably worse than",
            Self::Low => "much worse than",
        }
    }
}
