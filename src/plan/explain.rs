//! Turns the per-layer decisions into a report, with its notes and its rows.

use indexmap::IndexMap;

use super::budget::Fit;
use super::candidates::Candidates;
use super::planner::Planner;
use super::profiling;
use super::report::{KeptQuantized, LayerReport, Report, ReportSummary, SpeedBasis, Work};
use crate::engine::{Conversion, Decision, Purpose, Reason, Summary, quantizations};
use crate::format::{Format, Quality};
use crate::kernels::cuda;
use crate::options::{Backend, EngineName};
use crate::support::message::{self, Code, Message};
use crate::support::text;

/// Builds the report's rows. Consuming `decisions` lets the rows reuse their memory.
pub(super) fn rows(decisions: Vec<Decision>) -> Vec<LayerReport> {
    let row = |layer: Decision| LayerReport {
        name: layer.weight.key.to_owned(),
        format: layer.format,
        source_format: layer.weight.state.quantized().and_then(|stored| stored.format()),
        source_is_full_precision: layer.weight.state.quantized().is_some_and(|stored| stored.is_full_precision()),
        reason: layer.reason.to_string(),
        code: layer.reason.code(),
        cause: layer.reason.underlying_code(),
        output_error: None,
    };
    let mut rows: Vec<_> = decisions.into_iter().map(row).collect();
    rows.shrink_to_fit();
    rows
}

/// The results of the planning phases, apart from the decisions.
pub(super) struct Found<'a> {
    pub candidates: &'a Candidates,
    pub fit: Option<Fit>,
    /// The next wider format, if it missed the budget, and the size that it would need.
    pub wider: Option<(Format, u64)>,
    /// A message for each `include` or `exclude` pattern that matched nothing.
    pub unmatched: &'a [String],
    pub summary: Summary,
    pub has_work: bool,
    pub bytes_after: u64,
}

impl Planner<'_> {
    /// Builds the report, except for its rows.
    pub fn report(&self, decisions: &[Decision], mut found: Found) -> Report {
        let (request, profile) = (self.request, profiling::describe(self, decisions));
        let kept = self.kept_in_floats(decisions);
        let mut warnings = Vec::from_iter(self.about_the_budget(decisions, found.candidates, found.fit));
        warnings.extend(found.unmatched.iter().map(|text| Code::UnmatchedPattern.message(text)));
        warnings.extend(self.about_inaccurate_layers(decisions));
        warnings.append(&mut found.summary.warnings);
        if !matches!(found.fit, Some(Fit::Within { .. })) {
            let about_shapes = self.about_unsupported_shapes(decisions, found.bytes_after);
            warnings.extend(about_shapes.or_else(|| self.about_little_saving(decisions, &kept)));
        }
        warnings.extend(profiling::warnings(request, decisions, profile.as_ref()));
        let ((note_codes, notes), (warning_codes, warnings)) =
            (message::split(self.notes(decisions, &found)), message::split(warnings));

        let converted = || decisions.iter().filter_map(Decision::conversion);
        let blocks = || converted().filter_map(|layer| Some(layer.selection.block?.0));
        let (engines, Found { summary, bytes_after, .. }) = (self.engine.names(), found);
        // The first line of the report must not name an engine that cannot load the result, if another one can.
        let loads_it = |engine: &&EngineName| summary.loaded_by.iter().any(|name| name.parse().ok() == Some(**engine));
        let none_loads_it = !engines.iter().any(|engine| loads_it(&engine));
        let titles = engines.iter().filter(|engine| none_loads_it || loads_it(engine)).map(|engine| engine.title());
        let speedup =
            summary.speed.filter(|_| !summary.speed_is_unknown).and_then(|speed| self.speedup(decisions, speed));
        let expected_error = self.expected_error(decisions);
        Report {
            summary: ReportSummary::default(),
            engine: text::list(&engines),
            engine_title: text::list_with_and(titles),
            recipe: request.model.recipe.name.clone(),
            prefix: request.model.prefix.clone(),
            dialect: request.dialect,
            target: request.machine.sm.map(|sm| sm.to_string()),
            converted: converted().count(),
            blocks: blocks().min().zip(blocks().max()).map(Into::into),
            kept: kept.by_code,
            kept_by_cause: kept.by_cause,
            kept_for_width: decisions.iter().filter(|layer| layer.reason.is_width()).count(),
            kept_quantized: self.kept_quantized(decisions),
            speed_basis: match request.options.measured {
                _ if summary.speed_is_unknown => SpeedBasis::Unknown,
                Some(_) => SpeedBasis::Measured,
                None => SpeedBasis::Target,
            },
            bytes_before: request.table.byte_len().saturating_sub(request.options.decoded_bytes),
            bytes_after,
            speed: summary.speed,
            speedup,
            faster_format: speedup.and_then(|speedup| self.faster_format(decisions, speedup)),
            expected_error,
            expected_quality: expected_error.map(Quality::of_error),
            has_decoded_layers: request.options.decoded_bytes > 0,
            error: None,
            profile,
            notes,
            note_codes,
            warnings,
            warning_codes,
            config: summary.config,
            engines: summary.loaded_by,
            left_out: Vec::new(),
            work: Work::default(),
            layers: Vec::new(),
        }
    }

    /// Counts by layout the selected layers that are skipped because they are already quantized. The most common layout
    /// is first.
    fn kept_quantized(&self, decisions: &[Decision]) -> Vec<KeptQuantized> {
        // Each layout, and how many of its layers are fast.
        let mut layouts: IndexMap<String, (KeptQuantized, usize)> = IndexMap::new();
        for decision in decisions {
            let is_kept =
                matches!(decision.reason, Reason::Stored(_) | Reason::HasFormat(_)) && decision.selection.is_none();
            let Some(layer) = decision.weight.state.quantized().filter(|_| is_kept) else { continue };
            let bits = layer.format().map(Format::bits);
            let first =
                |layout: &String| (KeptQuantized { layout: layout.clone(), bits, layers: 0, is_fast: false }, 0);
            let (kept, fast) = layouts.entry(layer.to_string()).or_insert_with_key(first);
            // Without a marker, or with one that requires full precision, the weight is dequantized for every matmul.
            let multiplied = layer.marked_format().and(layer.format()).filter(|_| !layer.is_full_precision());
            kept.layers += 1;
            *fast += usize::from(multiplied.is_some_and(|format| self.request.machine.is_native(format)));
            kept.is_fast = 2 * *fast >= kept.layers;
        }
        layouts.sort_by(|_, (a, _), _, (b, _)| b.layers.cmp(&a.layers));
        layouts.into_values().map(|(kept, _)| kept).collect()
    }

    /// Returns the notes that explain the plan.
    fn notes(&self, decisions: &[Decision], found: &Found) -> Vec<Message> {
        let (request, mut notes) = (self.request, found.summary.notes.clone());
        let is_selected = decisions.iter().any(|layer| layer.selection.is_some());
        if !is_selected && !notes.is_empty() {
            // The engine's note already explains why nothing is converted.
            return notes;
        }
        if is_selected && found.candidates.tiers.is_empty() && quantizations(decisions).next().is_none() {
            notes.push(Code::NoFormat.message(self.no_format()));
        } else if !(found.has_work || (request.changes_container() && request.dequantizes())) {
            notes.push(Code::NothingToConvert.message(self.nothing_to_convert(decisions)));
            notes.extend(self.recipe_mismatch(decisions));
        }
        if !request.obeys_recipe() && request.model.recipe.name == "generic" {
            let advice =
                if is_selected { "" } else { " To quantize every linear layer, set the recipe to all-linear." };
            notes.push(Code::GenericRecipe.message(format!(
                "No built-in recipe matches this model, so the generic one is used. It selects the large layers in repeated blocks.{advice}"
            )));
        }
        if let Some(Fit::Within { budget }) = found.fit.filter(|_| request.options.preset().is_none()) {
            let mut text = format!(
                "The model {}fits your budget of {}",
                if found.has_work { "" } else { "already " },
                text::size(budget)
            );
            if let outside @ 1.. = request.table.byte_len().saturating_sub(self.source_size()) {
                text += &format!(", not counting {} of other tensors, such as a VAE", text::size(outside));
            }
            if let Some((format, size)) = found.wider {
                text += &format!(". The more accurate {format} would need {} ({size} bytes)", text::size(size));
            }
            notes.push(Code::WithinBudget.message(text + "."));
        }
        if request.options.decoded_bytes > 0 {
            notes.push(Code::Requantized.message(
                "Layers that were quantized in the input were dequantized for merging. They keep the error that they had.",
            ));
        }
        notes.extend(self.about_fallbacks(decisions));
        let converted = || decisions.iter().filter_map(Decision::conversion);
        let needs_cpu = |layer: Conversion| {
            let source = layer.selection.source.packing;
            !cuda::has_kernel(source.scheme, Some(layer.format.scheme(source.width)))
        };
        if request.options.backend == Some(Backend::Cuda) && converted().any(needs_cpu) {
            notes.push(
                Code::CpuOnly.message("Some of these formats have no GPU encoder, so the CPU converts those layers."),
            );
        }
        let loses_scale = |layer: &Conversion| {
            layer.input_scale(request) != layer.reusable_input_scale(request) && layer.input_range(request).is_none()
        };
        if let Some(keys) = text::name_layers(converted().filter(loses_scale).filter_map(|it| it.input_scale(request)))
        {
            let text = format!("Input scales that do not apply to the new format are dropped: {keys}.");
            notes.push(Code::InputScalesDropped.message(text));
        }
        notes.extend(profiling::note(request));
        notes.extend(self.about_smoothing(decisions));
        notes
    }

    /// Explains why some layers do not get the format that was named, which the first line of the report shows.
    fn about_fallbacks(&self, decisions: &[Decision]) -> Option<Message> {
        let mut fallbacks = decisions.iter().filter_map(|layer| match &layer.reason {
            Reason::Fallback(cause) if self.request.format.is_some() => Some((layer.weight.key, cause)),
            _ => None,
        });
        let (key, cause) = fallbacks.next()?;
        let layers = text::count(1 + fallbacks.count(), "layer");
        Some(
            Code::UnsupportedShape
                .message(format!("Another format is used for {layers}. For example, '{key}': {cause}.")),
        )
    }

    /// Returns a note if the requested recipe matches no weight.
    fn recipe_mismatch(&self, decisions: &[Decision]) -> Option<Message> {
        let (recipe, key) = (&self.request.model.recipe, decisions.last()?.weight.key);
        let matches_none = decisions.iter().all(|layer| matches!(layer.reason, Reason::NotListed));
        let purpose = if recipe.description.is_empty() { String::new() } else { format!(" ({})", recipe.description) };
        (matches_none && self.request.obeys_recipe()).then(|| {
            Code::RecipeMismatch.message(format!(
                "The recipe {}{purpose} matches none of the model's tensor names, such as '{key}'. Remove the \
                 recipe option to detect the model automatically.",
                recipe.name
            ))
        })
    }

    /// Explains why `auto` found no format.
    fn no_format(&self) -> String {
        let (options, machine) = (self.request.options, &self.request.machine);
        let is_for_speed =
            self.engine.purpose() == Purpose::Speed && options.budget.is_none_or(|_| options.measured.is_none());
        let save_memory = match options.budget {
            Some(_) => "To save memory anyway, choose a format.",
            None => "To save memory anyway, choose a format or a budget.",
        };
        match (machine.sm, &machine.no_gpu_reason) {
            _ if options.measured.is_some() && is_for_speed => {
                format!("No format is faster on this machine. {save_memory}")
            }
            _ if options.measured.is_some() => "None of the formats works on this machine.".to_owned(),
            _ if !is_for_speed => "The engine cannot load this model in any of the available formats.".to_owned(),
            (Some(sm), _)
                if self.request.allows(Format::Fp8) && machine.is_native(Format::Fp8) && options.profile.is_none() =>
            {
                format!("The only fast format on {sm} with this software is fp8, which needs a profile. {save_memory}")
            }
            (Some(sm), _) => match &self.request.loadable {
                Some(loadable) => {
                    format!("None of the loadable formats ({}) is faster on {sm}. {save_memory}", text::list(loadable))
                }
                None => format!("No format is faster on {sm} with this software. {save_memory}"),
            },
            (None, reason) => {
                let cause = reason
                    .as_ref()
                    .map_or("The target has no NVIDIA GPU".to_owned(), |it| format!("No GPU was found ({it})"));
                // A caller that sets `native` runs the model itself, so suggesting another target would not help its
                // user.
                match options.native {
                    Some(_) => format!("{cause}. {save_memory}"),
                    None => format!(
                        "{cause}. Choose a format, or set target to the GPU that will run the model, such as sm_120."
                    ),
                }
            }
        }
    }

    /// Explains why no layer is converted, by listing the most common reasons.
    fn nothing_to_convert(&self, decisions: &[Decision]) -> String {
        if self.request.dequantizes() && decisions.iter().all(|layer| layer.weight.state.is_plain()) {
            return "A float format only dequantizes, and the input has no quantized layers.".to_owned();
        }
        let mut counts: IndexMap<String, usize> = IndexMap::new();
        decisions.iter().for_each(|layer| *counts.entry(layer.reason.to_string()).or_default() += 1);
        counts.sort_by(|_, a, _, b| b.cmp(a));
        let reasons: Vec<_> = counts
            .iter()
            .take(4)
            .map(|(reason, &count)| format!("{}: {reason}", text::count(count, "layer")))
            .collect();
        let reasons =
            if reasons.is_empty() { "no unquantized layers were found".to_owned() } else { reasons.join("; ") };
        format!("There is nothing to convert ({reasons}).")
    }
}
