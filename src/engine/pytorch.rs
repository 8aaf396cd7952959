//! loadquant's own PyTorch modules, which replace `torch.nn.Linear` and multiply with comfy-kitchen.

use super::interface::{Engine, Purpose, Speed, Summary};
use super::kitchen;
use super::layer::{Conversion, Decision, Layer, Selection, Weight};
use super::reason::{KernelNeed, Reason};
use super::request::Request;
use super::serving::first_transposed_layer;
use crate::format::Format;
use crate::model::dialect;
use crate::options::EngineName;
use crate::support::error::Result;
use crate::support::text;
use crate::table::Table;

/// The key suffixes of the router weights in a mixture of experts.
const ROUTERS: [&str; 3] = [".gate.weight", ".router.weight", ".router.layer.weight"];

pub(super) struct PyTorch<'a> {
    request: &'a Request<'a>,
    /// Whether the table is a checkpoint from which transformers will build the modules. A caller that already has the
    /// modules tells us itself which weights are not in a linear layer.
    is_checkpoint: bool,
    has_conv1d: bool,
}

/// Whether any layer is in a numbered block. The generic recipe for unknown models selects only such layers.
pub(super) fn has_blocks(table: &Table) -> bool {
    let is_in_block =
        |key: &str| text::split_block(key).is_some_and(|(stack, _, rest)| !stack.is_empty() && rest != ".weight");
    table.infos().any(|info| info.shape().len() == 2 && info.name().ends_with(".weight") && is_in_block(info.name()))
}

impl<'a> PyTorch<'a> {
    pub fn new(request: &'a Request<'a>) -> Self {
        let is_checkpoint = request.model_type.is_some() && !request.options.checked;
        Self { request, is_checkpoint, has_conv1d: is_checkpoint && first_transposed_layer(request).is_some() }
    }

    /// Returns a reason if transformers will load this weight into something other than a plain `torch.nn.Linear`.
    fn other_module(&self, key: &str, selection: &Selection) -> Option<&'static str> {
        let has_in_proj = |attention| self.request.table.info(&format!("{attention}in_proj_weight")).is_some();
        if !self.is_checkpoint {
            None
        } else if self.has_conv1d {
            Some("the module is a Conv1D, not a torch.nn.Linear")
        } else if self.request.model_type == Some("falcon") && text::split_block(key).is_some() {
            Some("the module is a FalconLinear, not a torch.nn.Linear")
        } else if selection.source.is_stacked || dialect::expert_stack_of(key).is_some() {
            Some("transformers stacks the expert weights, so the module is not a torch.nn.Linear")
        } else if ROUTERS.iter().any(|ending| key.ends_with(ending)) {
            Some("the module is a router, not a torch.nn.Linear")
        } else if key.strip_suffix("out_proj.weight").is_some_and(has_in_proj) {
            Some("part of a torch.nn.MultiheadAttention, which uses the weight directly")
        } else {
            None
        }
    }

    fn unmet_need(&self, layer: Conversion) -> Option<KernelNeed> {
        kitchen::unmet_need_of(self.request, layer).filter(|_| !self.request.options.weight_only)
    }
}

impl Engine for PyTorch<'_> {
    fn names(&self) -> Vec<EngineName> {
        vec![EngineName::PyTorch]
    }

    fn select(&self, weight: &Weight, selection: &mut Selection) -> Result<(), Reason<'static>> {
        self.other_module(weight.key, selection).map_or(Ok(()), |reason| Err(Reason::Held(reason)))
    }

    fn formats(&self, _: &[Layer]) -> Vec<Format> {
        kitchen::formats(self.request)
    }

    fn purpose(&self) -> Purpose {
        if self.request.options.weight_only { Purpose::Size } else { Purpose::Speed }
    }

    fn check_kernel(&self, layer: Conversion, is_named: bool) -> Result<Option<Reason<'static>>, Reason<'static>> {
        // A requested format is always allowed, because our modules dequantize a layer that the kernel cannot handle.
        kitchen::check_need(layer.format, self.unmet_need(layer), is_named, true)
    }

    fn summary(&self, decisions: &[Decision]) -> Result<Summary> {
        let is_faster = |layer: Conversion| {
            let uses_kernel = self.purpose() == Purpose::Speed && !layer.is_full_precision();
            uses_kernel && self.request.machine.is_native(layer.format) && self.unmet_need(layer).is_none()
        };
        Ok(Summary {
            speed: Speed::of(decisions, is_faster),
            warnings: kitchen::warnings(self.request, decisions, "comfy-kitchen", |layer| self.unmet_need(layer)),
            notes: Vec::from_iter(kitchen::full_precision_note(decisions, false)),
            ..Summary::default()
        })
    }
}
