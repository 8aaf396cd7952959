//! NVFP4: an E4M3 scale for each block, times one float for the tensor.

use safetensors::Dtype;

use super::{Codec, Rows, read_scaled, write_calibrated, write_run};
use crate::format::element::{E2M1, E4M3};
use crate::format::feedback::Block;
use crate::format::magnitude::amax;
use crate::format::search::{e2m1_cost, least_error};
use crate::format::{Element, Encoding, Plane, Planes, Role};

pub(crate) const NV_BLOCK: usize = 16;

/// The best scales map a block's amax close to one of E2M1's two largest values, 6 and 4. Each entry is a multiple of
/// the absmax scale, and the offsets from its code that the search tries. All other codes would cut the error by 0.1%
/// on trained weights, and by 0.4% on uniform ones.
pub(crate) const NV_TRIALS: [(f32, [i32; 3]); 2] = [(0.97, [0, -1, 1]), (1.46, [0, -1, 1])];
/// The search's rounding is wrong for a quotient within a few ULPs below 2 or 4, and weights that were quantized before
/// can land there. So it tries each scale times this factor, which moves their quotients just above.
pub(crate) const NV_NUDGE: f32 = 1.0 - 1.0 / (1 << 20) as f32;

pub(super) struct Nv;

impl Codec for Nv {
    fn side_planes(&self, rows: usize, width: usize) -> Planes<Option<Plane>> {
        let blocks = Planes::default().and(Role::BlockScale, Dtype::F8_E4M3, [rows, width / NV_BLOCK]);
        blocks.and(Role::TensorScale, Dtype::F32, [1, 1])
    }

    fn encode(&self, encoding: &Encoding, rows: Rows, mut planes: Planes<&mut [u8]>) {
        if let Some(feedback) = rows.feedback {
            let Planes([codes, scales, ..]) = planes;
            return write_calibrated(encoding, feedback, rows.values, codes, |row, block, expected| {
                let code = calibrated_scale(encoding, block, expected);
                scales[(row * encoding.width + block.start) / NV_BLOCK] = code as u8;
                encoding.tensor_scale * E4M3.decode(code)
            });
        }
        for (index, block) in rows.values.chunks_exact(NV_BLOCK).enumerate() {
            let code = nv_scale(encoding, block);
            planes[Role::BlockScale][index] = code as u8;
            let scale = encoding.tensor_scale * E4M3.decode(code);
            write_run(encoding, &mut planes[Role::Codes][..], index * NV_BLOCK, block, scale);
        }
    }

    fn decode(&self, encoding: &Encoding, planes: Planes<&[u8]>, values: &mut [f32]) {
        let scale_at = |index: usize| E4M3.decode(planes[Role::BlockScale][index / NV_BLOCK].into());
        read_scaled(encoding, planes[Role::Codes], values, |index| encoding.tensor_scale * scale_at(index));
    }

    fn top(&self, element: Element) -> f32 {
        element.largest() * E4M3.largest
    }
}

/// The scale that maps a block's amax to E2M1's largest value, before it is rounded to E4M3.
fn absmax_scale(encoding: &Encoding, values: &[f32]) -> f32 {
    amax(values) / E2M1.largest / encoding.tensor_scale
}

/// The E4M3 code of an NVFP4 block's scale.
fn nv_scale(encoding: &Encoding, values: &[f32]) -> u32 {
    let absmax_scale = absmax_scale(encoding, values);
    if encoding.search && absmax_scale > 0.0 {
        searched_scale(encoding, None, values)
    } else {
        E4M3.encode(absmax_scale)
    }
}

/// Returns the scale code for calibrated rounding. The code is never zero, because feedback may still shift the values.
fn calibrated_scale(encoding: &Encoding, block: &Block, expected: &[f32]) -> u32 {
    match encoding.search {
        true => searched_scale(encoding, Some(block), expected),
        false => E4M3.encode(absmax_scale(encoding, expected)).max(1),
    }
}

fn searched_scale(encoding: &Encoding, block: Option<&Block>, values: &[f32]) -> u32 {
    let codes = NV_TRIALS.map(|(multiple, offsets)| {
        let centre = E4M3.encode(absmax_scale(encoding, values) * multiple);
        offsets.map(|offset| centre.saturating_add_signed(offset).clamp(1, 126))
    });
    let cost = |code| {
        let factor = E4M3.decode(code);
        e2m1_cost(block, values, encoding.tensor_scale * NV_NUDGE * factor) * factor * factor
    };
    least_error(codes[0][0], codes.as_flattened()[1..].iter().copied(), cost)
}
