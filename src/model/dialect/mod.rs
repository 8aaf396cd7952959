//! A dialect is the way an engine names and packs a layer's tensors. This module lays out the tensors of a layer to be
//! written, and recognises layers that are already quantized.

mod comfy;
mod comfy_grouped;
mod comfy_read;
mod comfy_svdquant;
mod engine;
mod engine_config;
mod experts;
mod float_scales;
mod fused;
mod ggml;
mod gpt_oss;
mod layer_names;
mod markers;
mod module_view;
mod patterns;
mod source_config;
mod stored;

use safetensors::Dtype;

use crate::format::family::svdquant::{Branch, DEFAULT_RANK};
use crate::format::smoothing::FACTOR_TYPE;
use crate::format::{Element, Format, Layout, Packing, Role};
use crate::support::error::Result;
use crate::support::float_mode::with_ieee_floats;
use crate::support::text::named_enum;
use crate::table::TensorInfo;
pub(crate) use comfy::{
    HEADER_MARKERS, LEGACY_FLAG, MARKER, PRE_QUANT_SCALE, format_named, legacy_flag, marker_entry, marker_name,
};
pub(crate) use comfy_read::{is_embedding, read_legacy, read_marked, read_unmarked};
pub(crate) use engine::{LAYOUTS_KEY, declared_layouts, layouts_text, read as read_engine};
pub(crate) use engine_config::{Declared, modelopt_file};
pub(crate) use experts::{Cut, ExpertLayer};
pub(crate) use float_scales::Reach;
pub(crate) use fused::{expert_stack_of, fused_group, is_followed_when_fused, is_one_expert, scale_group};
pub(crate) use ggml::{Record, is_ggml_blocks};
pub(crate) use gpt_oss::read as read_gpt_oss;
pub(crate) use layer_names::{LayerNames, Place};
pub(crate) use markers::Markers;
pub(crate) use module_view::{MODULE_LAYOUT, ModuleView, PART_ALIGNMENT};
pub(crate) use source_config::SourceConfig;
pub(crate) use stored::{Convention, Evidence, Fault, Peek, Quantized, Readable, State, Tool};

named_enum! {
    /// How a layer is named and packed.
    Dialect, "dialect" {
        /// ComfyUI, with a marker for each layer.
        Comfy = "comfy",
        /// ComfyUI's older "scaled FP8" files.
        ComfyLegacy = "comfy-legacy",
        /// vLLM, SGLang and transformers.
        CompressedTensors = "compressed-tensors",
        /// NVIDIA Model Optimizer's export, for TensorRT-LLM, vLLM and SGLang.
        Modelopt = "modelopt",
        /// ggml's blocks, in memory or in a GGUF file.
        Ggml = "ggml",
        /// gpt-oss's experts as OpenAI publishes them, for vLLM, SGLang and transformers.
        GptOss = "gpt-oss",
    }
}

impl Dialect {
    /// Returns the quantized formats that this dialect's engines load.
    pub fn formats(self) -> &'static [Format] {
        use Format::*;
        match self {
            Self::Comfy => &comfy::FORMATS,
            Self::ComfyLegacy => &[Fp8],
            Self::CompressedTensors => &[Fp8Channel, Fp8Block, Mxfp8, Nvfp4, W4a16, Mxfp4, Int8],
            Self::Modelopt => &[Fp8Channel, Fp8Block, Mxfp8, Nvfp4, Mxfp4, Int8],
            Self::Ggml => ggml::FORMATS,
            Self::GptOss => &[Mxfp4],
        }
    }

    /// Whether it has a layout for `format` that needs a calibrated scale for each layer's input.
    pub(crate) fn has_with_input_scale(self, format: Format) -> bool {
        matches!(self, Self::CompressedTensors | Self::Modelopt) && matches!(format, Format::Fp8 | Format::Nvfp4)
    }

    pub(crate) fn is_comfy(self) -> bool {
        matches!(self, Self::Comfy | Self::ComfyLegacy)
    }

    /// Whether this dialect's engines need a `quantization_config`.
    pub(crate) fn has_config(self) -> bool {
        matches!(self, Self::CompressedTensors | Self::Modelopt | Self::GptOss)
    }

    /// Whether this dialect's engines also quantize activations, and so multiply the quantized values directly.
    pub(crate) fn quantizes_activations(self, format: Format, needs_input_scale: bool) -> bool {
        match self {
            Self::Comfy | Self::ComfyLegacy => true,
            Self::CompressedTensors | Self::Modelopt => {
                !Declared { dialect: self, format, needs_input_scale }.activations().is_null()
            }
            Self::Ggml | Self::GptOss => false,
        }
    }

    /// Returns the tensor name that the engine reads an FP8 layer's input scale from.
    pub(crate) fn input_scale_name(self) -> Option<&'static str> {
        match self {
            Self::Comfy => Some("input_scale"),
            Self::ComfyLegacy => Some("scale_input"),
            Self::CompressedTensors | Self::Modelopt | Self::Ggml | Self::GptOss => None,
        }
    }

    /// Whether the engine still reads a weight in `state` correctly after other layers are written in `formats`.
    pub(crate) fn can_hold(self, state: &State, formats: &[Format]) -> bool {
        match (state, state.dialect()) {
            (State::Plain, _) => true,
            (State::Quantized(_), Some(Self::Ggml)) => self == Self::Ggml,
            (_, Some(theirs)) if self.is_comfy() => theirs.is_comfy() || theirs == Self::Ggml,
            (State::Quantized(layer), Some(theirs)) => {
                theirs == self && layer.format().is_some_and(|it| formats.contains(&it))
            }
            (State::Quantized(layer), None) => match layer.convention {
                // An earlier call may have written these, if the caller did not keep the metadata that records layouts.
                Convention::Unmarked(_) => true,
                _ => self.is_comfy(),
            },
            (State::Unexplained(_), None) => true,
            (State::Foreign(_), None | Some(Self::Ggml)) => !self.has_config(),
            (State::Foreign(_) | State::Unexplained(_), Some(_)) => false,
        }
    }

    /// The entries of `layer`, or why it cannot be written.
    pub(crate) fn entries(self, layer: &Layer) -> Result<Entries, UnsupportedShape> {
        if layer.format.is_float() {
            let codes = Entry::new(layer.key, layer.format.traits().element.dtype(), layer.shape);
            return Ok(Entries::new(layer.packing(Layout::PLAIN), codes));
        }
        layer.require_width(layer.format.traits().width_multiple)?;
        let is_ggml_stack = self == Self::Ggml && layer.is_stacked;
        let has_own_check = self.is_comfy() || self == Self::GptOss;
        if !has_own_check && !is_ggml_stack && (layer.shape.len() != 2 || !layer.key.ends_with(".weight")) {
            return Err(if layer.is_stacked && self.has_config() {
                UnsupportedShape::StackedExperts
            } else {
                UnsupportedShape::NotMatrixIn(self)
            });
        }
        match self {
            Self::Comfy => comfy::entries(layer),
            Self::ComfyLegacy => comfy::legacy_entries(layer),
            Self::CompressedTensors | Self::Modelopt => engine::entries(self, layer),
            Self::Ggml => ggml::entries(layer),
            Self::GptOss => gpt_oss::entries(layer),
        }
    }
}

/// Whether the dialects keep their own records under this metadata key.
pub(crate) fn is_reserved(metadata_key: &str) -> bool {
    [HEADER_MARKERS, LAYOUTS_KEY].contains(&metadata_key) || Record::is_key(metadata_key)
}

/// The module that a key belongs to: `a.b` for `a.b.weight`.
pub(crate) fn layer_of(key: &str) -> &str {
    key.rsplit_once('.').map_or("", |(layer, _)| layer)
}

/// The name of a key in its module: `weight` for `a.b.weight`.
pub(crate) fn last_part(key: &str) -> &str {
    key.rsplit_once('.').map_or(key, |(_, part)| part)
}

/// The key called `name` in the same module as `key`.
pub(crate) fn sibling(key: &str, name: &str) -> String {
    [&key[..key.rfind('.').map_or(0, |dot| dot + 1)], name].concat()
}

/// A layer to write.
pub(crate) struct Layer<'a> {
    pub key: &'a str,
    pub format: Format,
    /// The shape of the values, which is not empty.
    pub shape: &'a [usize],
    /// Whether the first dimension counts experts that are encoded one by one.
    pub is_stacked: bool,
    pub full_precision: bool,
    /// The input scale that the recipe sets, for the legacy dialect.
    pub input_scale: Option<f32>,
    /// The largest input magnitude that the calibrated input scale must cover, if the layer gets one.
    pub input_range: Option<f32>,
    /// The rank of the branch, if the format has one.
    pub rank: usize,
}

impl<'a> Layer<'a> {
    /// A single matrix with nothing special about it.
    pub fn plain(key: &'a str, format: Format, shape: &'a [usize]) -> Self {
        Self {
            key,
            format,
            shape,
            is_stacked: false,
            full_precision: false,
            input_scale: None,
            input_range: None,
            rank: DEFAULT_RANK,
        }
    }

    /// Returns the calibrated input scale. For NVFP4 it is divided by the largest E2M1 value too, because block scales
    /// sit between it and the codes.
    fn calibrated_scale(&self) -> Option<f32> {
        // A loader that computes in F16 must be able to represent both the scale and its reciprocal.
        const MIN_SCALE: f32 = 1.0 / 16384.0;
        let blocks = if self.format == Format::Nvfp4 { Element::E2m1.largest() } else { 1.0 };
        self.input_range.map(|reach| with_ieee_floats(|| (reach / Element::E4m3.largest() / blocks).max(MIN_SCALE)))
    }

    fn packing(&self, layout: Layout) -> Packing {
        let (rows, width) = rows_and_width(&self.shape[usize::from(self.is_stacked)..]);
        Packing { scheme: self.format.scheme(width), layout, rows, width }
    }

    fn require_width(&self, multiple: usize) -> Result<(), UnsupportedShape> {
        match rows_and_width(self.shape) {
            (_, width) if width.is_multiple_of(multiple) => Ok(()),
            (_, width) => Err(UnsupportedShape::Width { width, multiple }),
        }
    }
}

/// Any shape as a matrix: the last dimension is the width. A long vector is cut into rows, so
/// that it is streamed and spread over threads like any other tensor.
pub(crate) fn rows_and_width(shape: &[usize]) -> (usize, usize) {
    let width = match shape {
        [] => 1,
        &[len] => (1..=len.min(4096)).rfind(|&width| len.is_multiple_of(width)).unwrap_or(1),
        [.., width] => *width,
    };
    (shape.iter().product::<usize>() / width.max(1), width)
}

/// Why a layer cannot be written in a format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum UnsupportedShape {
    Width {
        width: usize,
        multiple: usize,
    },
    Height {
        height: usize,
        multiple: usize,
    },
    /// The dialect supports only 2-D weights.
    NotMatrixIn(Dialect),
    /// The tensor is not a linear layer's matrix, so it supports only a per-tensor scale.
    NotLinear,
    /// Stacked experts that engines are not known to load once split into separate layers.
    StackedExperts,
    RotatedExperts,
    /// The format is made for one layer's inputs, so it does not suit experts, embeddings, convolutions or tied weights.
    NotOrdinaryLinear,
    /// A branch of this rank would leave the layer no smaller than it is in 16 bits.
    TooSmallForRank(usize),
    /// The dialect supports only stacked experts.
    NotExperts,
    /// Stacked experts, or a parameter that is not a layer's weight.
    NotLegacyLayer,
    /// A source in ggml's blocks that cross row boundaries.
    Reshaped,
    /// A saved module whose weight is not the stored matrix.
    ModuleView,
}

impl UnsupportedShape {
    pub fn explain(self, format: Format) -> String {
        match self {
            Self::Width { width, multiple } => {
                format!("its width, {width}, is not divisible by {multiple}, as {format} needs")
            }
            Self::Height { height, multiple } => format!("its height, {height}, is not divisible by {multiple}"),
            Self::NotMatrixIn(dialect) => format!("the {dialect} dialect supports only 2-D weights"),
            Self::NotLinear => format!("only linear layers support {format}; this tensor can only use fp8"),
            Self::StackedExperts => "not every target engine loads this model's stacked experts in this format".into(),
            Self::RotatedExperts => "ComfyUI computes rotated stacked experts incorrectly".into(),
            Self::NotOrdinaryLinear => format!("{format} supports only linear layers that share no weight"),
            Self::TooSmallForRank(rank) => format!("the layer is too small for {format} at rank {rank} to save memory"),
            Self::NotExperts => "the gpt-oss dialect supports only stacked experts".into(),
            Self::NotLegacyLayer => {
                "the comfy-legacy dialect does not support stacked experts or bare parameters".into()
            }
            Self::ModuleView => "it is not a plain linear layer, so it can only be dequantized".into(),
            Self::Reshaped => "its blocks cross row boundaries, so it can only be dequantized".into(),
        }
    }
}

/// An entry to write.
pub(crate) struct Entry {
    pub key: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// Its bytes, if they are known before the encoding.
    pub constant: Option<Vec<u8>>,
}

impl Entry {
    pub fn new(key: impl Into<String>, dtype: Dtype, shape: impl Into<Vec<usize>>) -> Self {
        Self { key: key.into(), dtype, shape: shape.into(), constant: None }
    }

    pub fn bytes(key: String, bytes: Vec<u8>) -> Self {
        Self { key, dtype: Dtype::U8, shape: vec![bytes.len()], constant: Some(bytes) }
    }

    fn floats(key: String, values: &[f32]) -> Self {
        Self { constant: Some(bytemuck::cast_slice(values).to_vec()), ..Self::new(key, Dtype::F32, [values.len()]) }
    }

    fn scalar(key: String, value: f32) -> Self {
        Self { shape: Vec::new(), ..Self::floats(key, &[value]) }
    }

    pub fn byte_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }

    fn matches(&self, info: &TensorInfo) -> bool {
        info.dtype() == self.dtype && info.shape() == self.shape
    }
}

/// All the entries of one layer.
pub(crate) struct Entries {
    pub packing: Packing,
    pub codes: Entry,
    pub side_planes: Vec<(Role, Entry)>,
    pub branch: Option<Branch<Entry>>,
    /// Whether the tensor scale is stored as a divisor.
    pub reciprocal: bool,
    pub marker: Option<Entry>,
    /// The factors by which the engine multiplies the input's columns.
    pub smoothing_factors: Option<Entry>,
    pub input_scale: Option<Entry>,
    /// Whether the loader reads that scale on the host, as it does a marker.
    pub input_scale_is_on_host: bool,
    /// The shape of the values, for a loader that needs it to unpack the codes.
    pub shape: Option<Entry>,
}

impl Entries {
    fn new(packing: Packing, codes: Entry) -> Self {
        Self {
            packing,
            codes,
            side_planes: Vec::new(),
            branch: None,
            reciprocal: false,
            marker: None,
            smoothing_factors: None,
            input_scale: None,
            input_scale_is_on_host: false,
            shape: None,
        }
    }

    pub fn with_smoothing(self) -> Self {
        let factors = Entry::new(sibling(&self.codes.key, PRE_QUANT_SCALE), FACTOR_TYPE.dtype(), [self.packing.width]);
        Self { smoothing_factors: Some(factors), ..self }
    }

    /// Returns the tensors from which the weight is decoded.
    pub fn parts(&self) -> impl Iterator<Item = &Entry> {
        let planes = self.side_planes.iter().map(|(_, entry)| entry).chain([&self.codes]);
        planes.chain(self.branch.iter().flatten()).chain(&self.smoothing_factors)
    }

    pub fn byte_len(&self) -> u64 {
        let all = self.parts().chain(&self.marker).chain(&self.input_scale).chain(&self.shape);
        all.map(|entry| entry.byte_len() as u64).sum()
    }
}
