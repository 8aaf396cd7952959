//! The types that the planner and the engines use to describe a weight: its selection and its conversion.

use std::borrow::Cow;
use std::mem::discriminant;
use std::sync::Arc;

use super::reason::Reason;
use super::request::Request;
use crate::format::{Element, Family, Format, Packing, Scheme};
use crate::model::dialect::{
    self, Convention, Cut, Dialect, Entries, Quantized, Readable, State, Tool, UnsupportedShape,
};
use crate::model::profile::InputStats;
use crate::model::recipe::Rule;
use crate::model::survey;
use crate::options::LayerKind;

/// A matrix, or another tensor that the plan may convert.
pub(crate) struct Weight<'a> {
    pub key: &'a str,
    /// Its key once it is converted.
    pub new_key: Cow<'a, str>,
    pub state: &'a State,
}

/// How a weight is selected for conversion.
pub(crate) struct Selection<'a> {
    pub source: Readable,
    /// The recipe's rule and its index; none for a layer that only a budget selects, or that is dequantized.
    pub rule: Option<(usize, &'a Rule)>,
    /// The number of the weight's block, and the number of blocks in that stack.
    pub block: Option<(usize, usize)>,
    pub overflows_fp8: bool,
    /// The format, if any, in which the caller wants this layer's activations left unquantized.
    pub full_precision_in: Option<Format>,
    pub kind: LayerKind,
    /// Whether quantizing the layer costs a feature of the engine, so that a budget should take the others first.
    pub has_drawback: bool,
    /// How to split stacked experts into one layer per expert, if the engine needs that.
    pub cut: Option<Box<Cut>>,
}

impl Selection<'_> {
    pub fn without_rule(source: Readable) -> Self {
        Self {
            source,
            rule: None,
            block: None,
            overflows_fp8: false,
            full_precision_in: None,
            kind: LayerKind::Linear,
            has_drawback: false,
            cut: None,
        }
    }

    pub fn values(&self) -> usize {
        self.source.shape.iter().product()
    }

    /// Returns the rows and width of the matrix that a kernel multiplies, or `None` if there is no matmul.
    pub fn matrix(&self) -> Option<[usize; 2]> {
        self.source.shape[usize::from(self.source.is_stacked)..].try_into().ok().filter(|_| self.kind.uses_kernel())
    }
}

/// A weight before its format is chosen.
pub(crate) struct Layer<'a> {
    pub weight: Weight<'a>,
    pub selection: Result<Selection<'a>, Reason<'a>>,
}

pub(crate) struct Decision<'a> {
    pub weight: Weight<'a>,
    pub selection: Option<Selection<'a>>,
    /// The new format, or `None` if the weight is unchanged. Only a selected weight has one.
    pub format: Option<Format>,
    pub reason: Reason<'a>,
}

impl Decision<'_> {
    /// Returns the conversion to `format`, if the weight is selected.
    pub fn to(&self, format: Format) -> Option<Conversion<'_>> {
        Some(Conversion { weight: &self.weight, selection: self.selection.as_ref()?, format })
    }

    pub fn conversion(&self) -> Option<Conversion<'_>> {
        self.to(self.format?)
    }
}

/// The layers that get a quantized format.
pub(crate) fn quantizations<'d>(decisions: &'d [Decision]) -> impl Iterator<Item = Conversion<'d>> {
    decisions.iter().filter_map(Decision::conversion).filter(|conversion| !conversion.format.is_float())
}

/// A selected weight together with a format, which may be final or only a candidate.
#[derive(Clone, Copy)]
pub(crate) struct Conversion<'a> {
    pub weight: &'a Weight<'a>,
    pub selection: &'a Selection<'a>,
    pub format: Format,
}

impl<'a> Conversion<'a> {
    /// Returns the tensors that the dialect stores for this layer, or why it cannot have this format. For stacked
    /// experts that are split, the tensors are those of the first resulting layer.
    pub fn entries(self, request: &Request) -> Result<Entries, Reason<'static>> {
        let first = self.selection.cut.as_ref().and_then(|cut| cut.keys(self.weight.key).next());
        self.entries_under(request, first.as_deref().unwrap_or(&self.weight.new_key))
    }

    pub fn entries_under(self, request: &Request, key: &str) -> Result<Entries, Reason<'static>> {
        let Self { weight, selection, format } = self;
        if let Some(view) = &selection.source.view {
            let unsupported = Reason::UnsupportedShape(format, UnsupportedShape::ModuleView);
            let floats = request.dialect.entries(&dialect::Layer::plain(key, format, &view.shape)).ok();
            let mut entries = floats.filter(|_| format.is_float()).ok_or(unsupported)?;
            let Packing { rows, width, .. } = selection.source.packing;
            entries.packing = Packing { rows, width, ..entries.packing };
            return Ok(entries);
        }
        let cut_shape = selection.cut.as_ref().map(|cut| cut.output_shape());
        let layer = dialect::Layer {
            key,
            format,
            shape: cut_shape.as_deref().unwrap_or(&selection.source.shape),
            is_stacked: selection.source.is_stacked && selection.cut.as_ref().is_none_or(|cut| cut.is_restacked),
            full_precision: self.is_full_precision(),
            input_scale: self.recipe_input_scale(),
            input_range: self.input_range(request),
            rank: request.rank(),
        };
        let mut entries =
            request.dialect.entries(&layer).map_err(|unsupported| Reason::UnsupportedShape(format, unsupported))?;
        let Packing { scheme: source, rows, width, .. } = selection.source.packing;
        if source.family.is_ggml() && width != entries.packing.width {
            // Floats are the same bytes in rows of any width.
            entries.packing = Packing { rows, width, ..entries.packing };
            format.is_float().then_some(()).ok_or(Reason::UnsupportedShape(format, UnsupportedShape::Reshaped))?;
        }
        // Encoding a layer again in its current format would only add error.
        let same_family =
            source.family.is_ggml() || discriminant(&source.family) == discriminant(&entries.packing.scheme.family);
        let marked = weight.state.quantized().and_then(Quantized::marked_format);
        let is_marked_so = marked.is_none_or(|marked| marked.bits() == format.bits());
        let same_numbers = source.format() == Some(format) && same_family && is_marked_so;
        let gains_input_scale = layer.input_range.is_some() && self.input_scale(request).is_none();
        let stored_rank =
            selection.source.branch.as_ref().and_then(|keys| request.table.info(&keys[2])?.shape().last());
        let changes_rank = stored_rank.zip(request.options.rank).is_some_and(|(&stored, wanted)| stored != wanted);
        if same_numbers
            && !changes_rank
            && !self.has_saved_factors(request)
            && !gains_input_scale
            && source.family != Family::Unscaled
            && weight.state.dialect() == Some(request.dialect)
        {
            return Err(Reason::HasFormat(format));
        }
        if request.needs_input_scale(format) && layer.input_range.is_none() {
            return Err(Reason::NoInputScale);
        }
        if format.needs_profile() {
            if selection.kind != LayerKind::Linear || !request.aliases(weight.key).is_empty() {
                return Err(Reason::UnsupportedShape(format, UnsupportedShape::NotOrdinaryLinear));
            }
            let is_pending = request.options.profile_pending && request.profile.is_none();
            if !is_pending && !self.input_stats(request).is_some_and(|stats| stats.allows_smoothing()) {
                return Err(Reason::NotRecorded(format));
            }
        }
        Ok(entries)
    }

    /// Whether the new format can represent the source's codes and scales exactly.
    pub fn is_exact(self) -> bool {
        let Packing { scheme: old, width, .. } = self.selection.source.packing;
        let (new, is_matrix) = (self.format.scheme(width), self.selection.source.view.is_none());
        let gains_row_scales = old.family == Family::Tensor && Scheme { family: Family::Rows, ..old } == new;
        is_matrix && !self.format.is_float() && (old == new || gains_row_scales)
    }

    /// Whether a saved module's codes are copied for a serving engine, instead of being rounded again. That is
    /// impossible if the engine needs one tensor scale for several layers.
    pub fn keeps_codes(self, request: &Request) -> bool {
        let shares_scale =
            || self.format.traits().family.has_tensor_scale() && dialect::scale_group(&self.weight.new_key).is_some();
        let is_exact = self.is_exact() && !self.has_saved_factors(request);
        request.route.is_saved_modules && request.dialect.has_config() && is_exact && !shares_scale()
    }

    /// Whether the source is a saved module with smoothing factors, and is being converted for another engine.
    pub fn has_saved_factors(self, request: &Request) -> bool {
        request.leaves_modules() && survey::pre_quant_scale(request.table, self.weight.key).is_some()
    }

    /// Whether the layer's marker tells the engine to leave its activations unquantized.
    pub fn is_full_precision(self) -> bool {
        let is_fp8 = |format| matches!(format, Format::Fp8 | Format::Fp8E5m2);
        // On an FP8 layer the flag guards against FP8's limited range. Other formats scale activations dynamically.
        let still_holds = |layer: &Quantized| is_fp8(self.format) || !layer.marked_format().is_some_and(is_fp8);
        let was = self.weight.state.quantized().is_some_and(|layer| layer.is_full_precision() && still_holds(layer));
        was || (self.selection.overflows_fp8 && is_fp8(self.format))
            || self.selection.full_precision_in == Some(self.format)
    }

    /// Whether a profile should have data for this layer. An embedding has none, even if a llama.cpp recipe selects it
    /// by a rule.
    pub fn has_inputs(self) -> bool {
        self.selection.kind != LayerKind::Embedding && !self.weight.key.ends_with("token_embd.weight")
    }

    /// Returns the profile's statistics of the layer's inputs. Those of a tied embedding are its head's.
    pub fn input_stats<'r>(self, request: &'r Request) -> Option<&'r Arc<InputStats>> {
        let is_layer = self.selection.kind != LayerKind::Embedding && !self.format.is_float();
        let profile = request.profile.as_ref().filter(|_| is_layer)?;
        let of_alias = || request.aliases(self.weight.key).iter().find_map(|key| profile.entry(key));
        let stats = profile.entry(&self.weight.new_key).or_else(of_alias)?;
        let calibrates_experts = self.format.is_ggml() || self.selection.kind == LayerKind::Experts;
        if let Some(cut) = &self.selection.cut {
            return (stats.is_stacked() && stats.fits(cut.experts, cut.shape[1])).then_some(stats);
        }
        let fits = match self.selection.source.shape[..] {
            [_, width] => stats.fits(1, width),
            [experts, _, width] => calibrates_experts && stats.fits(experts, width),
            _ => false,
        };
        fits.then_some(stats)
    }

    /// Returns the input magnitude from which the layer's input scale is computed, if the profile provides one.
    pub fn input_range(self, request: &Request) -> Option<f32> {
        let needs_scale =
            request.needs_input_scale(self.format) || (self.format == Format::Fp8 && request.dialect.is_comfy());
        self.input_stats(request)
            .filter(|_| needs_scale && !self.selection.source.is_stacked)
            .and_then(|stats| stats.reach())
    }

    pub fn recipe_input_scale(self) -> Option<f32> {
        self.selection.rule.and_then(|(_, rule)| rule.input_scale)
    }

    /// The source's calibrated input scale, if it has one.
    pub fn input_scale<'r>(self, request: &Request<'r>) -> Option<&'r str> {
        request.survey.input_scale(self.weight.key)
    }

    /// Returns the key of the source's input scale, if that scale is still valid for the new format.
    pub fn reusable_input_scale<'r>(self, request: &Request<'r>) -> Option<&'r str> {
        let key = self.input_scale(request).filter(|key| !key.ends_with("input_global_scale"))?;
        let scheme = self.selection.source.packing.scheme;
        let was_for_fp8 = scheme.is_float() || (scheme.element == Element::E4m3 && scheme.family != Family::Mx);
        let is_one_float =
            |info: &crate::table::TensorInfo| info.elements() == 1 && Element::of_float(info.dtype()).is_some();
        let is_replaced = request.dialect == Dialect::ComfyLegacy && self.recipe_input_scale().is_some();
        // quanto's input scale may be meant for INT8 activations.
        let is_quanto = |layer: &Quantized| matches!(layer.convention, Convention::Tool(Tool::Quanto));
        let holds = self.format == Format::Fp8
            && !self.weight.state.quantized().is_some_and(is_quanto)
            && was_for_fp8
            && !is_replaced
            && self.input_range(request).is_none()
            && request.dialect.input_scale_name().is_some()
            && request.table.info(key).is_some_and(is_one_float)
            && survey::pre_quant_scale(request.table, self.weight.key).is_none();
        holds.then_some(key)
    }
}
