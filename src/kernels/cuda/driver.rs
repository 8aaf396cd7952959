//! Loads the driver, calls it, and explains its errors.
//!
//! The types, constants and signatures are `cudarc`'s, but the calls do not go through it, for three reasons:
//!
//! - It opens `libcuda.so` first. That is also the name of the toolkit's stub, which, once it is loaded, hides the real
//!   driver from every library in the process.
//! - It panics if the driver or a function is missing.
//! - It receives a status as an enum, so a code that a newer driver has added would be undefined behaviour.

use std::ffi::c_uint;

use cudarc::driver::sys::CUresult::{self, *};
use libloading::Library;
use once_cell::sync::{Lazy, OnceCell};

use crate::support::error::{Error, error};

const NAME: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

#[derive(Clone, Copy)]
pub(super) enum Failure {
    NoDriver,
    MissingFunction(&'static str),
    Status(c_uint),
}

impl Failure {
    pub fn is(self, status: CUresult) -> bool {
        matches!(self, Self::Status(code) if code == status as c_uint)
    }

    /// Returns whether the driver rejected this PTX, in which case another variant may still work.
    pub fn refuses_ptx(self) -> bool {
        [CUDA_ERROR_NO_BINARY_FOR_GPU, CUDA_ERROR_INVALID_PTX, CUDA_ERROR_UNSUPPORTED_PTX_VERSION]
            .into_iter()
            .any(|status| self.is(status))
    }
}

const CAUSES: [(CUresult, &str); 6] = [
    (CUDA_ERROR_STUB_LIBRARY, "the CUDA library that was found is the toolkit's stub, not a driver"),
    (CUDA_ERROR_NO_DEVICE, "the CUDA driver found no GPU"),
    (CUDA_ERROR_JIT_COMPILER_NOT_FOUND, "the NVIDIA driver's PTX compiler, libnvidia-ptxjitcompiler, is not installed"),
    (CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "the NVIDIA driver is too old. Install version 530 or later"),
    (CUDA_ERROR_JIT_COMPILATION_DISABLED, "PTX compilation is disabled. Unset CUDA_DISABLE_PTX_JIT"),
    (
        CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,
        "the NVIDIA driver and its kernel module have different versions. Try rebooting",
    ),
];

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::NoDriver => error!(Cuda, "no NVIDIA driver is installed"),
            Failure::MissingFunction(name) => error!(Cuda, "the CUDA library has no {name}. It is a stub, or too old"),
            Failure::Status(code) if failure.is(CUDA_ERROR_OUT_OF_MEMORY) => {
                error!(OutOfMemory, "the GPU is out of memory (CUDA error {code})")
            }
            Failure::Status(code) => match CAUSES.iter().find(|&&(status, _)| failure.is(status)) {
                Some((_, cause)) => error!(Cuda, "{cause} (CUDA error {code})"),
                None => error!(Cuda, "the CUDA driver failed with error {code}"),
            },
        }
    }
}

/// Calls one of the driver's functions, with the parameters that `cudarc` declares. It is as unsafe as that function.
macro_rules! call {
    (@type_of $argument:expr) => { _ };
    ($name:ident($($argument:expr),*)) => {{
        static ADDRESS: once_cell::sync::OnceCell<usize> = once_cell::sync::OnceCell::new();
        let wrapper: unsafe fn($(call!(@type_of $argument)),*) -> _ = cudarc::driver::sys::$name;
        super::driver::find(wrapper, stringify!($name), &ADDRESS).and_then(|function| match function($($argument),*) {
            0 => Ok(()),
            code => Err(super::driver::Failure::Status(code)),
        })
    }};
}

pub(super) use call;

/// The type of one of `cudarc`'s wrappers.
pub(super) trait Wrapper {
    /// The type of the driver's function behind it, with the status as an integer.
    type Foreign;
}

macro_rules! wrappers {
    ($(($($parameter:ident),*)),*) => {$(
        impl<$($parameter),*> Wrapper for unsafe fn($($parameter),*) -> CUresult {
            type Foreign = unsafe extern "system" fn($($parameter),*) -> c_uint;
        }
    )*};
}

wrappers!((), (A), (A, B), (A, B, C), (A, B, C, D), (A, B, C, D, E, F, G, H, I, J, K));

/// Looks a function up, once. Only the type of `_wrapper` is used.
///
/// Safety: `_wrapper` is `cudarc`'s function `name`, and `address` is used for no other name.
pub(super) unsafe fn find<W: Wrapper>(
    _wrapper: W,
    name: &'static str,
    address: &OnceCell<usize>,
) -> Result<W::Foreign, Failure> {
    // SAFETY: this loads the system's CUDA driver, whose initialisers are trusted. It is never unloaded.
    static DRIVER: Lazy<Option<Library>> = Lazy::new(|| unsafe { Library::new(NAME) }.ok());
    let driver = DRIVER.as_ref().ok_or(Failure::NoDriver)?;
    // SAFETY: the symbol is the address of a function, whose type the caller vouches for.
    unsafe {
        let address = address.get_or_try_init(|| driver.get::<usize>(name).map(|symbol| *symbol));
        address.map(|address| std::mem::transmute_copy(address)).map_err(|_| Failure::MissingFunction(name))
    }
}

/// Calls a function that has an out-parameter, and returns the value written to it.
pub(super) fn out_param<T: Default>(call: impl FnOnce(*mut T) -> Result<(), Failure>) -> Result<T, Failure> {
    let mut value = T::default();
    call(&raw mut value)?;
    Ok(value)
}
