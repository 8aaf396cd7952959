//! Where a conversion is written. The result is built under a temporary name beside its place, and
//! appears there whole, by a sync and a rename, or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::{Builder, TempDir};

use super::checkpoint::Checkpoint;
use super::shards::{list, parent};
use crate::error::{Result, bail, error};
use crate::run::storage::SharedFile;
use crate::text;

const DRAFT_PREFIX: &str = ".loadquant-";
/// In a draft: a file that holds the output's name, and is locked while its process lives.
const LOCK: &str = "lock";
/// In a draft: the folder that it replaces.
const REPLACED: &str = "replaced";

pub(super) struct Destination {
    path: PathBuf,
    pub is_folder: bool,
    overwrite: bool,
    /// The real paths of the input's files, and of their folders.
    inputs: Vec<PathBuf>,
}

/// A result under construction. Dropping it removes it.
pub(super) struct Draft<'a> {
    destination: &'a Destination,
    /// Before `work`, because Windows removes no open file.
    _lock: File,
    /// It holds the new file or folder, and for a moment the folder that it replaces.
    work: TempDir,
}

impl Destination {
    pub fn new(path: &Path, is_folder: bool, overwrite: bool, input: &Checkpoint) -> Result<Self> {
        if path.file_name().is_none() {
            bail!(InvalidArgument, "{}: the output needs a name", path.display());
        }
        let files = input.files.iter().map(|file| &file.path).chain(&input.index);
        let inputs = files.flat_map(|file| [file, parent(file)]).filter_map(|path| path.canonicalize().ok()).collect();
        let this = Self { path: path.components().collect(), is_folder, overwrite, inputs };
        this.check()?;
        Ok(this)
    }

    /// Checks that writing would destroy nothing that the caller has not given up.
    fn check(&self) -> Result<()> {
        let shown = self.path.display();
        if let Ok(real) = self.path.canonicalize() {
            if self.is_folder && !real.is_dir() {
                bail!(InvalidArgument, "{shown}: it is a file, and this dialect's output is a folder");
            }
            if !self.is_folder && !real.is_file() {
                bail!(InvalidArgument, "{shown}: it is not a regular file; name a .safetensors file");
            }
            if self.inputs.iter().any(|input| input.starts_with(&real)) {
                bail!(InvalidArgument, "{shown}: the output is the input, or holds it; choose another output");
            }
        }
        self.check_free()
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
                    "{shown}: it is not just a converted model, so it is not replaced; \
                     remove it, or choose another output"
                );
            }
        }
        Ok(())
    }

    fn failed(&self, cause: io::Error) -> crate::Error {
        error!(Io, "{}: cannot write it: {cause}", self.path.display())
    }

    fn name(&self) -> &[u8] {
        self.path.file_name().unwrap_or_default().as_encoded_bytes()
    }

    /// Removes what killed conversions to this same output left: hidden, and as large as a model.
    fn remove_abandoned_drafts(&self) {
        let is_abandoned = |draft: &Path| {
            fs::read(draft.join(LOCK)).is_ok_and(|name| name == self.name())
                && File::options().write(true).open(draft.join(LOCK)).is_ok_and(|lock| lock.try_lock().is_ok())
                && !draft.join(REPLACED).exists()
        };
        for entry in parent(&self.path).read_dir().into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(DRAFT_PREFIX) && is_abandoned(&entry.path()) {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
    }

    /// Makes the missing folders, and checks that `bytes` more fit on the disk.
    pub fn begin(&self, bytes: u64) -> Result<Draft<'_>> {
        self.remove_abandoned_drafts();
        let folder = parent(&self.path);
        let existing = folder.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(Path::new("."));
        if let Some(free) = fs4::available_space(existing).ok().filter(|&free| free < bytes) {
            let (needed, free) = (text::size(bytes), text::size(free));
            bail!(Io, "{}: not enough free space: it needs {needed}, and the disk has {free}", self.path.display());
        }
        let make = || {
            fs::create_dir_all(folder)?;
            let work = Builder::new().prefix(DRAFT_PREFIX).tempdir_in(folder)?;
            let mut lock = File::create_new(work.path().join(LOCK))?;
            // Named only once it is locked, so that a live draft never looks abandoned.
            if lock.try_lock().is_ok() {
                lock.write_all(self.name())?;
            }
            let draft = Draft { destination: self, _lock: lock, work };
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
        // Something may have appeared there since, and `new/../input` leads somewhere only now.
        self.destination.check()?;
        let (result, old) = (self.result(), self.work.path().join(REPLACED));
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
