//! Runs a plan from files to files.
//!
//! The output's layout is known from the plan, so each thread reads a chunk, encodes it while it
//! is in the cache, and writes it to its final position. Reading, encoding and writing overlap
//! across the threads, and the kernel writes back behind them.

use std::borrow::Cow;
use std::fs::File;
use std::path::Path;

use foldhash::HashMap;
use indexmap::IndexMap;

use super::belongings::Belongings;
use super::checkpoint::Checkpoint;
use super::destination::Destination;
use super::draft::Draft;
use super::folder::{self, Shard};
use super::header;
use crate::Context;
use crate::error::{Result, error};
use crate::memory::{Scratch, start_writeback, zeroed};
use crate::plan::Plan;
use crate::report::Work;
use crate::run::shared_file::SharedFile;
use crate::run::step::{self, StepData};
use crate::run::storage::{Origin, Sink, Source};
use crate::run::{AmaxScope, Hooks, Meter, Progress, workers};
use crate::table::{Metadata, TensorInfo};

pub(super) fn write(
    context: &Context,
    input: &Checkpoint,
    plan: &Plan,
    belongings: &Belongings,
    destination: &Destination,
    hooks: &mut dyn Hooks,
) -> Result<Work> {
    let (result, mut metadata) = foresee(input, plan);
    let (infos, bytes) = (result.values().map(|(info, _)| &**info), plan.report().bytes_after);
    let (shards, text_files) = if destination.is_folder {
        metadata.entry("format".to_owned()).or_insert_with(|| "pt".to_owned());
        let (shards, mut text_files) = (folder::shards(infos), folder::configs(input, plan)?);
        text_files.push(folder::index(&shards, bytes)?);
        (shards, text_files)
    } else {
        (vec![(String::new(), infos.collect())], Vec::new())
    };
    let mut draft = Draft::begin(destination, bytes.saturating_add(belongings.bytes))?;
    let (mut files, places) = lay_out(&mut draft, &metadata, shards)?;
    let mut side_files = Vec::new();
    for (name, text) in text_files {
        let file = draft.create(Path::new(name), 0)?;
        file.write_at(0, text.as_bytes())?;
        side_files.push(file);
    }
    let sink = |name: &str| places.get(name).map(|&(file, offset, len)| Sink::File { file: &files[file], offset, len });

    let mut copies = Vec::new();
    for (name, (_, provenance)) in &result {
        if let Provenance::Input(old_name) = provenance {
            copies.push((input.source(old_name)?, sink(name).unwrap_or_default()));
        }
    }
    let total = plan.source_bytes + copies.iter().map(|(source, _)| source.len as u64).sum::<u64>() + belongings.bytes;
    let mut hooks = WriteBehind { hooks, files: &files, flushed: 0 };
    let mut meter = Meter { hooks: &mut hooks, done: 0, total };
    // A file that cannot be read should stop the work before it is done, not after.
    for name in &belongings.carried {
        side_files.push(carry(&mut draft, &input.folder, name, &mut meter)?);
    }
    let mut work = Work::default();
    for (index, step) in plan.steps.iter().enumerate() {
        // A marker that a later step replaces has no place in the file.
        let is_final = |name: &str| result.get(name).is_some_and(|(_, from)| *from == Provenance::Step(index));
        let spare = step.outputs().map(|info| zeroed(if is_final(info.name()) { 0 } else { info.byte_len() }));
        let mut spare = spare.collect::<Result<Vec<Vec<u8>>>>()?;
        let outputs = step.outputs().zip(&mut spare);
        let outputs = outputs
            .map(|(info, spare)| sink(info.name()).filter(|_| is_final(info.name())).unwrap_or(Sink::Bytes(spare)));
        let data = StepData { inputs: input.operands(&step.inputs)?, outputs: outputs.collect() };
        work.add(step::run(context, plan, step, data, &mut meter)?);
    }
    copy(copies, plan.threads, &mut meter)?;
    files.append(&mut side_files);
    draft.publish(files)?;
    Ok(work)
}

/// Where a tensor of the output comes from.
#[derive(PartialEq)]
enum Provenance<'a> {
    Input(&'a str),
    Step(usize),
}

/// The tensors of the output, in the order that committing the steps would give a table.
type Foreseen<'a> = IndexMap<&'a str, (Cow<'a, TensorInfo>, Provenance<'a>), foldhash::fast::RandomState>;

/// What the plan leaves. It borrows the descriptions, of which there may be millions.
fn foresee<'a>(input: &'a Checkpoint, plan: &'a Plan) -> (Foreseen<'a>, Metadata) {
    let kept = |info: &'a TensorInfo| (info.name(), (Cow::Borrowed(info), Provenance::Input(info.name())));
    let (mut tensors, mut metadata): (Foreseen, _) =
        (input.table.infos().map(kept).collect(), input.table.metadata.clone());
    for (index, step) in plan.steps.iter().enumerate() {
        step.gone().for_each(|key| drop(tensors.swap_remove(key)));
        for (old, new) in &step.renamed {
            if let Some((mut info, provenance)) = tensors.swap_remove(old.as_str()) {
                info.to_mut().rename(new);
                tensors.insert(new, (info, provenance));
            }
        }
        tensors.extend(step.outputs().map(|info| (info.name(), (Cow::Borrowed(info), Provenance::Step(index)))));
        step.edit_metadata(&mut metadata);
    }
    (tensors, metadata)
}

/// Each tensor's file, offset and length.
type Places<'a> = HashMap<&'a str, (usize, u64, usize)>;

/// Creates the safetensors files, and writes their headers.
fn lay_out<'a>(
    draft: &mut Draft,
    metadata: &Metadata,
    shards: Vec<Shard<'a>>,
) -> Result<(Vec<SharedFile>, Places<'a>)> {
    let (mut files, mut places) = (Vec::new(), Places::default());
    for (name, mut tensors) in shards {
        // Widest dtype first aligns every tensor with no gaps. Those of odd length, such as
        // markers, come last among their width, so that weights stay aligned for vector loads.
        tensors.sort_by_key(|info| (std::cmp::Reverse(info.dtype().bitsize()), !info.byte_len().is_multiple_of(64)));
        let header = header::encode(&tensors, metadata)?;
        let mut offset = header.len() as u64;
        for info in tensors {
            places.insert(info.name(), (files.len(), offset, info.byte_len()));
            offset += info.byte_len() as u64;
        }
        let file = draft.create(Path::new(&name), offset)?;
        file.write_at(0, &header)?;
        files.push(file);
    }
    Ok((files, places))
}

fn copy(copies: Vec<(Source, Sink)>, threads: usize, meter: &mut Meter) -> Result<()> {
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

/// Copies the file `name` of `folder` into the draft.
fn carry(draft: &mut Draft, folder: &Path, name: &Path, meter: &mut Meter) -> Result<SharedFile> {
    let path = folder.join(name);
    let unreadable = |cause| error!(Io, "{}: cannot read it: {cause}", path.display());
    let original = SharedFile::open(path.clone(), File::options().read(true), path.clone(), 0).map_err(unreadable)?;
    let len = original.with_file(File::metadata).map_err(unreadable)?.len() as usize;
    let (source, file) = (Source { origin: Origin::File(&original), offset: 0, len }, draft.create(name, 0)?);
    copy(vec![(source, Sink::File { file: &file, offset: 0, len })], 1, meter)?;
    Ok(file)
}

/// Passes progress on, and now and then starts writing what is done to the disk.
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
                // It is only a hint.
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
