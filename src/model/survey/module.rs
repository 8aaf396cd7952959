//! Groups a table's tensors by module, and classifies them by name.

use foldhash::{HashMap, HashMapExt, HashSet};
use safetensors::Dtype;

use crate::format::Element;
use crate::model::dialect::{LEGACY_FLAG, MARKER, MODULE_LAYOUT, PRE_QUANT_SCALE, last_part, layer_of};
use crate::table::{Table, TensorInfo};

/// What the tools call the tensor that holds a layer's values or codes.
const WEIGHTS: [&str; 7] =
    ["weight", "weight_packed", "qweight", "weight._data", "weight._data._data", "_weight_qdata", "weight:qdata"];

/// A calibrated scale of a layer's input, under each tool's name.
pub(super) const INPUT_SCALES: [&str; 4] = ["input_scale", "scale_input", "input_global_scale", "activation_scale"];

/// Tensors that remain valid regardless of the weight's format.
const INDEPENDENT: [&str; 7] =
    ["running_mean", "running_var", "num_batches_tracked", "k_scale", "v_scale", "output_scale", "logit_scale"];

/// What a tensor is, as far as its name tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Weight,
    /// A bias or the like.
    Independent,
    /// ComfyUI's marker or flag.
    Record,
    /// A tensor that becomes invalid when the weight is re-encoded, but is not needed to decode it.
    Calibration,
    /// A scale, zero point or similar, or a model parameter that has such a name.
    Scale,
    /// Stacked experts, or any other parameter.
    Other,
}

impl Purpose {
    pub fn of(name: &str) -> Self {
        let has = |word: &&str| name.contains(word);
        match name {
            _ if WEIGHTS.contains(&name) => Self::Weight,
            _ if ["bias", "bias_k", "bias_v"].contains(&name)
                || name.ends_with("_bias")
                || INDEPENDENT.contains(&name) =>
            {
                Self::Independent
            }
            MARKER | LEGACY_FLAG => Self::Record,
            _ if INPUT_SCALES.contains(&name) || [PRE_QUANT_SCALE, "weight_shape", MODULE_LAYOUT].contains(&name) => {
                Self::Calibration
            }
            _ if ["scale", "zero_point", "zeros", "absmax"].iter().any(has) && !has(&"shift") => Self::Scale,
            _ => Self::Other,
        }
    }
}

/// Whether only quantization tools use this tensor name.
pub(super) fn is_quantizers_name(name: &str) -> bool {
    matches!(Purpose::of(name), Purpose::Record | Purpose::Calibration)
        || name.starts_with("weight_s")
        || ["weight_global_scale", "scale_weight", "weight_codebook"].contains(&name)
}

/// Whether this is any tool's name for a weight's scale. A scale in a submodule, such as `weight_fake_quant`, belongs
/// to that submodule.
pub(super) fn is_weight_scale(name: &str) -> bool {
    Purpose::of(name) == Purpose::Scale
        && name.contains("weight")
        && (name.starts_with("weight.") || !name.contains('.'))
}

/// Whether the dtype can hold quantized codes, either singly or packed into words.
pub(super) fn holds_codes(info: &TensorInfo) -> bool {
    let dtype = info.dtype();
    (dtype.bitsize() <= 8 && dtype != Dtype::BOOL) || matches!(dtype, Dtype::I16 | Dtype::U16 | Dtype::I32 | Dtype::U32)
}

/// A layer, or a module with bare parameters, with all the tensors under its name.
pub(super) struct Module<'a> {
    pub name: &'a str,
    pub tensors: Vec<&'a TensorInfo>,
    table: &'a Table<'a>,
}

impl<'a> Module<'a> {
    /// Returns, in table order, every module that `is_described` or has more than a float weight and bias. Tensors for
    /// which `is_done` is true are left out.
    pub fn all(table: &'a Table, is_described: impl Fn(&str) -> bool, is_done: impl Fn(&str) -> bool) -> Vec<Self> {
        let is_ordinary = |info: &TensorInfo| {
            let is_float = Element::of_float(info.dtype()).is_some();
            is_float && ["weight", "bias"].contains(&last_part(info.name())) && !is_described(layer_of(info.name()))
        };
        let layers: HashSet<&str> = table.names().filter_map(layer_of_weight).collect();
        let module_of = |key: &'a str| {
            // Some tools put a layer's scales a level or two down: `weight.absmax`, `weight_quantizer.amax`.
            let above = std::iter::successors(Some(layer_of(key)), |name| Some(name.rsplit_once('.')?.0));
            let owner = |name| layers.get(name).copied().or_else(|| table.get(name).map(|_| layer_of(name)));
            above.take(3).find_map(owner).unwrap_or(layer_of(key))
        };

        let (mut modules, mut places) = (Vec::new(), HashMap::new());
        for info in table.infos().filter(|info| !is_ordinary(info) && !is_done(info.name())) {
            let name = module_of(info.name());
            let place = *places.entry(name).or_insert_with(|| {
                modules.push(Self { name, tensors: Vec::new(), table });
                modules.len() - 1
            });
            modules[place].tensors.push(info);
        }
        for module in &mut modules {
            let ordinary = ["weight", "bias"].map(|name| module.get(name).filter(|info| is_ordinary(info)));
            module.tensors.extend(ordinary.into_iter().flatten());
        }
        modules
    }

    /// The tensor with this name in the module.
    pub fn get(&self, name: &str) -> Option<&'a TensorInfo> {
        self.table.info(&if self.name.is_empty() { name.to_owned() } else { [self.name, name].join(".") })
    }

    /// Whether the tensor exists and is not empty. Bindings pass an empty tensor in place of a non-tensor value.
    pub fn has_data(&self, name: &str) -> bool {
        self.get(name).is_some_and(|info| info.elements() > 0)
    }

    /// A tensor's name in the module.
    pub fn name_of(&self, info: &'a TensorInfo) -> &'a str {
        let rest = &info.name()[self.name.len()..];
        rest.strip_prefix('.').unwrap_or(rest)
    }

    pub fn purpose_of(&self, info: &'a TensorInfo) -> Purpose {
        Purpose::of(self.name_of(info))
    }

    pub fn with_purpose(&self, purpose: Purpose) -> impl Iterator<Item = &'a TensorInfo> {
        self.tensors.iter().copied().filter(move |info| self.purpose_of(info) == purpose)
    }
}

/// Returns the layer's name if `key` is its weight, under any tool's naming.
pub(super) fn layer_of_weight(key: &str) -> Option<&str> {
    WEIGHTS.iter().find_map(|name| match key.strip_suffix(name)? {
        "" => Some(""),
        before => before.strip_suffix('.'),
    })
}
