//! Predicts from a file's names and shapes whether it will load correctly.

use super::Surveyed;
use crate::engine::comfyui::{self, Listed, Loading, Models};
use crate::engine::kitchen;
use crate::model::dialect::{self, Convention, Dialect, Evidence, Fault, Quantized, State, Tool};
use crate::model::recipe;
use crate::support::error::Result;
use crate::support::message::{Code, Message};
use crate::support::text::Findings;

enum Finding {
    Fault(Message),
    Warning(Message),
}

/// Returns the faults and the warnings.
pub(super) fn check((file, survey): Surveyed) -> Result<(Vec<Fault>, Vec<Message>)> {
    let names = survey.names();
    let model = recipe::identify(&names, None)?;
    let columns_read = model.family.as_ref().map(|_| Listed::new(&model, |recipe| &recipe.columns_read, false));
    let comfyui = Comfyui { models: Models::find(&names), columns_read: columns_read.transpose()? };
    let (mut faults, mut warnings) = (survey.faults.clone(), Findings::default());
    for (info, state) in survey.layers() {
        if state.is_recorded_ggml() && file.gguf.is_none() {
            let message =
                "this weight is in a GGUF format, which loads only from a GGUF file. Convert the source again";
            faults.push(Fault::new(info.name(), Code::UnloadableFormat.message(message)));
            continue;
        }
        match comfyui.finding(info.name(), state) {
            Some(Finding::Fault(message)) => faults.push(Fault::new(info.name(), message)),
            Some(Finding::Warning(message)) => warnings.extend([(message, info.name())]),
            None => {}
        }
    }
    if let Some((first, _)) = survey.layers().find(|(_, state)| state.dialect().is_some_and(Dialect::is_comfy)) {
        if let (None, Err(refusal)) = (comfyui.models.diffusion_model(), comfyui::refuse_diffusers_names(&names)) {
            faults.push(Fault::new(first.name(), Code::DiffusersNames.message(refusal)));
        }
        if recipe::is_lora(&file.table) {
            faults.push(Fault::new(
                first.name(),
                Code::QuantizedLora.message(
                    "this is a quantized LoRA, and loaders ignore the scales of LoRA weights. Use the \
                     original LoRA",
                ),
            ));
        }
    }
    Ok((faults, warnings.lines(|message, layers| message.code.message(format!("{layers}: {}", message.text)))))
}

struct Comfyui<'a> {
    models: Models,
    /// The recipe's `columns_read` patterns, if the model's family was detected.
    columns_read: Option<Listed<'a>>,
}

impl Comfyui<'_> {
    fn finding(&self, key: &str, state: &State) -> Option<Finding> {
        let version = comfyui::version();
        Some(match state {
            State::Plain => return None,
            State::Unexplained(evidence @ Evidence::BesideMarked(_)) => {
                Finding::Warning(Code::UnknownLayout.message(format!("{evidence}. It was not checked.")))
            }
            State::Unexplained(evidence) => Finding::Fault(Code::UnknownLayout.message(evidence)),
            State::Foreign(Tool::Marker(name)) if !comfyui::loads(name) && dialect::format_named(name).is_none() => {
                Finding::Fault(
                    Code::UnloadableFormat.message(format!(
                        "the marker names the format {name}, which ComfyUI {version} does not support"
                    )),
                )
            }
            State::Foreign(tool) => Finding::Warning(
                Code::ForeignFormat
                    .message(format!("loadquant cannot decode the format ({tool}), so the values were not checked.")),
            ),
            State::Quantized(layer) if matches!(layer.convention, Convention::Tool(_)) => {
                Finding::Warning(Code::ScalesIgnored.message(format!(
                    "ComfyUI ignores the scales of {layer}, so its output would be wrong. Convert the \
                         file with --requantize."
                )))
            }
            State::Quantized(layer) if layer.dialect().is_some_and(Dialect::is_comfy) => {
                self.about_marked(key, layer)?
            }
            State::Quantized(_) => return None,
        })
    }

    fn about_marked(&self, key: &str, layer: &Quantized) -> Option<Finding> {
        let (version, format, packing) = (comfyui::version(), layer.marked_format()?, layer.readable.packing);
        let (loading, read) = (self.models.loading(key), self.models.shape_read(key));
        let is_packed = format.bits() < 8 && (read.columns || self.columns_read.as_ref().is_some_and(|it| it.has(key)));
        let is_padded = read.rows && packing.stored_rows() != packing.rows;
        let uses_kernel = !layer.is_full_precision() && !self.models.is_in_text_encoder(key);
        let raises = kitchen::unmet_need(format, [packing.rows, packing.width], || false)
            .filter(|need| need.raises && uses_kernel);
        // ComfyUI can look up an embedding's rows in FP8 or INT8.
        Some(if loading == Loading::Plain && !dialect::is_embedding(key) {
            Finding::Fault(Code::ScalesIgnored.message(format!(
                "ComfyUI {version} cannot load this layer quantized, and ignores its scales. Use the \
                     source model"
            )))
        } else if is_packed {
            Finding::Fault(Code::ShapeChanged.message(
                "packing changed this weight's width, which ComfyUI reads to detect the model. Convert \
                     the source again",
            ))
        } else if is_padded {
            Finding::Fault(Code::ShapeChanged.message(
                "padding changed this weight's height, which ComfyUI reads to detect the model. Convert \
                     the source again",
            ))
        } else if let Some(need) = raises {
            let message =
                Code::KernelFails.message(format!("{need}, so on a GPU ComfyUI's INT8 kernel raises an error"));
            if loading == Loading::Quantized { Finding::Fault(message) } else { Finding::Warning(message) }
        } else if let Some(message) = comfyui::too_new(format) {
            Finding::Warning(message)
        } else if loading == Loading::UnknownModel {
            Finding::Warning(Code::UnknownModel.message(format!(
                "ComfyUI {version} does not recognize this model, so loadquant could not check that \
                         it loads."
            )))
        } else {
            return None;
        })
    }
}
