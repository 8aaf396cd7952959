//! Gives each taken layer its format: the best one, or the most precise mix that fits a budget.

use super::Planner;
use super::select::{Candidate, Taken};
use crate::Format;
use crate::dialect::{Entries, Layer, Misfit};
use crate::format::Scaling;

impl Planner<'_> {
    /// The entries of a taken layer in `format`, or why it cannot have that format.
    pub(super) fn entries(&self, candidate: &Candidate, taken: &Taken, format: Format) -> Result<Entries, Misfit> {
        let layer = Layer {
            key: &candidate.new_key,
            format,
            shape: &taken.source.shape,
            is_bank: taken.source.is_bank,
            full_precision: self.is_full_precision(candidate, taken, format),
            input_scale: taken.rule.and_then(|(_, rule)| rule.input_scale),
        };
        let entries = self.dialect.entries(&layer)?;
        let is_padded = entries.packing.stored_rows() != entries.packing.rows;
        if (taken.keeps_columns && format.bits() == 4) || ((taken.keeps_columns || taken.keeps_rows) && is_padded) {
            return Err(Misfit::Other(format!(
                "ComfyUI reads its stored shape to detect the model, and {format} would change it"
            )));
        }
        // Encoding a layer again in the format that it has would only add error.
        let source = taken.source.packing.scheme;
        let same_numbers = source.format() == Some(format) && source.scaling == entries.packing.scheme.scaling;
        if same_numbers
            && source.scaling != Scaling::None
            && candidate.quantized.and_then(|layer| layer.dialect) == Some(self.dialect)
        {
            return Err(Misfit::Other(format!("it is already {format}")));
        }
        Ok(entries)
    }

    pub(super) fn is_full_precision(&self, candidate: &Candidate, taken: &Taken, format: Format) -> bool {
        let overflows = taken.overflows_fp8 && matches!(format, Format::Fp8 | Format::Fp8E5m2);
        overflows || candidate.quantized.is_some_and(|layer| layer.full_precision)
    }

    /// Gives every taken layer `format`, where it fits. Returns how many stay for their width.
    pub(super) fn assign_all(&self, candidates: &mut [Candidate], format: Option<Format>) -> usize {
        let mut kept_for_width = 0;
        for candidate in candidates {
            let Some(taken) = &candidate.taken else { continue };
            (candidate.format, candidate.reason) = match format.map(|format| self.entries(candidate, taken, format)) {
                None => (None, "no format suits the target".to_owned()),
                Some(Ok(_)) => match candidate.quantized {
                    Some(layer) => (format, format!("decoded from {}", layer.label)),
                    None => (format, "the recipe takes it".to_owned()),
                },
                Some(Err(Misfit::Other(reason))) => (None, reason),
                Some(Err(Misfit::Width(reason))) => {
                    kept_for_width += 1;
                    (None, reason)
                }
            };
        }
        kept_for_width
    }

    /// Lowers layers down the ladder, one at a time, until the model fits `budget`. If it never
    /// does, nothing is changed, and the error is the smallest size that is possible.
    pub(super) fn fit_budget(&self, candidates: &mut [Candidate], ladder: &[Format], budget: u64) -> Result<(), u64> {
        let size_of = |key: &str| self.table.info(key).map_or(0, |info| info.byte_len() as u64);
        let mut total: u64 = self.table.names().filter(|key| self.relative(key).is_some()).map(size_of).sum();
        let mut layers = Vec::new();
        for (index, candidate) in candidates.iter().enumerate() {
            let marker = candidate.quantized.and_then(|layer| layer.shared.as_deref()).map_or(0, size_of);
            let companions: u64 =
                self.survey.companions(self.table, candidate.key).iter().map(|key| size_of(key)).sum();
            let mut size = size_of(candidate.key) + companions + marker;
            // A layer in another consumer's dialect cannot stay as it is: unless lowered, it becomes BF16.
            let foreign = candidate.quantized.filter(|layer| layer.dialect.is_some_and(|dialect| !dialect.is_comfy()));
            if let Some(readable) = foreign.and_then(|layer| layer.readable.as_ref()) {
                let as_bf16 = 2 * readable.shape.iter().product::<usize>() as u64;
                (total, size) = (total.saturating_add(as_bf16).saturating_sub(size), as_bf16);
            }
            layers.extend(candidate.taken.as_ref().map(|taken| (index, taken, size, None)));
        }
        // Weight error is nearly the same in every layer and ranks nothing. The ends of a stack are
        // known to be the sensitive part, so the middle goes first.
        let from_middle = |taken: &Taken| {
            taken.block.map_or(usize::MAX, |(number, count)| (2 * number + 1).abs_diff(count) * 1000 / count)
        };
        layers.sort_by_key(|&(index, taken, ..)| {
            (taken.rule.map(|(order, _)| order), from_middle(taken), candidates[index].key)
        });

        for &format in ladder {
            for (index, taken, size, chosen) in &mut layers {
                if total <= budget {
                    break;
                }
                let lowered =
                    self.entries(&candidates[*index], taken, format).map_or(*size, |entries| entries.byte_len());
                if lowered < *size {
                    (total, *size, *chosen) = (total.saturating_sub(*size - lowered), lowered, Some(format));
                }
            }
        }
        if total > budget {
            return Err(total);
        }
        let choices: Vec<_> = layers.into_iter().map(|(index, _, _, chosen)| (index, chosen)).collect();
        for (index, chosen) in choices {
            let candidate = &mut candidates[index];
            match chosen {
                Some(_) => candidate.reason = "lowered to fit the budget".to_owned(),
                None if candidate.format.is_some() => {
                    candidate.reason = "the budget has room for it as it is".to_owned()
                }
                None => {}
            }
            candidate.format = chosen;
        }
        Ok(())
    }
}
