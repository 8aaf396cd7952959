//! Which steps gain from running together: those whose tensors stay on one GPU, which is then waited for only once.

use std::collections::HashSet;

use super::{Job, Plan, Step};
use crate::kernels::cuda;
use crate::support::memory::Device;

/// All of a batch's outputs exist beside its sources. At an H100's rate, a wait costs a few percent of this many bytes.
const MOST_SOURCE_BYTES: u64 = 1 << 30;
const MOST_STEPS: usize = 256;

impl Plan {
    /// How many steps from `first` on can go into one call of `Context::run_steps`. It is 1 unless their tensors
    /// stay on a GPU, and 0 past the end.
    pub fn batch_len(&self, first: usize) -> usize {
        let steps = self.steps.get(first..).unwrap_or_default();
        let Some(gpu) = steps.first().and_then(Step::home) else { return steps.len().min(1) };
        let (mut bytes, mut touched) = (0, HashSet::new());
        let joins = |step: &&Step| {
            bytes += step.source_bytes();
            bytes <= MOST_SOURCE_BYTES && step.home() == Some(gpu)
        };
        let mut count = 0;
        for step in steps.iter().take(MOST_STEPS).take_while(joins) {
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
    /// The GPU that has all its weights before and after, if they are plain floats that need nothing of the host.
    fn home(&self) -> Option<Device> {
        let device = self.inputs[self.jobs.first()?.source.codes].device();
        let stays = |job: &Job| {
            let ends = [&self.inputs[job.source.codes], &self.outputs[job.target.codes].info];
            job.is_self_contained() && ends.iter().all(|info| info.device() == device)
        };
        (device != Device::Cpu && self.jobs.iter().all(stays)).then_some(device)
    }
}

impl Job {
    /// Whether its one input is plain floats, and a kernel encodes it as it is.
    pub fn is_self_contained(&self) -> bool {
        let source = &self.source;
        let is_plain = source.packing.scheme.is_float() && source.side_planes.is_empty();
        is_plain && source.column_scales.is_empty() && self.has_gpu_kernel() && self.piece.is_none()
    }

    /// There is none for guided rounding.
    pub fn has_gpu_kernel(&self) -> bool {
        self.input_stats.is_none() && cuda::has_kernel(self.source.packing.scheme, Some(self.encoding.scheme))
    }
}
