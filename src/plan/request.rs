//! All that is known before any layer is decided. The phases read it, and none changes it.

use super::{History, Medium};
use crate::engine::transformers::Renames;
use crate::engine::{Loading, Models, Release};
use crate::format::{Element, Format};
use crate::kernels::gpu::{Probe, Sm};
use crate::model::dialect::{Dialect, Peek, State};
use crate::model::profile::Matched;
use crate::model::recipe::{self, Kind, Model};
use crate::model::survey::Survey;
use crate::options::{Options, Target};
use crate::support::error::{Result, bail};
use crate::table::Table;

pub(super) struct Request<'a> {
    pub table: &'a Table<'a>,
    pub options: &'a Options,
    pub history: &'a History,
    pub medium: Medium,
    pub survey: Survey<'a>,
    pub model: Model,
    /// What ComfyUI would find in the table; nothing if the result is not for ComfyUI.
    pub comfyui: Models,
    /// The GPU that will run the model.
    pub sm: Option<Sm>,
    /// Why there is none, if the probe found none.
    pub no_gpu_reason: Option<String>,
    pub dialect: Dialect,
    /// What the model's `config.json` calls its architecture.
    pub model_type: Option<&'a str>,
    /// The format that the caller or the recipe has fixed.
    pub format: Option<Format>,
    pub requantize: bool,
    pub profile: Option<Matched>,
}

impl<'a> Request<'a> {
    pub fn new<'p>(
        table: &'a Table,
        peek: Peek,
        options: &'a Options,
        history: &'a History,
        probe: &dyn Fn() -> &'p Probe,
        medium: Medium,
    ) -> Result<Self> {
        let survey = Survey::of(table, peek, options.source_config.as_ref())?;
        let names = survey.names();
        let mut model = recipe::identify(&names, options.recipe.as_deref())?;
        let is_diffusion = model.family.as_ref().is_some_and(|(family, _)| family.kind == Kind::Diffusion);
        // The recipes of text encoders take only what ComfyUI has of such a model, which is no decoder.
        let is_served =
            options.dialect.is_some_and(Dialect::has_config) || (options.is_for_kitchen && model.family.is_some());
        if options.recipe.is_none() && is_served && !is_diffusion {
            model = recipe::identify(&names, Some(recipe::SERVING))?;
        }
        let mut format = options.format.or(model.recipe.format);
        let dequantizes = format.is_some_and(Format::is_float);
        if dequantizes && options.recipe.is_none() {
            // Going back to floats needs no model's rules, and must not trip over them.
            model.recipe = recipe::Recipe::load("all-linear")?;
            model.prefix.clear();
        }
        let of_rules = || model.recipe.layers.iter().filter_map(|rule| rule.format);
        let named = options.dialect.or(model.recipe.dialect);
        let implies_ggml = format.into_iter().chain(of_rules()).find(|format| named.is_none() && format.is_ggmls());
        let dialect = named.or(implies_ggml.map(|_| Dialect::Ggml)).unwrap_or(Dialect::Comfy);
        let writes_gguf = medium != Medium::Memory && dialect == Dialect::Ggml;
        if writes_gguf {
            // Such a file is for any machine.
            format.get_or_insert(Format::Q8_0);
        }
        if dialect.has_config() && !dequantizes && of_rules().next().is_some() {
            bail!(
                Unsupported,
                "recipe {}: its rules have formats, and the {dialect} dialect has one for all layers",
                model.recipe.name
            );
        }
        for format in format.into_iter().chain(of_rules()).filter(|_| !dequantizes) {
            if let Some(ggmls) = implies_ggml.filter(|_| !dialect.formats().contains(&format)) {
                bail!(
                    Unsupported,
                    "the format and the recipe's rules ask for both {ggmls} and {format}. Only ggml's engines load \
                     {ggmls}, and they do not load {format}"
                );
            }
            super::ladder::check_loadable(format, dialect, options)?;
        }
        let needs_no_target = dequantizes || writes_gguf || format.is_some_and(Format::is_ggmls);
        let (sm, no_gpu_reason) = match options.target.or(needs_no_target.then_some(Target::None)) {
            Some(Target::Sm(sm)) => (Some(sm), None),
            Some(Target::None) => (None, None),
            None => (probe().gpus.first().map(|gpu| gpu.sm), probe().reason.clone()),
        };
        let path = options.profile.as_deref().filter(|_| !dequantizes);
        let mut request = Self {
            profile: path.map(|path| super::profiling::open(path, table, peek, &survey, &model.prefix)).transpose()?,
            comfyui: Models::default(),
            requantize: options.requantize || model.recipe.requantize,
            medium,
            model_type: options
                .model_type
                .as_deref()
                .or_else(|| options.source_config.as_ref()?["model_type"].as_str()),
            table,
            options,
            history,
            survey,
            model,
            sm,
            no_gpu_reason,
            dialect,
            format,
        };
        if request.is_for_comfyui() || writes_gguf {
            request.comfyui = Models::find(&request.survey.names());
        }
        // No safetensors loader reads ggml's blocks, so there is nothing else to do with them.
        request.requantize |= request.leaves_gguf();
        Ok(request)
    }

    pub fn dequantizes(&self) -> bool {
        self.format.is_some_and(Format::is_float)
    }

    /// Whether it is quantized for ComfyUI, so that the facts about ComfyUI apply.
    pub fn is_for_comfyui(&self) -> bool {
        self.has_kitchens_kernels() && !self.options.is_for_kitchen
    }

    /// Whether comfy-kitchen multiplies the result, in ComfyUI or outside it.
    pub fn has_kitchens_kernels(&self) -> bool {
        self.dialect.is_comfy() && !self.dequantizes()
    }

    /// What ComfyUI does with the weight `key` once it is quantized. The caller's own check outranks the catalogue.
    pub fn loading(&self, key: &str) -> Loading {
        if self.options.checked { Loading::Quantized } else { self.comfyui.loading(key) }
    }

    /// Whether transformers reads the result, and makes other tensors of the weight `key` as it does.
    pub fn is_rebuilt_on_load(&self, key: &str) -> bool {
        let renames = || self.model_type.and_then(Renames::of);
        self.dialect == Dialect::CompressedTensors && renames().is_some_and(|renames| renames.rebuilds(key))
    }

    /// Whether a layer in `format` cannot be written without a scale for its input.
    pub fn is_calibrated(&self, format: Format) -> bool {
        self.dialect.has_calibrated(format) && (format == Format::Fp8 || self.options.quantize_activations)
    }

    pub fn quantizes_activations(&self, format: Format) -> bool {
        self.dialect.quantizes_activations(format, self.is_calibrated(format))
    }

    /// The format of a marked layer, if the caller has listed what its loader loads and that is not among it.
    pub fn unloadable(&self, state: &State) -> Option<Format> {
        let layer = state.quantized().filter(|_| self.is_for_comfyui() && self.options.loadable.is_some())?;
        let marked = layer.marked_format()?;
        let is_listed = [Some(marked), layer.format()].into_iter().flatten().any(|format| self.options.lists(format));
        (!is_listed).then_some(marked)
    }

    /// The format in which a budget may store a text encoder's token tables.
    pub fn token_table_format(&self) -> Option<Format> {
        let options = self.options;
        // A caller that has fixed a format of another kind may have nothing but that one.
        let may_be_unlisted =
            options.loadable.is_none() && self.format.is_none_or(|format| format.traits().element == Element::I8);
        let is_loaded = options.comfyui.is_none_or(Release::loads_int8_tables);
        let works = |&format: &Format| (may_be_unlisted || options.lists(format)) && !self.has_failed(format);
        let format = [Format::Int8Convrot, Format::Int8].into_iter().find(works);
        format.filter(|_| options.budget.is_some() && self.dialect == Dialect::Comfy && is_loaded)
    }

    /// A key without the model's prefix, if it has it.
    pub fn relative<'k>(&self, key: &'k str) -> Option<&'k str> {
        key.strip_prefix(self.model.prefix.as_str())
    }

    /// Whether the caller's software has kernels for `format`.
    pub fn software_allows(&self, format: Format) -> bool {
        if self.options.measured.is_some() {
            return self.is_native(format);
        }
        // Naming a family, such as int8, allows its variants too: those that end in the same product.
        let is_rotated_int8 = format.traits().element == Element::I8 && format.traits().rotated;
        let allows = |&named: &Format| {
            named == format || (is_rotated_int8 && matches!(named, Format::Int8 | Format::Int8Convrot))
        };
        self.options.native.as_ref().is_none_or(|native| native.iter().any(allows))
    }

    pub fn is_native(&self, format: Format) -> bool {
        match &self.options.measured {
            Some(measured) => measured.get(&format).is_some_and(|result| result.is_faster()),
            None => self.software_allows(format) && self.sm.is_some_and(|sm| sm.is_native(format)),
        }
    }

    /// Whether the caller has measured its formats, and this is not among those that work.
    pub fn has_failed(&self, format: Format) -> bool {
        self.options.measured.as_ref().is_some_and(|measured| !measured.contains_key(&format))
    }

    /// Whether `auto` has to avoid FP8 with no input scale, in which ComfyUI clips the activations. A user's list of
    /// formats is obeyed, and the legacy dialect has no other format.
    pub fn avoids_clipping(&self) -> bool {
        self.is_for_comfyui()
            && self.dialect == Dialect::Comfy
            && !self.gains_memory_only()
            && !self.model.recipe.has_users_formats()
    }

    /// Whether the recipe is for a model whose weights are decoded for each multiplication on any GPU.
    pub fn gains_memory_only(&self) -> bool {
        self.model.recipe.kind == Kind::TextEncoder && self.dialect.is_comfy() && !self.options.is_for_kitchen
    }
}
