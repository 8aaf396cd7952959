//! Values with no scale: BF16, F16 and F32, and FP8 that was merely cast.

use super::{Codec, Rows, read_scaled, write_run};
use crate::format::{Element, Encoding, Planes, Role};

pub(super) struct Unscaled;

impl Codec for Unscaled {
    fn encode(&self, encoding: &Encoding, rows: Rows, mut planes: Planes<&mut [u8]>) {
        write_run(encoding, &mut planes[Role::Codes][..], 0, rows.values, 1.0);
    }

    fn decode(&self, encoding: &Encoding, planes: Planes<&[u8]>, values: &mut [f32]) {
        read_scaled(encoding, planes[Role::Codes], values, |_| 1.0);
    }

    /// Halfway from the largest value to the next power of two, a magnitude rounds up.
    fn limit(&self, element: Element) -> f32 {
        match element {
            Element::Bf16 => f32::from_bits(0x7f7f_8000),
            Element::F16 => 65520.0,
            _ => f32::INFINITY,
        }
    }
}
