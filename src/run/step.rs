//! Runs one step: the amax phase, then the encoding.

use super::executor::Executor;
use super::operand::{Data, Factors, Operand, StepData, expert_layers};
use super::sample::{Calibration, Subject, Unsmoothed};
use super::smoothing::Smoothing;
use super::svdquant::Decomposition;
use super::{AmaxScope, Context, Meter, overwrite, repack, sample};
use crate::format::{Encoding, ErrorFeedback, Packing, Planes, Role, Scheme};
use crate::kernels::matrix::storage::{Sink, Source};
use crate::kernels::matrix::transpose::{Transposer, transposed};
use crate::kernels::matrix::workers::Tick;
use crate::kernels::matrix::{Input, Output, Task, take_matrix};
use crate::plan::report::{Sample, Work};
use crate::plan::{Job, Parts, Plan, Step};
use crate::support::error::{Result, bail};
use crate::support::float_mode::with_ieee_floats;
use crate::support::memory::Scratch;

/// The values that a job computes before encoding.
pub(super) struct Prepared {
    pub factors: Factors,
    pub smoothing: Option<Smoothing>,
    pub decomposition: Option<Decomposition>,
    pub amax: Vec<f32>,
    /// One for each matrix, or none if the job is not calibrated.
    pub calibration: Vec<Calibration>,
}

impl Prepared {
    fn new(executor: &mut Executor, job: &Job, inputs: &[Operand], meter: &mut Meter) -> Result<Self> {
        let factors = Factors::read(&job.source, inputs, |source| executor.read(source))?;
        let Encoding { scheme, width, .. } = job.encoding;
        let moments = job.input_stats.as_ref().map_or(Ok(Vec::new()), |it| it.moments(width, scheme.rotation > 1))?;
        let (source, mut tick) = (|| factors.matrices(&job.source, inputs)[0], |_| meter.advance(&job.name, 0));
        let (decomposition, smoothing) = match (moments.first(), job.rank) {
            (Some(moment), Some(rank)) => {
                Some(Decomposition::new(executor, source(), scheme, rank, moment, &mut tick)?).unzip()
            }
            (Some(moment), None) if job.smoothing_factors.is_some() => {
                (None, Smoothing::choose(executor, source(), job.encoding, moment, job.rounds_inputs, &mut tick)?)
            }
            (None, Some(_)) => {
                bail!(
                    InvalidOptions,
                    "this plan cannot run, because it was made with profile_pending. Plan again with the profile"
                )
            }
            _ => (None, None),
        };
        let factors_of_inputs = smoothing.as_ref().map(|it| &it.factors[..]);
        let calibration = Calibration::of_each(executor.host.threads, moments, scheme, factors_of_inputs)?;
        let prepared = Self { factors, smoothing, decomposition, amax: Vec::new(), calibration };
        let amax = find_amax(executor, job, inputs, &prepared, meter)?;
        Ok(Self { amax, ..prepared })
    }

    /// Returns the matrices to encode, which are smoothed, and lose their branch, as they are read.
    fn matrices<'a>(&'a self, job: &Job, inputs: &'a [Operand]) -> Vec<Input<'a>> {
        let subtracted = self.decomposition.as_ref().map(|decomposition| decomposition.branch.product());
        let smoothed =
            |source: Input<'a>| Input { column_scales: self.smoothed().or(source.column_scales), subtracted, ..source };
        self.factors.matrices(&job.source, inputs).into_iter().map(smoothed).collect()
    }

    fn smoothed(&self) -> Option<&[f32]> {
        self.smoothing.as_ref().map(|smoothing| &smoothing.column_scales[..])
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    /// Stop after the accuracy check, and write nothing.
    CheckOnly,
    Encode,
}

/// Fails as [`run`] would if `step` is too inaccurate for a layer, but encodes nothing.
pub(crate) fn check(
    context: &Context,
    plan: &Plan,
    step: &Step,
    inputs: Vec<Operand>,
    meter: &mut Meter,
) -> Result<()> {
    execute(context, plan, step, StepData { inputs, outputs: Vec::new() }, Mode::CheckOnly, meter).map(drop)
}

/// Runs `step`. After a failure the inputs are unchanged.
pub(crate) fn run(context: &Context, plan: &Plan, step: &Step, data: StepData, meter: &mut Meter) -> Result<Work> {
    execute(context, plan, step, data, Mode::Encode, meter)
}

fn execute(
    context: &Context,
    plan: &Plan,
    step: &Step,
    mut data: StepData,
    mode: Mode,
    meter: &mut Meter,
) -> Result<Work> {
    meter.advance(&step.name, 0)?;
    let mut executor =
        Executor::choose(context, plan, step, &data, meter.hooks).map_err(|e| e.in_tensor(&step.name))?;
    for (output, sink) in step.outputs.iter().zip(&mut data.outputs) {
        if let Some(bytes) = &output.constant {
            executor.write(sink.reborrow(), bytes)?;
        }
    }

    let (mut samples, mut transposer) = (Vec::new(), Transposer::new(plan.threads));
    let expert_of = |job: &Job| job.piece.as_deref().map(|(cut, number)| (job.source.codes, number / cut.layers.len()));
    for jobs in step.jobs.chunk_by(|a, b| (expert_of(a), a.keeps_codes) == (expert_of(b), b.keeps_codes)) {
        if jobs[0].keeps_codes {
            jobs.iter().filter(|_| mode == Mode::Encode).try_for_each(|job| repack::run(job, &mut data, meter))?;
            continue;
        }
        samples.extend(match jobs[0].piece.as_deref() {
            None => run_jobs(&mut executor, step, jobs, step.shares_amax, &mut data, mode, meter)?,
            Some(&(cut, first)) => {
                let stack = &data.inputs[jobs[0].source.codes];
                let layers = expert_layers(stack, cut, first, |source| executor.read(source), &mut transposer);
                let inputs = layers.map_err(|failure| failure.in_tensor(&jobs[0].name))?;
                let own = |(codes, job): (usize, &Job)| Job {
                    source: Parts { codes, ..Parts::clone(&job.source) }.into(),
                    ..job.clone()
                };
                let jobs: Vec<_> = jobs.iter().enumerate().map(own).collect();
                let (share, shares) = if cut.is_restacked { (first, cut.experts) } else { (0, 1) };
                let outputs = data.outputs.iter_mut().map(|output| share_of(output.reborrow(), share, shares));
                let mut data = StepData { inputs, outputs: outputs.collect() };
                let shares_amax = jobs[0].encoding.scheme.family.has_tensor_scale();
                run_jobs(&mut executor, step, &jobs, shares_amax, &mut data, mode, meter)?
            }
        });
    }
    Ok(Work { samples, ..executor.work(step) })
}

/// Returns part number `index` of an output that is divided into `count` equal parts.
fn share_of(mut output: Sink, index: usize, count: usize) -> Sink {
    let len = output.len() / count;
    output.take(index * len);
    output.take(len)
}

fn run_jobs(
    executor: &mut Executor,
    step: &Step,
    jobs: &[Job],
    shares_amax: bool,
    data: &mut StepData,
    mode: Mode,
    meter: &mut Meter,
) -> Result<Vec<Sample>> {
    let (mut prepared, mut staging) = (Vec::new(), Scratch::default());
    for job in jobs {
        let mut prepare = || -> Result<Prepared> {
            let prepared = Prepared::new(executor, job, &data.inputs, meter)?;
            if data.overwrites(job) {
                let matrix = prepared.matrices(job, &data.inputs)[0];
                overwrite::reserve(executor, &mut staging, &matrix, &job.target.packing, job.input_stats.is_some())?;
            }
            Ok(prepared)
        };
        prepared.push(prepare().map_err(|failure| failure.in_tensor(&job.name))?);
    }
    if shares_amax {
        // Layers that an engine fuses must agree on their tensor scale.
        let shared = prepared.iter().flat_map(|job| &job.amax).map(|amax| amax.to_bits()).max().unwrap_or(0);
        prepared.iter_mut().for_each(|job| job.amax.fill(f32::from_bits(shared)));
    }

    let measure = |(job, prepared)| sample_of(executor, job, prepared, &data.inputs);
    let samples: Vec<_> = jobs.iter().zip(&prepared).filter_map(measure).collect();
    executor.plan.check_accuracy(step, &samples)?;
    if mode == Mode::CheckOnly {
        return Ok(samples);
    }

    // Overwriting a source cannot be undone. So the jobs that can still fail run first, and a cancel is ignored once
    // overwriting has begun.
    let mut jobs: Vec<_> = jobs.iter().zip(&prepared).collect();
    jobs.sort_by_key(|(job, _)| data.overwrites(job));
    for (job, prepared) in jobs {
        let overwrites = data.overwrites(job);
        let mut tick =
            |bytes| meter.advance(&job.name, bytes).or_else(|stop| if overwrites { Ok(()) } else { Err(stop) });
        encode(executor, &mut staging, job, data, prepared, &mut tick)
            .map_err(|failure| failure.in_tensor(&job.name))?;
    }
    Ok(samples)
}

pub(super) fn sample_of(executor: &Executor, job: &Job, prepared: &Prepared, inputs: &[Operand]) -> Option<Sample> {
    let (matrices, amax) = (prepared.matrices(job, inputs), &prepared.amax[..]);
    let subject = if job.encoding.scheme.family.has_tensor_scale() {
        // If an expert has an outlier, it is the one with the largest amax.
        let (&input, &amax) = matrices.iter().zip(amax).max_by_key(|(_, amax)| amax.to_bits())?;
        Subject::new(input, job.encoding, amax)
    } else {
        Subject { input: matrices[0], encoding: job.encoding, row_amax: Some(amax).filter(|amax| !amax.is_empty()) }
    };
    let unsmoothed = prepared.smoothing.as_ref().map(|smoothing| Unsmoothed {
        subject: Subject::new(prepared.factors.matrices(&job.source, inputs)[0], job.encoding, smoothing.source_amax),
        factors: &smoothing.factors,
    });
    let (accuracy, output_error) =
        sample::measure(executor, &subject, prepared.calibration.first(), unsmoothed.as_ref())?;
    Some(Sample { layer: job.name.clone(), accuracy, output_error })
}

/// Returns the amax of each matrix or row if it is needed before encoding, and an empty list otherwise.
fn find_amax(
    executor: &mut Executor,
    job: &Job,
    inputs: &[Operand],
    prepared: &Prepared,
    meter: &mut Meter,
) -> Result<Vec<f32>> {
    let scheme = job.encoding.scheme;
    let overwrites = inputs[job.source.codes].is_overwritten();
    let per_row = scheme.family.codec().takes_row_amax() && scheme.rotation == 1 && meter.hooks.reduces_amax();
    let is_used = per_row || scheme.family.has_tensor_scale();
    if !is_used && !overwrites {
        return Ok(Vec::new());
    }
    let mut amax = match prepared.smoothing.as_ref().and_then(|smoothing| smoothing.amax).filter(|_| !per_row) {
        Some(known) => vec![known],
        None => executor.amax(&prepared.matrices(job, inputs), per_row, &mut |_| meter.advance(&job.name, 0))?,
    };
    if is_used && meter.hooks.reduces_amax() {
        // A rank with a NaN still joins the collective, so that all fail and none hangs.
        amax.iter_mut().filter(|amax| amax.is_nan()).for_each(|amax| *amax = f32::INFINITY);
        meter.hooks.reduce_amax(&job.name, if per_row { AmaxScope::Rows } else { AmaxScope::Tensor }, &mut amax)?;
    }
    for amax in &amax {
        // A rotation adds up that many values, which must not overflow halfway through an overwrite.
        let sum = scheme.check_amax(with_ieee_floats(|| amax * scheme.rotation as f32))?;
        job.input_stats.as_ref().map(|_| ErrorFeedback::check_amax(sum)).transpose()?;
    }
    Ok(if is_used { amax } else { Vec::new() })
}

/// The tensor scale of each of a job's matrices.
fn tensor_scales(job: &Job, amax: &[f32]) -> Vec<f32> {
    let has_one = job.encoding.scheme.family.has_tensor_scale();
    let scale_of = |expert: usize| if has_one { job.encoding.scale_for(amax[expert]) } else { 1.0 };
    with_ieee_floats(|| (0..job.target.experts).map(scale_of).collect())
}

/// Returns the job's tensor scales as the bytes to store.
pub(super) fn stored_scales(job: &Job, amax: &[f32]) -> Vec<u8> {
    let stored = |scale: f32| if job.target.reciprocal { scale.recip() } else { scale }.to_le_bytes();
    with_ieee_floats(|| tensor_scales(job, amax).into_iter().flat_map(stored).collect())
}

fn encode(
    executor: &mut Executor,
    staging: &mut Scratch,
    job: &Job,
    data: &mut StepData,
    prepared @ Prepared { smoothing, decomposition, amax, calibration, .. }: &Prepared,
    tick: Tick,
) -> Result<()> {
    let packing = job.target.packing;
    let has_tensor_scale = packing.scheme.family.has_tensor_scale();
    if let Some(index) = job.target.place_of(Role::TensorScale) {
        executor.write(data.outputs[index].reborrow(), &stored_scales(job, amax))?;
    }
    if let Some(index) = job.smoothing_factors {
        executor.write(data.outputs[index].reborrow(), &Smoothing::stored(smoothing.as_ref(), packing.width))?;
    }

    if let Some((places, decomposition)) = job.target.branch.zip(decomposition.as_ref()) {
        for (index, bytes) in places.into_iter().zip(decomposition.stored()) {
            executor.write(data.outputs[index].reborrow(), &bytes)?;
        }
    }

    let mut sinks = Planes::from_fn(|role| match job.target.place_of(role) {
        Some(index) if role.is_banded() => std::mem::take(&mut data.outputs[index]),
        _ => Sink::default(),
    });
    let mut rows = amax.chunks(packing.rows).filter(|_| !has_tensor_scale);
    let outputs = tensor_scales(job, amax).into_iter().enumerate().map(|(expert, tensor_scale)| Output {
        packing,
        encoding: Encoding { tensor_scale, ..job.encoding },
        planes: take_matrix(&mut sinks, &packing),
        row_amax: rows.next(),
        feedback: calibration.get(expert).map(|calibration| &calibration.feedback),
    });

    if let Operand { data: Data::Overwritten(buffer), float: Some(element) } = &mut data.inputs[job.source.codes] {
        let packing = Packing { scheme: Scheme::plain(*element), ..job.source.packing };
        let placeholder = Source { len: packing.lens()[Role::Codes], ..Source::default() };
        let planes = Planes::default().with(Role::Codes, placeholder);
        let input = Input { column_scales: prepared.smoothed(), ..Input::new(packing, planes) };
        let mut tasks: Vec<_> = outputs.map(|output| Task { input, output }).collect();
        return overwrite::encode_in_place(executor, staging, buffer, &mut tasks, tick);
    }
    let inputs = prepared.matrices(job, &data.inputs);
    let mut tasks: Vec<_> = inputs.into_iter().zip(outputs).map(|(input, output)| Task { input, output }).collect();
    if job.transposes {
        return tasks.into_iter().try_for_each(|task| decode_transposed(executor, staging, task, tick));
    }
    if packing.layout.transposes_scales {
        return tasks.into_iter().try_for_each(|task| encode_with_transposed_scales(executor, staging, task, tick));
    }
    executor.encode(&mut tasks, tick)
}

/// Runs a task whose 16-bit block scales are stored column-major.
fn encode_with_transposed_scales(
    executor: &mut Executor,
    staging: &mut Scratch,
    Task { input, mut output }: Task,
    tick: Tick,
) -> Result<()> {
    let sink = std::mem::take(&mut output.planes[Role::BlockScale]);
    let (scales, mut packing) = (staging.bytes(sink.len())?, output.packing);
    packing.layout.transposes_scales = false;
    let planes = Planes::default().with(Role::Codes, output.planes[Role::Codes].reborrow());
    let planes = planes.with(Role::BlockScale, Sink::Bytes(scales));
    executor.encode(&mut [Task { input, output: Output { packing, planes, ..output } }], tick)?;
    executor.write(sink, transposed(scales.as_chunks::<2>().0, packing.blocks_per_row()).as_flattened())
}

/// Runs a task whose output is floats, and writes the transpose of its result.
fn decode_transposed(
    executor: &mut Executor,
    staging: &mut Scratch,
    Task { input, mut output }: Task,
    tick: Tick,
) -> Result<()> {
    let (sink, Packing { scheme, rows, .. }) = (std::mem::take(&mut output.planes[Role::Codes]), output.packing);
    let floats = staging.bytes(sink.len())?;
    let planes = Planes::default().with(Role::Codes, Sink::Bytes(floats));
    executor.encode(&mut [Task { input, output: Output { planes, ..output } }], tick)?;
    let mut transposer = Transposer::new(executor.plan.threads);
    sink.write(transposer.transposed(Source::of_bytes(floats), rows, scheme.element.bytes(1), |part| part.to_vec())?)
}
