//! Safetensors files and shards, streamed.

mod checkpoint;
mod convert;
mod destination;
mod folder;
mod header;
mod inspect;
mod shards;

pub use inspect::{Inspection, inspect_file};
