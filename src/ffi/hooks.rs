//! Calls a C caller's hooks.

use std::ptr::null_mut;

use super::entry::Exported;
use super::types::*;
use super::{c_string, sized_struct};
use crate::run::{AmaxScope, Hooks, Progress};
use crate::support::error::{Error, Result, error};
use crate::support::memory::{Region, Stream};
use crate::table::{Tensor, TensorInfo};

/// Hooks whose caller vouches for the function pointers.
pub(super) struct CHooks(lq_hooks);

impl CHooks {
    /// Safety: `hooks` is null or points to `struct_size` bytes, and each function in it can be
    /// called as `lq_hooks` describes.
    pub unsafe fn new(hooks: *const lq_hooks) -> Result<Self> {
        const SIZE_AND_USER: usize = 2 * size_of::<usize>();
        // SAFETY: the caller's promise. Zero is a valid size, a null pointer, and `None` for a function.
        unsafe { if hooks.is_null() { Ok(std::mem::zeroed()) } else { sized_struct(hooks, SIZE_AND_USER, "hooks") } }
            .map(Self)
    }
}

fn cancel_if_nonzero(status: i32) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Error::cancelled()) }
}

impl Hooks for CHooks {
    fn progress(&mut self, progress: &Progress) -> Result<()> {
        let Some(hook) = self.0.progress else { return Ok(()) };
        let name = c_string(progress.name);
        let progress =
            lq_progress { name: name.as_ptr(), bytes_done: progress.bytes_done, bytes_total: progress.bytes_total };
        // SAFETY: `new`'s caller vouches for the hook, and its argument outlives the call.
        cancel_if_nonzero(unsafe { hook(self.0.user, &progress) })
    }

    fn allocate(&mut self, info: &TensorInfo) -> Result<Option<Tensor<'static>>> {
        let Some(hook) = self.0.allocate else { return Ok(None) };
        let described = Exported::described(info);
        let mut entry = described.entry;
        // SAFETY: `new`'s caller vouches for the hook, and its argument outlives the call.
        if unsafe { hook(self.0.user, &mut entry) } != 0 || entry.data.is_null() {
            return Err(error!(OutOfMemory, "the allocate hook failed to allocate {} bytes", info.byte_len()));
        }
        // SAFETY: the hook's contract is to give that many writable bytes on that device.
        let region = unsafe { Region::from_raw(entry.data.expose_provenance(), info.byte_len(), info.device(), true) };
        Ok(Some(Tensor { owner: entry.owner.expose_provenance(), ..Tensor::in_region(info.clone(), region) }))
    }

    fn release(&mut self, tensor: &Tensor) {
        if let Some(hook) = self.0.release {
            let exported = Exported::new(tensor);
            // SAFETY: `new`'s caller vouches for the hook, and its argument outlives the call.
            unsafe { hook(self.0.user, &exported.entry) };
        }
    }

    fn stream(&mut self, ordinal: u32) -> Stream {
        // SAFETY: `new`'s caller vouches for the hook, whose contract is to give a live stream.
        unsafe { Stream::from_raw(self.0.stream.map_or(null_mut(), |hook| hook(self.0.user, ordinal))) }
    }

    fn reduces_amax(&self) -> bool {
        self.0.reduce_amax.is_some()
    }

    fn reduce_amax(&mut self, name: &str, scope: AmaxScope, amax: &mut [f32]) -> Result<()> {
        let Some(hook) = self.0.reduce_amax else { return Ok(()) };
        let scope = if scope == AmaxScope::Rows { LQ_AMAX_ROWS } else { LQ_AMAX_TENSOR };
        let name = c_string(name);
        // SAFETY: `new`'s caller vouches for the hook, and its arguments outlive the call.
        cancel_if_nonzero(unsafe { hook(self.0.user, name.as_ptr(), scope, amax.as_mut_ptr(), amax.len()) })
    }
}
