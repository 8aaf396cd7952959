//! Measures a layer's error on a few of its rows.
//!
//! The rows are encoded once more on the CPU, before the layer is. Every back end gives the same
//! bytes, so this needs nothing of the output, which may be on a GPU, in a file, or over its source.

use std::ops::Range;

use super::executor::Executor;
use crate::format::accuracy::{Accuracy, ErrorHistogram, Limits};
use crate::format::layout::BAND;
use crate::format::{Encoding, ErrorFeedback, Layout, Moment, Packing};
use crate::kernels::cpu::host::BandReader;
use crate::kernels::cpu::{Kernels, Run};
use crate::kernels::matrix::Input;
use crate::plan::Job;
use crate::plan::report::OutputError;
use crate::support::error::Result;
use crate::support::float_mode::with_ieee_floats;
use crate::support::memory::Scratch;

/// The first sample takes one value in this many, in whole rows, and at least one row from each of its places.
const SHARE: usize = 4096;
const MOST_SAMPLED: usize = 1 << 14;
const FIRST_PLACES: usize = 4;
const LEAST_TALLIED: usize = 128;
/// A layer that seems blank or ruined is judged by a second sample of this many rows.
const ROWS_TO_CONFIRM: usize = 32;
/// The rows from which a guided layer's errors are taken.
const CALIBRATED_ROWS: usize = 16;
/// Wider rows are no model's, and would take much memory.
const WIDEST: usize = 1 << 20;

#[derive(Default)]
struct Sampler {
    reader: BandReader,
    floats: Scratch,
    bytes: Scratch,
    room: Scratch,
}

/// A matrix, and how it is to be encoded.
pub(super) struct Subject<'a> {
    pub input: Input<'a>,
    pub encoding: Encoding,
    pub row_amax: Option<&'a [f32]>,
}

/// A job's guide, and the moment by which its result is judged.
pub(super) struct Calibration {
    pub feedback: ErrorFeedback,
    moment: Moment,
}

impl Calibration {
    /// One for each of the job's matrices, or none.
    pub fn of(job: &Job) -> Result<Vec<Self>> {
        let (Some(stats), Encoding { scheme, width, .. }) = (&job.input_stats, job.encoding) else {
            return Ok(Vec::new());
        };
        let guided = |moment| Self { feedback: with_ieee_floats(|| Kernels::best().feedback(&moment, scheme)), moment };
        Ok(stats.moments(width, scheme.rotation > 1)?.into_iter().map(guided).collect())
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
    spread(packing, FIRST_PLACES, (rows * width / SHARE).min(MOST_SAMPLED) / width)
}

/// The rows that [`measure`] will read first, if any, when there is no guide.
pub(super) fn first_rows<'a>(input: Input<'a>, encoding: &Encoding) -> impl Iterator<Item = Input<'a>> {
    let runs = is_sampled(&input, encoding).then(|| first_sample(input.packing));
    runs.into_iter().flatten().map(move |rows| input.rows(rows.start, rows.len()))
}

/// The accuracy that `subject` will have, if it is sampled.
pub(super) fn measure(
    executor: &Executor,
    subject: &Subject,
    calibration: Option<&Calibration>,
) -> Option<(Accuracy, Option<OutputError>)> {
    let Subject { input, encoding, .. } = subject;
    if !is_sampled(input, encoding) {
        return None;
    }
    // A failure here is one that the encoding will meet and report.
    let mut sampler = Sampler::default();
    let mut look = |rows: Range<usize>, feedback: Option<&ErrorFeedback>, visit: Compare| {
        let row_amax = subject.row_amax.map(|amax| &amax[rows.start..]);
        let part = Subject { input: input.rows(rows.start, rows.len()), row_amax, ..*subject };
        with_ieee_floats(|| sampler.compare(executor, &part, feedback, visit)).ok()
    };
    // A guide moves values on purpose, so it is the plain rounding that tells whether an outlier has ruined them.
    let limits = Limits::of(encoding.scheme);
    let plain = plain_accuracy(input.packing, limits, &mut look)?;
    match calibration.and_then(|calibration| calibrated_accuracy(input.packing, limits, calibration, &mut look)) {
        Some((guided, output_error)) if !plain.is_inaccurate => {
            Some((Accuracy { error: guided.whole_error, is_inaccurate: false, ..guided }, Some(output_error)))
        }
        guided => Some((plain, guided.map(|(_, output_error)| output_error))),
    }
}

/// Encodes some rows, with a guide or without.
type Look<'a> = &'a mut dyn FnMut(Range<usize>, Option<&ErrorFeedback>, Compare) -> Option<()>;

fn calibrated_accuracy(
    Packing { rows, width, .. }: Packing,
    limits: Limits,
    calibration: &Calibration,
    look: Look,
) -> Option<(Accuracy, OutputError)> {
    let (Calibration { feedback, moment }, bands) = (calibration, rows.div_ceil(BAND));
    let (mut tally, mut signal, mut noise) = (ErrorHistogram::default(), 0.0, [0.0; 2]);
    // Another band is tried only if one is blank.
    for band in (0..bands).cycle().skip((bands - 1) / 2).take(bands) {
        for (noise, feedback) in noise.iter_mut().zip([None, Some(feedback)]) {
            look(band * BAND..rows.min(band * BAND + CALIBRATED_ROWS), feedback, &mut |source, decoded| {
                for (source, decoded) in source.chunks(width).zip(decoded.chunks(width)) {
                    *noise += moment.output_energy(decoded.iter().zip(source).map(|(decoded, value)| decoded - value));
                    if feedback.is_some() {
                        signal += moment.output_energy(source.iter().copied());
                        tally.add(source, decoded);
                    }
                }
            })?;
        }
        if let Some(accuracy) = tally.accuracy_unless_blank(limits) {
            let [plain, guided] = noise.map(|noise| if signal > 0.0 { (noise / signal).sqrt() as f32 } else { 0.0 });
            return Some((accuracy, OutputError { plain, guided }));
        }
    }
    None
}

fn plain_accuracy(packing @ Packing { width, .. }: Packing, limits: Limits, look: Look) -> Option<Accuracy> {
    // Each place is judged alone, since the norm of the others would hide the loss of a part with tiny values.
    let (mut all, mut is_suspect) = (ErrorHistogram::default(), false);
    // Tallying is the slow part, so each place tallies a different part of a wide row.
    let parts = (width / LEAST_TALLIED).clamp(1, first_sample(packing).count().max(1));
    for (place, rows) in first_sample(packing).enumerate() {
        let mut tally = ErrorHistogram::default();
        look(rows, None, &mut |source, decoded| {
            let len = source.len() / parts;
            tally.add(&source[place % parts * len..][..len], &decoded[place % parts * len..]);
        })?;
        is_suspect |= tally.accuracy_unless_blank(limits).is_some_and(|accuracy| accuracy.is_inaccurate);
        all.merge(&tally);
    }
    if let Some(accuracy) = all.accuracy_unless_blank(limits).filter(|accuracy| !is_suspect && !accuracy.is_inaccurate)
    {
        return Some(accuracy);
    }

    let mut of_rows = Vec::new();
    for rows in spread(packing, ROWS_TO_CONFIRM, ROWS_TO_CONFIRM) {
        look(rows, None, &mut |source, decoded| {
            for (source, decoded) in source.chunks(width).zip(decoded.chunks(width)) {
                let mut tally = ErrorHistogram::default();
                tally.add(source, decoded);
                of_rows.extend(tally.accuracy_unless_blank(limits));
            }
        })?;
    }
    // Real layers have a few dead rows and rows of outliers, so it takes a quarter of the rows to ruin a layer.
    of_rows.sort_by(|a, b| a.is_inaccurate.cmp(&b.is_inaccurate).then(a.error.total_cmp(&b.error)));
    let upper_quartile = of_rows.get(of_rows.len() * 3 / 4).filter(|row| row.is_inaccurate);
    upper_quartile.or(of_rows.get(of_rows.len() / 2)).copied()
}

/// It gets some rows' values, and what they decode to.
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
                    scratch: if feedback.is_some() {
                        self.room.floats(Run::scratch_len(encoding.scheme, width, true))?
                    } else {
                        &mut decoded[..width]
                    },
                    planes: planes.reborrow(),
                })?;
                kernels.decode(encoding, planes.freeze(), decoded);
                kernels.widen(values, source);
                visit(source, decoded);
                Ok(())
            },
        )
    }
}
