//! Loads the PTX that suits a card, when a kernel first needs it, and launches from it.

use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::Arc;

use once_cell::sync::OnceCell;

use super::driver::{Handle, answer};
use super::kernel::Kernel;
use super::resources::{Primary, Queue};
use crate::kernels::gpu::Sm;
use crate::support::error::Result;

const PORTABLE: &str = include_str!("../../../kernels/portable.ptx");
/// These two have only the kernels of `runs.cuh`, with the hardware's conversion to E4M3, and also that to E2M1.
const SM_89: &str = include_str!("../../../kernels/sm_89.ptx");
const BLACKWELL: &str = include_str!("../../../kernels/blackwell.ptx");

/// PTX that converts to E2M1 must name its very SM. These are the SMs, and the first PTX version that knows each.
const E2M1_VERSIONS: [(u32, &str); 4] = [(100, "8.6"), (103, "8.8"), (120, "8.7"), (121, "8.8")];

pub(super) struct Modules {
    primary: Arc<Primary>,
    portable: OnceCell<Handle>,
    newest: OnceCell<Option<Handle>>,
}

impl Modules {
    pub fn new(primary: &Arc<Primary>) -> Self {
        Self { primary: primary.clone(), portable: OnceCell::new(), newest: OnceCell::new() }
    }

    pub fn has_any(&self) -> bool {
        self.loaded().next().is_some()
    }

    fn loaded(&self) -> impl Iterator<Item = Handle> {
        self.portable.get().copied().into_iter().chain(self.newest.get().copied().flatten())
    }

    /// Safety: as for the queue's methods. `argument` is what the kernel takes.
    pub unsafe fn launch<T>(&self, queue: &Queue, kernel: &Kernel, mut argument: T) -> Result<()> {
        let (calls, module) = (self.primary.calls, self.module_of(kernel)?);
        let (&Kernel { blocks, threads, .. }, name) = (kernel, CString::new(&*kernel.name).unwrap_or_default());
        let mut arguments = [(&raw mut argument).cast()];
        // SAFETY: the caller's promise. The driver copies the argument during the call.
        unsafe {
            let function = answer(Handle::NULL, |found| (calls.cuModuleGetFunction)(found, module, name.as_ptr()))?;
            let arguments = arguments.as_mut_ptr();
            (calls.cuLaunchKernel)(function, blocks, 1, 1, threads, 1, 1, 0, queue.stream, arguments, null_mut())
                .check()
        }
    }

    /// The context is current.
    fn module_of(&self, kernel: &Kernel) -> Result<Handle> {
        let load = |ptx: &str, module: *mut Handle| {
            let ptx = CString::new(ptx).unwrap_or_default();
            // SAFETY: the PTX ends in a NUL, and the call writes one handle.
            unsafe { (self.primary.calls.cuModuleLoadData)(module, ptx.as_ptr()) }
        };
        let load_newest = || {
            for ptx in newer_ptx(self.primary.sm) {
                let mut module = Handle::NULL;
                let status = load(&ptx, &raw mut module);
                if !status.refuses_ptx() {
                    return status.check().map(|()| Some(module));
                }
            }
            Ok(None)
        };
        if kernel.is_in_every_ptx
            && let Some(newest) = self.newest.get_or_try_init(load_newest)?
        {
            return Ok(*newest);
        }
        self.portable.get_or_try_init(|| answer(Handle::NULL, |module| load(PORTABLE, module))).copied()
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

impl Drop for Modules {
    fn drop(&mut self) {
        // SAFETY: each is loaded, and every call waits for its kernels before it returns.
        self.loaded().for_each(|module| self.primary.release(|calls| unsafe { (calls.cuModuleUnload)(module) }));
    }
}
