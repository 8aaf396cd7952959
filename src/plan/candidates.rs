//! The formats that layers may get, from what the engine loads and what the machine runs.

use std::collections::BTreeMap;

use super::planner::Planner;
use crate::engine::{Conversion, Decision, Layer, Purpose, Reason};
use crate::format::{Element, Format};
use crate::options::{self, Budget, Measurement};

/// Measured formats that are this close to the fastest count as equally fast, and the most accurate of them wins.
const NEARLY_AS_FAST: f64 = 0.9;

pub(super) struct Candidates {
    /// A tier is the list of formats of one bit width, and the widest tier is first. A layer gets the first format in a
    /// tier that supports it. There are several tiers only under a budget, and none if no format is suitable.
    pub tiers: Vec<Vec<Format>>,
    /// The formats that the report may suggest for a layer that cannot use the requested one.
    alternatives: Vec<Format>,
}

/// A format for one layer.
pub(super) struct Choice<'a> {
    pub format: Format,
    /// The size of all the layer's tensors.
    pub bytes: u64,
    pub reason: Reason<'a>,
}

impl Candidates {
    pub fn tier(&self, index: usize) -> &[Format] {
        self.tiers.get(index).map_or(&[], Vec::as_slice)
    }
}

impl<'a> Planner<'a> {
    pub fn candidates(&self, layers: &[Layer]) -> Candidates {
        let request = self.request;
        if let Some(format) = request.format {
            let mut alternatives = self.engine.formats(&[]);
            alternatives.retain(|&other| other.bits() == 8 && other != format && !request.machine.has_failed(other));
            alternatives.sort_by_key(|&other| !is_integer(other));
            return Candidates { tiers: vec![self.with_fallbacks(format)], alternatives };
        }
        let (formats, purpose) = (self.engine.formats(layers), self.engine.purpose());
        let mut tiers = self.in_tiers(&formats, purpose);
        let has_budget =
            request.options.budget.is_some_and(|budget| budget != Budget::Gpu || request.machine.sm.is_some());
        if tiers.is_empty() && has_budget {
            // No format is fast on the target. A budget must still be met, so rank the formats for size instead.
            tiers = self.in_tiers(&formats, Purpose::Size);
        }
        // A recipe that lists its formats describes a fixed conversion, unless the caller lists other loadable formats.
        let is_fixed = !request.model.recipe.formats.is_empty() && request.options.loadable.is_none() && !has_budget;
        if is_fixed || !self.engine.mixes_formats() {
            tiers.iter_mut().for_each(|formats| formats.truncate(1));
        }
        Candidates { tiers, alternatives: Vec::new() }
    }

    fn with_fallbacks(&self, format: Format) -> Vec<Format> {
        let fallbacks = self.request.allowed(self.engine.fallbacks(format));
        [format]
            .into_iter()
            .chain(fallbacks.into_iter().filter(|&other| !self.request.machine.has_failed(other)))
            .collect()
    }

    /// Returns `least`, or else the narrowest wider format that is allowed, if a layer may have its own format.
    fn at_least(&self, least: Format) -> Option<Format> {
        let wider =
            || self.engine.formats(&[]).into_iter().filter(|it| it.bits() >= least.bits()).min_by_key(|it| it.bits());
        Some(least).filter(|&least| self.request.allows(least)).or_else(wider).filter(|_| self.engine.mixes_formats())
    }

    fn in_tiers(&self, formats: &[Format], purpose: Purpose) -> Vec<Vec<Format>> {
        // Each bit removed doubles the error, so narrower formats are used only under a budget or if there is no other.
        let widest = formats.iter().map(|format| format.bits()).max().unwrap_or(0);
        let narrowest = if self.request.options.budget.is_some() { 1 } else { widest };
        let tier = |bits| {
            let formats = formats.iter().copied().filter(|format| format.bits() == bits).collect();
            match &self.request.options.measured {
                Some(measured) => self.ranked_by_measurement(formats, purpose, measured),
                None => self.ranked_by_target(formats, purpose),
            }
        };
        (narrowest..=widest).rev().map(tier).filter(|formats| !formats.is_empty()).collect()
    }

    fn ranked_by_target(&self, mut formats: Vec<Format>, purpose: Purpose) -> Vec<Format> {
        let has_kernel = |format: &Format| self.request.machine.has_kernel(*format);
        match purpose {
            Purpose::Speed => formats.retain(has_kernel),
            Purpose::SpeedOrSize => formats.sort_by_key(|format| !has_kernel(format)),
            // A weight-only model prefers a format that the target has kernels for, because those dequantize faster.
            // Any other model prefers the integer formats: on a newer GPU, NVFP4 would round its activations to 4 bits.
            Purpose::Size
                if self.engine.purpose() == Purpose::Size && formats.iter().any(|format| format.bits() < 8) =>
            {
                formats.sort_by_key(|&format| (format == Format::Int4Convrot, !has_kernel(&format)));
            }
            Purpose::Size => formats.sort_by_key(|&format| !is_integer(format)),
        }
        formats
    }

    fn ranked_by_measurement(
        &self,
        mut formats: Vec<Format>,
        purpose: Purpose,
        measured: &BTreeMap<Format, Measurement>,
    ) -> Vec<Format> {
        let recipe = &self.request.model.recipe;
        formats.retain(|format| measured.contains_key(format));
        // INT4 has several times the divergence of W4A8, which no speed makes up for.
        if formats.contains(&Format::W4a8) && recipe.formats.first() != Some(&Format::Int4Convrot) {
            formats.retain(|&format| format != Format::Int4Convrot);
        }
        if purpose == Purpose::Size {
            formats.sort_by_key(|&format| format.bits() == 8 && !is_integer(format) && !recipe.has_users_formats());
            return formats;
        }
        // The timed layer has no outliers, so it hides the benefit of rotation: on a real model, plain INT8 has several
        // times the error. Plain INT8 is therefore used only for layers whose width cannot be rotated.
        let prefers_rotation = formats.contains(&Format::Int8Convrot) && !recipe.has_users_formats();
        let is_last_resort = |format: &Format| prefers_rotation && *format == Format::Int8;
        let is_faster = |format: &Format| options::is_faster(measured[format].speed);
        let is_for_speed = formats.iter().any(|format| is_faster(format) && !is_last_resort(format));
        if is_for_speed {
            formats.retain(is_faster);
        } else if purpose == Purpose::Speed && self.request.options.budget.is_none() {
            return Vec::new();
        }
        if prefers_rotation && !formats.contains(&Format::Int8Convrot) {
            formats.retain(|&format| format != Format::Int8);
        }
        // Below 8 bits the errors differ too much to trade them for speed, so the engine's order by accuracy is kept.
        let is_narrow = formats.iter().any(|format| format.bits() < 8);
        if !(is_for_speed && (is_narrow || formats.first() == recipe.formats.first())) {
            let speeds = formats.iter().filter(|format| !is_last_resort(format)).map(|format| measured[format].speed);
            let fastest = speeds.fold(0.0, f64::max);
            let rank = |format: &Format| {
                (is_last_resort(format), is_for_speed && measured[format].speed < NEARLY_AS_FAST * fastest)
            };
            formats.sort_by(|a, b| rank(a).cmp(&rank(b)).then(measured[a].error.total_cmp(&measured[b].error)));
        }
        formats
    }

    /// Chooses a selected layer's format from tier number `tier`, or returns why none is possible.
    pub fn choose(&self, layer: &Decision<'a>, candidates: &Candidates, tier: usize) -> Result<Choice<'a>, Reason<'a>> {
        let selection = layer.selection.as_ref().ok_or(Reason::NotListed)?;
        let shared = candidates.tier(tier);
        let (rule_format, at_least) = selection.rule.map_or((None, None), |(_, rule)| (rule.format, rule.at_least));
        let at_least = at_least.filter(|_| !self.request.budget_overrides_minimum(layer.weight.key, selection.kind));
        let is_too_narrow = |least: &Format| shared.first().is_some_and(|format| format.bits() < least.bits());
        let of_rule = match (rule_format, at_least.filter(is_too_narrow)) {
            (None, Some(least)) => Some(self.at_least(least).ok_or(Reason::NeedsAtLeast(least))?),
            _ => rule_format,
        };
        let of_rule = of_rule.map(|format| self.with_fallbacks(format));
        let is_of_rule = of_rule.is_some();
        let own = of_rule.or_else(|| self.engine.own_formats(&layer.weight.new_key, selection, shared));
        let is_named = is_of_rule || (own.is_none() && self.request.format.is_some());

        let mut first_cause = None;
        for &format in own.as_deref().unwrap_or(shared) {
            let conversion = Conversion { weight: &layer.weight, selection, format };
            let is_named = is_named && first_cause.is_none();
            match self
                .size_of(conversion)
                .and_then(|bytes| Ok((bytes, self.engine.check_kernel(conversion, is_named)?)))
            {
                Ok((bytes, caveat)) => {
                    let reason = match (first_cause, caveat) {
                        (Some(cause), _) => Reason::Fallback(Box::new(cause)),
                        (None, Some(caveat)) => Reason::Forced(Box::new(caveat)),
                        (None, None) if layer.weight.state.is_plain() => Reason::Selected,
                        (None, None) => Reason::Decoded(layer.weight.state),
                    };
                    let format = self.engine.stored_format(&layer.weight.new_key, &selection.source.shape, format);
                    return Ok(Choice { format, bytes, reason });
                }
                Err(reason @ Reason::HasFormat(_)) => return Err(reason),
                Err(cause) => first_cause = first_cause.or(Some(cause)),
            }
        }
        let cause = first_cause.ok_or(Reason::NoFormat)?;
        let fits = |conversion: &Conversion| {
            self.size_of(*conversion).is_ok() && self.engine.check_kernel(*conversion, false).is_ok()
        };
        // Suggest no alternative for an inaccurate layer, because another format might be just as inaccurate.
        let alternatives = candidates.alternatives.iter().filter(|_| !matches!(cause, Reason::Inaccurate(..)));
        Err(match alternatives.filter_map(|&format| layer.to(format)).find(fits) {
            Some(alternative) => Reason::WithAlternative(Box::new(cause), alternative.format),
            None => cause,
        })
    }

    /// The size of a converted layer, unless the engine, the machine or an earlier attempt has ruled its format out.
    pub fn size_of(&self, conversion: Conversion) -> Result<u64, Reason<'static>> {
        let Conversion { weight, selection, format } = conversion;
        let entries = self.entries(conversion)?;
        self.engine.check_tensors(conversion, &entries)?;
        if let Some(inaccuracy) = self.history.inaccuracy(weight.key, entries.packing.scheme) {
            let other = (*inaccuracy.layer != *weight.key).then(|| inaccuracy.layer.clone());
            return Err(Reason::Inaccurate(format, inaccuracy.error, other));
        }
        let failing = self.request.options.failing_shapes.get(&format);
        if let Some(shape) = selection.matrix().filter(|shape| failing.is_some_and(|shapes| shapes.contains(shape))) {
            return Err(Reason::FailingShape(format, shape));
        }
        Ok(self.engine.layer_size(&entries) * selection.cut.as_ref().map_or(1, |cut| cut.outputs()) as u64)
    }
}

/// The integer formats are decoded on any device, and are the most accurate at 8 bits.
fn is_integer(format: Format) -> bool {
    format.traits().element == Element::I8
}
