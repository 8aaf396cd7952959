//! Loads the driver, and asks it about the devices.
//!
//! The binding crates try `libcuda.so` first. That is also the name of the toolkit's stub, which, once it is loaded, answers
//! every other library in the process too. So the few functions that we need are declared here.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;

use libloading::Library;
use once_cell::sync::{Lazy, OnceCell};

use crate::kernels::gpu::Sm;
use crate::support::error::{Result, bail, error};

const NAME: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// A context, stream, module or function of the driver's.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Handle(pub *mut c_void);

impl Handle {
    pub const NULL: Self = Self(null_mut());
}

// SAFETY: a handle is never dereferenced here, and the driver lets any thread use it.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

/// What every function returns.
#[repr(transparent)]
#[must_use]
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Status(c_uint);

impl Status {
    pub const INVALID_VALUE: Self = Self(1);

    /// Whether the driver cannot make code of some PTX, although other PTX may do.
    pub fn refuses_ptx(self) -> bool {
        matches!(self.0, 209 | 218 | 222)
    }

    pub fn check(self) -> Result<()> {
        let cause = match self.0 {
            0 => return Ok(()),
            2 => bail!(OutOfMemory, "the GPU is out of memory (CUDA error 2)"),
            34 => "the CUDA library that was found is the toolkit's stub, not a driver",
            100 => "the CUDA driver finds no device",
            221 => "the NVIDIA driver's PTX compiler, libnvidia-ptxjitcompiler, is not installed",
            222 => "the NVIDIA driver is too old; 530 or later is needed",
            223 => "the NVIDIA driver may not compile PTX; unset CUDA_DISABLE_PTX_JIT",
            803 => "the NVIDIA driver and its kernel module differ in version",
            code => bail!(Cuda, "the CUDA driver failed with error {code}"),
        };
        bail!(Cuda, "{cause} (CUDA error {})", self.0)
    }
}

/// Declares a table of the driver's functions, which `get` looks up once.
macro_rules! functions {
    ($(#[$doc:meta])* $table:ident { $($name:ident($($argument:ty),*);)* }) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        pub(super) struct $table {
            $(pub $name: unsafe extern "system" fn($($argument),*) -> Status,)*
        }

        impl $table {
            pub fn get() -> Result<&'static Self> {
                static TABLE: OnceCell<$table> = OnceCell::new();
                // SAFETY: each type is the one that cuda.h gives that name.
                TABLE.get_or_try_init(|| unsafe { Ok(Self { $($name: function(stringify!($name))?,)* }) })
            }
        }
    };
}

functions! {
    /// All that a stub is sure to have. Its answer then tells what it is.
    Starting { cuInit(c_uint); }
}

functions! {
    /// What the probe calls.
    Probing {
        cuDriverGetVersion(*mut c_int);
        cuDeviceGetCount(*mut c_int);
        cuDeviceGet(*mut c_int, c_int);
        cuDeviceGetName(*mut c_char, c_int, c_int);
        cuDeviceGetAttribute(*mut c_int, c_int, c_int);
        cuDeviceTotalMem_v2(*mut usize, c_int);
    }
}

functions! {
    /// What the back end calls besides. A `u64` is an address on a device.
    Working {
        cuDevicePrimaryCtxRetain(*mut Handle, c_int);
        cuDevicePrimaryCtxRelease_v2(c_int);
        cuCtxGetCurrent(*mut Handle);
        cuCtxGetDevice(*mut c_int);
        cuCtxSetCurrent(Handle);
        cuCtxSynchronize();
        cuModuleLoadData(*mut Handle, *const c_char);
        cuModuleUnload(Handle);
        cuModuleGetFunction(*mut Handle, Handle, *const c_char);
        cuLaunchKernel(
            Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *mut c_void, *mut *mut c_void
        );
        cuMemAlloc_v2(*mut u64, usize);
        cuMemFree_v2(u64);
        cuMemHostAlloc(*mut Handle, usize, c_uint);
        cuMemFreeHost(Handle);
        cuMemsetD8Async(u64, u8, usize, Handle);
        cuMemcpyHtoDAsync_v2(u64, *const u8, usize, Handle);
        cuMemcpyDtoHAsync_v2(*mut u8, u64, usize, Handle);
        cuMemcpyDtoDAsync_v2(u64, u64, usize, Handle);
        cuStreamCreate(*mut Handle, c_uint);
        cuStreamDestroy_v2(Handle);
        cuStreamSynchronize(Handle);
        cuPointerGetAttribute(*mut c_int, c_int, u64);
    }
}

/// Safety: `Function` is the type of the driver's function `name`.
unsafe fn function<Function: Copy>(name: &str) -> Result<Function> {
    // SAFETY: this loads the system's CUDA driver, whose initialisers are trusted. It is never unloaded.
    static DRIVER: Lazy<Option<Library>> = Lazy::new(|| unsafe { Library::new(NAME) }.ok());
    let Some(driver) = &*DRIVER else { bail!(Cuda, "no NVIDIA driver is installed") };
    // SAFETY: the caller's promise.
    let found = unsafe { driver.get::<Function>(name) };
    found.map(|function| *function).map_err(|_| error!(Cuda, "the CUDA library lacks {name}; it is a stub, or too old"))
}

/// What `call` writes to its first argument.
pub(super) fn answer<T>(mut value: T, call: impl FnOnce(*mut T) -> Status) -> Result<T> {
    call(&raw mut value).check()?;
    Ok(value)
}

/// Initialises the driver, which makes no context.
pub(super) fn start() -> Result<&'static Probing> {
    // SAFETY: it takes no pointer.
    unsafe { (Starting::get()?.cuInit)(0) }.check()?;
    Probing::get()
}

impl Probing {
    pub fn count(&self) -> Result<u32> {
        // SAFETY: it writes one integer.
        answer(0, |count| unsafe { (self.cuDeviceGetCount)(count) }).map(|count| count as u32)
    }

    pub fn device(&self, ordinal: u32) -> Result<c_int> {
        // SAFETY: it writes one integer, and checks the ordinal.
        answer(0, |device| unsafe { (self.cuDeviceGet)(device, ordinal as c_int) })
    }

    pub fn compute_capability(&self, device: c_int) -> Result<Sm> {
        const MAJOR: c_int = 75;
        const MINOR: c_int = 76;
        // SAFETY: it writes one integer, and checks the device.
        let attribute = |which| answer(0, |value| unsafe { (self.cuDeviceGetAttribute)(value, which, device) });
        Ok(Sm((10 * attribute(MAJOR)? + attribute(MINOR)?) as u32))
    }

    /// A device's name, compute capability and memory.
    pub fn describe(&self, ordinal: u32) -> Result<(String, Sm, u64)> {
        let device = self.device(ordinal)?;
        // SAFETY: it writes one size.
        let memory = answer(0, |bytes| unsafe { (self.cuDeviceTotalMem_v2)(bytes, device) })?;
        // SAFETY: it writes at most 255 bytes, which leaves a NUL at the end.
        let name = answer([0u8; 256], |name| unsafe { (self.cuDeviceGetName)(name.cast(), 255, device) })?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        Ok((name, self.compute_capability(device)?, memory as u64))
    }

    /// The newest CUDA version that the driver supports.
    pub fn version(&self) -> Option<String> {
        // SAFETY: it writes one integer.
        let version = answer(0, |version| unsafe { (self.cuDriverGetVersion)(version) }).ok()?;
        Some(format!("{}.{}", version / 1000, version % 1000 / 10))
    }
}

/// The device of this thread's current context, as `cudaSetDevice` leaves it; or else the first.
pub(crate) fn current_device() -> Result<u32> {
    start()?;
    let calls = Working::get()?;
    // SAFETY: each writes the one value that it is given.
    unsafe {
        if answer(Handle::NULL, |context| (calls.cuCtxGetCurrent)(context))? == Handle::NULL {
            return Ok(0);
        }
        answer(0, |device| (calls.cuCtxGetDevice)(device)).map(|device| device as u32)
    }
}
