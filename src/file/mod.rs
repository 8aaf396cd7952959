//! Safetensors files and shards, and GGUF files, streamed.

mod arrangement;
mod checkpoint;
mod config;
mod convert;
mod destination;
mod draft;
mod folder;
mod gguf;
mod gguf_shapes;
mod incomplete;
mod inspect;
mod model_files;
mod output_lock;
mod shards;
mod sidecars;
mod write;

pub use gguf::{GgufContents, GgufTensor, gguf_contents};
pub use inspect::{Inspection, inspect_file};
pub use model_files::{ModelFiles, model_files};
