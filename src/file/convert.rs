//! Plans a model on disk, and decides whether and where its conversion is written.

use std::path::Path;

use super::checkpoint::Checkpoint;
use super::destination::{Destination, names_a_file};
use super::incomplete::Sampling;
use super::sidecars::Sidecars;
use super::{gguf, shards, write};
use crate::engine::{Output, Route, Source};
use crate::format::Format;
use crate::model::dialect::Dialect;
use crate::model::profile;
use crate::options::Options;
use crate::plan::report::Report;
use crate::plan::{self, History, Plan, Replay};
use crate::run::{Context, Hooks};
use crate::support::error::{ErrorKind, Result, bail};
use crate::support::memory::Device;
use crate::support::message::{Code, Message};

impl Context {
    /// Plans from the headers and markers of a safetensors or GGUF file, a shard index, or a folder of shards.
    pub fn plan_file(&self, input: &Path, options: &Options) -> Result<Report> {
        let checkpoint = Checkpoint::open(input)?;
        let gap = checkpoint.check_download(Sampling::Sparse, options.allow_inaccurate)?;
        let route = route_of(input, &checkpoint, None);
        let mut report = self.plan_checkpoint(&checkpoint, options, route, &History::default(), |_, _| Ok(()))?.0;
        report.insert_warnings(0, gap.into_iter().chain(part_of_a_model(input, &checkpoint)));
        Ok(report)
    }

    /// Converts `input` to `output` in bounded memory. The output appears whole or not at all.
    /// For a serving engine it is a folder, unless its name ends in `.safetensors`. One that ends in `.gguf` is a GGUF file.
    pub fn convert_file(
        &self,
        input: &Path,
        output: &Path,
        options: &Options,
        hooks: &mut dyn Hooks,
    ) -> Result<Report> {
        if profile::offset(output) {
            bail!(InvalidArgument, "{}: it is a profile, and is not replaced by a model", output.display());
        }
        let mut checkpoint = Checkpoint::open(input)?;
        checkpoint.check_download(Sampling::Sparse, options.allow_inaccurate)?;
        let route = route_of(input, &checkpoint, Some(output));
        let partial = part_of_a_model(input, &checkpoint);
        let refuse_partial = |is_refused: bool| match &partial {
            Some(cause) if is_refused => {
                bail!(InvalidArgument, "{}, or name a recipe and a .safetensors output", cause.text)
            }
            _ => Ok(()),
        };
        refuse_partial(options.recipe.is_none())?;
        let has_config = |plan: &Plan, _: Replay| Ok(plan.report().dialect.has_config());
        if !checkpoint.is_folder
            && !names_a_file(output)
            && self.plan_checkpoint(&checkpoint, options, route, &History::default(), has_config)?.1
        {
            // The config beside a single file becomes the result's, so what it says of the weights counts too.
            refuse_partial(true)?;
            checkpoint.read_config()?;
        }

        let checkpoint = &checkpoint;
        let (report, ((work, gap), sidecars)) =
            self.plan_until_accurate(checkpoint, options, route, !hooks.reduces_amax(), |plan, steps| {
                check_worth_writing(input, checkpoint, output, options, plan)?;
                let report = plan.report();
                // An engine's model that goes back to floats needs its config rewritten too.
                let quantizes_nothing = report.speed.is_none();
                let is_engine_model =
                    report.dialect.has_config() || (quantizes_nothing && checkpoint.quantization_config.is_some());
                let is_folder = is_engine_model && !names_a_file(output);
                if !is_folder && output.as_os_str().to_string_lossy().ends_with(std::path::is_separator) {
                    bail!(
                        InvalidArgument,
                        "{}: this names a folder, but the result is one file for {}. Name a .safetensors file; or, for a \
                         folder, name an engine such as vllm",
                        output.display(),
                        report.engine_title
                    );
                }
                let sidecars = match is_folder {
                    true => Sidecars::for_folder(checkpoint, output.canonicalize().ok().as_deref())?,
                    false if checkpoint.is_folder => Sidecars::for_file(checkpoint)?,
                    false => Sidecars::default(),
                };
                let destination =
                    Destination::new(output, is_folder, options.overwrite, checkpoint, &sidecars.carried)?;
                Ok((write::write(self, checkpoint, plan, steps, &sidecars, &destination, hooks)?, sidecars))
            })?;
        let mut report = report.with_work(work);
        report.insert_warnings(0, gap.into_iter().chain(partial));
        report.insert_warnings(report.warnings.len(), sidecars.warning());
        Ok(Report { left_out: sidecars.left_out, ..report })
    }

    /// Has `run` work with a plan and, if `may_revise`, with a new one for as long as it finds ruined layers. Each
    /// round rules out a format for some layer, so this ends.
    fn plan_until_accurate<T>(
        &self,
        input: &Checkpoint,
        options: &Options,
        route: Route,
        may_revise: bool,
        mut run: impl FnMut(&Plan, Replay) -> Result<T>,
    ) -> Result<(Report, T)> {
        let mut history = History::default();
        loop {
            let mut found = None;
            let outcome = self.plan_checkpoint(input, options, route, &history, |plan, steps| {
                run(plan, steps).inspect_err(|failure| {
                    found = (may_revise && failure.kind() == ErrorKind::Inaccurate).then(|| plan.history());
                })
            });
            match found {
                Some(more) if more.inaccurate_count() > history.inaccurate_count() => history = more,
                _ => return outcome,
            }
        }
    }

    fn plan_checkpoint<T>(
        &self,
        input: &Checkpoint,
        options: &Options,
        route: Route,
        history: &History,
        run: impl FnOnce(&Plan, Replay) -> Result<T>,
    ) -> Result<(Report, T)> {
        if options.device.is_some_and(|device| device != Device::Cpu) {
            bail!(InvalidOptions, "device is for tensors in memory; for a file, set backend");
        }
        let mut options = options.clone();
        options.source_config = options.source_config.or_else(|| input.quantization_config.clone());
        options.model_type = options.model_type.or_else(|| input.model_type().map(str::to_owned));
        options.folder.get_or_insert_with(|| input.folder.clone());
        let peek = |name: &str, start, len| input.peek(name, start, len);
        let probe = once_cell::unsync::Lazy::new(|| self.probed_for(None));
        plan::for_file(&input.table, &peek, &options, history, &|| &probe, route, run)
            .map_err(|failure| input.locate(failure))
    }
}

/// Says so, if `input` is only one shard.
fn part_of_a_model(input: &Path, checkpoint: &Checkpoint) -> Option<Message> {
    let is_single_file = checkpoint.weight_files().eq([input]);
    (is_single_file && shards::is_one_shard(input)).then(|| {
        let (shard, folder) = (input.display(), checkpoint.folder.display());
        Code::OneShard
            .message(format!("{shard} is only one shard of a model; for all of it, give its folder, '{folder}'"))
    })
}

fn route_of(input: &Path, checkpoint: &Checkpoint, output: Option<&Path>) -> Route {
    let output = output.map(|path| match names_a_file(path) {
        _ if gguf::is_named_so(path) => Output::Gguf,
        true => Output::Safetensors,
        false => Output::Other,
    });
    // A single file stands for its folder only on the way to another folder.
    let is_whole_folder = !checkpoint.weight_files().eq([input]) || output == Some(Output::Other);
    let source = match checkpoint.model_type() {
        _ if checkpoint.gguf.is_some() => Source::Gguf,
        Some(_) if is_whole_folder => Source::TransformersFolder,
        _ => Source::Safetensors,
    };
    Route { source, output }
}

fn check_worth_writing(
    input: &Path,
    checkpoint: &Checkpoint,
    output: &Path,
    options: &Options,
    plan: &Plan,
) -> Result<()> {
    let (report, writes_gguf) = (plan.report(), gguf::is_named_so(output));
    if report.dialect == Dialect::Ggml && !writes_gguf {
        bail!(
            Unsupported,
            "{}: no engine loads ggml's blocks from a safetensors file; name a .gguf file",
            output.display()
        );
    }
    // The same floats in the other container are worth having.
    let is_repacked = checkpoint.gguf.is_some() != writes_gguf && options.format.is_some_and(Format::is_float);
    if !plan.unmatched.is_empty() || !(plan.has_work || is_repacked) {
        let reasons = if plan.unmatched.is_empty() { &report.notes } else { &plan.unmatched };
        bail!(Unsupported, "{}: nothing was written: {}", input.display(), reasons.join("; "));
    }
    Ok(())
}
