//! Reads layers in ComfyUI's layouts, and checks each against its marker.

use safetensors::Dtype;
use serde::Deserialize;
use serde_json::Value;

use super::comfy::{self, HEADER_MARKERS};
use super::markers::Marker;
use super::stored::Marking;
use super::{
    Convention, Quantized, Reach, Readable, State, Tool, comfy_grouped, comfy_svdquant, layer_of, rows_and_width,
    sibling,
};
use crate::format::{Element, Family, Format, Packing, Role, Scheme};
use crate::support::message::Code;
use crate::table::{Table, TensorInfo};

/// Whether `key` is the name of a token embedding.
pub(crate) fn is_embedding(key: &str) -> bool {
    ["embed_tokens", "token_embedding", "word_embeddings", "shared", "wte"]
        .iter()
        .any(|name| layer_of(key).ends_with(name))
}

/// Reads a weight that has a marker. `fault` is called for problems that break loading but still allow decoding.
pub(crate) fn read_marked(
    table: &Table,
    weight: &TensorInfo,
    marker: &Marker,
    fault: &mut dyn FnMut(Code, &str),
) -> Result<State, String> {
    let key = weight.name();
    let mut repair = None;
    let name = match marker.fields.get("format").and_then(Value::as_str) {
        Some(name) => name,
        None => {
            let name = missing_format(table, weight, marker)
                .ok_or("the marker names no format, and the layout is ambiguous without one")?;
            fault(Code::InvalidMarker, "the marker has no \"format\", so ComfyUI refuses it. Run convert to add it");
            let mut fields = marker.fields.clone();
            fields.insert("format".into(), name.into());
            repair = Some(Value::Object(fields).to_string());
            name
        }
    };
    let Some(format) = comfy::format_named(name) else {
        return Ok(State::Foreign(Tool::Marker(name.to_owned())));
    };
    let (readable, may_be_padded) = if format.traits().family.grouped().is_some() {
        let Some(readable) = comfy_grouped::read(table, weight, format, marker, fault) else {
            return Ok(State::Foreign(Tool::Marker(name.to_owned())));
        };
        (readable, false)
    } else if format == Format::Svdquant {
        let Some(readable) = comfy_svdquant::read(table, weight, marker) else {
            return Ok(State::Foreign(Tool::Marker(name.to_owned())));
        };
        (readable?, false)
    } else {
        let scale = scale_of(table, key)
            .ok_or_else(|| format!("its marker says {name}, but its scale '{key}_scale' is missing"))?;
        describe(table, weight, scale, format, marker)?
    };
    let Scheme { element, family, rotation } = readable.packing.scheme;
    if readable.is_stacked && rotation > 1 {
        fault(
            Code::EngineCannotLoad,
            "these stacked experts are rotated, which ComfyUI computes incorrectly. Requantize them to \
                 another format",
        );
    }
    let is_column = |scale: &TensorInfo| scale.shape().last() == Some(&1);
    if family == Family::Rows && element != Element::I4 && !scale_of(table, key).is_some_and(is_column) {
        fault(
            Code::EngineCannotLoad,
            "the row scales are not stored as a column, so ComfyUI applies them along the wrong axis. \
                 Requantize this layer",
        );
    }
    if matches!(family, Family::Mx | Family::Nv | Family::Grouped(_) | Family::Svdquant) && is_embedding(key) {
        fault(
            Code::EngineCannotLoad,
            "this embedding is in a block format, which ComfyUI refuses or loads as garbage. Dequantize \
                 it",
        );
    }
    let marking =
        Marking { format, full_precision: marker.is_set("full_precision_matrix_mult"), repair, may_be_padded };
    Ok(Quantized { readable, convention: Convention::Marked(marking) }.into())
}

fn scale_of<'t>(table: &'t Table, key: &str) -> Option<&'t TensorInfo> {
    ["_scale", ".weight_scale"].iter().find_map(|end| table.info(&format!("{key}{end}")))
}

fn fp8_format(weight: &TensorInfo) -> Format {
    if weight.dtype() == Dtype::F8_E5M2 { Format::Fp8E5m2 } else { Format::Fp8 }
}

/// Reads FP8 with float scales, which is unambiguous even without a marker. Other layouts can share their shapes.
pub(crate) fn read_unmarked(
    table: &Table,
    weight: &TensorInfo,
    fault: &mut dyn FnMut(Code, &str),
) -> Option<Quantized> {
    Element::of_fp8(weight.dtype())?;
    let (format, scale) = (fp8_format(weight), scale_of(table, weight.name())?);
    let (readable, _) = describe(table, weight, scale, format, &Marker::default()).ok()?;
    if readable.column_scales.is_some() {
        return Some(Quantized { readable, convention: Convention::Tool(Tool::ColumnScaledExperts) });
    }
    fault(
        Code::ScalesIgnored,
        "this FP8 weight has a scale but no marker, so ComfyUI ignores the scale. Run convert to add the \
             marker",
    );
    Some(Quantized { readable, convention: Convention::Unmarked(format) })
}

/// Infers the format of a marker that names none, if only one format is possible.
fn missing_format(table: &Table, weight: &TensorInfo, marker: &Marker) -> Option<&'static str> {
    if let Some(name) = marker.field("format") {
        return comfy::format_named(name.as_str()?).map(comfy::marker_name);
    }
    let format = match weight.dtype() {
        // INT4 is stored as I8 too, but its marker has no "convrot" and its scales are not a column.
        Dtype::I8 if marker.is_set("convrot") => Format::Int8,
        Dtype::F8_E4M3 => Format::Fp8,
        Dtype::F8_E5M2 => Format::Fp8E5m2,
        _ => return None,
    };
    let scale = table.info(&format!("{}_scale", weight.name()))?;
    (Element::of_float(scale.dtype()).is_some() && (scale.shape().len() != 1 || scale.elements() == 1))
        .then(|| comfy::marker_name(format))
}

/// Reads a legacy FP8 layer, whose scale is called `scale_weight`.
pub(crate) fn read_legacy(
    table: &Table,
    weight: &TensorInfo,
    flag: Option<&TensorInfo>,
    fault: &mut dyn FnMut(Code, &str),
) -> Result<Quantized, String> {
    let scale = table.info(&sibling(weight.name(), "scale_weight")).ok_or("its scale is missing")?;
    let format = fp8_format(weight);
    if flag.is_none() || table.metadata.contains_key(HEADER_MARKERS) {
        fault(
            Code::ScalesIgnored,
            "ComfyUI ignores this layer's legacy scale, because the file has no working scaled_fp8 flag. \
                 Requantize it",
        );
    }
    let (readable, _) = describe(table, weight, scale, format, &Marker::default())?;
    let full_precision = flag.is_some_and(|flag| flag.elements() == 2);
    let flag = flag.map(|flag| flag.name().to_owned());
    Ok(Quantized { readable, convention: Convention::Legacy { format, flag, full_precision } })
}

/// Checks a weight and its scales against `format`. The returned flag is set if its unpadded height is unknown.
fn describe(
    table: &Table,
    weight: &TensorInfo,
    scale: &TensorInfo,
    format: Format,
    marker: &Marker,
) -> Result<(Readable, bool), String> {
    let (key, stored, element) = (weight.name(), weight.shape(), format.traits().element);
    let unsupported = |info: &TensorInfo| {
        format!(
            "this layer is marked as {format}, but '{}' ({} {:?}) does not match that format",
            info.name(),
            info.dtype(),
            info.shape()
        )
    };
    let is_fp8 = matches!(format, Format::Fp8 | Format::Fp8E5m2);
    // A loader that has cast every tensor leaves the codes as floats, and ComfyUI casts them back.
    if let Some(float) = Element::of_float(weight.dtype()).filter(|_| is_fp8 && weight.elements() > 0) {
        let plain = Readable::plain(weight, float);
        Reach::of(scale, &plain).filter(|&reach| reach == Reach::Matrix).ok_or_else(|| unsupported(scale))?;
        return Ok((Readable { column_scales: Some(scale.name().into()), ..plain }, false));
    }
    // numpy has no FP8, so its codes may come as bytes.
    let is_fp8_as_bytes = weight.dtype() == Dtype::U8 && matches!(element, Element::E4m3 | Element::E5m2);
    if (weight.dtype() != element.dtype() && !is_fp8_as_bytes) || weight.elements() == 0 {
        return Err(unsupported(weight));
    }
    let is_stacked = stored.len() == 3 && (key.ends_with(".weight") || scale.elements() > 1);
    let experts = if is_stacked { stored[0] } else { 1 };
    let (stored_rows, stored_width) = rows_and_width(&stored[usize::from(is_stacked)..]);
    let width = stored_width * 8 / element.bits();
    let mut scheme = Scheme { rotation: 1, ..format.scheme(width) };
    if format == Format::Int4Convrot || (format == Format::Int8 && marker.is_set("convrot")) {
        scheme.rotation = marker.rotation(width)?;
    }

    let packing = Packing { scheme, layout: comfy::layout(format), rows: stored_rows, width };
    let mut readable = Readable { is_stacked, ..Readable::new(packing, stored) };
    let mut may_be_padded = false;
    if matches!(scheme.family, Family::Mx | Family::Nv) {
        if stored.len() != 2 + usize::from(is_stacked) || !width.is_multiple_of(format.traits().width_multiple) {
            return Err(unsupported(weight));
        }
        if scale.dtype().bitsize() != 8 || scale.byte_len() != experts * packing.lens()[Role::BlockScale] {
            return Err(unsupported(scale));
        }
        readable.add_plane(Role::BlockScale, scale.name());
        if scheme.family == Family::Nv {
            let second = table.info(&format!("{key}_scale_2"));
            let second =
                second.ok_or_else(|| format!("its marker says nvfp4, but its scale '{key}_scale_2' is missing"))?;
            Reach::of(second, &readable).filter(|&reach| reach == Reach::Matrix).ok_or_else(|| unsupported(second))?;
            readable.add_plane(Role::TensorScale, second.name());
        }
        let rows = true_rows(table, weight, marker, &packing)?;
        (readable.packing.rows, may_be_padded) = (rows.unwrap_or(stored_rows), rows.is_none());
    } else {
        readable = match Reach::of(scale, &readable) {
            Some(reach @ (Reach::Matrix | Reach::Rows)) => reach.apply(scale, readable),
            Some(Reach::Columns) if is_fp8 => Reach::Columns.apply(scale, readable),
            Some(Reach::Columns | Reach::Tiles) | None => return Err(unsupported(scale)),
        };
    }
    match &mut readable.shape[usize::from(is_stacked)..] {
        [rows, columns] => (*rows, *columns) = (readable.packing.rows, width),
        _ if element.bits() == 4 => return Err(unsupported(weight)),
        _ => {}
    }
    Ok((readable, may_be_padded))
}

/// Returns the number of rows before padding, if the marker or the bias gives it.
fn true_rows(table: &Table, weight: &TensorInfo, marker: &Marker, stored: &Packing) -> Result<Option<usize>, String> {
    let fits = |rows: &usize| (1..=stored.rows).contains(rows) && stored.rows - rows < stored.layout.row_multiple;
    if let Some(given) = marker.field("orig_shape") {
        return match Vec::<usize>::deserialize(given).as_deref() {
            Ok([.., rows, width]) if fits(rows) && *width == stored.width => Ok(Some(*rows)),
            _ => Err(format!("the marker's orig_shape {given} does not match the stored shape {:?}", weight.shape())),
        };
    }
    Ok(table.info(&sibling(weight.name(), "bias")).and_then(|bias| bias.shape().last().copied()).filter(fits))
}
