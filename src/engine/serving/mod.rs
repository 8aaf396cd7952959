//! transformers, vLLM and SGLang, which load a folder with a `quantization_config`.

mod config;
mod loaders;
mod summary;
pub(super) mod transformers;

use super::interface::{Engine, Purpose, Speed, Summary};
use super::layer::{Conversion, Decision, Layer, Selection, Weight, quantizations};
use super::reason::Reason;
use super::request::{Output, Request};
use crate::format::{Element, Format, TILE};
use crate::model::dialect::{self, Cut, Dialect, Entries, UnsupportedShape};
use crate::options::EngineName;
use crate::support::error::{Result, bail, error};
use crate::support::message::{Code, Message};
use loaders::{Loader, Served};
pub(super) use summary::first_transposed_layer;
use transformers::Renames;

/// The formats that `auto` may choose. Per-tensor and block FP8 are omitted because `fp8-channel` is at least as
/// accurate and loads wherever they do.
pub(super) const FORMATS: &[Format] =
    &[Format::Mxfp8, Format::Fp8Channel, Format::Int8, Format::Nvfp4, Format::W4a16, Format::Mxfp4];

/// The `model_type` that has a dialect of its own.
pub(super) const GPT_OSS: &str = "gpt_oss";

pub(super) struct Serving<'a> {
    request: &'a Request<'a>,
    /// The requested engine, or else all engines that read the dialect.
    loaders: Vec<Loader>,
}

impl<'a> Serving<'a> {
    pub fn new(request: &'a Request<'a>) -> Self {
        let is_wanted = |loader: &Loader| request.named_engine.is_none_or(|named| named == loader.engine());
        Self { request, loaders: Loader::all(request.dialect).filter(is_wanted).collect() }
    }

    fn is_for_transformers(&self) -> bool {
        self.loaders.iter().any(|loader| matches!(loader, Loader::Transformers))
    }

    /// Returns how the stacked experts `key` are encoded, if all the target engines load them quantized.
    fn cut(&self, key: &str) -> Option<Cut> {
        let (Request { table, named_engine, .. }, model_type) = (self.request, self.request.model_type?);
        let is_for_server = matches!(named_engine, Some(EngineName::Vllm | EngineName::Sglang));
        let is_split = transformers::loads_experts_one_by_one(model_type)
            || (is_for_server && transformers::loads_only_float_stacks(model_type));
        match self.request.dialect {
            Dialect::GptOss => Cut::restacked(table, table.info(key)?),
            _ => Cut::of(table, table.info(key)?).filter(|_| is_split),
        }
    }

    /// Returns a tensor of saved modules that is not stored as in the model's published checkpoint.
    fn rearranged_by_transformers(&self) -> Option<&str> {
        let (request, renames) = (self.request, self.request.model_type.and_then(Renames::of));
        let is_stack = |key: &str| dialect::expert_stack_of(key).is_some() && !dialect::is_one_expert(key);
        // GPT-NeoX's checkpoints call the head `embed_out`. The table of renames covers only the layers in blocks.
        let is_renamed_head = |key: &str| request.model_type == Some("gpt_neox") && key == "lm_head.weight";
        let is_changed = |key: &&str| {
            is_renamed_head(key) || is_stack(&request.survey.model_key(key)) || renames.is_some_and(|it| it.makes(key))
        };
        request.table.names().filter(|_| request.route.is_saved_modules).find(is_changed)
    }

    /// Whether the engines load the model if only some of `layers` get `format`.
    fn loads_partly<'l>(&self, layers: impl Iterator<Item = Conversion<'l>>, format: Format) -> bool {
        let (mut has_experts, mut has_stacked_experts) = (false, false);
        for layer in layers.filter(|layer| !layer.selection.source.is_stacked || layer.selection.cut.is_some()) {
            has_experts |= dialect::expert_stack_of(layer.weight.key).is_some();
            has_stacked_experts |= layer.selection.cut.is_some();
        }
        let model = Served {
            has_quantized_experts: has_stacked_experts,
            has_float_experts: has_experts,
            has_stacked_float_experts: has_stacked_experts,
            ..Served::of(self.request, [].into_iter())
        };
        !has_experts || model.is_loaded_by(&self.loaders, format)
    }

    /// Says how to quantize the experts, if other options would.
    fn advice_on_experts(&self, decisions: &[Decision]) -> Option<Message> {
        let is_skipped = |layer: &Decision| {
            matches!(layer.reason.cause(), Reason::UnsupportedShape(_, UnsupportedShape::StackedExperts))
        };
        let text = match self.request.model_type.filter(|_| decisions.iter().any(is_skipped))? {
            GPT_OSS => "To quantize gpt-oss's experts instead of its attention, use mxfp4 in the gpt-oss dialect.",
            name if transformers::loads_only_float_stacks(name) => {
                "transformers cannot load this model's experts quantized. To quantize them, set the engine to vllm \
                 or sglang."
            }
            _ => return None,
        };
        Some(Code::UnsupportedShape.message(text))
    }
}

/// Returns the one of `formats` that stores some of the quantized `layers` exactly, and is narrower than none of them.
fn saved_format(layers: &[Layer], formats: &[Format]) -> Option<Format> {
    formats.iter().copied().find(|&format| {
        let quantized = layers.iter().filter(|layer| !layer.weight.state.is_plain());
        let mut all = quantized.filter_map(|layer| {
            Some(Conversion { weight: &layer.weight, selection: layer.selection.as_ref().ok()?, format })
        });
        all.clone().any(Conversion::is_exact)
            && all.all(|it| it.selection.source.packing.scheme.bits() <= format.bits())
    })
}

impl Engine for Serving<'_> {
    fn names(&self) -> Vec<EngineName> {
        self.loaders.iter().map(|loader| loader.engine()).collect()
    }

    fn check_input(&self) -> Result<()> {
        let (recipe, dialect) = (&self.request.model.recipe, self.request.dialect);
        if !self.request.dequantizes() && recipe.formats_of_rules().next().is_some() {
            bail!(
                Unsupported,
                "recipe {} sets formats for individual layers, which the {dialect} dialect does not support. \
                 Use one format, or a budget",
                recipe.name
            );
        }
        if dialect == Dialect::GptOss && self.request.model_type != Some(GPT_OSS) {
            bail!(Unsupported, "the {dialect} dialect is only for the model_type {GPT_OSS}. Remove the dialect option");
        }
        let is_for_server = !self.request.dequantizes() && self.request.named_engine != Some(EngineName::Transformers);
        if let Some(key) = is_for_server.then(|| self.rearranged_by_transformers()).flatten() {
            let cause = "transformers stacked or renamed this tensor before it was saved, so vLLM and SGLang may not \
                         find it. Convert the original model, or set the engine to transformers";
            return Err(error!(Unsupported, "{cause}").in_tensor(key));
        }
        let is_refused = !self.request.dequantizes() && !self.request.obeys_recipe();
        if let Some(cause) = is_refused.then(|| summary::transposition(self.request)).flatten() {
            bail!(
                Unsupported,
                "no engine would load the result: {cause}. To convert anyway for another loader, set a recipe such \
                 as serving"
            );
        }
        Ok(())
    }

    fn select(&self, weight: &Weight, selection: &mut Selection) -> Result<(), Reason<'static>> {
        let request = self.request;
        let may_be_rebuilt = request.dialect == Dialect::CompressedTensors && !request.obeys_recipe();
        if may_be_rebuilt && request.model_type.and_then(Renames::of).is_some_and(|it| it.rebuilds(&weight.new_key)) {
            return Err(Reason::RebuiltOnLoad);
        }
        if selection.source.is_stacked && weight.state.is_plain() {
            selection.cut = self.cut(weight.key).map(Box::new);
        }
        if request.dialect == Dialect::GptOss && selection.cut.is_none() {
            return Err(Reason::Held("engines load gpt-oss's MXFP4 experts only if its other layers are unquantized"));
        }
        Ok(())
    }

    fn formats(&self, layers: &[Layer]) -> Vec<Format> {
        let is_convertible =
            |layer: &Layer| layer.selection.as_ref().is_ok_and(|it| !it.source.is_stacked || it.cut.is_some());
        let model =
            Served::of(self.request, layers.iter().map(|layer| (&*layer.weight.new_key, is_convertible(layer))));
        // Ignore excluded layers and the GPU's age here. The summary reports those problems, whatever the format.
        let model = Served { mixed_group: None, quantized: Vec::new(), sm: None, ..model };
        let mut formats = self.request.allowed(FORMATS);
        // On most GPUs, vLLM and SGLang have no 8-bit ModelOpt format in common, so only the first loader decides.
        let deciding = if self.request.dialect == Dialect::Modelopt { &self.loaders[..1] } else { &self.loaders };
        formats.retain(|&format| model.is_loaded_by(deciding, format));
        if let Some(format) = saved_format(layers, &formats).filter(|_| self.request.prefers_saved_formats()) {
            return vec![format];
        }
        // MXFP8 is worth having only where it is native.
        formats.retain(|&it| it != Format::Mxfp8 || self.request.machine.is_native(it) || self.request.lists(it));
        formats
    }

    fn loads(&self, format: Format) -> bool {
        Served { sm: None, ..Served::of(self.request, std::iter::empty()) }.is_loaded_by(&self.loaders, format)
    }

    fn purpose(&self) -> Purpose {
        Purpose::SpeedOrSize
    }

    fn mixes_formats(&self) -> bool {
        false
    }

    fn mixes_bit_widths(&self, decisions: &[Decision], formats: &[Format]) -> bool {
        self.request.dialect == Dialect::CompressedTensors
            && self.loads_partly(decisions.iter().filter_map(|layer| layer.to(formats[0])), formats[0])
            && config::can_keep_source(self.request, formats)
    }

    fn format_group(&self, key: &str) -> Option<String> {
        match dialect::expert_stack_of(key) {
            // transformers decodes the experts of all blocks in one format.
            Some(_) if self.is_for_transformers() => Some("experts".to_owned()),
            Some(stack) => Some(stack.to_owned()),
            None => dialect::scale_group(key),
        }
    }

    fn loads_partly_quantized(&self, decisions: &[Decision], format: Format) -> bool {
        self.loads_partly(quantizations(decisions), format)
    }

    fn check_tensors(&self, layer: Conversion, entries: &Entries) -> Result<(), Reason<'static>> {
        // A tile cannot hold rows of two fused layers, so the servers refuse a partial tile anywhere but at the end.
        let height = entries.packing.rows;
        let is_for_server = self.loaders.iter().any(|loader| matches!(loader, Loader::Server(_)));
        let straddles = || !height.is_multiple_of(TILE) && dialect::is_followed_when_fused(&layer.weight.new_key);
        if layer.format == Format::Fp8Block && is_for_server && straddles() {
            return Err(Reason::UnsupportedShape(layer.format, UnsupportedShape::Height { height, multiple: TILE }));
        }
        Ok(())
    }

    fn fused_group(&self, key: &str) -> Option<String> {
        dialect::fused_group(key).filter(|_| !self.request.dequantizes())
    }

    fn scale_group(&self, layer: Conversion) -> Option<String> {
        layer.format.traits().family.has_tensor_scale().then(|| dialect::scale_group(&layer.weight.new_key))?
    }

    fn summary(&self, decisions: &[Decision]) -> Result<Summary> {
        let request = self.request;
        let layouts = config::served_layouts(request, decisions);
        if layouts.is_empty() {
            return Ok(Summary::default());
        }
        if quantizations(decisions).next().is_none() {
            return Ok(Summary { config: Some(config::config(request, decisions, &layouts)?), ..Summary::default() });
        }
        config::check_source(request, decisions, &layouts)?;
        config::check_scales(request, decisions)?;
        let config = config::config(request, decisions, &layouts)?;
        let formats: Vec<_> = layouts.iter().map(|layout| layout.format).collect();
        let mut summary = summary::of(request, &self.loaders, decisions, &formats)?;
        let is_bf16_only = |format: &&Format| matches!(format, Format::Nvfp4 | Format::Mxfp4 | Format::Mxfp8);
        let is_other_float = |layer: Conversion| {
            layer.weight.state.is_plain() && layer.selection.source.packing.scheme.element != Element::Bf16
        };
        let is_affected = request.dialect == Dialect::CompressedTensors && self.is_for_transformers();
        if let Some(format) =
            formats.iter().find(is_bf16_only).filter(|_| is_affected && quantizations(decisions).any(is_other_float))
        {
            summary.dtype = Some("bfloat16");
            let text = format!("transformers runs {format} only in bfloat16, so that is now the model's dtype.");
            summary.notes.push(Code::Engines.message(text));
        }
        let quantizes_activations =
            |format| request.dialect.quantizes_activations(format, request.needs_input_scale(format));
        for format in formats.into_iter().filter(|&format| !quantizes_activations(format)) {
            let text = format!("Activations are not quantized, so {format} only saves memory.");
            summary.notes.push(Code::WeightOnly.message(text));
        }
        summary.notes.extend(self.advice_on_experts(decisions));
        if request.route.output == Some(Output::Safetensors) {
            summary.warnings.push(Code::ConfigNotWritten.message(
                "No engine can load this file on its own, because config.json also needs a quantization_config. Use \
                 a folder as the output to get both, or copy \"config\" from the JSON report.",
            ));
        }
        let speed = Speed::of(decisions, |it| quantizes_activations(it.format) && request.machine.is_native(it.format));
        Ok(Summary { speed, config: Some(config), ..summary })
    }
}
