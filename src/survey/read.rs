//! Gives the weights of one module their states, and accounts for each of its tensors.

use foldhash::{HashMap, HashSet};

use super::module::{Module, Role, holds_codes, is_quantizers_name, is_weight_scale};
use super::tools::{self, Declaration};
use crate::Format;
use crate::dialect::{
    self, Convention, Dialect, Evidence, Fault, LEGACY_FLAG, Markers, Peek, Quantized, Readable, State, Tool, layer_of,
};
use crate::format::Element;
use crate::table::{Table, TensorInfo};

/// No trained matrix has most of its values beyond this, while FP8 codes reach 448.
const LARGEST_TYPICAL_WEIGHT: f32 = 4.0;

/// The weights of a module that are not plain, and those that are but have companions.
pub(super) type Weights<'a> = Vec<(&'a TensorInfo, State)>;

pub(super) struct Reader<'a, 'r> {
    pub table: &'a Table<'a>,
    pub peek: Peek<'r>,
    pub markers: &'r Markers,
    /// The legacy flags, by the prefix that each governs.
    pub flags: HashMap<&'a str, &'a TensorInfo>,
    /// The scales that stand one level above a module, by that module: `attn.q_scale` under `attn.q`.
    pub scales_above: HashMap<&'a str, Vec<&'a str>>,
    pub layouts: &'r [(Dialect, Format)],
    pub declared: Declaration,
}

impl Reader<'_, '_> {
    /// Either all the weights are understood and nothing unexplained stands beside them, or none is.
    pub fn read<'m>(&self, module: &Module<'m>, faults: &mut Vec<Fault>) -> Weights<'m> {
        let (mut weights, mut found) = (Weights::new(), Vec::new());
        for info in candidates(module) {
            match self.recognise(module, info, &mut found) {
                Ok(state) => weights.push((info, state)),
                Err(message) => faults.push(Fault { is_fatal: true, ..Fault::new(info.name(), message) }),
            }
        }
        let explained: HashSet<&str> =
            weights.iter().flat_map(|(info, state)| explained_by(module, info, state)).collect();
        let strangers: Vec<_> =
            module.tensors.iter().copied().filter(|info| !explained.contains(info.name())).collect();
        let doubt = weights.iter().find_map(|(info, state)| self.doubt(module, info, state, &strangers));
        let Some(evidence) = doubt else {
            faults.append(&mut found);
            // A cast bias is decoded with its weight.
            let cast = |info| Some((info, cast(info)?.into()));
            if weights.iter().all(|(_, state)| state.is_understood()) {
                weights.extend(module.with_role(Role::Independent).filter_map(cast));
            }
            return weights;
        };
        let declared = self.declared.method.clone().filter(|_| self.layouts.is_empty()).map(Tool::Config);
        let tool = tools::identify(module).or(declared).filter(|_| !matches!(evidence, Evidence::BesideMarked(_)));
        let state = || tool.clone().map_or_else(|| State::Unexplained(evidence.clone()), State::Foreign);
        weights.into_iter().map(|(info, _)| (info, state())).collect()
    }

    /// The state that a weight's own names suggest; or the fault that makes it unreadable.
    fn recognise<'m>(
        &self,
        module: &Module<'m>,
        info: &'m TensorInfo,
        faults: &mut Vec<Fault>,
    ) -> Result<State, String> {
        let (key, name) = (info.name(), module.name_of(info));
        let mut fault = |message: &str| faults.push(Fault::new(key, message));
        let is_fp8 = Element::of_fp8(info.dtype()).is_some();
        let takes_marker = name == "weight" || (is_fp8 && info.shape().len() >= 2);
        if let Some(marker) = self.markers.0.get(layer_of(key)).filter(|_| takes_marker) {
            return dialect::read_marked(self.table, info, marker, &mut fault);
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
            .or_else(|| tools::read_fp8(module, info, &self.declared))
            .or_else(|| dialect::read_unmarked(self.table, info, &mut fault))
            .or_else(|| cast(info));
        Ok(layer.map_or(State::Unexplained(Evidence::NoScale), State::from))
    }

    fn flag_of(&self, key: &str) -> Option<&TensorInfo> {
        const MOST_PARTS: usize = 16;
        let prefixes = [0].into_iter().chain(key.match_indices('.').map(|(dot, _)| dot + 1)).take(MOST_PARTS);
        prefixes.map(|end| &key[..end]).find_map(|prefix| self.flags.get(prefix).copied())
    }

    /// What speaks against the state that a weight's names suggest.
    fn doubt<'m>(
        &self,
        module: &Module<'m>,
        info: &'m TensorInfo,
        state: &State,
        strangers: &[&'m TensorInfo],
    ) -> Option<Evidence> {
        let is_weight = module.role_of(info) == Role::Weight;
        let extends_name = |other: &&TensorInfo| other.name().starts_with(info.name());
        let name_of = |other: &'m TensorInfo| module.name_of(other).to_owned();
        let all = || strangers.iter().copied().filter(|other| module.role_of(other) != Role::Independent);
        // Bare parameters share their module, so only a name can tie a scale to one of them.
        let own = || all().filter(|other| is_weight || extends_name(other));
        let lacks_config = || is_weight && self.layouts.is_empty() && module.has_data("weight_scale");
        match state {
            State::Foreign(_) => None,
            State::Plain => {
                let is_its_scale = |other: &&'m TensorInfo| match is_weight {
                    true => is_weight_scale(module.name_of(other)) && !self.is_one(other),
                    false => module.role_of(other) == Role::Scale && info.shape().len() == 3,
                };
                let scale = own().find(is_its_scale).map(|scale| Evidence::ScaledFloats(name_of(scale)));
                scale.or_else(|| own().next().filter(|_| self.is_too_large(info)).map(name_of).map(Evidence::Beside))
            }
            State::Unexplained(_) if lacks_config() => Some(Evidence::NoConfig),
            State::Unexplained(evidence) => {
                Some(all().next().map_or(evidence.clone(), |other| Evidence::Beside(name_of(other))))
            }
            State::Quantized(layer) if self.may_be_decoded_already(info, layer) => layer
                .readable
                .scale_keys()
                .next()
                .map(|scale| Evidence::ScaledFloats(dialect::last_part(scale).to_owned())),
            State::Quantized(layer) => match layer.convention {
                Convention::Marked(_) => own().next().map(|other| Evidence::BesideMarked(name_of(other))),
                Convention::Cast if lacks_config() => Some(Evidence::NoConfig),
                Convention::Cast if is_lone_scale(module, info) => Some(Evidence::LoneScale),
                Convention::Cast => (all().next().map(name_of))
                    .or_else(|| {
                        self.scales_above.get(module.name).map(|scales| dialect::last_part(scales[0]).to_owned())
                    })
                    .map(Evidence::Beside)
                    .or_else(|| self.is_too_large(info).then_some(Evidence::TooLarge)),
                _ => own().next().map(|other| Evidence::Beside(name_of(other))),
            },
        }
    }

    /// A few values from several places in a tensor. A table that is only planned has none to give.
    fn glimpse(&self, info: &TensorInfo) -> Vec<f32> {
        const PLACES: usize = 4;
        const COUNT: usize = 128;
        let Some(element) = Element::of_float(info.dtype()).or(Element::of_fp8(info.dtype())) else {
            return Vec::new();
        };
        let count = info.elements().min(COUNT);
        let starts = (1..=PLACES).map(|place| (info.elements() - count) / (PLACES + 1) * place);
        let pieces =
            starts.filter_map(|start| (self.peek)(info.name(), element.bytes(start), element.bytes(count)).ok());
        element.read_all(&pieces.flatten().collect::<Vec<_>>()).collect()
    }

    /// Whether floats that are marked as FP8 hold other values than FP8's, under a scale that would change them.
    fn may_be_decoded_already(&self, info: &TensorInfo, layer: &Quantized) -> bool {
        let Some(format) = layer.marked_format().filter(|_| layer.readable.packing.scheme.is_float()) else {
            return false;
        };
        let element = format.traits().element;
        let scale_is_one =
            layer.readable.scale_keys().filter_map(|key| self.table.info(key)).all(|key| self.is_one(key));
        !scale_is_one && self.glimpse(info).into_iter().any(|value| element.decode(element.encode(value)) != value)
    }

    /// Converters write a scale of 1 for a layer that they leave in floats, or have not calibrated.
    pub fn is_one(&self, scale: &TensorInfo) -> bool {
        scale.elements() == 1 && self.glimpse(scale).first() == Some(&1.0)
    }

    /// Whether a matrix holds codes, by their size. This finds a scale that is lost, or lies anywhere else.
    fn is_too_large(&self, info: &TensorInfo) -> bool {
        if info.shape().len() < 2 || dialect::is_embedding(info.name()) {
            return false;
        }
        let values = self.glimpse(info);
        let count = |least: f32| values.iter().filter(|value| value.abs() > least).count();
        2 * count(LARGEST_TYPICAL_WEIGHT) > count(0.0)
    }
}

/// The tensors of a module that hold a layer's values, in whatever form.
fn candidates<'m>(module: &Module<'m>) -> Vec<&'m TensorInfo> {
    let is_fp8 = |info: &TensorInfo| Element::of_fp8(info.dtype()).is_some();
    let is_float = |info: &TensorInfo| Element::of_float(info.dtype()).is_some();
    let is_codes = |info: &TensorInfo| is_fp8(info) || (holds_codes(info) && info.elements() > 0);
    let has_scale = module.with_role(Role::Scale).next().is_some();
    let find = |role, wanted: &dyn Fn(&TensorInfo) -> bool| -> Vec<_> {
        module.with_role(role).filter(|info| wanted(info)).collect()
    };
    let weights = find(Role::Weight, &is_codes);
    if !weights.is_empty() {
        return weights;
    }
    // Integers with no scale beside them are masks, indices and tokenizers.
    let is_scaled_matrix =
        |info: &TensorInfo| has_scale && info.shape().len() >= 2 && (is_codes(info) || is_float(info));
    let mut weights = find(Role::Other, &|info| is_fp8(info) || is_scaled_matrix(info));
    if !weights.iter().any(|info| is_codes(info)) {
        // Flux calls its norms' weights `scale`, and an FP8 file may have cast them.
        weights.extend(find(Role::Scale, &is_fp8));
    }
    weights.extend(find(Role::Weight, &|info| is_float(info) && info.shape().len() >= 2));
    weights
}

/// FP8 whose elements are its values.
fn cast(info: &TensorInfo) -> Option<Quantized> {
    Some(Quantized { readable: Readable::plain(info, Element::of_fp8(info.dtype())?), convention: Convention::Cast })
}

fn is_lone_scale<'m>(module: &Module<'m>, info: &'m TensorInfo) -> bool {
    module.role_of(info) == Role::Scale && (info.shape().len() >= 2 || is_quantizers_name(module.name_of(info)))
}

/// The keys that a weight in this state accounts for.
fn explained_by<'m>(module: &Module<'m>, info: &'m TensorInfo, state: &State) -> Vec<&'m str> {
    let mut keys = vec![info.name()];
    let records = [dialect::MARKER, LEGACY_FLAG].map(|name| module.get(name));
    keys.extend(records.into_iter().flatten().map(TensorInfo::name));
    keys.extend(companions(module, info, state).map(TensorInfo::name));
    keys
}

/// The tensors that go stale when an understood weight is encoded anew.
pub(super) fn companions<'m>(
    module: &Module<'m>,
    info: &'m TensorInfo,
    state: &State,
) -> impl Iterator<Item = &'m TensorInfo> {
    let layer = state.quantized();
    let scales = layer.into_iter().flat_map(|layer| layer.readable.scale_keys());
    let scales = scales.filter_map(|key| module.get(key[module.name.len()..].trim_start_matches('.')));
    let is_weight = module.role_of(info) == Role::Weight;
    let unused: &[&str] = match layer.map(|layer| &layer.convention) {
        // The config has said that the layer is symmetric.
        Some(Convention::Engine(_)) => &["weight_zero_point"],
        Some(Convention::Tool(Tool::Quanto)) => &["output_scale"],
        _ => &[],
    };
    let calibration = is_weight.then(|| module.with_role(Role::Calibration)).into_iter().flatten();
    scales.chain(calibration).chain(unused.iter().filter_map(|name| module.get(name)))
}
