//! Utilities that know nothing about quantization: errors, messages, text, memory and locks.

pub(crate) mod error;
#[allow(unsafe_code)]
pub(crate) mod float_mode;
pub(crate) mod lock;
#[allow(unsafe_code)]
pub(crate) mod memory;
pub(crate) mod message;
#[allow(unsafe_code)]
pub(crate) mod read_ahead;
pub(crate) mod shared_file;
pub(crate) mod text;
