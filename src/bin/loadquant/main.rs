//! The `loadquant` command: a thin caller of the library.

mod arguments;
mod bench;
mod demo;
mod progress;
mod weights;

use std::fmt::Display;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use loadquant::{Context, Error, ErrorKind, Result};
use serde::Serialize;
use walkdir::WalkDir;

use arguments::{Arguments, Command};
use progress::Display as ProgressDisplay;

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let json = arguments.json;
    run(arguments).unwrap_or_else(|error| {
        let fields = serde_json::json!({"error": {"code": error.kind(), "message": error.to_string(), "tensor": error.tensor()}});
        // Nothing more can be done if standard error is closed.
        let _ = if json { writeln!(std::io::stderr(), "{fields}") } else { writeln!(std::io::stderr(), "error: {error}") };
        ExitCode::from(if error.kind() == ErrorKind::InvalidOptions { 2 } else { 1 })
    })
}

fn run(Arguments { command, json, verbose }: Arguments) -> Result<ExitCode> {
    let (context, style) = (Context::new(), Style { json, verbose });
    match command {
        Command::Demo => demo::run()?,
        Command::Probe => print(&loadquant::probe(), style)?,
        Command::Formats => print(&loadquant::formats(), style)?,
        Command::Recipes { name: None } => print(&loadquant::recipes(), style)?,
        Command::Recipes { name: Some(name) } => print(&loadquant::recipe_json(&name)?, style)?,
        Command::Bench(settings) => print(&bench::run(&settings)?, style)?,
        Command::Plan { input, options } => print(&context.plan_file(&input, &options.parse()?)?, style)?,
        Command::Convert { input, output, options, overwrite } => {
            let (mut options, start) = (options.parse()?, Instant::now());
            options.overwrite = overwrite;
            progress::catch_signals();
            let report = context.convert_file(&input, &output, &options, &mut ProgressDisplay::new(json))?;
            print(&report, style)?;
            if !json {
                let (size, seconds) =
                    (bytesize::ByteSize(size_on_disk(&output)).display().si(), start.elapsed().as_secs_f64());
                say(format_args!("Wrote {}: {size} in {seconds:.1} s.", output.display()))?;
            }
        }
        Command::Inspect { file, against } => {
            let inspection = loadquant::inspect_file(&file, against.as_deref(), &mut ProgressDisplay::new(json))?;
            print(&inspection, style)?;
            if inspection.has_faults() {
                return Ok(ExitCode::FAILURE);
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Returns the size of a file, or of all the files in a folder. Unlike a report, this includes headers and tokenizers.
fn size_on_disk(path: &Path) -> u64 {
    let entries = WalkDir::new(path).into_iter().filter_map(|entry| entry.ok()?.metadata().ok());
    entries.filter(|entry| entry.is_file()).map(|entry| entry.len()).sum()
}

#[derive(Clone, Copy)]
struct Style {
    json: bool,
    verbose: bool,
}

fn print(answer: &(impl Display + Serialize), style: Style) -> Result<()> {
    if style.json {
        say(serde_json::to_string_pretty(answer).map_err(|cause| Error::new(ErrorKind::Internal, cause))?)
    } else if style.verbose {
        say(format_args!("{answer:#}"))
    } else {
        say(answer)
    }
}

/// Prints a line. A closed pipe, as with `| head`, is not an error.
fn say(text: impl Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(cause) if cause.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Error::new(ErrorKind::Io, format_args!("cannot print the result: {cause}")))
        }
        _ => Ok(()),
    }
}
