//! Finds evidence that a weight is not in the layout that its names suggest, from neighbouring tensors and its values.

use foldhash::HashMap;
use safetensors::Dtype;

use super::module::{Module, Purpose, is_quantizers_name, is_weight_scale};
use crate::format::{Element, Role};
use crate::model::dialect::{self, Convention, Evidence, Peek, Quantized, State, last_part};
use crate::table::{Table, TensorInfo};

/// Except in T5's embeddings, no trained matrix has most of its values above this, while FP8 codes reach 448.
const LARGEST_TYPICAL_WEIGHT: f32 = 4.0;
const T5_POSITIONS: &str = "relative_attention_bias";
/// Other tools do not quantize a parameter that is not named `weight` unless it has at least this many elements.
const MIN_SCALED_ELEMENTS: usize = 1 << 16;
/// One scale serves at least this many codes.
const MIN_CODES_PER_SCALE: usize = 16;

/// The tensors of a module that no weight accounts for, and that may be scales.
pub(super) struct UnexplainedTensors<'m> {
    by_name: Vec<&'m TensorInfo>,
    smallest: Option<&'m TensorInfo>,
}

impl<'m> UnexplainedTensors<'m> {
    pub fn among(module: &Module<'m>, unexplained: impl Iterator<Item = &'m TensorInfo>) -> Self {
        let may_be_scale = |info: &&'m TensorInfo| match info.dtype() {
            _ if module.purpose_of(info) == Purpose::Independent => false,
            Dtype::I64 | Dtype::U64 | Dtype::BOOL => false,
            // An FP8 tensor without a scale's name is a parameter of a model that was cast to FP8 as a whole.
            dtype if Element::of_fp8(dtype).is_some() => has_a_scales_name(module.name_of(info)),
            _ => true,
        };
        let mut by_name: Vec<_> = unexplained.filter(may_be_scale).collect();
        by_name.sort_by_key(|info| info.name());
        Self { smallest: by_name.iter().copied().min_by_key(|info| info.elements()), by_name }
    }

    /// Returns the tensors that could belong to `info`: all of them for a layer's weight. Bare parameters share a
    /// module, so for those the name must match too.
    fn of(&self, module: &Module<'m>, info: &'m TensorInfo) -> impl Iterator<Item = &'m TensorInfo> {
        let start = if module.purpose_of(info) == Purpose::Weight { "" } else { info.name() };
        let first = self.by_name.partition_point(|other| other.name() < start);
        self.by_name[first..].iter().copied().take_while(move |other| other.name().starts_with(start))
    }

    /// Returns a tensor small enough to be a scale of this large parameter, regardless of its name.
    fn fitting(&self, info: &TensorInfo) -> Option<&'m TensorInfo> {
        let count = info.elements();
        self.smallest.filter(|other| count >= MIN_SCALED_ELEMENTS && other.elements() <= count / MIN_CODES_PER_SCALE)
    }
}

fn has_a_scales_name(name: &str) -> bool {
    is_quantizers_name(name) || is_weight_scale(name) || name.ends_with("scales") || name.ends_with("scale_inv")
}

/// Looks for signs that a weight is not what its names and dtype suggest, such as a scale that nothing accounts for.
pub(super) struct Checker<'a, 'r> {
    table: &'a Table<'a>,
    peek: Peek<'r>,
    /// The scales stored one level above a module, by that module's name: `attn.q_scale` for `attn.q`.
    pub scales_above: HashMap<&'a str, Vec<&'a str>>,
    /// T5's embeddings have values as large as FP8 codes.
    is_t5: bool,
    /// Whether the source is declared to be in an engine's layout.
    has_layouts: bool,
}

impl<'a, 'r> Checker<'a, 'r> {
    pub fn new(table: &'a Table, peek: Peek<'r>, has_layouts: bool) -> Self {
        let is_t5 = table.names().any(|key| key.contains(T5_POSITIONS));
        Self { table, peek, scales_above: scales_above(table), is_t5, has_layouts }
    }

    pub fn ambiguity<'m>(
        &self,
        module: &Module<'m>,
        info: &'m TensorInfo,
        state: &State,
        extras: &UnexplainedTensors<'m>,
    ) -> Option<Evidence> {
        let is_weight = module.purpose_of(info) == Purpose::Weight;
        let name_of = |other: &'m TensorInfo| module.name_of(other).to_owned();
        let own = || extras.of(module, info);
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
                Some(own().next().or(extras.smallest).map(name_of).map_or(evidence.clone(), Evidence::Beside))
            }
            State::Quantized(layer) if self.may_be_decoded_already(info, layer) => {
                layer.readable.scale_keys().next().map(|scale| Evidence::ScaledFloats(last_part(scale).to_owned()))
            }
            State::Quantized(layer) if self.has_lost_its_codebook(layer) => Some(Evidence::NoCodebook),
            // A marker or config determines the layout, so unrelated tensors may be stored next to the weight.
            State::Quantized(layer) => match layer.convention {
                Convention::Ggml(_) => None,
                Convention::Marked(_) => own_named(&is_about_codes).map(Evidence::BesideMarked),
                Convention::Legacy { .. } | Convention::Engine(_) => own_named(&is_about_codes).map(Evidence::Beside),
                Convention::Unmarked(_) | Convention::Tool(_) => own().next().map(name_of).map(Evidence::Beside),
                Convention::Cast if lacks_config() => Some(Evidence::NoConfig),
                Convention::Cast if has_a_scales_name(module.name_of(info)) => Some(Evidence::LoneScale),
                Convention::Cast => (own().next().or_else(|| extras.fitting(info)).map(name_of).or_else(above))
                    .map(Evidence::Beside)
                    .or_else(|| self.is_too_large(info).then_some(Evidence::TooLarge)),
            },
        }
    }

    /// Returns a few values from several places in a tensor, or none if the table has no data.
    fn sample(&self, info: &TensorInfo) -> Vec<f32> {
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

    /// Whether floats marked as FP8 have values that FP8 cannot represent, and a scale other than 1.
    fn may_be_decoded_already(&self, info: &TensorInfo, layer: &Quantized) -> bool {
        let Some(format) = layer.marked_format().filter(|_| layer.readable.packing.scheme.is_float()) else {
            return false;
        };
        let element = format.traits().element;
        let mut scales = layer.readable.scale_keys().filter_map(|key| self.table.info(key));
        !scales.all(|scale| self.is_one(scale))
            && self.sample(info).into_iter().any(|value| element.decode(element.encode(value)) != value)
    }

    /// Detects a missing codebook. A codebook's values lie between -1 and 1, so its block scales go up to 127. Scales
    /// that large would overflow INT8 if the codes were plain integers, so they show that there was a codebook.
    fn has_lost_its_codebook(&self, Quantized { readable, .. }: &Quantized) -> bool {
        let may_have_had_one =
            readable.packing.scheme.family.grouped().is_some_and(|form| form.bits == 4 && !form.has_codebook);
        let scales =
            readable.key_of(Role::BlockScale).filter(|_| may_have_had_one).and_then(|key| self.table.info(key));
        // Read all scales, because a sample might hit only empty rows. Few files use this layout, so the cost is rare.
        const PIECE: usize = 1 << 16;
        let Some(scales) = scales else { return false };
        let (element, len) = (Element::of_float(scales.dtype()).unwrap_or(Element::E4m3), scales.byte_len());
        let piece = |start: usize| (self.peek)(scales.name(), start, PIECE.min(len - start)).ok();
        (0..len).step_by(PIECE).map_while(piece).any(|bytes| element.read_all(&bytes).any(|scale| scale > 64.0))
    }

    /// Converters write a scale of 1 for a layer that they leave in floats, or have not calibrated.
    pub fn is_one(&self, scale: &TensorInfo) -> bool {
        scale.elements() == 1 && self.sample(scale) == [1.0]
    }

    /// Whether a matrix's values are so large that they must be codes. This detects a missing or misplaced scale.
    fn is_too_large(&self, info: &TensorInfo) -> bool {
        let key = info.name();
        let is_table = || dialect::is_embedding(key) || key.contains(T5_POSITIONS) || key.ends_with("lm_head.weight");
        if info.shape().len() < 2 || (self.is_t5 && is_table()) {
            return false;
        }
        let values = self.sample(info);
        let count = |least: f32| values.iter().filter(|value| value.abs() > least).count();
        2 * count(LARGEST_TYPICAL_WEIGHT) > count(0.0)
    }
}

/// Whether a tensor's name suggests that it holds quantization data, such as scales, for the weight next to it.
fn is_about_codes(name: &str) -> bool {
    is_quantizers_name(name) || is_weight_scale(name) || (name.starts_with("weight_") && !name.contains('.'))
}

/// Indexes the scales by the name that each extends: `attn.q` for `attn.q_scale` and `attn.q_weight_scale_inv`.
fn scales_above<'a>(table: &'a Table) -> HashMap<&'a str, Vec<&'a str>> {
    let mut by_stem: HashMap<_, Vec<_>> = HashMap::default();
    for key in table.names().filter(|key| key.contains("_scale") && Purpose::of(last_part(key)) == Purpose::Scale) {
        if let Some((stem, _)) = key.rsplit_once("_scale") {
            by_stem.entry(stem.strip_suffix("_weight").unwrap_or(stem)).or_default().push(key);
        }
    }
    by_stem
}
