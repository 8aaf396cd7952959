//! Opens the calibration profile and matches it to the model, using the engine's layer names.

use foldhash::HashSet;

use super::gguf;
use super::layer::Decision;
use super::modules::Modules;
use super::reason::Reason;
use super::request::Request;
use crate::format::{Element, Format};
use crate::model::dialect::{Dialect, Peek, State};
use crate::model::profile::{self, FINGERPRINT, Matched, Profile};
use crate::support::error::{Result, bail};

pub(super) fn open(request: &Request, peek: Peek) -> Result<Option<Matched>> {
    check_quantize_activations(request)?;
    let Some(path) = &request.options.profile else { return Ok(None) };
    let (table, survey, prefix) = (request.table, &request.survey, &request.model.prefix);
    let mut profile = Profile::open(path)?;
    let has_llama_cpp_names = gguf::has_llama_cpp_names(table);
    if has_llama_cpp_names {
        profile.rename(|key| gguf::llama_cpp_names(table, key));
    }
    let (modules, mut matrices) = (Modules::new(request), Vec::new());
    for info in table.infos().filter(|info| info.name().starts_with(prefix) && survey.stands_alone(info.name())) {
        let view = modules.view(info);
        let shape = match survey.state(info.name()) {
            State::Plain => view.as_ref().map_or(info.shape(), |view| &view.shape),
            State::Quantized(layer) => &layer.readable.shape,
            State::Foreign(_) | State::Unexplained(_) => continue,
        };
        let sizes = match *shape {
            [_, width] => [1, width],
            [experts, _, width] if view.is_some() || has_llama_cpp_names || profile.is_diagonal() => [experts, width],
            _ => continue,
        };
        let key = survey.model_key(info.name());
        let suffix = if view.is_some() && !key.ends_with(".weight") { ".weight" } else { "" };
        matrices.push((profile::unwrapped(&key) + suffix, sizes));
        matrices.extend(request.aliases(info.name()).iter().map(|alias| (profile::unwrapped(alias), sizes)));
    }
    let first_values = |key: &str| {
        let info = table.info(key).filter(|info| info.elements() >= FINGERPRINT)?;
        // The first FP8 codes of a row share their scale, if they have one.
        let element = Element::of_float(info.dtype()).or(Element::of_fp8(info.dtype()))?;
        let values: Vec<_> = element.read_all(&peek(key, 0, element.bytes(FINGERPRINT)).ok()?).collect();
        // With few levels, the differences are mostly rounding.
        (values.iter().map(|value| value.to_bits()).collect::<HashSet<_>>().len() >= 8).then_some(values)
    };
    let held = matrices.iter().filter(|(key, _)| request.options.held.contains_key(key)).count();
    let mut matched = profile.find_in(&matrices, held, &first_values)?;
    for info in table.infos().filter(|info| request.dialect.has_config() && survey.stands_alone(info.name())) {
        let shape = survey.state(info.name()).quantized().map_or(info.shape(), |layer| &layer.readable.shape);
        if let [_, .., width] = *shape {
            matched.add_experts(&survey.model_key(info.name()), width);
        }
    }
    Ok(Some(matched))
}

/// Refuses a format that needs a profile if there is none, or if it is only an importance matrix.
pub(crate) fn check_profile_is_given(request: &Request, decisions: &[Decision]) -> Result<()> {
    let wanted =
        |layer: &Decision| if let Reason::NotRecorded(format) = layer.reason.cause() { Some(*format) } else { None };
    let Some(format) = decisions.iter().find_map(wanted) else { return Ok(()) };
    const HOW: &str =
        "Record one with `python -m loadquant calibrate`, loadquant.record or ComfyUI's Record Profile node";
    match &request.profile {
        None => bail!(InvalidOptions, "{format} needs a profile of the model's inputs. {HOW}, or use w4a8"),
        Some(profile) if profile.is_importance_matrix => {
            bail!(InvalidOptions, "{format} needs a full profile, and an importance matrix is not enough. {HOW}")
        }
        Some(_) => Ok(()),
    }
}

fn check_quantize_activations(request: &Request) -> Result<()> {
    let dialect = request.dialect;
    // If no format is requested, check the narrowest one that `auto` may choose.
    let automatic =
        if dialect == Dialect::Ggml { Some(Format::Q8_0) } else { request.options.budget.map(|_| Format::Nvfp4) };
    let asked = request.format.or(automatic).filter(|_| request.options.quantize_activations);
    match asked.filter(|&format| !dialect.quantizes_activations(format, false)) {
        Some(format) if !dialect.has_with_input_scale(format) => bail!(
            Unsupported,
            "quantize_activations does not apply to {format} in the {dialect} dialect, which is weight-only. It \
             applies to nvfp4 in the compressed-tensors and modelopt dialects"
        ),
        Some(_) if request.options.profile.is_none() => {
            bail!(InvalidOptions, "quantize_activations needs input scales. Pass a calibration profile")
        }
        _ => Ok(()),
    }
}
