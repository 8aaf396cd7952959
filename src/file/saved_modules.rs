//! Reads a model that was saved from loadquant's PyTorch modules.
//!
//! Each quantized layer is saved as two tensors: `packed` has all its parts, and `weight` has the JSON that describes
//! them (see `_torch/_layout.py`). The parts and the marker are those of the `comfy` dialect, so the file can be read as
//! if it stored them as separate tensors. A layer that is not a plain matrix also keeps its JSON, for the survey.

use foldhash::HashSet;
use safetensors::Dtype;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::checkpoint::Checkpoint;
use crate::model::dialect::{MARKER, MODULE_LAYOUT, PART_ALIGNMENT, PRE_QUANT_SCALE, last_part, sibling};
use crate::support::error::{Result, error};
use crate::table::TensorInfo;

const METHOD: &str = "loadquant";
const VERSION: u64 = 1;
const PACKED: &str = "packed";
const MAX_LAYOUT_BYTES: usize = 1 << 16;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Layout<'a> {
    version: u64,
    shape: Vec<usize>,
    #[serde(borrow)]
    marker: &'a RawValue,
    /// Each part's name, torch dtype and shape.
    parts: Vec<(&'a str, &'a str, Vec<usize>)>,
    #[serde(default)]
    transposed: bool,
    weight_shape: Option<Vec<usize>>,
    #[serde(default)]
    bare: bool,
}

/// A tensor that is stored inside another, starting at byte `start` of it.
pub(super) struct Slice {
    pub info: TensorInfo,
    /// The other tensor's index in the table.
    pub within: usize,
    pub start: usize,
}

/// Returns the model's tensors with each quantized layer unpacked, or `None` if it has no such layer.
pub(super) fn unpack(input: &Checkpoint) -> Result<Option<Vec<Slice>>> {
    let (table, mut slices) = (&input.table, Vec::new());
    let config = input.quantization_config.as_ref().filter(|config| config["quant_method"] == METHOD);
    let mut layers = 0;
    for (place, packed) in table.infos().enumerate().filter(|(_, info)| is_packed(info)) {
        let key = sibling(packed.name(), "weight");
        let is_text = |info: &&TensorInfo| info.dtype() == Dtype::U8 && info.byte_len() <= MAX_LAYOUT_BYTES;
        let text = table.info(&key).filter(is_text).map(|info| input.peek(&key, 0, info.byte_len())).transpose()?;
        // Without a config, the tensor may be another program's.
        let Some(text) = text.filter(|text| config.is_some() || text.starts_with(br#"{"version""#)) else { continue };
        let places = [table.position(&key).unwrap_or(place), place];
        slices.extend(unpack_layer(&key, &text, packed, places).map_err(|failure| failure.in_tensor(&key))?);
        layers += 1;
    }
    if let Some(listed) = config.map(layers_in).filter(|&listed| listed > layers) {
        return Err(error!(
            Unsupported,
            "{}: the config lists {listed} quantized layers, but only {layers} are stored in a layout that this \
             version can read. Upgrade loadquant, or use the original model",
            input.folder.display()
        ));
    }
    let unpacked: HashSet<usize> = slices.iter().map(|slice| slice.within).collect();
    let others = table.infos().enumerate().filter(|(place, _)| !unpacked.contains(place));
    Ok((layers > 0).then(|| {
        slices.extend(others.map(|(within, info)| Slice { info: info.clone(), within, start: 0 }));
        slices
    }))
}

fn is_packed(info: &TensorInfo) -> bool {
    last_part(info.name()) == PACKED && info.dtype() == Dtype::I8 && info.shape().len() == 1
}

fn layers_in(config: &Value) -> usize {
    let groups = config["layouts"].as_array().into_iter().flatten();
    groups.filter_map(|group| group["layers"].as_array()).map(Vec::len).sum()
}

/// `places` are the indices in the table of the layout's `text` and of `packed`.
fn unpack_layer(key: &str, text: &[u8], packed: &TensorInfo, places: [usize; 2]) -> Result<Vec<Slice>> {
    let damaged = |cause: &str| error!(InvalidFile, "{cause}. Download or save the model again");
    let unknown =
        |cause: String| error!(Unsupported, "this version cannot read the layer's layout ({cause}). Upgrade loadquant");
    let layout: Layout = serde_json::from_slice(text).map_err(|cause| match cause.is_data() {
        true => unknown(cause.to_string()),
        false => damaged("the description of the layer's layout is damaged"),
    })?;
    if layout.version != VERSION {
        return Err(unknown(format!("version {}", layout.version)));
    }

    let marker = layout.marker.get();
    let info = TensorInfo::new(sibling(key, MARKER), Dtype::U8, [marker.len()])?;
    let mut slices = vec![Slice { info, within: places[0], start: marker.as_ptr().addr() - text.as_ptr().addr() }];
    if layout.transposed || layout.bare || layout.weight_shape.is_some() || layout.shape.len() != 2 {
        let info = TensorInfo::new(sibling(key, MODULE_LAYOUT), Dtype::U8, [text.len()])?;
        slices.push(Slice { info, within: places[0], start: 0 });
    }
    let mut start = 0usize;
    for (name, dtype, shape) in layout.parts {
        let is_known = name == PRE_QUANT_SCALE || (name.starts_with("weight") && !name.contains('.'));
        let known = dtype_named(dtype).filter(|_| is_known);
        let info =
            TensorInfo::new(sibling(key, name), known.ok_or_else(|| unknown(format!("{name}: {dtype}")))?, shape)?;
        let len = info.byte_len().checked_next_multiple_of(PART_ALIGNMENT).unwrap_or(usize::MAX);
        slices.push(Slice { info, within: places[1], start });
        start = start.saturating_add(len);
    }
    if start != packed.byte_len() {
        return Err(damaged(&format!("its layout has {start} bytes, but its packed tensor has {}", packed.byte_len())));
    }
    Ok(slices)
}

fn dtype_named(torch_name: &str) -> Option<Dtype> {
    Some(match torch_name {
        "int8" => Dtype::I8,
        "uint8" => Dtype::U8,
        "float8_e4m3fn" => Dtype::F8_E4M3,
        "float8_e5m2" => Dtype::F8_E5M2,
        "float8_e8m0fnu" => Dtype::F8_E8M0,
        "bfloat16" => Dtype::BF16,
        "float16" => Dtype::F16,
        "float32" => Dtype::F32,
        _ => return None,
    })
}
