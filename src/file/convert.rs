//! Runs a plan from files to files.
//!
//! The output's layout is known from the plan, so each thread reads a chunk, encodes it while it
//! is in the cache, and writes it to its final position. Reading, encoding and writing overlap
//! across the threads, and the kernel writes back behind them.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;

use super::checkpoint::Checkpoint;
use super::destination::{Destination, Draft};
use super::folder::{self, Contents, Shard};
use super::header;
use crate::error::{Result, bail, error};
use crate::memory::{Scratch, start_writeback, zeroed};
use crate::plan::{self, Plan};
use crate::report::{Report, Work};
use crate::run::step::{self, StepData};
use crate::run::storage::{Origin, SharedFile, Sink, Source};
use crate::run::{Hooks, Meter, Progress, workers};
use crate::table::{Table, Tensor};
use crate::{Context, Device, Options};

impl Context {
    /// Plans from the headers and markers of a safetensors file, a shard index, or a folder of shards.
    pub fn plan_file(&self, input: &Path, options: &Options) -> Result<Report> {
        Ok(self.plan_checkpoint(&Checkpoint::open(input)?, options)?.into_report())
    }

    /// Converts `input` to `output` in bounded memory. The output appears whole or not at all.
    /// In an engine dialect it is a folder, unless its name ends in `.safetensors`.
    pub fn convert_file(
        &self,
        input: &Path,
        output: &Path,
        options: &Options,
        hooks: &mut dyn Hooks,
    ) -> Result<Report> {
        let checkpoint = Checkpoint::open(input)?;
        let plan = self.plan_checkpoint(&checkpoint, options)?;
        let report = plan.report();
        if report.dialect == crate::Dialect::Ggml {
            bail!(
                Unsupported,
                "no consumer loads ggml's blocks from a safetensors file; that dialect works in memory only"
            );
        }
        if !plan.unmatched.is_empty() || plan.steps.is_empty() {
            let reasons = if plan.unmatched.is_empty() { &report.notes } else { &plan.unmatched };
            bail!(Unsupported, "{}: nothing was written: {}", input.display(), reasons.join("; "));
        }
        let names_a_file = output.extension().is_some_and(|extension| extension == "safetensors" || extension == "sft");
        let is_engine_model =
            report.dialect.has_config() || (report.speed.is_none() && checkpoint.quantization_config.is_some());
        let destination = Destination::new(output, is_engine_model && !names_a_file, options.overwrite, &checkpoint)?;
        let work = self.write(&checkpoint, &plan, &destination, hooks).map_err(|failure| checkpoint.locate(failure))?;
        Ok(plan.into_report().with_work(work))
    }

    fn plan_checkpoint(&self, input: &Checkpoint, options: &Options) -> Result<Plan> {
        if options.device.is_some_and(|device| device != Device::Cpu) {
            bail!(InvalidOptions, "device is for tensors in memory; for a file, set backend");
        }
        let mut options = options.clone();
        options.source_config = options.source_config.or_else(|| input.quantization_config.clone());
        options.folder.get_or_insert_with(|| input.folder.clone());
        let peek = |name: &str, start, len| input.peek(name, start, len);
        plan::make(&input.table, &peek, &options, &|| self.probed(), plan::Medium::File)
            .map_err(|failure| input.locate(failure))
    }

    fn write(&self, input: &Checkpoint, plan: &Plan, destination: &Destination, hooks: &mut dyn Hooks) -> Result<Work> {
        let (mut result, origins) = rehearse(input, plan);
        let mut shards = vec![(String::new(), result.infos().collect())];
        let mut side_files = Vec::new();
        if destination.is_folder {
            result.metadata.entry("format".to_owned()).or_insert_with(|| "pt".to_owned());
            shards = folder::shards(result.infos());
            side_files = folder::side_files(input, plan.report(), &shards, plan.needs_source_config.as_deref())?;
        }
        let draft = destination.begin(result.byte_len())?;
        let (mut files, places) = lay_out(&draft, &result, shards)?;
        let sink =
            |name: &str| places.get(name).map(|&(file, offset, len)| Sink::File { file: &files[file], offset, len });

        let mut copies = Vec::new();
        for name in result.names() {
            if let Some(Provenance::Input(old_name)) = origins.get(name) {
                copies.push((input.source(old_name)?, sink(name).unwrap_or_default()));
            }
        }
        let total = plan.source_bytes + copies.iter().map(|(source, _)| source.len as u64).sum::<u64>();
        let mut hooks = WriteBehind { hooks, files: &files, flushed: 0 };
        let mut meter = Meter { hooks: &mut hooks, done: 0, total };
        let mut work = Work::default();
        for (index, step) in plan.steps.iter().enumerate() {
            // A marker that a later step replaces has no place in the file.
            let is_final =
                |name: &str| result.get(name).is_some() && origins.get(name) == Some(&Provenance::Step(index));
            let spare = step.outputs().map(|info| zeroed(if is_final(info.name()) { 0 } else { info.byte_len() }));
            let mut spare = spare.collect::<Result<Vec<Vec<u8>>>>()?;
            let outputs = step.outputs().zip(&mut spare);
            let outputs = outputs
                .map(|(info, spare)| sink(info.name()).filter(|_| is_final(info.name())).unwrap_or(Sink::Bytes(spare)));
            let data = StepData { inputs: input.operands(&step.inputs)?, outputs: outputs.collect() };
            work.add(step::run(self, plan, step, data, &mut meter)?);
        }
        copy(copies, plan.threads, &mut meter)?;
        let mut written = Vec::new();
        for (name, contents) in &side_files {
            written.push(write_side_file(&draft, name, contents, &mut meter)?);
        }
        files.append(&mut written);
        draft.publish(files)?;
        Ok(work)
    }
}

/// Where a tensor of the output comes from.
#[derive(PartialEq)]
enum Provenance<'a> {
    Input(&'a str),
    Step(usize),
}

/// The table that the plan leaves, with no data, and where each of its tensors comes from.
fn rehearse<'a>(input: &'a Checkpoint, plan: &'a Plan) -> (Table<'static>, HashMap<&'a str, Provenance<'a>>) {
    let mut table = Table::new();
    table.metadata.clone_from(&input.table.metadata);
    input.table.infos().for_each(|info| drop(table.replace(Tensor::described(info.clone()))));
    let mut origins: HashMap<_, _> = input.table.names().map(|name| (name, Provenance::Input(name))).collect();
    for (index, step) in plan.steps.iter().enumerate() {
        step.commit(&mut table, step.outputs().cloned().map(Tensor::described).collect());
        origins.extend(step.renamed.iter().map(|(old, new)| (new.as_str(), Provenance::Input(old))));
        origins.extend(step.outputs().map(|info| (info.name(), Provenance::Step(index))));
    }
    (table, origins)
}

/// Each tensor's file, offset and length.
type Places<'a> = HashMap<&'a str, (usize, u64, usize)>;

/// Creates the safetensors files, and writes their headers.
fn lay_out<'a>(draft: &Draft, result: &Table, shards: Vec<Shard<'a>>) -> Result<(Vec<SharedFile>, Places<'a>)> {
    let (mut files, mut places) = (Vec::new(), Places::new());
    for (name, mut tensors) in shards {
        // Widest dtype first aligns every tensor with no gaps. Those of odd length, such as
        // markers, come last among their width, so that weights stay aligned for vector loads.
        tensors.sort_by_key(|info| (std::cmp::Reverse(info.dtype().bitsize()), !info.byte_len().is_multiple_of(64)));
        let header = header::encode(&tensors, &result.metadata)?;
        let mut offset = header.len() as u64;
        for info in tensors {
            places.insert(info.name(), (files.len(), offset, info.byte_len()));
            offset += info.byte_len() as u64;
        }
        let file = draft.create(&name, offset)?;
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

fn write_side_file(draft: &Draft, name: &str, contents: &Contents, meter: &mut Meter) -> Result<SharedFile> {
    let file = draft.create(name, 0)?;
    match contents {
        Contents::Json(value) => file.write_at(0, format!("{value:#}\n").as_bytes())?,
        Contents::CopyOf(path) => {
            let unreadable = |cause| error!(Io, "{}: cannot read it: {cause}", path.display());
            let original = SharedFile { file: File::open(path).map_err(unreadable)?, path: path.clone() };
            let len = original.file.metadata().map_err(unreadable)?.len() as usize;
            copy(
                vec![(
                    Source { origin: Origin::File(&original), offset: 0, len },
                    Sink::File { file: &file, offset: 0, len },
                )],
                1,
                meter,
            )?;
        }
    }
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
            self.files.iter().for_each(|file| start_writeback(&file.file));
        }
        self.hooks.progress(progress)
    }
}
