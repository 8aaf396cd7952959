//! The layout of the output: which tensors it has, where each comes from, and where each is written.

use std::path::Path;
use std::sync::Arc;

use indexmap::IndexMap;

use super::checkpoint::Checkpoint;
use super::temp_output::TempOutput;
use super::{folder, gguf};
use crate::container::safetensors_header as header;
use crate::kernels::matrix::storage::Sink;
use crate::options::Preset;
use crate::plan::{Plan, Replay};
use crate::support::error::Result;
use crate::support::shared_file::SharedFile;
use crate::table::{Metadata, TensorInfo};

/// Where a tensor of the output comes from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Provenance {
    /// Copied from the input tensor with this index.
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

pub(super) struct OutputLayout {
    pub tensors: IndexMap<Arc<str>, Placed, foldhash::fast::RandomState>,
    metadata: Metadata,
}

impl OutputLayout {
    /// Computes the tensors that `steps` produce, in the order that running them on a table would give.
    pub fn from_plan(input: &Checkpoint, plan: &Plan, steps: Replay) -> Result<Self> {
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
    pub fn create_file(&mut self, temp_output: &mut TempOutput) -> Result<Vec<SharedFile>> {
        Ok(vec![self.create(temp_output, "", 0, (0..self.tensors.len()).collect())?])
    }

    /// Creates the one output file as a GGUF file, with its header.
    pub fn create_gguf(
        &mut self,
        input: &Checkpoint,
        preset: Option<Preset>,
        temp_output: &mut TempOutput,
    ) -> Result<Vec<SharedFile>> {
        let (header, alignment) = gguf::header(
            input.gguf.as_ref(),
            self.tensors.values().map(|tensor| &tensor.info),
            &self.metadata,
            preset,
        )?;
        let mut end = header.len() as u64;
        for tensor in self.tensors.values_mut() {
            tensor.offset = end.next_multiple_of(alignment);
            end = tensor.offset + tensor.info.byte_len() as u64;
        }
        // ggml also reads the last tensor's padding, so the file's last byte must be written. In a file with no
        // tensors, that byte belongs to the header.
        let (len, file) = (end.next_multiple_of(alignment), temp_output.create(Path::new(""), end)?);
        file.write_at(0, &header)?;
        file.write_at(len - 1, &[header.get(len as usize - 1).copied().unwrap_or(0)])?;
        Ok(vec![file])
    }

    /// Creates a folder's shards, with their headers, and after them their index.
    pub fn create_shards(
        &mut self,
        input: &Checkpoint,
        temp_output: &mut TempOutput,
        total_size: u64,
    ) -> Result<Vec<SharedFile>> {
        self.metadata.entry("format".to_owned()).or_insert_with(|| "pt".to_owned());
        // Sorting by name puts a layer's scales in the same shard as its weight.
        self.tensors.sort_unstable_keys();
        let shards = folder::shards(folder::stem(input), self.tensors.values().map(|tensor| &tensor.info));
        let mut files = Vec::new();
        for (name, places) in &shards {
            files.push(self.create(temp_output, name, files.len(), places.clone().collect())?);
        }
        let weight_map = self.tensors.values().map(|tensor| (tensor.info.name(), shards[tensor.file].0.as_str()));
        let index = temp_output.create(Path::new(&folder::index_name(input)), 0)?;
        index.write_stream(|out| folder::write_index(out, weight_map, total_size))?;
        files.push(index);
        Ok(files)
    }

    /// Creates output file number `file`, containing the tensors with the indices `places`.
    fn create(
        &mut self,
        temp_output: &mut TempOutput,
        name: &str,
        file: usize,
        mut places: Vec<usize>,
    ) -> Result<SharedFile> {
        // Putting the widest dtype first aligns every tensor without gaps. Tensors of odd length, such as markers, come
        // last within their width, so that weights remain aligned for vector loads.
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
            (temp_output.create(Path::new(name), end)?, places.iter().map(|&place| &self.tensors[place].info));
        created.write_stream(|out| header::write(out, start, infos, &self.metadata))?;
        Ok(created)
    }
}
