//! The questions that the planner asks an engine.

use serde::Serialize;
use serde_json::Value;

use super::layer::{Conversion, Decision, Layer, Selection, Weight, quantizations};
use super::reason::Reason;
use crate::format::Format;
use crate::model::dialect::{Entries, Entry, State};
use crate::options::EngineName;
use crate::support::error::Result;
use crate::support::message::Message;

/// An engine, made for one request. The methods are in the order in which the planner calls them.
pub(crate) trait Engine {
    /// The programs that the result is for. There are several only if the caller has named none.
    fn names(&self) -> Vec<EngineName>;

    /// Refuses an input that would come out loadable but wrong.
    fn check_input(&self) -> Result<()> {
        Ok(())
    }

    /// Adds what the engine knows about a weight that the recipe selects, or says why it must stay in floats.
    fn select(&self, _weight: &Weight, _selection: &mut Selection) -> Result<(), Reason<'static>> {
        Ok(())
    }

    /// If `key` is an embedding that the engine loads quantized: its formats, the best first.
    fn embedding_formats(&self, _key: &str) -> Vec<Format> {
        Vec::new()
    }

    /// The formats that `auto` may use for a model with these layers. Of two with one width, the better is first.
    fn formats(&self, layers: &[Layer]) -> Vec<Format>;

    fn purpose(&self) -> Purpose;

    /// The formats for a layer that the named `format` does not fit.
    fn fallbacks(&self, _format: Format) -> &[Format] {
        &[]
    }

    /// Whether one model may have layers in several formats.
    fn mixes_formats(&self) -> bool {
        true
    }

    /// Whether a budget may leave some of these layers in floats while the others are in `format`.
    fn loads_partly_quantized(&self, _decisions: &[Decision], _format: Format) -> bool {
        true
    }

    /// Why the engine cannot load a layer that its dialect would store as `entries`, if it cannot.
    fn check_tensors(&self, _conversion: Conversion, _entries: &Entries) -> Result<(), Reason<'static>> {
        Ok(())
    }

    /// An error if the engine's kernel rules the format out. A format that `is_named` may pass with a caveat.
    fn check_kernel(
        &self,
        _conversion: Conversion,
        _is_named: bool,
    ) -> Result<Option<Reason<'static>>, Reason<'static>> {
        Ok(None)
    }

    /// A name shared by the layers that are all quantized, or none.
    fn fused_group(&self, _key: &str) -> Option<String> {
        None
    }

    /// A name shared by the layers that get one tensor scale.
    fn scale_group(&self, _conversion: Conversion) -> Option<String> {
        None
    }

    /// The format in which a tensor is stored that would otherwise be in `format`.
    fn stored_format(&self, _key: &str, _shape: &[usize], format: Format) -> Format {
        format
    }

    /// Whether the engine would misread a weight in `state`, although its dialect can hold it.
    fn misreads(&self, _state: &State) -> bool {
        false
    }

    /// The format of a weight in `state`, if the caller has said what it loads and this is not among it.
    fn unloadable_format(&self, _state: &State) -> Option<Format> {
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

/// What `auto` converts for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Only a faster format is worth its error, unless there is a budget.
    Speed,
    /// A faster format is preferred, but any other is used too.
    SpeedOrSize,
    /// No format is expected to be faster.
    Size,
}

/// What an engine says about a plan.
#[derive(Default)]
pub(crate) struct Summary {
    pub speed: Option<Speed>,
    /// Whether the engine has too many back ends for `speed` to mean anything.
    pub speed_is_unknown: bool,
    /// The `quantization_config` that the engine needs.
    pub config: Option<Value>,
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
    /// The target multiplies the result natively.
    Faster,
    /// The weights are decoded for each multiplication.
    OnlySmaller,
}

impl Speed {
    /// A model is faster if at least half of its quantized values are in layers that are.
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
