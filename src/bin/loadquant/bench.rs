//! Measures each format's encoding speed into preallocated buffers, relative to memcpy in the same run.

use std::fmt;
use std::path::Path;
use std::time::Instant;

use clap::Args;
use comfy_table::{Table as TextTable, presets};
use loadquant::{Context, Dialect, Dtype, Error, ErrorKind, Format, Options, Result, Table, Tensor, TensorInfo};
use serde::Serialize;
use tempfile::TempPath;

use crate::weights;

const ROUNDS: usize = 7;

#[derive(Args)]
pub struct Settings {
    /// The formats to measure [default: all]
    #[arg(long, value_delimiter = ',')]
    formats: Vec<Format>,
    /// CPU threads [default: all cores]
    #[arg(long)]
    threads: Option<std::num::NonZeroUsize>,
    /// Use an eighth of each matrix's rows
    #[arg(long)]
    quick: bool,
    /// Measure calibrated rounding, including the time to load the profile
    #[arg(long, visible_alias = "guided")]
    calibrated: bool,
}

#[derive(Serialize)]
pub struct Results {
    threads: usize,
    cpu: &'static str,
    /// In GB/s, like all rates.
    memcpy: f64,
    formats: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    name: String,
    format: Format,
    scales: &'static str,
    source: String,
    threads: usize,
    rate: f64,
    /// The rate divided by that of memcpy on the same number of threads. The two are measured alternately.
    over_memcpy: f64,
}

pub fn run(settings: &Settings) -> Result<Results> {
    let threads = settings.threads.or(std::thread::available_parallelism().ok()).map_or(1, usize::from);
    let is_chosen = |format: &Format| match settings.formats[..] {
        _ if format.is_float() => false,
        [] => settings.calibrated || !format.needs_profile(),
        _ => settings.formats.contains(format),
    };
    if let Some(format) = settings.formats.iter().find(|format| format.needs_profile() && !settings.calibrated) {
        return Err(Error::new(ErrorKind::InvalidOptions, format!("{format} needs a profile. Add --calibrated")));
    }
    let mut results = Results { threads, cpu: loadquant::cpu_kernels(), memcpy: 0.0, formats: Vec::new() };
    let profile =
        settings.calibrated.then(temporary_profile).transpose().map_err(|cause| Error::new(ErrorKind::Io, cause))?;
    for (dtype, thread_counts) in [(Dtype::BF16, &[threads, 1][..threads.min(2)]), (Dtype::F16, &[threads][..])] {
        let mut model = Model::new(dtype, if settings.quick { 8 } else { 1 })?;
        for &threads in thread_counts {
            for format in Format::all().filter(is_chosen) {
                for scales in ["absmax", "search"].into_iter().take(if format.bits() < 8 { 2 } else { 1 }) {
                    let (rate, memcpy) = model.measure(format, scales, threads, profile.as_deref())?;
                    results.memcpy = results.memcpy.max(memcpy);
                    let name = if format.bits() < 8 { format!("{format}, {scales}") } else { format.to_string() };
                    let name = if settings.calibrated { format!("{name}, calibrated") } else { name };
                    let source = dtype.to_string().to_lowercase();
                    results.formats.push(Row {
                        name,
                        format,
                        scales,
                        source,
                        threads,
                        rate,
                        over_memcpy: rate / memcpy,
                    });
                }
            }
        }
    }
    Ok(results)
}

fn temporary_profile() -> std::io::Result<TempPath> {
    let path = tempfile::NamedTempFile::new()?.into_temp_path();
    std::fs::write(&path, weights::profile().map_err(std::io::Error::other)?)?;
    Ok(path)
}

/// One block's weights, and a buffer that can hold a copy of the largest.
struct Model {
    weights: Vec<(TensorInfo, Vec<u8>)>,
    buffer: Vec<u8>,
}

impl Model {
    fn new(dtype: Dtype, shrink: usize) -> Result<Self> {
        let weight = |(name, rows, width): (&str, usize, usize)| {
            let info = TensorInfo::new(format!("{name}.weight"), dtype, [rows / shrink, width])?;
            Ok((info, weights::random(dtype, rows / shrink * width)))
        };
        let weights = weights::BLOCK.into_iter().map(weight).collect::<Result<Vec<_>>>()?;
        let buffer = vec![1; weights.iter().map(|(_, bytes)| bytes.len()).max().unwrap_or(0)];
        Ok(Self { weights, buffer })
    }

    /// Returns the rates of the format and of memcpy, using the best time for each weight.
    fn measure(&mut self, format: Format, scales: &str, threads: usize, profile: Option<&Path>) -> Result<(f64, f64)> {
        let dialects = [Dialect::Comfy, Dialect::CompressedTensors, Dialect::Ggml];
        let dialect = dialects.into_iter().find(|dialect| dialect.formats().contains(&format));
        let options = serde_json::json!({
            "recipe": "all-linear", "target": "none", "backend": "cpu",
            "format": format, "dialect": dialect, "scales": scales, "threads": threads,
        });
        let (context, mut table) = (Context::new(), Table::new());
        self.weights.iter().try_for_each(|(info, _)| table.insert(Tensor::described(info.clone())))?;
        let mut options = Options::from_json(&options.to_string())?;
        options.profile = profile.map(Path::to_owned);
        let start = Instant::now();
        let plan = context.plan(&table, &options)?;
        // Planning is timed too, because that is when the profile is read and checked.
        let planning = profile.map_or(0.0, |_| start.elapsed().as_secs_f64());

        let mut best = vec![[f64::INFINITY; 2]; self.weights.len()];
        let start = Instant::now();
        // Slow formats get fewer rounds.
        for _ in (0..ROUNDS).take_while(|&round| round < 2 || start.elapsed().as_secs() < 2) {
            for (index, (info, bytes)) in self.weights.iter().enumerate() {
                let mut buffer = self.buffer.as_mut_slice();
                let output = |info: &TensorInfo| {
                    let skip = buffer.as_ptr().align_offset(64);
                    let bytes =
                        buffer.split_off_mut(..skip + info.byte_len()).expect("the result is smaller than its source");
                    Tensor::writable(info.clone(), &mut bytes[skip..])
                };
                let mut outputs = plan.steps()[index].outputs().map(output).collect::<Result<Vec<_>>>()?;
                let start = Instant::now();
                context.run_step(&plan, index, &mut [Tensor::new(info.clone(), bytes)?], &mut outputs, &mut ())?;
                best[index][0] = best[index][0].min(start.elapsed().as_secs_f64());
            }
            for (index, (_, bytes)) in self.weights.iter().enumerate() {
                let start = Instant::now();
                copy(bytes, &mut self.buffer[..bytes.len()], threads);
                best[index][1] = best[index][1].min(start.elapsed().as_secs_f64());
            }
        }
        let (gigabytes, seconds) =
            (table.byte_len() as f64 / 1e9, |which: usize| best.iter().map(|times| times[which]).sum::<f64>());
        Ok((gigabytes / (planning + seconds(0)), gigabytes / seconds(1)))
    }
}

fn copy(from: &[u8], to: &mut [u8], threads: usize) {
    let share = from.len().div_ceil(threads);
    std::thread::scope(|scope| {
        for (from, to) in from.chunks(share).zip(to.chunks_mut(share)) {
            scope.spawn(move || std::hint::black_box(to).copy_from_slice(from));
        }
    });
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = TextTable::new();
        table.load_style(presets::NOTHING).set_header(["format", "source", "threads", "GB/s", "over memcpy"]);
        for Row { name, source, threads, rate, over_memcpy, .. } in &self.formats {
            table.add_row([
                name.clone(),
                source.clone(),
                threads.to_string(),
                format!("{rate:.2}"),
                format!("{over_memcpy:.3}"),
            ]);
        }
        writeln!(
            f,
            "Encoding speed for one MiniMax-H3 block, in GB/s of input, with preallocated outputs and {}.",
            self.cpu
        )?;
        write!(f, "memcpy on {} threads: {:.1} GB/s\n\n{table}", self.threads, self.memcpy)
    }
}
