//! Picks where a step runs, and falls back to the CPU if a GPU that was only a preference fails.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::operand::{Data, StepData};
use super::{Context, Hooks, trial};
use crate::format::{Planes, Role};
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

/// Rough costs, which only steer `auto`: a round trip over PCIe 3, in input bytes a second, and
/// the seconds to start a GPU and to run one step on it.
const PCIE_RATE: f64 = 8e9;
const START_SECONDS: f64 = 0.5;
const STEP_SECONDS: f64 = 2e-4;

pub(crate) struct Executor<'a> {
    pub host: Host,
    pub converters: Converters,
    pub plan: &'a Plan,
    pub gpu: Option<Arc<Card>>,
    /// The caller's stream, if any tensor lies on the GPU.
    stream: Option<Stream>,
    /// Whether the CPU may take over.
    is_optional: bool,
    /// Set if a kernel is wrong, but the tensors lie on its GPU.
    avoids_kernels: bool,
    failure: Option<String>,
    /// Ranges of the GPU's memory that are on the host already, by their address.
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
        let host = Host { kernels: Kernels::best(), threads: plan.threads };
        let mut executor = Self {
            host,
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
        let overwrites = data.inputs.iter().any(|input| matches!(input.data, Data::Overwritten(_)));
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
        } else if plan.backend.is_none() && gpu_pays(context, plan, step) {
            executor.is_optional = true;
            let gpu = cuda::current_device().and_then(|ordinal| context.gpus.get(ordinal));
            executor.gpu = gpu.map_err(|failure| executor.give_up(&failure)).ok();
        }
        Ok(executor)
    }

    fn give_up(&mut self, failure: &Error) {
        self.plan.gpu_has_failed.store(true, Relaxed);
        (self.gpu, self.failure) = (None, Some(failure.to_string()));
    }

    pub fn pass(&self) -> Pass<'a> {
        Pass { stream: self.stream, threads: self.host.threads, leases: &self.plan.leases }
    }

    /// The GPU, if there is one and its kernels for `operation` have given the CPU's result in a trial.
    pub fn trusted_gpu(&mut self, input: &Input, operation: Operation) -> Result<Option<Arc<Card>>> {
        let target = match operation {
            Operation::Amax { .. } => None,
            Operation::Encode { packing, .. } => Some(packing.scheme),
        };
        let has_kernel = !self.avoids_kernels && cuda::has_kernel(input.packing.scheme, target);
        let Some(gpu) = self.gpu.clone().filter(|_| has_kernel) else { return Ok(None) };
        let failure = match trial::wrong_kernel(self, &gpu, input, operation) {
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

    /// Lets the CPU take over from a GPU that was only a preference. Any other failure stands.
    fn fall_back(&mut self, failure: Error) -> Result<()> {
        if !self.is_optional || !matches!(failure.kind(), ErrorKind::Cuda | ErrorKind::OutOfMemory) {
            return Err(failure);
        }
        self.give_up(&failure);
        Ok(())
    }

    /// Reads a small input, wherever it lies.
    pub fn read(&self, source: Source) -> Result<Vec<u8>> {
        let is_it = |(address, bytes): &&(u64, Vec<u8>)| source.gpu_range() == Some((*address, bytes.len()));
        match (self.downloaded.iter().find(is_it), &self.gpu) {
            (Some((_, bytes)), _) => Ok(bytes.clone()),
            (None, Some(gpu)) if source.device() != Device::Cpu => gpu.download(source, self.stream),
            (None, _) => source.to_vec(),
        }
    }

    /// Writes a small output, wherever it lies.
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
        let by_way_of_the_host = |input| self.host.amax(&[self.fetch(input)?.input()], per_row, tick);
        Ok(inputs.iter().map(by_way_of_the_host).collect::<Result<Vec<_>>>()?.concat())
    }

    pub fn encode(&mut self, tasks: &mut [Task], tick: Tick) -> Result<()> {
        let (mut reported, Task { input, output }) = (0, &tasks[0]);
        // The GPU has no kernel for guided rounding.
        let trusted = if output.feedback.is_none() { self.trusted_gpu(input, Operation::of(output))? } else { None };
        if let Some(gpu) = trusted {
            let mut counting = |bytes| {
                reported += bytes;
                tick(bytes)
            };
            match gpu.encode(tasks, self.pass(), &mut counting) {
                Ok(()) => return Ok(()),
                Err(failure) => self.fall_back(failure)?,
            }
        } else if self.gpu.is_some() {
            return tasks.iter_mut().try_for_each(|task| self.encode_by_way_of_the_host(task, tick));
        }
        // What the GPU did before it failed is done again, but not counted again.
        self.host.encode(&self.converters, tasks, &mut |bytes| {
            let repeated = bytes.min(reported);
            reported -= repeated;
            tick(bytes - repeated)
        })
    }

    /// What lies on the GPU is fetched, and its result sent back.
    fn encode_by_way_of_the_host(&self, Task { input, output }: &mut Task, tick: Tick) -> Result<()> {
        let fetched = self.fetch(input)?;
        let lens = Planes::from_fn(|role| output.planes[role].len());
        let mut staged = zeroed(lens.total())?;
        let planes = Planes(lens.carve(&mut staged).0.map(Sink::Bytes));
        let task = Task { input: fetched.input(), output: Output { planes, ..*output } };
        self.host.encode(&self.converters, &mut [task], tick)?;
        let results = output.planes.0.iter_mut().zip(lens.carve(&mut staged).0);
        results.filter(|(_, bytes)| !bytes.is_empty()).try_for_each(|(sink, bytes)| self.write(sink.reborrow(), bytes))
    }

    /// Copies those of a matrix's planes to the host that lie on the GPU.
    pub fn fetch<'i>(&self, input: &Input<'i>) -> Result<Fetched<'i>> {
        let mut copies = Planes::<Option<Vec<u8>>>::default();
        for role in Role::ALL.into_iter().filter(|&role| input.planes[role].device() != Device::Cpu) {
            copies[role] = Some(self.read(input.planes[role])?);
        }
        Ok(Fetched { original: *input, copies })
    }

    pub fn work(self, step: &Step) -> Work {
        // A bank that is cut counts once, as it does in the report.
        let layers = || step.jobs.iter().filter(|job| job.piece.as_deref().is_none_or(|&(_, number)| number == 0));
        let is_on_gpu = |job: &&Job| self.gpu.is_some() && !self.avoids_kernels && job.has_gpu_kernel();
        let (count, gpu_layers) = (layers().count(), layers().filter(is_on_gpu).count());
        Work { cpu_layers: count - gpu_layers, gpu_layers, gpu_failure: self.failure, samples: Vec::new() }
    }
}

pub(crate) struct Fetched<'a> {
    original: Input<'a>,
    copies: Planes<Option<Vec<u8>>>,
}

impl Fetched<'_> {
    pub fn input(&self) -> Input<'_> {
        let plane = |role| self.copies[role].as_deref().map_or(self.original.planes[role], Source::of_bytes);
        Input { planes: Planes::from_fn(plane), ..self.original }
    }
}

/// The GPU and the address of each of the step's tensors that lies on one.
fn gpu_addresses(data: &StepData) -> Vec<(u32, usize)> {
    let inputs = data.inputs.iter().filter_map(|input| match input.data {
        Data::ReadOnly(source @ Source { origin: Origin::Tensor(tensor), .. }) => match source.device() {
            Device::Cuda(ordinal) => Some((ordinal, tensor.address()?)),
            Device::Cpu => None,
        },
        _ => None,
    });
    let outputs = data.outputs.iter().filter_map(|sink| match *sink {
        Sink::Gpu { ordinal, address, len } if len > 0 => Some((ordinal, address)),
        _ => None,
    });
    inputs.chain(outputs).collect()
}

/// Whether sending a step's host tensors to a GPU is likely to beat the CPU. The driver is left
/// alone unless it is.
fn gpu_pays(context: &Context, plan: &Plan, step: &Step) -> bool {
    let bytes = step.source_bytes() as f64;
    let cpu_rate = thread_rate(step.jobs[0].source.packing.scheme, &step.jobs[0].encoding) * plan.threads as f64;
    let saving = bytes / cpu_rate - bytes / PCIE_RATE - STEP_SECONDS;
    let saving_to_come = saving / bytes * (plan.source_bytes - step.bytes_before) as f64;
    let started = context.gpus.started();
    let is_started = || !started.is_empty() && cuda::current_device().is_ok_and(|ordinal| started.contains(&ordinal));
    saving > 0.0
        && !plan.gpu_has_failed.load(Relaxed)
        && (is_started() || (saving_to_come > START_SECONDS && !context.probed().gpus.is_empty()))
}
