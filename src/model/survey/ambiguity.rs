//! What speaks against the state that a weight's names suggest: tensors beside it, and its own values.

use foldhash::HashMap;
use safetensors::Dtype;

use super::module::{Module, Purpose, is_quantizers_name, is_weight_scale};
use crate::format::{Element, Role};
use crate::model::dialect::{self, Convention, Evidence, Peek, Quantized, State, last_part};
use crate::table::{Table, TensorInfo};

/// Outside T5's tables, no trained matrix has most of its values beyond this, while FP8 codes reach 448.
const LARGEST_TYPICAL_WEIGHT: f32 = 4.0;
const T5_POSITIONS: &str = "relative_attention_bias";
/// Tools do not scale a smaller bare parameter.
const LEAST_SCALED_ELEMENTS: usize = 1 << 16;
/// One scale serves at least this many codes.
const LEAST_CODES_PER_SCALE: usize = 16;

/// The tensors of a module that no weight accounts for, and that may be scales.
pub(super) struct Strangers<'m> {
    by_name: Vec<&'m TensorInfo>,
    smallest: Option<&'m TensorInfo>,
}

impl<'m> Strangers<'m> {
    pub fn among(module: &Module<'m>, unexplained: impl Iterator<Item = &'m TensorInfo>) -> Self {
        let may_be_scale = |info: &&'m TensorInfo| match info.dtype() {
            _ if module.purpose_of(info) == Purpose::Independent => false,
            Dtype::I64 | Dtype::U64 | Dtype::BOOL => false,
            // Under another name it is a parameter of a model that was cast whole.
            dtype if Element::of_fp8(dtype).is_some() => has_a_scales_name(module.name_of(info)),
            _ => true,
        };
        let mut by_name: Vec<_> = unexplained.filter(may_be_scale).collect();
        by_name.sort_by_key(|info| info.name());
        Self { smallest: by_name.iter().copied().min_by_key(|info| info.elements()), by_name }
    }

    /// All of them, for a layer's weight. Bare parameters share their module, so only a name ties a scale to one.
    fn of(&self, module: &Module<'m>, info: &'m TensorInfo) -> impl Iterator<Item = &'m TensorInfo> {
        let start = if module.purpose_of(info) == Purpose::Weight { "" } else { info.name() };
        let first = self.by_name.partition_point(|other| other.name() < start);
        self.by_name[first..].iter().copied().take_while(move |other| other.name().starts_with(start))
    }

    /// One that has the size of a scale for this large parameter, whatever its name.
    fn fitting(&self, info: &TensorInfo) -> Option<&'m TensorInfo> {
        let count = info.elements();
        self.smallest
            .filter(|other| count >= LEAST_SCALED_ELEMENTS && other.elements() <= count / LEAST_CODES_PER_SCALE)
    }
}

fn has_a_scales_name(name: &str) -> bool {
    is_quantizers_name(name) || is_weight_scale(name) || name.ends_with("scales") || name.ends_with("scale_inv")
}

/// Looks for evidence against the states of a table's weights.
pub(super) struct Checker<'a, 'r> {
    table: &'a Table<'a>,
    peek: Peek<'r>,
    /// The scales that stand one level above a module, by that module: `attn.q_scale` under `attn.q`.
    pub scales_above: HashMap<&'a str, Vec<&'a str>>,
    /// T5 has tables with values as large as codes.
    is_t5: bool,
    /// Whether the source is declared to be in an engine's layout.
    has_layouts: bool,
}

impl<'a, 'r> Checker<'a, 'r> {
    pub fn new(table: &'a Table, peek: Peek<'r>, has_layouts: bool) -> Self {
        let is_t5 = table.names().any(|key| key.contains(T5_POSITIONS));
        Self { table, peek, scales_above: scales_above(table), is_t5, has_layouts }
    }

    pub fn doubt<'m>(
        &self,
        module: &Module<'m>,
        info: &'m TensorInfo,
        state: &State,
        strangers: &Strangers<'m>,
    ) -> Option<Evidence> {
        let is_weight = module.purpose_of(info) == Purpose::Weight;
        let name_of = |other: &'m TensorInfo| module.name_of(other).to_owned();
        let own = || strangers.of(module, info);
        let own_named = |counts: &dyn Fn(&str) -> bool| own().map(name_of).find(|name| !is_weight || counts(name));
        let above = || Some(last_part(self.scales_above.get(module.name).filter(|_| is_weight)?[0]).to_owned());
        let lacks_config = || is_weight && !self.has_layouts && module.has_data("weight_scale");
        match state {
            State::Foreign(_) => None,
            State::Plain => {
                let is_its_scale = |other: &&'m TensorInfo| match is_weight {
                    true => is_weight_scale(module.name_of(other)) && !self.is_one(other),
                    false => module.purpose_of(other) == Purpose::Scale,
                };
                let scale = (is_weight || info.shape().len() == 3).then(|| own().find(is_its_scale)).flatten();
                let any = || own().next().map(name_of).or_else(above).filter(|_| self.is_too_large(info));
                scale.map(name_of).map(Evidence::ScaledFloats).or_else(|| any().map(Evidence::Beside))
            }
            State::Unexplained(_) if lacks_config() => Some(Evidence::NoConfig),
            State::Unexplained(evidence) => {
                Some(own().next().or(strangers.smallest).map(name_of).map_or(evidence.clone(), Evidence::Beside))
            }
            State::Quantized(layer) if self.may_be_decoded_already(info, layer) => {
                layer.readable.scale_keys().next().map(|scale| Evidence::ScaledFloats(last_part(scale).to_owned()))
            }
            State::Quantized(layer) if self.has_lost_its_codebook(layer) => Some(Evidence::NoCodebook),
            // A marker or a config settles the layout, so a tensor of the model's own may stand beside the weight.
            State::Quantized(layer) => match layer.convention {
                Convention::Ggml(_) => None,
                Convention::Marked(_) => own_named(&is_about_codes).map(Evidence::BesideMarked),
                Convention::Legacy { .. } | Convention::Engine(_) => own_named(&is_about_codes).map(Evidence::Beside),
                Convention::Unmarked(_) | Convention::Tool(_) => own().next().map(name_of).map(Evidence::Beside),
                Convention::Cast if lacks_config() => Some(Evidence::NoConfig),
                Convention::Cast if has_a_scales_name(module.name_of(info)) => Some(Evidence::LoneScale),
                Convention::Cast => (own().next().or_else(|| strangers.fitting(info)).map(name_of).or_else(above))
                    .map(Evidence::Beside)
                    .or_else(|| self.is_too_large(info).then_some(Evidence::TooLarge)),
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
        let (count, places) = if info.elements() > COUNT { (COUNT, PLACES) } else { (info.elements(), 1) };
        let starts = (1..=places).map(|place| (info.elements() - count) / (places + 1) * place);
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
        let mut scales = layer.readable.scale_keys().filter_map(|key| self.table.info(key));
        !scales.all(|scale| self.is_one(scale))
            && self.glimpse(info).into_iter().any(|value| element.decode(element.encode(value)) != value)
    }

    /// A codebook's levels end at 1, so its scales go up to 127. Integer levels under such scales would nearly all clip.
    fn has_lost_its_codebook(&self, Quantized { readable, .. }: &Quantized) -> bool {
        let may_have_had_one =
            readable.packing.scheme.family.grouped().is_some_and(|form| form.bits == 4 && !form.has_codebook);
        let scales =
            readable.key_of(Role::BlockScale).filter(|_| may_have_had_one).and_then(|key| self.table.info(key));
        // All are read, since a glimpse may meet only empty rows. Few files have this form.
        const PIECE: usize = 1 << 16;
        let Some(scales) = scales else { return false };
        let (element, len) = (Element::of_float(scales.dtype()).unwrap_or(Element::E4m3), scales.byte_len());
        let piece = |start: usize| (self.peek)(scales.name(), start, PIECE.min(len - start)).ok();
        (0..len).step_by(PIECE).map_while(piece).any(|bytes| element.read_all(&bytes).any(|scale| scale > 64.0))
    }

    /// Converters write a scale of 1 for a layer that they leave in floats, or have not calibrated.
    pub fn is_one(&self, scale: &TensorInfo) -> bool {
        scale.elements() == 1 && self.glimpse(scale) == [1.0]
    }

    /// Whether a matrix holds codes, by their size. This finds a scale that is lost, or lies anywhere else.
    fn is_too_large(&self, info: &TensorInfo) -> bool {
        let key = info.name();
        let is_table = || dialect::is_embedding(key) || key.contains(T5_POSITIONS) || key.ends_with("lm_head.weight");
        if info.shape().len() < 2 || (self.is_t5 && is_table()) {
            return false;
        }
        let values = self.glimpse(info);
        let count = |least: f32| values.iter().filter(|value| value.abs() > least).count();
        2 * count(LARGEST_TYPICAL_WEIGHT) > count(0.0)
    }
}

/// Whether a tensor beside a weight says more about its codes, by its name.
fn is_about_codes(name: &str) -> bool {
    is_quantizers_name(name) || is_weight_scale(name) || (name.starts_with("weight_") && !name.contains('.'))
}

/// The scales by the name that each extends: `attn.q` for `attn.q_scale` and `attn.q_weight_scale_inv`.
fn scales_above<'a>(table: &'a Table) -> HashMap<&'a str, Vec<&'a str>> {
    let mut by_stem: HashMap<_, Vec<_>> = HashMap::default();
    for key in table.names().filter(|key| key.contains("_scale") && Purpose::of(last_part(key)) == Purpose::Scale) {
        if let Some((stem, _)) = key.rsplit_once("_scale") {
            by_stem.entry(stem.strip_suffix("_weight").unwrap_or(stem)).or_default().push(key);
        }
    }
    by_stem
}
