//! Reads layers in ComfyUI's grouped formats.

use safetensors::Dtype;

use super::comfy::suffix;
use super::markers::Marker;
use super::{MODULE_LAYOUT, Readable, sibling};
use crate::format::family::grouped::GROUP;
use crate::format::{Element, Family, Format, Grouped, Layout, Packing, Role, Scheme};
use crate::support::message::Code;
use crate::table::{Table, TensorInfo};

/// Reads a layer whose marker names the grouped format `named`. Returns `None` if the layer must be left unchanged.
pub(super) fn read(
    table: &Table,
    weight: &TensorInfo,
    named: Format,
    marker: &Marker,
    fault: &mut dyn FnMut(Code, &str),
) -> Option<Readable> {
    // Only later ComfyUI versions have grouped stacked experts, so there is no reference to check a decoder against.
    // Saved modules are an exception, because loadquant wrote them.
    let is_saved_module = table.get(&sibling(weight.name(), MODULE_LAYOUT)).is_some();
    if !is_saved_module && (weight.shape().len() > 2 || marker.field("num_experts").is_some()) {
        return None;
    }
    if table.info(&format!("{}_correction", weight.name())).is_some() {
        fault(
            Code::EngineCannotLoad,
            "this layer needs its weight_correction, which ComfyUI ignores. Convert the source again",
        );
        return None;
    }
    let readable = describe(table, weight, named, marker).inspect_err(|cause| fault(Code::InvalidLayer, cause)).ok()?;
    let bits = readable.packing.scheme.bits();
    if bits != named.bits() {
        fault(
            Code::InvalidMarker,
            &format!(
                "this layer is marked as {named} but has {bits}-bit codes, which newer versions of \
                     ComfyUI refuse. Requantize it"
            ),
        );
    }
    Some(readable)
}

fn describe(table: &Table, weight: &TensorInfo, named: Format, marker: &Marker) -> Result<Readable, String> {
    let name_of = |role| suffix(named.traits().family, role);
    let find = |role| table.info(&[weight.name(), name_of(role)].concat());
    let require = |role| {
        find(role).ok_or_else(|| format!("this layer is marked as {named}, but its weight{} is missing", name_of(role)))
    };
    let unsupported = |role, info: &TensorInfo| {
        format!(
            "this layer is marked as {named}, but its weight{} ({} {:?}) does not match that format",
            name_of(role),
            info.dtype(),
            info.shape()
        )
    };

    // The width, and therefore the bits per code, can be derived only from the number of groups.
    let group_scales = require(Role::BlockScale)?;
    let (experts, matrix) = weight.shape().split_at(usize::from(weight.shape().len() == 3));
    let (&[rows @ (1..), row_bytes @ (1..)], Dtype::I8, 1..) = (matrix, weight.dtype(), weight.elements()) else {
        return Err(unsupported(Role::Codes, weight));
    };
    let (groups, scale) = match (group_scales.shape(), group_scales.dtype()) {
        (&[.., _, groups @ (1..)], Dtype::F8_E4M3 | Dtype::U8) => (groups, Element::E4m3),
        (&[.., _, groups @ (1..)], Dtype::F32) => (groups, Element::F32),
        _ => return Err(unsupported(Role::BlockScale, group_scales)),
    };
    let size = u16::try_from(marker.count("group_size", GROUP)).unwrap_or(0);
    let width = groups.saturating_mul(size.into());
    let fits = |format: &Format| {
        let is_size_allowed = usize::from(size).is_multiple_of(GROUP) || (format.bits() == 4 && [4, 8].contains(&size));
        let has_these_bits = width / 8 * format.bits() == row_bytes;
        is_size_allowed && has_these_bits && width.is_multiple_of(format.traits().width_multiple)
    };
    let written = Format::all().filter(fits).find_map(|format| format.traits().family.grouped()).ok_or_else(|| {
        let size = marker.field("group_size").map_or(GROUP.to_string(), ToString::to_string);
        format!(
            "this layer is marked as {named}, but no grouped format stores {groups} groups with \
                 group_size {size} in {row_bytes} bytes"
        )
    })?;
    // The codebook is optional for 4-bit codes.
    let has_codebook = if written.bits == 4 { find(Role::Codebook).is_some() } else { written.has_codebook };
    if let Some(codebook) = find(Role::Codebook).filter(|_| !has_codebook) {
        return Err(unsupported(Role::Codebook, codebook));
    }

    let family = Family::Grouped(Grouped { size, scale, has_codebook, ..written });
    let scheme = Scheme { element: Element::I8, family, rotation: marker.rotation(width)? };
    let packing = Packing { scheme, layout: Layout::PLAIN, rows, width };
    let mut readable =
        Readable { is_stacked: !experts.is_empty(), ..Readable::new(packing, &[experts, &[rows, width]].concat()) };
    for (role, plane) in packing.side_planes() {
        let info = require(role)?;
        let is_right = info.shape().strip_prefix(experts).is_some_and(|shape| match role {
            Role::BlockScale => shape == plane.shape,
            _ => info.dtype() == plane.dtype && shape == [plane.shape[0] * plane.shape[1]],
        });
        if !is_right {
            return Err(unsupported(role, info));
        }
        readable.add_plane(role, info.name());
    }
    Ok(readable)
}
