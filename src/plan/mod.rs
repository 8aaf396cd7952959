//! Planning: turns tensor names, shapes, markers, a recipe and a target into steps, reasons and byte counts.
//!
//! The phases are `select` → `candidates` → `allocate` → `reconcile` → `assemble`, and `explain` puts the decisions
//! into words. They ask the [`Engine`](crate::engine::Engine) about everything that depends on who loads the result.

mod allocate;
mod assemble;
mod batches;
mod budget;
mod candidates;
mod damage;
mod edits;
mod explain;
mod history;
mod kept;
mod outlook;
mod planner;
mod profiling;
mod reconcile;
pub(crate) mod report;
mod revision;
mod run_state;
mod select;
mod simulation;
mod smoothing;
mod step;
#[cfg(test)]
mod tests;
mod warnings;

use std::sync::Arc;

use crate::engine::{self, Route};
use crate::kernels::gpu::Probe;
use crate::model::dialect::{Peek, State};
use crate::options::{Backend, Budget, Options, Preset};
use crate::support::error::Result;
use crate::table::Table;
use allocate::Allocation;
pub(crate) use assemble::Visit;
use explain::Found;
pub(crate) use history::History;
use history::Origin;
use planner::Planner;
use report::Report;
pub(crate) use revision::for_memory;
use run_state::RunState;
use simulation::Simulation;
pub use step::Step;
pub(crate) use step::{Job, Parts};

/// The steps that rewrite a table, and the reasons for them.
pub struct Plan {
    pub(crate) steps: Vec<Step>,
    /// Whether there are any steps. `steps` cannot show this for a file's plan, where it is always empty.
    pub(crate) has_work: bool,
    /// How many tensors the result has.
    pub(crate) tensors_after: usize,
    /// What the steps read, in bytes.
    pub(crate) source_bytes: u64,
    pub(crate) threads: usize,
    pub(crate) backend: Option<Backend>,
    pub(crate) preset: Option<Preset>,
    /// The `dtype` that the result's config needs, if not the source's.
    pub(crate) dtype: Option<&'static str>,
    /// A message for each `include` or `exclude` pattern that matched nothing.
    pub(crate) unmatched: Vec<String>,
    /// An unchanged quantized weight, if any, that only the source's config can describe.
    pub(crate) needs_source_config: Option<String>,
    pub(crate) allows_inaccurate: bool,
    pub(crate) state: RunState,
    /// The inputs needed to revise the plan. A file's plan has none.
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

/// Regenerates a plan's steps, and passes each to a visitor.
pub(crate) type Replay<'r> = &'r dyn Fn(Visit) -> Result<()>;

/// Calls `run` with a plan that generates its steps on demand, because a file may have a million layers.
pub(crate) fn for_file<'p, T>(
    table: &Table,
    peek: Peek,
    options: &Options,
    history: &History,
    probe: &dyn Fn() -> &'p Probe,
    route: Route,
    run: impl FnOnce(&Plan, Replay) -> Result<T>,
) -> Result<(Report, T)> {
    make(table, peek, options, history, probe, route, run).map(|(plan, result)| (plan.report, result))
}

/// `probe` lists only the GPU that will run the model. `run` sees the plan before its report has the rows.
fn make<'p, T>(
    table: &Table,
    peek: Peek,
    options: &Options,
    history: &History,
    probe: &dyn Fn() -> &'p Probe,
    route: Route,
    run: impl FnOnce(&Plan, Replay) -> Result<T>,
) -> Result<(Plan, T)> {
    let request = engine::request(table, peek, options, route, probe)?;
    let engine = engine::open(&request)?;
    request.check_format_name(&engine.names(), |format| engine.loads(format))?;
    engine::source::check(&request)?;
    engine.check_input()?;

    let planner = Planner::new(&request, &*engine, history)?;
    let (layers, unmatched) = select::select(&planner)?;
    let candidates = planner.candidates(&layers);
    // If no format is available there may be no GPU to query, and the report explains that instead.
    let budget = options.budget.filter(|&budget| budget != Budget::Gpu || !candidates.tiers.is_empty());
    let budget = budget.map(|budget| planner.budget_in_bytes(budget, &layers, probe)).transpose()?;
    let Allocation { decisions, formats, fit, wider } = planner.allocate(layers, &candidates, budget)?;
    engine::check_profile_is_given(&request, &decisions)?;
    let decisions = planner.reconcile(decisions, &formats)?;
    let mut summary = engine.summary(&decisions)?;
    summary.warnings.extend(engine::source::warnings(&request, &decisions, summary.config.is_some(), peek)?);

    let replay = |visit: Visit| planner.assemble(&decisions, visit);
    let (mut simulation, mut shared, mut steps) = (Simulation::new(table), step::Shared::default(), Vec::new());
    replay(&mut |mut step| {
        simulation.apply(&mut step)?;
        if route.is_in_memory() {
            steps.extend(history.remainder(step).map(|step| shared.compact(step)));
        }
        Ok(())
    })?;
    let (has_work, bytes_after, tensors_after, source_bytes) =
        (simulation.steps > 0, simulation.bytes, simulation.tensors, simulation.source_bytes);
    drop(simulation);

    let dtype = summary.dtype;
    let found = Found { candidates: &candidates, fit, wider, unmatched: &unmatched, summary, has_work, bytes_after };
    let report = planner.report(&decisions, found);
    let mut kept = decisions.iter().filter(|layer| layer.format.is_none()).map(|layer| &layer.weight);
    let needs_config = |state: &State| !state.describes_itself() || (route.is_saved_modules && !state.is_plain());
    let mut plan = Plan {
        state: RunState::new(table, &steps, history),
        steps,
        has_work,
        tensors_after,
        source_bytes,
        threads: options.thread_count(),
        backend: options.backend,
        preset: options.preset(),
        dtype,
        unmatched,
        needs_source_config: kept.find(|weight| needs_config(weight.state)).map(|weight| weight.key.to_owned()),
        allows_inaccurate: options.allow_inaccurate,
        origin: None,
        report,
    };
    let result = run(&plan, &replay)?;
    plan.report.layers = explain::rows(decisions);
    plan.report.summarize();
    Ok((plan, result))
}
