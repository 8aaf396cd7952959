//! Safetensors files and shards, streamed.

mod arrangement;
mod belongings;
mod checkpoint;
mod config;
mod convert;
mod destination;
mod draft;
mod folder;
mod inspect;
mod model_files;
mod shards;
mod write;

pub use inspect::{Inspection, inspect_file};
pub use model_files::{ModelFiles, model_files};
