//! Turns the decisions on layers into steps, each of which leaves the table loadable.

use std::borrow::Cow;
use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};

use super::planner::Planner;
use super::step::Step;
use crate::engine::{Conversion, Decision, Records};
use crate::format::Encoding;
use crate::model::dialect::{Entries, expert_stack_of, layer_of};
use crate::options::Scales;
use crate::support::error::{Result, error};

pub(crate) type Visit<'v> = &'v mut dyn FnMut(Step) -> Result<()>;

/// The index of a converted layer among the decisions, and the index of the first layer in its group.
struct Member {
    group: usize,
    decision: usize,
}

impl<'a> Planner<'a> {
    /// Calls `visit` with each step in turn. The steps are not stored, because there may be millions.
    pub fn assemble(&self, decisions: &[Decision<'a>], visit: Visit) -> Result<()> {
        let members = self.group_members(decisions);
        let groups = || members.chunk_by(|a, b| a.group == b.group);
        let mut records = Records::new(self.request, decisions, self.engine.flag(decisions));
        let before = self.edit_steps(decisions, &records)?;
        let (count, mut number, mut bytes_before) = (before.len() + groups().count(), 0, 0u64);
        let mut emit = |mut step: Step, records: &Records| {
            step.apply(records.for_step(number == 0, number + 1 == count))?;
            (step.number, step.bytes_before) = (number, bytes_before);
            (number, bytes_before) = (number + 1, bytes_before.saturating_add(step.source_bytes()));
            visit(step)
        };
        // The layers come last, so an interrupted job always has a layer left to convert, and a second call resumes it.
        before.into_iter().try_for_each(|step| emit(step, &records))?;
        for group in groups() {
            let mut step = Step::named(decisions[group[0].decision].weight.key);
            for layer in group.iter().filter_map(|member| decisions[member.decision].conversion()) {
                self.add_layer(&mut step, layer)?;
                step.apply(records.for_layer(layer))?;
            }
            emit(step, &records)?;
        }
        Ok(())
    }

    /// Returns the converted layers, grouping those that share a marker or a scale or that the engine fuses.
    fn group_members(&self, decisions: &[Decision]) -> Vec<Member> {
        let mut firsts: HashMap<Cow<str>, usize> = HashMap::with_capacity(decisions.len());
        let mut members = Vec::with_capacity(decisions.len());
        for (decision, layer) in (0..).zip(decisions).filter_map(|(place, layer)| Some((place, layer.conversion()?))) {
            // All of a block's experts would take too much memory for one step.
            let key = &layer.weight.new_key;
            let fused = || self.engine.fused_group(key).filter(|_| expert_stack_of(key).is_none());
            let name = self.engine.scale_group(layer).or_else(fused).map_or(Cow::from(layer_of(key)), Cow::from);
            members.push(Member { group: *firsts.entry(name).or_insert(decision), decision });
        }
        // Layers that an earlier plan converted come first, because the first step adds the flag and the last removes
        // old records.
        members.sort_by_key(|member| (!self.history.is_done(decisions[member.group].weight.key), member.group));
        members
    }

    fn add_layer(&self, step: &mut Step, layer: Conversion) -> Result<()> {
        let (request, key, source) = (self.request, layer.weight.key, &layer.selection.source);
        let unsupported = |_| error!(Internal, "a chosen format does not fit");
        let entries = self.entries(layer).map_err(unsupported)?;
        let (encoding, device) = (self.encoding(layer, &entries), request.options.device);
        step.shares_amax |= step.jobs.is_empty() && self.engine.scale_group(layer).is_some();
        if let Some(&cut) = layer.selection.cut.as_deref() {
            let targets = cut.keys(key).map(|key| layer.entries_under(request, &key).map_err(unsupported));
            let first = step.jobs.len();
            step.add_stack(request.table, key, source, cut, targets, encoding, device)?;
            if let Some(stats) = layer.input_stats(request) {
                for (expert, jobs) in step.jobs[first..].chunks_mut(cut.layers.len()).enumerate() {
                    let stats = stats.of_expert(expert).map(Arc::new);
                    jobs.iter_mut().for_each(|job| job.input_stats.clone_from(&stats));
                }
            }
            return Ok(());
        }
        step.add_job(request.table, key, source, entries, encoding, device)?;
        if let Some(job) = step.jobs.last_mut() {
            job.keeps_codes = layer.keeps_codes(request);
            job.transposes = source.view.as_ref().is_some_and(|view| view.is_transposed);
            job.input_stats = layer.input_stats(request).cloned();
            job.rounds_inputs = layer.selection.kind.uses_kernel();
        }
        Ok(())
    }

    fn encoding(&self, Conversion { selection, .. }: Conversion, entries: &Entries) -> Encoding {
        let mut encoding = Encoding::between(selection.source.packing.scheme, &entries.packing, entries.reciprocal);
        // Loaders that read markers may compute in F16. A recipe with a format of its own defines its scales exactly.
        if entries.marker.is_some() && self.request.model.recipe.format.is_none() {
            encoding = encoding.for_f16_scales();
        }
        encoding.search = self.request.options.scales != Some(Scales::Absmax);
        if let Some(top) = selection.rule.and_then(|(_, rule)| rule.top).filter(|_| encoding.scheme.is_scaled_fp8()) {
            encoding.top = top.min(encoding.top);
        }
        encoding
    }
}
