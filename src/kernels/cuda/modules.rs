//! Loads the PTX that suits a card, when a kernel first needs it, and launches from it.

use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::CUmodule;
use once_cell::sync::OnceCell;

use super::driver::{Failure, call, out_param};
use super::kernel::Kernel;
use super::resources::{Owned, Primary, Queue};
use crate::kernels::gpu::Sm;
use crate::support::error::Result;

const PORTABLE: &str = include_str!("../../../kernels/portable.ptx");
/// These variants contain only the kernels of `runs.cuh`. Both use hardware E4M3 conversion, and `BLACKWELL` also uses
/// hardware E2M1 conversion.
const SM_89: &str = include_str!("../../../kernels/sm_89.ptx");
const BLACKWELL: &str = include_str!("../../../kernels/blackwell.ptx");

/// PTX that converts to E2M1 must target an exact SM. This lists each such SM and the first PTX version to support it.
const E2M1_VERSIONS: [(u32, &str); 4] = [(100, "8.6"), (103, "8.8"), (120, "8.7"), (121, "8.8")];

pub(super) struct Modules {
    primary: Arc<Primary>,
    portable: OnceCell<Owned<CUmodule>>,
    newest: OnceCell<Option<Owned<CUmodule>>>,
}

impl Modules {
    pub fn new(primary: &Arc<Primary>) -> Self {
        Self { primary: primary.clone(), portable: OnceCell::new(), newest: OnceCell::new() }
    }

    pub fn has_any(&self) -> bool {
        self.portable.get().is_some() || self.newest.get().is_some_and(Option::is_some)
    }

    /// Safety: as for the queue's methods. `argument` is what the kernel takes.
    pub unsafe fn launch<T>(&self, queue: &Queue, kernel: &Kernel, mut argument: T) -> Result<()> {
        let module = self.module_of(kernel)?.handle;
        let (&Kernel { blocks, threads, .. }, name) = (kernel, CString::new(&*kernel.name).unwrap_or_default());
        let mut arguments = [(&raw mut argument).cast()];
        // SAFETY: guaranteed by the caller. The driver copies the argument during the call.
        unsafe {
            let function = out_param(|function| call!(cuModuleGetFunction(function, module, name.as_ptr())))?;
            let arguments = arguments.as_mut_ptr();
            Ok(call!(cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, queue.stream, arguments, null_mut()))?)
        }
    }

    fn module_of(&self, kernel: &Kernel) -> Result<&Owned<CUmodule>, Failure> {
        let load_newest = || {
            let mut outcomes = newer_ptx(self.primary.sm).into_iter().map(|ptx| self.load(&ptx));
            outcomes.find(|outcome| !outcome.as_ref().is_err_and(|failure| failure.refuses_ptx())).transpose()
        };
        if kernel.is_in_every_ptx
            && let Some(newest) = self.newest.get_or_try_init(load_newest)?
        {
            return Ok(newest);
        }
        self.portable.get_or_try_init(|| self.load(PORTABLE))
    }

    fn load(&self, ptx: &str) -> Result<Owned<CUmodule>, Failure> {
        let ptx = CString::new(ptx).unwrap_or_default();
        // SAFETY: the PTX ends in a NUL, and loading writes one handle. No kernel is running when the module is
        // unloaded, because every call waits for its kernels before it returns.
        unsafe {
            let load = |module| call!(cuModuleLoadData(module, ptx.as_ptr().cast()));
            Owned::new(&self.primary, load, |module| call!(cuModuleUnload(module)))
        }
    }
}

/// The PTX to try before the portable one, the best first.
fn newer_ptx(sm: Sm) -> Vec<String> {
    if sm.0 < 89 || crate::support::text::is_switched_on("LOADQUANT_PORTABLE_PTX") {
        return Vec::new();
    }
    let blackwell = E2M1_VERSIONS.iter().find(|&&(known, _)| known == sm.0).map(|(_, version)| {
        let named = BLACKWELL.replacen(".target sm_89", &format!(".target {sm}a"), 1);
        named.replacen(".version 8.1", &format!(".version {version}"), 1)
    });
    blackwell.into_iter().chain([SM_89.to_owned()]).collect()
}
