//! What lies in a model's folder besides its weights and its config: what is carried over, and what is left out.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use super::checkpoint::Checkpoint;
use super::config::{CONFIG, Config};
use super::folder;
use crate::plan::report::LeftOut;
use crate::support::error::{Result, bail};
use crate::support::message::{Code, Message};

/// No model has more. A folder that does is a home or a data set, with a model lying in it.
const MOST_ENTRIES: usize = 10_000;

/// How the frameworks begin the name of a whole model's weights.
const WEIGHTS_NAMES: [&str; 5] = ["pytorch_model", "tf_model", "flax_model", "rust_model", "consolidated"];
/// The formats of other runtimes.
const EXPORTS: [&str; 9] = ["gguf", "h5", "msgpack", "onnx", "onnx_data", "ot", "tflite", "mlpackage", "nemo"];

const ANOTHER_COPY: &str = "it is another copy of the weights, which would not be quantized";

#[derive(Default)]
pub(super) struct Sidecars {
    /// The files to copy, relative to the folder.
    pub carried: Vec<PathBuf>,
    pub left_out: Vec<LeftOut>,
    /// Their size.
    pub bytes: u64,
}

impl Sidecars {
    /// Sorts the files for an output folder. `output` is its real path, which may lie among them.
    pub fn for_folder(input: &Checkpoint, output: Option<&Path>) -> Result<Self> {
        let (mut this, own) = (Self::default(), own_files(input));
        let mut walk = WalkDir::new(&input.folder).min_depth(1).follow_links(true).sort_by_file_name().into_iter();
        for _ in 0..=MOST_ENTRIES {
            let entry = match walk.next() {
                None => return Ok(this),
                Some(Ok(entry)) => entry,
                Some(Err(failure)) => {
                    let cause =
                        failure.io_error().map_or("it is a link to a folder above it".into(), |e| e.to_string());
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
                this.carried.push(relative(input, path).to_owned());
            }
        }
        bail!(
            InvalidFile,
            "{}: it holds more than the limit of {MOST_ENTRIES} files to carry over; give the model a folder of its \
             own, or name a .safetensors output",
            input.folder.display()
        )
    }

    /// An output file has room for the model's tensors alone, so any other tensors beside them are left out.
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

    /// Some engines read every safetensors file at the top of a folder, under its config.
    pub fn warning(&self) -> Option<Message> {
        let is_weights = |name: &&PathBuf| name.components().count() == 1 && super::destination::names_a_file(name);
        let names: Vec<_> = self.carried.iter().filter(is_weights).map(|name| name.display()).collect();
        (!names.is_empty()).then(|| {
            let names = crate::support::text::list(names);
            Code::UnlistedWeights.message(format!(
                "copied unconverted, and not described by the config, since the index does not name it: {names}"
            ))
        })
    }

    fn leave_out(&mut self, input: &Checkpoint, path: &Path, reason: &str) {
        let name = relative(input, path).to_string_lossy().replace(std::path::MAIN_SEPARATOR, "/");
        self.left_out.push(LeftOut { name, reason: reason.to_owned() });
    }
}

/// The files that the conversion reads, and writes anew.
fn own_files(input: &Checkpoint) -> HashSet<PathBuf> {
    // A bare name lies in ".", and the walk spells it so.
    let weights = input.weight_files().map(|path| input.folder.join(relative(input, path)));
    weights.chain(input.config_files()).chain([input.folder.join(folder::INDEX)]).collect()
}

fn relative<'p>(input: &Checkpoint, path: &'p Path) -> &'p Path {
    path.strip_prefix(&input.folder).unwrap_or(path)
}

fn reason_to_leave(input: &Checkpoint, entry: &DirEntry) -> Option<&'static str> {
    let (name, is_top) = (entry.file_name().to_string_lossy(), entry.depth() == 1);
    let is_export = entry.path().extension().is_some_and(|extension| EXPORTS.iter().any(|known| extension == *known));
    // A part such as a sentence encoder's last layer has the usual name too, but in a subfolder.
    let is_whole_model =
        WEIGHTS_NAMES.iter().any(|start| name.starts_with(start)) && (is_top || name.starts_with("consolidated"));
    Some(if name.starts_with('.') {
        "it is hidden"
    } else if entry.file_type().is_dir() && !input.is_folder {
        "the input is one file, and a folder beside it may be anything"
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

/// Whether a loader would take this file for a part of the result, or it holds tensors that the result has too.
fn is_of_the_model(input: &Checkpoint, entry: &DirEntry) -> bool {
    let (name, path) = (entry.file_name().to_string_lossy(), entry.path());
    match entry.depth() {
        1 if folder::is_written_name(&name) || name.contains(".safetensors.index.") => true,
        1 => input.shares_a_tensor_with(path),
        // Under a config of its own it is another model, whatever its keys.
        _ => !path.with_file_name(CONFIG).exists() && input.shares_a_tensor_with(path),
    }
}

/// As a training run's checkpoints do, and earlier conversions.
fn holds_the_same_model(input: &Checkpoint, folder: &Path) -> bool {
    let theirs = Config::read(&folder.join(CONFIG)).ok().flatten();
    let has_evidence = input.model_type().is_some() || folder.join(folder::INDEX).exists();
    has_evidence && theirs.is_some_and(|config| config.model_type.as_deref() == input.model_type())
}
