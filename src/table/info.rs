//! What describes a tensor, without its data.

use std::sync::Arc;

use safetensors::Dtype;
use smallvec::SmallVec;

use crate::support::error::{Result, error};
use crate::support::memory::Device;

pub(crate) const MAX_DIMENSIONS: usize = 32;

/// The maximum tensor size. It is low enough that padding or widening a tensor cannot overflow.
const MAX_BYTES: usize = 1 << 48;

pub(crate) type Shape = SmallVec<[usize; 2]>;

/// A tensor's name, dtype, shape and device. Its size is known not to overflow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    // A plan may describe millions of tensors, so cloning a matrix's `TensorInfo` must not allocate.
    name: Arc<str>,
    dtype: Dtype,
    shape: Shape,
    device: Device,
}

impl TensorInfo {
    /// Describes a host tensor.
    pub fn new(name: impl Into<String>, dtype: Dtype, shape: impl Into<Vec<usize>>) -> Result<Self> {
        let info =
            Self { name: name.into().into(), dtype, shape: Shape::from_slice(&shape.into()), device: Device::Cpu };
        let shape = &info.shape;
        let bits = shape.iter().try_fold(dtype.bitsize(), |bits, &size| bits.checked_mul(size.max(1)));
        let fault = if info.name.contains('\0') {
            "the name contains a NUL character".to_owned()
        } else if shape.len() > MAX_DIMENSIONS {
            format!("{} dimensions exceed the limit of {MAX_DIMENSIONS}", shape.len())
        } else if bits.is_none_or(|bits| bits / 8 > MAX_BYTES) {
            format!("shape {shape:?} overflows the maximum tensor size")
        } else if !(info.elements() * dtype.bitsize()).is_multiple_of(8) {
            format!("shape {shape:?} of {dtype} is not a whole number of bytes")
        } else {
            return Ok(info);
        };
        Err(error!(InvalidTensor, "{fault}").in_tensor(&info.name))
    }

    /// The tensor's key.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The tensor's shape, outermost dimension first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The device that holds the data.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size of a contiguous copy.
    pub fn byte_len(&self) -> usize {
        self.elements() * self.dtype.bitsize() / 8
    }

    pub(crate) fn on(self, device: Device) -> Self {
        Self { device, ..self }
    }

    pub(crate) fn rename(&mut self, name: &str) {
        self.name = name.into();
    }

    pub(crate) fn shared_name(&self) -> Arc<str> {
        self.name.clone()
    }

    /// Keeps one copy of the name, if `other` has the same.
    pub(crate) fn share_name(&mut self, other: &Self) {
        if self.name == other.name {
            self.name = other.shared_name();
        }
    }
}
