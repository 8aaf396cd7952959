//! The commands and their flags.

use std::path::PathBuf;

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use loadquant::{Error, ErrorKind, Options, Result};
use serde::Serialize;

/// Quantizes a model into the format that your GPU multiplies natively.
#[derive(Parser)]
#[command(version, after_help = "Exit status: 0 done, 1 failed, 2 wrong usage.")]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// Also list what becomes of each layer, and why
    #[arg(short, long, global = true)]
    pub verbose: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Convert a small built-in model in memory, with no download
    Demo,
    /// List the GPUs, and the formats that each multiplies natively
    Probe,
    /// Say what would be converted, and why, from the headers and markers alone
    Plan {
        /// A safetensors or GGUF file, a shard index, or a folder of shards
        #[arg(value_parser = path())]
        input: PathBuf,
        #[command(flatten)]
        options: PlanOptions,
    },
    /// Convert a model on disk, in bounded memory
    Convert {
        /// A safetensors or GGUF file, a shard index, or a folder of shards
        #[arg(value_parser = path())]
        input: PathBuf,
        /// A .safetensors file, a .gguf file, or a folder for transformers, vLLM and SGLang
        #[arg(value_parser = path())]
        output: PathBuf,
        #[command(flatten)]
        options: PlanOptions,
        /// Replace the output if it exists
        #[arg(long)]
        overwrite: bool,
    },
    /// Count formats and dtypes, and name what would load wrongly; exits with 1 on a fault
    Inspect {
        /// A safetensors or GGUF file, a shard index, or a folder of shards
        #[arg(value_parser = path())]
        file: PathBuf,
        /// The model that it was made from, to measure each layer's error
        #[arg(long, value_name = "SOURCE", value_parser = path())]
        against: Option<PathBuf>,
    },
    /// List the built-in recipes, or print one as JSON to start your own
    Recipes {
        /// The recipe to print
        name: Option<String>,
    },
    /// List the formats
    Formats,
    /// Measure each format's speed against memcpy
    Bench(crate::bench::Settings),
}

/// The library reads the values, so that they mean the same everywhere.
#[derive(Args, Serialize)]
pub struct PlanOptions {
    /// What will load the result: comfyui (or a release, such as comfyui-0.38), pytorch, transformers, vllm, sglang,
    /// llama.cpp, stable-diffusion.cpp or comfyui-gguf [default: by the input and the output]
    #[arg(long)]
    engine: Option<String>,
    /// A built-in recipe or a JSON file [default: detect the model]
    #[arg(long, value_parser = path())]
    recipe: Option<PathBuf>,
    /// fp8, fp8-e5m2, mxfp8, nvfp4, int8, int8-convrot, int4-convrot, w6a8, w5a8, w4a8, w3a8;
    /// fp8-channel, fp8-block or mxfp4 in an engine dialect; q8_0, q6_k, q5_k, q4_k or q4_0 for a .gguf file;
    /// bf16, f16 or f32 to dequantize [default: the best for the target; q8_0 for a .gguf file]
    #[arg(long)]
    format: Option<String>,
    /// The GPU that will run the model, such as sm_86 or sm_120 [default: probe this machine]
    #[arg(long)]
    target: Option<String>,
    /// comfy, comfy-legacy, compressed-tensors, modelopt or ggml [default: the engine's]
    #[arg(long)]
    dialect: Option<String>,
    /// search (less error below 8 bits) or absmax (faster) [default: search]
    #[arg(long)]
    scales: Option<String>,
    /// A profile of the model's activations, which guides the rounding and gives fp8 its input scales; or
    /// llama.cpp's imatrix
    #[arg(long, value_name = "FILE", value_parser = path())]
    profile: Option<PathBuf>,
    /// In an engine dialect, with a profile: nvfp4 rounds the activations to 4 bits too
    #[arg(long)]
    quantize_activations: bool,
    /// Where the encoding runs: auto, cpu or cuda. It never changes the result
    #[arg(long)]
    backend: Option<String>,
    /// Also convert layers that are quantized already
    #[arg(long)]
    requantize: bool,
    /// Write a layer even if its format ruins it, and accept a file that looks like an unfinished download
    #[arg(long)]
    allow_inaccurate: bool,
    /// Convert only as far as needed to fit: a size such as 12GB, a share such as 40%, or gpu
    #[arg(long)]
    budget: Option<String>,
    /// Convert only those of the recipe's layers that match; may be repeated
    #[arg(long, value_name = "GLOB")]
    include: Vec<String>,
    /// Leave the layers that match; may be repeated
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
    /// Leave this many blocks at the start
    #[arg(long, value_name = "N")]
    keep_first: Option<usize>,
    /// Leave this many blocks at the end
    #[arg(long, value_name = "N")]
    keep_last: Option<usize>,
    /// The formats that your software multiplies natively, if fewer than the target's
    #[arg(long, value_name = "FORMATS", value_delimiter = ',')]
    native: Option<Vec<String>>,
    /// The only formats that your loader can load [default: the engine's]
    #[arg(long, value_name = "FORMATS", value_delimiter = ',')]
    loadable: Option<Vec<String>>,
    /// The model_type of its config.json, for an engine dialect [default: that of an input folder]
    #[arg(long, value_name = "TYPE")]
    model_type: Option<String>,
    /// Where the files lie that the recipe attaches [default: beside the input]
    #[arg(long, value_parser = path())]
    folder: Option<PathBuf>,
    /// CPU threads [default: all cores]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
}

impl PlanOptions {
    pub fn parse(&self) -> Result<Options> {
        Options::from_json(&serde_json::to_string(self).map_err(|cause| Error::new(ErrorKind::InvalidOptions, cause))?)
    }
}

/// Expands a leading `~`, which a shell leaves alone in quotes, after `=`, and on Windows.
fn path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().map(|path| match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    })
}
