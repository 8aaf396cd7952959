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
mod mapped;
mod model_files;
mod output_layout;
mod output_lock;
mod saved_modules;
mod shards;
mod sidecars;
mod temp_output;
mod write;

pub(crate) use checkpoint::Surroundings;
pub use gguf::{GgufContents, GgufPart, GgufParts, GgufTensor, gguf_contents, gguf_parts};
pub use inspect::{Inspection, inspect_file};
pub(crate) use mapped::map_model;
pub use model_files::{ModelFiles, model_files};
