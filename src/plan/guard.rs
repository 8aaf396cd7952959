//! Refuses what would come out loadable but wrong, and warns of what may surprise.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashMapExt};

use super::select::{Candidate, Taken};
use super::{Planner, Step};
use crate::dialect::{self, Peek};
use crate::error::{Result, bail, error};
use crate::recipe::Check;
use crate::{Dialect, Format, text};

impl Planner<'_> {
    /// The checks that come before any layer is chosen.
    pub(super) fn check_input(&self) -> Result<()> {
        if let Some(fault) = self.survey.faults.iter().find(|fault| fault.is_fatal) {
            return Err(fault.to_error());
        }
        if self.dialect.is_comfy() && !self.dequantizes() {
            dialect::refuse_diffusers_names(self.table)?;
        }
        if self.options.budget.is_some() && (!self.dialect.is_comfy() || self.dequantizes()) {
            bail!(Unsupported, "a budget mixes quantized formats, which only ComfyUI's dialects allow");
        }
        let recipe = &self.model.recipe;
        let first_match = |check: &Check| -> Result<Option<&str>> {
            let matcher = check.patterns.compile()?;
            Ok(self.table.names().find(|key| self.relative(key).is_some_and(|name| matcher.matches(name))))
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

    /// Deals with quantized layers that would stay, and that the output's consumer cannot load
    /// beside the new ones: with `requantize` they go back to BF16, and without it that is an error.
    pub(super) fn settle_leftovers(&self, candidates: &mut [Candidate], format: Option<Format>) -> Result<()> {
        let writes = candidates.iter().any(|candidate| candidate.format.is_some_and(|format| !format.is_float()));
        for candidate in candidates.iter_mut().filter(|candidate| candidate.format.is_none()) {
            let Some(layer) = candidate.quantized else { continue };
            if self.dialect == Dialect::Ggml && dialect::is_ggml_nvfp4(self.table, candidate.key) {
                candidate.reason = "it is in ggml's blocks already".to_owned();
                continue;
            }
            if layer.readable.is_none() && layer.dialect.is_none() && (self.requantize || self.dequantizes()) {
                let advice = "it is quantized, but no marker or config says in which layout, and layouts with equal shapes \
                              differ. Convert the folder that has its config.json, or pass source_config";
                return Err(error!(Unsupported, "{advice}").in_tensor(candidate.key));
            }
            let can_stay = match layer.dialect {
                Some(dialect) if self.dialect.is_comfy() => dialect.is_comfy(),
                Some(dialect) => dialect == self.dialect && layer.format() == format,
                None => self.dialect.is_comfy() || layer.readable.is_none() || layer.repair.is_some(),
            };
            if can_stay || !writes {
                continue;
            }
            let Some(readable) = layer.readable.clone().filter(|_| self.requantize) else {
                let (label, dialect) = (&layer.label, self.dialect);
                let clash = error!(
                    Unsupported,
                    "it is already {label}, in a layout that a {dialect} loader would misread; set requantize"
                );
                return Err(clash.in_tensor(candidate.key));
            };
            candidate.reason = format!("{}, and a {} loader cannot read it as it is", candidate.reason, self.dialect);
            (candidate.taken, candidate.format) = (Some(Taken::dequantized(readable)), Some(Format::Bf16));
        }
        Ok(())
    }

    /// Packed banks in one module share a marker, which would be false for a bank that stayed behind.
    pub(super) fn settle_shared_markers(&self, candidates: &mut [Candidate]) -> Result<()> {
        let group_of = |layer: &Candidate| {
            let dimensions = self.table.info(layer.key)?.shape().len();
            (!layer.new_key.ends_with(".weight")).then(|| (dialect::sibling(layer.key, ""), dimensions))
        };
        let changes_marker = |layer: &&Candidate| self.dialect.is_comfy() || layer.quantized.is_some();
        let converted = candidates.iter().filter(changes_marker);
        let formats: HashMap<_, _> = converted.filter_map(|layer| Some((group_of(layer)?, layer.format?))).collect();
        for candidate in candidates.iter_mut().filter(|candidate| candidate.format.is_none()) {
            let Some(&format) = group_of(candidate).and_then(|group| formats.get(&group)) else { continue };
            if format.is_float() && candidate.quantized.is_none_or(|layer| layer.shared.is_none()) {
                continue;
            }
            if candidate.taken.as_ref().is_none_or(|taken| self.entries(candidate, taken, format).is_err()) {
                let advice = "it shares a marker with a tensor that is converted, so convert both or neither";
                return Err(error!(Unsupported, "{}, but {advice}", candidate.reason).in_tensor(candidate.key));
            }
            candidate.format = Some(format);
            "it shares a marker with a tensor that is converted".clone_into(&mut candidate.reason);
        }
        Ok(())
    }

    pub(super) fn warnings(&self, candidates: &[Candidate], peek: Peek) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        let converted = || candidates.iter().filter(|candidate| candidate.format.is_some());
        let again = converted()
            .filter(|layer| layer.quantized.is_some() && layer.format.is_some_and(|format| !format.is_float()))
            .count();
        if again > 0 {
            let layers = text::count(again, "layer");
            warnings.push(format!(
                "{layers} requantized: the losses of both formats add up, so a BF16 source gives a better result"
            ));
        }
        for candidate in converted().filter(|candidate| candidate.quantized.is_some_and(|layer| layer.may_be_padded)) {
            let (Some(info), Some(taken)) = (self.table.info(candidate.key), &candidate.taken) else { continue };
            let row = taken.source.packing.row_bytes();
            // A table that is only planned has no data to look at.
            if peek(candidate.key, info.byte_len() - row, row).is_ok_and(|codes| codes.iter().all(|&byte| byte == 0)) {
                warnings.push(format!(
                    "'{}' ends in zero rows that may be padding; with no bias to tell, they are kept",
                    candidate.key
                ));
            }
        }
        if self.dialect.is_comfy() {
            let mut faults: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
            self.survey.faults.iter().for_each(|fault| faults.entry(&fault.message).or_default().push(&fault.name));
            let others =
                |names: &[&str]| if names.len() > 1 { format!(" and {} more", names.len() - 1) } else { String::new() };
            warnings.extend(
                faults
                    .iter()
                    .map(|(message, names)| format!("in the input, '{}'{}: {message}", names[0], others(names))),
            );
        }
        if self.dialect.has_config() {
            let mut groups = BTreeMap::new();
            for candidate in candidates {
                let is_quantized = candidate.format.map_or(candidate.quantized.is_some(), |format| !format.is_float());
                if let Some(group) = dialect::fused_group(&candidate.new_key) {
                    groups.entry(group).or_insert([false; 2])[usize::from(is_quantized)] = true;
                }
            }
            let split = groups.iter().find(|(_, seen)| **seen == [true; 2]);
            warnings.extend(split.map(|(group, _)| {
                format!("only some of {group} are quantized; vLLM and SGLang fuse them, and refuse that")
            }));
        }
        Ok(warnings)
    }

    /// Walks through the steps: drops removals of keys that are not there, refuses an output whose
    /// name is taken, and gives the final size.
    pub(super) fn rehearse(&self, steps: &mut [Step]) -> Result<u64> {
        let mut total = self.table.byte_len();
        let mut changed: HashMap<&str, Option<u64>> = HashMap::with_capacity(3 * steps.len());
        let size = |changed: &HashMap<&str, Option<u64>>, key: &str| {
            changed.get(key).copied().unwrap_or_else(|| self.table.info(key).map(|info| info.byte_len() as u64))
        };
        for Step { inputs, removed, renamed, outputs, .. } in steps {
            if let Some(gone) = inputs.iter().find(|input| changed.contains_key(input.name())) {
                let clash =
                    error!(InvalidRecipe, "the recipe drops or replaces it, but its layer's conversion needs it");
                return Err(clash.in_tensor(gone.name()));
            }
            removed.retain(|key| size(&changed, key).is_some());
            let mut arriving: Vec<_> =
                outputs.iter().map(|output| (output.info.name(), output.info.byte_len() as u64)).collect();
            arriving.extend(renamed.iter().map(|(old, new)| (new.as_str(), size(&changed, old).unwrap_or(0))));
            for key in removed.iter().chain(renamed.iter().map(|(old, _)| old)) {
                total = total.saturating_sub(size(&changed, key).unwrap_or(0));
                changed.insert(key, None);
            }
            for (key, bytes) in arriving {
                if size(&changed, key).is_some() {
                    return Err(error!(
                        InvalidTensor,
                        "the conversion needs this name, but it is taken; exclude its layer"
                    )
                    .in_tensor(key));
                }
                total = total.saturating_add(bytes);
                changed.insert(key, Some(bytes));
            }
        }
        Ok(total)
    }
}
