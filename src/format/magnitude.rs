//! Computes the amax (maximum absolute value), and defines the error for values that cannot be encoded.

use crate::support::error::{Error, error};

/// The largest magnitude. Comparing bits lets an infinity or a NaN win.
pub(crate) fn amax(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0))
}

/// A NaN, an infinity, or a value that overflows on its way to a code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NonFinite;

impl NonFinite {
    #[inline]
    pub fn check_below(amax: f32, limit: f32) -> Result<f32, Self> {
        if amax < limit { Ok(amax) } else { Err(Self) }
    }

    #[inline]
    pub fn check(amax: f32) -> Result<f32, Self> {
        if amax.is_finite() { Ok(amax) } else { Err(Self) }
    }
}

impl From<NonFinite> for Error {
    fn from(_: NonFinite) -> Self {
        error!(
            NonFinite,
            "found a NaN, an infinity, or a value too large for this format. \
             Check the source, or exclude the layer"
        )
    }
}
