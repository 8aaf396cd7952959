//! Writes and reads the branch of an SVDQuant layer, under comfy-kitchen's names.

use safetensors::Dtype;

use super::comfy::layout;
use super::markers::Marker;
use super::{Entry, Layer, Readable, UnsupportedShape};
use crate::format::family::svdquant::{Branch, FLOATS, branch_shapes};
use crate::format::{Element, Format, Layout, Packing, Role};
use crate::table::{Table, TensorInfo};

const SUFFIXES: Branch<&str> = ["_smooth_factor", "_proj_down", "_proj_up"];

pub(super) fn branch_entries(layer: &Layer, packing: &Packing) -> Result<Branch<Entry>, UnsupportedShape> {
    if layer.is_stacked {
        return Err(UnsupportedShape::NotOrdinaryLinear);
    }
    let shapes = branch_shapes(packing.rows, packing.width, layer.rank);
    let values: usize = shapes.iter().map(|shape| shape.iter().product::<usize>()).sum();
    if packing.lens().total() + FLOATS.bytes(values) >= FLOATS.bytes(packing.rows * packing.width) {
        return Err(UnsupportedShape::TooSmallForRank(layer.rank));
    }
    Ok(std::array::from_fn(|at| Entry::new([layer.key, SUFFIXES[at]].concat(), FLOATS.dtype(), &shapes[at][..])))
}

/// Returns `None` for the variants that are converted from Nunchaku's files. They store the codes in tiles, or shift the
/// inputs and correct for that in the bias.
pub(super) fn read(table: &Table, weight: &TensorInfo, marker: &Marker) -> Option<Result<Readable, String>> {
    (weight.shape().len() != 4 && !marker.is_set("act_unsigned")).then(|| describe(table, weight))
}

fn describe(table: &Table, weight: &TensorInfo) -> Result<Readable, String> {
    let format = Format::Svdquant;
    let find = |suffix: &str| {
        let found = table.info(&[weight.name(), suffix].concat());
        found.ok_or_else(|| format!("its marker says {format}, but '{}{suffix}' is missing", weight.name()))
    };
    let mismatch = |info: &TensorInfo| {
        let (name, dtype, shape) = (info.name(), info.dtype(), info.shape());
        format!("this layer is marked as {format}, but '{name}' ({dtype} {shape:?}) does not match that format")
    };
    let (rows, width) = match (weight.shape(), weight.dtype()) {
        (&[rows @ (1..), bytes @ (1..)], Dtype::I8) if bytes.is_multiple_of(format.traits().width_multiple / 2) => {
            (rows, 2 * bytes)
        }
        _ => return Err(mismatch(weight)),
    };
    let (scales, branch) = (find("_scale")?, [find(SUFFIXES[0])?, find(SUFFIXES[1])?, find(SUFFIXES[2])?]);
    let float_scales = Element::of_float(scales.dtype()).ok_or_else(|| mismatch(scales))?;
    let packing =
        Packing { scheme: format.scheme(width), layout: Layout { float_scales, ..layout(format) }, rows, width };
    if packing.planes()[Role::BlockScale].is_none_or(|plane| scales.shape() != plane.shape) {
        return Err(mismatch(scales));
    }
    let rank = branch[1].shape().last().map_or(1, |&rank| rank.max(1));
    for (info, shape) in branch.iter().zip(branch_shapes(rows, width, rank)) {
        if info.shape() != shape || Element::of_float(info.dtype()).is_none() {
            return Err(mismatch(info));
        }
    }
    let mut readable = Readable::new(packing, &[rows, width]);
    readable.add_plane(Role::BlockScale, scales.name());
    readable.branch = Some(Box::new(branch.map(|info| info.name().into())));
    Ok(readable)
}
