//! Writes layers as ComfyUI loads them.

use safetensors::Dtype;

use super::{Entries, Entry, Layer, Misfit, sibling};
use crate::format::{Element, Format, Layout, Nibbles, Placement, Scaling};

pub(crate) const MARKER: &str = "comfy_quant";
pub(crate) const LEGACY_FLAG: &str = "scaled_fp8";
/// The metadata key whose markers override the marker tensors in ComfyUI.
pub(crate) const HEADER_MARKERS: &str = "_quantization_metadata";

/// What a marker calls each format. Rotation is a field of its own for INT8.
pub(super) const MARKER_NAMES: [(Format, &str); 7] = [
    (Format::Fp8, "float8_e4m3fn"),
    (Format::Fp8E5m2, "float8_e5m2"),
    (Format::Mxfp8, "mxfp8"),
    (Format::Nvfp4, "nvfp4"),
    (Format::Int8, "int8_tensorwise"),
    (Format::Int8Convrot, "int8_tensorwise"),
    (Format::Int4Convrot, "convrot_w4a4"),
];

pub(super) fn marker_name(format: Format) -> &'static str {
    MARKER_NAMES.iter().find(|&&(known, _)| known == format).map_or("", |&(_, name)| name)
}

pub(super) fn layout(format: Format) -> Layout {
    let swizzled = Layout { placement: Placement::Swizzled, ..Layout::PLAIN };
    match format {
        Format::Mxfp8 => Layout { row_multiple: 32, ..swizzled },
        Format::Nvfp4 => Layout { row_multiple: 16, nibbles: Nibbles::EvenHigh, ..swizzled },
        _ => Layout::PLAIN,
    }
}

pub(super) fn entries(layer: &Layer) -> Result<Entries, Misfit> {
    let Layer { key, format, .. } = *layer;
    let packing = layer.packing(layout(format));
    let experts = &layer.shape[..usize::from(layer.is_bank)];
    if layer.is_bank && packing.scheme.rotation > 1 {
        return Err(Misfit::RotatedBank);
    }
    let is_matrix = layer.shape.len() == 2 + experts.len() && key.ends_with(".weight");
    if !is_matrix && packing.scheme.scaling != Scaling::Tensor {
        return Err(Misfit::NotLinear);
    }

    let stacked = |shape: &[usize]| [experts, shape].concat();
    let shape = if is_matrix { stacked(&[packing.stored_rows(), packing.row_bytes()]) } else { layer.shape.to_vec() };
    let mut entries = Entries::new(packing, Entry::new(key, packing.scheme.element.dtype(), shape));
    let scale = |dtype, shape: &[usize]| Some(Entry::new([key, "_scale"].concat(), dtype, stacked(shape)));
    match packing.scheme.scaling {
        // One of ComfyUI's two file readers has no F8_E8M0.
        Scaling::Mx => entries.scales = scale(Dtype::U8, &packing.scales_shape()),
        Scaling::Nv => {
            entries.scales = scale(Dtype::F8_E4M3, &packing.scales_shape());
            entries.tensor_scale = Some(Entry::new(format!("{key}_scale_2"), Dtype::F32, experts));
        }
        Scaling::Row if packing.scheme.element == Element::I4 => entries.scales = scale(Dtype::F32, &[packing.rows]),
        Scaling::Row => entries.scales = scale(Dtype::F32, &[packing.rows, 1]),
        _ => entries.tensor_scale = scale(Dtype::F32, &[]),
    }

    // Spaced as Python's json.dumps does, so that the bytes equal those that ComfyUI saves.
    let mut marker = String::with_capacity(32);
    marker.extend([r#"{"format": ""#, marker_name(format), "\""]);
    if layer.full_precision {
        marker += r#", "full_precision_matrix_mult": true"#;
    }
    if format == Format::Int8Convrot {
        marker += r#", "convrot": true"#;
    }
    if packing.scheme.rotation > 1 {
        marker += &format!(r#", "convrot_groupsize": {}"#, packing.scheme.rotation);
    }
    if let [count] = experts {
        marker += &format!(r#", "num_experts": {count}"#);
    }
    if packing.stored_rows() != packing.rows {
        marker += &format!(r#", "orig_shape": {:?}"#, layer.shape);
    }
    entries.constant = Some(marker_entry(key, marker + "}"));
    Ok(entries)
}

/// The marker tensor of the weight `key`.
pub(crate) fn marker_entry(key: &str, json: String) -> Entry {
    Entry::bytes(sibling(key, MARKER), json.into_bytes())
}

pub(super) fn legacy_entries(layer: &Layer) -> Result<Entries, Misfit> {
    if layer.is_bank || !layer.key.ends_with(".weight") {
        return Err(Misfit::LegacyBank);
    }
    Ok(Entries {
        tensor_scale: Some(Entry::new(sibling(layer.key, "scale_weight"), Dtype::F32, [])),
        constant: layer.input_scale.map(|scale| Entry::floats(sibling(layer.key, "scale_input"), &[scale])),
        ..Entries::new(layer.packing(Layout::PLAIN), Entry::new(layer.key, Dtype::F8_E4M3, layer.shape))
    })
}

/// The tensor that flags a legacy file. With two elements, all layers are multiplied at full precision.
pub(crate) fn legacy_flag(prefix: &str, full_precision: bool) -> Entry {
    Entry::floats(format!("{prefix}{LEGACY_FLAG}"), &[1.0; 2][..1 + usize::from(full_precision)])
}
