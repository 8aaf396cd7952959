//! The error of each quantized layer against the model that it was made from.

use std::sync::Mutex;

use serde::Serialize;

use super::checkpoint::Checkpoint;
use crate::cpu::Kernels;
use crate::dialect::{Fault, Readable, Survey, sibling};
use crate::error::{Result, bail};
use crate::format::{Element, Encoding, Scheme};
use crate::memory::Scratch;
use crate::plan::Step;
use crate::run::host::{Host, Reader};
use crate::run::matrix::Input;
use crate::run::step::Factors;
use crate::run::{Hooks, Meter, workers};
use crate::{Options, lock};

/// No format comes near this error; a wrong layout or scale goes far beyond it.
const IMPLAUSIBLE_ERROR: f64 = 0.5;

#[derive(Debug, Serialize)]
pub(super) struct LayerError {
    pub name: String,
    pub format: String,
    pub error: f64,
}

type Surveyed<'a> = (&'a Checkpoint, &'a Survey);

pub(super) fn compare(
    (file, survey): Surveyed,
    source: Surveyed,
    faults: &mut Vec<Fault>,
    hooks: &mut dyn Hooks,
) -> Result<Vec<LayerError>> {
    let layers = || file.table.infos().filter_map(|info| Some((info, survey.quantized.get(info.name())?)));
    let mut meter = Meter { hooks, done: 0, total: layers().map(|(info, _)| info.byte_len() as u64).sum() };
    let mut errors = Vec::new();
    for (info, layer) in layers().filter(|(info, _)| info.elements() > 0) {
        let (key, Some(readable)) = (info.name(), &layer.readable) else { continue };
        let Some((source_key, original)) = counterpart(source, key, readable) else {
            faults.push(Fault::new(key, "the source has no weight of this name and shape"));
            continue;
        };
        let error = relative_error([(file, key, readable), (source.0, &source_key, &original)], &mut meter)?;
        if error.is_nan() || error > IMPLAUSIBLE_ERROR {
            faults.push(Fault::new(
                key,
                "it does not decode to its source: the layout or a scale is wrong, or this is another model",
            ));
        }
        errors.push(LayerError {
            name: key.to_owned(),
            format: layer.label.clone(),
            error: if error.is_nan() { f64::INFINITY } else { error },
        });
    }
    if errors.is_empty() && layers().next().is_some() {
        bail!(
            InvalidFile,
            "{}: it has none of the file's layers, so it is not its source",
            source.0.files[0].path.display()
        );
    }
    errors.sort_by(|a, b| b.error.total_cmp(&a.error));
    Ok(errors)
}

/// The source's weight for `key`, seen as the same matrices.
fn counterpart((source, survey): Surveyed, key: &str, ours: &Readable) -> Option<(String, Readable)> {
    let names = [
        key.to_owned(),
        sibling(key, "weight"),
        sibling(key, "weight_packed"),
        key.trim_end_matches(".weight").to_owned(),
    ];
    let info = names.iter().find_map(|name| source.table.info(name))?;
    let mut theirs = match survey.quantized.get(info.name()) {
        Some(layer) => layer.readable.clone()?,
        None => Readable::plain(info, Element::of_float(info.dtype())?),
    };
    if theirs.packing.scheme.is_float() && ours.is_bank && theirs.shape == ours.shape {
        (theirs.is_bank, theirs.packing.rows) = (true, ours.packing.rows);
    }
    // Another tool's padding rows may remain in ours, and are not compared.
    let padding = ours.packing.rows.checked_sub(theirs.packing.rows)?;
    let is_alike =
        (theirs.experts(), theirs.packing.width) == (ours.experts(), ours.packing.width) && theirs.packing.rows > 0;
    (is_alike && padding < ours.packing.layout.row_multiple).then(|| (info.name().to_owned(), theirs))
}

fn relative_error(sides: [(&Checkpoint, &str, &Readable); 2], meter: &mut Meter) -> Result<f64> {
    let mut opened = Vec::new();
    for (file, key, readable) in sides {
        let mut step = Step::named(key);
        let (parts, column_scales) = step.read_weight(&file.table, key, readable)?;
        let operands = file.operands(&step.inputs)?;
        let factors = Factors::read(&parts, column_scales, &operands, |source| source.to_vec())?;
        opened.push((parts, operands, factors));
    }
    let matrices = |side: usize| opened[side].2.matrices(&opened[side].0, &opened[side].1);
    let mut pairs = Vec::new();
    for (ours, theirs) in matrices(0).into_iter().zip(matrices(1)) {
        let (ours, rows) =
            (Input { packing: ours.packing.with_rows(theirs.packing.rows), ..ours }, theirs.band_rows(1 << 18));
        pairs.extend(ours.bands(rows).zip(theirs.bands(rows)));
    }

    let host = Host { kernels: Kernels::best(), threads: Options::default().thread_count() };
    let sums = Mutex::new([0.0f64; 2]);
    let tick = &mut |bytes| meter.advance(sides[0].1, bytes);
    workers::for_each(
        host.threads_for(&pairs[0].1, true)?,
        pairs,
        tick,
        |(reader, buffers): &mut (Reader, [Scratch; 2]), (ours, theirs)| {
            let [first, second] = buffers;
            let (decoded, original) =
                (values(host.kernels, reader, &ours, first)?, values(host.kernels, reader, &theirs, second)?);
            let squares = |sums: [f64; 2], (&a, &b): (&f32, &f32)| {
                [sums[0] + f64::from(a - b).powi(2), sums[1] + f64::from(b).powi(2)]
            };
            let band = decoded.iter().zip(original).fold([0.0; 2], squares);
            lock(&sums).iter_mut().zip(band).for_each(|(sum, more)| *sum += more);
            Ok(ours.byte_len())
        },
    )?;
    let [difference, norm] = *lock(&sums);
    Ok(if difference == 0.0 { 0.0 } else { (difference / norm).sqrt() })
}

/// A whole band as F32.
fn values<'s>(kernels: Kernels, reader: &mut Reader, band: &Input, scratch: &'s mut Scratch) -> Result<&'s [f32]> {
    let width = band.packing.width;
    let values = scratch.floats(band.packing.rows * width)?;
    reader.for_each_chunk(kernels, band, false, |first, chunk| {
        let widening = Encoding::new(Scheme::plain(chunk.element), width);
        kernels.decode(&widening, chunk.bytes, &[], &mut values[first * width..][..chunk.len()]);
        Ok(())
    })?;
    Ok(values)
}
