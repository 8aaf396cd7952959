//! Describes how a weight is stored, and how to decode it if its layout is known.

use std::fmt;

use serde::Serialize;

use super::comfy::{MARKER, marker_name};
use super::{Dialect, ModuleView, rows_and_width, sibling};
use crate::format::family::svdquant::Branch;
use crate::format::{Element, Format, Layout, Packing, Role, Scheme};
use crate::support::error::{Error, Result, error};
use crate::support::message::{Code, Message};
use crate::table::{Shape, TensorInfo};

/// Reads a few bytes of a tensor: its name, the start and the length.
pub(crate) type Peek<'a> = &'a dyn Fn(&str, usize, usize) -> Result<Vec<u8>>;

/// What is known about a weight's bytes. Only `Plain` and `Quantized` weights are ever converted.
#[derive(Debug)]
pub(crate) enum State {
    /// The weight is not quantized.
    Plain,
    Quantized(Box<Quantized>),
    /// Another tool's layout, which we can name but not decode.
    Foreign(Tool),
    Unexplained(Evidence),
}

impl State {
    pub fn quantized(&self) -> Option<&Quantized> {
        match self {
            Self::Quantized(layer) => Some(layer),
            Self::Plain | Self::Foreign(_) | Self::Unexplained(_) => None,
        }
    }

    pub fn is_plain(&self) -> bool {
        matches!(self, Self::Plain)
    }

    /// Whether it is a saved module that only loadquant's own classes can use while it is quantized.
    pub fn has_module_view(&self) -> bool {
        self.quantized().is_some_and(|layer| layer.readable.view.is_some())
    }

    pub fn is_understood(&self) -> bool {
        matches!(self, Self::Plain | Self::Quantized(_))
    }

    /// Whether it is in ggml's blocks, of a type that the metadata names.
    pub fn is_recorded_ggml(&self) -> bool {
        self.dialect() == Some(Dialect::Ggml) && !matches!(self, Self::Foreign(Tool::Ggml))
    }

    /// Returns the dialect whose engines load this weight unchanged, if there is one.
    pub fn dialect(&self) -> Option<Dialect> {
        match self {
            Self::Quantized(layer) => layer.dialect(),
            Self::Foreign(Tool::Marker(_)) | Self::Unexplained(Evidence::BesideMarked(_) | Evidence::NoCodebook) => {
                Some(Dialect::Comfy)
            }
            Self::Foreign(Tool::Ggml | Tool::GgmlType(_)) => Some(Dialect::Ggml),
            Self::Plain | Self::Foreign(_) | Self::Unexplained(_) => None,
        }
    }

    /// Whether it can be read without the `quantization_config` of its model.
    pub fn describes_itself(&self) -> bool {
        let is_cast = self.quantized().is_some_and(|layer| matches!(layer.convention, Convention::Cast));
        is_cast || self.is_plain() || self.dialect().is_some_and(Dialect::is_comfy)
    }

    /// Returns a short name of the layout, for messages.
    pub fn label(&self) -> String {
        match self {
            Self::Plain => "plain".to_owned(),
            Self::Quantized(layer) => layer.to_string(),
            Self::Foreign(tool) => tool.to_string(),
            Self::Unexplained(_) => "an unidentified layout".to_owned(),
        }
    }
}

impl From<Quantized> for State {
    fn from(layer: Quantized) -> Self {
        Self::Quantized(Box::new(layer))
    }
}

/// A stored weight that we can decode.
#[derive(Clone, Debug)]
pub(crate) struct Readable {
    pub packing: Packing,
    /// The shape of its values.
    pub shape: Shape,
    pub is_stacked: bool,
    /// The key of each plane beside the codes.
    pub side_planes: Vec<(Role, Box<str>)>,
    /// The keys of its branch, if it has one.
    pub branch: Option<Box<Branch<Box<str>>>>,
    /// One factor for each column of each expert, or one for all.
    pub column_scales: Option<Box<str>>,
    pub reciprocal: bool,
    /// Set if this is a saved module whose own weight has another shape or key.
    pub view: Option<Box<ModuleView>>,
}

impl Readable {
    /// One matrix, whose scales are still to be added.
    pub fn new(packing: Packing, shape: &[usize]) -> Self {
        let shape = shape.into();
        Self {
            packing,
            shape,
            is_stacked: false,
            side_planes: Vec::new(),
            branch: None,
            column_scales: None,
            reciprocal: false,
            view: None,
        }
    }

    /// Values with no scale: floats, or FP8 that was merely cast.
    pub fn plain(info: &TensorInfo, element: Element) -> Self {
        let (rows, width) = rows_and_width(info.shape());
        Self::new(Packing { scheme: Scheme::plain(element), layout: Layout::PLAIN, rows, width }, info.shape())
    }

    /// The same 3-D values, as one matrix for each expert.
    pub fn into_stacked(self) -> Self {
        Self { is_stacked: true, packing: self.packing.with_rows(self.shape[1]), ..self }
    }

    /// Whether the weight is in ggml's blocks and no block crosses a row boundary.
    pub fn has_whole_rows_of_blocks(&self) -> bool {
        self.packing.scheme.family.is_ggml() && self.shape.last() == Some(&self.packing.width)
    }

    pub fn experts(&self) -> usize {
        if self.is_stacked { self.shape[0] } else { 1 }
    }

    pub fn add_plane(&mut self, role: Role, key: &str) {
        // Avoid spare capacity, because a model may have a million layers.
        self.side_planes.reserve_exact(1);
        self.side_planes.push((role, key.into()));
    }

    pub fn key_of(&self, role: Role) -> Option<&str> {
        self.side_planes.iter().find(|(own, _)| *own == role).map(|(_, key)| &**key)
    }

    /// The keys of all its scales, and of its codebook.
    pub fn scale_keys(&self) -> impl Iterator<Item = &str> {
        self.side_planes.iter().map(|(_, key)| key).chain(&self.column_scales).map(|key| &**key)
    }

    pub fn branch_keys(&self) -> impl Iterator<Item = &str> {
        self.branch.iter().flat_map(|keys| keys.iter().map(|key| &**key))
    }

    /// The keys of all its tensors except the codes.
    pub fn part_keys(&self) -> impl Iterator<Item = &str> {
        self.scale_keys().chain(self.branch_keys())
    }
}

/// A quantized weight that we understand.
#[derive(Debug)]
pub(crate) struct Quantized {
    pub readable: Readable,
    pub convention: Convention,
}

/// Where the information about a weight's format comes from.
#[derive(Debug)]
pub(crate) enum Convention {
    /// The weight is FP8 with no scale, so it needs no description.
    Cast,
    /// ComfyUI's marker.
    Marked(Marking),
    /// FP8 under ComfyUI's name for a scale, but without the marker that it needs.
    Unmarked(Format),
    /// ComfyUI's `scale_weight`, and the flag that makes ComfyUI read it.
    Legacy { format: Format, flag: Option<String>, full_precision: bool },
    /// A serving engine's config.
    Engine(Dialect),
    /// Another tool's names for FP8 codes and their scales.
    Tool(Tool),
    /// The record of its type, by ggml's name.
    Ggml(&'static str),
}

#[derive(Debug)]
pub(crate) struct Marking {
    pub format: Format,
    pub full_precision: bool,
    /// The corrected marker, if the stored one names no format.
    pub repair: Option<String>,
    /// Whether an unknown number of the last rows may be padding.
    pub may_be_padded: bool,
}

impl Quantized {
    pub fn format(&self) -> Option<Format> {
        self.readable.packing.scheme.format()
    }

    pub fn dialect(&self) -> Option<Dialect> {
        match self.convention {
            Convention::Marked(_) => Some(Dialect::Comfy),
            Convention::Legacy { .. } => Some(Dialect::ComfyLegacy),
            Convention::Engine(dialect) => Some(dialect),
            Convention::Ggml(_) => Some(Dialect::Ggml),
            Convention::Cast | Convention::Unmarked(_) | Convention::Tool(_) => None,
        }
    }

    /// Returns the format that ComfyUI reads this weight as, or will once the marker is added.
    pub fn marked_format(&self) -> Option<Format> {
        match self.convention {
            Convention::Marked(Marking { format, .. })
            | Convention::Unmarked(format)
            | Convention::Legacy { format, .. } => Some(format),
            Convention::Cast | Convention::Engine(_) | Convention::Tool(_) | Convention::Ggml(_) => None,
        }
    }

    /// What a marker calls that format.
    pub fn marker_name(&self) -> Option<&'static str> {
        self.marked_format().map(marker_name)
    }

    /// Whether ComfyUI is told not to quantize its activations.
    pub fn is_full_precision(&self) -> bool {
        matches!(
            self.convention,
            Convention::Marked(Marking { full_precision: true, .. }) | Convention::Legacy { full_precision: true, .. }
        )
    }

    pub fn may_be_padded(&self) -> bool {
        matches!(self.convention, Convention::Marked(Marking { may_be_padded: true, .. }))
    }

    /// Returns the correct marker, if the stored one is missing or incomplete.
    pub fn repair(&self) -> Option<String> {
        match &self.convention {
            Convention::Marked(marking) => marking.repair.clone(),
            Convention::Unmarked(format) => Some(serde_json::json!({"format": marker_name(*format)}).to_string()),
            _ => None,
        }
    }

    /// Returns the marker or flag that `key` may share with other weights. It is removed with the last of them.
    pub fn shared_record(&self, key: &str) -> Option<String> {
        match &self.convention {
            Convention::Marked(_) | Convention::Unmarked(_) => Some(sibling(key, MARKER)),
            Convention::Legacy { flag, .. } => flag.clone(),
            Convention::Cast | Convention::Engine(_) | Convention::Tool(_) | Convention::Ggml(_) => None,
        }
    }
}

impl fmt::Display for Quantized {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.format().filter(|format| !format.is_float()), &self.convention) {
            (_, Convention::Ggml(name)) => f.write_str(name),
            (None, _) => f.write_str("fp8 stored as floats"),
            (Some(format), Convention::Tool(tool)) => write!(f, "{format} ({tool})"),
            (Some(format), _) => write!(f, "{format}"),
        }
    }
}

/// The tool or method that a layout comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Tool {
    Awq,
    Bitsandbytes8,
    BitsandbytesFp4,
    BitsandbytesNf4,
    ColumnScaledExperts,
    /// ggml's blocks, with no record of their type.
    Ggml,
    /// A type that is not decoded.
    GgmlType(&'static str),
    GptOss,
    Gptq,
    Mlx,
    Nunchaku,
    Quanto,
    ScaleInv,
    Sdnq,
    Torchao,
    /// A format that only a ComfyUI marker names.
    Marker(String),
    /// A method that only the model's config names.
    Config(String),
}

impl fmt::Display for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Awq => "AWQ",
            Self::Bitsandbytes8 => "bitsandbytes INT8",
            Self::BitsandbytesFp4 => "bitsandbytes FP4",
            Self::BitsandbytesNf4 => "bitsandbytes NF4",
            Self::ColumnScaledExperts => "column scales",
            Self::Ggml => "ggml's blocks",
            Self::GgmlType(name) => name,
            Self::GptOss => "gpt-oss MXFP4",
            Self::Gptq => "GPTQ",
            Self::Mlx => "MLX",
            Self::Nunchaku => "Nunchaku SVDQuant",
            Self::Quanto => "quanto",
            Self::ScaleInv => "scale_inv",
            Self::Sdnq => "SDNQ",
            Self::Torchao => "torchao",
            Self::Marker(name) | Self::Config(name) => name,
        })
    }
}

/// Why a weight is not understood. Names are relative to the module, so that similar layers get the same message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Evidence {
    /// The module has a tensor that no known layout explains.
    Beside(String),
    /// Like `Beside`, but the weight does match its marker.
    BesideMarked(String),
    /// A float weight has a scale, so the floats may be either codes or decoded values.
    ScaledFloats(String),
    /// An engine's names, with no config.
    NoConfig,
    NoScale,
    /// The group scales require a codebook, but there is none.
    NoCodebook,
    TooLarge,
    LoneScale,
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Beside(name) | Self::BesideMarked(name) => {
                write!(
                    f,
                    "the tensor '{name}' is stored with it, and is not part of any layout that loadquant \
                     knows"
                )
            }
            Self::ScaledFloats(name) => {
                write!(f, "it is stored as floats with the scale '{name}', which may or may not be applied already")
            }
            Self::NoConfig => f.write_str("it is quantized, but no marker or config says in which format"),
            Self::NoCodebook => f.write_str("its group scales need a codebook, but its weight_codebook is missing"),
            Self::NoScale => f.write_str("it is quantized, but has no scale"),
            Self::TooLarge => f.write_str(
                "its values are far too large for weights, so it is probably quantized and missing its \
                     scale",
            ),
            Self::LoneScale => f.write_str("it is a scale with no quantized weight"),
        }
    }
}

/// Something that would load wrongly, or not at all.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Fault {
    pub name: String,
    pub code: Code,
    pub message: String,
    /// Whether it stops a conversion.
    #[serde(skip)]
    pub is_fatal: bool,
}

impl Fault {
    /// A fault that does not stop a conversion.
    pub fn new(name: &str, message: Message) -> Self {
        Self { name: name.to_owned(), code: message.code, message: message.text, is_fatal: false }
    }

    pub fn fatal(name: &str, message: Message) -> Self {
        Self { is_fatal: true, ..Self::new(name, message) }
    }

    pub fn to_error(&self) -> Error {
        error!(InvalidTensor, "{}", self.message).in_tensor(&self.name)
    }
}
