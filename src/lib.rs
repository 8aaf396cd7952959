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
mod format;
#[allow(unsafe_code)]
mod memory;
mod options;
mod plan;
mod probe;
mod recipe;
mod report;
mod run;
mod survey;
mod table;
mod text;

use std::sync::{Mutex, MutexGuard, PoisonError};

use once_cell::sync::OnceCell;

pub use dialect::Dialect;
pub use error::{Error, ErrorKind, Result, printable};
pub use file::{Inspection, inspect_file};
pub use format::Format;
pub use memory::{Device, Stream};
pub use options::{Backend, Budget, Options, Scales, Target};
pub use plan::{Plan, Step};
pub use probe::{Gpu, Probe, Sm, probe};
pub use recipe::{RecipeJson, RecipeList, recipe_json, recipes};
pub use report::{LayerReport, LeftOut, MeasuredError, Report, Speed, Work};
pub use run::{AmaxScope, Hooks, Progress};
pub use safetensors::Dtype;
pub use table::{Metadata, Table, Tensor, TensorInfo};

/// Owns what is costly to make, and makes it when first needed. Threads may share one.
#[derive(Default)]
pub struct Context {
    probe: OnceCell<Probe>,
    gpus: cuda::Gpus,
}

impl Context {
    /// Makes a context. This does not touch the GPU.
    pub fn new() -> Self {
        Self::default()
    }

    /// Decides what to convert, from names, shapes, dtypes and markers. It changes nothing.
    pub fn plan(&self, table: &Table, options: &Options) -> Result<Plan> {
        let peek = |name: &str, start: usize, len: usize| {
            let tensor = table.get(name).ok_or_else(|| error::error!(Internal, "'{name}' is not in the table"))?;
            self.read_small(run::storage::Source::of_tensor(tensor)?.slice(start, len))
        };
        plan::for_memory(table, &peek, options, &|| self.probed())
    }

    fn probed(&self) -> &Probe {
        self.probe.get_or_init(probe)
    }
}

/// The instruction set that the CPU kernels use on this machine.
pub fn cpu_kernels() -> &'static str {
    cpu::Kernels::best().name()
}

/// No lock in this crate guards an invariant that a panic could break.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
