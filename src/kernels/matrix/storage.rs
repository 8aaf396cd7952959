//! Where a step's bytes come from and go to: host memory, a GPU, or a file.

use crate::support::error::{Result, bail, error};
use crate::support::memory::{Device, Scratch, advise_huge_pages, zeroed};
use crate::support::shared_file::SharedFile;
use crate::table::Tensor;

#[derive(Clone, Copy)]
pub(crate) enum Origin<'a> {
    Bytes(&'a [u8]),
    /// A tensor that is strided, or on a GPU.
    Tensor(&'a Tensor<'a>),
    File(&'a SharedFile),
}

/// A byte range of a tensor, with offsets as if the tensor were contiguous.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    pub origin: Origin<'a>,
    pub offset: usize,
    pub len: usize,
}

impl Default for Source<'_> {
    fn default() -> Self {
        Self::of_bytes(&[])
    }
}

impl<'a> Source<'a> {
    pub fn of_bytes(bytes: &'a [u8]) -> Self {
        Self { origin: Origin::Bytes(bytes), offset: 0, len: bytes.len() }
    }

    pub fn of_tensor(tensor: &'a Tensor<'a>) -> Result<Self> {
        tensor.require_data()?;
        Ok(match tensor.bytes() {
            Some(bytes) => Self::of_bytes(bytes),
            None if tensor.info.byte_len() == 0 => Self::of_bytes(&[]),
            None => Self { origin: Origin::Tensor(tensor), offset: 0, len: tensor.info.byte_len() },
        })
    }

    pub fn device(&self) -> Device {
        match self.origin {
            Origin::Tensor(tensor) => tensor.info.device(),
            _ => Device::Cpu,
        }
    }

    /// Returns the address, if the data is contiguous in host memory.
    pub fn host_address(&self) -> Option<usize> {
        if let Origin::Bytes(bytes) = self.origin { Some(bytes.as_ptr().addr() + self.offset) } else { None }
    }

    /// Returns the address and length, if the data is contiguous on a GPU.
    pub fn gpu_range(&self) -> Option<(u64, usize)> {
        match self.origin {
            Origin::Tensor(tensor) if self.device() != Device::Cpu && tensor.strides.is_none() => {
                Some(((tensor.address()? + self.offset) as u64, self.len))
            }
            _ => None,
        }
    }

    pub fn slice(self, start: usize, len: usize) -> Self {
        assert!(start + len <= self.len, "a read past the end of a tensor");
        Self { offset: self.offset + start, len, ..self }
    }

    /// Copies host data to `out`, which has this source's length.
    pub fn read_into(&self, out: &mut [u8]) -> Result<()> {
        match self.origin {
            Origin::Bytes(bytes) => out.copy_from_slice(&bytes[self.offset..][..self.len]),
            Origin::File(file) => file.read_at(self.offset as u64, out)?,
            Origin::Tensor(tensor) => match (&tensor.strides, tensor.region.as_ref().and_then(|data| data.bytes())) {
                (Some(strides), Some(span)) => strides.gather(&tensor.info, span, self.offset, out),
                _ => bail!(Internal, "the CPU was asked to read GPU memory"),
            },
        }
        Ok(())
    }

    /// A copy of host data.
    pub fn to_vec(self) -> Result<Vec<u8>> {
        let mut bytes = zeroed(self.len)?;
        self.read_into(&mut bytes)?;
        Ok(bytes)
    }

    /// Returns host data, borrowed if it is contiguous in memory and otherwise copied into `scratch`.
    pub fn read<'s>(&self, scratch: &'s mut Scratch) -> Result<&'s [u8]>
    where
        'a: 's,
    {
        if let Origin::Bytes(bytes) = self.origin {
            return Ok(&bytes[self.offset..][..self.len]);
        }
        let out = scratch.bytes(self.len)?;
        self.read_into(out)?;
        Ok(out)
    }
}

/// A contiguous output buffer.
pub(crate) enum Sink<'a> {
    Bytes(&'a mut [u8]),
    Gpu { ordinal: u32, address: usize, len: usize },
    File { file: &'a SharedFile, offset: u64, len: usize },
}

impl Default for Sink<'_> {
    fn default() -> Self {
        Self::Bytes(&mut [])
    }
}

impl<'a> Sink<'a> {
    pub fn of_tensor(tensor: &'a mut Tensor) -> Result<Self> {
        tensor.require_data()?;
        let Some(region) = &mut tensor.region else { return Ok(Self::default()) };
        if !region.is_writable() {
            return Err(error!(InvalidArgument, "an output must be writable").in_tensor(tensor.info.name()));
        }
        let addresses = region.addresses();
        Ok(match tensor.info.device() {
            Device::Cuda(ordinal) => Self::Gpu { ordinal, address: addresses.start, len: addresses.len() },
            Device::Cpu => {
                let bytes = region.bytes_mut().unwrap_or_default();
                advise_huge_pages(bytes);
                Self::Bytes(bytes)
            }
        })
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Gpu { len, .. } | Self::File { len, .. } => *len,
        }
    }

    pub fn device(&self) -> Device {
        match self {
            Self::Gpu { ordinal, .. } => Device::Cuda(*ordinal),
            _ => Device::Cpu,
        }
    }

    pub fn reborrow(&mut self) -> Sink<'_> {
        match *self {
            Self::Bytes(ref mut bytes) => Sink::Bytes(bytes),
            Self::Gpu { ordinal, address, len } => Sink::Gpu { ordinal, address, len },
            Self::File { file, offset, len } => Sink::File { file, offset, len },
        }
    }

    /// Splits off the first `count` bytes, or all if there are fewer.
    pub fn take(&mut self, count: usize) -> Self {
        let count = count.min(self.len());
        match self {
            Self::Bytes(bytes) => Self::Bytes(bytes.split_off_mut(..count).unwrap_or_default()),
            Self::Gpu { ordinal, address, len } => {
                (*address, *len) = (*address + count, *len - count);
                Self::Gpu { ordinal: *ordinal, address: *address - count, len: count }
            }
            Self::File { file, offset, len } => {
                (*offset, *len) = (*offset + count as u64, *len - count);
                Self::File { file, offset: *offset - count as u64, len: count }
            }
        }
    }

    /// Copies `bytes`, which has this sink's length, to host memory or the file.
    pub fn write(self, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Bytes(out) => out.copy_from_slice(bytes),
            Self::File { file, offset, .. } => file.write_at(offset, bytes)?,
            Self::Gpu { .. } => bail!(Internal, "the CPU was asked to write GPU memory"),
        }
        Ok(())
    }

    /// Calls `produce` to write every byte, directly for host memory and otherwise through `scratch`.
    pub fn fill(self, scratch: &mut Scratch, produce: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        if let Self::Bytes(out) = self {
            return produce(out);
        }
        let staged = scratch.bytes(self.len())?;
        produce(staged)?;
        self.write(staged)
    }
}
