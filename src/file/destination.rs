//! Where a conversion goes, and whether writing there would lose anything.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::checkpoint::Checkpoint;
use super::folder;
use super::shards::parent;
use crate::container::safetensors_header as header;
use crate::support::error::{Result, bail, error};

pub(super) struct Destination<'a> {
    /// As the caller has spelled it, for messages.
    pub given: PathBuf,
    pub is_folder: bool,
    overwrite: bool,
    input: &'a Checkpoint,
    /// The files that are carried into a folder, relative to it.
    carried: &'a [PathBuf],
}

/// Whether the name says that it is one file, in any dialect.
pub(super) fn names_a_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "safetensors" || extension == "sft")
        || super::gguf::is_named_so(path)
}

/// Where `path` leads if it is a symbolic link, even to what is not there yet.
pub(super) fn follow_links(path: &Path) -> PathBuf {
    const MOST_LINKS: usize = 40;
    let next = |link: &PathBuf| Some(parent(link).join(link.read_link().ok()?).components().collect());
    std::iter::successors(Some(path.components().collect()), next).take(MOST_LINKS).last().unwrap_or_default()
}

impl<'a> Destination<'a> {
    pub fn new(
        given: &Path,
        is_folder: bool,
        overwrite: bool,
        input: &'a Checkpoint,
        carried: &'a [PathBuf],
    ) -> Result<Self> {
        if given.file_name().is_none() && !(is_folder && given.is_dir()) {
            bail!(InvalidArgument, "{}: the output needs a name", given.display());
        }
        if follow_links(given).is_symlink() {
            bail!(InvalidArgument, "{}: it is a link that leads back to itself", given.display());
        }
        let this = Self { given: given.components().collect(), is_folder, overwrite, input, carried };
        this.check()?;
        Ok(this)
    }

    /// Checks that writing would destroy nothing that the caller has not given up. Gives the files of a folder that
    /// are to be replaced, relative to it.
    pub fn check(&self) -> Result<Vec<PathBuf>> {
        let shown = self.given.display();
        let Ok(real) = self.given.canonicalize() else { return Ok(Vec::new()) };
        if self.is_folder && !real.is_dir() {
            bail!(InvalidArgument, "{shown}: it is a file, and this dialect's output is a folder");
        }
        if !self.is_folder && !real.is_file() {
            bail!(InvalidArgument, "{shown}: it is not a regular file; name a .safetensors file");
        }
        if self.holds_input(&real) {
            bail!(InvalidArgument, "{shown}: the output is the input, or holds it; choose another output");
        }
        let old_files = if self.is_folder { self.files_in(&real)? } else { Vec::new() };
        if !old_files.is_empty() && self.is_in_inputs_folder(&real) && !self.is_earlier_result(&real, &old_files) {
            bail!(InvalidArgument, "{shown}: the output is the input, or a part of it; choose another output");
        }
        let is_free = self.is_folder && old_files.is_empty();
        if !is_free && !self.overwrite {
            bail!(Io, "{shown}: it exists already; pass --overwrite to replace it");
        }
        if !self.is_folder && !names_a_file(&real) && !is_empty(&real) && header::open(&real, 0).is_err() {
            bail!(Io, "{shown}: it is no safetensors file, so it is not replaced; remove it, or choose another output");
        }
        Ok(old_files)
    }

    fn holds_input(&self, real: &Path) -> bool {
        let (input, is_inside) = (self.input, |path: &Path| path.canonicalize().is_ok_and(|it| it.starts_with(real)));
        let others = self.carried.iter().map(|name| input.folder.join(name)).chain(input.config_files());
        // An earlier output may lie in the model's folder, but so may a part of the model that its index does not name.
        let is_other_part = || {
            let is_beside = parent(&self.given).canonicalize().is_ok_and(|place| self.is_in_inputs_folder(&place));
            input.is_folder && is_beside && real.is_file() && !is_empty(real) && !input.shares_a_tensor_with(real)
        };
        is_inside(&input.folder)
            || input.weight_files().any(is_inside)
            || others.into_iter().any(|path| is_inside(&path))
            || is_other_part()
    }

    fn is_in_inputs_folder(&self, real: &Path) -> bool {
        self.input.folder.canonicalize().is_ok_and(|folder| real.starts_with(folder))
    }

    /// Whether a folder with these files is a conversion's, and beside a whole model, one of that model.
    fn is_earlier_result(&self, folder: &Path, files: &[PathBuf]) -> bool {
        let is_of_input = || files.iter().any(|name| self.input.shares_a_tensor_with(&folder.join(name)));
        files.contains(&folder::INDEX.into()) && (!self.input.is_folder || is_of_input())
    }

    /// The files in an existing output folder. Each must be one that a conversion of this model writes.
    fn files_in(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        let carried: HashSet<_> = self.carried.iter().map(PathBuf::as_path).collect();
        // What is hidden, or the file system's own, stays where it is.
        let stays = |name: &str| name.starts_with('.') || name == "lost+found";
        let walk = WalkDir::new(folder).min_depth(1).sort_by_file_name().into_iter();
        let mut files = Vec::new();
        for entry in walk.filter_entry(|entry| !stays(&entry.file_name().to_string_lossy())) {
            let entry = entry.map_err(|cause| error!(Io, "{}: cannot list it: {cause}", self.given.display()))?;
            let name = entry.path().strip_prefix(folder).unwrap_or(entry.path());
            let is_ours = carried.contains(name) || name.to_str().is_some_and(folder::is_written_name);
            match (entry.file_type().is_dir(), is_ours) {
                (false, true) => files.push(name.to_owned()),
                (true, false) if carried.iter().any(|file| file.starts_with(name)) => {}
                _ => bail!(
                    Io,
                    "{}: it exists, and holds '{}', which this conversion would not write, so it is not replaced; \
                     move that away, or choose another output",
                    self.given.display(),
                    name.display()
                ),
            }
        }
        Ok(files)
    }
}

fn is_empty(file: &Path) -> bool {
    file.metadata().is_ok_and(|status| status.len() == 0)
}
