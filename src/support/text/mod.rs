//! Text that people write or read.

mod json;
mod keys;
mod names;
mod phrases;

pub(crate) use {json::*, keys::*, names::*, phrases::*};
