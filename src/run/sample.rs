//! Measures a layer's error on a few of its rows.
//!
//! The rows are encoded once more on the CPU, before the layer is. Every back end gives the same
//! bytes, so this needs nothing of the output, which may be on a GPU, in a file, or over its source.

use super::executor::Executor;
use crate::format::accuracy::{Accuracy, Limits, Tally};
use crate::format::layout::BAND;
use crate::format::{Encoding, Guide, Layout, Moment, Packing};
use crate::kernels::cpu::host::BandReader;
use crate::kernels::cpu::{Kernels, Run};
use crate::kernels::matrix::Input;
use crate::kernels::matrix::storage::Source;
use crate::plan::Job;
use crate::plan::report::OutputError;
use crate::support::error::Result;
use crate::support::float_mode::with_ieee_floats;
use crate::support::memory::{Device, Scratch};

/// A first look takes one value in this many, in whole rows, and at least one row.
const SHARE: usize = 4096;
const MOST_SAMPLED: usize = 1 << 14;
/// A second look, at what seems blank or ruined, takes this many rows from up to [`SPOTS`] places.
const ROWS_TO_CONFIRM: usize = 32;
const SPOTS: usize = 4;
/// The rows from which a guided layer's errors are taken.
const GUIDED_ROWS: usize = 16;
/// Wider rows are no model's, and would take much memory.
const WIDEST: usize = 1 << 20;
/// Reading rows back makes a GPU wait. Only a tensor scale or ggml's F16 scales are likely to ruin a whole layer,
/// so in other formats only one step in this many is sampled.
const GPU_STEPS: usize = 16;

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
pub(super) struct Guidance {
    pub guide: Guide,
    moment: Moment,
}

impl Guidance {
    /// One for each of the job's matrices, or none.
    pub fn of(job: &Job) -> Result<Vec<Self>> {
        let (Some(stats), Encoding { scheme, width, .. }) = (&job.input_stats, job.encoding) else {
            return Ok(Vec::new());
        };
        let guided = |moment| Self { guide: with_ieee_floats(|| Kernels::best().guide(&moment, scheme)), moment };
        Ok(stats.moments(width, scheme.rotation > 1)?.into_iter().map(guided).collect())
    }
}

fn is_sampled(step: usize, input: &Input, encoding: &Encoding, is_guided: bool) -> bool {
    let mut on_gpu = input.planes.0.into_iter().filter(|part| part.device() != Device::Cpu);
    // Any part of a strided tensor on a GPU costs a copy of all of it.
    let can_be_ruined = encoding.scheme.family.codec().can_ruin_a_layer();
    let is_cheap = |part: Source| part.gpu_range().is_some() && (can_be_ruined || step.is_multiple_of(GPU_STEPS));
    !encoding.scheme.is_float() && input.packing.width <= WIDEST && (is_guided || on_gpu.all(is_cheap))
}

/// The band of a first look, and how many of its rows.
fn first_look(Packing { rows, width, .. }: Packing) -> (usize, usize) {
    ((rows.div_ceil(BAND) - 1) / 2, ((rows * width / SHARE).min(MOST_SAMPLED) / width).clamp(1, BAND))
}

fn rows_of<'a>(input: &Input<'a>, band: usize, count: usize) -> Input<'a> {
    input.rows(band * BAND, count.min(input.packing.rows - band * BAND))
}

/// The rows that [`measure`] will read first, if any, when there is no guide.
pub(super) fn first_rows<'a>(step: usize, input: &Input<'a>, encoding: &Encoding) -> Option<Input<'a>> {
    let (band, count) = first_look(input.packing);
    is_sampled(step, input, encoding, false).then(|| rows_of(input, band, count))
}

/// The accuracy that `subject` will have, if it is sampled. `step` is its step's number.
pub(super) fn measure(
    executor: &Executor,
    step: usize,
    subject: &Subject,
    guidance: Option<&Guidance>,
) -> Option<(Accuracy, Option<OutputError>)> {
    let Subject { input, encoding, .. } = subject;
    if !is_sampled(step, input, encoding, guidance.is_some()) {
        return None;
    }
    // A failure here is one that the encoding will meet and report.
    let mut sampler = Sampler::default();
    let mut look = |band: usize, count: usize, guide: Option<&Guide>, visit: Compare| {
        let row_amax = subject.row_amax.map(|amax| &amax[band * BAND..]);
        let part = Subject { input: rows_of(input, band, count), row_amax, ..*subject };
        with_ieee_floats(|| sampler.compare(executor, &part, guide, visit)).ok()
    };
    // A guide moves values on purpose, so it is the plain rounding that tells whether an outlier has ruined them.
    let limits = Limits::of(encoding.scheme);
    let plain = plain_accuracy(input.packing, limits, &mut look)?;
    match guidance.and_then(|guidance| guided_accuracy(input.packing, limits, guidance, &mut look)) {
        Some((guided, output_error)) if !plain.is_ruined => {
            Some((Accuracy { error: guided.whole_error, is_ruined: false, ..guided }, Some(output_error)))
        }
        guided => Some((plain, guided.map(|(_, output_error)| output_error))),
    }
}

/// Encodes some rows from the start of a band, with a guide or without.
type Look<'a> = &'a mut dyn FnMut(usize, usize, Option<&Guide>, Compare) -> Option<()>;

fn guided_accuracy(
    Packing { rows, width, .. }: Packing,
    limits: Limits,
    guidance: &Guidance,
    look: Look,
) -> Option<(Accuracy, OutputError)> {
    let (Guidance { guide, moment }, bands) = (guidance, rows.div_ceil(BAND));
    let (mut tally, mut signal, mut noise) = (Tally::default(), 0.0, [0.0; 2]);
    // Another band is tried only if one is blank.
    for band in (0..bands).cycle().skip((bands - 1) / 2).take(bands) {
        for (noise, guide) in noise.iter_mut().zip([None, Some(guide)]) {
            look(band, GUIDED_ROWS, guide, &mut |source, decoded| {
                for (source, decoded) in source.chunks(width).zip(decoded.chunks(width)) {
                    *noise += moment.output_energy(decoded.iter().zip(source).map(|(decoded, value)| decoded - value));
                    if guide.is_some() {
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

fn plain_accuracy(packing @ Packing { rows, width, .. }: Packing, limits: Limits, look: Look) -> Option<Accuracy> {
    let (bands, mut tally) = (rows.div_ceil(BAND), Tally::default());
    let (band, count) = first_look(packing);
    look(band, count, None, &mut |source, decoded| tally.add(source, decoded))?;
    if let Some(accuracy) = tally.accuracy_unless_blank(limits).filter(|accuracy| !accuracy.is_ruined) {
        return Some(accuracy);
    }

    // The median row speaks for the layer, since the outliers may fill a row of their own.
    let (spots, mut of_rows) = ((0..bands).step_by(bands.div_ceil(SPOTS)), Vec::new());
    for band in spots.clone() {
        look(band, ROWS_TO_CONFIRM / spots.len(), None, &mut |source, decoded| {
            for (source, decoded) in source.chunks(width).zip(decoded.chunks(width)) {
                let mut tally = Tally::default();
                tally.add(source, decoded);
                of_rows.extend(tally.accuracy_unless_blank(limits));
            }
        })?;
    }
    of_rows.sort_by(|a, b| a.error.total_cmp(&b.error));
    of_rows.get(of_rows.len() / 2).copied()
}

/// It gets some rows' values, and what they decode to.
type Compare<'a> = &'a mut dyn FnMut(&[f32], &[f32]);

impl Sampler {
    fn compare(&mut self, executor: &Executor, subject: &Subject, guide: Option<&Guide>, visit: Compare) -> Result<()> {
        let Subject { input: part, ref encoding, row_amax } = *subject;
        let (kernels, width) = (executor.host.kernels, encoding.width);
        let fetched = executor.fetch(&part)?;
        self.reader.for_each_chunk(
            kernels,
            &fetched.input(),
            if guide.is_some() { GUIDED_ROWS } else { 1 },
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
                    guide,
                    room: if guide.is_some() {
                        self.room.floats(Run::room_for(encoding.scheme, width, true))?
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
