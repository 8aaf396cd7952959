//! What a GGUF file adds to a plan. A model that comes from one is in its loader's form already, and keeps that.

use super::Medium;
use super::decision::{Decision, quantizations};
use super::request::Request;
use crate::container::gguf::ARCHITECTURE;
use crate::engine::{self as consumer, gguf};
use crate::format::Format;
use crate::model::dialect::{Dialect, State, sibling};
use crate::model::recipe::Kind;
use crate::support::error::{Result, bail, error};
use crate::support::message::{Code, Message};

impl Request<'_> {
    pub fn writes_gguf(&self) -> bool {
        self.medium != Medium::Memory && self.dialect == Dialect::Ggml
    }

    /// Whether a model becomes a GGUF file for the first time.
    pub fn enters_gguf(&self) -> bool {
        self.medium == Medium::Safetensors && self.dialect == Dialect::Ggml
    }

    pub fn leaves_gguf(&self) -> bool {
        self.medium == Medium::Gguf && self.dialect != Dialect::Ggml
    }

    /// The type in which a tensor is stored that would otherwise be in `format`.
    pub fn stored_format(&self, key: &str, shape: &[usize], format: Format) -> Format {
        let is_widened = format == Format::Bf16 && self.enters_gguf() && !gguf::loads_bf16(&self.comfyui, key, shape);
        if is_widened { Format::F32 } else { format }
    }

    /// Whether the result's consumer reads a weight in `state` as before, once other layers are written in `format`.
    pub fn can_hold(&self, state: &State, format: Option<Format>) -> bool {
        match (self.enters_gguf(), self.leaves_gguf()) {
            (true, _) => state.is_plain() || state.is_recorded_ggml(),
            (_, true) => !state.is_recorded_ggml(),
            _ => self.writes_gguf() || self.dialect.can_hold(state, format),
        }
    }

    /// The metadata that a new GGUF file needs.
    pub fn gguf_metadata(&self) -> Option<(&'static str, &'static str)> {
        Some((ARCHITECTURE, gguf::architecture(&self.comfyui, self.table).filter(|_| self.enters_gguf())?))
    }
}

pub(super) fn check_input(request: &Request) -> Result<()> {
    let rules = request.model.recipe.layers.iter().filter_map(|rule| rule.format);
    if request.writes_gguf() && request.format.into_iter().chain(rules).any(|format| format == Format::Nvfp4) {
        bail!(
            Unsupported,
            "in a GGUF file, nvfp4 needs a tensor scale that most loaders ignore; choose q4_k, which has the same size"
        );
    }
    if request.leaves_gguf() && !request.dequantizes() && gguf::has_llama_cpp_names(request.table) {
        bail!(
            Unsupported,
            "this model has llama.cpp's names and its order of rows, which no {} loader reads; write a .gguf file, or \
             convert the model's safetensors release",
            request.dialect
        );
    }
    if request.dialect != Dialect::Ggml {
        refuse_scales_beside_blocks(request)?;
    }
    // A recipe that is named is obeyed, under a warning.
    if !request.enters_gguf() || request.options.recipe.is_some() || request.comfyui.diffusion_model().is_some() {
        return Ok(());
    }
    let is_text = request.model.recipe.kind == Kind::TextEncoder || request.comfyui.has_text_encoder();
    if is_text || request.model_type.is_some() {
        bail!(
            Unsupported,
            "loadquant does not build a language model's GGUF file, which needs other names and its tokenizer. Make one \
             in BF16 with llama.cpp's convert_hf_to_gguf.py, and convert that"
        );
    }
    if consumer::has_diffusers_names(&request.survey.names()) {
        bail!(
            Unsupported,
            "this model has diffusers' names, under which ComfyUI-GGUF cannot load it. Use a file with ComfyUI's own \
             names; or, for stable-diffusion.cpp alone, name a recipe, such as generic"
        );
    }
    Ok(())
}

/// ggml's engines multiply by such a scale, and the loaders of a decoded weight would not.
fn refuse_scales_beside_blocks(request: &Request) -> Result<()> {
    let is_blocks = |key: &&str| request.survey.state(key).is_recorded_ggml();
    for key in request.table.names().filter(is_blocks) {
        let is_loose = |scale: &String| request.table.get(scale).is_some() && !request.survey.owns(key, scale);
        if let Some(scale) =
            ["weight_scale", "scale_weight", "scale"].map(|name| sibling(key, name)).into_iter().find(is_loose)
        {
            let cause = format!("'{scale}' stands beside its blocks, and nothing says how it applies");
            return Err(error!(Unsupported, "{cause}; write a .gguf file, which keeps it").in_tensor(key));
        }
    }
    Ok(())
}

pub(super) fn warnings(request: &Request, decisions: &[Decision]) -> Vec<Message> {
    let mut warnings = Vec::new();
    let is_named = request.gguf_metadata().is_some() || request.model.recipe.metadata.contains_key(ARCHITECTURE);
    if request.enters_gguf() && !is_named {
        warnings.push(Code::UnknownModel.message(format!(
            "ComfyUI-GGUF has no architecture for this model, and may refuse the file. A recipe's \"metadata\" can set \
             {ARCHITECTURE}"
        )));
    }
    if request.enters_gguf() && quantizations(decisions).any(|layer| layer.format == Format::Mxfp4) {
        warnings.push(
            Code::SlowKernel
                .message("ComfyUI-GGUF decodes mxfp4 with numpy, which is very slow; q4_k is fast, and more accurate"),
        );
    }
    warnings
}
