//! One tensor: its description, and its data.

use super::{Strides, TensorInfo};
use crate::support::error::{Result, error};
use crate::support::memory::{Device, Region};

/// A tensor's description and, unless it is only to be planned, its data.
pub struct Tensor<'a> {
    pub(crate) info: TensorInfo,
    pub(crate) region: Option<Region<'a>>,
    /// Absent for row-major data.
    pub(crate) strides: Option<Box<Strides>>,
    /// An opaque value that a C caller attaches to the tensor.
    pub(crate) owner: usize,
}

impl<'a> Tensor<'a> {
    /// A tensor with no data, which is enough to plan.
    pub fn described(info: TensorInfo) -> Self {
        Self { info, region: None, strides: None, owner: 0 }
    }

    /// Borrows row-major, little-endian bytes, which are only read.
    pub fn new(info: TensorInfo, bytes: &'a [u8]) -> Result<Self> {
        Self::checked(info, Region::from_slice(bytes))
    }

    /// Borrows bytes that may be written: an output, or a source that its codes may overwrite.
    pub fn writable(info: TensorInfo, bytes: &'a mut [u8]) -> Result<Self> {
        Self::checked(info, Region::from_mut_slice(bytes))
    }

    fn checked(info: TensorInfo, region: Region<'a>) -> Result<Self> {
        let (len, needed) = (region.addresses().len(), info.byte_len());
        if len != needed {
            let (shape, dtype) = (info.shape(), info.dtype());
            let fault =
                error!(InvalidTensor, "the data has {len} bytes, but shape {shape:?} of {dtype} needs {needed}");
            return Err(fault.in_tensor(info.name()));
        }
        Ok(Self::in_region(info.on(Device::Cpu), region))
    }

    pub(crate) fn in_region(info: TensorInfo, region: Region<'a>) -> Self {
        Self { region: Some(region), ..Self::described(info) }
    }

    /// The tensor's name, dtype, shape and device.
    pub fn info(&self) -> &TensorInfo {
        &self.info
    }

    /// Returns the data, if it is contiguous and in host memory.
    pub fn bytes(&self) -> Option<&[u8]> {
        self.region.as_ref().filter(|_| self.strides.is_none())?.bytes()
    }

    /// The address of the first element.
    pub(crate) fn address(&self) -> Option<usize> {
        Some(self.region.as_ref()?.addresses().start + self.strides.as_ref().map_or(0, |strides| strides.origin))
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.region.as_ref().is_some_and(Region::is_writable)
    }

    pub(crate) fn require_data(&self) -> Result<()> {
        match self.region {
            None if self.info.byte_len() > 0 => {
                Err(error!(InvalidArgument, "the data pointer is null").in_tensor(self.info.name()))
            }
            _ => Ok(()),
        }
    }
}

/// Finds a writable tensor that shares bytes with another. The writable one comes first.
pub(crate) fn find_overlap<'t, 'a: 't>(tensors: impl Iterator<Item = &'t Tensor<'a>>) -> Option<[&'t str; 2]> {
    let spans = tensors.filter_map(|tensor| Some((tensor.region.as_ref()?.addresses(), tensor)));
    let mut spans: Vec<_> = spans.filter(|(span, _)| !span.is_empty()).collect();
    spans.sort_by_key(|(span, tensor)| (tensor.info.device(), span.start));
    // Whatever overlaps an earlier span overlaps the one that reaches furthest.
    let mut furthest: Option<(usize, &Tensor)> = None;
    for (span, tensor) in spans {
        match furthest.filter(|(end, earlier)| earlier.info.device() == tensor.info.device() && span.start < *end) {
            Some((_, earlier)) if earlier.is_writable() => return Some([earlier.info.name(), tensor.info.name()]),
            Some((_, earlier)) if tensor.is_writable() => return Some([tensor.info.name(), earlier.info.name()]),
            Some((end, _)) if span.end <= end => {}
            _ => furthest = Some((span.end, tensor)),
        }
    }
    None
}
