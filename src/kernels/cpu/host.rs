//! Spreads bands over threads, walks each in chunks that stay in the cache, and calls the kernels.

use std::mem::take;
use std::sync::Mutex;

use crate::format::layout::BAND;
use crate::format::{Element, Encoding, ErrorFeedback, Packing, Placement, Planes, Role, magnitude};
use crate::kernels::cpu::{Floats, Kernels, Run, calibrated};
use crate::kernels::matrix::low_rank::LowRank;
use crate::kernels::matrix::storage::Origin;
use crate::kernels::matrix::workers::{self, Tick};
use crate::kernels::matrix::{Input, Output, Task};
use crate::support::error::{Result, bail};
use crate::support::float_mode::with_ieee_floats;
use crate::support::lock::lock;
use crate::support::memory::{Scratch, zeroed};

/// The number of values in a band, which is one thread's unit of work.
pub(crate) const BAND_ELEMENTS: usize = 1 << 20;
/// The values in a chunk: as F32, half of a small L2 cache.
const CHUNK_ELEMENTS: usize = 1 << 16;
/// The scratch memory of all threads together stays below this.
const SCRATCH_LIMIT: usize = 384 << 20;

#[derive(Clone, Copy)]
pub(crate) struct Host {
    pub kernels: Kernels,
    pub threads: usize,
}

/// One thread's buffers for reading.
#[derive(Default)]
pub(crate) struct BandReader {
    stored: Scratch,
    scales: Scratch,
    values: Scratch,
}

/// One thread's buffers for converting.
#[derive(Default)]
struct Converter {
    reader: BandReader,
    scales: Scratch,
    unpacked: Scratch,
    scratch: Scratch,
    staged: Scratch,
}

/// The sum of the squares, and the largest magnitude, in each column of a matrix.
pub(crate) struct Columns<Sum> {
    pub squares: Vec<Sum>,
    pub amax: Vec<f32>,
}

/// The converters that no thread is using.
#[derive(Default)]
pub(crate) struct Converters(Mutex<Vec<Converter>>);

impl Host {
    /// Allocates all the scratch memory that encoding `input`, which is floats in memory,
    /// as `target` will need.
    pub fn reserve(&self, converters: &Converters, input: &Input, target: &Packing, is_calibrated: bool) -> Result<()> {
        let band_rows = input.band_rows(BAND_ELEMENTS).min(target.rows);
        let mut converters = lock(&converters.0);
        let together = rows_together(target, is_calibrated);
        let threads = self.threads_for(input, together)?.max(converters.len());
        converters.resize_with(threads, Converter::default);
        for converter in converters.iter_mut() {
            // Even an empty buffer allocates on its first use.
            converter.reader.scales.bytes(0)?;
            if !input.is_plain() {
                converter.reader.values.floats(chunk_rows(input, together) * target.width)?;
            }
            converter.scales.bytes(scale_lens(&target.with_rows(band_rows)).total())?;
            converter.scratch.floats(Run::scratch_len(target.scheme, target.width, is_calibrated))?;
            if target.layout.placement == Placement::Inline {
                converter.unpacked.bytes(chunk_rows(input, together) * target.row_bytes())?;
            }
        }
        Ok(())
    }

    /// The amax of each input or, with `per_row`, of each of their rows.
    pub fn amax(&self, inputs: &[Input], per_row: bool, tick: Tick) -> Result<Vec<f32>> {
        let mut rows = zeroed::<f32>(inputs.iter().map(|input| input.packing.rows).sum())?;
        let mut unclaimed = rows.as_mut_slice();
        let bands = inputs.iter().flat_map(|input| input.bands(input.band_rows(BAND_ELEMENTS)));
        let tasks =
            bands.map(|band| (band, unclaimed.split_off_mut(..band.packing.rows).unwrap_or_default())).collect();
        workers::for_each(self.threads_for(&inputs[0], 1)?, tasks, tick, |reader: &mut BandReader, (band, amax)| {
            reader.for_each_chunk(self.kernels, &band, 1, |first, values| {
                let run = if per_row { band.packing.width } else { values.len() };
                for (amax, values) in amax[first..].iter_mut().zip(values.chunks(run)) {
                    *amax = self.kernels.amax(values);
                }
                Ok(())
            })?;
            Ok(0)
        })?;
        Ok(if per_row { rows } else { rows.chunks(inputs[0].packing.rows).map(magnitude::amax).collect() })
    }

    /// Measures each column of `input`. The bands are added up in order, so the threads do not affect the result.
    pub fn columns(&self, input: &Input, tick: Tick) -> Result<Columns<f64>> {
        let (width, threads) = (input.packing.width, self.threads_for(input, 1)?);
        let bands: Vec<_> = input.bands(input.band_rows(BAND_ELEMENTS)).collect();
        let blank = |_| Ok(Columns::<f32> { squares: zeroed(width)?, amax: zeroed(width)? });
        let mut of_bands = bands.iter().map(blank).collect::<Result<Vec<_>>>()?;
        let tasks = bands.into_iter().zip(&mut of_bands).collect();
        workers::for_each(threads, tasks, tick, |(reader, row): &mut (BandReader, Scratch), (band, columns)| {
            let row = row.floats(width)?;
            reader.for_each_chunk(self.kernels, &band, 1, |_, values| {
                for stored in values.chunks(width) {
                    self.kernels.widen(stored, row);
                    self.kernels.vectorized(
                        #[inline(always)]
                        || {
                            for ((sum, amax), value) in columns.squares.iter_mut().zip(&mut columns.amax).zip(&*row) {
                                (*sum, *amax) = (*sum + value * value, amax.max(value.abs()));
                            }
                        },
                    );
                }
                Ok(())
            })?;
            Ok(0)
        })?;
        let mut all = Columns { squares: vec![0.0; width], amax: vec![0.0_f32; width] };
        with_ieee_floats(|| {
            for band in &of_bands {
                all.squares.iter_mut().zip(&band.squares).for_each(|(sum, &more)| *sum += f64::from(more));
                all.amax.iter_mut().zip(&band.amax).for_each(|(amax, &other)| *amax = amax.max(other));
            }
        });
        Ok(all)
    }

    pub fn encode(&self, converters: &Converters, tasks: &mut [Task], tick: Tick) -> Result<()> {
        let Task { input, output } = &tasks[0];
        let threads = self.threads_for(
            input,
            rows_together(&output.packing, output.feedback.is_some_and(ErrorFeedback::carries_errors)),
        )?;
        let bands = tasks.iter_mut().flat_map(|task| task.bands(BAND_ELEMENTS)).collect();
        workers::for_each(threads, bands, tick, |(): &mut (), band: Task| {
            let mut converter = lock(&converters.0).pop().unwrap_or_default();
            converter.convert(self.kernels, &band.input, band.output)?;
            lock(&converters.0).push(converter);
            Ok(band.input.byte_len())
        })
    }

    /// Returns the thread count, reduced for very wide rows to limit total scratch memory. `together` is the number of
    /// rows that must be held at once.
    pub fn threads_for(&self, input: &Input, together: usize) -> Result<usize> {
        let width = input.packing.width;
        let chunk = chunk_rows(input, together).min(input.packing.rows) * width;
        // Three buffers of a chunk in F32, a band's scales at a quarter of a byte for each value, and staged output.
        let scratch = 12 * chunk + BAND * width / 4 + BAND_ELEMENTS;
        // The memory limit applies only to files. A tensor that is already in memory falls back to one thread.
        if scratch > SCRATCH_LIMIT && matches!(input.planes[Role::Codes].origin, Origin::File(_)) {
            bail!(
                Unsupported,
                "rows of {width} values are too wide to convert within the memory limit. Exclude this layer"
            );
        }
        Ok(self.threads.min(SCRATCH_LIMIT / scratch).max(1))
    }
}

fn rows_together(packing: &Packing, is_calibrated: bool) -> usize {
    packing.scheme.family.codec().rows_together().max(if is_calibrated { calibrated::ROWS } else { 1 })
}

/// The rows in a chunk of `input`, for a visitor that needs `together` of them at once.
fn chunk_rows(input: &Input, together: usize) -> usize {
    let for_products = if input.has_low_rank() { LowRank::ROWS_TOGETHER } else { 1 };
    match together.max(rows_together(&input.packing, false)).max(for_products) {
        1 => (CHUNK_ELEMENTS / input.packing.width).max(1),
        rows => rows,
    }
}

/// Returns the size of a band's scales in the plain layout. Unlike codes, scales are buffered for the whole band.
fn scale_lens(band: &Packing) -> Planes<usize> {
    band.unplaced().lens().with(Role::Codes, 0)
}

impl BandReader {
    /// Calls `visit` for each chunk of whole rows in the band, with the index of the chunk's first row.
    pub fn for_each_chunk(
        &mut self,
        kernels: Kernels,
        band: &Input,
        together: usize,
        mut visit: impl FnMut(usize, Floats) -> Result<()>,
    ) -> Result<()> {
        let packing = band.packing;
        let lens = scale_lens(&packing);
        let mut scales = lens.carve(self.scales.bytes(lens.total())?);
        for role in Role::ALL.into_iter().filter(|&role| lens[role] > 0) {
            packing.gather(role, band.planes[role].read(&mut self.stored)?, &mut scales[role][..]);
        }
        let scales = scales.freeze();
        let encoding = Encoding { tensor_scale: band.tensor_scale, ..Encoding::of(&packing) };
        let (step, row_bytes) = (chunk_rows(band, together), packing.row_bytes());
        for first in (0..packing.rows).step_by(step) {
            let rows = step.min(packing.rows - first);
            let bytes = band.planes[Role::Codes].slice(first * row_bytes, rows * row_bytes).read(&mut self.stored)?;
            if band.is_plain() {
                visit(first, Floats { element: packing.scheme.element, bytes })?;
                continue;
            }
            let values = self.values.floats(rows * packing.width)?;
            let spans = packing.unplaced().spans(first, rows).with(Role::Codes, 0..0);
            let planes = Planes::from_fn(|role| &scales[role][spans[role].clone()]);
            let (element, is_float) = (packing.scheme.element, packing.scheme.is_float());
            if !is_float || band.column_scales.is_none() {
                kernels.decode(&encoding, planes.with(Role::Codes, bytes), values);
            }
            if let Some(added) = band.added {
                added.skip_rows(first).add_to(values, 1.0);
            }
            if let Some(factors) = band.column_scales {
                for (row, bytes) in values.chunks_exact_mut(packing.width).zip(bytes.chunks(row_bytes)) {
                    // Floats are widened a row at a time, so that the row is still in the cache for its factors.
                    if is_float {
                        kernels.widen(Floats { element, bytes }, row);
                    }
                    kernels.vectorized(
                        #[inline(always)]
                        || row.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor),
                    );
                }
            }
            if let Some(subtracted) = band.subtracted {
                subtracted.skip_rows(first).add_to(values, -1.0);
            }
            visit(first, Floats { element: Element::F32, bytes: bytemuck::cast_slice(values) })?;
        }
        Ok(())
    }
}

impl Converter {
    fn convert(&mut self, kernels: Kernels, input: &Input, output: Output) -> Result<()> {
        let Output { packing, encoding, planes: mut sinks, row_amax, feedback } = output;
        let (lens, is_calibrated) = (scale_lens(&packing), feedback.is_some_and(ErrorFeedback::carries_errors));
        let mut scales = lens.carve(self.scales.bytes(lens.total())?);
        let scratch = self.scratch.floats(Run::scratch_len(packing.scheme, packing.width, is_calibrated))?;
        // A chunk's codes are written straight to their destination while they are still in the cache.
        self.reader.for_each_chunk(kernels, input, rows_together(&packing, is_calibrated), |first, values| {
            let rows = values.len() / packing.width;
            let mut encode = |codes: &mut [u8]| {
                let (spans, mut all) =
                    (packing.unplaced().spans(first, rows).with(Role::Codes, 0..0), scales.reborrow());
                let planes = Planes::from_fn(|role| &mut take(&mut all[role])[spans[role].clone()]);
                let row_amax = row_amax.map(|amax| &amax[first..][..rows]);
                kernels.encode(Run {
                    encoding: &encoding,
                    values,
                    row_amax,
                    feedback,
                    scratch,
                    planes: planes.with(Role::Codes, codes),
                })
            };
            if packing.layout.placement != Placement::Inline {
                let codes = sinks[Role::Codes].take(rows * packing.row_bytes());
                return codes.fill(&mut self.staged, |stored| Ok(encode(stored)?));
            }
            let unpacked = self.unpacked.bytes(packing.scheme.element.bytes(values.len()))?;
            encode(unpacked)?;
            sinks[Role::Codes].take(rows * packing.row_bytes()).fill(&mut self.staged, |stored| {
                packing.interleave(unpacked, &scales[Role::BlockScale][first * packing.blocks_per_row()..], stored);
                Ok(())
            })
        })?;
        while sinks[Role::Codes].len() > 0 {
            sinks[Role::Codes].take(CHUNK_ELEMENTS).fill(&mut self.staged, |padding| {
                padding.fill(0);
                Ok(())
            })?;
        }
        for (role, sink) in Role::ALL.into_iter().zip(sinks.0).filter(|(_, sink)| sink.len() > 0) {
            sink.fill(&mut self.staged, |stored| {
                packing.place(role, scales[role], stored);
                Ok(())
            })?;
        }
        Ok(())
    }
}
