//! Loads the driver, and asks it about the devices.

use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};
use cudarc::driver::{DriverError, result};
use once_cell::sync::Lazy;

use crate::error::{Error, Result, bail, error};
use crate::gpu::Sm;

/// What the probe calls.
const PROBE_SYMBOLS: [&str; 6] =
    ["cuInit", "cuDeviceGetCount", "cuDeviceGet", "cuDeviceGetName", "cuDeviceGetAttribute", "cuDeviceTotalMem_v2"];

impl From<DriverError> for Error {
    fn from(failure: DriverError) -> Self {
        // By number, because a newer driver can return codes that cudarc's enum lacks.
        match failure.0 as u32 {
            2 => error!(OutOfMemory, "the GPU is out of memory (CUDA error 2)"),
            34 => error!(Cuda, "the CUDA library that was found is the toolkit's stub, not a driver (CUDA error 34)"),
            100 => error!(Cuda, "the CUDA driver finds no device (CUDA error 100)"),
            222 => error!(Cuda, "the NVIDIA driver is too old; 530 or later is needed (CUDA error 222)"),
            803 => error!(Cuda, "the NVIDIA driver and its kernel module differ in version (CUDA error 803)"),
            code => error!(Cuda, "the CUDA driver failed with error {code}"),
        }
    }
}

/// Turns a raw call's status into a result.
pub(super) fn check(status: CUresult) -> Result<()> {
    Ok(status.result()?)
}

/// cudarc panics on a missing library or function, so this comes before any call.
pub(super) fn require(symbols: &[&str]) -> Result<()> {
    // SAFETY: this loads the system's CUDA driver, whose initialisers are trusted.
    static IS_PRESENT: Lazy<bool> = Lazy::new(|| unsafe { sys::is_culib_present() });
    if !*IS_PRESENT {
        bail!(Cuda, "no NVIDIA driver is installed");
    }
    // SAFETY: the library is present, and each symbol is only looked up.
    match symbols.iter().find(|name| unsafe { sys::culib().get::<*const ()>(name.as_bytes()) }.is_err()) {
        Some(missing) => bail!(Cuda, "the CUDA library lacks {missing}; it is a stub, or too old"),
        None => Ok(()),
    }
}

/// Initialises the driver, which makes no context.
pub(super) fn init() -> Result<()> {
    require(&PROBE_SYMBOLS[..1])?;
    result::init()?;
    require(&PROBE_SYMBOLS)
}

pub(super) fn compute_capability(device: sys::CUdevice) -> Result<Sm> {
    // SAFETY: the driver is initialised, and it checks the device.
    let attribute = |which| unsafe { result::device::get_attribute(device, which) };
    let major = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok(Sm((10 * major + minor) as u32))
}

/// Each device's name, compute capability and memory.
pub(super) fn devices() -> Result<Vec<(String, Sm, u64)>> {
    init()?;
    let describe = |ordinal| {
        let device = result::device::get(ordinal)?;
        // SAFETY: the device came from the driver.
        let memory = unsafe { result::device::total_mem(device) }?;
        Ok((result::device::get_name(device)?, compute_capability(device)?, memory as u64))
    };
    (0..result::device::get_count()?).map(describe).collect()
}

/// The newest CUDA version that the driver supports.
pub(super) fn driver_version() -> Option<String> {
    require(&["cuDriverGetVersion"]).ok()?;
    let mut version = 0;
    // SAFETY: the function exists, and writes one integer.
    check(unsafe { sys::cuDriverGetVersion(&mut version) }).ok()?;
    Some(format!("{}.{}", version / 1000, version % 1000 / 10))
}
