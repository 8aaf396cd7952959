//! Refuses, before any layer is chosen, an input that would come out loadable but wrong.

use super::request::Request;
use crate::engine as consumer;
use crate::model::recipe::{self, Check};
use crate::support::error::{Result, bail, error};

pub(super) fn check_input(request: &Request) -> Result<()> {
    if let Some(fault) = request.survey.faults.iter().find(|fault| fault.is_fatal) {
        return Err(fault.to_error());
    }
    if request.options.recipe.is_none() && !request.dequantizes() && recipe::is_lora(request.table) {
        bail!(
            Unsupported,
            "this is a LoRA, not a model, and loaders apply no scales to a LoRA's factors. Merge it into its model \
             as that is converted, or name a recipe to quantize it all the same"
        );
    }
    if request.is_for_comfyui() && request.comfyui.diffusion_model().is_none() {
        consumer::refuse_diffusers_names(&request.survey.names())?;
    }
    super::gguf::check_input(request)?;
    if request.options.budget.is_some() && (!request.dialect.mixes_formats() || request.dequantizes()) {
        bail!(Unsupported, "a budget mixes quantized formats, which only ComfyUI's dialects allow");
    }
    let recipe = &request.model.recipe;
    let first_match = |check: &Check| -> Result<Option<&str>> {
        let matcher = check.patterns.compile()?;
        Ok(request.table.names().find(|key| request.relative(key).is_some_and(|name| matcher.matches(name))))
    };
    for check in &recipe.forbid {
        if let Some(key) = first_match(check)? {
            return Err(error!(Unsupported, "recipe {}: {}", recipe.name, check.message).in_tensor(key));
        }
    }
    for check in &recipe.require {
        first_match(check)?.ok_or_else(|| error!(Unsupported, "recipe {}: {}", recipe.name, check.message))?;
    }
    Ok(())
}
