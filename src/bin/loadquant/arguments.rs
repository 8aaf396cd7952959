//! The commands and their flags.

use std::path::PathBuf;

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use loadquant::{Error, ErrorKind, Options, Result};
use serde::Serialize;

const EXAMPLES: &str = "\
Examples:
  # Preview a conversion without writing anything
  $ loadquant plan model.safetensors --budget 12GB

  # Quantize a model for ComfyUI, in the best format for this machine's GPU
  $ loadquant convert model.safetensors quantized.safetensors

  # Quantize just enough to fit in 12 GB, for an RTX 40 card
  $ loadquant convert model.safetensors quantized.safetensors --budget 12GB --target sm_89

  # Quantize a Hugging Face model folder for vLLM
  $ loadquant convert model-folder quantized-folder --engine vllm

  # Quantize a GGUF file for llama.cpp, calibrated with an importance matrix
  $ loadquant convert model-bf16.gguf model-Q4_K_M.gguf --format Q4_K_M --profile imatrix.gguf";

const HELP_TEMPLATE: &str = "{about}\n\n{usage-heading} {usage}\n\n{before-help}{all-args}{after-help}";
const LAYERS: &str = "Choosing layers";
const ACCURACY: &str = "Accuracy";
const OUTPUT: &str = "Output format";
const PERFORMANCE: &str = "Conversion speed";

/// Quantizes model weights for ComfyUI, PyTorch, vLLM, llama.cpp and other engines.
#[derive(Parser)]
#[command(version, before_help = EXAMPLES, help_template = HELP_TEMPLATE)]
#[command(after_help = "Exit status: 0 on success, 1 on failure, 2 on invalid usage.")]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Print the result as JSON
    #[arg(long, global = true, display_order = 100)]
    pub json: bool,
    /// Also list what happens to each layer, and why
    #[arg(short, long, global = true, display_order = 100)]
    pub verbose: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Quantize a small built-in model in memory (no download needed)
    Demo,
    /// List this machine's GPUs and the formats that each supports natively
    Probe,
    /// Show what would be converted and why, without reading the weights
    Plan {
        /// A safetensors or GGUF file, a shard index, or a folder of shards
        #[arg(value_parser = path())]
        input: PathBuf,
        #[command(flatten)]
        options: PlanOptions,
    },
    /// Quantize or dequantize a model on disk, using little memory
    #[command(before_help = EXAMPLES, help_template = HELP_TEMPLATE)]
    Convert {
        /// A safetensors or GGUF file, a shard index, or a folder of shards
        #[arg(value_parser = path())]
        input: PathBuf,
        /// A .safetensors file, a .gguf file, or a folder for transformers, vLLM and SGLang
        #[arg(value_parser = path())]
        output: PathBuf,
        /// Replace the output if it exists
        #[arg(long, display_order = 99)]
        overwrite: bool,
        #[command(flatten)]
        options: PlanOptions,
    },
    /// List a model's formats and dtypes, and check that it will load correctly (exits with 1 if not)
    Inspect {
        /// A safetensors or GGUF file, a shard index, or a folder of shards
        #[arg(value_parser = path())]
        file: PathBuf,
        /// The original model, for measuring each layer's quantization error
        #[arg(long, value_name = "SOURCE", value_parser = path())]
        against: Option<PathBuf>,
    },
    /// List the built-in recipes, or print one as JSON to start your own
    Recipes {
        /// The recipe to print
        name: Option<String>,
    },
    /// List the formats, with their size and quality
    Formats,
    /// Measure how fast each format is encoded, compared with memcpy
    Bench(crate::bench::Settings),
}

// The values are passed to the library as text, so that they mean the same here as in Python and C.
#[derive(Args, Serialize)]
pub struct PlanOptions {
    /// The program that will load the result: comfyui (or a release, such as comfyui-0.38), pytorch, transformers,
    /// vllm, sglang, llama.cpp, stable-diffusion.cpp or comfyui-gguf [default: guessed from the input and the output]
    #[arg(long)]
    engine: Option<String>,
    /// Quantize just enough to fit: a size such as 12GB, a share of the original such as 40%, gpu for this machine's
    /// GPU, or the size of a GGUF mix such as Q4_K_M
    #[arg(long, value_name = "SIZE")]
    budget: Option<String>,
    /// The format to write, such as fp8, int8-convrot, nvfp4, w4a8, w4a16, q8_0 or Q4_K_M; bf16, f16 or f32
    /// dequantizes.
    /// `loadquant formats` lists them all [default: the best for the target GPU; q8_0 for a .gguf file]
    #[arg(long)]
    format: Option<String>,
    /// Calibration data that improves accuracy: a loadquant profile of the model's activations, or a llama.cpp imatrix
    #[arg(long, value_name = "FILE", value_parser = path())]
    profile: Option<PathBuf>,
    /// The GPU that will run the model: sm_86 for RTX 30, sm_89 for RTX 40, sm_120 for RTX 50, or none. Run
    /// `loadquant probe` on a machine to see its value [default: this machine's GPU]
    #[arg(long, value_name = "GPU")]
    target: Option<String>,

    /// The rules that select layers: a name from `loadquant recipes`, or a JSON file [default: detected from the model]
    #[arg(long, value_parser = path(), help_heading = LAYERS)]
    recipe: Option<PathBuf>,
    /// Of the recipe's layers, quantize only those that match (can be repeated)
    #[arg(long, value_name = "GLOB", help_heading = LAYERS)]
    include: Vec<String>,
    /// Do not quantize the layers that match (can be repeated)
    #[arg(long, value_name = "GLOB", help_heading = LAYERS)]
    exclude: Vec<String>,
    /// Do not quantize the first N blocks
    #[arg(long, value_name = "N", help_heading = LAYERS)]
    keep_first: Option<usize>,
    /// Do not quantize the last N blocks
    #[arg(long, value_name = "N", help_heading = LAYERS)]
    keep_last: Option<usize>,
    /// Also convert layers that are already quantized
    #[arg(long, help_heading = LAYERS)]
    requantize: bool,

    /// How scales are chosen below 8 bits: search (more accurate) or absmax (faster) [default: search]
    #[arg(long, help_heading = ACCURACY)]
    scales: Option<String>,
    /// Make a serving engine quantize the activations of nvfp4 layers to 4 bits too (needs --profile)
    #[arg(long, help_heading = ACCURACY)]
    quantize_activations: bool,
    /// Smooth ComfyUI's nvfp4 layers, which makes them more accurate (needs --profile). LoRAs then work only behind
    /// loadquant's loaders. --smooth=false turns smoothing off for the pytorch engine
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    #[arg(help_heading = ACCURACY)]
    smooth: Option<bool>,
    /// The rank of svdquant's 16-bit branch, from 1 to 256. A higher one is more accurate and larger [default: 32]
    #[arg(long, value_name = "N", help_heading = ACCURACY)]
    rank: Option<String>,
    /// Quantize a layer even if its error is too large, and accept a file that looks like an unfinished download
    #[arg(long, help_heading = ACCURACY)]
    allow_inaccurate: bool,

    /// How tensors are named and packed: comfy, comfy-legacy, compressed-tensors, modelopt, gpt-oss or ggml [default:
    /// the engine's]
    #[arg(long, help_heading = OUTPUT)]
    dialect: Option<String>,
    /// The formats that your software has fast kernels for, if it supports fewer than the target GPU does
    #[arg(long, value_name = "FORMATS", value_delimiter = ',', help_heading = OUTPUT)]
    native: Option<Vec<String>>,
    /// All the formats that your loader can load [default: the engine's]
    #[arg(long, value_name = "FORMATS", value_delimiter = ',', help_heading = OUTPUT)]
    loadable: Option<Vec<String>>,
    /// The model_type from config.json, for transformers, vLLM and SGLang [default: read from the input folder]
    #[arg(long, value_name = "TYPE", help_heading = OUTPUT)]
    model_type: Option<String>,
    /// The folder with the files that the recipe embeds, such as a tokenizer [default: the input's folder]
    #[arg(long, value_parser = path(), help_heading = OUTPUT)]
    folder: Option<PathBuf>,

    /// Where the conversion runs: auto, cpu or cuda. The result is the same on each [default: auto]
    #[arg(long, help_heading = PERFORMANCE)]
    backend: Option<String>,
    /// The number of CPU threads [default: all cores]
    #[arg(long, value_name = "N", help_heading = PERFORMANCE)]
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
