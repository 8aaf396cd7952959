//! Facts about the programs that load our output: what they load, and what they multiply natively.

mod comfyui;
mod engines;
pub(crate) mod gguf;
mod kernels;
mod releases;
pub(crate) mod transformers;

pub(crate) use comfyui::{
    Loading, Models, ShapeRead, comfyui_loads, comfyui_version, has_diffusers_names, refuse_diffusers_names,
};
pub(crate) use engines::{Engine, Obstacle, Served};
pub(crate) use kernels::{KernelNeed, has_kernel, unmet_need};
pub(crate) use releases::{Release, too_new};
