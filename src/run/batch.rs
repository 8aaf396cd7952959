//! Runs several steps whose tensors are on one GPU, with a single synchronization.

use super::executor::Executor;
use super::operand::{Factors, StepData};
use super::step::{self, Prepared};
use super::{Context, Meter, sample};
use crate::format::{Planes, Role};
use crate::kernels::cuda::{self, Batch, Operation, Resident, StoredScale};
use crate::kernels::matrix::storage::Sink;
use crate::kernels::matrix::{Output, Task, take_matrix};
use crate::plan::report::Work;
use crate::plan::{Job, Plan, Step};
use crate::support::error::Result;
use crate::support::memory::Device;

/// A job in the batch, with the indices of its results.
struct Queued<'a> {
    step: usize,
    job: &'a Job,
    /// The amax group of each of the job's matrices, if the format has a tensor scale.
    groups: Vec<usize>,
    /// The indices in `Batch::wanted` of the job's stored scales and of its sampled rows.
    scales: Option<usize>,
    sampled: Vec<usize>,
}

/// Returns `None` if the steps cannot run as a batch, or if an amax or a scale came back wrong. The caller then runs
/// them one by one, which identifies the cause.
pub(super) fn run(
    context: &Context,
    plan: &Plan,
    steps: &[Step],
    data: &mut [StepData],
    meter: &mut Meter,
) -> Result<Option<Work>> {
    let suits = |(step, data): (&Step, &StepData)| {
        let ends =
            |job: &Job| [data.inputs[job.source.codes].source().device(), data.outputs[job.target.codes].device()];
        let is_resident = |job: &Job| !ends(job).contains(&Device::Cpu);
        !step.jobs.is_empty() && step.jobs.iter().all(|job| job.is_self_contained() && is_resident(job))
    };
    if !steps.iter().zip(&*data).all(suits) || meter.hooks.reduces_amax() {
        return Ok(None);
    }
    meter.advance(&steps[0].name, 0)?;
    let mut executors = Vec::new();
    for (step, data) in steps.iter().zip(&mut *data) {
        executors.push(Executor::choose(context, plan, step, data, meter.hooks).map_err(|e| e.in_tensor(&step.name))?);
        for (output, sink) in step.outputs.iter().zip(&mut data.outputs) {
            if let (Some(bytes), Device::Cpu) = (&output.constant, sink.device()) {
                sink.reborrow().write(bytes)?;
            }
        }
    }
    let ordinal_of = |executor: &Executor| executor.gpu.as_ref().map(|gpu| gpu.ordinal());
    let on_one_gpu = executors.iter().all(|executor| ordinal_of(executor) == ordinal_of(&executors[0]));
    let Some(gpu) = executors[0].gpu.clone().filter(|_| on_one_gpu) else { return Ok(None) };

    let (factors, mut batch, mut queued) = (Factors::none(), Batch::default(), Vec::new());
    for (index, (step, data)) in steps.iter().zip(&*data).enumerate() {
        let added = add(&mut batch, &mut executors[index], &factors, index, step, data);
        let Some(jobs) = added.map_err(|failure| failure.in_tensor(&step.name))? else { return Ok(None) };
        queued.extend(jobs);
    }
    let (wanted, amax) = gpu.run(&batch, executors[0].pass()).map_err(|failure| failure.in_tensor(&steps[0].name))?;

    let amax_of = |job: &Queued| job.groups.iter().map(|&group| amax[group]).collect::<Vec<_>>();
    let has_its_scales = |queued: &Queued| {
        queued.scales.is_none_or(|range| wanted[range] == step::stored_scales(queued.job, &amax_of(queued)))
    };
    if !amax.iter().all(|amax| amax.is_finite()) || !queued.iter().all(has_its_scales) {
        return Ok(None);
    }
    // Record every inaccurate layer in the batch, so that one revision of the plan covers them all.
    let (mut work, mut accuracy) = (Work::default(), Ok(()));
    for one in &queued {
        let (executor, inputs) = (&mut executors[one.step], &data[one.step].inputs);
        executor.downloaded.extend(one.sampled.iter().map(|&range| (batch.wanted[range].0, wanted[range].clone())));
        let prepared = Prepared {
            factors: Factors::none(),
            smoothing: None,
            decomposition: None,
            amax: amax_of(one),
            calibration: Vec::new(),
        };
        let sample = step::sample_of(executor, one.job, &prepared, inputs);
        accuracy = accuracy.and(plan.check_accuracy(&steps[one.step], sample.as_slice()));
        work.samples.extend(sample);
        meter.advance(&one.job.name, factors.matrices(&one.job.source, inputs).iter().map(|m| m.byte_len()).sum())?;
    }
    executors.into_iter().zip(steps).for_each(|(executor, step)| work.add(executor.work(step)));
    accuracy.map(|()| Some(work))
}

/// Adds a step's jobs to the batch. Returns `None` if one needs staging, or if its kernel has failed the self-test.
fn add<'a>(
    batch: &mut Batch<'a>,
    executor: &mut Executor,
    factors: &'a Factors,
    index: usize,
    step: &'a Step,
    data: &'a StepData,
) -> Result<Option<Vec<Queued<'a>>>> {
    let on_gpu = |output: usize| match data.outputs[output] {
        Sink::Gpu { ordinal, address, len } => Some((ordinal, address, len)),
        _ => None,
    };
    for (place, output) in step.outputs.iter().enumerate() {
        let constant = on_gpu(place).zip(output.constant.as_deref());
        batch.constants.extend(constant.map(|((_, address, _), bytes)| (address as u64, bytes)));
    }
    let (mut queued, mut shared_group) = (Vec::new(), None);
    for job in &step.jobs {
        let has_tensor_scale = job.encoding.scheme.family.has_tensor_scale();
        let scales = job.target.place_of(Role::TensorScale).and_then(on_gpu);
        let is_elsewhere = |role: Role| job.target.place_of(role).is_some_and(|place| on_gpu(place).is_none());
        if has_tensor_scale != scales.is_some_and(|(_, address, _)| address.is_multiple_of(4))
            || Role::ALL.into_iter().any(|role| role.is_banded() && is_elsewhere(role))
        {
            return Ok(None);
        }
        let mut sinks = Planes::from_fn(|role| {
            let place = job.target.place_of(role).filter(|_| role.is_banded()).and_then(on_gpu);
            place.map_or_else(Sink::default, |(ordinal, address, len)| Sink::Gpu { ordinal, address, len })
        });
        let (inputs, mut groups) = (factors.matrices(&job.source, &data.inputs), Vec::new());
        for (expert, &input) in inputs.iter().enumerate() {
            let (packing, encoding) = (job.target.packing, job.encoding);
            let output =
                Output { packing, encoding, planes: take_matrix(&mut sinks, &packing), row_amax: None, feedback: None };
            let task = Task { input, output };
            if !cuda::is_direct(&task) || packing.rows * packing.width > cuda::MAX_PER_LAUNCH {
                return Ok(None);
            }
            let operations = has_tensor_scale.then_some(Operation::Amax { per_row: false });
            for operation in operations.into_iter().chain([Operation::of(&task.output)]).filter(|_| expert == 0) {
                if executor.trusted_gpu(&input, operation)?.is_none() {
                    return Ok(None);
                }
            }
            // Layers that an engine fuses must agree on their tensor scale.
            let shares = step.shares_amax && has_tensor_scale;
            let group = if shares { *shared_group.get_or_insert(batch.groups.len()) } else { batch.groups.len() };
            batch.groups.resize_with(batch.groups.len().max(group + 1), Vec::new);
            let is_reciprocal = job.target.reciprocal;
            let stored_scale =
                scales.map(|(_, address, _)| StoredScale { address: (address + 4 * expert) as u64, is_reciprocal });
            batch.groups[group].push(Resident { task, stored_scale });
            groups.extend(has_tensor_scale.then_some(group));
        }
        let mut want = |range: (u64, usize)| {
            batch.wanted.push(range);
            batch.wanted.len() - 1
        };
        let scales = scales.map(|(_, address, len)| want((address as u64, len)));
        let sampled = sample::first_rows(inputs[0], &job.encoding);
        let sampled = sampled.filter_map(|rows| rows.planes[Role::Codes].gpu_range()).map(want).collect();
        queued.push(Queued { step: index, job, groups, scales, sampled });
    }
    Ok(Some(queued))
}
