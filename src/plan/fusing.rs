//! Keeps the layers that an engine fuses alike.

use foldhash::{HashMap, HashSet};

use super::decision::{Decision, Outcome, quantizations};
use super::declare::ends_quantized;
use super::reason::Reason;
use super::request::Request;
use crate::model::dialect;
use crate::support::error::{Result, error};

/// Spares the layers that are fused with one that the format does not fit.
pub(super) fn keep_groups_whole<'a>(request: &Request, decisions: Vec<Decision<'a>>) -> Vec<Decision<'a>> {
    let misfits = |layer: &&Decision| match layer.reason.cause() {
        Reason::Misfit(..) | Reason::NotInProfile | Reason::FailingShape(..) => true,
        Reason::Inaccurate(..) | Reason::RebuiltOnLoad => true,
        Reason::OneSideUnder(_) => request.options.recipe.is_none(),
        _ => false,
    };
    let group_of = |layer: &Decision| dialect::fused_group(&layer.weight.new_key);
    let staying = decisions.iter().filter(|_| request.dialect.has_config() && !request.dequantizes()).filter(misfits);
    let groups: HashSet<String> = staying.filter_map(group_of).collect();
    if groups.is_empty() {
        return decisions;
    }
    // A layer that an earlier plan has converted cannot go back. The report then says which engines refuse the mix.
    let must_stay = |layer: &Decision| {
        !request.history.is_settled(layer.weight.key) && group_of(layer).is_some_and(|group| groups.contains(&group))
    };
    let spare = |layer: Decision<'a>| match (must_stay(&layer), layer) {
        (true, Decision { weight, outcome: Outcome::Converted(taken, _), .. }) => {
            Decision { weight, outcome: Outcome::Spared(taken), reason: Reason::FusedWithMisfit }
        }
        (_, layer) => layer,
    };
    decisions.into_iter().map(spare).collect()
}

/// Refuses to give a layer a tensor scale of its own beside those that an earlier call has scaled.
pub(super) fn check_scales(request: &Request, decisions: &[Decision]) -> Result<()> {
    let earlier = decisions.iter().filter(|layer| layer.format().is_none() && ends_quantized(request, layer));
    let scaled: HashMap<String, &str> =
        earlier.filter_map(|layer| Some((dialect::scale_group(&layer.weight.new_key)?, layer.weight.key))).collect();
    let has_tensor_scale = |format: crate::format::Format| format.traits().family.has_tensor_scale();
    for layer in quantizations(decisions).filter(|layer| !scaled.is_empty() && has_tensor_scale(layer.format)) {
        if let Some(other) = dialect::scale_group(&layer.weight.new_key).and_then(|group| scaled.get(&group)) {
            let clash = error!(
                Unsupported,
                "engines fuse it with '{other}' under one scale, but that is quantized already; convert them in one \
                 call, from their source"
            );
            return Err(clash.in_tensor(layer.weight.key));
        }
    }
    Ok(())
}
