//! Steps on tensors in memory: one into the caller's buffers, or all of them on a table.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::step::{self, Data, Operand, StepData};
use super::{Context, Hooks, Meter};
use crate::error::{Result, bail, error};
use crate::format::Element;
use crate::matrix::storage::{Sink, Source};
use crate::memory::{Device, Region};
use crate::options::Options;
use crate::plan::{Job, Plan, Step};
use crate::report::{Report, Work};
use crate::table::{Table, Tensor, TensorInfo, find_overlap};

impl Context {
    /// Runs step `index` of `plan` into writable `outputs`, and commits nothing. Both lists follow
    /// the order of the step's own. A float weight may come in another float dtype than planned.
    pub fn run_step<'a>(
        &self,
        plan: &Plan,
        index: usize,
        inputs: &mut [Tensor<'a>],
        outputs: &mut [Tensor<'a>],
        hooks: &mut dyn Hooks,
    ) -> Result<Work> {
        let Some(step) = plan.steps.get(index) else {
            bail!(InvalidArgument, "there is no step {index} in a plan of {}", plan.steps.len());
        };
        check_against_plan(step, inputs, outputs)?;
        let shares_pointer = |job: &&Job| {
            let (weight, codes) = (&inputs[job.source.codes], &outputs[job.target.codes]);
            can_overwrite(job, weight, &codes.info) && weight.address() == codes.address()
        };
        let in_place: Vec<_> = step.jobs.iter().filter(shares_pointer).collect();
        let is_separate = |(index, _): &(usize, &Tensor)| !in_place.iter().any(|job| job.target.codes == *index);
        refuse_overlap(inputs.iter().chain(outputs.iter().enumerate().filter(is_separate).map(|(_, output)| output)))?;
        self.run_on_tensors(plan, step, inputs, outputs, &in_place, hooks)
    }

    /// Plans, runs and commits every step. After an error the table is loadable, with some layers
    /// converted, and a second call finishes the job.
    pub fn quantize(&self, table: &mut Table, options: &Options, hooks: &mut dyn Hooks) -> Result<Report> {
        table.tensors().try_for_each(Tensor::require_data)?;
        refuse_overlap(table.tensors())?;
        let plan = self.plan(table, options)?;
        let mut owners = Owners::of(table);
        let mut work = Work::default();
        for step in &plan.steps {
            let mut inputs: Vec<_> = step.inputs.iter().filter_map(|info| table.lend(info.name())).collect();
            let overwrites =
                |job: &&Job| can_overwrite(job, &inputs[job.source.codes], &step.outputs[job.target.codes].info);
            let in_place: Vec<_> = step.jobs.iter().filter(overwrites).collect();
            let mut outputs = Vec::new();
            let run = || {
                self.allocate_outputs(step, &in_place, &mut outputs, hooks)?;
                self.run_on_tensors(&plan, step, &mut inputs, &mut outputs, &in_place, hooks)
            };
            // The inputs go back into the table even if a hook panics.
            let outcome = catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| {
                inputs.drain(..).for_each(|input| drop(table.replace(input)));
                resume_unwind(panic)
            });
            if outcome.is_ok() {
                for job in in_place {
                    let (weight, codes) = (&mut inputs[job.source.codes], &mut outputs[job.target.codes]);
                    owners.forget(weight);
                    (codes.region, codes.owner) = (weight.region.take(), weight.owner);
                }
            }
            inputs.into_iter().for_each(|input| drop(table.replace(input)));
            outputs.iter().for_each(|output| owners.add(output));
            let (leaving, outcome) = match outcome {
                Ok(done) => (step.commit(table, outputs), Ok(done)),
                Err(failure) => (outputs, Err(failure)),
            };
            leaving.iter().filter(|tensor| owners.forget(tensor)).for_each(|tensor| hooks.release(tensor));
            work.add(outcome?);
        }
        Ok(plan.into_report().with_work(work))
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
                    (Some(_), _) => bail!(InvalidArgument, "the allocate hook gave another tensor"),
                    (None, Device::Cpu) => Region::allocate(info.byte_len())?,
                    (None, Device::Cuda(ordinal)) => self.gpus.get(ordinal)?.allocate(info.byte_len())?,
                };
                Ok(Tensor::in_region(info.clone(), region))
            };
            outputs.push(allocate().map_err(|failure| failure.in_tensor(info.name()))?);
        }
        Ok(())
    }

    fn run_on_tensors(
        &self,
        plan: &Plan,
        step: &Step,
        inputs: &mut [Tensor],
        outputs: &mut [Tensor],
        in_place: &[&Job],
        hooks: &mut dyn Hooks,
    ) -> Result<Work> {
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
        step::run(self, plan, step, data, &mut Meter { hooks, done: step.bytes_before, total: plan.source_bytes })
    }
}

/// Whether the caller lets the codes replace `weight`, and they fit.
fn can_overwrite(job: &Job, weight: &Tensor, codes: &TensorInfo) -> bool {
    let shrinks = job.source.packing.scheme.is_float() && !job.target.packing.scheme.is_float();
    let on_host = weight.info.device() == Device::Cpu && codes.device() == Device::Cpu;
    weight.is_writable()
        && shrinks
        && on_host
        && job.piece.is_none()
        && job.source.column_scales.is_empty()
        && codes.byte_len() <= weight.info.byte_len()
}

fn refuse_overlap<'t, 'a: 't>(tensors: impl Iterator<Item = &'t Tensor<'a>>) -> Result<()> {
    find_overlap(tensors).map_or(Ok(()), |[written, other]| {
        Err(error!(InvalidArgument, "it is to be written, but its bytes overlap those of '{other}'").in_tensor(written))
    })
}

fn check_against_plan(step: &Step, inputs: &[Tensor], outputs: &[Tensor]) -> Result<()> {
    if (inputs.len(), outputs.len()) != (step.inputs.len(), step.outputs.len()) {
        let (name, inputs, outputs) = (&step.name, step.inputs.len(), step.outputs.len());
        bail!(InvalidArgument, "step '{name}' takes {inputs} inputs and {outputs} outputs");
    }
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

/// Counts the entries on each of the caller's allocations, so that each is released once.
struct Owners(HashMap<(bool, usize), usize>);

impl Owners {
    fn of(table: &Table) -> Self {
        let mut owners = Self(HashMap::new());
        table.tensors().for_each(|tensor| owners.add(tensor));
        owners
    }

    fn key(tensor: &Tensor) -> Option<(bool, usize)> {
        match &tensor.region {
            Some(region) if region.is_owned() => None,
            None if tensor.info.byte_len() > 0 => None,
            _ if tensor.owner != 0 => Some((true, tensor.owner)),
            _ => tensor.address().map(|address| (false, address)),
        }
    }

    fn add(&mut self, tensor: &Tensor) {
        if let Some(key) = Self::key(tensor) {
            *self.0.entry(key).or_default() += 1;
        }
    }

    /// Whether this was the last entry on its allocation.
    fn forget(&mut self, tensor: &Tensor) -> bool {
        Self::key(tensor).and_then(|key| self.0.get_mut(&key)).is_some_and(|count| {
            *count -= 1;
            *count == 0
        })
    }
}
