//! Converts between `lq_entry` and the library's validated tensors.

use std::ffi::CString;
use std::ptr::{null, null_mut};

use safetensors::Dtype;

use super::types::*;
use super::{array, c_string, string};
use crate::support::error::{Result, bail, error};
use crate::support::memory::{Device, Region};
use crate::table::{MAX_DIMENSIONS, Strides, Tensor, TensorInfo};

const DTYPES: [(lq_dtype, Dtype); 22] = [
    (LQ_DTYPE_BF16, Dtype::BF16),
    (LQ_DTYPE_F16, Dtype::F16),
    (LQ_DTYPE_F32, Dtype::F32),
    (LQ_DTYPE_F64, Dtype::F64),
    (LQ_DTYPE_F8_E4M3, Dtype::F8_E4M3),
    (LQ_DTYPE_F8_E5M2, Dtype::F8_E5M2),
    (LQ_DTYPE_F8_E8M0, Dtype::F8_E8M0),
    (LQ_DTYPE_U8, Dtype::U8),
    (LQ_DTYPE_I8, Dtype::I8),
    (LQ_DTYPE_U16, Dtype::U16),
    (LQ_DTYPE_I16, Dtype::I16),
    (LQ_DTYPE_U32, Dtype::U32),
    (LQ_DTYPE_I32, Dtype::I32),
    (LQ_DTYPE_U64, Dtype::U64),
    (LQ_DTYPE_I64, Dtype::I64),
    (LQ_DTYPE_BOOL, Dtype::BOOL),
    (LQ_DTYPE_C64, Dtype::C64),
    (LQ_DTYPE_F4, Dtype::F4),
    (LQ_DTYPE_F6_E2M3, Dtype::F6_E2M3),
    (LQ_DTYPE_F6_E3M2, Dtype::F6_E3M2),
    (LQ_DTYPE_F8_E4M3FNUZ, Dtype::F8_E4M3FNUZ),
    (LQ_DTYPE_F8_E5M2FNUZ, Dtype::F8_E5M2FNUZ),
];

pub(super) fn dtype_of(number: lq_dtype) -> Result<Dtype> {
    let known = DTYPES.iter().find(|(known, _)| *known == number);
    known.map(|&(_, dtype)| dtype).ok_or_else(|| error!(InvalidTensor, "unknown dtype {number}"))
}

/// Validates an array of entries. `is_output` says that their data is there to be written.
///
/// Safety: the entries' pointers are null or as `lq_entry` describes, and their data outlives
/// the tensors.
pub(super) unsafe fn import_all(entries: &[lq_entry], is_output: bool) -> Result<Vec<Tensor<'static>>> {
    let import_one = |(index, entry): (usize, &lq_entry)| {
        // SAFETY: the caller's promise.
        unsafe {
            let name = string(entry.name, "its name").map_err(|failure| failure.within(format!("entry {index}")))?;
            import(name, entry, is_output).map_err(|failure| failure.in_tensor(name))
        }
    };
    entries.iter().enumerate().map(import_one).collect()
}

/// Safety: as for [`import_all`].
unsafe fn import(name: &str, entry: &lq_entry, is_output: bool) -> Result<Tensor<'static>> {
    let dtype = dtype_of(entry.dtype)?;
    let device = match entry.device {
        LQ_DEVICE_CPU => Device::Cpu,
        LQ_DEVICE_CUDA => Device::Cuda(entry.ordinal),
        other => bail!(InvalidTensor, "unknown device {other}"),
    };
    if entry.flags & !u64::from(LQ_ENTRY_OVERWRITE | LQ_ENTRY_TABLE_OWNED) != 0 {
        bail!(InvalidTensor, "unknown flags {:#x}", entry.flags);
    }
    let ndim = entry.ndim as usize;
    if ndim > MAX_DIMENSIONS {
        bail!(InvalidTensor, "it has {ndim} dimensions, and the limit is {MAX_DIMENSIONS}");
    }
    // SAFETY: the caller's promise.
    let sizes = unsafe { array(entry.shape, ndim, "its shape") }?;
    let shape: Result<Vec<usize>, _> = sizes.iter().map(|&size| size.try_into()).collect();
    let shape = shape.map_err(|_| error!(InvalidTensor, "its shape {sizes:?} has a negative size"))?;
    let info = TensorInfo::new(name, dtype, shape)?.on(device);

    let strides = match entry.strides.is_null() {
        true => None,
        // SAFETY: the caller's promise.
        false => Strides::new(&info, unsafe { array(entry.strides, ndim, "its strides") }?)?,
    };
    let (origin, span) = strides.as_ref().map_or((0, info.byte_len()), |strides| (strides.origin, strides.span));
    if entry.byte_len < span as u64 || (entry.strides.is_null() && entry.byte_len != span as u64) {
        bail!(InvalidTensor, "its length is {} bytes, but its shape {sizes:?} of {dtype} needs {span}", entry.byte_len);
    }
    let writable = is_output || entry.flags & u64::from(LQ_ENTRY_OVERWRITE) != 0;
    if writable && strides.is_some() {
        bail!(InvalidTensor, "only a contiguous tensor can be written to");
    }
    let address = entry.data.expose_provenance();
    let region = match address.checked_sub(origin).filter(|start| start.checked_add(span).is_some()) {
        _ if address == 0 => None,
        // SAFETY: the caller vouches for the bytes that the shape and strides reach.
        Some(start) => Some(unsafe { Region::from_raw(start, span, device, writable) }),
        None => bail!(InvalidTensor, "its data pointer and size overflow the address space"),
    };
    Ok(Tensor { info, region, strides: strides.map(Box::new), owner: entry.owner.expose_provenance() })
}

/// An `lq_entry` together with the name and arrays that it points to.
pub(super) struct Exported {
    pub entry: lq_entry,
    _backing: (CString, Vec<i64>, Option<Vec<i64>>),
}

impl Exported {
    /// An entry with no data.
    pub fn described(info: &TensorInfo) -> Self {
        Self::new(&Tensor::described(info.clone()))
    }

    pub fn new(tensor: &Tensor) -> Self {
        let info = &tensor.info;
        let element = (info.dtype().bitsize() / 8) as isize;
        let name = c_string(info.name());
        let shape: Vec<_> = info.shape().iter().map(|&size| size as i64).collect();
        let in_elements = |strides: &Strides| strides.steps.iter().map(|step| (step / element) as i64).collect();
        let strides: Option<Vec<_>> = tensor.strides.as_deref().map(in_elements);
        let (device, ordinal) = match info.device() {
            Device::Cpu => (LQ_DEVICE_CPU, 0),
            Device::Cuda(ordinal) => (LQ_DEVICE_CUDA, ordinal),
        };
        let flags = match &tensor.region {
            Some(region) if region.is_owned() => LQ_ENTRY_TABLE_OWNED,
            _ if tensor.is_writable() => LQ_ENTRY_OVERWRITE,
            _ => 0,
        };
        let entry = lq_entry {
            name: name.as_ptr(),
            data: tensor.address().map_or(null_mut(), std::ptr::with_exposed_provenance_mut),
            byte_len: tensor.strides.as_ref().map_or(info.byte_len(), |strides| strides.span) as u64,
            shape: shape.as_ptr(),
            strides: strides.as_ref().map_or(null(), Vec::as_ptr),
            ndim: shape.len() as u32,
            dtype: DTYPES.iter().find(|(_, dtype)| *dtype == info.dtype()).map_or(0, |&(number, _)| number),
            device,
            ordinal,
            flags: flags.into(),
            owner: std::ptr::with_exposed_provenance_mut(tensor.owner),
        };
        Self { entry, _backing: (name, shape, strides) }
    }
}
