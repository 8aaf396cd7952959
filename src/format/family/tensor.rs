//! One float scale for the whole tensor.

use safetensors::Dtype;

use super::{Codec, Rows, read_scaled, write_run};
use crate::format::{Encoding, Plane, Planes, Role};

pub(super) struct TensorScaled;

impl Codec for TensorScaled {
    fn side_planes(&self, _rows: usize, _width: usize) -> Planes<Option<Plane>> {
        Planes::default().and(Role::TensorScale, Dtype::F32, [1, 1])
    }

    fn encode(&self, encoding: &Encoding, rows: Rows, mut planes: Planes<&mut [u8]>) {
        write_run(encoding, &mut planes[Role::Codes][..], 0, rows.values, encoding.tensor_scale);
    }

    fn decode(&self, encoding: &Encoding, planes: Planes<&[u8]>, values: &mut [f32]) {
        read_scaled(encoding, planes[Role::Codes], values, |_| encoding.tensor_scale);
    }
}
