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
mod container;
mod engine;
#[allow(unsafe_code)]
pub mod ffi;
mod file;
mod format;
mod kernels;
mod model;
mod options;
mod plan;
mod run;
mod support;
mod table;

pub use engine::{FormatTable, Speed, formats};
pub use file::{
    GgufContents, GgufPart, GgufParts, GgufTensor, Inspection, ModelFiles, gguf_contents, gguf_parts, inspect_file,
    model_files,
};
pub use format::{Format, Quality};
pub use kernels::cpu::cpu_kernels;
pub use kernels::cuda::probe;
pub use kernels::gpu::{Gpu, Probe, Sm};
pub use model::dialect::Dialect;
pub use model::recipe::{RecipeJson, RecipeList, recipe_json, recipes};
pub use options::{
    Backend, Budget, EngineName, LayerKind, Measurement, Module, Options, Preset, Release, Scales, Target,
};
pub use plan::report::{
    KeptQuantized, LayerReport, LeftOut, MeasuredError, OutputError, ProfileUse, Report, ReportSummary, Work,
};
pub use plan::{Plan, Step};
pub use run::{AmaxScope, Context, Encoder, Hooks, PARTS, Progress};
pub use safetensors::Dtype;
pub use support::error::{Error, ErrorKind, Result, printable};
pub use support::memory::{Device, Stream};
pub use support::message::Code;
pub use table::{Metadata, Table, Tensor, TensorInfo};
