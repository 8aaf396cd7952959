//! Asks the driver what this machine has.

use super::driver;
use crate::format::Format;
use crate::gpu::{Gpu, Probe, Sm};

/// Asks the driver about the GPUs, without making a CUDA context. It cannot fail: a missing or
/// broken driver is an answer, with a reason.
pub fn probe() -> Probe {
    let describe = |(ordinal, (name, sm, memory)): (u32, (String, Sm, u64))| {
        let families = [Format::Int8, Format::Fp8, Format::Mxfp8, Format::Nvfp4];
        Gpu { ordinal, name, sm, memory, native: families.into_iter().filter(|&format| sm.is_native(format)).collect() }
    };
    match driver::devices() {
        Ok(devices) => {
            let reason = devices.is_empty().then(|| "the CUDA driver reports no device".to_owned());
            Probe { gpus: (0..).zip(devices).map(describe).collect(), driver: driver::driver_version(), reason }
        }
        Err(cause) => Probe { gpus: Vec::new(), driver: None, reason: Some(cause.to_string()) },
    }
}
