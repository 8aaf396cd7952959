//! Owners of the driver's objects. Each leaves the caller's context current.

use std::ffi::c_int;
use std::sync::Arc;

use super::driver::{self, Handle, Status, Working, answer};
use crate::kernels::gpu::Sm;
use crate::support::error::{Result, bail};
use crate::support::memory::{Device, Region};

/// A reference to a device's primary context, the one that PyTorch uses too.
pub(super) struct Primary {
    pub calls: &'static Working,
    pub ordinal: u32,
    pub sm: Sm,
    device: c_int,
    context: Handle,
}

/// Restores the caller's context when it is dropped.
pub(super) struct Current(&'static Working, Handle);

impl Primary {
    pub fn retain(ordinal: u32) -> Result<Arc<Self>> {
        let (driver, calls) = (driver::start()?, Working::get()?);
        let count = driver.count()?;
        if ordinal >= count {
            bail!(Cuda, "there is no GPU {ordinal}; the driver reports {count}");
        }
        let device = driver.device(ordinal)?;
        let sm = driver.compute_capability(device)?;
        if sm.0 < 75 {
            bail!(Cuda, "GPU {ordinal} is {sm}, and the kernels need sm_75 or later");
        }
        // SAFETY: the device came from the driver, and `drop` releases the reference.
        let context = answer(Handle::NULL, |context| unsafe { (calls.cuDevicePrimaryCtxRetain)(context, device) })?;
        Ok(Arc::new(Self { calls, ordinal, sm, device, context }))
    }

    /// Makes this context current until the guard is dropped.
    pub fn enter(&self) -> Result<Current> {
        // SAFETY: the first writes one handle, and the context is retained.
        unsafe {
            let previous = Current(self.calls, answer(Handle::NULL, |context| (self.calls.cuCtxGetCurrent)(context))?);
            (self.calls.cuCtxSetCurrent)(self.context).check()?;
            Ok(previous)
        }
    }

    /// Frees something in this context. Nothing more can be done if that fails twice.
    pub fn release(&self, free: impl FnOnce(&Working) -> Status) {
        let _current = self.enter().or_else(|_| self.enter());
        let _ = free(self.calls);
    }

    /// Refuses an address that is not this GPU's memory, before a kernel can fault on it.
    pub fn check_owns(&self, address: usize) -> Result<()> {
        const DEVICE_ORDINAL: c_int = 9;
        let (_current, mut ordinal) = (self.enter()?, -1);
        // SAFETY: this attribute is one integer, and the driver accepts any address.
        let status = unsafe { (self.calls.cuPointerGetAttribute)(&raw mut ordinal, DEVICE_ORDINAL, address as u64) };
        if status != Status::INVALID_VALUE {
            status.check()?;
        }
        if ordinal != self.ordinal as c_int {
            bail!(InvalidArgument, "its pointer is not memory of GPU {}", self.ordinal);
        }
        Ok(())
    }

    pub fn wait_for_all_streams(&self) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: it takes no argument.
        unsafe { (self.calls.cuCtxSynchronize)() }.check()
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        // SAFETY: this releases the reference that `retain` took.
        let _ = unsafe { (self.calls.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: it was current a moment ago, or is null.
        let restore = || unsafe { (self.0.cuCtxSetCurrent)(self.1) }.check();
        let _ = restore().or_else(|_| restore());
    }
}

/// A stream that work is put on. No work outlives it, even after an error.
///
/// Its unsafe methods need the context to be current, and the memory that they name to stay valid, and to be left alone
/// by the host, until the queue is finished or dropped.
pub(super) struct Queue<'a> {
    primary: &'a Primary,
    pub stream: Handle,
    is_finished: bool,
}

impl<'a> Queue<'a> {
    /// `stream` is our own, or one that the caller vouches for.
    pub fn on(primary: &'a Primary, stream: Handle) -> Self {
        Self { primary, stream, is_finished: false }
    }

    pub unsafe fn upload(&self, to: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { (self.primary.calls.cuMemcpyHtoDAsync_v2)(to, from.as_ptr(), from.len(), self.stream) }.check()
    }

    pub unsafe fn download(&self, to: &mut [u8], from: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { (self.primary.calls.cuMemcpyDtoHAsync_v2)(to.as_mut_ptr(), from, to.len(), self.stream) }.check()
    }

    pub unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { (self.primary.calls.cuMemcpyDtoDAsync_v2)(to, from, len, self.stream) }.check()
    }

    pub unsafe fn clear(&self, address: u64, len: usize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { (self.primary.calls.cuMemsetD8Async)(address, 0, len, self.stream) }.check()
    }

    /// Waits for the work. Memory may be freed next, so after a failure `drop` tries again.
    pub fn finish(mut self) -> Result<()> {
        self.wait()?;
        self.is_finished = true;
        Ok(())
    }

    fn wait(&self) -> Result<()> {
        let _current = self.primary.enter()?;
        // SAFETY: the stream is valid; see `on`.
        unsafe { (self.primary.calls.cuStreamSynchronize)(self.stream) }.check()
    }
}

impl Drop for Queue<'_> {
    fn drop(&mut self) {
        if !self.is_finished {
            let _ = self.wait().or_else(|_| self.wait());
        }
    }
}

/// Device memory.
pub(super) struct Buffer {
    primary: Arc<Primary>,
    pub address: u64,
    pub len: usize,
}

impl Buffer {
    pub fn new(primary: &Arc<Primary>, len: usize) -> Result<Self> {
        let _current = primary.enter()?;
        // SAFETY: the context is current, and `drop` frees the memory.
        let address = answer(0, |address| unsafe { (primary.calls.cuMemAlloc_v2)(address, len.max(1)) })?;
        Ok(Self { primary: primary.clone(), address, len })
    }

    pub fn into_region(self) -> Region<'static> {
        let (address, len, device) = (self.address as usize, self.len, Device::Cuda(self.primary.ordinal));
        // SAFETY: the memory lives as long as the buffer.
        unsafe { Region::owning(self, address, len, device) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and the driver waits for work that uses it.
        self.primary.release(|calls| unsafe { (calls.cuMemFree_v2)(self.address) });
    }
}

/// Page-locked host memory, which the GPU copies from and to without waiting for the CPU.
pub(super) struct Pinned {
    primary: Arc<Primary>,
    start: Handle,
    pub len: usize,
}

impl Pinned {
    pub fn new(primary: &Arc<Primary>, len: usize) -> Result<Self> {
        let _current = primary.enter()?;
        // SAFETY: the context is current, and `drop` frees the memory, which is zeroed for Rust's sake.
        unsafe {
            let start = answer(Handle::NULL, |start| (primary.calls.cuMemHostAlloc)(start, len, 0))?;
            start.0.cast::<u8>().write_bytes(0, len);
            Ok(Self { primary: primary.clone(), start, len })
        }
    }

    /// Safety: no queued copy uses the range.
    pub unsafe fn range(&mut self, offset: usize, len: usize) -> &mut [u8] {
        assert!(offset + len <= self.len, "a range outside a pinned buffer");
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.0.cast::<u8>().add(offset), len) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and no copy uses it: a slot is grown or dropped only once its queue has finished.
        self.primary.release(|calls| unsafe { (calls.cuMemFreeHost)(self.start) });
    }
}

/// A stream of our own, which does not take turns with the default one.
pub(super) struct OwnStream {
    primary: Arc<Primary>,
    pub stream: Handle,
}

impl OwnStream {
    pub fn new(primary: &Arc<Primary>) -> Result<Self> {
        const NON_BLOCKING: u32 = 1;
        let _current = primary.enter()?;
        // SAFETY: the context is current, and `drop` destroys the stream.
        let stream = answer(Handle::NULL, |stream| unsafe { (primary.calls.cuStreamCreate)(stream, NON_BLOCKING) })?;
        Ok(Self { primary: primary.clone(), stream })
    }
}

impl Drop for OwnStream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours.
        self.primary.release(|calls| unsafe { (calls.cuStreamDestroy_v2)(self.stream) });
    }
}
