//! The temporary output of a conversion. It is written under a hidden name on the destination's disk, and then synced
//! and renamed, so the output appears complete or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::{Builder, TempDir};

use super::config::CONFIG;
use super::destination::{Destination, follow_links};
use super::output_lock::OutputLock;
use super::shards::INDEX_ENDING;
use super::shards::parent;
use crate::support::error::{Result, bail, error};
use crate::support::shared_file::SharedFile;
use crate::support::text;

const TEMP_PREFIX: &str = ".loadquant-";
/// A file in the temporary folder that contains the output's name, and is locked while the writing process runs.
const LOCK: &str = "lock";
/// The new file or folder, inside the temporary folder.
const RESULT: &str = "partial";
/// The subfolder that briefly holds the files being replaced.
const REPLACED: &str = "replaced";

/// An output that is being written. Dropping it deletes the temporary files.
pub(super) struct TempOutput<'a> {
    destination: &'a Destination<'a>,
    /// The final path, with symbolic links resolved.
    place: PathBuf,
    /// The files created so far, relative to the output.
    names: Vec<PathBuf>,
    /// Declared before `work` so that it is closed first, because Windows cannot delete an open file.
    _lock: File,
    work: TempDir,
    output_lock: OutputLock,
}

impl<'a> TempOutput<'a> {
    /// Checks that `bytes` more fit on the disk, makes the missing folders, and locks the output.
    pub fn begin(destination: &'a Destination, bytes: u64) -> Result<Self> {
        let place = follow_links(&destination.given);
        let name = place.file_name().unwrap_or_default().as_encoded_bytes();
        // An existing folder may be a mount point, so the temporary files go inside it.
        let home = if place.is_dir() { &place } else { parent(&place) };
        remove_abandoned_outputs(parent(&place), Some(name));
        remove_abandoned_outputs(&place, None);
        let existing = home.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(Path::new("."));
        if let Some(free) = fs4::available_space(existing).ok().filter(|&free| free < bytes) {
            let (shown, needed, free) = (destination.given.display(), text::size(bytes), text::size(free));
            bail!(Io, "{shown}: not enough free space: the output needs {needed}, but the disk has {free}");
        }
        fs::create_dir_all(home).map_err(|cause| unwritable(destination, cause))?;
        let output_lock = lock_output(destination, &place)?;
        let make = || {
            let work = Builder::new().prefix(TEMP_PREFIX).tempdir_in(home)?;
            let mut lock = File::create_new(work.path().join(LOCK))?;
            // The name is written only after locking, so a running conversion never looks abandoned.
            if lock.try_lock().is_ok() {
                lock.write_all(if name.is_empty() { b"." } else { name })?;
            }
            Ok(Self { destination, place: place.clone(), names: Vec::new(), _lock: lock, work, output_lock })
        };
        make().map_err(|cause| unwritable(destination, cause))
    }

    /// Creates the output file or, in a folder, the file called `name`.
    pub fn create(&mut self, name: &Path, len: u64) -> Result<SharedFile> {
        let within = |root: PathBuf| if self.destination.is_folder { root.join(name) } else { root };
        let (place, shown) = (within(self.work.path().join(RESULT)), within(self.destination.given.clone()));
        let create = || {
            fs::create_dir_all(parent(&place))?;
            // Preallocating makes writing faster. If it fails for a real reason, a later write reports that.
            let _ = fs4::FileExt::allocate(&File::create_new(&place)?, len);
            SharedFile::open(place, File::options().write(true), shown, self.names.len())
        };
        let file = create().map_err(|cause| unwritable(self.destination, cause))?;
        self.names.push(name.to_owned());
        Ok(file)
    }

    /// Syncs `files`, and moves the output to its final path.
    pub fn publish(self, files: Vec<SharedFile>) -> Result<()> {
        files.into_iter().try_for_each(|file| file.sync())?;
        let result = self.work.path().join(RESULT);
        sync_folder(&result);
        let is_folder_there = self.place.is_dir();
        let needs_folders_lock = is_folder_there && self.destination.is_folder && !self.output_lock.covers(&self.place);
        let _folders_lock = needs_folders_lock.then(|| lock_output(self.destination, &self.place)).transpose()?;
        // Check again: a file may have appeared in the meantime, and a path such as `new/../input` resolves only now.
        let old_files = self.destination.check()?;
        if is_folder_there {
            return self.exchange_files(old_files);
        }
        copy_permissions(&self.place, &result);
        fs::rename(result, &self.place).map_err(|cause| unwritable(self.destination, cause))?;
        sync_folder(parent(&self.place));
        Ok(())
    }

    /// Replaces the files of an existing folder. The config is removed first and added last, so that nothing can load a
    /// mix of old and new files.
    fn exchange_files(mut self, mut old_files: Vec<PathBuf>) -> Result<()> {
        old_files.sort_by_key(|name| name != Path::new(CONFIG));
        self.names.sort_by_key(|name| name == Path::new(CONFIG));
        let (result, replaced) = (self.work.path().join(RESULT), self.work.path().join(REPLACED));
        for name in &self.names {
            // The number of shards may have changed. A file with no predecessor gets the index's permissions.
            let index = || old_files.iter().find(|old| old.to_string_lossy().ends_with(INDEX_ENDING));
            let old = if old_files.contains(name) { name } else { index().unwrap_or(name) };
            copy_permissions(&self.place.join(old), &result.join(name));
        }
        let leaving = old_files.iter().map(|name| (self.place.join(name), replaced.join(name)));
        let arriving = self.names.iter().map(|name| (result.join(name), self.place.join(name)));
        let moves: Vec<_> = leaving.chain(arriving).collect();
        for (done, (from, to)) in moves.iter().enumerate() {
            if let Err(cause) = fs::create_dir_all(parent(to)).and_then(|()| fs::rename(from, to)) {
                if moves[..done].iter().rev().all(|(from, to)| fs::rename(to, from).is_ok()) {
                    return Err(unwritable(self.destination, cause));
                }
                // Keep the temporary folder, because it now holds the earlier output.
                let (shown, _) = (self.destination.given.display(), self.work.keep());
                bail!(
                    Io,
                    "{shown}: cannot write the output: {cause}. The earlier output is now {}",
                    replaced.display()
                );
            }
        }
        sync_folder(&self.place);
        Ok(())
    }
}

fn lock_output(destination: &Destination, place: &Path) -> Result<OutputLock> {
    OutputLock::try_new(place).map_err(|cause| unwritable(destination, cause))?.ok_or_else(|| {
        let shown = destination.given.display();
        error!(Io, "{shown}: another conversion is writing this output. Wait for it, or choose another output")
    })
}

fn unwritable(destination: &Destination, cause: io::Error) -> crate::support::error::Error {
    error!(Io, "{}: cannot write the output: {cause}", destination.given.display())
}

/// Removes the temporary folders that killed conversions left in `folder`, which are hidden and as large as a model. If
/// `name` is given, removes only those for that output.
fn remove_abandoned_outputs(folder: &Path, name: Option<&[u8]>) {
    let is_abandoned = |temp_output: &Path| {
        fs::read(temp_output.join(LOCK)).is_ok_and(|theirs| name.map_or(!theirs.is_empty(), |name| theirs == name))
            && File::options().write(true).open(temp_output.join(LOCK)).is_ok_and(|lock| lock.try_lock().is_ok())
            && !temp_output.join(REPLACED).exists()
    };
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(TEMP_PREFIX) && is_abandoned(&entry.path()) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// Keeps a private file private when it is replaced. Errors are ignored, because `old` may not exist and the file
/// system may not support permissions.
fn copy_permissions(old: &Path, new: &Path) {
    let _ = old.metadata().and_then(|status| fs::set_permissions(new, status.permissions()));
}

/// Makes a folder's entries durable, where the system can. The data is safe either way.
fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}
