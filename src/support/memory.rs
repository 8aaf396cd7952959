//! Raw memory: where it is, who owns it, and what the operating system is told about it.

use std::any::Any;
use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;

use crate::support::error::{Error, Result, bail, error};
use crate::support::shared_file::SharedFile;

/// The device that holds a tensor's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Device {
    /// Host memory.
    Cpu,
    /// The CUDA device of this ordinal.
    Cuda(u32),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_lowercase();
        match (name.as_str(), name.strip_prefix("cuda:").map(str::parse)) {
            ("cpu", _) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Cuda(0)),
            (_, Some(Ok(ordinal))) => Ok(Self::Cuda(ordinal)),
            _ => bail!(InvalidOptions, "unknown device '{text}'. Use cpu, or a GPU such as cuda:0"),
        }
    }
}

crate::support::text::serde_as_text!(Device);

/// A caller's CUDA stream; by default, the default stream.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stream(usize);

impl Stream {
    /// Wraps a `CUstream`.
    ///
    /// # Safety
    /// `stream` must be null, or a stream of the device's primary context that outlives every call it is passed to.
    pub unsafe fn from_raw(stream: *mut c_void) -> Self {
        Self(stream.expose_provenance())
    }

    pub(crate) fn as_raw(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// A run of bytes on some device, borrowed for `'a` or owned.
pub(crate) struct Region<'a> {
    address: usize,
    len: usize,
    device: Device,
    writable: bool,
    allocation: Option<Box<dyn Any + Send + Sync>>,
    borrow: PhantomData<&'a [u8]>,
}

const HUGE_PAGE: usize = 2 << 20;

impl<'a> Region<'a> {
    /// Safety: `len` bytes at `address` on `device` stay valid for `'a`, and nobody else writes
    /// to them; if `writable`, nobody else reads them while they are being written.
    pub unsafe fn from_raw(address: usize, len: usize, device: Device, writable: bool) -> Self {
        Self { address, len, device, writable, allocation: None, borrow: PhantomData }
    }

    /// Safety: as for [`Self::from_raw`], for as long as `allocation` lives.
    pub unsafe fn owning(allocation: impl Any + Send + Sync, address: usize, len: usize, device: Device) -> Self {
        Self { address, len, device, writable: true, allocation: Some(Box::new(allocation)), borrow: PhantomData }
    }

    pub fn from_slice(bytes: &'a [u8]) -> Self {
        // SAFETY: the borrow lasts for `'a`.
        unsafe { Self::from_raw(bytes.as_ptr().expose_provenance(), bytes.len(), Device::Cpu, false) }
    }

    pub fn from_mut_slice(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the exclusive borrow lasts for `'a`.
        unsafe { Self::from_raw(bytes.as_mut_ptr().expose_provenance(), bytes.len(), Device::Cpu, true) }
    }

    /// Zeroed host memory, aligned to at least 16 bytes. Running out is an error, not an abort.
    pub fn allocate(len: usize) -> Result<Self> {
        if len < HUGE_PAGE {
            let mut words = zeroed::<u128>(len.div_ceil(16))?;
            let address = words.as_mut_ptr().expose_provenance();
            // SAFETY: moving a vector leaves its buffer in place.
            return Ok(unsafe { Self::owning(words, address, len, Device::Cpu) });
        }
        let mut mapping = memmap2::MmapMut::map_anon(len).map_err(|_| out_of_memory(len))?;
        let address = mapping.as_mut_ptr().expose_provenance();
        // SAFETY: the mapping has `len` bytes, and stays in place until it is dropped.
        Ok(unsafe { Self::owning(mapping, address, len, Device::Cpu) })
    }

    pub fn addresses(&self) -> Range<usize> {
        self.address..self.address + self.len
    }

    pub fn is_owned(&self) -> bool {
        self.allocation.is_some()
    }

    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Makes the first `len` bytes the whole region, and read-only.
    pub fn freeze(&mut self, len: usize) {
        self.len = self.len.min(len);
        self.writable = false;
    }

    /// The bytes, if they are on the host.
    pub fn bytes(&self) -> Option<&[u8]> {
        let start = std::ptr::with_exposed_provenance(self.address);
        // SAFETY: guaranteed by the constructor's contract.
        (self.device == Device::Cpu).then(|| unsafe { std::slice::from_raw_parts(start, self.len) })
    }

    /// The bytes, if they are on the host and writable.
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        let start = std::ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: guaranteed by the constructor's contract, and `&mut self`.
        (self.device == Device::Cpu && self.writable)
            .then(|| unsafe { std::slice::from_raw_parts_mut(start, self.len) })
    }
}

/// A file that is mapped read-only, for as long as this or any of its regions lives.
pub(crate) struct Mapping(Arc<memmap2::Mmap>);

impl Mapping {
    pub fn of(file: &SharedFile) -> Result<Self> {
        // SAFETY: the only caller is `lq_table_open`, whose own caller promises that the file does not change.
        let mapped = file.with_file(|file| unsafe { memmap2::Mmap::map(file) });
        Ok(Self(Arc::new(mapped.map_err(|cause| error!(Io, "{}: cannot map the file: {cause}", file.path.display()))?)))
    }

    pub fn region(&self, offset: usize, len: usize) -> Result<Region<'static>> {
        let bytes = self.0.get(offset..offset.saturating_add(len));
        let address = bytes.ok_or_else(|| error!(Io, "the file shrank while it was being read"))?.as_ptr();
        // SAFETY: the bytes lie in the mapping, which the region keeps alive and never writes to.
        let region = unsafe { Region::owning(self.0.clone(), address.expose_provenance(), len, Device::Cpu) };
        Ok(Region { writable: false, ..region })
    }
}

fn out_of_memory(bytes: usize) -> Error {
    error!(OutOfMemory, "out of memory: cannot allocate {bytes} bytes")
}

/// A vector of `len` zeros, or an error.
pub(crate) fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| out_of_memory(len.saturating_mul(size_of::<T>())))
}

/// A buffer that a worker reuses.
#[derive(Default)]
pub(crate) struct Scratch(Vec<f32>);

impl Scratch {
    /// Returns a buffer of `count` floats. Its contents are left over from earlier use.
    pub fn floats(&mut self, count: usize) -> Result<&mut [f32]> {
        // Vectors that straddle cache lines are slow, so start on a line.
        const LINE: usize = 64;
        if self.0.len() < count + LINE / 4 {
            self.0 = zeroed(count + LINE / 4)?;
        }
        let skip = self.0.as_ptr().addr().wrapping_neg() % LINE / 4;
        Ok(&mut self.0[skip..skip + count])
    }

    /// Returns a buffer of `len` bytes. Its contents are left over from earlier use.
    pub fn bytes(&mut self, len: usize) -> Result<&mut [u8]> {
        Ok(&mut bytemuck::cast_slice_mut(self.floats(len.div_ceil(4))?)[..len])
    }
}

/// Requests huge pages for an output buffer, because faulting in 4 KiB pages costs more than encoding does.
pub(crate) fn advise_huge_pages(buffer: &mut [u8]) {
    let skip = buffer.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
    let whole_pages = buffer.len().saturating_sub(skip) / HUGE_PAGE * HUGE_PAGE;
    if whole_pages > 0 {
        #[cfg(target_os = "linux")]
        // SAFETY: the range lies inside the buffer, and this advice changes no contents.
        unsafe {
            libc::madvise(buffer[skip..].as_mut_ptr().cast(), whole_pages, libc::MADV_HUGEPAGE)
        };
    }
}

/// Starts moving a file's written pages to the disk, so that the final sync has little left to do.
pub(crate) fn start_writeback(file: &std::fs::File) {
    #[cfg(target_os = "linux")]
    // SAFETY: the descriptor is open, and the call takes no pointer. It is only a hint.
    unsafe {
        libc::sync_file_range(std::os::fd::AsRawFd::as_raw_fd(file), 0, 0, libc::SYNC_FILE_RANGE_WRITE)
    };
    let _ = file;
}
