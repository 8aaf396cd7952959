//! Owners of the driver's objects. cudarc's own wrappers leave another context current, and cannot
//! borrow a caller's stream or memory, so these stand on its thin `result` and `sys` layers.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::{result, sys};

use super::driver::{self, check};
use crate::error::{Result, bail};
use crate::memory::{Device, Region};

/// What the GPU back end calls, beyond what the probe does.
const SYMBOLS: [&str; 21] = [
    "cuDevicePrimaryCtxRetain",
    "cuDevicePrimaryCtxRelease_v2",
    "cuCtxGetCurrent",
    "cuCtxSetCurrent",
    "cuCtxSynchronize",
    "cuModuleLoadData",
    "cuModuleUnload",
    "cuModuleGetFunction",
    "cuLaunchKernel",
    "cuMemAlloc_v2",
    "cuMemFree_v2",
    "cuMemHostAlloc",
    "cuMemFreeHost",
    "cuMemsetD8Async",
    "cuMemcpyHtoDAsync_v2",
    "cuMemcpyDtoHAsync_v2",
    "cuMemcpyDtoDAsync_v2",
    "cuStreamCreate",
    "cuStreamDestroy_v2",
    "cuStreamSynchronize",
    "cuPointerGetAttribute",
];

/// A reference to a device's primary context, the one that PyTorch uses too.
pub(super) struct Primary {
    pub ordinal: u32,
    device: sys::CUdevice,
    context: Handle<sys::CUctx_st>,
}

/// A driver object. The driver's calls are thread-safe.
pub(super) struct Handle<T>(pub *mut T);

// SAFETY: a handle is never dereferenced here, and the driver lets any thread use it.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

/// Restores the caller's context when it is dropped.
pub(super) struct Current(sys::CUcontext);

impl Primary {
    pub fn retain(ordinal: u32) -> Result<Arc<Self>> {
        driver::init()?;
        driver::require(&SYMBOLS)?;
        let count = result::device::get_count()?;
        if i64::from(ordinal) >= count.into() {
            bail!(Cuda, "there is no GPU {ordinal}; the driver reports {count}");
        }
        let device = result::device::get(ordinal as i32)?;
        let sm = driver::compute_capability(device)?;
        if sm.0 < 75 {
            bail!(Cuda, "GPU {ordinal} is {sm}, and the kernels need sm_75 or later");
        }
        // SAFETY: the device came from the driver, and `drop` releases the reference.
        let context = Handle(unsafe { result::primary_ctx::retain(device) }?);
        Ok(Arc::new(Self { ordinal, device, context }))
    }

    /// Makes this context current until the guard is dropped.
    pub fn enter(&self) -> Result<Current> {
        let previous = Current(result::ctx::get_current()?.unwrap_or(null_mut()));
        // SAFETY: the context is retained.
        unsafe { result::ctx::set_current(self.context.0) }?;
        Ok(previous)
    }

    /// Frees something in this context. Nothing more can be done if that fails twice.
    fn release(&self, free: impl FnOnce() -> sys::CUresult) {
        let _current = self.enter().or_else(|_| self.enter());
        free();
    }

    /// Refuses an address that is not this GPU's memory, before a kernel can fault on it.
    pub fn check_owns(&self, address: usize) -> Result<()> {
        let mut ordinal = -1;
        let which = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
        // SAFETY: this attribute is one integer, and the driver accepts any address.
        let status = unsafe { sys::cuPointerGetAttribute((&raw mut ordinal).cast(), which, address as u64) };
        if status as u32 != sys::CUresult::CUDA_ERROR_INVALID_VALUE as u32 {
            check(status)?;
        }
        if ordinal != self.ordinal as i32 {
            bail!(InvalidArgument, "its pointer is not memory of GPU {}", self.ordinal);
        }
        Ok(())
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        // SAFETY: this releases the reference that `retain` took.
        let _ = unsafe { result::primary_ctx::release(self.device) };
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: it was current a moment ago, or is null.
        let restore = || unsafe { result::ctx::set_current(self.0) };
        let _ = restore().or_else(|_| restore());
    }
}

/// The kernels, loaded into one context.
pub(super) struct LoadedPtx {
    primary: Arc<Primary>,
    module: Handle<sys::CUmod_st>,
}

impl LoadedPtx {
    const PTX: &str = concat!(include_str!("../../kernels/loadquant.ptx"), "\0");
    const BLOCK: u32 = 128;

    pub fn load(primary: &Arc<Primary>) -> Result<Self> {
        let _current = primary.enter()?;
        // SAFETY: the PTX ends in a NUL.
        let module = Handle(unsafe { result::module::load_data(Self::PTX.as_ptr().cast()) }?);
        Ok(Self { primary: primary.clone(), module })
    }

    /// Queues a kernel with enough threads for `warps` warps, within reason.
    ///
    /// Safety: the context is current, `argument` is what the kernel takes, and the memory that it
    /// names stays valid until the stream is waited for.
    pub unsafe fn launch<T>(&self, name: &CStr, warps: usize, mut argument: T, stream: sys::CUstream) -> Result<()> {
        const MOST_BLOCKS: usize = 8192;
        let blocks = warps.div_ceil(Self::BLOCK as usize / 32).clamp(1, MOST_BLOCKS) as u32;
        // SAFETY: the caller's promise. The driver copies the argument during the call.
        unsafe {
            let kernel = result::module::get_function(self.module.0, name.to_owned())?;
            Ok(result::launch_kernel(
                kernel,
                (blocks, 1, 1),
                (Self::BLOCK, 1, 1),
                0,
                stream,
                &mut [(&raw mut argument).cast()],
            )?)
        }
    }
}

impl Drop for LoadedPtx {
    fn drop(&mut self) {
        // SAFETY: the module is loaded, and every call waits for its kernels before it returns.
        self.primary.release(|| unsafe { sys::cuModuleUnload(self.module.0) });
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
        let address = unsafe { result::malloc_sync(len.max(1)) }?;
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
        self.primary.release(|| unsafe { sys::cuMemFree_v2(self.address) });
    }
}

/// Page-locked host memory, which the GPU copies from and to without waiting for the CPU.
pub(super) struct Pinned {
    primary: Arc<Primary>,
    start: Handle<u8>,
    pub len: usize,
}

impl Pinned {
    pub fn new(primary: &Arc<Primary>, len: usize) -> Result<Self> {
        let _current = primary.enter()?;
        // SAFETY: the context is current, and `drop` frees the memory, which is zeroed for Rust's sake.
        unsafe {
            let start = result::malloc_host(len, 0)?.cast::<u8>();
            start.write_bytes(0, len);
            Ok(Self { primary: primary.clone(), start: Handle(start), len })
        }
    }

    /// Safety: no queued copy uses the range.
    pub unsafe fn range(&mut self, offset: usize, len: usize) -> &mut [u8] {
        assert!(offset + len <= self.len, "a range outside a pinned buffer");
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.0.add(offset), len) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and no copy is queued between calls.
        self.primary.release(|| unsafe { sys::cuMemFreeHost(self.start.0.cast()) });
    }
}

/// A stream of our own.
pub(super) struct OwnStream {
    primary: Arc<Primary>,
    pub stream: Handle<sys::CUstream_st>,
}

impl OwnStream {
    pub fn new(primary: &Arc<Primary>) -> Result<Self> {
        let _current = primary.enter()?;
        let stream = Handle(result::stream::create(result::stream::StreamKind::NonBlocking)?);
        Ok(Self { primary: primary.clone(), stream })
    }
}

impl Drop for OwnStream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours.
        self.primary.release(|| unsafe { sys::cuStreamDestroy_v2(self.stream.0) });
    }
}
