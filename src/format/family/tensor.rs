//! One float scale for the whole tensor.

use safetensors::Dtype;

use super::{Codec, Rows, read_scaled, write_calibrated, write_run};
use crate::format::{Encoding, Plane, Planes, Role};

pub(super) struct TensorScaled;

impl Codec for TensorScaled {
    fn side_planes(&self, _rows: usize, _width: usize) -> Planes<Option<Plane>> {
        Planes::default().and(Role::TensorScale, Dtype::F32, [1, 1])
    }

    fn encode(&self, encoding: &Encoding, rows: Rows, mut planes: Planes<&mut [u8]>) {
        let (codes, scale) = (&mut planes[Role::Codes][..], encoding.tensor_scale);
        match rows.feedback {
            None => write_run(encoding, codes, 0, rows.values, scale),
            Some(feedback) => write_calibrated(encoding, feedback, rows.values, codes, |_, _, _| scale),
        }
    }

    fn decode(&self, encoding: &Encoding, planes: Planes<&[u8]>, values: &mut [f32]) {
        read_scaled(encoding, planes[Role::Codes], values, |_| encoding.tensor_scale);
    }
}
