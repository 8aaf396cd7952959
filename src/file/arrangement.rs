//! The tensors that a plan leaves, where each comes from, and where it goes in the output's files.

use std::path::Path;
use std::sync::Arc;

use indexmap::IndexMap;

use super::checkpoint::Checkpoint;
use super::draft::Draft;
use super::{folder, gguf};
use crate::container::safetensors_header as header;
use crate::kernels::matrix::storage::Sink;
use crate::plan::{Plan, Replay};
use crate::support::error::Result;
use crate::support::shared_file::SharedFile;
use crate::table::{Metadata, TensorInfo};

/// Where a tensor of the output comes from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Provenance {
    /// The input's tensor at this place in its table.
    Input(u32),
    Step(u32),
}

pub(super) struct Placed {
    pub info: TensorInfo,
    pub provenance: Provenance,
    file: usize,
    offset: u64,
}

impl Placed {
    fn new(info: TensorInfo, provenance: Provenance) -> (Arc<str>, Self) {
        (info.shared_name(), Self { info, provenance, file: 0, offset: 0 })
    }

    pub fn sink<'f>(&self, files: &'f [SharedFile]) -> Sink<'f> {
        Sink::File { file: &files[self.file], offset: self.offset, len: self.info.byte_len() }
    }
}

pub(super) struct Arrangement {
    pub tensors: IndexMap<Arc<str>, Placed, foldhash::fast::RandomState>,
    metadata: Metadata,
}

impl Arrangement {
    /// The tensors are in the order that committing the steps would give a table.
    pub fn foresee(input: &Checkpoint, plan: &Plan, steps: Replay) -> Result<Self> {
        let mut tensors = IndexMap::with_capacity_and_hasher(plan.tensors_after, Default::default());
        let kept = |(place, info): (u32, &TensorInfo)| Placed::new(info.clone(), Provenance::Input(place));
        tensors.extend((0..).zip(input.table.infos()).map(kept));
        let mut metadata = input.table.metadata.clone();
        steps(&mut |step| {
            step.gone().for_each(|key| drop(tensors.swap_remove(key)));
            for (old, new) in &step.renamed {
                if let Some(Placed { mut info, provenance, .. }) = tensors.swap_remove(old.as_str()) {
                    info.rename(new);
                    tensors.extend([Placed::new(info, provenance)]);
                }
            }
            tensors.extend(step.outputs().map(|info| Placed::new(info.clone(), Provenance::Step(step.number as u32))));
            step.edit_metadata(&mut metadata);
            Ok(())
        })?;
        Ok(Self { tensors, metadata })
    }

    /// Creates the one output file, with its header.
    pub fn create_file(&mut self, draft: &mut Draft) -> Result<Vec<SharedFile>> {
        Ok(vec![self.create(draft, "", 0, (0..self.tensors.len()).collect())?])
    }

    /// Creates the one output file as a GGUF file, with its header.
    pub fn create_gguf(&mut self, input: &Checkpoint, draft: &mut Draft) -> Result<Vec<SharedFile>> {
        let (header, alignment) =
            gguf::header(input.gguf.as_ref(), self.tensors.values().map(|tensor| &tensor.info), &self.metadata)?;
        let mut end = header.len() as u64;
        for tensor in self.tensors.values_mut() {
            tensor.offset = end.next_multiple_of(alignment);
            end = tensor.offset + tensor.info.byte_len() as u64;
        }
        // ggml reads the last tensor's padding too, so the last byte is written. With no tensors, it is the header's.
        let (len, file) = (end.next_multiple_of(alignment), draft.create(Path::new(""), end)?);
        file.write_at(0, &header)?;
        file.write_at(len - 1, &[header.get(len as usize - 1).copied().unwrap_or(0)])?;
        Ok(vec![file])
    }

    /// Creates a folder's shards, with their headers, and after them their index.
    pub fn create_shards(&mut self, draft: &mut Draft, total_size: u64) -> Result<Vec<SharedFile>> {
        self.metadata.entry("format".to_owned()).or_insert_with(|| "pt".to_owned());
        // Sorted by name, a layer's scales lie in the same shard as its weight.
        self.tensors.sort_unstable_keys();
        let shards = folder::shards(self.tensors.values().map(|tensor| &tensor.info));
        let mut files = Vec::new();
        for (name, places) in &shards {
            files.push(self.create(draft, name, files.len(), places.clone().collect())?);
        }
        let weight_map = self.tensors.values().map(|tensor| (tensor.info.name(), shards[tensor.file].0.as_str()));
        let index = draft.create(Path::new(folder::INDEX), 0)?;
        index.write_stream(|out| folder::write_index(out, weight_map, total_size))?;
        files.push(index);
        Ok(files)
    }

    /// Creates file number `file`, for the tensors at these `places`.
    fn create(&mut self, draft: &mut Draft, name: &str, file: usize, mut places: Vec<usize>) -> Result<SharedFile> {
        // Widest dtype first aligns every tensor with no gaps. Those of odd length, such as
        // markers, come last among their width, so that weights stay aligned for vector loads.
        let rank = |info: &TensorInfo| (std::cmp::Reverse(info.dtype().bitsize()), !info.byte_len().is_multiple_of(64));
        places.sort_by_key(|&place| rank(&self.tensors[place].info));
        let start = header::len(places.iter().map(|&place| &self.tensors[place].info), &self.metadata)?;
        let mut end = start;
        for &place in &places {
            let tensor = &mut self.tensors[place];
            (tensor.file, tensor.offset) = (file, end);
            end += tensor.info.byte_len() as u64;
        }
        let (created, infos) =
            (draft.create(Path::new(name), end)?, places.iter().map(|&place| &self.tensors[place].info));
        created.write_stream(|out| header::write(out, start, infos, &self.metadata))?;
        Ok(created)
    }
}
