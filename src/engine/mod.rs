//! The programs that load our output. Everything that differs between them is behind the [`Engine`] trait.

mod choice;
pub(crate) mod comfyui;
mod format_table;
pub(crate) mod gguf;
mod interface;
pub(crate) mod kitchen;
mod layer;
mod machine;
mod modules;
mod profile;
mod pytorch;
mod reason;
mod records;
mod request;
mod serving;
pub(crate) mod source;

pub(crate) use choice::{open, request};
pub use format_table::{FormatTable, formats};
pub use interface::Speed;
pub(crate) use interface::{Engine, Purpose, SmoothingSupport, Summary};
pub(crate) use layer::{Conversion, Decision, Layer, Selection, Weight, quantizations};
pub(crate) use profile::check_profile_is_given;
pub(crate) use reason::Reason;
pub(crate) use records::{Changes, Records};
pub(crate) use request::{Output, Request, Route, Source};
