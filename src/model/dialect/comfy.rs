//! Writes layers as ComfyUI loads them.

use once_cell::sync::Lazy;
use safetensors::Dtype;

use super::comfy_svdquant::branch_entries;
use super::{Entries, Entry, Layer, UnsupportedShape, sibling};
use crate::format::{Family, Format, Grouped, Layout, Nibbles, Placement, Role};

pub(crate) const MARKER: &str = "comfy_quant";
pub(crate) const LEGACY_FLAG: &str = "scaled_fp8";
/// The smoothing factors of a layer's input columns.
pub(crate) const PRE_QUANT_SCALE: &str = "pre_quant_scale";
/// The metadata key whose markers override the marker tensors in ComfyUI.
pub(crate) const HEADER_MARKERS: &str = "_quantization_metadata";

/// The name of each format in a marker. For INT8, rotation is a separate field.
const MARKER_NAMES: &[(Format, &str)] = &[
    (Format::Fp8, "float8_e4m3fn"),
    (Format::Fp8E5m2, "float8_e5m2"),
    (Format::Mxfp8, "mxfp8"),
    (Format::Nvfp4, "nvfp4"),
    (Format::Int8, "int8_tensorwise"),
    (Format::Int8Convrot, "int8_tensorwise"),
    (Format::Int4Convrot, "convrot_w4a4"),
    (Format::W4a8, "asym_w4a8_int8"),
    (Format::W6a8, "w6a8_int8"),
    (Format::W5a8, "w5a8_int8"),
    (Format::W3a8, "w3a8_int8"),
    (Format::Svdquant, "svdquant_w4a4"),
];

/// The formats that a marker can name.
pub(super) static FORMATS: Lazy<Vec<Format>> = Lazy::new(|| MARKER_NAMES.iter().map(|&(format, _)| format).collect());

/// The format that a marker calls `name`, before its other fields are read.
pub(crate) fn format_named(name: &str) -> Option<Format> {
    MARKER_NAMES.iter().find(|&&(_, known)| known == name).map(|&(format, _)| format)
}

pub(crate) fn marker_name(format: Format) -> &'static str {
    MARKER_NAMES.iter().find(|&&(known, _)| known == format).map_or("", |&(_, name)| name)
}

pub(super) fn layout(format: Format) -> Layout {
    let swizzled = Layout { placement: Placement::Swizzled, ..Layout::PLAIN };
    match format {
        Format::Mxfp8 => Layout { row_multiple: 32, ..swizzled },
        Format::Nvfp4 => Layout { row_multiple: 16, nibbles: Nibbles::EvenHigh, ..swizzled },
        Format::Svdquant => Layout { transposes_scales: true, ..Layout::row_major(Family::Svdquant) },
        _ => Layout::PLAIN,
    }
}

/// Returns the suffix that is appended to a weight's key to name one of its planes.
pub(super) fn suffix(family: Family, role: Role) -> &'static str {
    match role {
        Role::Codes => "",
        Role::Codebook => "_codebook",
        Role::BlockScale if family.grouped().is_some() => "_s_rel",
        Role::RowScale if family.grouped().is_some() => "_s_channel",
        Role::TensorScale if family == Family::Nv => "_scale_2",
        Role::BlockScale | Role::RowScale | Role::TensorScale => "_scale",
    }
}

pub(super) fn entries(layer: &Layer) -> Result<Entries, UnsupportedShape> {
    let Layer { key, format, .. } = *layer;
    let packing = layer.packing(layout(format));
    let experts = &layer.shape[..usize::from(layer.is_stacked)];
    let is_matrix = layer.shape.len() == 2 + experts.len() && key.ends_with(".weight");
    if !is_matrix && packing.scheme.family != Family::Tensor {
        return Err(UnsupportedShape::NotLinear);
    }

    let grouped = packing.scheme.family.grouped();
    let stacked = |shape: &[usize]| [experts, shape].concat();
    let shape = if is_matrix { stacked(&[packing.stored_rows(), packing.row_bytes()]) } else { layer.shape.to_vec() };
    let mut entries = Entries::new(packing, Entry::new(key, packing.scheme.element.dtype(), shape));
    for (role, plane) in packing.side_planes() {
        let shape = match role {
            Role::TensorScale => &[],
            Role::Codebook => &plane.shape[1..],
            Role::RowScale if packing.scheme.bits() < 8 => &plane.shape[..1],
            Role::Codes | Role::BlockScale | Role::RowScale => &plane.shape[..],
        };
        let key = [key, suffix(packing.scheme.family, role)].concat();
        let constant = grouped.filter(|_| role == Role::Codebook).map(Grouped::codebook);
        let constant = constant.map(|codebook| codebook.repeat(experts.iter().product()));
        entries.side_planes.push((role, Entry { constant, ..Entry::new(key, plane.dtype, stacked(shape)) }));
    }

    entries.branch = packing.scheme.family.has_branch().then(|| branch_entries(layer, &packing)).transpose()?;

    // Spaced as Python's json.dumps does, so that the bytes equal those that ComfyUI saves.
    let mut marker = String::with_capacity(32);
    marker.extend([r#"{"format": ""#, marker_name(format), "\""]);
    if layer.full_precision {
        marker += r#", "full_precision_matrix_mult": true"#;
    }
    if format == Format::Int8Convrot {
        marker += r#", "convrot": true"#;
    }
    if let Some(Grouped { size, .. }) = grouped {
        marker += &format!(r#", "group_size": {size}"#);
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
    entries.marker = Some(marker_entry(key, marker + "}"));
    entries.input_scale = layer.calibrated_scale().map(|scale| Entry::scalar(sibling(key, "input_scale"), scale));
    Ok(entries)
}

/// The marker tensor of the weight `key`.
pub(crate) fn marker_entry(key: &str, json: String) -> Entry {
    Entry::bytes(sibling(key, MARKER), json.into_bytes())
}

pub(super) fn legacy_entries(layer: &Layer) -> Result<Entries, UnsupportedShape> {
    if layer.is_stacked || !layer.key.ends_with(".weight") {
        return Err(UnsupportedShape::NotLegacyLayer);
    }
    let input_scale = layer.calibrated_scale().or(layer.input_scale);
    Ok(Entries {
        side_planes: vec![(Role::TensorScale, Entry::new(sibling(layer.key, "scale_weight"), Dtype::F32, []))],
        input_scale: input_scale.map(|scale| Entry::floats(sibling(layer.key, "scale_input"), &[scale])),
        input_scale_is_on_host: true,
        ..Entries::new(layer.packing(Layout::PLAIN), Entry::new(layer.key, Dtype::F8_E4M3, layer.shape))
    })
}

/// Returns the tensor that flags a legacy file. If it has two elements, ComfyUI runs all matmuls at full precision.
pub(crate) fn legacy_flag(prefix: &str, full_precision: bool) -> Entry {
    Entry::floats(format!("{prefix}{LEGACY_FLAG}"), &[1.0; 2][..1 + usize::from(full_precision)])
}
