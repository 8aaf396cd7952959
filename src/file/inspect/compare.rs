//! Compares a file with its source model, to measure each layer's error and find missing or damaged tensors.

use std::sync::Mutex;

use foldhash::HashSet;
use serde::Serialize;

use super::Surveyed;
use super::decode::{self, Opened};
use super::renamed::{self, Renames};
use crate::format::accuracy::{Accuracy, ErrorHistogram};
use crate::kernels::matrix::Input;
use crate::model::dialect::{Fault, Readable, State};
use crate::model::recipe;
use crate::run::Meter;
use crate::support::error::{Result, bail};
use crate::support::lock::lock;
use crate::support::message::{Code, Message};
use crate::table::{Names, TensorInfo};

/// No format comes near this relative error, while a wrong layout or scale far exceeds it.
const IMPLAUSIBLE_ERROR: f64 = 0.5;

#[derive(Debug, Serialize)]
pub(super) struct LayerError {
    pub name: String,
    pub format: String,
    pub error: f64,
}

/// What has been found so far.
#[derive(Default)]
pub(super) struct Comparison<'a> {
    errors: Vec<LayerError>,
    pub faults: Vec<Fault>,
    /// The source's tensors that the file has.
    pub matched: HashSet<&'a str>,
    /// The file's weights that have already been compared with a source that is arranged differently.
    pub cut_out: HashSet<&'a str>,
}

impl Comparison<'_> {
    /// Compares the first `rows` rows of each matrix in the file with the source's.
    pub fn measure(
        &mut self,
        key: &str,
        state: &State,
        [ours, theirs]: &[Opened; 2],
        rows: usize,
        meter: &mut Meter,
    ) -> Result<()> {
        self.record(key, state, differences(key, ours.bands(rows), theirs.bands(rows), meter)?.accuracy());
        Ok(())
    }

    pub fn record(&mut self, key: &str, state: &State, accuracy: Accuracy) {
        if !state.is_plain() {
            let error = if accuracy.error.is_nan() { f64::INFINITY } else { accuracy.error };
            self.errors.push(LayerError { name: key.to_owned(), format: state.label(), error });
        }
        self.faults.extend(judge(accuracy, state.is_plain()).map(|message| Fault::new(key, message)));
    }
}

/// Returns the error of each quantized layer, worst first.
pub(super) fn compare<'a>(
    model: Surveyed<'a>,
    source: Surveyed<'a>,
    faults: &mut Vec<Fault>,
    meter: &mut Meter,
) -> Result<Vec<LayerError>> {
    let ((file, survey), source_names, mut found) = (model, source.1.stored_names(), Comparison::default());
    let renames = if file.is_saved_modules { renamed::find(model, source)? } else { Renames::default() };
    let source_key = |key: &'a str| renames.get(key).map_or_else(|| survey.model_key(key), |it| it.clone().into());
    super::experts::compare(model, source, &source_key, &mut found, meter)?;
    let not_in_source = || Some(Code::NotInSource.message("the source has no weight with this name and shape"));
    let cut_out = std::mem::take(&mut found.cut_out);
    for info in file.table.infos().filter(|info| survey.stands_alone(info.name()) && !cut_out.contains(info.name())) {
        let (key, state) = (info.name(), survey.state(info.name()));
        let original = counterpart(&source_names, &source_key(key));
        found.matched.extend(original.map(TensorInfo::name));
        let theirs = original.and_then(|original| decode::readable(original, source.1.state(original.name())));
        let fault = match (decode::readable(info, state), original, theirs) {
            (Some(ours), Some(original), Some(theirs)) => match aligned(ours, theirs) {
                Some((ours, theirs)) => {
                    let sides = [Opened::new(file, key, &ours)?, Opened::new(source.0, original.name(), &theirs)?];
                    found.measure(key, state, &sides, theirs.packing.rows, meter)?;
                    None
                }
                None => not_in_source(),
            },
            (Some(_), ..) if !state.is_plain() => not_in_source(),
            // The tensor was converted to a format that we cannot decode, which is reported separately.
            (None, Some(_), Some(_)) if !state.is_understood() => None,
            (_, Some(original), _) => (!is_copy(model, info, source, original)?)
                .then(|| Code::DiffersFromSource.message("this tensor was not converted, but differs from the source")),
            // A recipe may attach a tensor.
            (_, None, _) => None,
        };
        found.faults.extend(fault.map(|message| Fault::new(key, message)));
    }
    let Comparison { mut errors, mut matched, .. } = found;
    faults.append(&mut found.faults);
    if errors.is_empty() && (survey.quantized().next().is_some() || (matched.is_empty() && !file.table.is_empty())) {
        let path = source.0.weight_files().next().unwrap_or(&source.0.folder).display();
        bail!(
            InvalidFile,
            "{path}: this is not the source of the inspected file, because they have no layers in common"
        );
    }
    matched.extend(file.table.names().filter_map(|key| source.0.table.info(key)).map(TensorInfo::name));
    faults.extend(missing(source, &source_names, &matched)?);
    errors.sort_by(|a, b| b.error.total_cmp(&a.error));
    Ok(errors)
}

fn judge(Accuracy { error, is_inaccurate, whole_error }: Accuracy, was_kept: bool) -> Option<Message> {
    if was_kept {
        (error.is_nan() || error > IMPLAUSIBLE_ERROR).then(|| {
            Code::DiffersFromSource.message("this tensor is not quantized, but its values are far from the source's")
        })
    } else if whole_error.is_nan() || whole_error > IMPLAUSIBLE_ERROR {
        Some(Code::DiffersFromSource.message(
            "the decoded weight does not match the source. Its layout or a scale is wrong, or the \
                     source is a different model",
        ))
    } else {
        is_inaccurate.then(|| {
            Code::Outlier.message(
                "an outlier made the other values too inaccurate. Convert the source to mxfp8, or exclude \
                 this layer",
            )
        })
    }
}

/// The source's tensor for `key`. A recipe may have appended `.weight`.
fn counterpart<'a>(source: &Names<'a>, key: &str) -> Option<&'a TensorInfo> {
    source.get("", key).or_else(|| source.get("", key.strip_suffix(".weight")?))
}

/// Finds the source's tensors that are missing from the file, within the part of the model that the file contains.
fn missing((source, survey): Surveyed, names: &Names, matched: &HashSet<&str>) -> Result<Vec<Fault>> {
    let model = recipe::identify(names, None)?;
    let dropped = model.recipe.drop.compile()?;
    // A file may hold a checkpoint's diffusion model alone.
    let scope = if matched.iter().all(|key| key.starts_with(&model.prefix)) { model.prefix.as_str() } else { "" };
    let is_dropped = |key: &str| key.strip_prefix(&model.prefix).is_some_and(|name| dropped.matches(name));
    let expected =
        source.table.names().filter(|key| key.starts_with(scope) && survey.stands_alone(key) && !is_dropped(key));
    let lacking = expected.filter(|key| !matched.contains(key));
    Ok(lacking
        .map(|key| {
            Fault::new(key, Code::MissingTensor.message("this tensor is in the source, but missing from the file"))
        })
        .collect())
}

/// Views both weights as matrices of the same shape, if possible, so that their bands can be compared in pairs.
fn aligned(mut ours: Readable, mut theirs: Readable) -> Option<(Readable, Readable)> {
    if theirs.shape == ours.shape && ours.is_stacked != theirs.is_stacked {
        return Some(if ours.is_stacked { (ours, theirs.into_stacked()) } else { (ours.into_stacked(), theirs) });
    }
    if theirs.shape == ours.shape && !ours.is_stacked {
        // ggml's blocks may cross row boundaries, and the floats can be reshaped to match.
        let (floats, other) = if ours.packing.scheme.is_float() { (&mut ours, &theirs) } else { (&mut theirs, &ours) };
        if floats.packing.scheme.is_float() && other.packing.scheme.family.is_ggml() {
            (floats.packing.rows, floats.packing.width) = (other.packing.rows, other.packing.width);
        }
    }
    // The file may contain another tool's padding rows, which are not compared.
    let padding = ours.packing.rows.checked_sub(theirs.packing.rows)?;
    let is_similar = (theirs.experts(), theirs.packing.width) == (ours.experts(), ours.packing.width);
    (is_similar && padding < ours.packing.layout.row_multiple).then_some((ours, theirs))
}

/// Measures how much the file's bands differ from the source's.
pub(super) fn differences<'a>(
    key: &str,
    ours: impl Iterator<Item = Input<'a>>,
    theirs: impl Iterator<Item = Input<'a>>,
    meter: &mut Meter,
) -> Result<ErrorHistogram> {
    let all = Mutex::new(ErrorHistogram::default());
    let pairs = ours.zip(theirs).map(Into::into).collect();
    decode::for_each(pairs, &mut |bytes| meter.advance(key, bytes), |[decoded, original]| {
        let mut tally = ErrorHistogram::default();
        tally.add(original, decoded);
        lock(&all).merge(&tally);
    })?;
    Ok(std::mem::take(&mut *lock(&all)))
}

/// Whether a tensor that we cannot decode is byte-identical to the source's.
fn is_copy(model: Surveyed, ours: &TensorInfo, (source, _): Surveyed, theirs: &TensorInfo) -> Result<bool> {
    if (ours.dtype(), ours.shape()) != (theirs.dtype(), theirs.shape()) {
        return Ok(ours.elements() == 0 && theirs.elements() == 0);
    }
    let differs = |start, bytes: &[u8]| Ok(bytes != source.peek(theirs.name(), start, bytes.len())?);
    Ok(!super::values::any_piece(model, ours.name(), differs)?)
}
