//! The GGUF engines: llama.cpp, stable-diffusion.cpp and ComfyUI-GGUF. A model that comes from a GGUF file already has
//! the names and shapes that its loader expects, and keeps them.

mod llama_cpp;
mod loaders;
mod presets;

use super::comfyui::{self, Models};
use super::interface::{Engine, Purpose, Speed, Summary};
use super::layer::{Decision, Layer, Selection, Weight, quantizations};
use super::reason::Reason;
use super::request::Request;
use crate::container::gguf::ARCHITECTURE;
use crate::format::Format;
use crate::model::recipe::Kind;
use crate::options::{EngineName, Preset};
use crate::support::error::{Result, bail};
use crate::support::message::Code;
use llama_cpp::Role;
pub(crate) use llama_cpp::{has_llama_cpp_names, llama_cpp_names};

/// The formats that `auto` may choose. The second row is for layers whose width the K-quants do not support.
#[rustfmt::skip]
pub(super) const FORMATS: &[Format] = &[
    Format::Q8_0, Format::Q6K, Format::Q5K, Format::Q4K, Format::Q3K, Format::Q2K,
    Format::Q5_1, Format::Q5_0, Format::Iq4Nl,
];

pub(super) struct Gguf<'a> {
    request: &'a Request<'a>,
    /// The models that ComfyUI would detect in the table.
    models: Models,
    has_llama_cpp_names: bool,
}

impl<'a> Gguf<'a> {
    pub fn new(request: &'a Request<'a>) -> Self {
        Self {
            request,
            models: Models::find(&request.survey.names()),
            has_llama_cpp_names: has_llama_cpp_names(request.table),
        }
    }

    /// Whether the output is a new GGUF file that ComfyUI-GGUF must be able to load.
    fn enters_comfyui(&self) -> bool {
        self.request.enters_gguf() && matches!(self.request.named_engine, None | Some(EngineName::ComfyUiGguf))
    }

    fn architecture(&self) -> Option<&'static str> {
        loaders::architecture(&self.models, self.request.table)
    }
}

impl Engine for Gguf<'_> {
    fn names(&self) -> Vec<EngineName> {
        match self.request.named_engine {
            Some(named) => vec![named],
            None if self.has_llama_cpp_names => vec![EngineName::LlamaCpp],
            None if self.request.route.is_in_memory() || self.architecture().is_none() => {
                vec![EngineName::StableDiffusionCpp]
            }
            None => vec![EngineName::ComfyUiGguf, EngineName::StableDiffusionCpp],
        }
    }

    fn check_input(&self) -> Result<()> {
        let request = self.request;
        let mut formats = request.format.into_iter().chain(request.model.recipe.formats_of_rules());
        if !request.route.is_in_memory() && formats.any(|format| format == Format::Nvfp4) {
            bail!(
                Unsupported,
                "nvfp4 in a GGUF file needs a tensor scale that most loaders ignore. Use q4_k, which has the same \
                 size"
            );
        }
        let is_for_llama_cpp = request.named_engine == Some(EngineName::LlamaCpp);
        if is_for_llama_cpp && self.models.diffusion_model().is_some() {
            bail!(
                Unsupported,
                "llama.cpp does not run diffusion models. Set the engine to stable-diffusion.cpp or comfyui-gguf"
            );
        }
        if !request.enters_gguf() || request.obeys_recipe() || self.models.diffusion_model().is_some() {
            return Ok(());
        }
        let is_text = request.model.recipe.kind == Kind::TextEncoder || self.models.has_text_encoder();
        if is_text || is_for_llama_cpp || request.model_type.is_some() {
            bail!(
                Unsupported,
                "loadquant cannot create a language model's GGUF file, which needs different tensor names and a \
                 tokenizer. Create a BF16 file with llama.cpp's convert_hf_to_gguf.py, then convert that file"
            );
        }
        if self.enters_comfyui() && comfyui::has_diffusers_names(&request.survey.names()) {
            bail!(
                Unsupported,
                "ComfyUI-GGUF cannot load a model with diffusers tensor names. Use a file made for ComfyUI, or set \
                 the engine to stable-diffusion.cpp"
            );
        }
        Ok(())
    }

    fn select(&self, weight: &Weight, selection: &mut Selection) -> Result<(), Reason<'static>> {
        selection.kind = llama_cpp::kind(self.request.table, weight.key).unwrap_or(selection.kind);
        Ok(())
    }

    /// No 6-bit type has small blocks. Q5_1 takes 6 bits with its scales, so narrow layers get it instead.
    fn own_formats(&self, key: &str, selection: &Selection, shared: &[Format]) -> Option<Vec<Format>> {
        let request = self.request;
        let has_minimum = selection.rule.is_some_and(|(_, rule)| rule.at_least.is_some())
            && !request.budget_overrides_minimum(key, selection.kind);
        let applies = request.format.is_none() && shared == [Format::Q6K] && !has_minimum;
        applies.then(|| request.allowed(&[Format::Q6K, Format::Q5_1]))
    }

    fn formats(&self, _: &[Layer]) -> Vec<Format> {
        let (request, mut formats) = (self.request, self.request.allowed(FORMATS));
        let is_listed = |format: &Format| request.lists(*format) && !FORMATS.contains(format);
        let listed = request.dialect.formats().iter().copied().filter(is_listed);
        let takes_any = formats.is_empty() && request.route.is_in_memory();
        formats.extend(listed.filter(|format| format.is_ggml() || takes_any));
        if formats.contains(&Format::Q6K) {
            formats.retain(|&format| format != Format::Q5_1);
        }
        formats
    }

    fn purpose(&self) -> Purpose {
        Purpose::Size
    }

    fn fallbacks(&self, format: Format) -> &[Format] {
        match format {
            Format::Q6K => &[Format::Q8_0],
            Format::Q5K => &[Format::Q5_1, Format::Q8_0],
            Format::Q4K => &[Format::Q5_0, Format::Q4_0, Format::Q8_0],
            Format::Iq4Xs | Format::Q3K | Format::Q2K => &[Format::Iq4Nl, Format::Q4_0, Format::Q8_0],
            _ => &[],
        }
    }

    fn formats_in_preset(&self, preset: Preset, key: &str) -> Vec<(Format, f64)> {
        presets::types(preset, self.has_llama_cpp_names.then(|| Role::of(self.request.table, key)))
    }

    fn typical_sensitivity(&self, key: &str, selection: &Selection) -> Option<f64> {
        self.has_llama_cpp_names.then(|| llama_cpp::typical_sensitivity(self.request.table, key, selection))
    }

    fn stored_format(&self, key: &str, shape: &[usize], format: Format) -> Format {
        let is_widened =
            format == Format::Bf16 && self.enters_comfyui() && !loaders::loads_bf16(&self.models, key, shape);
        if is_widened { Format::F32 } else { format }
    }

    fn metadata(&self) -> Option<(&'static str, &'static str)> {
        Some((ARCHITECTURE, self.architecture().filter(|_| self.request.enters_gguf())?))
    }

    fn summary(&self, decisions: &[Decision]) -> Result<Summary> {
        let mut warnings = Vec::new();
        let is_named = self.architecture().is_some() || self.request.model.recipe.metadata.contains_key(ARCHITECTURE);
        if self.enters_comfyui() && !is_named {
            warnings.push(Code::UnknownModel.message(format!(
                "ComfyUI-GGUF does not know this model's architecture and may refuse the file. You can set \
                 {ARCHITECTURE} in a recipe's \"metadata\"."
            )));
        }
        if self.enters_comfyui() && quantizations(decisions).any(|layer| layer.format == Format::Mxfp4) {
            let text = "ComfyUI-GGUF decodes mxfp4 with numpy, which is very slow. Use q4_k, which is faster and more accurate.";
            warnings.push(Code::SlowKernel.message(text));
        }
        Ok(Summary { speed: Speed::of(decisions, |_| false), speed_is_unknown: true, warnings, ..Summary::default() })
    }
}
