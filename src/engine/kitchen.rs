//! comfy-kitchen's kernels, which multiply for ComfyUI and for our PyTorch modules. These facts are read from its source.

use super::layer::{Conversion, Decision, quantizations};
use super::reason::{KernelNeed, Reason, Requirement};
use super::request::Request;
use crate::format::{Element, Family, Format};
use crate::model::dialect::sibling;
use crate::support::message::{Code, Message};
use crate::support::text::{self, Findings};

/// What `auto` may use. INT4 rounds the activations to 4 bits too, and has several times the divergence of W4A8. W3A8
/// costs too much accuracy to come unasked.
pub(super) const FORMATS: &[Format] = {
    use Format::*;
    &[Mxfp8, Int8Convrot, Fp8, Int8, W6a8, W5a8, Nvfp4, W4a8, Int4Convrot]
};

/// The formats that a user's recipe lists, if the caller loads any of them; or else ours.
pub(super) fn formats(request: &Request) -> Vec<Format> {
    let own = request.allowed(&request.model.recipe.formats);
    if request.model.recipe.has_users_formats() && !own.is_empty() { own } else { request.allowed(FORMATS) }
}

/// What keeps a matrix in `format` from being multiplied by that format's own kernel.
pub(crate) fn unmet_need(
    format: Format,
    [height, width]: [usize; 2],
    has_bias: impl Fn() -> bool,
) -> Option<KernelNeed> {
    // Padded rows do not match an unpadded bias.
    let unless_padded = |multiple| if height.is_multiple_of(multiple) || has_bias() { multiple } else { 1 };
    // Each need is a side, a multiple, and whether the kernel raises without it.
    let needs = match (format.traits().family, format.traits().element) {
        (Family::Rows, Element::I8) => [("width", 4, true), ("height", 4, true)],
        // They end in the INT8 product, and only the largest rotation has a fast way there.
        (Family::Grouped(_), _) => [("height", 4, true), ("width", 256, false)],
        (Family::Tensor, Element::E4m3) => [("width", 16, false), ("height", 16, false)],
        (Family::Mx, Element::E4m3) => [("width", 32, false), ("height", unless_padded(32), false)],
        (Family::Nv, _) => [("width", 32, false), ("height", unless_padded(16), false)],
        _ => return None,
    };
    needs.into_iter().find_map(|(side, multiple, raises)| {
        let size = if side == "width" { width } else { height };
        let requirement = Requirement::MultipleOf(multiple as u32);
        (!size.is_multiple_of(multiple)).then_some(KernelNeed { is_width: side == "width", size, requirement, raises })
    })
}

/// The same for a layer of the model, if it is to use the kernel at all.
pub(super) fn unmet_need_of(request: &Request, layer: Conversion) -> Option<KernelNeed> {
    let has_bias = || request.table.get(&sibling(&layer.weight.new_key, "bias")).is_some();
    unmet_need(layer.format, layer.selection.matrix()?, has_bias).filter(|_| !layer.is_full_precision())
}

/// Judges a layer that lacks `need`. A kernel that raises rules out even a named format, unless that `is_obeyed`.
pub(super) fn check_need(
    format: Format,
    need: Option<KernelNeed>,
    is_named: bool,
    is_obeyed: bool,
) -> Result<Option<Reason<'static>>, Reason<'static>> {
    // A grouped format is chosen for its size, and what could take its place is far less accurate.
    let is_too_slow = !is_named && format.traits().family.grouped().is_none();
    match need {
        Some(need) if is_too_slow || (need.raises && !(is_named && is_obeyed)) => Err(Reason::NoKernel(format, need)),
        need => Ok(need.filter(|_| is_named).map(|need| Reason::NoKernel(format, need))),
    }
}

/// The layers that load, but that the `user` of the kernels multiplies slowly or not at all.
pub(super) fn warnings(
    request: &Request,
    decisions: &[Decision],
    user: &str,
    unmet_need: impl Fn(Conversion) -> Option<KernelNeed>,
) -> Vec<Message> {
    // With no target named, the file may be for any card.
    let is_for_any_card = request.machine.sm.is_none() && request.options.measured.is_none();
    let mut needs = Findings::default();
    for layer in quantizations(decisions) {
        let need =
            unmet_need(layer).filter(|need| need.raises || is_for_any_card || request.machine.is_native(layer.format));
        needs.extend(need.map(|need| ((layer.format, need), layer.weight.key)));
    }
    needs.lines(|&(format, need), layers| {
        let effect = if need.raises { "will fail on" } else { "will be slow on" };
        let advice = if request.format.is_some() {
            "Exclude such layers, or set the format to auto"
        } else {
            "Exclude such layers if you have enough memory"
        };
        let code = if need.raises { Code::KernelFails } else { Code::SlowKernel };
        code.message(format!("On a GPU, {user} {effect} {layers}: {}. {advice}.", Reason::NoKernel(format, need)))
    })
}

/// Says how many layers keep their activations in floats. With `slows_all`, that makes the others do so too.
pub(super) fn full_precision_note(decisions: &[Decision], slows_all: bool) -> Option<Message> {
    let count = quantizations(decisions).filter(|layer| layer.is_full_precision()).count();
    let (layers, slowed) =
        (text::count(count, "layer"), if slows_all { "in this dialect no layer runs" } else { "these do not run" });
    let text = format!("The input or the recipe requires full-precision matmuls in {layers}, so {slowed} faster.");
    (count > 0).then(|| Code::FullPrecision.message(text))
}
