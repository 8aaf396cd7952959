//! Detects when the last tensor that uses one of the caller's allocations has been removed from a table.

use std::collections::HashMap;

use crate::table::{Table, Tensor};

/// Counts the entries on each of the caller's allocations, so that each is released once.
pub(super) struct Owners(HashMap<(bool, usize), usize>);

impl Owners {
    pub fn of(table: &Table) -> Self {
        let mut owners = Self(HashMap::new());
        table.tensors().for_each(|tensor| owners.add(tensor));
        owners
    }

    fn key(tensor: &Tensor) -> Option<(bool, usize)> {
        match &tensor.region {
            Some(region) if region.is_owned() => None,
            None if tensor.info.byte_len() > 0 => None,
            _ if tensor.owner != 0 => Some((true, tensor.owner)),
            _ => tensor.address().map(|address| (false, address)),
        }
    }

    pub fn add(&mut self, tensor: &Tensor) {
        if let Some(key) = Self::key(tensor) {
            *self.0.entry(key).or_default() += 1;
        }
    }

    /// Whether this was the last entry on its allocation.
    pub fn forget(&mut self, tensor: &Tensor) -> bool {
        Self::key(tensor).and_then(|key| self.0.get_mut(&key)).is_some_and(|count| {
            *count -= 1;
            *count == 0
        })
    }
}
