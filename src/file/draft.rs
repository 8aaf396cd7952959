//! A result under construction. It is built under a hidden name on the disk of its place, and appears there whole, by
//! a sync and renames, or not at all.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::{Builder, TempDir};

use super::config::CONFIG;
use super::destination::{Destination, follow_links};
use super::folder::INDEX;
use super::output_lock::OutputLock;
use super::shards::parent;
use crate::support::error::{Result, bail, error};
use crate::support::shared_file::SharedFile;
use crate::support::text;

const DRAFT_PREFIX: &str = ".loadquant-";
/// In a draft: a file that holds the output's name, and is locked while its process lives.
const LOCK: &str = "lock";
/// In a draft: the new file or folder.
const RESULT: &str = "partial";
/// In a draft, for a moment: the files that it replaces.
const REPLACED: &str = "replaced";

/// Dropping it removes it.
pub(super) struct Draft<'a> {
    destination: &'a Destination<'a>,
    /// Where the result goes, behind any link.
    place: PathBuf,
    /// The files so far, relative to the result.
    names: Vec<PathBuf>,
    /// Before `work`, because Windows removes no open file.
    _lock: File,
    work: TempDir,
    output_lock: OutputLock,
}

impl<'a> Draft<'a> {
    /// Checks that `bytes` more fit on the disk, makes the missing folders, and locks the output.
    pub fn begin(destination: &'a Destination, bytes: u64) -> Result<Self> {
        let place = follow_links(&destination.given);
        let name = place.file_name().unwrap_or_default().as_encoded_bytes();
        // A folder that exists may be a disk of its own.
        let home = if place.is_dir() { &place } else { parent(&place) };
        remove_abandoned_drafts(parent(&place), Some(name));
        remove_abandoned_drafts(&place, None);
        let existing = home.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(Path::new("."));
        if let Some(free) = fs4::available_space(existing).ok().filter(|&free| free < bytes) {
            let (shown, needed, free) = (destination.given.display(), text::size(bytes), text::size(free));
            bail!(Io, "{shown}: not enough free space: it needs {needed}, and the disk has {free}");
        }
        fs::create_dir_all(home).map_err(|cause| unwritable(destination, cause))?;
        let output_lock = lock_output(destination, &place)?;
        let make = || {
            let work = Builder::new().prefix(DRAFT_PREFIX).tempdir_in(home)?;
            let mut lock = File::create_new(work.path().join(LOCK))?;
            // Named only once it is locked, so that a live draft never looks abandoned.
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
            // Reserving the blocks makes writing faster. Where it cannot be done, a write will tell.
            let _ = fs4::FileExt::allocate(&File::create_new(&place)?, len);
            SharedFile::open(place, File::options().write(true), shown, self.names.len())
        };
        let file = create().map_err(|cause| unwritable(self.destination, cause))?;
        self.names.push(name.to_owned());
        Ok(file)
    }

    /// Syncs `files`, and moves the result to its place.
    pub fn publish(self, files: Vec<SharedFile>) -> Result<()> {
        files.into_iter().try_for_each(|file| file.sync())?;
        let result = self.work.path().join(RESULT);
        sync_folder(&result);
        let is_folder_there = self.place.is_dir();
        let needs_folders_lock = is_folder_there && self.destination.is_folder && !self.output_lock.covers(&self.place);
        let _folders_lock = needs_folders_lock.then(|| lock_output(self.destination, &self.place)).transpose()?;
        // Something may have appeared there since, and `new/../input` leads somewhere only now.
        let old_files = self.destination.check()?;
        if is_folder_there {
            return self.exchange_files(old_files);
        }
        copy_permissions(&self.place, &result);
        fs::rename(result, &self.place).map_err(|cause| unwritable(self.destination, cause))?;
        sync_folder(parent(&self.place));
        Ok(())
    }

    /// Fills a folder that exists. The config leaves first and arrives last, so nothing loads a mix of old and new.
    fn exchange_files(mut self, mut old_files: Vec<PathBuf>) -> Result<()> {
        old_files.sort_by_key(|name| name != Path::new(CONFIG));
        self.names.sort_by_key(|name| name == Path::new(CONFIG));
        let (result, replaced) = (self.work.path().join(RESULT), self.work.path().join(REPLACED));
        for name in &self.names {
            // The number of shards may have changed. A file with no predecessor follows the index.
            let old = if old_files.contains(name) { name } else { Path::new(INDEX) };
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
                // The earlier output must not go with the draft.
                let (shown, _) = (self.destination.given.display(), self.work.keep());
                bail!(Io, "{shown}: cannot write it: {cause}. The earlier output is now {}", replaced.display());
            }
        }
        sync_folder(&self.place);
        Ok(())
    }
}

fn lock_output(destination: &Destination, place: &Path) -> Result<OutputLock> {
    OutputLock::try_new(place).map_err(|cause| unwritable(destination, cause))?.ok_or_else(|| {
        let shown = destination.given.display();
        error!(Io, "{shown}: another conversion is writing it; wait for that one, or choose another output")
    })
}

fn unwritable(destination: &Destination, cause: io::Error) -> crate::support::error::Error {
    error!(Io, "{}: cannot write it: {cause}", destination.given.display())
}

/// Removes what killed conversions left in `folder`: hidden, and as large as a model. With a `name`, only those to it.
fn remove_abandoned_drafts(folder: &Path, name: Option<&[u8]>) {
    let is_abandoned = |draft: &Path| {
        fs::read(draft.join(LOCK)).is_ok_and(|theirs| name.map_or(!theirs.is_empty(), |name| theirs == name))
            && File::options().write(true).open(draft.join(LOCK)).is_ok_and(|lock| lock.try_lock().is_ok())
            && !draft.join(REPLACED).exists()
    };
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(DRAFT_PREFIX) && is_abandoned(&entry.path()) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// Keeps a private file private when it is replaced. There may be no `old` file, or no permissions on this disk.
fn copy_permissions(old: &Path, new: &Path) {
    let _ = old.metadata().and_then(|status| fs::set_permissions(new, status.permissions()));
}

/// Makes a folder's entries durable, where the system can. The data is safe either way.
fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}
