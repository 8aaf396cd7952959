//! Where a conversion is written. The result is built under a temporary name beside its place, and
//! appears there whole, by a sync and a rename, or not at all.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::{Builder, TempDir};

use super::checkpoint::Checkpoint;
use super::shards::{list, parent};
use crate::error::{Result, bail, error};
use crate::run::storage::SharedFile;
use crate::text;

pub(super) struct Destination {
    path: PathBuf,
    pub is_folder: bool,
    overwrite: bool,
}

/// A result under construction. Dropping it removes it.
pub(super) struct Draft<'a> {
    destination: &'a Destination,
    /// It holds the new file or folder, and for a moment the folder that it replaces.
    work: TempDir,
}

impl Destination {
    /// Checks that writing to `path` would destroy nothing that the caller has not given up.
    pub fn new(path: &Path, is_folder: bool, overwrite: bool, input: &Checkpoint) -> Result<Self> {
        let this = Self { path: path.components().collect(), is_folder, overwrite };
        let shown = path.display();
        if path.file_name().is_none() {
            bail!(InvalidArgument, "{shown}: the output needs a name");
        }
        if let Ok(real) = path.canonicalize() {
            let inputs = input.files.iter().flat_map(|file| [&file.path, parent(&file.path)]);
            let mut inputs = inputs.filter_map(|path| path.canonicalize().ok());
            if inputs.any(|input| if is_folder { input.starts_with(&real) } else { input == real && input.is_file() }) {
                bail!(InvalidArgument, "{shown}: the output is the input, or holds it; choose another output");
            }
            match (is_folder, real.is_dir()) {
                (false, _) if !real.is_file() => {
                    bail!(InvalidArgument, "{shown}: it is not a regular file; name a .safetensors file")
                }
                (true, false) => bail!(InvalidArgument, "{shown}: it is a file, and this dialect's output is a folder"),
                _ => {}
            }
        }
        this.check_free()?;
        Ok(this)
    }

    fn check_free(&self) -> Result<()> {
        let shown = self.path.display();
        let is_empty_folder = self.path.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        if self.path.symlink_metadata().is_err() || is_empty_folder {
            return Ok(());
        }
        if !self.overwrite {
            bail!(Io, "{shown}: it exists already; pass --overwrite to replace it");
        }
        // Replacing a folder deletes it, so it must look like one that we wrote.
        if self.is_folder {
            let has_subfolder = self.path.read_dir().into_iter().flatten().flatten().any(|entry| entry.path().is_dir());
            if has_subfolder || !list(&self.path)?.iter().any(|name| name == super::folder::INDEX) {
                bail!(
                    Io,
                    "{shown}: it is not just a converted model, so it is not replaced; remove it, or choose another output"
                );
            }
        }
        Ok(())
    }

    fn failed(&self, cause: io::Error) -> crate::Error {
        error!(Io, "{}: cannot write it: {cause}", self.path.display())
    }

    /// Makes the missing folders, and checks that `bytes` more fit on the disk.
    pub fn begin(&self, bytes: u64) -> Result<Draft<'_>> {
        let folder = parent(&self.path);
        let existing = folder.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(Path::new("."));
        if let Some(free) = fs4::available_space(existing).ok().filter(|&free| free < bytes) {
            let (needed, free) = (text::size(bytes), text::size(free));
            bail!(Io, "{}: not enough free space: it needs {needed}, and the disk has {free}", self.path.display());
        }
        let make = || {
            fs::create_dir_all(folder)?;
            let draft = Draft { destination: self, work: Builder::new().prefix(".loadquant-").tempdir_in(folder)? };
            if self.is_folder {
                fs::create_dir(draft.result())?;
            }
            Ok(draft)
        };
        make().map_err(|cause| self.failed(cause))
    }
}

impl Draft<'_> {
    fn result(&self) -> PathBuf {
        self.work.path().join("partial")
    }

    /// Creates the output file or, in a folder, the file called `name`.
    pub fn create(&self, name: &str, len: u64) -> Result<SharedFile> {
        let place = |root: PathBuf| if self.destination.is_folder { root.join(name) } else { root };
        let file = File::create_new(place(self.result())).map_err(|cause| self.destination.failed(cause))?;
        // Reserving the blocks makes writing faster. Where it cannot be done, a write will tell.
        let _ = fs4::FileExt::allocate(&file, len);
        Ok(SharedFile { file, path: place(self.destination.path.clone()) })
    }

    /// Syncs `files`, and moves the result to its place.
    pub fn publish(self, files: Vec<SharedFile>) -> Result<()> {
        let Destination { path, is_folder, .. } = self.destination;
        files.into_iter().try_for_each(|file| file.file.sync_all()).map_err(|cause| self.destination.failed(cause))?;
        sync_folder(&self.result());
        // Something may have appeared there in the meantime.
        self.destination.check_free()?;
        let (result, old) = (self.result(), self.work.path().join("replaced"));
        let sets_aside = *is_folder && path.exists();
        if sets_aside {
            fs::rename(path, &old).map_err(|cause| self.destination.failed(cause))?;
        }
        if let Err(cause) = fs::rename(result, path) {
            if sets_aside && fs::rename(&old, path).is_err() {
                // The earlier output must not go with the temporary folder.
                let _ = self.work.keep();
                bail!(Io, "{}: cannot write it: {cause}. The earlier output is now {}", path.display(), old.display());
            }
            return Err(self.destination.failed(cause));
        }
        sync_folder(parent(path));
        Ok(())
    }
}

/// Makes a folder's entries durable, where the system can. The data is safe either way.
fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}
