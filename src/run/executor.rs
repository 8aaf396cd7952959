//! Chooses the device on which a step runs, and falls back to the CPU if an optional GPU fails.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::operand::{Fetched, Operand, StepData};
use super::self_test::SelfTest;
use super::{Context, Hooks};
use crate::format::Planes;
use crate::kernels::cpu::host::{Converters, Host};
use crate::kernels::cpu::{Kernels, thread_rate};
use crate::kernels::cuda::{self, Card, Operation, Pass};
use crate::kernels::matrix::storage::{Origin, Sink, Source};
use crate::kernels::matrix::workers::Tick;
use crate::kernels::matrix::{Input, Output, Task};
use crate::options;
use crate::plan::report::Work;
use crate::plan::{Job, Plan, Step};
use crate::support::error::{Error, ErrorKind, Result, bail, error};
use crate::support::memory::{Device, Stream, zeroed};

/// Rough costs that `auto` uses to choose a backend: the rate of a round trip over PCIe 3 in input bytes per second,
/// the seconds to initialize a GPU, and the seconds to run one step on it.
const PCIE_RATE: f64 = 8e9;
const START_SECONDS: f64 = 0.5;
const STEP_SECONDS: f64 = 2e-4;
/// The same for calibrated rounding: the input bytes per second of one CPU thread, and the seconds that each column of
/// a matrix takes on a GPU however few its rows, because its factors are uploaded and the columns are rounded in turn.
const CALIBRATED_THREAD_RATE: f64 = 0.8e9;
const CALIBRATED_COLUMN_SECONDS: f64 = 2e-7;

pub(crate) struct Executor<'a> {
    pub host: Host,
    pub converters: Converters,
    pub plan: &'a Plan,
    pub gpu: Option<Arc<Card>>,
    /// The caller's stream, if any tensor is on the GPU.
    stream: Option<Stream>,
    /// Whether the CPU may take over.
    is_optional: bool,
    /// Set if a kernel has failed its self-test. The CPU then encodes, although the tensors are on the GPU.
    avoids_kernels: bool,
    failure: Option<String>,
    /// The ranges of GPU memory that have already been downloaded, by address.
    pub downloaded: Vec<(u64, Vec<u8>)>,
}

impl<'a> Executor<'a> {
    pub fn choose(
        context: &Context,
        plan: &'a Plan,
        step: &Step,
        data: &StepData,
        hooks: &mut dyn Hooks,
    ) -> Result<Self> {
        let mut executor = Self {
            host: Host { kernels: Kernels::best(), threads: plan.threads },
            converters: Converters::default(),
            plan,
            gpu: None,
            stream: None,
            is_optional: false,
            avoids_kernels: false,
            failure: None,
            downloaded: Vec::new(),
        };
        let resident = gpu_addresses(data);
        let overwrites = data.inputs.iter().any(Operand::is_overwritten);
        if let Some(&(ordinal, _)) = resident.first() {
            if plan.backend == Some(options::Backend::Cpu) || overwrites {
                bail!(
                    Unsupported,
                    "its source or destination is on GPU {ordinal}, which the CPU backend cannot access. Set \
                     backend to auto"
                );
            }
            if let Some((other, _)) = resident.iter().find(|(other, _)| *other != ordinal) {
                bail!(
                    Unsupported,
                    "one layer cannot span GPU {ordinal} and GPU {other}. Move its tensors to one of them"
                );
            }
            let gpu = executor.gpu.insert(context.gpus.get(ordinal)?);
            resident.iter().try_for_each(|&(_, address)| gpu.check_owns(address))?;
            executor.stream = Some(hooks.stream(ordinal));
        } else if overwrites || !step.jobs.iter().any(Job::has_gpu_kernel) {
            // Nothing for a GPU to do.
        } else if plan.backend == Some(options::Backend::Cuda) {
            executor.gpu = Some(context.gpus.get(cuda::current_device()?)?);
        } else if plan.backend.is_none() && gpu_is_worthwhile(context, plan, step) {
            executor.is_optional = true;
            let gpu = cuda::current_device().and_then(|ordinal| context.gpus.get(ordinal));
            executor.gpu = gpu.map_err(|failure| executor.give_up(&failure)).ok();
        }
        Ok(executor)
    }

    fn give_up(&mut self, failure: &Error) {
        self.plan.state.gpu_has_failed.store(true, Relaxed);
        (self.gpu, self.failure) = (None, Some(failure.to_string()));
    }

    pub fn pass(&self) -> Pass<'a> {
        Pass { stream: self.stream, threads: self.host.threads, leases: &self.plan.state.leases }
    }

    /// Returns the GPU, if there is one and its kernels for `operation` have passed their self-test.
    pub fn trusted_gpu(&mut self, input: &Input, operation: Operation) -> Result<Option<Arc<Card>>> {
        let has_kernel = !self.avoids_kernels && operation.has_kernel(input.packing.scheme);
        let Some(gpu) = self.gpu.clone().filter(|_| has_kernel) else { return Ok(None) };
        let test = SelfTest { host: self.host, converters: &self.converters, card: &gpu, pass: self.pass() };
        let failure = match test.wrong_kernel(input, operation) {
            Ok(None) => return Ok(Some(gpu)),
            Ok(Some(kernel)) => error!(
                Cuda,
                "the kernel {kernel} gives a different result on GPU {} than on the CPU. Please report this, and \
                 try LOADQUANT_PORTABLE_PTX=1",
                gpu.ordinal()
            ),
            Err(failure) => return self.fall_back(failure).map(|()| None),
        };
        if self.is_optional || self.plan.backend.is_some() {
            return self.fall_back(failure).map(|()| None);
        }
        (self.avoids_kernels, self.failure) = (true, Some(failure.to_string()));
        Ok(None)
    }

    /// Switches to the CPU after a CUDA or memory error on an optional GPU. Any other error is returned.
    fn fall_back(&mut self, failure: Error) -> Result<()> {
        if !self.is_optional || !matches!(failure.kind(), ErrorKind::Cuda | ErrorKind::OutOfMemory) {
            return Err(failure);
        }
        self.give_up(&failure);
        Ok(())
    }

    /// Reads a small input from any device.
    pub fn read(&self, source: Source) -> Result<Vec<u8>> {
        let is_it = |(address, bytes): &&(u64, Vec<u8>)| source.gpu_range() == Some((*address, bytes.len()));
        match (self.downloaded.iter().find(is_it), &self.gpu) {
            (Some((_, bytes)), _) => Ok(bytes.clone()),
            (None, Some(gpu)) if source.device() != Device::Cpu => gpu.download(source, self.stream),
            (None, _) => source.to_vec(),
        }
    }

    /// Writes a small output to any device.
    pub fn write(&self, sink: Sink, bytes: &[u8]) -> Result<()> {
        match &self.gpu {
            Some(gpu) => gpu.write(sink, bytes, self.stream.unwrap_or_default()),
            None => sink.write(bytes),
        }
    }

    /// Host tensors are scanned by the CPU, so that they cross the bus once.
    pub fn amax(&mut self, inputs: &[Input], per_row: bool, tick: Tick) -> Result<Vec<f32>> {
        if !inputs[0].is_on_gpu() {
            return self.host.amax(inputs, per_row, tick);
        }
        if let Some(gpu) = self.trusted_gpu(&inputs[0], Operation::Amax { per_row })? {
            return gpu.amax(inputs, per_row, self.pass(), tick);
        }
        let via_host = |input| self.host.amax(&[self.fetch(input)?.input()], per_row, tick);
        Ok(inputs.iter().map(via_host).collect::<Result<Vec<_>>>()?.concat())
    }

    pub fn encode(&mut self, tasks: &mut [Task], tick: Tick) -> Result<()> {
        let (mut reported, Task { input, output }) = (0, &tasks[0]);
        let operation = Operation::of(output);
        if let Some(gpu) = self.trusted_gpu(input, operation)? {
            let mut counting = |bytes| {
                reported += bytes;
                tick(bytes)
            };
            match gpu.encode(tasks, self.pass(), &mut counting) {
                Ok(()) => return Ok(()),
                // Calibrated rounding needs scratch memory on the GPU, which a model that barely fits may not leave.
                Err(failure)
                    if operation.is_calibrated() && failure.kind() == ErrorKind::OutOfMemory && !self.is_optional =>
                {
                    (self.avoids_kernels, self.failure) = (true, Some(failure.to_string()));
                }
                Err(failure) => self.fall_back(failure)?,
            }
        }
        // What the GPU did before it failed is done again, but not counted again.
        let mut tick = |bytes: usize| {
            let repeated = bytes.min(reported);
            reported -= repeated;
            tick(bytes - repeated)
        };
        match self.stream {
            Some(_) => tasks.iter_mut().try_for_each(|task| self.encode_via_host(task, &mut tick)),
            None => self.host.encode(&self.converters, tasks, &mut tick),
        }
    }

    /// Encodes on the CPU, downloading inputs from the GPU and uploading outputs to it as needed.
    fn encode_via_host(&self, Task { input, output }: &mut Task, tick: Tick) -> Result<()> {
        let fetched = self.fetch(input)?;
        let lens = Planes::from_fn(|role| output.planes[role].len());
        let mut staged = zeroed(lens.total())?;
        let planes = Planes(lens.carve(&mut staged).0.map(Sink::Bytes));
        let task = Task { input: fetched.input(), output: Output { planes, ..*output } };
        self.host.encode(&self.converters, &mut [task], tick)?;
        let results = output.planes.0.iter_mut().zip(lens.carve(&mut staged).0);
        results.filter(|(_, bytes)| !bytes.is_empty()).try_for_each(|(sink, bytes)| self.write(sink.reborrow(), bytes))
    }

    /// Downloads the planes of a matrix that are on the GPU.
    pub fn fetch<'i>(&self, input: &Input<'i>) -> Result<Fetched<'i>> {
        Fetched::new(input, |source| self.read(source))
    }

    pub fn work(self, step: &Step) -> Work {
        // Stacked experts that are split count as one layer, as they do in the report.
        let layers = || step.jobs.iter().filter(|job| job.piece.as_deref().is_none_or(|&(_, number)| number == 0));
        let is_on_gpu = |job: &&Job| self.gpu.is_some() && !self.avoids_kernels && job.has_gpu_kernel();
        let (count, gpu_layers) = (layers().count(), layers().filter(is_on_gpu).count());
        Work { cpu_layers: count - gpu_layers, gpu_layers, gpu_failure: self.failure, samples: Vec::new() }
    }
}

/// Returns the GPU and address of each of the step's tensors that is on a GPU.
fn gpu_addresses(data: &StepData) -> Vec<(u32, usize)> {
    let inputs = data.inputs.iter().map(Operand::source).filter_map(|source| match (source.device(), source.origin) {
        (Device::Cuda(ordinal), Origin::Tensor(tensor)) => Some((ordinal, tensor.address()?)),
        _ => None,
    });
    let outputs = data.outputs.iter().filter_map(|sink| match *sink {
        Sink::Gpu { ordinal, address, len } if len > 0 => Some((ordinal, address)),
        _ => None,
    });
    inputs.chain(outputs).collect()
}

/// Whether sending a step's host tensors to a GPU is likely to be faster than the CPU. The driver is loaded only if so.
fn gpu_is_worthwhile(context: &Context, plan: &Plan, step: &Step) -> bool {
    let bytes = step.source_bytes() as f64;
    let job = &step.jobs[0];
    let (mut thread_rate, mut gpu_seconds) =
        (thread_rate(job.source.packing.scheme, &job.encoding), bytes / PCIE_RATE + STEP_SECONDS);
    if job.input_stats.is_some() {
        let columns: usize = step.jobs.iter().map(|job| job.target.experts * job.encoding.width).sum();
        thread_rate = thread_rate.min(CALIBRATED_THREAD_RATE);
        gpu_seconds += columns as f64 * CALIBRATED_COLUMN_SECONDS;
    }
    let saving = bytes / (thread_rate * plan.threads as f64) - gpu_seconds;
    let saving_to_come = saving / bytes * (plan.source_bytes - step.bytes_before) as f64;
    let started = context.gpus.started();
    let is_started = || !started.is_empty() && cuda::current_device().is_ok_and(|ordinal| started.contains(&ordinal));
    saving > 0.0
        && !plan.state.gpu_has_failed.load(Relaxed)
        && (is_started() || (saving_to_come > START_SECONDS && !context.probed().gpus.is_empty()))
}
