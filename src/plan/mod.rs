//! The plan: from names, shapes, markers, a recipe and a target to steps, reasons and byte counts.

mod assemble;
mod assign;
mod explain;
mod formats;
mod guard;
mod select;
mod step;

use std::sync::atomic::AtomicBool;

use crate::dialect::{Peek, Survey};
use crate::error::{Result, error};
use crate::options::{Backend, Budget, Options, Target};
use crate::probe::Probe;
use crate::recipe::{self, Model};
use crate::report::Report;
use crate::table::Table;
use crate::{Dialect, Format, text};
use formats::Machine;
use select::Selector;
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

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Destination {
    Memory,
    File,
}

/// What is known before any layer is decided.
struct Planner<'a> {
    table: &'a Table<'a>,
    options: &'a Options,
    survey: Survey,
    model: Model,
    machine: Machine,
    dialect: Dialect,
    /// The format that the caller or the recipe has fixed.
    format: Option<Format>,
    requantize: bool,
}

pub(crate) fn make<'p>(
    table: &Table,
    peek: Peek,
    options: &Options,
    probe: &dyn Fn() -> &'p Probe,
    destination: Destination,
) -> Result<Plan> {
    let planner = Planner::new(table, peek, options, probe)?;
    planner.check_input()?;
    let mut selector = Selector::new(&planner)?;
    let mut candidates = selector.candidates();

    let mut notes = Vec::new();
    if options.recipe.is_none() && planner.model.family.is_none() && !planner.dequantizes() {
        notes.push("the model is of no known family, so the careful generic recipe applies".to_owned());
    }
    let ladder = planner.ladder();
    let kept_for_width = planner.assign_all(&mut candidates, ladder.first().copied());
    let mut warnings = selector.unmatched();
    if let Some(budget) = options.budget.filter(|_| !ladder.is_empty()) {
        let bytes = budget_bytes(budget, probe)?;
        match planner.fit_budget(&mut candidates, &ladder, bytes) {
            Ok(()) => notes.push(format!("the model fits the budget of {}", text::size(bytes))),
            Err(smallest) => warnings.push(format!(
                "nothing fits the budget of {}: the smallest size possible is {} ({smallest} bytes). This is the plan for no budget",
                text::size(bytes),
                text::size(smallest)
            )),
        }
    }
    planner.settle_shared_markers(&mut candidates)?;
    planner.settle_leftovers(&mut candidates, ladder.first().copied())?;
    warnings.extend(planner.warnings(&candidates, peek)?);

    let mut steps = planner.assemble(&selector, &candidates, destination)?;
    let bytes_after = planner.rehearse(&mut steps)?;
    let mut source_bytes = 0;
    for step in &mut steps {
        step.bytes_before = source_bytes;
        source_bytes = source_bytes.saturating_add(step.source_bytes());
    }
    if ladder.is_empty() {
        notes.push(planner.no_format_note());
    } else if steps.is_empty() {
        notes.push(explain::nothing_to_convert(&candidates));
    }

    let report = Report { kept_for_width, bytes_after, notes, warnings, ..planner.report(candidates) };
    let (threads, gpu_has_failed) = (options.thread_count(), AtomicBool::new(false));
    Ok(Plan {
        steps,
        source_bytes,
        threads,
        backend: options.backend,
        unmatched: selector.unmatched(),
        gpu_has_failed,
        report,
    })
}

impl<'a> Planner<'a> {
    fn new<'p>(table: &'a Table, peek: Peek, options: &'a Options, probe: &dyn Fn() -> &'p Probe) -> Result<Self> {
        let mut model = recipe::identify(table, options.recipe.as_deref())?;
        let format = options.format.or(model.recipe.format);
        let dequantizes = format.is_some_and(Format::is_float);
        if dequantizes && options.recipe.is_none() {
            // Going back to floats needs no model's rules, and must not trip over them.
            model.recipe = recipe::Recipe::load("all-linear")?;
            model.prefix.clear();
        }
        let dialect = options.dialect.or(model.recipe.dialect).unwrap_or(Dialect::Comfy);
        format.map_or(Ok(()), |format| formats::check_loadable(format, dialect, options))?;
        Ok(Self {
            survey: Survey::of(table, peek, options.source_config.as_ref())?,
            machine: Machine::new(options.target.or(dequantizes.then_some(Target::None)), probe),
            requantize: options.requantize || model.recipe.requantize,
            table,
            options,
            model,
            dialect,
            format,
        })
    }

    fn dequantizes(&self) -> bool {
        self.format.is_some_and(Format::is_float)
    }

    /// A key without the model's prefix, if it has it.
    fn relative<'k>(&self, key: &'k str) -> Option<&'k str> {
        key.strip_prefix(self.model.prefix.as_str())
    }
}

fn budget_bytes<'p>(budget: Budget, probe: &dyn Fn() -> &'p Probe) -> Result<u64> {
    const LEAST_ROOM: u64 = 2 << 30;
    match budget {
        Budget::Bytes(bytes) => Ok(bytes),
        Budget::Gpu => {
            let gpu = probe()
                .gpus
                .first()
                .ok_or_else(|| error!(InvalidOptions, "budget gpu needs a GPU to ask; give a size such as 12GiB"))?;
            // A fifth of the memory is left for activations.
            Ok(gpu.memory.saturating_sub((gpu.memory / 5).max(LEAST_ROOM)))
        }
    }
}
