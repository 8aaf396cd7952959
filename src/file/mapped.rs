//! A model on disk as a table of memory-mapped tensors, for a loader that has no parser of its own.

use std::path::Path;

use super::checkpoint::{Checkpoint, Surroundings};
use super::shards;
use crate::kernels::matrix::storage::Origin;
use crate::model::dialect::is_reserved;
use crate::support::error::{Result, bail};
use crate::support::memory::Mapping;
use crate::table::{Table, Tensor};

/// Maps a safetensors or GGUF file, all the shards of a model, or a folder. A file stays mapped until the last of its
/// tensors leaves the table.
pub(crate) fn map_model(input: &Path) -> Result<(Table<'static>, Surroundings)> {
    let checkpoint = Checkpoint::with_config(input, shards::with_siblings(input)?)?.complete()?;
    let (mut table, mut current) = (Table::new(), None);
    for (place, info) in checkpoint.table.infos().enumerate() {
        let source = checkpoint.source_at(place);
        let Origin::File(file) = source.origin else { bail!(Internal, "'{}' is not in a file", info.name()) };
        // The tensors of one file are next to each other in the table.
        let mapping = match current.take() {
            Some((path, mapping)) if path == &file.path => mapping,
            _ => Mapping::of(file)?,
        };
        let region =
            mapping.region(source.offset, source.len).map_err(|failure| failure.within(file.path.display()))?;
        table.insert(Tensor::in_region(info.clone(), region))?;
        current = Some((&file.path, mapping));
    }
    table.metadata.clone_from(&checkpoint.table.metadata);
    let others = checkpoint.gguf.iter().flat_map(|pairs| pairs.others_as_json());
    table.metadata.extend(others.filter(|(key, _)| !is_reserved(key)).map(|(key, json)| (key.to_owned(), json)));
    Ok((table, checkpoint.surroundings()))
}
