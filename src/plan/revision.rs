//! Revises a plan after a step has found that its format is too inaccurate for a layer.
//!
//! A plan is made without reading the weights, so only a running step can find that out. The new plan is made for the
//! same table as the first, so that its report and its budget cover the whole model.

use std::cell::RefCell;
use std::sync::Arc;

use foldhash::HashMap;

use super::Plan;
use super::history::{History, Inaccuracy, Origin};
use super::step::Step;
use crate::engine::Route;
use crate::kernels::gpu::Probe;
use crate::model::dialect::Peek;
use crate::options::Options;
use crate::plan::report::Sample;
use crate::support::error::{Result, error};
use crate::support::lock::lock;
use crate::table::{Table, Tensor};

/// Plans for a table in memory, and keeps what a revision needs.
pub(crate) fn for_memory<'p>(
    table: &Table,
    peek: Peek,
    options: &Options,
    probe: &dyn Fn() -> &'p Probe,
) -> Result<Plan> {
    let peeks = RefCell::new(HashMap::default());
    let recording = |name: &str, start, len| {
        let bytes = peek(name, start, len);
        peeks.borrow_mut().insert((name.to_owned(), start, len), bytes.clone());
        bytes
    };
    let (plan, ()) = super::make(table, &recording, options, &History::default(), probe, Route::MEMORY, |_, _| Ok(()))?;
    let (infos, metadata) = (table.infos().cloned().collect(), table.metadata.clone());
    let origin = Origin { infos, metadata, peeks: peeks.into_inner(), options: options.clone() };
    Ok(Plan { origin: Some(Arc::new(origin)), ..plan })
}

impl Plan {
    /// Fails if a sample shows that a layer of `step` is too inaccurate, and rules out that scheme for a revised plan.
    /// The scheme is ruled out for all layers of the step, because they share a marker or a scale.
    pub(crate) fn check_accuracy(&self, step: &Step, samples: &[Sample]) -> Result<()> {
        let inaccurate = samples.iter().filter(|sample| sample.accuracy.is_inaccurate && !self.allows_inaccurate);
        let Some(worst) = inaccurate.max_by(|a, b| a.accuracy.error.total_cmp(&b.accuracy.error)) else {
            return Ok(());
        };
        let (inaccuracy, mut history) =
            (Inaccuracy { layer: worst.layer.clone(), error: worst.accuracy.error }, lock(&self.state.history));
        for job in &step.jobs {
            if history.inaccuracy(&job.name, job.target.packing.scheme).is_none() {
                history
                    .ruled_out
                    .entry(job.name.clone())
                    .or_default()
                    .push((job.target.packing.scheme, inaccuracy.clone()));
            }
        }
        let failure = error!(
            Inaccurate,
            "the format is too inaccurate for it (relative error {:.2}), because of an outlier or very small \
             values. Exclude the layer, or choose another format",
            inaccuracy.error
        );
        Err(failure.in_tensor(&inaccuracy.layer))
    }

    /// Records that `steps` have run. The caller is responsible for committing them.
    pub(crate) fn mark_done(&self, steps: &[Step]) {
        lock(&self.state.numbers_done).extend(steps.iter().map(|step| step.number));
    }

    pub(crate) fn history(&self) -> History {
        let (mut history, numbers) = (lock(&self.state.history).clone(), lock(&self.state.numbers_done));
        let formats: HashMap<_, _> = self.report.layers.iter().map(|layer| (&layer.name, layer.format)).collect();
        for step in self.steps.iter().filter(|step| numbers.contains(&step.number)) {
            history.steps_done.insert(step.name.clone());
            let keys = step.removed.iter().chain(step.renamed.iter().map(|(old, _)| old));
            history.finalized.extend(keys.map(|key| (key.clone(), formats.get(key).copied().flatten())));
        }
        // With `checked`, the caller has verified only the layers that this plan converts, so a budget must not add
        // others.
        if self.origin.as_ref().is_some_and(|origin| origin.options.checked) {
            let kept = self.report.layers.iter().filter(|layer| layer.format.is_none());
            history.finalized.extend(kept.map(|layer| (layer.name.clone(), None)));
        }
        history
    }

    /// Returns a plan for the remaining work. `probe` is called with this plan's table and options.
    pub(crate) fn revise(&self, probe: impl Fn(&Table, &Options) -> Probe) -> Result<Self> {
        let origin = self.origin.as_ref().ok_or_else(|| error!(Internal, "a file's plan cannot be revised"))?;
        let mut table = Table::new();
        table.metadata = origin.metadata.clone();
        origin.infos.iter().try_for_each(|info| table.insert(Tensor::described(info.clone())))?;
        let peek = |name: &str, start, len| {
            let known = origin.peeks.get(&(name.to_owned(), start, len)).cloned();
            known.unwrap_or_else(|| Err(error!(InvalidArgument, "the plan has no data for it").in_tensor(name)))
        };
        let (options, probe) = (&origin.options, once_cell::unsync::Lazy::new(|| probe(&table, &origin.options)));
        let (plan, ()) =
            super::make(&table, &peek, options, &self.history(), &|| &probe, Route::MEMORY, |_, _| Ok(()))?;
        Ok(Self { origin: Some(origin.clone()), ..plan })
    }
}
