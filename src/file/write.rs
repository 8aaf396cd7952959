//! Runs a plan from files to files.
//!
//! The output's layout is known from the plan, so each thread reads a chunk, encodes it while it
//! is in the cache, and writes it to its final position. Reading, encoding and writing overlap
//! across the threads, and the kernel writes back behind them.

use std::fs::File;
use std::path::Path;

use super::checkpoint::Checkpoint;
use super::destination::Destination;
use super::folder;
use super::incomplete::Sampling;
use super::output_layout::{OutputLayout, Provenance};
use super::sidecars::Sidecars;
use super::temp_output::TempOutput;
use crate::kernels::matrix::storage::{Origin, Sink, Source};
use crate::kernels::matrix::workers;
use crate::model::dialect::Dialect;
use crate::plan::report::Work;
use crate::plan::{Plan, Replay};
use crate::run::operand::StepData;
use crate::run::step;
use crate::run::{AmaxScope, Context, Hooks, Meter, Progress};
use crate::support::error::{Error, ErrorKind, Result, error};
use crate::support::memory::{Scratch, start_writeback, zeroed};
use crate::support::message::Message;
use crate::support::shared_file::SharedFile;
use crate::table::TensorInfo;

/// Returns the work done, and a warning if the input looks incomplete but the plan allows that.
pub(super) fn write(
    context: &Context,
    input: &Checkpoint,
    plan: &Plan,
    steps: Replay,
    sidecars: &Sidecars,
    destination: &Destination,
    hooks: &mut dyn Hooks,
) -> Result<(Work, Option<Message>)> {
    check_replacements(context, input, plan, steps, hooks)?;
    let configs = if destination.is_folder { folder::configs(input, plan)? } else { Vec::new() };
    let (mut output_layout, bytes) = (OutputLayout::from_plan(input, plan, steps)?, plan.report().bytes_after);
    let mut temp_output = TempOutput::begin(destination, bytes.saturating_add(sidecars.bytes))?;
    let mut files = if destination.is_folder {
        output_layout.create_shards(input, &mut temp_output, bytes)?
    } else if plan.report().dialect == Dialect::Ggml {
        output_layout.create_gguf(input, plan.preset, &mut temp_output)?
    } else {
        output_layout.create_file(&mut temp_output)?
    };
    let mut side_files = Vec::new();
    for (name, text) in configs {
        let file = temp_output.create(Path::new(name), 0)?;
        file.write_at(0, text.as_bytes())?;
        side_files.push(file);
    }

    let kept = || {
        output_layout.tensors.values().filter_map(|tensor| match tensor.provenance {
            Provenance::Input(place) => Some((input.source_at(place as usize), tensor.sink(&files))),
            Provenance::Step(_) => None,
        })
    };
    let total = plan.source_bytes + kept().map(|(source, _)| source.len as u64).sum::<u64>() + sidecars.bytes;
    let mut hooks = WriteBehind { hooks, files: &files, flushed: 0 };
    let mut meter = Meter { hooks: &mut hooks, done: 0, total };
    // Copy the sidecar files first, so that an unreadable one fails before the expensive work.
    for name in &sidecars.copied {
        side_files.push(copy_sidecar(&mut temp_output, &input.folder, name, &mut meter)?);
    }
    let (mut work, mut inaccuracy) = (Work::default(), None);
    steps(&mut |step| {
        // The file will be written again, so the rest of this pass only looks for more inaccurate layers.
        if inaccuracy.is_some() {
            return keep_inaccuracy(
                step::check(context, plan, &step, input.operands(&step.inputs)?, &mut meter),
                &mut inaccuracy,
            );
        }
        // A marker that a later step replaces is not written to the file.
        let is_final = Provenance::Step(step.number as u32);
        let place = |info: &TensorInfo| output_layout.tensors.get(info.name()).filter(|it| it.provenance == is_final);
        let spare = step.outputs().map(|info| zeroed(if place(info).is_some() { 0 } else { info.byte_len() }));
        let mut spare = spare.collect::<Result<Vec<Vec<u8>>>>()?;
        let outputs = step.outputs().zip(&mut spare);
        let outputs = outputs.map(|(info, spare)| place(info).map_or(Sink::Bytes(spare), |tensor| tensor.sink(&files)));
        let data = StepData { inputs: input.operands(&step.inputs)?, outputs: outputs.collect() };
        keep_inaccuracy(step::run(context, plan, &step, data, &mut meter).map(|done| work.add(done)), &mut inaccuracy)
    })?;
    inaccuracy.map_or(Ok(()), Err)?;
    copy(kept(), plan.threads, &mut meter)?;
    // These many small reads come last, when the page cache is likely to serve them.
    let gap = input.check_download(Sampling::Dense, plan.allows_inaccurate)?;
    files.append(&mut side_files);
    temp_output.publish(files)?;
    Ok((work, gap))
}

/// Checks the formats that replaced inaccurate ones, so that a bad replacement does not cost a full pass over the file.
fn check_replacements(
    context: &Context,
    input: &Checkpoint,
    plan: &Plan,
    steps: Replay,
    hooks: &mut dyn Hooks,
) -> Result<()> {
    let (history, mut inaccuracy) = (plan.history(), None);
    if history.inaccurate_count() == 0 {
        return Ok(());
    }
    let mut meter = Meter { hooks, done: 0, total: plan.source_bytes };
    steps(&mut |step| match step.jobs.iter().any(|job| history.was_inaccurate(&job.name)) {
        true => keep_inaccuracy(
            step::check(context, plan, &step, input.operands(&step.inputs)?, &mut meter),
            &mut inaccuracy,
        ),
        false => Ok(()),
    })?;
    inaccuracy.map_or(Ok(()), Err)
}

/// Stores the first `Inaccurate` error in `inaccuracy`, and returns errors of any other kind.
fn keep_inaccuracy(outcome: Result<()>, inaccuracy: &mut Option<Error>) -> Result<()> {
    match outcome {
        Err(failure) if failure.kind() == ErrorKind::Inaccurate => {
            inaccuracy.get_or_insert(failure);
            Ok(())
        }
        outcome => outcome,
    }
}

fn copy<'a>(copies: impl IntoIterator<Item = (Source<'a>, Sink<'a>)>, threads: usize, meter: &mut Meter) -> Result<()> {
    const PIECE: usize = 1 << 20;
    let mut pieces = Vec::new();
    for (source, mut sink) in copies {
        let piece = |start: usize| (source.slice(start, PIECE.min(source.len - start)), sink.take(PIECE));
        pieces.extend((0..source.len).step_by(PIECE).map(piece));
    }
    // A few threads saturate a file.
    workers::for_each(
        threads.min(8),
        pieces,
        &mut |bytes| meter.advance("copying", bytes),
        |scratch: &mut Scratch, (source, sink)| sink.write(source.read(scratch)?).map(|()| source.len),
    )
}

/// Copies the file `name` from `folder` into the temporary output.
fn copy_sidecar(temp_output: &mut TempOutput, folder: &Path, name: &Path, meter: &mut Meter) -> Result<SharedFile> {
    let path = folder.join(name);
    let unreadable = |cause| error!(Io, "{}: cannot read the file: {cause}", path.display());
    let original = SharedFile::open(path.clone(), File::options().read(true), path.clone(), 0).map_err(unreadable)?;
    let len = original.with_file(File::metadata).map_err(unreadable)?.len() as usize;
    let (source, file) = (Source { origin: Origin::File(&original), offset: 0, len }, temp_output.create(name, 0)?);
    copy([(source, Sink::File { file: &file, offset: 0, len })], 1, meter)?;
    Ok(file)
}

/// Forwards progress, and periodically starts flushing the finished data to disk.
struct WriteBehind<'a> {
    hooks: &'a mut dyn Hooks,
    files: &'a [SharedFile],
    flushed: u64,
}

impl Hooks for WriteBehind<'_> {
    fn progress(&mut self, progress: &Progress) -> Result<()> {
        if progress.bytes_done - self.flushed >= 64 << 20 {
            self.flushed = progress.bytes_done;
            for file in self.files {
                // Writeback is only a hint, so errors are ignored.
                let _ = file.with_file(|file| {
                    start_writeback(file);
                    Ok(())
                });
            }
        }
        self.hooks.progress(progress)
    }

    fn reduces_amax(&self) -> bool {
        self.hooks.reduces_amax()
    }

    fn reduce_amax(&mut self, name: &str, scope: AmaxScope, amax: &mut [f32]) -> Result<()> {
        self.hooks.reduce_amax(name, scope, amax)
    }
}
