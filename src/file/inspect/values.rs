//! Finds the faults in a file's values that can be detected without its source.

use std::sync::Mutex;

use safetensors::Dtype;

use super::Surveyed;
use super::decode::{self, Opened};
use crate::file::checkpoint::Checkpoint;
use crate::format::family::int_groups;
use crate::format::{Element, Family, Role};
use crate::model::dialect::{Fault, Readable};
use crate::model::survey;
use crate::run::Meter;
use crate::support::error::Result;
use crate::support::lock::lock;
use crate::support::message::{Code, Message};
use crate::table::TensorInfo;

const PIECE: usize = 1 << 20;

/// Reads every tensor and returns its faults. Without a source, damage from an outlier can be detected only by the
/// zeros that it causes.
pub(super) fn faults(model: Surveyed, has_source: bool, meter: &mut Meter) -> Result<Vec<Fault>> {
    let (file, survey) = model;
    let mut faults = Vec::new();
    for info in file.table.infos() {
        let (key, state) = (info.name(), survey.state(info.name()));
        let fault = match decode::readable(info, state) {
            Some(_) if survey::is_input_scale(key) && survey.ambiguous_weight(key).is_none() => {
                input_scale_fault(model, info)?
            }
            Some(_) if !survey.stands_alone(key) => None,
            // A float tensor needs no decoding, even if scales are stored next to it.
            Some(_) if state.is_plain() => {
                has_nan(model, info, meter)?.then(|| Code::NonFinite.message("this tensor contains a NaN"))
            }
            Some(readable) => match scale_fault(model, key, &readable)? {
                None => code_fault(model, key, &readable, has_source, meter)?,
                found => found,
            },
            None => None,
        };
        faults.extend(fault.map(|message| Fault::new(key, message)));
    }
    Ok(faults)
}

/// Whether `test` is true for any chunk of a tensor's bytes. `test` also receives the chunk's offset.
pub(super) fn any_piece(
    (file, _): Surveyed,
    key: &str,
    mut test: impl FnMut(usize, &[u8]) -> Result<bool>,
) -> Result<bool> {
    let (source, mut scratch) = (file.source(key)?, Default::default());
    for start in (0..source.len).step_by(PIECE) {
        if test(start, source.slice(start, PIECE.min(source.len - start)).read(&mut scratch)?)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether a float tensor contains a NaN. Infinities are allowed, because attention masks contain them.
fn has_nan(model: Surveyed, info: &TensorInfo, meter: &mut Meter) -> Result<bool> {
    let (element, kernels) =
        (Element::of_float(info.dtype()).unwrap_or(Element::F32), crate::kernels::cpu::Kernels::best());
    any_piece(model, info.name(), |_, bytes| {
        meter.advance(info.name(), bytes.len())?;
        Ok(kernels.amax(crate::kernels::cpu::Floats { element, bytes }).is_nan())
    })
}

fn input_scale_fault(model: Surveyed, info: &TensorInfo) -> Result<Option<Message>> {
    let element = Element::of_float(info.dtype()).unwrap_or(Element::F32);
    let is_invalid = |_, bytes: &[u8]| Ok(element.read_all(bytes).any(|scale| !(scale.is_finite() && scale > 0.0)));
    Ok(any_piece(model, info.name(), is_invalid)?
        .then(|| Code::InvalidScale.message("this input scale is NaN, infinite or not positive")))
}

fn block_scale_dtype(layer: &Readable) -> Option<Dtype> {
    layer.packing.planes()[Role::BlockScale].map(|plane| plane.dtype)
}

/// Checks all of a layer's scales. Padding is included, because a NaN there still reaches the matmul's result.
fn scale_fault(model: Surveyed, key: &str, readable: &Readable) -> Result<Option<Message>> {
    let is_e4m3 = block_scale_dtype(readable) == Some(Dtype::F8_E4M3);
    for scale in readable.scale_keys().filter_map(|scale| model.0.table.info(scale)) {
        let float = Element::of_float(scale.dtype());
        let is_not_finite = |_, bytes: &[u8]| {
            Ok(match float {
                Some(float) => !float.read_all(bytes).all(f32::is_finite),
                // 0xff is the NaN of E8M0 and of E4M3, and 0x7f is E4M3's other one.
                None => bytes.contains(&0xff) || (is_e4m3 && bytes.contains(&0x7f)),
            })
        };
        if any_piece(model, scale.name(), is_not_finite)? {
            return Ok(Some(Code::InvalidScale.message("a scale is NaN or infinite. Convert the source again")));
        }
        let Some(float) = float else { continue };
        // Some tools give an all-zero row a zero scale, which is valid.
        let erases_codes = |start: usize, bytes: &[u8]| {
            for (index, _) in (start / float.bytes(1)..).zip(float.read_all(bytes)).filter(|&(_, value)| value == 0.0) {
                if has_codes_under(model, key, readable, scale, index)? {
                    return Ok(true);
                }
            }
            Ok(false)
        };
        if any_piece(model, scale.name(), erases_codes)? {
            return Ok(Some(
                Code::InvalidScale.message("a scale is zero, which erases nonzero values. Convert the source again"),
            ));
        }
    }
    Ok(None)
}

/// Whether element `index` of a float scale multiplies any nonzero code. Only the first chunk of codes is read.
fn has_codes_under((file, _): Surveyed, key: &str, layer: &Readable, scale: &TensorInfo, index: usize) -> Result<bool> {
    let (element, codec) = (layer.packing.scheme.element, layer.packing.scheme.family.codec());
    let (matrix_len, per_expert) =
        (file.source(key)?.len / layer.experts(), (scale.elements() / layer.experts()).max(1));
    let (expert, index) = (index / per_expert, index % per_expert);
    let (rows, groups) = (layer.packing.rows, layer.packing.blocks_per_row());
    let index = if layer.packing.layout.transposes_scales { index % rows * groups + index / rows } else { index };
    let is_biased = matches!(layer.packing.scheme.family, Family::IntGroups(_));
    if !codec.has_zero_code() && !is_biased {
        return has_group_scales_under(file, layer, scale, index);
    }
    let (start, len) = match codec.values_under_scale(layer.packing.width, index) {
        Some(values) => (element.bytes(values.start), element.bytes(values.len())),
        None if layer.column_scales.is_some() && per_expert > 1 => (index, 1),
        None => (0, matrix_len),
    };
    let codes = file.peek(key, expert * matrix_len + start, len.min(PIECE))?;
    if is_biased {
        return Ok(codes.iter().any(|&pair| pair != 0x11 * int_groups::BIAS));
    }
    Ok((0..codes.len() * 8 / element.bits()).any(|at| element.read(&codes, at, false) != 0.0))
}

/// For a format with no zero code, uses the group scales to tell an empty row from an erased one.
fn has_group_scales_under(file: &Checkpoint, layer: &Readable, scale: &TensorInfo, row: usize) -> Result<bool> {
    let (Some(groups), true) = (layer.key_of(Role::BlockScale), layer.key_of(Role::RowScale) == Some(scale.name()))
    else {
        return Ok(false);
    };
    let len = layer.packing.with_rows(1).lens()[Role::BlockScale];
    Ok(file.peek(groups, row * len, len.min(PIECE))?.iter().any(|&byte| byte != 0))
}

/// Whether scales that are all zero have made a layer's values vanish.
fn is_erased(model: Surveyed, key: &str, layer: &Readable, counts: &Exponents) -> Result<bool> {
    let has_bits = |key, mask: u8| any_piece(model, key, |_, bytes| Ok(bytes.iter().any(|byte| byte & mask != 0)));
    // A zeroed E8M0 byte is 2^-127, so what it multiplies is not zero, but far below any weight.
    const NEGLIGIBLE_EXPONENTS: usize = 16;
    // The bits of two E2M1 codes except their signs. Nearly every E4M3 code also has one of these bits set.
    const MAGNITUDE_BITS: u8 = 0x77;
    if counts[NEGLIGIBLE_EXPONENTS..].iter().any(|&count| count > 0) {
        return Ok(false);
    }
    if !layer.packing.scheme.family.codec().has_zero_code() {
        // Encoders write nonzero scales even for an all-zero layer.
        return Ok(!layer.scale_keys().try_fold(true, |all, key| has_bits(key, 0xff).map(|has| all && has))?);
    }
    // `scale_fault` has checked the scales that are wider floats.
    Ok(block_scale_dtype(layer).is_some_and(|dtype| dtype.bitsize() == 8) && has_bits(key, MAGNITUDE_BITS)?)
}

/// A histogram of the decoded values' binary exponents. Index 0 counts zeros, and 255 counts NaNs and infinities.
type Exponents = [u64; 256];

fn code_fault(
    model: Surveyed,
    key: &str,
    readable: &Readable,
    has_source: bool,
    meter: &mut Meter,
) -> Result<Option<Message>> {
    let opened = match Opened::new(model.0, key, readable) {
        Err(failure) if failure.kind() == crate::support::error::ErrorKind::InvalidTensor => {
            return Ok(Some(
                Code::InvalidLayer.message("pre_quant_scale must have one float for each column of the weight"),
            ));
        }
        opened => opened?,
    };
    let all = Mutex::new([0; 256]);
    let bands = opened.bands(readable.packing.rows).map(|band| [band]).collect();
    decode::for_each(bands, &mut |bytes| meter.advance(key, bytes), |[values]| {
        let mut counts: Exponents = [0; 256];
        values.iter().for_each(|value| counts[usize::from((value.to_bits() >> 23) as u8)] += 1);
        lock(&all).iter_mut().zip(counts).for_each(|(sum, more)| *sum += more);
    })?;
    let counts: Exponents = *lock(&all);
    let scheme = readable.packing.scheme;
    Ok(if counts[255] > 0 {
        Some(Code::NonFinite.message("this weight decodes to NaN or infinity. Convert the source again"))
    } else if is_erased(model, key, readable, &counts)? {
        Some(Code::InvalidScale.message("the scales are zero, which erases nonzero values. Convert the source again"))
    } else if !has_source && scheme.family.has_tensor_scale() && shows_an_outlier(&counts, readable.packing.rows) {
        Some(Code::Outlier.message(
            "an outlier caused most other values to round to zero. Convert the source to mxfp8, or \
                 exclude this layer",
        ))
    } else {
        None
    })
}

/// Whether most values are zero and a handful are far larger than the rest. A pruned or diagonal matrix is mostly zero
/// too, but it has a large value in most rows.
fn shows_an_outlier(counts: &Exponents, rows: usize) -> bool {
    const OCTAVES: usize = 8;
    let large: u64 = counts[1..].iter().rev().skip_while(|&&count| count == 0).take(OCTAVES).sum();
    2 * counts[0] > counts.iter().sum() && (1..=rows as u64 / 8).contains(&large)
}
