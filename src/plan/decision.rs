//! What the phases hand to each other: a weight, how the recipe takes it, and what becomes of it.

use std::borrow::Cow;
use std::mem::discriminant;
use std::sync::Arc;

use super::reason::Reason;
use super::request::Request;
use crate::engine::{self as consumer, KernelNeed, Release, ShapeRead};
use crate::format::{Element, Family, Format, Packing};
use crate::model::dialect::{
    Convention, Cut, Dialect, Entries, Layer, Misfit, Quantized, Readable, State, Tool, sibling,
};
use crate::model::profile::InputStats;
use crate::model::recipe::Rule;
use crate::model::survey;

/// A matrix, or another tensor that the plan may convert.
pub(super) struct Weight<'a> {
    pub key: &'a str,
    /// Its key once it is converted.
    pub new_key: Cow<'a, str>,
    pub state: &'a State,
}

/// How the recipe takes a weight.
pub(super) struct Taken<'a> {
    pub source: Readable,
    /// The rule and its index; none for a token table, or a layer that is only dequantized.
    pub rule: Option<(usize, &'a Rule)>,
    /// Its block's number, and the number of blocks in that stack.
    pub block: Option<(usize, usize)>,
    pub shape_read: ShapeRead,
    pub overflows_fp8: bool,
    /// A token table is looked up, not multiplied. It has its own format, and only a budget lowers it.
    pub is_token_table: bool,
    /// For a bank that becomes a layer for each expert.
    pub cut: Option<Box<Cut>>,
}

impl Taken<'_> {
    /// A layer that no rule governs.
    pub fn without_rule(source: Readable) -> Self {
        Self {
            source,
            rule: None,
            block: None,
            shape_read: ShapeRead::default(),
            overflows_fp8: false,
            is_token_table: false,
            cut: None,
        }
    }
}

pub(super) struct Selected<'a> {
    pub weight: Weight<'a>,
    pub verdict: Result<Taken<'a>, Reason<'a>>,
}

pub(super) enum Outcome<'a> {
    /// The recipe does not take it.
    Left,
    /// The recipe takes it, but it stays.
    Spared(Taken<'a>),
    Converted(Taken<'a>, Format),
}

impl<'a> Outcome<'a> {
    pub fn into_taken(self) -> Option<Taken<'a>> {
        match self {
            Self::Left => None,
            Self::Spared(taken) | Self::Converted(taken, _) => Some(taken),
        }
    }
}

pub(super) struct Decision<'a> {
    pub weight: Weight<'a>,
    pub outcome: Outcome<'a>,
    pub reason: Reason<'a>,
}

impl<'a> Decision<'a> {
    pub fn taken(&self) -> Option<&Taken<'a>> {
        match &self.outcome {
            Outcome::Left => None,
            Outcome::Spared(taken) | Outcome::Converted(taken, _) => Some(taken),
        }
    }

    pub fn conversion(&self) -> Option<Conversion<'_>> {
        match &self.outcome {
            Outcome::Converted(taken, format) => Some(Conversion { weight: &self.weight, taken, format: *format }),
            Outcome::Left | Outcome::Spared(_) => None,
        }
    }

    /// The format that it gets.
    pub fn format(&self) -> Option<Format> {
        self.conversion().map(|conversion| conversion.format)
    }
}

/// The layers that get a quantized format.
pub(super) fn quantizations<'d>(decisions: &'d [Decision]) -> impl Iterator<Item = Conversion<'d>> {
    decisions.iter().filter_map(Decision::conversion).filter(|conversion| !conversion.format.is_float())
}

/// A legacy file has one flag, so if one layer needs full precision, all get it.
pub(super) fn flags_all_layers(request: &Request, decisions: &[Decision]) -> bool {
    request.dialect == Dialect::ComfyLegacy && quantizations(decisions).any(Conversion::is_full_precision)
}

/// A taken weight in some format, decided or only considered.
#[derive(Clone, Copy)]
pub(super) struct Conversion<'a> {
    pub weight: &'a Weight<'a>,
    pub taken: &'a Taken<'a>,
    pub format: Format,
}

impl<'a> Conversion<'a> {
    /// The entries that it would have, or why it cannot have this format. Of a bank that is cut, its first layer's.
    pub fn entries(self, request: &Request) -> Result<Entries, Reason<'static>> {
        let first = self.taken.cut.as_ref().and_then(|cut| cut.keys(self.weight.key).next());
        self.entries_under(request, first.as_deref().unwrap_or(&self.weight.new_key))
    }

    pub fn entries_under(self, request: &Request, key: &str) -> Result<Entries, Reason<'static>> {
        let Self { weight, taken, format } = self;
        let layer = Layer {
            key,
            format,
            shape: taken.cut.as_ref().map_or(&taken.source.shape[..], |cut| &cut.shape),
            is_bank: taken.source.is_bank && taken.cut.is_none(),
            full_precision: self.is_full_precision(),
            input_scale: self.recipes_input_scale(),
            input_reach: self.input_reach(request),
        };
        let mut entries = request.dialect.entries(&layer).map_err(|misfit| Reason::Misfit(format, misfit))?;
        let Packing { scheme: source, rows, width, .. } = taken.source.packing;
        if source.family.is_ggml() && width != entries.packing.width {
            // Floats are the same bytes in rows of any width.
            entries.packing = Packing { rows, width, ..entries.packing };
            format.is_float().then_some(()).ok_or(Reason::Misfit(format, Misfit::Reshaped))?;
        }
        let is_padded = entries.packing.stored_rows() != entries.packing.rows;
        let ShapeRead { columns, rows } = taken.shape_read;
        if (columns && format.bits() < 8) || ((columns || rows) && is_padded) {
            return Err(Reason::ShapeIsRead(format));
        }
        // Encoding a layer again in the format that it has would only add error.
        let same_family =
            source.family.is_ggml() || discriminant(&source.family) == discriminant(&entries.packing.scheme.family);
        let marked = weight.state.quantized().and_then(Quantized::marked_format);
        let is_marked_so = marked.is_none_or(|marked| marked.bits() == format.bits());
        let same_numbers = source.format() == Some(format) && same_family && is_marked_so;
        let gains_input_scale = layer.input_reach.is_some() && self.input_scale(request).is_none();
        if same_numbers
            && !gains_input_scale
            && source.family != Family::Unscaled
            && weight.state.dialect() == Some(request.dialect)
        {
            return Err(Reason::HasFormat(format));
        }
        if request.is_calibrated(format) && layer.input_reach.is_none() {
            return Err(Reason::NotInProfile);
        }
        if let Some(ruin) = request.history.ruin(weight.key, entries.packing.scheme) {
            let other = (*ruin.layer != *weight.key).then(|| ruin.layer.clone());
            return Err(Reason::Inaccurate(format, ruin.error, other));
        }
        // A token table is looked up, so no kernel multiplies it.
        if let Some(&shape) = layer.shape.last_chunk().filter(|_| !taken.is_token_table)
            && request.options.failing_shapes.get(&format).is_some_and(|shapes| shapes.contains(&shape))
        {
            return Err(Reason::FailingShape(format, shape));
        }
        Ok(entries)
    }

    /// Whether ComfyUI is to leave its activations unquantized.
    pub fn is_full_precision(self) -> bool {
        let is_fp8 = |format| matches!(format, Format::Fp8 | Format::Fp8E5m2);
        // An FP8 layer's flag is about FP8's range. Other formats scale their activations as they come.
        let still_holds = |layer: &Quantized| is_fp8(self.format) || !layer.marked_format().is_some_and(is_fp8);
        let was = self.weight.state.quantized().is_some_and(|layer| layer.is_full_precision() && still_holds(layer));
        was || (self.taken.overflows_fp8 && is_fp8(self.format))
    }

    /// Whether its consumer quantizes the activations too, and multiplies the codes, where the GPU can.
    pub fn uses_kernel(self, request: &Request) -> bool {
        let is_text_encoder = request.gains_memory_only() || request.comfyui.is_in_text_encoder(&self.weight.new_key);
        let is_told_not_to = request.dialect.is_comfy() && self.is_full_precision();
        !is_text_encoder && !is_told_not_to && request.quantizes_activations(self.format)
    }

    /// Whether ComfyUI would round its activations to FP8 with no scale, and so clip them at 448.
    pub fn clips(self, request: &Request) -> bool {
        let has_scale = || {
            let is_written = request.dialect == Dialect::ComfyLegacy && self.recipes_input_scale().is_some();
            is_written || self.input_reach(request).is_some() || self.lasting_input_scale(request).is_some()
        };
        self.format == Format::Fp8 && request.is_for_comfyui() && self.uses_kernel(request) && !has_scale()
    }

    /// What ComfyUI's kernel for the format needs, and this layer lacks.
    pub fn unmet_need(self, request: &Request) -> Option<KernelNeed> {
        let source = &self.taken.source;
        let matrix = source.shape[usize::from(source.is_bank)..].try_into().ok()?;
        let has_bias = || request.table.get(&sibling(&self.weight.new_key, "bias")).is_some();
        let mut need = consumer::unmet_need(self.format, matrix, has_bias)?;
        // A caller that has measured the formats finds out for itself which shapes fail.
        need.raises |= self.format == Format::W4a8
            && request.is_for_comfyui()
            && request.options.measured.is_none()
            && request.options.comfyui.is_none_or(Release::may_raise_on_w4a8_widths);
        (request.has_kitchens_kernels() && self.uses_kernel(request)).then_some(need)
    }

    /// What the profile has recorded of its inputs. A token table has none, though it may be a head's weight too.
    pub fn input_stats<'r>(self, request: &'r Request) -> Option<&'r Arc<InputStats>> {
        let is_layer = !self.taken.is_token_table && !self.format.is_float();
        let stats = request.profile.as_ref().filter(|_| is_layer)?.entry(&self.weight.new_key)?;
        let fits = match self.taken.source.shape[..] {
            [_, width] => stats.fits(1, width),
            [experts, _, width] => self.format.is_ggmls() && stats.fits(experts, width),
            _ => false,
        };
        fits.then_some(stats)
    }

    /// The magnitude for the scale of its input, if the profile gives it one.
    pub fn input_reach(self, request: &Request) -> Option<f32> {
        let takes_one =
            request.is_calibrated(self.format) || (self.format == Format::Fp8 && request.dialect.is_comfy());
        self.input_stats(request).filter(|_| takes_one).and_then(|stats| stats.reach())
    }

    pub fn recipes_input_scale(self) -> Option<f32> {
        self.taken.rule.and_then(|(_, rule)| rule.input_scale)
    }

    /// The source's calibrated input scale, if it has one.
    pub fn input_scale<'r>(self, request: &Request<'r>) -> Option<&'r str> {
        request.survey.input_scale(self.weight.key)
    }

    /// The same, if it still holds: it maps the same inputs to the same range.
    pub fn lasting_input_scale<'r>(self, request: &Request<'r>) -> Option<&'r str> {
        let key = self.input_scale(request).filter(|key| !key.ends_with("input_global_scale"))?;
        let scheme = self.taken.source.packing.scheme;
        let was_for_fp8 = scheme.is_float() || (scheme.element == Element::E4m3 && scheme.family != Family::Mx);
        let is_one_float =
            |info: &crate::table::TensorInfo| info.elements() == 1 && Element::of_float(info.dtype()).is_some();
        let is_replaced = request.dialect == Dialect::ComfyLegacy && self.recipes_input_scale().is_some();
        // quanto's may be for activations in INT8.
        let is_quanto = |layer: &Quantized| matches!(layer.convention, Convention::Tool(Tool::Quanto));
        let holds = self.format == Format::Fp8
            && !self.weight.state.quantized().is_some_and(is_quanto)
            && was_for_fp8
            && !is_replaced
            && self.input_reach(request).is_none()
            && request.dialect.input_scale_name().is_some()
            && request.table.info(key).is_some_and(is_one_float)
            && survey::pre_quant_scale(request.table, self.weight.key).is_none();
        holds.then_some(key)
    }
}
