//! The output path of a conversion, and the checks that writing there destroys no data.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::checkpoint::Checkpoint;
use super::folder;
use super::shards::parent;
use crate::container::safetensors_header as header;
use crate::support::error::{Result, bail, error};

pub(super) struct Destination<'a> {
    /// The path as the caller wrote it, for messages.
    pub given: PathBuf,
    pub is_folder: bool,
    overwrite: bool,
    input: &'a Checkpoint,
    /// The sidecar files that are copied into an output folder, relative to that folder.
    copied: &'a [PathBuf],
}

/// Whether the path's extension is that of a single model file.
pub(super) fn names_a_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "safetensors" || extension == "sft")
        || super::gguf::has_gguf_extension(path)
}

/// Resolves `path` if it is a symbolic link, even if the target does not exist yet.
pub(super) fn follow_links(path: &Path) -> PathBuf {
    const MAX_LINKS: usize = 40;
    let next = |link: &PathBuf| Some(parent(link).join(link.read_link().ok()?).components().collect());
    std::iter::successors(Some(path.components().collect()), next).take(MAX_LINKS).last().unwrap_or_default()
}

impl<'a> Destination<'a> {
    pub fn new(
        given: &Path,
        is_folder: bool,
        overwrite: bool,
        input: &'a Checkpoint,
        copied: &'a [PathBuf],
    ) -> Result<Self> {
        if given.file_name().is_none() && !(is_folder && given.is_dir()) {
            bail!(InvalidArgument, "{}: the output path needs a file or folder name", given.display());
        }
        if follow_links(given).is_symlink() {
            bail!(
                InvalidArgument,
                "{}: this symbolic link points back to itself. Choose another output",
                given.display()
            );
        }
        let this = Self { given: given.components().collect(), is_folder, overwrite, input, copied };
        this.check()?;
        Ok(this)
    }

    /// Checks that writing destroys nothing that the caller has not agreed to overwrite. For a folder, returns the
    /// relative paths of the files that will be replaced.
    pub fn check(&self) -> Result<Vec<PathBuf>> {
        let shown = self.given.display();
        let Ok(real) = self.given.canonicalize() else { return Ok(Vec::new()) };
        if self.is_folder && !real.is_dir() {
            bail!(
                InvalidArgument,
                "{shown}: this is a file, but the output for this engine is a folder. Choose another output"
            );
        }
        if !self.is_folder && !real.is_file() {
            bail!(InvalidArgument, "{shown}: this is not a regular file. Name a .safetensors file as the output");
        }
        if self.holds_input(&real) {
            bail!(InvalidArgument, "{shown}: the output is the input, or contains it. Choose another output");
        }
        let old_files = if self.is_folder { self.files_in(&real)? } else { Vec::new() };
        if !old_files.is_empty() && self.is_in_inputs_folder(&real) && !self.is_earlier_result(&real, &old_files) {
            bail!(InvalidArgument, "{shown}: the output is the input, or a part of it. Choose another output");
        }
        let is_free = self.is_folder && old_files.is_empty();
        if !is_free && !self.overwrite {
            bail!(Io, "{shown}: the output already exists. To replace it, set the option overwrite (--overwrite)");
        }
        if !self.is_folder && !names_a_file(&real) && !is_empty(&real) && header::open(&real, 0).is_err() {
            bail!(
                Io,
                "{shown}: this is not a safetensors file, so it will not be overwritten. Remove it, or choose \
                 another output"
            );
        }
        Ok(old_files)
    }

    fn holds_input(&self, real: &Path) -> bool {
        let (input, is_inside) = (self.input, |path: &Path| path.canonicalize().is_ok_and(|it| it.starts_with(real)));
        let others = self.copied.iter().map(|name| input.folder.join(name)).chain(input.config_files());
        // A file in the model's folder may be an earlier output, but it may also be a part of the model that the index
        // does not list.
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

    /// Whether a folder with these files is the output of a conversion. If the input is a whole model folder, the
    /// output must be of that model.
    fn is_earlier_result(&self, folder: &Path, files: &[PathBuf]) -> bool {
        let is_of_input = || files.iter().any(|name| self.input.shares_a_tensor_with(&folder.join(name)));
        files.contains(&folder::index_name(self.input).into()) && (!self.input.is_folder || is_of_input())
    }

    /// Lists the files in an existing output folder. Fails on any file that converting this model would not write.
    fn files_in(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        let copied: HashSet<_> = self.copied.iter().map(PathBuf::as_path).collect();
        // Hidden files and the file system's own files are left alone.
        let is_ignored = |name: &str| name.starts_with('.') || name == "lost+found";
        let walk = WalkDir::new(folder).min_depth(1).sort_by_file_name().into_iter();
        let mut files = Vec::new();
        for entry in walk.filter_entry(|entry| !is_ignored(&entry.file_name().to_string_lossy())) {
            let entry =
                entry.map_err(|cause| error!(Io, "{}: cannot list the folder: {cause}", self.given.display()))?;
            let name = entry.path().strip_prefix(folder).unwrap_or(entry.path());
            let is_ours =
                copied.contains(name) || name.to_str().is_some_and(|name| folder::is_written_name(self.input, name));
            match (entry.file_type().is_dir(), is_ours) {
                (false, true) => files.push(name.to_owned()),
                (true, false) if copied.iter().any(|file| file.starts_with(name)) => {}
                _ => bail!(
                    Io,
                    "{}: this folder will not be overwritten, because it contains '{}', which is not part \
                         of the output. Move that elsewhere, or choose another output",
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
