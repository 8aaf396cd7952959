//! The state that is kept between calls: the result of the GPU probe, and the initialized GPUs.

use once_cell::sync::OnceCell;
use once_cell::unsync::Lazy;

use crate::kernels::cuda;
use crate::kernels::gpu::Probe;
use crate::kernels::matrix::storage::Source;
use crate::options::Options;
use crate::plan::{self, Plan};
use crate::support::error::{Result, error};
use crate::support::memory::Device;
use crate::table::Table;

/// Caches expensive resources, such as CUDA modules, and creates them on first use. Threads may share a context.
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
        let peek = |name: &str, start, len| self.peek(table, name, start, len);
        let probe = Lazy::new(|| self.probed_for_table(table, options));
        plan::for_memory(table, &peek, options, &|| &probe)
    }

    /// Returns a plan for the rest of `plan`, after a step has failed because its format is too inaccurate. Every
    /// successful step must be committed first. The new plan has only the remaining steps, but its report covers the
    /// whole model.
    pub fn revise(&self, plan: &Plan) -> Result<Plan> {
        plan.revise(|table, options| self.probed_for_table(table, options))
    }

    fn probed_for_table(&self, table: &Table, options: &Options) -> Probe {
        let mut devices = options.device.into_iter().chain(table.infos().map(|info| info.device()));
        self.probed_for(devices.find_map(|device| if let Device::Cuda(gpu) = device { Some(gpu) } else { None }))
    }

    /// Returns the probe's result with only the GPU that will run the model: `destination`, or else the current device.
    pub(crate) fn probed_for(&self, destination: Option<u32>) -> Probe {
        let mut probe = self.probed().clone();
        if probe.gpus.len() > 1 {
            let ordinal = destination.or_else(|| cuda::current_device().ok());
            // A destination that does not exist is an error when the plan runs.
            let place = probe.gpus.iter().position(|gpu| Some(gpu.ordinal) == ordinal).unwrap_or(0);
            probe.gpus = vec![probe.gpus.swap_remove(place)];
        }
        probe
    }

    pub(crate) fn probed(&self) -> &Probe {
        self.probe.get_or_init(cuda::probe)
    }

    /// Reads a few bytes of a tensor, such as a marker, from any device.
    pub(super) fn peek(&self, table: &Table, name: &str, start: usize, len: usize) -> Result<Vec<u8>> {
        let tensor = table.get(name).ok_or_else(|| error!(Internal, "'{name}' is not in the table"))?;
        let source = Source::of_tensor(tensor)?.slice(start, len);
        match source.device() {
            Device::Cuda(ordinal) => self.gpus.get(ordinal)?.download(source, None),
            Device::Cpu => source.to_vec(),
        }
    }
}
