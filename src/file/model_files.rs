//! The files of a model, for a loader that reads them itself.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::checkpoint::Checkpoint;
use super::shards;
use crate::support::error::{Result, printable};
use crate::table::Metadata;

/// The files that make one model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ModelFiles {
    /// In order. No tensor is in two of them, and none that an index names is missing.
    pub files: Vec<PathBuf>,
    /// The metadata of all their headers together; `None` for a file that stands alone.
    pub metadata: Option<Metadata>,
}

/// Finds all the shards of a model from any one of them, from their index or from their folder.
///
/// A file that stands alone may be of any kind. A safetensors or GGUF file whose download seems unfinished is refused.
pub fn model_files(input: &Path) -> Result<ModelFiles> {
    let shards = shards::with_siblings(input)?;
    let files = shards.files.clone();
    let checkpoint = Checkpoint::of_shards(input, shards);
    if files == [input] {
        // The caller's own reader may know a kind of file that we cannot open.
        checkpoint.ok().map(Checkpoint::complete).transpose()?;
        return Ok(ModelFiles { files, metadata: None });
    }
    Ok(ModelFiles { files, metadata: Some(checkpoint?.complete()?.table.metadata) })
}

impl fmt::Display for ModelFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.files.iter().try_for_each(|file| writeln!(f, "{}", printable(&file.to_string_lossy())))
    }
}
