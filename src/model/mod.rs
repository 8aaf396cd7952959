//! What is known about a model: how its layers are stored, which family it belongs to, and its calibration data.

pub(crate) mod dialect;
pub(crate) mod profile;
pub(crate) mod recipe;
pub(crate) mod survey;
