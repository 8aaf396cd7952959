//! The requirements of comfy-kitchen's kernels, taken from its source. ComfyUI and our PyTorch modules use these
//! kernels.

use super::interface::Purpose;
use super::layer::{Conversion, Decision, quantizations};
use super::reason::{KernelNeed, Reason, Requirement};
use super::request::Request;
use crate::format::{Element, Family, Format};
use crate::model::dialect::{Entries, UnsupportedShape, sibling};
use crate::options::{Target, is_faster};
use crate::support::message::{Code, Message};
use crate::support::text::{self, Findings};

/// The formats that `auto` may choose. INT4 comes last because it also rounds activations to 4 bits, and has several
/// times the divergence of W4A8. W3A8 is too inaccurate to use unless it is requested.
pub(super) const FORMATS: &[Format] = {
    use Format::*;
    &[Mxfp8, Int8Convrot, Fp8, Int8, W6a8, W5a8, Nvfp4, W4a8, Int4Convrot]
};

/// Returns the loadable formats from a user's recipe, or the default list if there are none.
pub(super) fn formats(request: &Request) -> Vec<Format> {
    let own = request.allowed(&request.model.recipe.formats);
    if request.model.recipe.has_users_formats() && !own.is_empty() { own } else { request.allowed(FORMATS) }
}

/// Returns the requirement, if any, that prevents a matrix in `format` from using that format's kernel.
pub(crate) fn unmet_need(
    format: Format,
    [height, width]: [usize; 2],
    has_bias: impl Fn() -> bool,
) -> Option<KernelNeed> {
    // Some formats pad the rows to the multiple that the kernel needs. That only helps a layer without a bias, because the
    // bias is not padded.
    let unless_padded = |multiple| if height.is_multiple_of(multiple) || has_bias() { multiple } else { 1 };
    // Each need is a side, a multiple, and whether the kernel raises without it.
    let needs = match (format.traits().family, format.traits().element) {
        (Family::Rows, Element::I8) => [("width", 4, true), ("height", 4, true)],
        // Grouped formats use the INT8 matmul, and only the largest rotation has a fast path.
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

/// Like [`unmet_need`] for a layer of the model. A full-precision layer uses no kernel, so it has no requirement.
pub(super) fn unmet_need_of(request: &Request, layer: Conversion) -> Option<KernelNeed> {
    let has_bias = || request.table.get(&sibling(&layer.weight.new_key, "bias")).is_some();
    unmet_need(layer.format, layer.selection.matrix()?, has_bias).filter(|_| !layer.is_full_precision())
}

/// ComfyUI multiplies rotated stacked experts incorrectly. Only loadquant's own modules support them.
pub(super) fn refuse_rotated_experts(layer: Conversion, entries: &Entries) -> Result<(), Reason<'static>> {
    let is_wrong = layer.selection.source.is_stacked && entries.packing.scheme.rotation > 1;
    if is_wrong { Err(Reason::UnsupportedShape(layer.format, UnsupportedShape::RotatedExperts)) } else { Ok(()) }
}

/// Decides whether a layer with an unmet `need` can still use `format`. A kernel that raises an error rules out even a
/// requested format (`is_named`), unless `is_forced` is set.
pub(super) fn check_need(
    format: Format,
    need: Option<KernelNeed>,
    is_named: bool,
    is_forced: bool,
) -> Result<Option<Reason<'static>>, Reason<'static>> {
    // A grouped format is used even when slow, because it is chosen for its size and the alternatives are far less
    // accurate.
    let is_too_slow = !is_named && format.traits().family.grouped().is_none();
    match need {
        Some(need) if is_too_slow || (need.raises && !(is_named && is_forced)) => Err(Reason::NoKernel(format, need)),
        need => Ok(need.filter(|_| is_named).map(|need| Reason::NoKernel(format, need))),
    }
}

/// Warns about layers that load, but whose matmul is slow or fails. `user` names the program that calls the kernels.
pub(super) fn warnings(
    request: &Request,
    decisions: &[Decision],
    user: &str,
    unmet_need: impl Fn(Conversion) -> Option<KernelNeed>,
) -> Vec<Message> {
    // Without a target, the result may run on any GPU.
    let runs_without_gpu = request.options.checked && request.options.target == Some(Target::None);
    let is_for_any_card = request.machine.sm.is_none() && request.options.measured.is_none() && !runs_without_gpu;
    let mut needs = Findings::default();
    for layer in quantizations(decisions) {
        let need =
            unmet_need(layer).filter(|need| need.raises || is_for_any_card || request.machine.is_native(layer.format));
        needs.extend(need.map(|need| ((layer.format, need), layer.weight.key)));
    }
    needs.lines(|&(format, need), layers| {
        let cause = Reason::NoKernel(format, need);
        if need.raises {
            let advice = if request.format.is_some() { ", or set the format to auto" } else { "" };
            Code::KernelFails
                .message(format!("On a GPU, {user} will fail on {layers}: {cause}. Exclude such layers{advice}."))
        } else {
            Code::SlowKernel
                .message(format!("On a GPU, {layers} will only save memory, and may run slower than before: {cause}."))
        }
    })
}

/// Notes how many layers keep full-precision activations. `slows_all` is true if the dialect then applies full
/// precision to every layer.
pub(super) fn full_precision_note(decisions: &[Decision], slows_all: bool) -> Option<Message> {
    let count = quantizations(decisions).filter(|layer| layer.is_full_precision()).count();
    let (layers, slowed) =
        (text::count(count, "layer"), if slows_all { "in this dialect no layer runs" } else { "these do not run" });
    let text = format!("The input or the recipe requires full-precision matmuls in {layers}, so {slowed} faster.");
    (count > 0).then(|| Code::FullPrecision.message(text))
}

/// Mentions SVDQuant if it was measured to be well ahead of the W4A8 that the plan uses. `auto` never chooses it, because
/// it also rounds the inputs to 4 bits.
pub(super) fn svdquant_note(request: &Request, decisions: &[Decision], purpose: Purpose) -> Option<Message> {
    const WELL_AHEAD: f64 = 1.4;
    let measured = request.options.measured.as_ref().filter(|_| purpose == Purpose::Speed)?;
    let (speed, planned) = (measured.get(&Format::Svdquant)?.speed, measured.get(&Format::W4a8)?.speed);
    let applies =
        quantizations(decisions).any(|layer| layer.format == Format::W4a8) && request.allows(Format::Svdquant);
    (applies && is_faster(speed) && planned > 0.0 && speed >= WELL_AHEAD * planned).then(|| {
        Code::FasterFormat.message(format!(
            "The format svdquant runs about {:.1}x as fast as w4a8 on this machine, at a similar size. It needs a \
             profile, and is less accurate, because it also rounds each layer's inputs to 4 bits.",
            speed / planned
        ))
    })
}
