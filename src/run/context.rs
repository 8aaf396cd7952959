//! What outlasts a call: the probe's answer and the GPUs that have been started.

use once_cell::sync::OnceCell;

use crate::cuda;
use crate::error::{Result, error};
use crate::gpu::Probe;
use crate::matrix::storage::Source;
use crate::memory::Device;
use crate::options::Options;
use crate::plan::{self, Plan};
use crate::table::Table;

/// Owns what is costly to make, and makes it when first needed. Threads may share one.
#[derive(Default)]
pub struct Context {
    probe: OnceCell<Probe>,
    pub(super) gpus: cuda::Cards,
}

impl Context {
    /// Makes a context. This does not touch the GPU.
    pub fn new() -> Self {
        Self::default()
    }

    /// Decides what to convert, from names, shapes, dtypes and markers. It changes nothing.
    pub fn plan(&self, table: &Table, options: &Options) -> Result<Plan> {
        let peek = |name: &str, start: usize, len: usize| {
            let tensor = table.get(name).ok_or_else(|| error!(Internal, "'{name}' is not in the table"))?;
            self.read_small(Source::of_tensor(tensor)?.slice(start, len))
        };
        plan::for_memory(table, &peek, options, &|| self.probed())
    }

    pub(crate) fn probed(&self) -> &Probe {
        self.probe.get_or_init(cuda::probe)
    }

    /// Reads a marker or the like for the planner, wherever it lies.
    fn read_small(&self, source: Source) -> Result<Vec<u8>> {
        match source.device() {
            Device::Cuda(ordinal) => self.gpus.get(ordinal)?.download(source, None),
            Device::Cpu => source.to_vec(),
        }
    }
}
