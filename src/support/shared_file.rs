//! A file that several threads can read or write at independent offsets.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::PathBuf;

use crate::support::error::{Result, error};

/// A model may have more shards than a process has descriptors. Only this many of them are kept open.
const MAX_KEPT_OPEN: usize = 32;

pub(crate) struct SharedFile {
    handle: Handle,
    /// The name to use in messages.
    pub path: PathBuf,
}

enum Handle {
    Open(File),
    /// Where and how it is opened for each use.
    Closed(PathBuf, OpenOptions),
}

impl SharedFile {
    /// Opens the model's `number`th file, located at `place`. Messages refer to it as `path`.
    pub fn open(place: PathBuf, options: &OpenOptions, path: PathBuf, number: usize) -> io::Result<Self> {
        let file = options.open(&place)?;
        let handle = match number < MAX_KEPT_OPEN {
            true => Handle::Open(file),
            false => Handle::Closed(std::path::absolute(place)?, options.clone()),
        };
        Ok(Self { handle, path })
    }

    pub fn with_file<T>(&self, action: impl FnOnce(&File) -> io::Result<T>) -> io::Result<T> {
        match &self.handle {
            Handle::Open(file) => action(file),
            Handle::Closed(place, options) => action(&options.open(place)?),
        }
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        #[cfg(unix)]
        let read_some = std::os::unix::fs::FileExt::read_at;
        #[cfg(windows)]
        let read_some = std::os::windows::fs::FileExt::seek_read;
        self.with_file(|file| repeat_until(out.len(), |done| read_some(file, &mut out[done..], offset + done as u64)))
            .map_err(|cause| match cause.kind() {
                io::ErrorKind::UnexpectedEof => {
                    error!(Io, "{}: the file shrank while it was being read", self.path.display())
                }
                _ => error!(Io, "{}: cannot read the file: {cause}", self.path.display()),
            })
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        #[cfg(unix)]
        let write_some = std::os::unix::fs::FileExt::write_at;
        #[cfg(windows)]
        let write_some = std::os::windows::fs::FileExt::seek_write;
        self.with_file(|file| repeat_until(bytes.len(), |done| write_some(file, &bytes[done..], offset + done as u64)))
            .map_err(|cause| self.unwritable(cause))
    }

    /// Calls `write` with a buffered writer to fill a new file from the start.
    pub fn write_stream(&self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let buffered = |file: &File| {
            let mut out = io::BufWriter::new(file);
            write(&mut out).and_then(|()| out.flush())
        };
        self.with_file(buffered).map_err(|cause| self.unwritable(cause))
    }

    /// Waits until what was written is on the disk.
    pub fn sync(&self) -> Result<()> {
        self.with_file(File::sync_all).map_err(|cause| self.unwritable(cause))
    }

    fn unwritable(&self, cause: io::Error) -> crate::support::error::Error {
        error!(Io, "{}: cannot write the file: {cause}", self.path.display())
    }
}

/// Calls `transfer` with the number of bytes done so far, until `len` bytes have been transferred.
fn repeat_until(len: usize, mut transfer: impl FnMut(usize) -> io::Result<usize>) -> io::Result<()> {
    let mut done = 0;
    while done < len {
        match transfer(done) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(count) => done += count,
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(cause),
        }
    }
    Ok(())
}
