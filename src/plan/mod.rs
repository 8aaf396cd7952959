//! The plan: from names, shapes, markers, a recipe and a target to steps, reasons and byte counts.
//!
//! Each phase is a function from one type to the next:
//! [`Request`] → `select` → `assign` → `reconcile` → `assemble`; `explain` puts the decisions into words.
//! For a serving engine, `declare` then writes the config, and `serving` says who loads the result.

mod assemble;
mod assign;
mod batches;
mod budget;
mod decision;
mod declare;
mod edits;
mod explain;
mod fusing;
mod gguf;
mod housekeeping;
mod ladder;
mod measured;
mod profiling;
mod reason;
mod reconcile;
mod refuse;
pub(crate) mod report;
mod request;
mod revision;
mod select;
mod serving;
mod step;
#[cfg(test)]
mod tests;
mod walk;
mod warnings;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use foldhash::HashSet;

use crate::kernels::cuda::Leases;
use crate::kernels::gpu::Probe;
use crate::model::dialect::Peek;
use crate::options::{Backend, Budget, Options};
use crate::plan::report::Report;
use crate::support::error::Result;
use crate::support::read_ahead::ReadAhead;
use crate::table::Table;
pub(crate) use assemble::Visit;
use edits::Edits;
use explain::Found;
use ladder::Ladder;
use request::Request;
use revision::Origin;
pub(crate) use revision::{History, for_memory};
pub use step::Step;
pub(crate) use step::{Job, Parts};
use walk::Walk;

/// The steps that rewrite a table, and the reasons for them.
pub struct Plan {
    pub(crate) steps: Vec<Step>,
    /// A file's plan keeps no steps.
    pub(crate) has_work: bool,
    /// How many tensors the result has.
    pub(crate) tensors_after: usize,
    /// What the steps read, in bytes.
    pub(crate) source_bytes: u64,
    pub(crate) threads: usize,
    pub(crate) backend: Option<Backend>,
    /// The complaints about `include` and `exclude`.
    pub(crate) unmatched: Vec<String>,
    /// A weight that stays quantized, and that only the source's config may describe.
    pub(crate) needs_source_config: Option<String>,
    /// Set when `auto` has fallen back to the CPU, so that later steps do not try again.
    pub(crate) gpu_has_failed: AtomicBool,
    /// The GPUs' staging memory, which lasts from step to step, and no longer than the plan.
    pub(crate) leases: Leases,
    pub(crate) read_ahead: ReadAhead,
    allows_inaccurate: bool,
    history: Mutex<History>,
    /// The numbers of the steps that have run.
    numbers_done: Mutex<HashSet<usize>>,
    /// A file's plan has none.
    origin: Option<Arc<Origin>>,
    report: Report,
}

impl Plan {
    /// The steps, to be committed in order.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// The explanation of each decision.
    pub fn report(&self) -> &Report {
        &self.report
    }

    pub(crate) fn into_report(self) -> Report {
        self.report
    }
}

/// Where the model comes from. From a file it goes to a file, which is a GGUF file in the ggml dialect.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Medium {
    Memory,
    Safetensors,
    Gguf,
}

/// Makes a plan's steps anew, and gives each to a visitor.
pub(crate) type Replay<'r> = &'r dyn Fn(Visit) -> Result<()>;

/// Has `run` work with a plan that keeps no steps, since a file may have a million layers.
pub(crate) fn for_file<'p, T>(
    table: &Table,
    peek: Peek,
    options: &Options,
    history: &History,
    probe: &dyn Fn() -> &'p Probe,
    medium: Medium,
    run: impl FnOnce(&Plan, Replay) -> Result<T>,
) -> Result<(Report, T)> {
    make(table, peek, options, history, probe, medium, run).map(|(plan, result)| (plan.report, result))
}

fn read_ahead(table: &Table, steps: &[Step]) -> ReadAhead {
    let inputs = steps.iter().flat_map(|step| step.inputs.iter().map(|info| (step.number, info.name())));
    ReadAhead::new(inputs.filter_map(|(step, name)| {
        let bytes = table.get(name)?.bytes()?.as_ptr_range();
        Some((step, bytes.start.addr()..bytes.end.addr()))
    }))
}

/// `probe` lists only the GPU that will run the model. `run` sees the plan before its report has the rows.
fn make<'p, T>(
    table: &Table,
    peek: Peek,
    options: &Options,
    history: &History,
    probe: &dyn Fn() -> &'p Probe,
    medium: Medium,
    run: impl FnOnce(&Plan, Replay) -> Result<T>,
) -> Result<(Plan, T)> {
    let request = Request::new(table, peek, options, history, probe, medium)?;
    refuse::check_input(&request)?;
    let (edits, ladder) = (Edits::new(&request)?, Ladder::new(&request));
    profiling::check_options(&request, &ladder)?;

    let (selected, unmatched) = select::select(&request, &edits)?;
    let decisions = assign::assign(&request, &ladder, selected);
    // With no format there may be no GPU to ask, which the report says.
    let (decisions, fit) = match options.budget.filter(|&given| given != Budget::Gpu || !ladder.rungs.is_empty()) {
        Some(given) => {
            let (decisions, fit) = budget::fit(&request, &edits, &ladder, decisions, budget::bytes(given, probe)?);
            (decisions, Some(fit))
        }
        None => (decisions, None),
    };
    let decisions = reconcile::reconcile(&request, ladder.first(), fusing::keep_groups_whole(&request, decisions))?;
    let (config, engines) = serving::describe(&request, &decisions)?;

    let replay = |visit: Visit| assemble::assemble(&request, &edits, &decisions, visit);
    let (mut walk, mut shared, mut steps) = (Walk::new(table), step::Shared::default(), Vec::new());
    replay(&mut |mut step| {
        walk.take(&mut step)?;
        if medium == Medium::Memory {
            steps.extend(history.remainder(step).map(|step| shared.compact(step)));
        }
        Ok(())
    })?;
    let (has_work, bytes_after, tensors_after, source_bytes) =
        (walk.steps > 0, walk.bytes, walk.tensors, walk.source_bytes);
    drop(walk);

    let found = Found { ladder: &ladder, fit, unmatched: unmatched.clone(), config, engines, has_work, bytes_after };
    let mut plan = Plan {
        read_ahead: read_ahead(table, &steps),
        steps,
        has_work,
        tensors_after,
        source_bytes,
        threads: options.thread_count(),
        backend: options.backend,
        unmatched,
        needs_source_config: reconcile::needs_source_config(&decisions).map(str::to_owned),
        gpu_has_failed: AtomicBool::new(false),
        leases: Leases::default(),
        allows_inaccurate: options.allow_inaccurate,
        history: Mutex::new(history.clone()),
        numbers_done: Mutex::default(),
        origin: None,
        report: explain::report(&request, &decisions, found, peek),
    };
    let result = run(&plan, &replay)?;
    plan.report.layers = explain::rows(decisions);
    Ok((plan, result))
}
