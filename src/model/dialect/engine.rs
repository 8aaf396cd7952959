//! The dialects of the serving engines, compressed-tensors and ModelOpt. Both keep scales
//! row-major and put the even column in the low nibble; they differ in names and shapes.

use safetensors::Dtype;

use super::{
    Convention, Dialect, Entries, Entry, Layer, Quantized, Readable, SourceConfig, UnsupportedShape, last_part, sibling,
};
use crate::format::{Element, Family, Format, IntGroups, Layout, Packing, Plane, Role, Scheme, TILE};
use crate::support::float_mode::with_ieee_floats;
use crate::table::{Metadata, Table, TensorInfo};

/// These dialects have no markers, so this metadata key records which layouts a table holds. It
/// lets a later call, or a second call after a failure, read them.
pub(crate) const LAYOUTS_KEY: &str = "loadquant.layouts";

pub(super) fn entries(dialect: Dialect, layer: &Layer) -> Result<Entries, UnsupportedShape> {
    let packing = layer.packing(Layout::row_major(layer.format.traits().family));
    let is_modelopt = dialect == Dialect::Modelopt;
    let named = |name, dtype, shape: &[usize]| Entry::new(sibling(layer.key, name), dtype, shape);
    let element = packing.scheme.element;
    let codes = if element.bits() == 4 && !is_modelopt { "weight_packed" } else { "weight" };
    let Plane { dtype, shape } = packing.planes()[Role::Codes].expect("every format has codes");
    let mut entries = Entries::new(packing, named(codes, dtype, &shape));

    let family = packing.scheme.family;
    if family == Family::Tiles && is_modelopt && !packing.rows.is_multiple_of(TILE) {
        return Err(UnsupportedShape::Height { height: packing.rows, multiple: TILE });
    }
    entries.reciprocal = family == Family::Nv && !is_modelopt;
    for (role, Plane { dtype, shape: [rows, columns] }) in packing.side_planes() {
        let (name, shape): (_, &[usize]) = match role {
            Role::TensorScale if entries.reciprocal => ("weight_global_scale", &[1]),
            Role::TensorScale if family == Family::Nv => ("weight_scale_2", &[]),
            Role::TensorScale if is_modelopt => ("weight_scale", &[]),
            Role::RowScale if is_modelopt => ("weight_scale", &[rows]),
            Role::BlockScale if family == Family::Tiles && is_modelopt => ("weight_scale", &[rows, 1, columns, 1]),
            Role::TensorScale => ("weight_scale", &[1]),
            _ => ("weight_scale", &[rows, columns]),
        };
        entries.side_planes.push((role, named(name, dtype, shape)));
    }
    if layer.format == Format::W4a16 {
        let sizes = [packing.rows, packing.width].map(|size| (size as i64).to_le_bytes());
        entries.shape = Some(Entry { constant: Some(sizes.concat()), ..named("weight_shape", Dtype::I64, &[2]) });
    }
    entries.input_scale = layer.calibrated_scale().map(|scale| match (is_modelopt, entries.reciprocal) {
        (true, _) => Entry::scalar(sibling(layer.key, "input_scale"), scale),
        (false, true) => Entry::floats(sibling(layer.key, "input_global_scale"), &[with_ieee_floats(|| scale.recip())]),
        (false, false) => Entry::floats(sibling(layer.key, "input_scale"), &[scale]),
    });
    Ok(entries)
}

/// Recognises `weight` if its layer has exactly the tensors that we would write for this dialect and format.
pub(crate) fn read(table: &Table, weight: &TensorInfo, dialect: Dialect, format: Format) -> Option<Quantized> {
    let &[rows, stored_width] = weight.shape() else { return None };
    if format == Format::W4a16 {
        return read_int_groups(table, weight).filter(|_| dialect == Dialect::CompressedTensors);
    }
    let shape = [rows, stored_width * 8 / format.bits()];
    let key = &sibling(weight.name(), "weight");
    let layer = Layer::plain(key, format, &shape);
    let mut expected = dialect.entries(&layer).ok().filter(|_| weight.elements() > 0 && !format.is_float())?;
    if expected.codes.key != weight.name() || !expected.codes.matches(weight) {
        return None;
    }
    for (role, scales) in &mut expected.side_planes {
        let found = table.info(&scales.key)?;
        if *role == Role::TensorScale {
            Element::of_float(found.dtype()).filter(|_| found.elements() == 1)?;
            continue;
        }
        if scales.dtype == Dtype::F32 {
            (expected.packing.layout.float_scales, scales.dtype) = (Element::of_float(found.dtype())?, found.dtype());
        }
        scales.matches(found).then_some(())?;
    }
    let side_planes = expected.side_planes.into_iter().map(|(role, entry)| (role, entry.key.into())).collect();
    let readable = Readable { side_planes, reciprocal: expected.reciprocal, ..Readable::new(expected.packing, &shape) };
    Some(Quantized { readable, convention: Convention::Engine(dialect) })
}

/// Recognises symmetric INT4 in groups of any size, which the shape of the scales gives.
fn read_int_groups(table: &Table, weight: &TensorInfo) -> Option<Quantized> {
    const CODES_PER_WORD: usize = 8;
    let beside = |name| table.info(&sibling(weight.name(), name));
    let scales = beside("weight_scale")?;
    let (&[rows, words], &[scale_rows, groups]) = (weight.shape(), scales.shape()) else {
        return None;
    };
    let is_packed = last_part(weight.name()) == "weight_packed" && weight.dtype() == Dtype::I32;
    let fits = weight.elements() > 0 && scale_rows == rows && words.is_multiple_of(groups);
    // A config may have asymmetric layers beside the symmetric ones. Only those have zero points.
    if !is_packed || !fits || beside("weight_zero_point").is_some() {
        return None;
    }
    let width = words * CODES_PER_WORD;
    let family = Family::IntGroups(IntGroups((width / groups).try_into().ok()?));
    let layout = Layout { float_scales: Element::of_float(scales.dtype())?, ..Layout::PLAIN };
    let packing = Packing { scheme: Scheme { family, ..Format::W4a16.scheme(width) }, layout, rows, width };
    let mut readable = Readable::new(packing, &[rows, width]);
    readable.add_plane(Role::BlockScale, scales.name());
    Some(Quantized { readable, convention: Convention::Engine(Dialect::CompressedTensors) })
}

/// The layouts that the metadata records, and then those that the config declares.
pub(crate) fn declared_layouts(metadata: &Metadata, config: Option<SourceConfig>) -> Vec<(Dialect, Format)> {
    let recorded = metadata.get(LAYOUTS_KEY).and_then(|json| serde_json::from_str(json).ok());
    [recorded.unwrap_or_default(), config.map(SourceConfig::layouts).unwrap_or_default()].concat()
}

/// The value of [`LAYOUTS_KEY`], or `None` to delete it.
pub(crate) fn layouts_text(layouts: &[(Dialect, Format)]) -> Option<String> {
    serde_json::to_string(layouts).ok().filter(|_| !layouts.is_empty())
}
