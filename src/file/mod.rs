//! Streaming conversion and inspection of safetensors and GGUF files.

mod checkpoint;
mod config;
mod convert;
mod destination;
mod folder;
mod gguf;
mod gguf_shapes;
mod incomplete;
mod inspect;
mod model_files;
mod output_layout;
mod output_lock;
mod saved_modules;
mod shards;
mod sidecars;
mod temp_output;
mod write;

pub use gguf::{GgufContents, GgufTensor, gguf_contents};
pub use inspect::{Inspection, inspect_file};
pub use model_files::{ModelFiles, model_files};
