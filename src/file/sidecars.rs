//! Decides which sidecar files (everything in a model's folder except weights and config) are copied to the output.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use super::checkpoint::Checkpoint;
use super::config::{CONFIG, Config};
use super::folder;
use crate::plan::report::LeftOut;
use crate::support::error::{Result, bail};
use crate::support::message::{Code, Message};

/// No model has more files than this. A larger folder is a home folder or a data set that happens to contain a model.
const MAX_ENTRIES: usize = 10_000;

/// The file name prefixes that frameworks use for a whole model's weights.
const WEIGHTS_NAMES: [&str; 5] = ["pytorch_model", "tf_model", "flax_model", "rust_model", "consolidated"];
/// The formats of other runtimes.
const EXPORTS: [&str; 9] = ["gguf", "h5", "msgpack", "onnx", "onnx_data", "ot", "tflite", "mlpackage", "nemo"];

const ANOTHER_COPY: &str = "it is another copy of the weights, which would not be quantized";

#[derive(Default)]
pub(super) struct Sidecars {
    /// The files to copy, relative to the folder.
    pub copied: Vec<PathBuf>,
    pub left_out: Vec<LeftOut>,
    /// The total size of the files to copy.
    pub bytes: u64,
}

impl Sidecars {
    /// Selects the files to copy into an output folder. `output` is its canonical path, which may be inside the input.
    pub fn for_folder(input: &Checkpoint, output: Option<&Path>) -> Result<Self> {
        let (mut this, own) = (Self::default(), own_files(input));
        let mut walk = WalkDir::new(&input.folder).min_depth(1).follow_links(true).sort_by_file_name().into_iter();
        for _ in 0..=MAX_ENTRIES {
            let entry = match walk.next() {
                None => return Ok(this),
                Some(Ok(entry)) => entry,
                Some(Err(failure)) => {
                    let cause =
                        failure.io_error().map_or("it links to one of its parent folders".into(), |e| e.to_string());
                    let path = failure.path().unwrap_or(&input.folder);
                    this.leave_out(input, path, &format!("it cannot be read: {cause}"));
                    continue;
                }
            };
            let (path, is_folder) = (entry.path(), entry.file_type().is_dir());
            let is_output = || is_folder && path.canonicalize().ok().as_deref() == output;
            let is_own = own.contains(path) || is_output();
            let reason = reason_to_leave(input, &entry).filter(|_| !is_own);
            if is_folder && (is_own || reason.is_some()) {
                walk.skip_current_dir();
            }
            if let Some(reason) = reason {
                this.leave_out(input, path, reason);
            } else if !is_folder && !is_own {
                this.bytes = this.bytes.saturating_add(entry.metadata().map_or(0, |status| status.len()));
                this.copied.push(relative(input, path).to_owned());
            }
        }
        bail!(
            InvalidFile,
            "{}: the folder has more than the limit of {MAX_ENTRIES} files to copy. Move the model to \
                 its own folder, or name a .safetensors output",
            input.folder.display()
        )
    }

    /// Lists the other safetensors files next to the model as left out, because a single output file holds only the
    /// model's own tensors.
    pub fn for_file(input: &Checkpoint) -> Result<Self> {
        let (mut this, own) = (Self::default(), own_files(input));
        for name in super::shards::list(&input.folder)? {
            let path = input.folder.join(&name);
            if name.ends_with(".safetensors") && !own.contains(&path) {
                this.leave_out(input, &path, "it is not among the model's shards");
            }
        }
        Ok(this)
    }

    /// Warns about copied weight files, because some engines load every top-level safetensors file in a folder using
    /// the folder's config.
    pub fn warning(&self) -> Option<Message> {
        let is_weights = |name: &&PathBuf| name.components().count() == 1 && super::destination::names_a_file(name);
        let names: Vec<_> = self.copied.iter().filter(is_weights).map(|name| name.display()).collect();
        (!names.is_empty()).then(|| {
            let names = crate::support::text::list(names);
            Code::UnlistedWeights.message(format!(
                "These files were copied without conversion, because the model's index does not list \
                     them: {names}. The new config does not describe them, so move them out if your engine \
                     tries to load them."
            ))
        })
    }

    fn leave_out(&mut self, input: &Checkpoint, path: &Path, reason: &str) {
        let name = relative(input, path).to_string_lossy().replace(std::path::MAIN_SEPARATOR, "/");
        self.left_out.push(LeftOut { name, reason: reason.to_owned() });
    }
}

/// Returns the files that the conversion reads and regenerates.
fn own_files(input: &Checkpoint) -> HashSet<PathBuf> {
    // The directory walk writes a bare name as `./name`, so these paths must too.
    let weights = input.weight_files().map(|path| input.folder.join(relative(input, path)));
    weights.chain(input.config_files()).chain([input.folder.join(folder::index_name(input))]).collect()
}

fn relative<'p>(input: &Checkpoint, path: &'p Path) -> &'p Path {
    path.strip_prefix(&input.folder).unwrap_or(path)
}

fn reason_to_leave(input: &Checkpoint, entry: &DirEntry) -> Option<&'static str> {
    let (name, is_top) = (entry.file_name().to_string_lossy(), entry.depth() == 1);
    let is_export = entry.path().extension().is_some_and(|extension| EXPORTS.iter().any(|known| extension == *known));
    // A file with such a name in a subfolder is a separate component, such as a sentence encoder's last layer, and not
    // another copy of the model.
    let is_whole_model =
        WEIGHTS_NAMES.iter().any(|start| name.starts_with(start)) && (is_top || name.starts_with("consolidated"));
    Some(if name.starts_with('.') {
        "it is hidden"
    } else if entry.file_type().is_dir() && !input.is_folder {
        "the input is a single file, so folders next to it are not copied"
    } else if entry.file_type().is_dir() {
        (is_export || holds_the_same_model(input, entry.path())).then_some(ANOTHER_COPY)?
    } else if !entry.file_type().is_file() {
        "it is not a regular file"
    } else if is_export || is_whole_model || is_of_the_model(input, entry) {
        ANOTHER_COPY
    } else if is_top && name == "recipe.yaml" {
        "it describes an earlier quantization"
    } else if is_top && name.starts_with("optimizer.") {
        "it is the state of a training run"
    } else {
        return None;
    })
}

/// Whether a loader would mistake this file for a part of the output, or it duplicates the output's tensors.
fn is_of_the_model(input: &Checkpoint, entry: &DirEntry) -> bool {
    let (name, path) = (entry.file_name().to_string_lossy(), entry.path());
    match entry.depth() {
        1 if folder::is_written_name(input, &name) || name.contains(".safetensors.index.") => true,
        1 => input.shares_a_tensor_with(path),
        // A file with its own config belongs to another model, whatever its tensor names.
        _ => !path.with_file_name(CONFIG).exists() && input.shares_a_tensor_with(path),
    }
}

/// Whether a subfolder holds the same model, such as a training checkpoint or an earlier conversion.
fn holds_the_same_model(input: &Checkpoint, folder: &Path) -> bool {
    let theirs = Config::read(&folder.join(CONFIG)).ok().flatten();
    let has_evidence = input.model_type().is_some() || folder.join(folder::index_name(input)).exists();
    has_evidence && theirs.is_some_and(|config| config.model_type.as_deref() == input.model_type())
}
