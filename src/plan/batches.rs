//! Groups steps whose tensors are all on one GPU into batches, so that the GPU is synchronized only once per batch.

use std::collections::HashSet;

use super::{Job, Plan, Step};
use crate::kernels::cuda;
use crate::support::memory::Device;

/// A batch's outputs and sources are in memory together, so its size is limited. At an H100's rate, one synchronization
/// costs a few percent of the time for this many bytes.
const MAX_SOURCE_BYTES: u64 = 1 << 30;
const MAX_STEPS: usize = 256;

impl Plan {
    /// Returns how many steps from `first` on can be passed to one call of `Context::run_steps`. The result is 1 unless
    /// their inputs and outputs are all on one GPU, and 0 past the end.
    pub fn batch_len(&self, first: usize) -> usize {
        let steps = self.steps.get(first..).unwrap_or_default();
        let Some(gpu) = steps.first().and_then(Step::resident_gpu) else { return steps.len().min(1) };
        let (mut bytes, mut touched) = (0, HashSet::new());
        let joins = |step: &&Step| {
            bytes += step.source_bytes();
            bytes <= MAX_SOURCE_BYTES && step.resident_gpu() == Some(gpu)
        };
        let mut count = 0;
        for step in steps.iter().take(MAX_STEPS).take_while(joins) {
            // A step cannot read what an earlier one has yet to commit.
            if step.inputs.iter().any(|input| touched.contains(input.name())) {
                break;
            }
            touched.extend(step.inputs.iter().chain(step.outputs()).map(|info| info.name()));
            touched.extend(step.renamed.iter().map(|(_, new)| new.as_str()));
            count += 1;
        }
        count.max(1)
    }
}

impl Step {
    /// Returns the GPU that holds all the step's inputs and outputs, if its jobs need no help from the host.
    fn resident_gpu(&self) -> Option<Device> {
        let device = self.inputs[self.jobs.first()?.source.codes].device();
        let stays = |job: &Job| {
            let ends = [&self.inputs[job.source.codes], &self.outputs[job.target.codes].info];
            job.is_self_contained() && ends.iter().all(|info| info.device() == device)
        };
        (device != Device::Cpu && self.jobs.iter().all(stays)).then_some(device)
    }
}

impl Job {
    /// Whether the job's only input is an unquantized weight that a GPU kernel can encode directly.
    pub fn is_self_contained(&self) -> bool {
        let source = &self.source;
        let is_plain = source.packing.scheme.is_float() && source.side_planes.is_empty();
        is_plain
            && source.column_scales.is_empty()
            && self.input_stats.is_none()
            && self.has_gpu_kernel()
            && self.piece.is_none()
    }

    /// Whether a GPU kernel can run this job.
    pub fn has_gpu_kernel(&self) -> bool {
        let source = self.source.packing.scheme;
        match self.input_stats {
            Some(_) => cuda::has_calibrated_kernel(source, &self.target.packing),
            None => cuda::has_kernel(source, Some(self.encoding.scheme)),
        }
    }
}
