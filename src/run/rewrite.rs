//! Runs steps on tensors in memory: either single steps into the caller's buffers, or a whole plan on a table.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::operand::{Data, Operand, StepData};
use super::owners::Owners;
use super::step;
use super::{Context, Hooks, Meter, batch};
use crate::format::Element;
use crate::kernels::matrix::storage::{Sink, Source};
use crate::options::Options;
use crate::plan::report::{Report, Work};
use crate::plan::{Job, Plan, Step};
use crate::support::error::{ErrorKind, Result, bail, error};
use crate::support::memory::{Device, Region};
use crate::table::{Table, Tensor, TensorInfo, find_overlap};

impl Context {
    /// Runs step `index` of `plan` into writable `outputs`, and commits nothing. Both lists follow
    /// the order of the step's own. A float weight may come in another float dtype than planned.
    /// If it fails as [`ErrorKind::Inaccurate`], go on with the plan that [`Self::revise`] gives.
    pub fn run_step<'a>(
        &self,
        plan: &Plan,
        index: usize,
        inputs: &mut [Tensor<'a>],
        outputs: &mut [Tensor<'a>],
        hooks: &mut dyn Hooks,
    ) -> Result<Work> {
        self.run_steps(plan, index..index.saturating_add(1), inputs, outputs, hooks)
    }

    /// Like [`Self::run_step`] for up to [`Plan::batch_len`] steps, with a single GPU synchronization. `inputs` and
    /// `outputs` are the steps' lists concatenated.
    pub fn run_steps<'a>(
        &self,
        plan: &Plan,
        indices: Range<usize>,
        mut inputs: &mut [Tensor<'a>],
        mut outputs: &mut [Tensor<'a>],
        hooks: &mut dyn Hooks,
    ) -> Result<Work> {
        let (first, count) = (indices.start, indices.len());
        if first >= plan.steps.len() {
            bail!(InvalidArgument, "step {first} is out of range for a plan of {} steps", plan.steps.len());
        }
        if count != 1 && !(1..=plan.batch_len(first)).contains(&count) {
            bail!(InvalidArgument, "a batch from step {first} has 1 to {} steps, not {count}", plan.batch_len(first));
        }
        let steps = &plan.steps[indices];
        check_against_plan(steps, inputs, outputs)?;
        let shares_pointer = |job: &&Job| {
            let (weight, codes) = (&inputs[job.source.codes], &outputs[job.target.codes]);
            count == 1 && can_overwrite(job, weight, &codes.info) && weight.address() == codes.address()
        };
        let in_place: Vec<_> = steps[0].jobs.iter().filter(shares_pointer).collect();
        let is_separate = |(index, _): &(usize, &Tensor)| !in_place.iter().any(|job| job.target.codes == *index);
        refuse_overlap(inputs.iter().chain(outputs.iter().enumerate().filter(is_separate).map(|(_, output)| output)))?;
        let data_of = |step: &Step| {
            let inputs = inputs.split_off_mut(..step.inputs.len()).unwrap_or_default();
            step_data(inputs, outputs.split_off_mut(..step.outputs.len()).unwrap_or_default(), &in_place)
        };
        self.run_on_data(plan, steps, steps.iter().map(data_of).collect::<Result<_>>()?, hooks)
    }

    /// Plans, runs and commits every step. After an error the table is loadable, with some layers
    /// converted, and a second call finishes the job.
    pub fn quantize(&self, table: &mut Table, options: &Options, hooks: &mut dyn Hooks) -> Result<Report> {
        table.tensors().try_for_each(Tensor::require_data)?;
        refuse_overlap(table.tensors())?;
        let mut plan = self.plan(table, options)?;
        let (mut owners, mut work, mut next) = (Owners::of(table), Work::default(), 0);
        // Tensor-parallel ranks must call `reduce_amax` in lockstep, which rerunning a failed batch would break.
        let mut in_batches = !hooks.reduces_amax();
        while next < plan.steps.len() {
            let count = if in_batches { plan.batch_len(next) } else { 1 };
            match self.run_and_commit(&plan, &plan.steps[next..][..count], table, &mut owners, hooks) {
                Err(failure) if count > 1 && failure.kind() == ErrorKind::OutOfMemory => in_batches = false,
                // Tensor-parallel ranks cannot revise, because the other ranks may not have failed and would keep the
                // old plan.
                Err(failure) if failure.kind() == ErrorKind::Inaccurate && !hooks.reduces_amax() => {
                    (plan, next) = (self.revise(&plan)?, 0);
                }
                outcome => {
                    work.add(outcome?);
                    next += count;
                }
            }
        }
        Ok(plan.into_report().with_work(work))
    }

    /// Commits all of `steps`, or none.
    fn run_and_commit<'a>(
        &self,
        plan: &Plan,
        steps: &[Step],
        table: &mut Table<'a>,
        owners: &mut Owners,
        hooks: &mut dyn Hooks,
    ) -> Result<Work> {
        let mut all: Vec<_> = steps.iter().map(|step| Lent::from(table, step)).collect();
        let run = || {
            for Lent { step, outputs, in_place, .. } in &mut all {
                self.allocate_outputs(step, in_place, outputs, hooks)?;
            }
            let data = all.iter_mut().map(|lent| step_data(&mut lent.inputs, &mut lent.outputs, &lent.in_place));
            self.run_on_data(plan, steps, data.collect::<Result<_>>()?, hooks)
        };
        let outcome = catch_unwind(AssertUnwindSafe(run));
        let is_done = matches!(outcome, Ok(Ok(_)));
        // The inputs go back into the table even if a hook panics.
        for Lent { inputs, outputs, in_place, .. } in &mut all {
            for job in in_place.iter().filter(|_| is_done) {
                let (weight, codes) = (&mut inputs[job.source.codes], &mut outputs[job.target.codes]);
                owners.forget(weight);
                (codes.region, codes.owner) = (weight.region.take(), weight.owner);
            }
            inputs.drain(..).for_each(|input| drop(table.replace(input)));
            outputs.iter().for_each(|output| owners.add(output));
        }
        let outcome = outcome.unwrap_or_else(|panic| resume_unwind(panic));
        for Lent { step, outputs, .. } in all {
            let leaving = if is_done { step.commit(table, outputs) } else { outputs };
            leaving.iter().filter(|tensor| owners.forget(tensor)).for_each(|tensor| hooks.release(tensor));
        }
        outcome
    }

    fn allocate_outputs(
        &self,
        step: &Step,
        in_place: &[&Job],
        outputs: &mut Vec<Tensor>,
        hooks: &mut dyn Hooks,
    ) -> Result<()> {
        for (index, info) in step.outputs().enumerate() {
            let mut allocate = || -> Result<Tensor> {
                if in_place.iter().any(|job| job.target.codes == index) {
                    return Ok(Tensor::described(info.clone()));
                }
                let region = match (hooks.allocate(info)?, info.device()) {
                    (Some(tensor), _) if tensor.info == *info => return Ok(tensor),
                    (Some(_), _) => bail!(
                        InvalidArgument,
                        "the allocate hook returned a tensor that differs from the one requested"
                    ),
                    (None, Device::Cpu) => Region::allocate(info.byte_len())?,
                    (None, Device::Cuda(ordinal)) => self.gpus.get(ordinal)?.allocate(info.byte_len())?,
                };
                Ok(Tensor::in_region(info.clone(), region))
            };
            outputs.push(allocate().map_err(|failure| failure.in_tensor(info.name()))?);
        }
        Ok(())
    }

    fn run_on_data(&self, plan: &Plan, steps: &[Step], mut data: Vec<StepData>, hooks: &mut dyn Hooks) -> Result<Work> {
        let mut meter = Meter { hooks, done: steps[0].bytes_before, total: plan.source_bytes };
        if let Some(work) = batch::run(self, plan, steps, &mut data, &mut meter)? {
            plan.mark_done(steps);
            return Ok(work);
        }
        let mut work = Work::default();
        for (step, data) in steps.iter().zip(data) {
            let addresses: Vec<_> = data.inputs.iter().filter_map(|input| input.source().host_address()).collect();
            let run = || step::run(self, plan, step, data, &mut meter);
            work.add(plan.state.read_ahead.during(step.number, &addresses, run)?);
        }
        plan.mark_done(steps);
        Ok(work)
    }
}

/// A step's inputs, while they are out of the table, and its outputs.
struct Lent<'p, 'a> {
    step: &'p Step,
    inputs: Vec<Tensor<'a>>,
    outputs: Vec<Tensor<'a>>,
    /// The jobs whose codes replace their weights.
    in_place: Vec<&'p Job>,
}

impl<'p, 'a> Lent<'p, 'a> {
    fn from(table: &mut Table<'a>, step: &'p Step) -> Self {
        let inputs: Vec<_> = step.inputs.iter().filter_map(|info| table.lend(info.name())).collect();
        let overwrites =
            |job: &&Job| can_overwrite(job, &inputs[job.source.codes], &step.outputs[job.target.codes].info);
        Self { step, in_place: step.jobs.iter().filter(overwrites).collect(), inputs, outputs: Vec::new() }
    }
}

fn step_data<'t>(inputs: &'t mut [Tensor], outputs: &'t mut [Tensor], in_place: &[&Job]) -> Result<StepData<'t>> {
    let mut data = StepData { inputs: Vec::new(), outputs: Vec::new() };
    for (index, input) in inputs.iter_mut().enumerate() {
        let float = Element::of_float(input.info.dtype());
        let bytes = match in_place.iter().any(|job| job.source.codes == index) {
            true => Data::Overwritten(input.region.as_mut().and_then(Region::bytes_mut).unwrap_or_default()),
            false => Data::ReadOnly(Source::of_tensor(input)?),
        };
        data.inputs.push(Operand { data: bytes, float });
    }
    for (index, output) in outputs.iter_mut().enumerate() {
        let is_placeholder = in_place.iter().any(|job| job.target.codes == index);
        data.outputs.push(if is_placeholder { Sink::default() } else { Sink::of_tensor(output)? });
    }
    Ok(data)
}

/// Whether the caller allows the codes to overwrite `weight`, and they fit.
fn can_overwrite(job: &Job, weight: &Tensor, codes: &TensorInfo) -> bool {
    let shrinks = job.source.packing.scheme.is_float() && !job.target.packing.scheme.is_float();
    let on_host = weight.info.device() == Device::Cpu && codes.device() == Device::Cpu;
    weight.is_writable()
        && shrinks
        && on_host
        && job.piece.is_none()
        && job.source.column_scales.is_empty()
        && job.target.branch.is_none()
        && codes.byte_len() <= weight.info.byte_len()
}

fn refuse_overlap<'t, 'a: 't>(tensors: impl Iterator<Item = &'t Tensor<'a>>) -> Result<()> {
    find_overlap(tensors).map_or(Ok(()), |[written, other]| {
        Err(error!(InvalidArgument, "it will be written to, but its memory overlaps that of '{other}'")
            .in_tensor(written))
    })
}

fn check_against_plan(steps: &[Step], mut inputs: &[Tensor], mut outputs: &[Tensor]) -> Result<()> {
    let planned = steps.iter().fold((0, 0), |sum, step| (sum.0 + step.inputs.len(), sum.1 + step.outputs.len()));
    if (inputs.len(), outputs.len()) != planned {
        let (name, (inputs, outputs)) = (&steps[0].name, planned);
        let what = if steps.len() == 1 { "step" } else { "the batch from step" };
        bail!(InvalidArgument, "{what} '{name}' takes {inputs} inputs and {outputs} outputs");
    }
    steps.iter().try_for_each(|step| {
        let inputs = inputs.split_off(..step.inputs.len()).unwrap_or_default();
        check_against_step(step, inputs, outputs.split_off(..step.outputs.len()).unwrap_or_default())
    })
}

fn check_against_step(step: &Step, inputs: &[Tensor], outputs: &[Tensor]) -> Result<()> {
    let given = inputs.iter().chain(outputs).map(|tensor| &tensor.info);
    for (index, (given, planned)) in given.zip(step.inputs.iter().chain(step.outputs())).enumerate() {
        let is_float = |info: &TensorInfo| Element::of_float(info.dtype()).is_some();
        let is_float_weight = step.jobs.iter().any(|job| job.source.codes == index) && is_float(planned);
        let dtype_fits = given.dtype() == planned.dtype() || (is_float_weight && is_float(given));
        if !dtype_fits || given.shape() != planned.shape() || given.name() != planned.name() {
            let describe = |info: &TensorInfo| format!("'{}', {} {:?}", info.name(), info.dtype(), info.shape());
            let mismatch = error!(InvalidArgument, "the step needs {}, not {}", describe(planned), describe(given));
            return Err(mismatch.in_tensor(planned.name()));
        }
    }
    Ok(())
}
