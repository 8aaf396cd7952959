//! The plan: from names, shapes, markers, a recipe and a target to steps, reasons and byte counts.
//!
//! Each phase is a function from one type to the next:
//! [`Request`] → `select` → `assign` → `reconcile` → `assemble`; `explain` puts the decisions into words.
//! For a serving engine, `declare` then writes the config, and `serving` says who loads the result.

mod assemble;
mod assign;
mod budget;
mod decision;
mod declare;
mod edits;
mod explain;
mod fusing;
mod housekeeping;
mod ladder;
mod reason;
mod reconcile;
mod refuse;
mod request;
mod select;
mod serving;
mod step;
#[cfg(test)]
mod tests;
mod warnings;

use std::sync::atomic::AtomicBool;

use crate::dialect::Peek;
use crate::error::Result;
use crate::options::{Backend, Options};
use crate::probe::Probe;
use crate::report::Report;
use crate::table::Table;
use edits::Edits;
use ladder::Ladder;
use request::Request;
pub use step::Step;
pub(crate) use step::{Job, Parts};

/// The steps that rewrite a table, and the reasons for them.
pub struct Plan {
    pub(crate) steps: Vec<Step>,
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

/// Where the result goes. A file is worth writing for a repair alone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Medium {
    Memory,
    File,
}

pub(crate) fn make<'p>(
    table: &Table,
    peek: Peek,
    options: &Options,
    probe: &dyn Fn() -> &'p Probe,
    medium: Medium,
) -> Result<Plan> {
    let request = Request::new(table, peek, options, probe)?;
    refuse::check_input(&request)?;
    let (edits, ladder) = (Edits::new(&request)?, Ladder::new(&request));

    let (selected, unmatched) = select::select(&request, &edits)?;
    let decisions = assign::assign(&request, &ladder, selected);
    let (decisions, fit) = match options.budget.filter(|_| !ladder.rungs.is_empty()) {
        Some(given) => budget::fit(&request, &ladder, decisions, budget::bytes(given, probe)?),
        None => (decisions, None),
    };
    let decisions = reconcile::reconcile(&request, ladder.first(), fusing::keep_groups_whole(&request, decisions))?;
    let (config, verdict) = match declare::served_format(&request, &decisions) {
        Some(format) if decision::quantizations(&decisions).next().is_some() => {
            declare::check_source(&request, &decisions, format, medium == Medium::File)?;
            fusing::check_scales(&request, &decisions)?;
            (Some(declare::config(&request, &decisions, format)?), serving::judge(&request, &decisions, format)?)
        }
        Some(format) => (Some(declare::config(&request, &decisions, format)?), serving::Verdict::default()),
        None => Default::default(),
    };
    let (steps, bytes_after) = assemble::assemble(&request, &edits, &decisions, medium)?;

    let mut warnings =
        [unmatched.clone(), verdict.warnings, warnings::warnings(&request, &decisions, fit, peek)].concat();
    warnings.extend(declare::lost_cache_scheme(&request, config.is_some()).filter(|_| !steps.is_empty()));
    let notes = [verdict.notes, explain::notes(&request, &ladder, &decisions, fit, steps.is_empty())].concat();
    let engines = verdict.engines;
    Ok(Plan {
        source_bytes: steps.last().map_or(0, |last| last.bytes_before.saturating_add(last.source_bytes())),
        steps,
        threads: options.thread_count(),
        backend: options.backend,
        unmatched,
        needs_source_config: reconcile::needs_source_config(&decisions).map(str::to_owned),
        gpu_has_failed: AtomicBool::new(false),
        report: Report { bytes_after, notes, warnings, config, engines, ..explain::report(&request, &decisions) },
    })
}
