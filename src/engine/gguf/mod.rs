//! The GGUF engines: llama.cpp, stable-diffusion.cpp and ComfyUI-GGUF. A model that comes from a GGUF file already has
//! the names and shapes that its loader expects, and keeps them.

mod loaders;

use super::comfyui::{self, Models};
use super::interface::{Engine, Purpose, Speed, Summary};
use super::layer::{Decision, Layer, quantizations};
use super::request::Request;
use crate::container::gguf::ARCHITECTURE;
use crate::format::Format;
use crate::model::recipe::Kind;
use crate::options::EngineName;
use crate::support::error::{Result, bail};
use crate::support::message::Code;
pub(crate) use loaders::{has_llama_cpp_names, llama_cpp_name};

/// The formats that `auto` may choose. Every ggml backend supports them.
pub(super) const FORMATS: &[Format] = &[Format::Q8_0, Format::Q6K, Format::Q5K, Format::Q4K, Format::Q4_0];

pub(super) struct Gguf<'a> {
    request: &'a Request<'a>,
    /// The models that ComfyUI would detect in the table.
    models: Models,
}

impl<'a> Gguf<'a> {
    pub fn new(request: &'a Request<'a>) -> Self {
        Self { request, models: Models::find(&request.survey.names()) }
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
            None if has_llama_cpp_names(self.request.table) => vec![EngineName::LlamaCpp],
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

    fn formats(&self, _: &[Layer]) -> Vec<Format> {
        let (request, usual) = (self.request, self.request.allowed(FORMATS));
        if usual.is_empty() && request.route.is_in_memory() {
            request.allowed(request.dialect.formats())
        } else {
            usual
        }
    }

    fn purpose(&self) -> Purpose {
        Purpose::Size
    }

    fn fallbacks(&self, format: Format) -> &[Format] {
        match format {
            Format::Q4K => &[Format::Q4_0, Format::Q8_0],
            Format::Q5K | Format::Q6K => &[Format::Q8_0],
            _ => &[],
        }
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
