//! Determines the state of each weight in one module, and accounts for the module's other tensors.

use foldhash::{HashMap, HashSet};

use super::ambiguity::{Checker, UnexplainedTensors};
use super::module::{Module, Purpose, holds_codes, is_quantizers_name};
use super::tools;
use crate::format::{Element, Format};
use crate::model::dialect::{
    self, Convention, Dialect, Evidence, Fault, LEGACY_FLAG, MODULE_LAYOUT, Markers, ModuleView, Peek, Quantized,
    Readable, SourceConfig, State, Tool, layer_of,
};
use crate::support::message::Code;
use crate::table::{Table, TensorInfo};

/// The weights of a module that are not plain, and those that are but have companions.
pub(super) type Weights<'a> = Vec<(&'a TensorInfo, State)>;

pub(super) struct Reader<'a, 'r> {
    pub table: &'a Table<'a>,
    pub peek: Peek<'r>,
    pub checker: Checker<'a, 'r>,
    pub markers: &'r Markers,
    /// The legacy flags, by the prefix that each governs.
    pub flags: HashMap<&'a str, &'a TensorInfo>,
    pub layouts: &'r [(Dialect, Format)],
    pub config: Option<SourceConfig<'r>>,
}

impl Reader<'_, '_> {
    /// Returns the module's weights. If any weight is ambiguous, all of them are treated as not understood.
    pub fn read<'m>(&self, module: &Module<'m>, faults: &mut Vec<Fault>) -> Weights<'m> {
        let (mut weights, mut found) = (Weights::new(), Vec::new());
        let mut is_broken = false;
        for info in candidates(module) {
            match self.recognise(module, info, &mut found) {
                Ok(state) => weights.push((info, state)),
                Err(message) => {
                    faults.push(Fault::fatal(info.name(), Code::InvalidLayer.message(message)));
                    is_broken = true;
                }
            }
        }
        let explained: HashSet<&str> =
            weights.iter().flat_map(|(info, state)| explained_by(module, info, state)).collect();
        let unexplained = || module.tensors.iter().copied().filter(|info| !explained.contains(info.name()));
        let extras = UnexplainedTensors::among(module, unexplained());
        let ambiguity = weights.iter().find_map(|(info, state)| self.checker.ambiguity(module, info, state, &extras));
        let Some(evidence) = ambiguity else {
            faults.append(&mut found);
            // A cast bias is decoded with its weight, as is any other parameter that was cast with it.
            if weights.iter().all(|(_, state)| state.is_understood()) && !is_broken {
                let own = unexplained().filter(|info| !is_quantizers_name(module.name_of(info)));
                weights.extend(own.filter_map(|info| Some((info, cast(info)?.into()))));
            }
            return weights;
        };
        // A layer of a block-FP8 model that we cannot read is broken, not another tool's.
        let method = self.config.and_then(SourceConfig::method).filter(|method| method != "fp8");
        let declared = method.filter(|_| self.layouts.is_empty()).map(Tool::Config);
        let tool = tools::identify(module).or(declared).filter(|_| !matches!(evidence, Evidence::BesideMarked(_)));
        let state = || tool.clone().map_or_else(|| State::Unexplained(evidence.clone()), State::Foreign);
        weights.into_iter().map(|(info, _)| (info, state())).collect()
    }

    /// Returns the state that a weight's names suggest, or the fault that makes it unreadable.
    fn recognise<'m>(
        &self,
        module: &Module<'m>,
        info: &'m TensorInfo,
        faults: &mut Vec<Fault>,
    ) -> Result<State, String> {
        let (key, name) = (info.name(), module.name_of(info));
        let mut fault = |code: Code, text: &str| faults.push(Fault::new(key, code.message(text)));
        let is_fp8 = Element::of_fp8(info.dtype()).is_some();
        let accepts_marker = name == "weight" || (is_fp8 && info.shape().len() >= 2);
        if let Some(marker) = self.markers.0.get(layer_of(key)).filter(|_| accepts_marker) {
            let mut state = dialect::read_marked(self.table, info, marker, &mut fault)?;
            if let (State::Quantized(layer), Some(layout)) = (&mut state, module.get(MODULE_LAYOUT)) {
                let text = (self.peek)(layout.name(), 0, layout.byte_len()).map_err(|failure| failure.to_string())?;
                let view = ModuleView::parse(&text, &layer.readable.shape);
                layer.readable.view = Some(Box::new(view.ok_or("its saved layout does not match its tensors")?));
            }
            return Ok(state);
        }
        let is_float = Element::of_float(info.dtype()).is_some();
        if name == "weight" && module.has_data("scale_weight") {
            let flag = self.flag_of(key);
            if is_fp8 || (is_float && flag.is_some() && info.shape().len() == 2) {
                return dialect::read_legacy(self.table, info, flag, &mut fault).map(State::from);
            }
        }
        if is_float {
            return Ok(State::Plain);
        }
        let read = |&(dialect, format)| dialect::read_engine(self.table, info, dialect, format);
        let layer = (self.layouts.iter().find_map(read))
            .or_else(|| tools::read_fp8(module, info, self.config))
            .or_else(|| dialect::read_unmarked(self.table, info, &mut fault))
            .or_else(|| cast(info));
        Ok(layer.map_or(State::Unexplained(Evidence::NoScale), State::from))
    }

    fn flag_of(&self, key: &str) -> Option<&TensorInfo> {
        const MAX_PARTS: usize = 16;
        let prefixes = [0].into_iter().chain(key.match_indices('.').map(|(dot, _)| dot + 1)).take(MAX_PARTS);
        prefixes.map(|end| &key[..end]).find_map(|prefix| self.flags.get(prefix).copied())
    }
}

/// The tensors of a module that hold a layer's values, in whatever form.
fn candidates<'m>(module: &Module<'m>) -> Vec<&'m TensorInfo> {
    let is_fp8 = |info: &TensorInfo| Element::of_fp8(info.dtype()).is_some();
    let is_float = |info: &TensorInfo| Element::of_float(info.dtype()).is_some();
    let is_codes = |info: &TensorInfo| is_fp8(info) || (holds_codes(info) && info.elements() > 0);
    let has_scale = module.with_purpose(Purpose::Scale).next().is_some();
    let find = |purpose, wanted: &dyn Fn(&TensorInfo) -> bool| -> Vec<_> {
        module.with_purpose(purpose).filter(|info| wanted(info)).collect()
    };
    let weights = find(Purpose::Weight, &is_codes);
    if !weights.is_empty() {
        return weights;
    }
    // Integers with no scale beside them are masks, indices and tokenizers.
    let is_scaled_matrix =
        |info: &TensorInfo| has_scale && info.shape().len() >= 2 && (is_codes(info) || is_float(info));
    let mut weights = find(Purpose::Other, &|info| is_fp8(info) || is_scaled_matrix(info));
    if !weights.iter().any(|info| is_codes(info)) {
        // Flux calls its norms' weights `scale`, and an FP8 file may have cast them.
        weights.extend(find(Purpose::Scale, &is_fp8));
    }
    weights.extend(find(Purpose::Weight, &|info| is_float(info) && info.shape().len() >= 2));
    weights
}

/// Reads FP8 that has no scale.
fn cast(info: &TensorInfo) -> Option<Quantized> {
    Some(Quantized { readable: Readable::plain(info, Element::of_fp8(info.dtype())?), convention: Convention::Cast })
}

/// The keys that a weight in this state accounts for.
fn explained_by<'m>(module: &Module<'m>, info: &'m TensorInfo, state: &State) -> Vec<&'m str> {
    let mut keys = vec![info.name()];
    let records = [dialect::MARKER, LEGACY_FLAG].map(|name| module.get(name));
    keys.extend(records.into_iter().flatten().map(TensorInfo::name));
    keys.extend(companions(module, info, state).map(TensorInfo::name));
    keys
}

/// Returns the tensors that become invalid when an understood weight is re-encoded.
pub(super) fn companions<'m>(
    module: &Module<'m>,
    info: &'m TensorInfo,
    state: &State,
) -> impl Iterator<Item = &'m TensorInfo> {
    let layer = state.quantized();
    let scales = layer.into_iter().flat_map(|layer| layer.readable.part_keys());
    let scales = scales.filter_map(|key| module.get(key[module.name.len()..].trim_start_matches('.')));
    let is_weight = module.purpose_of(info) == Purpose::Weight;
    let unused: &[&str] = match layer.map(|layer| &layer.convention) {
        // The config has said that the layer is symmetric.
        Some(Convention::Engine(_)) => &["weight_zero_point"],
        Some(Convention::Tool(Tool::Quanto)) => &["output_scale"],
        _ => &[],
    };
    let calibration = is_weight.then(|| module.with_purpose(Purpose::Calibration)).into_iter().flatten();
    scales.chain(calibration).chain(unused.iter().filter_map(|name| module.get(name)))
}
