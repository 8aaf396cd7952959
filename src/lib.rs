//! Quantizes a model's state dict in place while it loads.
//!
//! ```
//! use loadquant::{Context, Dtype, Options, Table, Tensor, TensorInfo};
//!
//! let weight = vec![0; 64 * 64 * 2];
//! let mut table = Table::new();
//! table.insert(Tensor::new(TensorInfo::new("fc.weight", Dtype::BF16, [64, 64])?, &weight)?)?;
//!
//! let options = Options::from_json(r#"{"recipe": "all-linear", "format": "mxfp8", "target": "sm_120"}"#)?;
//! let report = Context::new().quantize(&mut table, &options, &mut ())?;
//! assert_eq!(report.converted, 1);
//! assert!(table.get("fc.weight_scale").is_some());
//! # Ok::<(), loadquant::Error>(())
//! ```

#![deny(unsafe_code)]

#[cfg(not(all(any(target_arch = "x86_64", target_arch = "aarch64"), target_endian = "little")))]
compile_error!("loadquant runs on x86-64 and little-endian AArch64");

// `tests/layers.rs` has the order in which these may import each other.
mod consumer;
#[allow(unsafe_code)]
mod cpu;
#[allow(unsafe_code)]
mod cuda;
mod dialect;
mod error;
#[allow(unsafe_code)]
pub mod ffi;
mod file;
#[allow(unsafe_code)]
mod float_mode;
mod format;
mod gguf;
mod gpu;
mod lock;
mod matrix;
#[allow(unsafe_code)]
mod memory;
mod message;
mod model_file;
mod options;
mod plan;
mod profile;
#[allow(unsafe_code)]
mod read_ahead;
mod recipe;
mod report;
mod run;
mod safetensors_header;
mod survey;
mod table;
mod text;

pub use cpu::cpu_kernels;
pub use cuda::probe;
pub use dialect::Dialect;
pub use error::{Error, ErrorKind, Result, printable};
pub use file::{GgufContents, GgufTensor, Inspection, ModelFiles, gguf_contents, inspect_file, model_files};
pub use format::Format;
pub use gpu::{Gpu, Probe, Sm};
pub use memory::{Device, Stream};
pub use message::Code;
pub use options::{Backend, Budget, Measurement, Options, Scales, Target};
pub use plan::{Plan, Step};
pub use recipe::{RecipeJson, RecipeList, recipe_json, recipes};
pub use report::{KeptQuantized, LayerReport, LeftOut, MeasuredError, OutputError, ProfileUse, Report, Speed, Work};
pub use run::{AmaxScope, Context, Encoder, Hooks, PARTS, Progress};
pub use safetensors::Dtype;
pub use table::{Metadata, Table, Tensor, TensorInfo};
