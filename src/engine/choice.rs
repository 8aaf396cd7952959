//! Chooses the engine, the dialect and the recipe from the options, the model and the file names.

use super::comfyui::{self, ComfyUi};
use super::gguf::{Gguf, has_llama_cpp_names};
use super::interface::Engine;
use super::machine::Machine;
use super::profile;
use super::pytorch::{self, PyTorch};
use super::request::{Output, Request, Route, Source};
use super::serving::{GPT_OSS, Serving};
use crate::format::Format;
use crate::kernels::gpu::Probe;
use crate::model::dialect::{Cut, Dialect, Peek};
use crate::model::recipe::{self, Kind, Model, Recipe};
use crate::model::survey::Survey;
use crate::options::{EngineName, Options};
use crate::support::error::{Result, bail};
use crate::table::Table;

/// The recipe for language models, outside ComfyUI.
const SERVING: &str = "serving";

/// The engine for a request.
pub(crate) fn open<'a>(request: &'a Request<'a>) -> Result<Box<dyn Engine + 'a>> {
    Ok(match request.dialect {
        Dialect::CompressedTensors | Dialect::Modelopt | Dialect::GptOss => Box::new(Serving::new(request)),
        Dialect::Ggml => Box::new(Gguf::new(request)),
        _ if request.named_engine == Some(EngineName::PyTorch) => Box::new(PyTorch::new(request)),
        Dialect::Comfy | Dialect::ComfyLegacy => Box::new(ComfyUi::new(request)?),
    })
}

/// The dialects that an engine reads. The first is its default.
fn dialects_of(engine: EngineName) -> &'static [Dialect] {
    match engine {
        EngineName::ComfyUi(_) => &[Dialect::Comfy, Dialect::ComfyLegacy],
        EngineName::PyTorch => &[Dialect::Comfy],
        EngineName::Transformers => &[Dialect::CompressedTensors, Dialect::GptOss],
        EngineName::Vllm | EngineName::Sglang => &[Dialect::CompressedTensors, Dialect::Modelopt, Dialect::GptOss],
        EngineName::LlamaCpp | EngineName::StableDiffusionCpp | EngineName::ComfyUiGguf => &[Dialect::Ggml],
    }
}

/// `probe` lists only the GPU that will run the model.
pub(crate) fn request<'a, 'p>(
    table: &'a Table,
    peek: Peek,
    options: &'a Options,
    route: Route,
    probe: &dyn Fn() -> &'p Probe,
) -> Result<Request<'a>> {
    let survey = Survey::of(table, peek, options.source_config.as_ref())?;
    let mut model = recipe::identify(&survey.names(), options.recipe.as_deref())?;
    let format = options.format.or(model.recipe.format);
    let dequantizes = format.is_some_and(Format::is_float);
    let (named_engine, dialect) = engine_and_dialect(table, options, route, &model)?;
    if options.recipe.is_none() && dequantizes {
        // Dequantizing needs no model-specific rules, and their checks must not make it fail.
        (model.recipe, model.prefix) = (Recipe::load("all-linear")?, String::new());
    } else if let Some(name) =
        default_recipe(table, options, named_engine, dialect, &model).filter(|_| options.recipe.is_none())
    {
        model = recipe::identify(&survey.names(), Some(name))?;
    }
    let of_release = match named_engine {
        Some(EngineName::ComfyUi(release)) => Some(release.unwrap_or_else(comfyui::release).formats().collect()),
        _ => None,
    };
    let mut request = Request {
        machine: Machine::new(options, !dequantizes && dialect != Dialect::Ggml, probe),
        loadable: options.loadable.clone().or(of_release),
        model_type: model_type(options),
        profile: None,
        table,
        options,
        route,
        survey,
        model,
        named_engine,
        dialect,
        format,
    };
    if !dequantizes {
        format
            .into_iter()
            .chain(request.model.recipe.formats_of_rules())
            .try_for_each(|it| request.check_format(it))?;
        request.profile = profile::open(&request, peek)?;
    }
    request.check_rank()?;
    Ok(request)
}

fn is_diffusion(model: &Model) -> bool {
    model.family.as_ref().is_some_and(|(family, _)| family.kind == Kind::Diffusion)
}

/// Returns the recipe that replaces the detected one, if any. A text encoder's recipe selects only the layers that
/// ComfyUI uses, which excludes the decoder.
fn default_recipe(
    table: &Table,
    options: &Options,
    engine: Option<EngineName>,
    dialect: Dialect,
    model: &Model,
) -> Option<&'static str> {
    match engine {
        Some(EngineName::PyTorch) if !pytorch::has_blocks(table, options) => Some("all-linear"),
        _ if is_diffusion(model) => None,
        Some(EngineName::PyTorch) => model.family.as_ref().map(|_| SERVING),
        _ => dialect.has_config().then_some(SERVING),
    }
}

fn engine_and_dialect(
    table: &Table,
    options: &Options,
    route: Route,
    model: &Model,
) -> Result<(Option<EngineName>, Dialect)> {
    let (recipe, writes_gguf) = (&model.recipe, route.output == Some(Output::Gguf));
    let engine = match options.engine {
        Some(EngineName::ComfyUi(_)) if writes_gguf => Some(EngineName::ComfyUiGguf),
        engine => engine,
    };
    let of_engine =
        engine.map(dialects_of).map(|read| recipe.dialect.filter(|it| read.contains(it)).unwrap_or(read[0]));
    let mut formats = options.format.or(recipe.format).into_iter().chain(recipe.formats_of_rules());
    let dialect = match options.dialect.or(of_engine) {
        Some(dialect) if writes_gguf && dialect != Dialect::Ggml => bail!(
            InvalidOptions,
            "a .gguf file (for llama.cpp, stable-diffusion.cpp or ComfyUI-GGUF) needs the ggml dialect, not \
             {dialect}. Remove the engine and dialect options, or choose another output"
        ),
        Some(dialect) => dialect,
        None if writes_gguf => Dialect::Ggml,
        // A model with llama.cpp's names can only be converted to another GGUF file.
        None if route.source == Source::Gguf && route.output.is_none() && has_llama_cpp_names(table) => Dialect::Ggml,
        None => match recipe.dialect {
            Some(dialect) => dialect,
            None if formats.any(Format::is_ggml) || options.preset().is_some() => Dialect::Ggml,
            None if is_for_serving(options, route, model) => Dialect::CompressedTensors,
            None => Dialect::Comfy,
        },
    };
    if let Some(preset) = options.preset().filter(|_| dialect != Dialect::Ggml) {
        bail!(
            Unsupported,
            "{preset} is a mix of GGUF types, which the {dialect} dialect cannot hold. Write a .gguf file, or set the \
             budget to a size such as 30%"
        );
    }
    let is_open = dialect == Dialect::CompressedTensors && options.dialect.or(recipe.dialect).is_none();
    let dialect = if is_open && suits_gpt_oss_dialect(table, options, model) { Dialect::GptOss } else { dialect };
    Ok((engine.filter(|&engine| dialects_of(engine).contains(&dialect)), dialect))
}

fn model_type(options: &Options) -> Option<&str> {
    options.model_type.as_deref().or_else(|| options.source_config.as_ref()?["model_type"].as_str())
}

/// Whether the model is gpt-oss with float experts, and the options allow MXFP4. The experts are nearly all of that
/// model, and no other dialect can store them quantized.
fn suits_gpt_oss_dialect(table: &Table, options: &Options, model: &Model) -> bool {
    model_type(options) == Some(GPT_OSS)
        && options.format.is_none_or(|format| format == Format::Mxfp4)
        && options.loadable.as_ref().is_none_or(|formats| formats.contains(&Format::Mxfp4))
        && (options.recipe.is_none() || model.recipe.name == SERVING)
        && table.infos().any(|info| Cut::restacked(table, info).is_some())
}

/// Whether a transformers folder is being converted to another such folder. A plan has no output path, so the options
/// decide.
fn is_for_serving(options: &Options, route: Route, model: &Model) -> bool {
    let dialect = Dialect::CompressedTensors;
    let is_served = |format: Format| {
        format.is_float()
            || dialect.formats().contains(&format)
            || (dialect.has_with_input_scale(format) && options.profile.is_some())
    };
    let options_allow = || {
        (options.recipe.is_none() || model.recipe.name == SERVING)
            && options.format.into_iter().chain(options.loadable.iter().flatten().copied()).all(is_served)
    };
    route.source == Source::TransformersFolder
        && !is_diffusion(model)
        && model.recipe.format.is_none()
        && route.output.map_or_else(options_allow, |output| output == Output::Other)
}
