//! NVFP4: an E4M3 scale for each block, times one float for the tensor.

use safetensors::Dtype;

use super::{Codec, Rows, read_scaled, write_calibrated, write_run};
use crate::format::element::{E2M1, E4M3};
use crate::format::feedback::Block;
use crate::format::magnitude::amax;
use crate::format::search::{e2m1_cost, e2m1_error, least_error};
use crate::format::{Element, Encoding, Plane, Planes, Role};

pub(crate) const NV_BLOCK: usize = 16;

/// The offsets from its absmax code at which the search tries a block's scale.
pub(crate) const NV_SEARCH: [i32; 8] = [-2, -1, 1, 2, 3, 4, 5, 6];

/// The calibrated search tries only the offsets that win most often. The others would cut squared error by 1 to 3%.
pub(crate) const CALIBRATED_SEARCH: [i32; 5] = [-1, 1, 4, 5, 6];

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

/// The E4M3 code of an NVFP4 block's scale.
fn nv_scale(encoding: &Encoding, block: &[f32]) -> u32 {
    let code = E4M3.encode(amax(block) / E2M1.largest / encoding.tensor_scale);
    if !encoding.search {
        return code;
    }
    let nearby = NV_SEARCH.iter().map(|&offset| code.wrapping_add_signed(offset));
    let error = |code| e2m1_error(block, encoding.tensor_scale * E4M3.decode(code));
    least_error(code, nearby.filter(|code| (1..=126).contains(code)), error)
}

/// Returns the scale code for calibrated rounding. The code is never zero, because feedback may still shift the values.
fn calibrated_scale(encoding: &Encoding, block: &Block, expected: &[f32]) -> u32 {
    let code = E4M3.encode(amax(expected) / E2M1.largest / encoding.tensor_scale).max(1);
    let nearby = CALIBRATED_SEARCH
        .iter()
        .filter(|_| encoding.search)
        .map(|&offset| code.saturating_add_signed(offset).clamp(1, 126));
    least_error(code, nearby, |code| e2m1_cost(block, expected, encoding.tensor_scale * E4M3.decode(code)))
}
