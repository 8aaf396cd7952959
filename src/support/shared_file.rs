//! A file that many threads read or write at positions of their own.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::PathBuf;

use crate::support::error::{Result, error};

/// A model may have more shards than a process has descriptors. Only this many of them are kept open.
const MOST_KEPT_OPEN: usize = 32;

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
    /// Opens the file that lies at `place`, and is called `path` in messages. It is the `number`th of its model.
    pub fn open(place: PathBuf, options: &OpenOptions, path: PathBuf, number: usize) -> io::Result<Self> {
        let file = options.open(&place)?;
        let handle = match number < MOST_KEPT_OPEN {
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
                    error!(Io, "{}: the file shrank while it was read", self.path.display())
                }
                _ => error!(Io, "{}: cannot read it: {cause}", self.path.display()),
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

    /// Has `write` fill a new file from its start.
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
        error!(Io, "{}: cannot write it: {cause}", self.path.display())
    }
}

/// Repeats a partial read or write, which is told how much is done, until `len` bytes are.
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
