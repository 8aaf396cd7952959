//! MXFP8 and MXFP4: a power of two, as an E8M0 byte, for each block.

use safetensors::Dtype;

use super::{Codec, Rows, read_scaled, write_calibrated, write_run};
use crate::format::element::{decode_e8m0, power_of_two};
use crate::format::magnitude::amax;
use crate::format::search::{e2m1_cost, e2m1_error, least_error};
use crate::format::{Element, Encoding, Plane, Planes, Role};

pub(crate) const MX_BLOCK: usize = 32;

/// Calibrated rounding limits a block's amax to this multiple of the row's amax, so that errors cannot compound.
pub(crate) const CALIBRATED_REACH: f32 = 2.0;

pub(super) struct Mx;

impl Codec for Mx {
    fn side_planes(&self, rows: usize, width: usize) -> Planes<Option<Plane>> {
        // One of ComfyUI's two file readers has no F8_E8M0.
        Planes::default().and(Role::BlockScale, Dtype::U8, [rows, width / MX_BLOCK])
    }

    fn encode(&self, encoding: &Encoding, rows: Rows, mut planes: Planes<&mut [u8]>) {
        if let Some(feedback) = rows.feedback {
            let Planes([codes, scales, ..]) = planes;
            let row_amax: Vec<_> = rows.values.chunks_exact(encoding.width).map(amax).collect();
            return write_calibrated(encoding, feedback, rows.values, codes, |row, block, expected| {
                let amax = amax(expected).min(CALIBRATED_REACH * row_amax[row]);
                let byte = mx_scale(encoding, amax, |scale| e2m1_cost(Some(block), expected, scale) * scale * scale);
                scales[(row * encoding.width + block.start) / MX_BLOCK] = byte;
                decode_e8m0(byte)
            });
        }
        for (index, block) in rows.values.chunks_exact(MX_BLOCK).enumerate() {
            let byte = mx_scale(encoding, amax(block), |scale| e2m1_error(block, scale));
            planes[Role::BlockScale][index] = byte;
            let scale = if amax(block) == 0.0 { 0.0 } else { decode_e8m0(byte) };
            write_run(encoding, &mut planes[Role::Codes][..], index * MX_BLOCK, block, scale);
        }
    }

    fn decode(&self, encoding: &Encoding, planes: Planes<&[u8]>, values: &mut [f32]) {
        let scale_at = |index: usize| decode_e8m0(planes[Role::BlockScale][index / MX_BLOCK]);
        read_scaled(encoding, planes[Role::Codes], values, scale_at);
    }

    /// The scale is rounded up, so the largest values can round up to 2^128.
    fn limit(&self, element: Element) -> f32 {
        if element == Element::E4m3 { 248.0 * power_of_two(120) } else { 3.5 * power_of_two(126) }
    }
}

/// The E8M0 byte of the smallest `e` with `amax <= largest * 2^e`; for E2M1's search, the better
/// of `e` and `e - 1`.
fn mx_scale(encoding: &Encoding, amax: f32, error: impl Fn(f32) -> f32) -> u8 {
    let element = encoding.scheme.element;
    let (amax, largest) = (amax.to_bits(), element.largest().to_bits());
    let rounds_up = amax & 0x7f_ffff > largest & 0x7f_ffff;
    let byte = ((amax >> 23) + 127 + u32::from(rounds_up)).saturating_sub(largest >> 23) as u8;
    if !encoding.search || element != Element::E2m1 || byte == 0 {
        return byte;
    }
    least_error(byte, [byte - 1], |byte| error(decode_e8m0(byte)))
}
