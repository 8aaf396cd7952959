//! Validated views of the caller's tensors. Sizes are checked once, here, and trusted afterwards.

mod info;
mod names;
mod strides;
mod tensor;

use std::collections::BTreeMap;
use std::sync::Arc;

use indexmap::IndexMap;

use crate::support::error::{Result, error};
pub use info::TensorInfo;
pub(crate) use info::{MAX_DIMENSIONS, Shape};
pub(crate) use names::Names;
pub(crate) use strides::Strides;
pub use tensor::Tensor;
pub(crate) use tensor::find_overlap;

/// The string pairs of a safetensors header.
pub type Metadata = BTreeMap<String, String>;

/// A state dict: named tensors, and the metadata of their file.
#[derive(Default)]
pub struct Table<'a> {
    tensors: IndexMap<Arc<str>, Tensor<'a>, foldhash::fast::RandomState>,
    /// The file's metadata. Quantization markers are read from it, and updated when tensors change.
    pub metadata: Metadata,
}

impl<'a> Table<'a> {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor. Returns an error if the name is already in use.
    pub fn insert(&mut self, tensor: Tensor<'a>) -> Result<()> {
        if self.tensors.contains_key(tensor.info.name()) {
            return Err(error!(InvalidTensor, "duplicate tensor name").in_tensor(tensor.info.name()));
        }
        self.replace(tensor);
        Ok(())
    }

    /// The tensor called `name`.
    pub fn get(&self, name: &str) -> Option<&Tensor<'a>> {
        self.tensors.get(name)
    }

    /// Every tensor.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = &Tensor<'a>> {
        self.tensors.values()
    }

    /// The number of tensors.
    pub fn len(&self) -> usize {
        self.tensors.len()
    }

    /// Whether there is no tensor.
    pub fn is_empty(&self) -> bool {
        self.tensors.is_empty()
    }

    /// The size of all the data.
    pub fn byte_len(&self) -> u64 {
        self.tensors().fold(0, |sum, tensor| sum.saturating_add(tensor.info.byte_len() as u64))
    }

    pub(crate) fn info(&self, name: &str) -> Option<&TensorInfo> {
        self.get(name).map(|tensor| &tensor.info)
    }

    pub(crate) fn info_at(&self, position: usize) -> &TensorInfo {
        &self.tensors[position].info
    }

    pub(crate) fn infos(&self) -> impl Iterator<Item = &TensorInfo> {
        self.tensors().map(|tensor| &tensor.info)
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.tensors.keys().map(|name| &**name)
    }

    pub(crate) fn reserve(&mut self, more: usize) {
        self.tensors.reserve(more);
    }

    pub(crate) fn position(&self, name: &str) -> Option<usize> {
        self.tensors.get_index_of(name)
    }

    pub(crate) fn replace(&mut self, tensor: Tensor<'a>) -> Option<Tensor<'a>> {
        self.tensors.insert(tensor.info.shared_name(), tensor)
    }

    /// Takes a tensor out, and leaves its description in its place.
    pub(crate) fn lend(&mut self, name: &str) -> Option<Tensor<'a>> {
        self.tensors.get_mut(name).map(|slot| std::mem::replace(slot, Tensor::described(slot.info.clone())))
    }

    pub(crate) fn remove(&mut self, name: &str) -> Option<Tensor<'a>> {
        self.tensors.swap_remove(name)
    }
}

/// `None` deletes the key.
pub(crate) fn set_metadata(metadata: &mut Metadata, key: &str, value: Option<&str>) {
    match value {
        Some(value) => metadata.insert(key.to_owned(), value.to_owned()),
        None => metadata.remove(key),
    };
}
