//! Predicts from a file's names and shapes whether it will load correctly.

use super::Surveyed;
use crate::engine::comfyui::{self, ListedShapes, Loading, Models, ShapeRead};
use crate::engine::kitchen;
use crate::file::config::CONFIG;
use crate::model::dialect::{self, Convention, Dialect, Evidence, Fault, Quantized, State, Tool};
use crate::model::recipe;
use crate::support::error::Result;
use crate::support::message::{Code, Message};
use crate::support::text::Findings;

enum Finding {
    Fault(Message),
    /// The text has `{layers}` in place of the layers' names.
    Warning(Message),
}

/// Returns the faults and the warnings. `is_compared` says whether a weight has been compared with its source.
pub(super) fn check(
    (file, survey): Surveyed,
    is_compared: impl Fn(&str) -> bool,
) -> Result<(Vec<Fault>, Vec<Message>)> {
    let names = survey.names();
    let model = recipe::identify(&names, None)?;
    // The generic recipe's patterns are only precautions, so they cannot prove a fault.
    let shapes = model.family.as_ref().map(|_| ListedShapes::new(&model, false));
    let comfyui = Comfyui { models: Models::find(&names), shapes: shapes.transpose()? };
    let (mut faults, mut warnings) = (survey.faults.clone(), Findings::default());
    // Saved modules are loaded by loadquant itself, so ComfyUI's limits do not apply to them.
    let is_for_comfyui = |state: &State| !file.is_saved_modules && state.dialect().is_some_and(Dialect::is_comfy);
    faults.retain(|fault| !(file.is_saved_modules && fault.code == Code::EngineCannotLoad));
    let is_checked = |key: &str, state: &State| match state {
        State::Quantized(_) => !file.is_saved_modules,
        _ => !is_compared(key),
    };
    for (info, state) in survey.layers().filter(|(info, state)| is_checked(info.name(), state)) {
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
    if let Some((first, _)) = survey.layers().find(|(_, state)| is_for_comfyui(state)) {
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
    let needs_config = |state: &State| state.quantized().is_some() && state.dialect().is_some_and(Dialect::has_config);
    let lacks_config = file.is_folder && file.config.is_some() && file.quantization_config.is_none();
    if lacks_config && !file.is_saved_modules && survey.layers().any(|(_, state)| needs_config(state)) {
        let text = "the weights are quantized, but this file has no quantization_config, so engines would misread them. \
                    Use the config.json that was written with the weights";
        faults.push(Fault::new(CONFIG, Code::ConfigNotWritten.message(text)));
    }
    Ok((faults, warnings.lines(|message, layers| message.code.message(message.text.replacen("{layers}", &layers, 1)))))
}

struct Comfyui<'a> {
    models: Models,
    /// The recipe's patterns, if the model's family was detected.
    shapes: Option<ListedShapes<'a>>,
}

impl Comfyui<'_> {
    fn finding(&self, key: &str, state: &State) -> Option<Finding> {
        let version = comfyui::version();
        Some(match state {
            State::Plain => return None,
            State::Unexplained(evidence @ Evidence::BesideMarked(_)) => Finding::Warning(
                Code::UnknownLayout.message(format!("The values of {{layers}} were not checked, because {evidence}.")),
            ),
            State::Unexplained(evidence) => Finding::Fault(Code::UnknownLayout.message(evidence)),
            State::Foreign(Tool::Marker(name)) if !comfyui::loads(name) && dialect::format_named(name).is_none() => {
                Finding::Fault(
                    Code::UnloadableFormat.message(format!(
                        "the marker names the format {name}, which ComfyUI {version} does not support"
                    )),
                )
            }
            State::Foreign(tool) => Finding::Warning(Code::ForeignFormat.message(format!(
                "The values of {{layers}} were not checked, because loadquant cannot decode {tool}."
            ))),
            State::Quantized(layer) if matches!(layer.convention, Convention::Tool(_)) => {
                Finding::Warning(Code::ScalesIgnored.message(format!(
                    "The file has {{layers}} in {layer}. ComfyUI ignores the scales of that layout, so its output \
                     would be wrong. Convert the file with --requantize."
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
        let loading = self.models.loading(key);
        let changed = ShapeRead::of(key, &self.models, self.shapes.as_ref()).changed_by(&packing);
        let uses_kernel = !layer.is_full_precision() && !self.models.is_in_text_encoder(key);
        let raises = kitchen::unmet_need(format, [packing.rows, packing.width], || false)
            .filter(|need| need.raises && uses_kernel);
        // ComfyUI can look up an embedding's rows in FP8 or INT8.
        Some(if loading == Loading::Plain && !dialect::is_embedding(key) {
            Finding::Fault(Code::ScalesIgnored.message(format!(
                "ComfyUI {version} cannot load this layer quantized, and ignores its scales. Use the \
                     source model"
            )))
        } else if changed.columns {
            Finding::Fault(Code::ShapeChanged.message(
                "packing changed this weight's width, which ComfyUI reads to detect the model. Convert \
                     the source again",
            ))
        } else if changed.rows {
            Finding::Fault(Code::ShapeChanged.message(
                "padding changed this weight's height, which ComfyUI reads to detect the model. Convert \
                     the source again",
            ))
        } else if let Some(need) = raises {
            let (code, effect) = (Code::KernelFails, "ComfyUI's INT8 kernel raises an error");
            if loading == Loading::Quantized {
                Finding::Fault(code.message(format!("{need}, so on a GPU {effect}")))
            } else {
                Finding::Warning(code.message(format!(
                    "On a GPU, {effect} for {{layers}}, because {need}. Convert the source again, and exclude such \
                     layers."
                )))
            }
        } else if let Some(Message { code, text }) = comfyui::about_format(format) {
            Finding::Warning(code.message(format!("The file has {{layers}} in {format}. {text}")))
        } else if loading == Loading::UnknownModel {
            Finding::Warning(Code::UnknownModel.message(format!(
                "ComfyUI {version} does not recognize this model, so it may not read the scales of {{layers}}. \
                 Compare the model's output with the original's."
            )))
        } else {
            return None;
        })
    }
}
