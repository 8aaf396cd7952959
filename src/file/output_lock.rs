//! Lets only one conversion at a time write an output, across threads and processes.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use same_file::Handle;

use super::shards::parent;

/// A hidden lock file, which is removed on drop. If the process is killed, the operating system releases the lock.
pub(super) struct OutputLock {
    path: PathBuf,
    _file: File,
}

impl OutputLock {
    /// Locks `output`, or returns `None` if another conversion holds the lock. The parent folder must exist.
    pub fn try_new(output: &Path) -> io::Result<Option<Self>> {
        let path = lock_path(output);
        loop {
            // A file that another user's conversion has left may be read-only.
            let created = File::options().write(true).create(true).truncate(false).open(&path);
            let file = created.or_else(|cause| File::open(&path).map_err(|_| cause))?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => return Ok(None),
                // The previous owner removed the file after we opened it, so locking it excludes nobody.
                Ok(()) if was_removed(&file, &path) => {}
                // A file system without locks must still be writable.
                Ok(()) | Err(TryLockError::Error(_)) => return Ok(Some(Self { path, _file: file })),
            }
        }
    }

    /// Whether this is still the lock for `output`. Creating a folder at `output` changes the lock's path.
    pub fn covers(&self, output: &Path) -> bool {
        self.path == lock_path(output)
    }
}

impl Drop for OutputLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

fn lock_path(output: &Path) -> PathBuf {
    // The parent of an existing folder may be read-only.
    if output.is_dir() {
        return output.join(".loadquant-lock");
    }
    // Hash the name, because it may already be as long as the file system allows.
    let name = crc32fast::hash(output.file_name().unwrap_or_default().as_encoded_bytes());
    parent(output).join(format!(".loadquant-lock-{name:08x}"))
}

fn was_removed(file: &File, path: &Path) -> bool {
    match (file.try_clone().and_then(Handle::from_file), Handle::from_path(path)) {
        (Ok(ours), Ok(current)) => ours != current,
        (_, current) => current.is_err_and(|cause| cause.kind() == io::ErrorKind::NotFound),
    }
}
