//! The state that changes while a plan's steps run. The rest of a plan is read-only.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;

use foldhash::HashSet;

use super::{History, Step};
use crate::kernels::cuda::Leases;
use crate::support::read_ahead::ReadAhead;
use crate::table::Table;

pub(crate) struct RunState {
    /// Set when `auto` has fallen back to the CPU, so that later steps do not try the GPU again.
    pub gpu_has_failed: AtomicBool,
    /// The GPUs' staging memory, which is reused from step to step and freed with the plan.
    pub leases: Leases,
    pub read_ahead: ReadAhead,
    pub(super) history: Mutex<History>,
    /// The numbers of the steps that have run.
    pub(super) numbers_done: Mutex<HashSet<usize>>,
}

impl RunState {
    pub(super) fn new(table: &Table, steps: &[Step], history: &History) -> Self {
        let inputs = steps.iter().flat_map(|step| step.inputs.iter().map(|info| (step.number, info.name())));
        let read_ahead = ReadAhead::new(inputs.filter_map(|(step, name)| {
            let bytes = table.get(name)?.bytes()?.as_ptr_range();
            Some((step, bytes.start.addr()..bytes.end.addr()))
        }));
        Self {
            gpu_has_failed: AtomicBool::new(false),
            leases: Leases::default(),
            read_ahead,
            history: Mutex::new(history.clone()),
            numbers_done: Mutex::default(),
        }
    }
}
