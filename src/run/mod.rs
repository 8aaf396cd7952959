//! Runs the steps of a plan: tiles, threads, progress, cancel and commit.

mod batch;
mod context;
mod encode;
mod executor;
pub(crate) mod operand;
mod overwrite;
mod owners;
mod repack;
mod rewrite;
mod sample;
mod self_test;
mod smoothing;
pub(crate) mod step;
mod svdquant;
mod weights;

use crate::support::error::Result;
use crate::support::memory::Stream;
use crate::table::{Tensor, TensorInfo};
pub use context::Context;
pub use encode::{Encoder, PARTS};
pub(crate) use weights::Weight;

/// How far the work has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The name of the current step.
    pub name: &'a str,
    /// Source bytes done so far.
    pub bytes_done: u64,
    /// Source bytes in the whole job.
    pub bytes_total: u64,
}

/// What each value passed to [`Hooks::reduce_amax`] is the maximum of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AmaxScope {
    /// A whole matrix.
    Tensor,
    /// One row. Reduce these only if the ranks split the columns.
    Rows,
}

/// A caller's optional callbacks. They run on the calling thread. `()` has none.
pub trait Hooks {
    /// Called between and during steps. An error, such as [`crate::support::error::Error::cancelled`], stops the work.
    fn progress(&mut self, _progress: &Progress) -> Result<()> {
        Ok(())
    }

    /// Returns a writable tensor for an output, or `None` to let the table allocate it.
    fn allocate(&mut self, _info: &TensorInfo) -> Result<Option<Tensor<'static>>> {
        Ok(None)
    }

    /// Called when the last tensor that uses one of the caller's allocations has been removed from the table.
    fn release(&mut self, _tensor: &Tensor) {}

    /// The stream on which the tensors of GPU `ordinal` are produced.
    fn stream(&mut self, _ordinal: u32) -> Stream {
        Stream::default()
    }

    /// Whether [`Self::reduce_amax`] should be called. It costs an extra pass for formats with row scales.
    fn reduces_amax(&self) -> bool {
        false
    }

    /// Replaces each value by its maximum over all tensor-parallel ranks.
    fn reduce_amax(&mut self, _name: &str, _scope: AmaxScope, _amax: &mut [f32]) -> Result<()> {
        Ok(())
    }
}

impl Hooks for () {}

/// Counts finished bytes, and tells the caller.
pub(crate) struct Meter<'a> {
    pub hooks: &'a mut dyn Hooks,
    pub done: u64,
    pub total: u64,
}

impl Meter<'_> {
    pub fn advance(&mut self, name: &str, bytes: usize) -> Result<()> {
        self.done = self.done.saturating_add(bytes as u64).min(self.total);
        self.hooks.progress(&Progress { name, bytes_done: self.done, bytes_total: self.total })
    }
}
