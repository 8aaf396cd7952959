//! Asks the driver what this machine has.

use super::driver;
use crate::format::Format;
use crate::kernels::gpu::{Gpu, Probe, Sm};
use crate::support::error::Result;

/// Asks the driver about the GPUs, without making a CUDA context. It cannot fail: a missing or
/// broken driver is an answer, with a reason.
pub fn probe() -> Probe {
    let describe = |(ordinal, (name, sm, memory)): (u32, (String, Sm, u64))| {
        let families = [Format::Int8, Format::Fp8, Format::Mxfp8, Format::Nvfp4];
        Gpu { ordinal, name, sm, memory, native: families.into_iter().filter(|&format| sm.is_native(format)).collect() }
    };
    let ask = || -> Result<Probe> {
        let driver = driver::start()?;
        let gpus = (0..driver.count()?).map(|ordinal| Ok(describe((ordinal, driver.describe(ordinal)?))));
        let gpus = gpus.collect::<Result<Vec<_>>>()?;
        let reason = gpus.is_empty().then(|| "the CUDA driver reports no device".to_owned());
        Ok(Probe { gpus, driver: driver.version(), reason })
    };
    ask().unwrap_or_else(|cause| Probe { gpus: Vec::new(), driver: None, reason: Some(cause.to_string()) })
}
