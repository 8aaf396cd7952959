//! The files of a model, for a loader that reads them itself.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::checkpoint::Checkpoint;
use super::shards;
use crate::container::gguf;
use crate::support::error::{Result, printable};
use crate::table::Metadata;

/// The files that make one model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ModelFiles {
    /// The shards, in order. No tensor appears in two of them, and every tensor that an index lists is present.
    pub files: Vec<PathBuf>,
    /// The merged metadata of all their headers, or `None` for a single file.
    pub metadata: Option<Metadata>,
}

/// Finds all the shards of a model from any one of them, from their index or from their folder.
///
/// A single file may be in any format. A safetensors or GGUF file that looks like an unfinished download is refused.
pub fn model_files(input: &Path) -> Result<ModelFiles> {
    let shards = shards::with_siblings(input)?;
    let files = shards.files.clone();
    let checkpoint = Checkpoint::of_shards(input, shards);
    if files == [input] && gguf::is_part(input) {
        let checkpoint = checkpoint?.complete()?;
        let files = checkpoint.weight_files().map(Path::to_owned).collect();
        return Ok(ModelFiles { files, metadata: Some(checkpoint.table.metadata) });
    }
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
