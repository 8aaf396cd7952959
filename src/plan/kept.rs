//! Counts the unquantized bytes, by cause.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::planner::Planner;
use crate::engine::{Decision, Reason};
use crate::format::Element;

#[derive(Default)]
pub(super) struct Kept {
    pub by_code: BTreeMap<&'static str, u64>,
    /// The bytes by a description of the layers, largest first.
    pub by_cause: Vec<(&'static str, u64)>,
    /// The bytes of the model itself that are unquantized although the user did not ask for that.
    pub unwanted: u64,
}

impl Planner<'_> {
    pub fn kept_in_floats(&self, decisions: &[Decision]) -> Kept {
        let (mut kept, mut by_cause) = (Kept::default(), BTreeMap::new());
        // The decisions are in the table's order, and lack only tensors that are not matrices.
        let mut decisions = decisions.iter().peekable();
        for info in self.request.table.infos() {
            let layer = decisions.next_if(|layer| layer.weight.key == info.name());
            let stays = layer.is_none_or(|layer| layer.format.is_none())
                && Element::of_float(info.dtype()).is_some()
                && self.is_free(info.name());
            let Some(bytes @ 1..) = stays.then(|| self.size_after_edits(info)) else { continue };
            let add = |sum: &mut u64| *sum = sum.saturating_add(bytes);

            let reason = layer.map_or(&Reason::Dimensions(0), |layer| &layer.reason);
            let is_in_model = self.request.relative(info.name()).is_some();
            let cause = match (is_in_model, layer) {
                (false, _) => Reason::OutsidePrefix("").kept_layers(),
                (true, None) => Reason::Dimensions(info.shape().len()).kept_layers(),
                (true, Some(_)) => reason.kept_layers(),
            };
            add(kept.by_code.entry(reason.code()).or_default());
            add(by_cause.entry(cause).or_default());
            let is_wanted = matches!(
                reason,
                Reason::Excluded
                    | Reason::NotIncluded
                    | Reason::WithinBudget
                    | Reason::FirstBlocks(_)
                    | Reason::LastBlocks(_)
            );
            if is_in_model && !is_wanted {
                add(&mut kept.unwanted);
            }
        }
        kept.by_cause = by_cause.into_iter().collect();
        kept.by_cause.sort_by_key(|&(_, bytes)| Reverse(bytes));
        kept
    }
}
