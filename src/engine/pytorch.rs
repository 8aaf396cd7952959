//! loadquant's own PyTorch modules, which multiply with comfy-kitchen.

use super::interface::{Engine, Purpose, SmoothingSupport, Speed, Summary};
use super::kitchen;
use super::layer::{Conversion, Decision, Layer, Selection, Weight, quantizations};
use super::modules::{Modules, View};
use super::reason::{KernelNeed, Reason};
use super::request::Request;
use crate::format::Format;
use crate::model::dialect::{self, Entries};
use crate::options::{EngineName, LayerKind, Options};
use crate::support::error::{Result, bail};
use crate::support::message::{Code, Message};
use crate::support::text;
use crate::table::{Table, TensorInfo};

/// The key suffixes of the router weights in a mixture of experts.
const ROUTERS: [&str; 3] = [".gate.weight", ".router.weight", ".router.layer.weight"];
/// Mamba passes these weights to its own kernels.
const STATE_SPACE_WEIGHTS: [&str; 2] = [".x_proj.weight", ".dt_proj.weight"];
/// A budget takes a layer that no rule selects only from these sizes on. Smaller ones, such as a model's first and last
/// convolution, save next to nothing and are the most sensitive.
const MIN_SIDE: usize = 32;
const MIN_VALUES: usize = 1 << 13;

pub(super) struct PyTorch<'a> {
    request: &'a Request<'a>,
    /// Whether the table is a checkpoint from which transformers will build the modules. A caller that already has the
    /// modules tells us itself which weights it cannot quantize.
    is_checkpoint: bool,
    modules: Modules<'a>,
}

/// Whether any linear layer is in a numbered block. The generic recipe for unknown models selects only such layers.
pub(super) fn has_blocks(table: &Table, options: &Options) -> bool {
    let is_in_block =
        |key: &str| text::split_block(key).is_some_and(|(stack, _, rest)| !stack.is_empty() && rest != ".weight");
    let module = |key: &str| options.modules.as_ref().and_then(|modules| modules.get(key));
    let is_linear = |key: &str| key.ends_with(".weight") && module(key).is_none_or(|it| !it.kind.needs_budget());
    table.infos().any(|info| info.shape().len() == 2 && is_linear(info.name()) && is_in_block(info.name()))
}

impl<'a> PyTorch<'a> {
    pub fn new(request: &'a Request<'a>) -> Self {
        let is_checkpoint = request.model_type.is_some() && !request.options.checked;
        Self { request, is_checkpoint, modules: Modules::new(request) }
    }

    /// Returns a reason if transformers will load this weight into a module that cannot be quantized.
    fn other_module(&self, key: &str, selection: &Selection) -> Option<&'static str> {
        let has_in_proj = |attention| self.request.table.info(&format!("{attention}in_proj_weight")).is_some();
        let is_expert = || selection.source.is_stacked || dialect::expert_stack_of(key).is_some();
        if !self.is_checkpoint {
            None
        } else if !self.modules.are_known() && self.modules.has_conv1d {
            Some("the weight is stored transposed, so it can only be quantized by from_pretrained")
        } else if !self.modules.are_known() && is_expert() {
            Some("transformers stacks the expert weights, so they can only be quantized by from_pretrained")
        } else if ROUTERS.iter().any(|ending| key.ends_with(ending)) {
            Some("the module is a router, not a torch.nn.Linear")
        } else if key.strip_suffix("out_proj.weight").is_some_and(has_in_proj) {
            Some("part of a torch.nn.MultiheadAttention, which uses the weight directly")
        } else {
            None
        }
    }

    fn unmet_need(&self, layer: Conversion) -> Option<KernelNeed> {
        let need = kitchen::unmet_need_of(self.request, layer).filter(|_| !self.request.options.weight_only)?;
        if need.raises && !need.is_width && self.modules.are_known() {
            // A module dequantizes the last few rows, which many vocabularies need, and runs the kernel on the others.
            let [rows, width] = layer.selection.matrix()?;
            return kitchen::unmet_need(layer.format, [rows - rows % 4, width], || false);
        }
        Some(need)
    }
}

/// Notes the quantized layers that dequantize their weights instead of using a kernel.
fn about_decoded_layers(decisions: &[Decision]) -> Option<Message> {
    let count = |kind| quantizations(decisions).filter(|layer| layer.selection.kind == kind).count();
    let kinds = [(count(LayerKind::Embedding), "embedding"), (count(LayerKind::Convolution), "convolution")];
    let layers: Vec<_> = kinds.iter().filter(|(count, _)| *count > 0).map(|&(n, name)| text::count(n, name)).collect();
    let text =
        format!("Quantizing {} saves only memory, because each call dequantizes what it needs.", layers.join(" and "));
    (!layers.is_empty()).then(|| Code::WeightOnly.message(text))
}

impl Engine for PyTorch<'_> {
    fn names(&self) -> Vec<EngineName> {
        vec![EngineName::PyTorch]
    }

    fn check_input(&self) -> Result<()> {
        // The output has ComfyUI's layout, in which a loader would ignore the factors of most formats.
        let (request, route) = (self.request, self.request.route);
        let is_unpacked = route.is_saved_modules && route.output.is_some() && !request.dequantizes();
        if is_unpacked && request.table.names().any(|key| dialect::last_part(key) == dialect::PRE_QUANT_SCALE) {
            bail!(
                Unsupported,
                "the saved model has smoothed layers, which from_pretrained loads as they are. To convert it for another \
                 program, set the engine to that program"
            );
        }
        Ok(())
    }

    fn view(&self, info: &TensorInfo) -> Option<View> {
        self.modules.view(info)
    }

    fn select(&self, weight: &Weight, selection: &mut Selection) -> Result<(), Reason<'static>> {
        self.other_module(weight.key, selection).map_or(Ok(()), |reason| Err(Reason::Held(reason)))
    }

    fn kind_for_budget(&self, key: &str, selection: &Selection) -> Option<LayerKind> {
        let sides = &selection.source.shape[usize::from(selection.source.is_stacked)..];
        let is_large = sides.len() == 2 && sides[0].min(sides[1]) >= MIN_SIDE && selection.values() >= MIN_VALUES;
        let is_delicate = ROUTERS.iter().chain(&STATE_SPACE_WEIGHTS).any(|ending| key.ends_with(ending));
        (self.modules.are_known() && key.ends_with(".weight") && is_large && !is_delicate).then_some(selection.kind)
    }

    fn own_formats(&self, _: &str, selection: &Selection, shared: &[Format]) -> Option<Vec<Format>> {
        // The shared formats are ranked by speed. These layers gain no speed, or are too sensitive to trade for it.
        let is_ranked_by_error = !matches!(selection.kind, LayerKind::Linear | LayerKind::Experts);
        let bits = shared.first().filter(|_| is_ranked_by_error && self.request.format.is_none())?.bits();
        let mut formats = kitchen::formats(self.request);
        formats.retain(|&it| it.bits() == bits && it != Format::Int4Convrot && !self.request.machine.has_failed(it));
        formats.sort_by(|a, b| a.traits().typical_error.total_cmp(&b.traits().typical_error));
        Some(formats)
    }

    fn formats(&self, _: &[Layer]) -> Vec<Format> {
        kitchen::formats(self.request)
    }

    fn purpose(&self) -> Purpose {
        if self.request.options.weight_only { Purpose::Size } else { Purpose::Speed }
    }

    fn smoothing(&self, layer: Conversion) -> Option<SmoothingSupport> {
        // Another program that calls the kernels would ignore the factors. A head is left out, because PEFT compares it
        // with an adapter's copy within the format's usual error.
        let applies = matches!(layer.selection.kind, LayerKind::Linear | LayerKind::Convolution);
        (applies && self.modules.are_known()).then_some(SmoothingSupport::ByDefault)
    }

    fn check_tensors(&self, layer: Conversion, entries: &Entries) -> Result<(), Reason<'static>> {
        if self.modules.are_known() { Ok(()) } else { kitchen::refuse_rotated_experts(layer, entries) }
    }

    fn layer_size(&self, entries: &Entries) -> u64 {
        // Both the report's size, which has the marker, and the module's, which has padding, must fit the budget.
        let padded =
            entries.parts().map(|entry| entry.byte_len().next_multiple_of(dialect::PART_ALIGNMENT) as u64).sum();
        entries.byte_len().max(if self.modules.are_known() { padded } else { 0 })
    }

    fn fused_group(&self, key: &str) -> Option<String> {
        self.modules.stack_of(key)
    }

    fn check_kernel(&self, layer: Conversion, is_named: bool) -> Result<Option<Reason<'static>>, Reason<'static>> {
        // A requested format is always allowed. The bindings run each shape first, and list those that fail.
        kitchen::check_need(layer.format, self.unmet_need(layer), is_named, true)
    }

    fn summary(&self, decisions: &[Decision]) -> Result<Summary> {
        let is_faster = |layer: Conversion| {
            let uses_kernel = self.purpose() == Purpose::Speed && !layer.is_full_precision();
            let uses_kernel = uses_kernel && layer.selection.kind.uses_kernel();
            uses_kernel && self.request.machine.is_native(layer.format) && self.unmet_need(layer).is_none()
        };
        let speed = Speed::of(decisions, is_faster);
        // Experts run one kernel each, which may or may not beat transformers' single grouped matmul.
        let has_experts = quantizations(decisions).any(|layer| layer.selection.kind == LayerKind::Experts);
        let notes = [
            kitchen::full_precision_note(decisions, false),
            about_decoded_layers(decisions),
            kitchen::svdquant_note(self.request, decisions, self.purpose()),
        ];
        Ok(Summary {
            speed,
            speed_is_unknown: has_experts && speed == Some(Speed::Faster),
            warnings: kitchen::warnings(self.request, decisions, "comfy-kitchen", |layer| self.unmet_need(layer)),
            notes: notes.into_iter().flatten().collect(),
            ..Summary::default()
        })
    }
}
