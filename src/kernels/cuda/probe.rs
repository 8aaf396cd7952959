//! Asks the driver about the devices. Nothing here makes a context.

use std::ffi::{CStr, c_int};

use cudarc::driver::sys::CUdevice;
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
};

use super::driver::{call, out_param};
use crate::format::Format;
use crate::kernels::gpu::{Gpu, Probe, Sm};
use crate::support::error::Result;

/// Asks the driver about the GPUs, without creating a CUDA context. This never fails: a missing or broken driver is
/// reported in [`Probe::reason`].
pub fn probe() -> Probe {
    let ask = || -> Result<Probe> {
        let gpus = (0..device_count()?).map(describe).collect::<Result<Vec<_>>>()?;
        let reason = gpus.is_empty().then(|| "the CUDA driver found no GPU".to_owned());
        // SAFETY: it writes one integer.
        let version = out_param(|version| unsafe { call!(cuDriverGetVersion(version)) }).ok();
        let driver = version.map(|version| format!("{}.{}", version / 1000, version % 1000 / 10));
        Ok(Probe { gpus, driver, reason })
    };
    ask().unwrap_or_else(|cause| Probe { gpus: Vec::new(), driver: None, reason: Some(cause.to_string()) })
}

fn describe(ordinal: u32) -> Result<Gpu> {
    let ((device, sm), mut name) = (device(ordinal)?, [0u8; 256]);
    // SAFETY: the first writes at most 255 bytes, which leaves a NUL at the end. The second writes one size.
    let memory = unsafe {
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        out_param(|bytes| call!(cuDeviceTotalMem_v2(bytes, device)))? as u64
    };
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
    let native = [Format::Int8, Format::Fp8, Format::Mxfp8, Format::Nvfp4].into_iter();
    Ok(Gpu { ordinal, name, sm, memory, native: native.filter(|&format| sm.is_native(format)).collect() })
}

/// Initialises the driver, and counts the devices.
pub(super) fn device_count() -> Result<u32> {
    // SAFETY: the first takes no pointer, and the second writes one integer.
    unsafe {
        call!(cuInit(0))?;
        Ok(out_param(|count| call!(cuDeviceGetCount(count)))? as u32)
    }
}

/// A device's handle and compute capability.
pub(super) fn device(ordinal: u32) -> Result<(CUdevice, Sm)> {
    // SAFETY: each writes one integer, and checks its other arguments.
    unsafe {
        let device = out_param(|device| call!(cuDeviceGet(device, ordinal as c_int)))?;
        let attribute = |which| out_param(|value| call!(cuDeviceGetAttribute(value, which, device)));
        Ok((device, Sm((10 * attribute(MAJOR)? + attribute(MINOR)?) as u32)))
    }
}

/// The device of this thread's current context, as `cudaSetDevice` leaves it; or else the first.
pub(crate) fn current_device() -> Result<u32> {
    // SAFETY: each writes no more than the one value that it is given.
    unsafe {
        call!(cuInit(0))?;
        if out_param(|context| call!(cuCtxGetCurrent(context)))?.is_null() {
            return Ok(0);
        }
        Ok(out_param(|device| call!(cuCtxGetDevice(device)))? as u32)
    }
}
