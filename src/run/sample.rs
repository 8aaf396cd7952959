//! Measures a layer's error on a few of its rows.
//!
//! The rows are encoded separately on the CPU, before the layer itself. Every backend produces the same bytes, so this
//! never needs to read the output, which may be on a GPU, in a file, or written over its source.

use std::ops::Range;

use super::executor::Executor;
use crate::format::accuracy::{Accuracy, ErrorHistogram, Limits};
use crate::format::layout::BAND;
use crate::format::{Encoding, ErrorFeedback, Layout, Moment, Packing, Scheme};
use crate::kernels::cpu::host::BandReader;
use crate::kernels::cpu::{Kernels, Run};
use crate::kernels::matrix::{Input, workers};
use crate::plan::report::OutputError;
use crate::support::error::Result;
use crate::support::float_mode::with_ieee_floats;
use crate::support::memory::Scratch;

/// The first sample covers one value in this many, in whole rows, with at least one row from each sampled position.
const SHARE: usize = 4096;
const MAX_SAMPLED: usize = 1 << 14;
const FIRST_PLACES: usize = 4;
const MIN_COMPARED: usize = 128;
/// A layer that seems to be all zeros or too inaccurate is checked with a second sample of this many rows.
const ROWS_TO_CONFIRM: usize = 32;
/// The number of rows on which a calibrated layer's errors are measured.
const CALIBRATED_ROWS: usize = 16;
/// Wider rows are not sampled. No real model has them, and they would need a lot of memory.
const WIDEST: usize = 1 << 20;

#[derive(Default)]
struct Sampler {
    reader: BandReader,
    floats: Scratch,
    bytes: Scratch,
    workspace: Scratch,
}

/// A matrix, and how it is to be encoded.
pub(super) struct Subject<'a> {
    pub input: Input<'a>,
    pub encoding: Encoding,
    pub row_amax: Option<&'a [f32]>,
}

impl<'a> Subject<'a> {
    /// `amax` is the matrix's largest magnitude, which a tensor scale needs.
    pub fn new(input: Input<'a>, mut encoding: Encoding, amax: f32) -> Self {
        if encoding.scheme.family.has_tensor_scale() {
            encoding.tensor_scale = with_ieee_floats(|| encoding.scale_for(amax));
        }
        Self { input, encoding, row_amax: None }
    }
}

/// What a smoothed subject was before smoothing, and the factors that turn its values back into those.
pub(super) struct Unsmoothed<'a> {
    pub subject: Subject<'a>,
    pub factors: &'a [f32],
}

/// The error feedback for calibrated rounding, and the input moment with which the result is evaluated.
pub(super) struct Calibration {
    pub feedback: ErrorFeedback,
    moment: Moment,
}

impl Calibration {
    /// Prepares each expert's calibration. The `moments` are those of the inputs before any `smoothing` factors
    /// multiply them.
    pub fn of_each(
        threads: usize,
        moments: Vec<Moment>,
        scheme: Scheme,
        smoothing: Option<&[f32]>,
    ) -> Result<Vec<Self>> {
        let mut all: Vec<_> = moments.iter().map(|_| None).collect();
        let tasks = moments.into_iter().zip(&mut all).collect();
        workers::for_each(threads, tasks, &mut |_| Ok(()), |(): &mut (), (moment, out)| {
            let smoothed = smoothing.map(|factors| moment.scaled(factors));
            let feedback = Kernels::best().feedback(smoothed.as_ref().unwrap_or(&moment), scheme);
            *out = Some(Self { feedback, moment });
            Ok(0)
        })?;
        Ok(all.into_iter().flatten().collect())
    }
}

fn is_sampled(input: &Input, encoding: &Encoding) -> bool {
    !encoding.scheme.is_float() && input.packing.width <= WIDEST
}

/// Up to `places` runs of rows that are spread over the matrix, and have about `total` rows together.
fn spread(Packing { scheme, rows, .. }: Packing, places: usize, total: usize) -> impl Iterator<Item = Range<usize>> {
    // A quantized matrix can be cut only between bands.
    let unit = if scheme.is_float() { 1 } else { BAND };
    let (units, places) = (rows.div_ceil(unit), places.min(rows.div_ceil(unit)));
    (0..places).map(move |place| {
        // The offset varies, or every run could fall on the same row of an attention head.
        let spacing = units / places;
        let first = unit * (place * units / places + (spacing / 2 + 3 * place) % spacing);
        first..rows.min(first + (total / places).clamp(1, BAND))
    })
}

fn first_sample(packing @ Packing { rows, width, .. }: Packing) -> impl Iterator<Item = Range<usize>> {
    spread(packing, FIRST_PLACES, (rows * width / SHARE).min(MAX_SAMPLED) / width)
}

/// Returns the rows, if any, that [`measure`] reads first for an uncalibrated layer.
pub(super) fn first_rows<'a>(input: Input<'a>, encoding: &Encoding) -> impl Iterator<Item = Input<'a>> {
    let runs = is_sampled(&input, encoding).then(|| first_sample(input.packing));
    runs.into_iter().flatten().map(move |rows| input.rows(rows.start, rows.len()))
}

/// Whether `subject` passes the accuracy check.
pub(super) fn is_accurate(executor: &Executor, subject: &Subject) -> bool {
    measure(executor, subject, None, None).is_none_or(|(accuracy, _)| !accuracy.is_inaccurate)
}

/// The accuracy that `subject` will have, if it is sampled.
pub(super) fn measure(
    executor: &Executor,
    subject: &Subject,
    calibration: Option<&Calibration>,
    unsmoothed: Option<&Unsmoothed>,
) -> Option<(Accuracy, Option<OutputError>)> {
    let Subject { input, encoding, .. } = subject;
    if !is_sampled(input, encoding) {
        return None;
    }
    // Errors are ignored here, because the real encoding will hit and report the same ones.
    let mut sampler = Sampler::default();
    let mut encode = |subject: &Subject, rows: Range<usize>, feedback: Option<&ErrorFeedback>, visit: Compare| {
        let row_amax = subject.row_amax.map(|amax| &amax[rows.start..]);
        let part = Subject { input: subject.input.rows(rows.start, rows.len()), row_amax, ..*subject };
        with_ieee_floats(|| sampler.compare(executor, &part, feedback, visit)).ok()
    };
    // Calibrated rounding moves values on purpose, so only plain rounding shows whether an outlier makes the layer too
    // inaccurate.
    let limits = Limits::of(encoding.scheme);
    let plain = plain_accuracy(input.packing, limits, &mut |rows, _, visit| encode(subject, rows, None, visit))?;
    // The report compares with the source's own values, and with a conversion that has no profile.
    let mut encode_rows = |rows, feedback: Option<&ErrorFeedback>, visit: Compare| match (unsmoothed, feedback) {
        (None, _) => encode(subject, rows, feedback, visit),
        (Some(unsmoothed), None) => encode(&unsmoothed.subject, rows, None, visit),
        (Some(Unsmoothed { factors, .. }), Some(_)) => encode(subject, rows, feedback, &mut |source, decoded| {
            let restored = |values: &[f32]| {
                Vec::from_iter(values.iter().zip(factors.iter().cycle()).map(|(value, by)| value * by))
            };
            visit(&restored(source), &restored(decoded));
        }),
    };
    match calibration.and_then(|calibration| calibrated_accuracy(input.packing, limits, calibration, &mut encode_rows))
    {
        Some((calibrated, output_error)) if !plain.is_inaccurate => {
            Some((Accuracy { error: calibrated.whole_error, is_inaccurate: false, ..calibrated }, Some(output_error)))
        }
        calibrated => Some((plain, calibrated.map(|(_, output_error)| output_error))),
    }
}

/// Encodes some rows, with or without error feedback, and passes the result to a callback.
type EncodeRows<'a> = &'a mut dyn FnMut(Range<usize>, Option<&ErrorFeedback>, Compare) -> Option<()>;

fn calibrated_accuracy(
    Packing { rows, .. }: Packing,
    limits: Limits,
    calibration: &Calibration,
    encode_rows: EncodeRows,
) -> Option<(Accuracy, OutputError)> {
    let (Calibration { feedback, moment }, bands) = (calibration, rows.div_ceil(BAND));
    let (mut histogram, mut signal, mut noise) = (ErrorHistogram::default(), 0.0, [0.0; 2]);
    // Another band is tried only if one is blank.
    for band in (0..bands).cycle().skip((bands - 1) / 2).take(bands) {
        for (noise, feedback) in noise.iter_mut().zip([None, Some(feedback)]) {
            encode_rows(band * BAND..rows.min(band * BAND + CALIBRATED_ROWS), feedback, &mut |source, decoded| {
                let errors: Vec<_> = decoded.iter().zip(source).map(|(decoded, value)| decoded - value).collect();
                *noise += Kernels::best().output_energy(moment, &errors);
                if feedback.is_some() {
                    signal += Kernels::best().output_energy(moment, source);
                    histogram.add(source, decoded);
                }
            })?;
        }
        if let Some(accuracy) = histogram.accuracy_unless_blank(limits) {
            let [plain, calibrated] =
                noise.map(|noise| if signal > 0.0 { (noise / signal).sqrt() as f32 } else { 0.0 });
            return Some((accuracy, OutputError { plain, guided: calibrated }));
        }
    }
    None
}

fn plain_accuracy(
    packing @ Packing { width, .. }: Packing,
    limits: Limits,
    encode_rows: EncodeRows,
) -> Option<Accuracy> {
    // Each position is checked separately, because the norm of the others would hide the loss of a part with tiny
    // values.
    let (mut all, mut is_suspect) = (ErrorHistogram::default(), false);
    // Comparing values is the slow part, so each position compares a different part of a wide row.
    let parts = (width / MIN_COMPARED).clamp(1, first_sample(packing).count().max(1));
    for (place, rows) in first_sample(packing).enumerate() {
        let mut histogram = ErrorHistogram::default();
        encode_rows(rows, None, &mut |source, decoded| {
            let len = source.len() / parts;
            histogram.add(&source[place % parts * len..][..len], &decoded[place % parts * len..]);
        })?;
        is_suspect |= histogram.accuracy_unless_blank(limits).is_some_and(|accuracy| accuracy.is_inaccurate);
        all.merge(&histogram);
    }
    if let Some(accuracy) = all.accuracy_unless_blank(limits).filter(|accuracy| !is_suspect && !accuracy.is_inaccurate)
    {
        return Some(accuracy);
    }

    let mut of_rows = Vec::new();
    for rows in spread(packing, ROWS_TO_CONFIRM, ROWS_TO_CONFIRM) {
        encode_rows(rows, None, &mut |source, decoded| {
            for (source, decoded) in source.chunks(width).zip(decoded.chunks(width)) {
                let mut histogram = ErrorHistogram::default();
                histogram.add(source, decoded);
                of_rows.extend(histogram.accuracy_unless_blank(limits));
            }
        })?;
    }
    // Real layers have a few dead rows and outlier rows, so a layer is too inaccurate only if a quarter of its rows
    // are.
    of_rows.sort_by(|a, b| a.is_inaccurate.cmp(&b.is_inaccurate).then(a.error.total_cmp(&b.error)));
    let upper_quartile = of_rows.get(of_rows.len() * 3 / 4).filter(|row| row.is_inaccurate);
    upper_quartile.or(of_rows.get(of_rows.len() / 2)).copied()
}

/// A callback that receives the original and the dequantized values of some rows.
type Compare<'a> = &'a mut dyn FnMut(&[f32], &[f32]);

impl Sampler {
    fn compare(
        &mut self,
        executor: &Executor,
        subject: &Subject,
        feedback: Option<&ErrorFeedback>,
        visit: Compare,
    ) -> Result<()> {
        let Subject { input: part, ref encoding, row_amax } = *subject;
        let (kernels, width) = (executor.host.kernels, encoding.width);
        let fetched = executor.fetch(&part)?;
        self.reader.for_each_chunk(
            kernels,
            &fetched.input(),
            if feedback.is_some() { CALIBRATED_ROWS } else { 1 },
            |first, values| {
                let rows = values.len() / width;
                let lens = Packing { scheme: encoding.scheme, layout: Layout::PLAIN, rows, width }.lens();
                let mut planes = lens.carve(self.bytes.bytes(lens.total())?);
                let (source, decoded) = self.floats.floats(2 * values.len())?.split_at_mut(values.len());
                let row_amax = row_amax.map(|amax| &amax[first..][..rows]);
                kernels.encode(Run {
                    encoding,
                    values,
                    row_amax,
                    feedback,
                    scratch: self.workspace.floats(Run::scratch_len(encoding.scheme, width, feedback.is_some()))?,
                    planes: planes.reborrow(),
                })?;
                kernels.decode(encoding, planes.freeze(), decoded);
                kernels.widen(values, source);
                // The branch is stored as it is, so it belongs to both sides.
                if let Some(branch) = part.subtracted.map(|branch| branch.skip_rows(first)) {
                    branch.add_to(source, 1.0);
                    branch.add_to(decoded, 1.0);
                }
                visit(source, decoded);
                Ok(())
            },
        )
    }
}
