//! RAII wrappers for driver objects. Each restores the caller's current context.
//!
//! Destructors ignore errors and do not retry. Their calls fail only after the context is lost or the driver has shut
//! down, and by then no work is running and the memory has been released with the context.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::sync::Arc;

use cudarc::driver::sys::{CUcontext, CUdevice, CUdeviceptr, CUpointer_attribute, CUresult, CUstream, CUstream_flags};

use super::driver::{Failure, call, out_param};
use super::probe;
use crate::kernels::gpu::Sm;
use crate::support::error::{Result, bail};
use crate::support::memory::{Device, Region};

/// A reference to a device's primary context, the one that PyTorch uses too.
pub(super) struct Primary {
    pub ordinal: u32,
    pub sm: Sm,
    device: CUdevice,
    context: CUcontext,
}

// SAFETY: the handle is never dereferenced here, and the driver lets any thread use it.
unsafe impl Send for Primary {}
// SAFETY: as above.
unsafe impl Sync for Primary {}

/// Restores the caller's context when it is dropped.
pub(super) struct Current(CUcontext);

impl Primary {
    pub fn retain(ordinal: u32) -> Result<Arc<Self>> {
        let count = probe::device_count()?;
        if ordinal >= count {
            bail!(Cuda, "GPU {ordinal} does not exist. The number of GPUs is {count}");
        }
        let (device, sm) = probe::device(ordinal)?;
        if sm.0 < 75 {
            bail!(Cuda, "GPU {ordinal} is {sm}, but the CUDA kernels need sm_75 or later. Use the CPU instead");
        }
        // SAFETY: the device came from the driver, and `drop` releases the reference.
        let context = out_param(|context| unsafe { call!(cuDevicePrimaryCtxRetain(context, device)) })?;
        Ok(Arc::new(Self { ordinal, sm, device, context }))
    }

    /// Makes this context current until the guard is dropped.
    pub fn enter(&self) -> Result<Current, Failure> {
        // SAFETY: the first writes one handle, and the context is retained.
        unsafe {
            let previous = Current(out_param(|context| call!(cuCtxGetCurrent(context)))?);
            call!(cuCtxSetCurrent(self.context))?;
            Ok(previous)
        }
    }

    /// Returns an error if `address` is not in this GPU's memory, so that no kernel faults on it.
    pub fn check_owns(&self, address: usize) -> Result<()> {
        let (_current, attribute) = (self.enter()?, CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
        // SAFETY: this attribute is one integer, and the driver accepts any address.
        match out_param::<c_int>(|owner| unsafe {
            call!(cuPointerGetAttribute(owner.cast(), attribute, address as u64))
        }) {
            Ok(owner) if owner == self.ordinal as c_int => Ok(()),
            Err(failure) if !failure.is(CUresult::CUDA_ERROR_INVALID_VALUE) => Err(failure.into()),
            _ => bail!(InvalidArgument, "the data pointer does not point to memory on GPU {}", self.ordinal),
        }
    }

    pub fn wait_for_all_streams(&self) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: it takes no argument.
        Ok(unsafe { call!(cuCtxSynchronize()) }?)
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        // SAFETY: this releases the reference that `retain` took.
        let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.device)) };
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: it was current a moment ago, or is null.
        let _ = unsafe { call!(cuCtxSetCurrent(self.0)) };
    }
}

/// A stream with queued work. Dropping the queue waits for that work, even after an error.
///
/// The unsafe methods require that the context is current, and that the memory passed to them stays valid and is not
/// accessed by the host until the queue is finished or dropped.
pub(super) struct Queue<'a> {
    primary: &'a Primary,
    pub stream: CUstream,
}

impl<'a> Queue<'a> {
    /// `stream` is our own, or one that the caller vouches for.
    pub fn on(primary: &'a Primary, stream: CUstream) -> Self {
        Self { primary, stream }
    }

    pub unsafe fn upload(&self, to: CUdeviceptr, from: &[u8]) -> Result<()> {
        // SAFETY: guaranteed by the caller.
        Ok(unsafe { call!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.stream)) }?)
    }

    pub unsafe fn download(&self, to: &mut [u8], from: CUdeviceptr) -> Result<()> {
        // SAFETY: guaranteed by the caller.
        Ok(unsafe { call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), self.stream)) }?)
    }

    pub unsafe fn copy(&self, to: CUdeviceptr, from: CUdeviceptr, len: usize) -> Result<()> {
        // SAFETY: guaranteed by the caller.
        Ok(unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, len, self.stream)) }?)
    }

    pub unsafe fn clear(&self, address: CUdeviceptr, len: usize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: guaranteed by the caller.
        Ok(unsafe { call!(cuMemsetD8Async(address, 0, len, self.stream)) }?)
    }

    /// Waits for the work, as dropping the queue does, and says whether it failed.
    pub fn finish(self) -> Result<()> {
        ManuallyDrop::new(self).wait()
    }

    fn wait(&self) -> Result<()> {
        let _current = self.primary.enter()?;
        // SAFETY: the stream is valid; see `on`.
        Ok(unsafe { call!(cuStreamSynchronize(self.stream)) }?)
    }
}

impl Drop for Queue<'_> {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}

/// Memory, a stream or a module, which is freed when this is dropped.
pub(super) struct Owned<Handle: Copy> {
    primary: Arc<Primary>,
    pub handle: Handle,
    free: fn(Handle) -> Result<(), Failure>,
}

// SAFETY: a handle is one of the driver's, which lets any thread use it.
unsafe impl<Handle: Copy> Send for Owned<Handle> {}
// SAFETY: as above.
unsafe impl<Handle: Copy> Sync for Owned<Handle> {}

impl<Handle: Copy + Default> Owned<Handle> {
    /// `create` writes the handle, and `free` is later given it once. Both run while the context is current.
    pub fn new(
        primary: &Arc<Primary>,
        create: impl FnOnce(*mut Handle) -> Result<(), Failure>,
        free: fn(Handle) -> Result<(), Failure>,
    ) -> Result<Self, Failure> {
        let _current = primary.enter()?;
        Ok(Self { handle: out_param(create)?, primary: primary.clone(), free })
    }
}

impl<Handle: Copy> Drop for Owned<Handle> {
    fn drop(&mut self) {
        let _ = self.primary.enter().and_then(|_current| (self.free)(self.handle));
    }
}

/// Creates a stream that does not synchronize with the default stream.
pub(super) fn new_stream(primary: &Arc<Primary>) -> Result<Owned<CUstream>, Failure> {
    let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
    // SAFETY: the first writes one handle, and the second frees it.
    unsafe {
        Owned::new(primary, |stream| call!(cuStreamCreate(stream, flags)), |stream| call!(cuStreamDestroy_v2(stream)))
    }
}

/// Device memory.
pub(super) struct Buffer {
    memory: Owned<CUdeviceptr>,
    pub len: usize,
}

impl Buffer {
    pub fn new(primary: &Arc<Primary>, len: usize) -> Result<Self> {
        // SAFETY: the first writes one address. The second frees it, and waits for work that uses it.
        let memory = unsafe {
            Owned::new(primary, |start| call!(cuMemAlloc_v2(start, len.max(1))), |start| call!(cuMemFree_v2(start)))
        }?;
        Ok(Self { memory, len })
    }

    pub fn address(&self) -> CUdeviceptr {
        self.memory.handle
    }

    pub fn into_region(self) -> Region<'static> {
        let (address, len, device) = (self.address() as usize, self.len, Device::Cuda(self.memory.primary.ordinal));
        // SAFETY: the memory lives as long as the buffer.
        unsafe { Region::owning(self, address, len, device) }
    }
}

/// Page-locked host memory, which the GPU copies from and to without waiting for the CPU.
pub(super) struct Pinned {
    memory: Owned<*mut c_void>,
    pub len: usize,
}

impl Pinned {
    pub fn new(primary: &Arc<Primary>, len: usize) -> Result<Self> {
        // SAFETY: `cuMemHostAlloc` writes one address, and the memory is zeroed so that slices of it are initialized.
        // No copy is using it when it is freed, because a slot is grown or dropped only after its queue has finished.
        unsafe {
            let memory =
                Owned::new(primary, |start| call!(cuMemHostAlloc(start, len, 0)), |start| call!(cuMemFreeHost(start)))?;
            memory.handle.cast::<u8>().write_bytes(0, len);
            Ok(Self { memory, len })
        }
    }

    /// Safety: no queued copy uses the range.
    pub unsafe fn range(&mut self, offset: usize, len: usize) -> &mut [u8] {
        assert!(offset + len <= self.len, "a range outside a pinned buffer");
        // SAFETY: guaranteed by the caller.
        unsafe { std::slice::from_raw_parts_mut(self.memory.handle.cast::<u8>().add(offset), len) }
    }
}
