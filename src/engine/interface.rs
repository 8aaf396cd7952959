//! The questions that the planner asks an engine.

use serde::Serialize;
use serde_json::Value;

use super::layer::{Conversion, Decision, Layer, Selection, Weight, quantizations};
use super::modules::View;
use super::reason::Reason;
use crate::format::Format;
use crate::model::dialect::{Entries, Entry, State};
use crate::options::{EngineName, LayerKind, Preset};
use crate::support::error::Result;
use crate::support::message::Message;
use crate::table::TensorInfo;

/// An engine, created for one request. The methods are listed in the order in which the planner calls them.
pub(crate) trait Engine {
    /// The programs that the result is for. There are several only if the caller has named none.
    fn names(&self) -> Vec<EngineName>;

    /// Rejects an input whose result would load, but compute wrong values.
    fn check_input(&self) -> Result<()> {
        Ok(())
    }

    /// Returns how the engine uses a weight, unless it is an ordinary linear layer's.
    fn view(&self, _info: &TensorInfo) -> Option<View> {
        None
    }

    /// Adds engine-specific details to a weight that the recipe selects, or returns why it cannot be quantized.
    fn select(&self, _weight: &Weight, _selection: &mut Selection) -> Result<(), Reason<'static>> {
        Ok(())
    }

    /// Returns a layer's kind, if a budget may quantize the layer although no rule selects it.
    fn kind_for_budget(&self, _key: &str, _selection: &Selection) -> Option<LayerKind> {
        None
    }

    /// Returns a layer's own formats, best first, if it does not use the `shared` ones of the current bit width.
    fn own_formats(&self, _key: &str, _selection: &Selection, _shared: &[Format]) -> Option<Vec<Format>> {
        None
    }

    /// Returns the formats that `auto` may choose for these layers. Among formats of equal bit width, the better comes
    /// first.
    fn formats(&self, layers: &[Layer]) -> Vec<Format>;

    /// Whether the engine loads this model in `format`, given that its dialect has the format.
    fn loads(&self, _format: Format) -> bool {
        true
    }

    fn purpose(&self) -> Purpose;

    /// Returns the formats to try for a layer that cannot use the requested `format`.
    fn fallbacks(&self, _format: Format) -> &[Format] {
        &[]
    }

    /// Returns the formats that a layer may have in `preset`, each with its probability.
    fn formats_in_preset(&self, _preset: Preset, _key: &str) -> Vec<(Format, f64)> {
        Vec::new()
    }

    /// Returns how much a layer's error usually matters, if the engine's names tell its role. An engine answers for all
    /// of a model's layers, or for none.
    fn typical_sensitivity(&self, _key: &str, _selection: &Selection) -> Option<f64> {
        None
    }

    /// Whether each layer may have any format, whatever the others have.
    fn mixes_formats(&self) -> bool {
        true
    }

    /// For an engine that does not mix formats freely: whether a budget may still use all of `formats`, which are one
    /// for each bit width, widest first.
    fn mixes_bit_widths(&self, _decisions: &[Decision], _formats: &[Format]) -> bool {
        false
    }

    /// Returns the name of the group of layers that must have the same format as `key`, in a model that has several.
    fn format_group(&self, key: &str) -> Option<String> {
        self.fused_group(key)
    }

    /// Whether a budget may leave some of these layers unquantized while the others are in `format`.
    fn loads_partly_quantized(&self, _decisions: &[Decision], _format: Format) -> bool {
        true
    }

    /// Returns `None` unless the engine would apply smoothing factors to this layer's inputs.
    fn smoothing(&self, _conversion: Conversion) -> Option<SmoothingSupport> {
        None
    }

    /// Returns an error if the engine cannot load a layer that is stored as `entries`.
    fn check_tensors(&self, _conversion: Conversion, _entries: &Entries) -> Result<(), Reason<'static>> {
        Ok(())
    }

    /// Returns the bytes that a layer stored as `entries` takes from a budget.
    fn layer_size(&self, entries: &Entries) -> u64 {
        entries.byte_len()
    }

    /// Returns an error if the engine's kernel rules out the format. A requested format (`is_named`) may pass with a
    /// caveat.
    fn check_kernel(
        &self,
        _conversion: Conversion,
        _is_named: bool,
    ) -> Result<Option<Reason<'static>>, Reason<'static>> {
        Ok(None)
    }

    /// Returns the name of the group of fused layers that `key` belongs to. A group is quantized entirely or not at
    /// all.
    fn fused_group(&self, _key: &str) -> Option<String> {
        None
    }

    /// Returns the name of the group of layers that must share one tensor scale.
    fn scale_group(&self, _conversion: Conversion) -> Option<String> {
        None
    }

    /// Returns the format to store a tensor in. This is `format`, unless the engine needs a substitute.
    fn stored_format(&self, _key: &str, _shape: &[usize], format: Format) -> Format {
        format
    }

    /// Whether the engine would misread a weight in `state`, although its dialect can hold it.
    fn misreads(&self, _state: &State) -> bool {
        false
    }

    /// Returns the format of an already quantized weight, if the engine cannot load it as it is.
    fn unloadable_format(&self, _weight: &Weight) -> Option<Format> {
        None
    }

    /// A tensor that marks the whole model as quantized.
    fn flag(&self, _decisions: &[Decision]) -> Option<Entry> {
        None
    }

    /// An entry that the result's metadata needs.
    fn metadata(&self) -> Option<(&'static str, &'static str)> {
        None
    }

    /// Describes the finished plan, or refuses it if the engine would not load it.
    fn summary(&self, decisions: &[Decision]) -> Result<Summary>;
}

/// The goal for which `auto` chooses a format.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Only a faster format is worth its error, unless there is a budget.
    Speed,
    /// A faster format is preferred, but any other is used too.
    SpeedOrSize,
    /// No format is expected to be faster.
    Size,
}

/// When a layer is smoothed for an engine that applies the factors.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SmoothingSupport {
    ByDefault,
    /// Only with the option `smooth`, for this reason.
    OnRequest(&'static str),
}

/// An engine's assessment of a plan.
#[derive(Default)]
pub(crate) struct Summary {
    pub speed: Option<Speed>,
    /// Whether the engine has too many backends for `speed` to be meaningful.
    pub speed_is_unknown: bool,
    /// The `quantization_config` that the engine needs.
    pub config: Option<Value>,
    /// The `dtype` that the model's config needs, if the source's would not run.
    pub dtype: Option<&'static str>,
    /// The programs that load a result with that config.
    pub loaded_by: Vec<String>,
    pub warnings: Vec<Message>,
    pub notes: Vec<Message>,
}

/// What a conversion gains on the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Speed {
    /// The target runs matmuls natively in the chosen format.
    Faster,
    /// The weights are dequantized for every matmul, so only memory is saved.
    OnlySmaller,
}

impl Speed {
    /// A model counts as faster if at least half of its quantized values are in faster layers.
    pub(super) fn of(decisions: &[Decision], is_faster: impl Fn(Conversion) -> bool) -> Option<Self> {
        let (mut faster, mut all) = (0, 0);
        for layer in quantizations(decisions) {
            let values = layer.selection.values() as u128;
            all += values;
            faster += if is_faster(layer) { values } else { 0 };
        }
        (all > 0).then_some(if 2 * faster >= all { Self::Faster } else { Self::OnlySmaller })
    }
}
