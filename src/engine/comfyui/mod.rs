//! ComfyUI's own loader.

mod catalogue;
mod patterns;
mod shapes;
mod warnings;

use super::interface::{Engine, Purpose, SmoothingSupport, Speed, Summary};
use super::kitchen;
use super::layer::{Conversion, Decision, Layer, Selection, Weight, quantizations};
use super::reason::{KernelNeed, Reason, Requirement};
use super::request::Request;
use crate::format::Format;
use crate::kernels::gpu::Sm;
use crate::model::dialect::{self, Convention, Dialect, Entries, Entry, Quantized, State};
use crate::model::recipe::Kind;
use crate::options::{EngineName, LayerKind, Release};
use crate::support::error::Result;
pub(crate) use catalogue::{
    Loading, Models, ShapeRead, has_diffusers_names, loads, refuse_diffusers_names, release, version,
};
use patterns::Listed;
pub(crate) use shapes::ListedShapes;
pub(crate) use warnings::about_format;

pub(super) struct ComfyUi<'a> {
    request: &'a Request<'a>,
    release: Release,
    /// The models that ComfyUI would detect in the table.
    models: Models,
    shapes: ListedShapes<'a>,
    overflows_fp8: Listed<'a>,
}

impl<'a> ComfyUi<'a> {
    pub fn new(request: &'a Request<'a>) -> Result<Self> {
        let (model, protects_all) = (&request.model, request.model.recipe.protect_all_families);
        Ok(Self {
            request,
            release: if let Some(EngineName::ComfyUi(Some(named))) = request.named_engine { named } else { release() },
            models: if request.dequantizes() { Models::default() } else { Models::find(&request.survey.names()) },
            shapes: ListedShapes::new(model, protects_all)?,
            overflows_fp8: Listed::new(model, |recipe| &recipe.fp8_full_precision, false)?,
        })
    }

    fn is_legacy(&self) -> bool {
        self.request.dialect == Dialect::ComfyLegacy
    }

    /// Returns how ComfyUI loads the weight `key` once it is quantized. The `checked` option overrides the catalogue.
    fn loading(&self, key: &str) -> Loading {
        if self.request.options.checked { Loading::Quantized } else { self.models.loading(key) }
    }

    /// Whether ComfyUI runs a quantized matmul for this layer on a GPU that supports one. It never does in a text
    /// encoder.
    fn uses_kernel(&self, layer: Conversion) -> bool {
        self.purpose() == Purpose::Speed
            && !layer.is_full_precision()
            && !self.models.is_in_text_encoder(&layer.weight.new_key)
    }

    /// Whether the activations would be rounded to FP8 with no scale, and so be clipped at 448.
    fn clips(&self, layer: Conversion) -> bool {
        let has_scale = || {
            (self.is_legacy() && layer.recipe_input_scale().is_some())
                || layer.input_range(self.request).is_some()
                || layer.reusable_input_scale(self.request).is_some()
        };
        layer.format == Format::Fp8 && self.uses_kernel(layer) && !has_scale()
    }

    /// Whether `auto` avoids FP8 without input scales. It does not if the user's recipe lists the formats, or in the
    /// legacy dialect, which has only FP8.
    fn avoids_clipping(&self) -> bool {
        !self.is_legacy() && self.purpose() == Purpose::Speed && !self.request.model.recipe.has_users_formats()
    }

    fn unmet_need(&self, layer: Conversion) -> Option<KernelNeed> {
        let need = kitchen::unmet_need_of(self.request, layer);
        // A caller that has measured the formats finds out for itself which shapes fail.
        let is_fragile = layer.format == Format::W4a8
            && self.release.may_raise_on_w4a8_widths()
            && self.request.options.measured.is_none();
        let need = if is_fragile {
            need.map(|need| KernelNeed { raises: true, ..need }).or_else(|| self.w4a8_width_limit(layer))
        } else {
            need
        };
        need.filter(|_| self.uses_kernel(layer))
    }

    /// The older kernel holds a whole row, and some scratch space, in shared memory as F32.
    fn w4a8_width_limit(&self, layer: Conversion) -> Option<KernelNeed> {
        let shared_kib = match self.request.machine.sm {
            Some(Sm(75)) => 64,
            Some(Sm(80 | 87)) => 163,
            Some(Sm(90..=103)) => 227,
            _ => 99,
        };
        let ([_, size], limit) = (layer.selection.matrix()?, shared_kib * 1024 / 4 - 2048);
        (size >= limit as usize).then_some(KernelNeed {
            is_width: true,
            size,
            requirement: Requirement::Under(limit),
            raises: true,
        })
    }

    fn shape_read(&self, weight: &Weight) -> ShapeRead {
        ShapeRead::of(&weight.new_key, &self.models, Some(&self.shapes))
    }

    /// Whether ComfyUI correctly loads and runs a saved module's weight without any change.
    fn runs_as_saved(&self, weight: &Weight) -> bool {
        let Some((layer, format)) = weight.state.quantized().and_then(|it| Some((it, it.format()?))) else {
            return false;
        };
        let (request, source) = (self.request, &layer.readable);
        let conversion = Conversion { weight, selection: &Selection::without_rule(source.clone()), format };
        let in_release = request.loadable.is_none() && self.release.formats().any(|loaded| loaded == format);
        (in_release || request.lists(format) || request.format == Some(format))
            && request.allows(format)
            && source.view.is_none()
            && (!conversion.has_saved_factors(request)
                || (request.options.smooth == Some(true) && self.smoothing(conversion).is_some()))
            && match self.loading(&weight.new_key) {
                Loading::Quantized => true,
                Loading::Plain => false,
                // A saved embedding looks like a linear layer, so only its name can tell.
                _ => !dialect::is_embedding(weight.key) && !["emb", "wpe"].iter().any(|it| weight.key.contains(it)),
            }
            && !self.shape_read(weight).changed_by(&source.packing).any()
            && !self.clips(conversion)
            && !self.unmet_need(conversion).is_some_and(|need| need.raises)
    }

    /// Returns the formats, best first, in which ComfyUI loads the embedding `key`. Other weights have none.
    fn embedding_formats(&self, key: &str) -> Vec<Format> {
        // ComfyUI's LoRA node silently skips a quantized embedding. So the caller must either have its own loader, or
        // request the embedding with `include`.
        let is_wanted = self.request.options.checked || !self.request.options.include.is_empty();
        let is_loaded = is_wanted && self.release.loads_int8_embeddings() && self.models.is_embedding(key);
        let works =
            |&format: &Format| is_loaded && self.request.allows(format) && !self.request.machine.has_failed(format);
        [Format::Int8Convrot, Format::Int8].into_iter().filter(works).collect()
    }

    /// A legacy file has one flag, so if one layer needs full precision, all get it.
    fn flags_all_layers(&self, decisions: &[Decision]) -> bool {
        self.is_legacy() && quantizations(decisions).any(Conversion::is_full_precision)
    }
}

impl Engine for ComfyUi<'_> {
    fn names(&self) -> Vec<EngineName> {
        vec![self.request.named_engine.unwrap_or(EngineName::ComfyUi(None))]
    }

    fn check_input(&self) -> Result<()> {
        let is_safe = self.request.dequantizes() || self.models.diffusion_model().is_some();
        if is_safe { Ok(()) } else { refuse_diffusers_names(&self.request.survey.names()) }
    }

    fn select(&self, weight: &Weight, selection: &mut Selection) -> Result<(), Reason<'static>> {
        if selection.kind == LayerKind::Embedding {
            selection.has_drawback = true;
            return Ok(());
        }
        if !self.request.obeys_recipe() && self.loading(&weight.new_key) == Loading::Plain {
            return Err(Reason::ScalesIgnored);
        }
        if let Some(format) = weight.state.quantized().and_then(Quantized::format)
            && self.request.prefers_saved_formats()
            && self.runs_as_saved(weight)
        {
            return Err(Reason::HasFormat(format));
        }
        // A detected recipe may call for FP8. The user has not chosen that, so it must not clip the activations.
        let is_implied = !self.request.obeys_recipe() && self.request.options.format.is_none();
        let would_clip = |format| is_implied && self.clips(Conversion { weight, selection, format });
        selection.overflows_fp8 =
            self.overflows_fp8.has(&weight.new_key) || self.request.format.is_some_and(would_clip);
        Ok(())
    }

    fn kind_for_budget(&self, key: &str, selection: &Selection) -> Option<LayerKind> {
        (selection.source.shape.len() == 2 && !self.embedding_formats(key).is_empty()).then_some(LayerKind::Embedding)
    }

    fn own_formats(&self, key: &str, selection: &Selection, _: &[Format]) -> Option<Vec<Format>> {
        (selection.kind == LayerKind::Embedding).then(|| self.embedding_formats(key))
    }

    fn formats(&self, _: &[Layer]) -> Vec<Format> {
        let (request, mut formats) = (self.request, kitchen::formats(self.request));
        if request.loadable.is_none() && !request.model.recipe.has_users_formats() {
            formats.retain(|&format| self.release.formats().any(|loaded| loaded == format));
        }
        formats.retain(|&format| format != Format::Fp8 || request.profile.is_some() || !self.avoids_clipping());
        formats
    }

    fn purpose(&self) -> Purpose {
        let is_decoded = self.request.options.weight_only || self.request.model.recipe.kind == Kind::TextEncoder;
        if is_decoded { Purpose::Size } else { Purpose::Speed }
    }

    fn smoothing(&self, layer: Conversion) -> Option<SmoothingSupport> {
        const DRAWBACK: &str = "ComfyUI's own LoRA and merge nodes give a wrong result on a smoothed layer";
        // Text generation multiplies by the head's weight directly, without the layer's forward pass.
        let is_head = layer.weight.new_key.contains("lm_head");
        let is_linear = layer.selection.kind == LayerKind::Linear && !is_head;
        let applies = layer.format == Format::Nvfp4 && is_linear && self.release.applies_smoothing();
        applies.then_some(SmoothingSupport::OnRequest(DRAWBACK))
    }

    fn check_tensors(&self, layer: Conversion, entries: &Entries) -> Result<(), Reason<'static>> {
        kitchen::refuse_rotated_experts(layer, entries)?;
        let (read, packing) = (self.shape_read(layer.weight), &entries.packing);
        // Recipes promise that a layer in `columns_read` is not padded either.
        if read.changed_by(packing).any() || (read.columns && packing.stored_rows() != packing.rows) {
            return Err(Reason::ShapeIsRead(layer.format));
        }
        Ok(())
    }

    fn check_kernel(&self, layer: Conversion, is_named: bool) -> Result<Option<Reason<'static>>, Reason<'static>> {
        if !is_named && self.clips(layer) && self.avoids_clipping() {
            return Err(Reason::WouldClip);
        }
        kitchen::check_need(layer.format, self.unmet_need(layer), is_named, self.request.obeys_recipe())
    }

    fn misreads(&self, state: &State) -> bool {
        // ComfyUI would use another tool's quantized values as if they were the weights.
        let loses_scales = state.quantized().is_some_and(|layer| matches!(layer.convention, Convention::Tool(_)));
        loses_scales && !self.request.obeys_recipe() && !self.request.dequantizes()
    }

    fn unloadable_format(&self, weight: &Weight) -> Option<Format> {
        let layer = weight.state.quantized().filter(|_| !self.request.dequantizes())?;
        if self.request.leaves_modules() {
            return layer.format().filter(|_| !self.runs_as_saved(weight));
        }
        self.request.loadable.as_ref()?;
        let marked = layer.marked_format()?;
        let is_listed = [Some(marked), layer.format()].into_iter().flatten().any(|format| self.request.lists(format));
        (!is_listed).then_some(marked)
    }

    fn flag(&self, decisions: &[Decision]) -> Option<Entry> {
        let is_needed = self.is_legacy() && !self.request.dequantizes();
        is_needed.then(|| dialect::legacy_flag(&self.request.model.prefix, self.flags_all_layers(decisions)))
    }

    fn summary(&self, decisions: &[Decision]) -> Result<Summary> {
        let (request, flags_all) = (self.request, self.flags_all_layers(decisions));
        if request.dequantizes() {
            return Ok(Summary::default());
        }
        let mut warnings = warnings::about_new_formats(request, decisions);
        warnings.extend(warnings::about_loading(decisions, |key| self.loading(key)));
        if !flags_all {
            warnings.extend(kitchen::warnings(request, decisions, "ComfyUI", |layer| self.unmet_need(layer)));
            let has_fp8 = request.machine.software_allows(Format::Fp8);
            warnings.extend(warnings::about_clipping(decisions, |layer| has_fp8 && self.clips(layer)));
        }
        warnings.extend(warnings::about_kept_layers(decisions, |weight| self.unloadable_format(weight).is_some()));
        let notes = [
            warnings::all_scales_ignored(request, decisions),
            warnings::about_saved_layers(request, decisions),
            warnings::about_embeddings(decisions),
            kitchen::full_precision_note(decisions, flags_all),
            kitchen::svdquant_note(request, decisions, self.purpose()),
        ];
        let is_faster = |layer: Conversion| {
            !flags_all
                && request.machine.is_native(layer.format)
                && self.uses_kernel(layer)
                && self.unmet_need(layer).is_none()
        };
        Ok(Summary {
            speed: Speed::of(decisions, is_faster),
            warnings,
            notes: notes.into_iter().flatten().collect(),
            ..Summary::default()
        })
    }
}
