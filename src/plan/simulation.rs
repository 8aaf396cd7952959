//! Simulates the steps' effect on the table's names and size, without storing the steps.

use std::sync::Arc;

use foldhash::HashMap;

use super::step::Step;
use crate::support::error::{Result, error};
use crate::table::Table;

pub(super) struct Simulation<'a> {
    table: &'a Table<'a>,
    /// For each original tensor, in table order, whether a step has removed or replaced it.
    has_left: Vec<bool>,
    /// The sizes of the tensors that steps have added.
    arrived: HashMap<Arc<str>, u64>,
    /// The table's size and length after the steps so far.
    pub bytes: u64,
    pub tensors: usize,
    pub steps: usize,
    pub source_bytes: u64,
}

impl<'a> Simulation<'a> {
    pub fn new(table: &'a Table) -> Self {
        let (has_left, arrived) = (vec![false; table.len()], HashMap::default());
        Self { table, has_left, arrived, bytes: table.byte_len(), tensors: table.len(), steps: 0, source_bytes: 0 }
    }

    /// Simulates `step`. Drops its removals of keys that do not exist, and rejects an output whose name is taken.
    pub fn apply(&mut self, step: &mut Step) -> Result<()> {
        if let Some(gone) = step.inputs.iter().find(|input| self.original(input.name()).is_none()) {
            let clash =
                error!(InvalidRecipe, "the recipe removes or replaces it, but it is needed to convert its layer");
            return Err(clash.in_tensor(gone.name()));
        }
        step.removed.retain(|key| self.leave(key).is_some());
        let mut arriving: Vec<_> = step.outputs().map(|info| (info.shared_name(), info.byte_len() as u64)).collect();
        step.renamed
            .retain(|(old, new)| self.leave(old).map(|bytes| arriving.push((new.as_str().into(), bytes))).is_some());
        for (key, bytes) in arriving {
            if self.original(&key).is_some() || self.arrived.insert(key.clone(), bytes).is_some() {
                let clash = error!(
                    InvalidTensor,
                    "the conversion must create a tensor with this name, but one exists already. Exclude its layer"
                );
                return Err(clash.in_tensor(&key));
            }
            (self.bytes, self.tensors) = (self.bytes.saturating_add(bytes), self.tensors + 1);
        }
        (self.steps, self.source_bytes) = (self.steps + 1, self.source_bytes.saturating_add(step.source_bytes()));
        Ok(())
    }

    /// Returns the index of the original tensor called `key`, unless a step has removed it.
    fn original(&self, key: &str) -> Option<usize> {
        self.table.position(key).filter(|&place| !self.has_left[place])
    }

    /// Removes the tensor `key` and returns its size, if it exists.
    fn leave(&mut self, key: &str) -> Option<u64> {
        let bytes = match self.original(key) {
            Some(place) => {
                self.has_left[place] = true;
                self.table.info_at(place).byte_len() as u64
            }
            None => self.arrived.remove(key)?,
        };
        (self.bytes, self.tensors) = (self.bytes.saturating_sub(bytes), self.tensors - 1);
        Some(bytes)
    }
}
