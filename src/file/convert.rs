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

    /// Converts `input` to `output` in bounded memory. The output appears complete or not at all. For a serving engine
    /// the output is a folder, unless its name ends in `.safetensors`. A name that ends in `.gguf` selects GGUF.
    pub fn convert_file(
        &self,
        input: &Path,
        output: &Path,
        options: &Options,
        hooks: &mut dyn Hooks,
    ) -> Result<Report> {
        if profile::is_profile_file(output) {
            bail!(
                InvalidArgument,
                "{}: this file is a profile and will not be overwritten. Choose another output",
                output.display()
            );
        }
        let mut checkpoint = Checkpoint::open(input)?;
        checkpoint.check_download(Sampling::Sparse, options.allow_inaccurate)?;
        let route = route_of(input, &checkpoint, Some(output));
        let partial = part_of_a_model(input, &checkpoint);
        let refuse_partial = |is_refused: bool| match &partial {
            Some(cause) if is_refused => {
                bail!(
                    InvalidArgument,
                    "{} To convert only this shard, name a recipe and a .safetensors output",
                    cause.text
                )
            }
            _ => Ok(()),
        };
        refuse_partial(options.recipe.is_none())?;
        let has_config = |plan: &Plan, _: Replay| Ok(plan.report().dialect.has_config());
        if !checkpoint.is_folder
            && !names_a_file(output)
            && self.plan_checkpoint(&checkpoint, options, route, &History::default(), has_config)?.1
        {
            // The config next to a single file becomes the output's config, so its description of the weights applies
            // too.
            refuse_partial(true)?;
            checkpoint.read_config()?;
        }

        let checkpoint = &checkpoint;
        let (report, ((work, gap), sidecars)) =
            self.plan_until_accurate(checkpoint, options, route, !hooks.reduces_amax(), |plan, steps| {
                check_worth_writing(input, checkpoint, output, options, plan)?;
                let report = plan.report();
                // Dequantizing a serving engine's model also requires rewriting its config.
                let quantizes_nothing = report.speed.is_none();
                let is_engine_model =
                    report.dialect.has_config() || (quantizes_nothing && checkpoint.quantization_config.is_some());
                let is_folder = is_engine_model && !names_a_file(output);
                if !is_folder && output.as_os_str().to_string_lossy().ends_with(std::path::is_separator) {
                    bail!(
                        InvalidArgument,
                        "{}: this path is a folder, but the output for {} is a single file. Name a \
                             .safetensors file, or choose an engine that loads folders, such as vllm",
                        output.display(),
                        report.engine_title
                    );
                }
                let sidecars = match is_folder {
                    true => Sidecars::for_folder(checkpoint, output.canonicalize().ok().as_deref())?,
                    false if checkpoint.is_folder => Sidecars::for_file(checkpoint)?,
                    false => Sidecars::default(),
                };
                let destination = Destination::new(output, is_folder, options.overwrite, checkpoint, &sidecars.copied)?;
                Ok((write::write(self, checkpoint, plan, steps, &sidecars, &destination, hooks)?, sidecars))
            })?;
        let mut report = report.with_work(work);
        report.insert_warnings(0, gap.into_iter().chain(partial));
        report.insert_warnings(report.warnings.len(), sidecars.warning());
        Ok(Report { left_out: sidecars.left_out, ..report })
    }

    /// Calls `run` with a plan. If `may_revise` is set, plans and runs again whenever layers turn out too inaccurate.
    /// Each round rules out a format for at least one layer, so the loop terminates.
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
            bail!(
                InvalidOptions,
                "the device option applies only to tensors in memory. To convert a file, set backend instead"
            );
        }
        let options = input.surroundings().fill(options.clone());
        let peek = |name: &str, start, len| input.peek(name, start, len);
        let probe = once_cell::unsync::Lazy::new(|| self.probed_for(None));
        plan::for_file(&input.table, &peek, &options, history, &|| &probe, route, run)
            .map_err(|failure| input.locate(failure))
    }
}

/// Returns a warning if `input` is only one shard of a model.
fn part_of_a_model(input: &Path, checkpoint: &Checkpoint) -> Option<Message> {
    let is_single_file = checkpoint.weight_files().eq([input]);
    (is_single_file && shards::is_one_shard(input)).then(|| {
        let (shard, folder) = (input.display(), checkpoint.folder.display());
        Code::OneShard.message(format!(
            "{shard} is only one shard of a model. To convert the whole model, pass its folder, \
                 '{folder}'."
        ))
    })
}

fn route_of(input: &Path, checkpoint: &Checkpoint, output: Option<&Path>) -> Route {
    let output = output.map(|path| match names_a_file(path) {
        _ if gguf::has_gguf_extension(path) => Output::Gguf,
        true => Output::Safetensors,
        false => Output::Other,
    });
    // A single file represents its whole folder only when the output is a folder too.
    let is_whole_folder = !checkpoint.weight_files().eq([input]) || output == Some(Output::Other);
    let source = match checkpoint.model_type() {
        _ if checkpoint.gguf.is_some() => Source::Gguf,
        Some(_) if is_whole_folder => Source::TransformersFolder,
        _ => Source::Safetensors,
    };
    Route { source, output, is_saved_modules: checkpoint.is_saved_modules }
}

fn check_worth_writing(
    input: &Path,
    checkpoint: &Checkpoint,
    output: &Path,
    options: &Options,
    plan: &Plan,
) -> Result<()> {
    let (report, writes_gguf) = (plan.report(), gguf::has_gguf_extension(output));
    if report.dialect == Dialect::Ggml && !writes_gguf {
        bail!(
            Unsupported,
            "{}: no engine loads GGUF formats from a safetensors file. Name a .gguf file as the output",
            output.display()
        );
    }
    // Moving unchanged floats between GGUF and safetensors counts as useful work.
    let is_repacked = checkpoint.gguf.is_some() != writes_gguf && options.format.is_some_and(Format::is_float);
    let is_unpacked = checkpoint.is_saved_modules && report.dialect == Dialect::Comfy;
    if !plan.unmatched.is_empty() || !(plan.has_work || is_repacked || is_unpacked) {
        let reasons = if plan.unmatched.is_empty() { &report.notes } else { &plan.unmatched };
        bail!(Unsupported, "{}: nothing was written. {}", input.display(), reasons.join(" "));
    }
    Ok(())
}
