//! The CPU back end: walks each band in chunks that stay in the cache, and calls the kernels.

use std::sync::Mutex;

use crate::cpu::{Floats, Kernels};
use crate::error::{Result, bail};
use crate::format::layout::BAND;
use crate::format::{Element, Encoding, Nibbles, Packing, Placement, Scaling, TILE};
use crate::lock::lock;
use crate::matrix::storage::Origin;
use crate::matrix::workers::{self, Tick};
use crate::matrix::{Input, Output, Task};
use crate::memory::{Scratch, zeroed};

/// The values in a band, which is what a thread takes at a time.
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
    rotated: Scratch,
    staged: Scratch,
}

/// The converters that no thread is using.
#[derive(Default)]
pub(crate) struct Converters(Mutex<Vec<Converter>>);

impl Host {
    /// Allocates all the scratch memory that encoding `input`, which is plain floats in memory,
    /// as `target` will need.
    pub fn reserve(&self, converters: &Converters, input: &Input, target: &Packing) -> Result<()> {
        let band_rows = input.band_rows(BAND_ELEMENTS).min(target.rows);
        let mut converters = lock(&converters.0);
        let threads = self.threads_for(input, target.scheme.scaling == Scaling::Tile)?.max(converters.len());
        converters.resize_with(threads, Converter::default);
        for converter in converters.iter_mut() {
            converter.reader.scales.bytes(0)?;
            converter.scales.bytes(target.plain_scales_len(band_rows))?;
            converter.rotated.floats(if target.scheme.rotation > 1 { target.width } else { 0 })?;
            if target.layout.placement == Placement::Inline {
                converter.unpacked.bytes(chunk_rows(input, false) * target.row_bytes())?;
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
        workers::for_each(
            self.threads_for(&inputs[0], false)?,
            tasks,
            tick,
            |reader: &mut BandReader, (band, amax)| {
                reader.for_each_chunk(self.kernels, &band, false, |first, values| {
                    let run = if per_row { band.packing.width } else { values.len() };
                    for (amax, values) in amax[first..].iter_mut().zip(values.chunks(run)) {
                        *amax = self.kernels.amax(values);
                    }
                    Ok(())
                })?;
                Ok(0)
            },
        )?;
        Ok(if per_row {
            rows
        } else {
            rows.chunks(inputs[0].packing.rows).map(crate::format::reference::amax).collect()
        })
    }

    pub fn encode(&self, converters: &Converters, tasks: &mut [Task], tick: Tick) -> Result<()> {
        let threads = self.threads_for(&tasks[0].input, tasks[0].output.packing.scheme.scaling == Scaling::Tile)?;
        let bands = tasks.iter_mut().flat_map(|task| task.bands(BAND_ELEMENTS)).collect();
        workers::for_each(threads, bands, tick, |(): &mut (), band: Task| {
            let mut converter = lock(&converters.0).pop().unwrap_or_default();
            converter.convert(self.kernels, &band.input, band.output)?;
            lock(&converters.0).push(converter);
            Ok(band.input.byte_len())
        })
    }

    /// Fewer threads work on rows so wide that their scratch memory would add up.
    pub fn threads_for(&self, input: &Input, whole_tiles: bool) -> Result<usize> {
        let width = input.packing.width;
        let chunk = chunk_rows(input, whole_tiles).min(input.packing.rows) * width;
        let scratch = 12 * chunk + BAND * width / 4 + BAND_ELEMENTS;
        // Only a file promises bounded memory. A tensor that is in memory already gets one thread.
        if scratch > SCRATCH_LIMIT && matches!(input.codes.origin, Origin::File(_)) {
            bail!(Unsupported, "its rows of {width} values are too wide to convert in bounded memory; exclude it");
        }
        Ok(self.threads.min(SCRATCH_LIMIT / scratch).max(1))
    }
}

fn chunk_rows(input: &Input, whole_tiles: bool) -> usize {
    let whole_tiles = whole_tiles || input.packing.scheme.scaling == Scaling::Tile;
    if whole_tiles { TILE } else { (CHUNK_ELEMENTS / input.packing.width).max(1) }
}

impl BandReader {
    /// Gives `visit` the band's values, some whole rows at a time, with the first row's index.
    pub fn for_each_chunk(
        &mut self,
        kernels: Kernels,
        band: &Input,
        whole_tiles: bool,
        mut visit: impl FnMut(usize, Floats) -> Result<()>,
    ) -> Result<()> {
        let packing = band.packing;
        let scales = self.scales.bytes(packing.plain_scales_len(packing.rows))?;
        packing.gather_scales(band.scales.read(&mut self.stored)?, scales);
        let encoding = Encoding {
            even_high: packing.layout.nibbles == Nibbles::EvenHigh,
            tensor_scale: band.tensor_scale,
            ..Encoding::new(packing.scheme, packing.width)
        };
        let step = chunk_rows(band, whole_tiles);
        for first in (0..packing.rows).step_by(step) {
            let rows = step.min(packing.rows - first);
            let stored = band.codes.slice(first * packing.row_bytes(), rows * packing.row_bytes());
            let bytes = stored.read(&mut self.stored)?;
            if band.is_plain() {
                visit(first, Floats { element: packing.scheme.element, bytes })?;
                continue;
            }
            let values = self.values.floats(rows * packing.width)?;
            kernels.decode(&encoding, bytes, &scales[packing.plain_scales_len(first)..], values);
            if let Some(factors) = band.column_scales {
                for row in values.chunks_exact_mut(packing.width) {
                    row.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
                }
            }
            visit(first, Floats { element: Element::F32, bytes: bytemuck::cast_slice(values) })?;
        }
        Ok(())
    }
}

impl Converter {
    fn convert(&mut self, kernels: Kernels, input: &Input, output: Output) -> Result<()> {
        let Output { packing, encoding, mut codes, row_amax, .. } = output;
        let scales = self.scales.bytes(packing.plain_scales_len(packing.rows))?;
        let rotated = self.rotated.floats(if packing.scheme.rotation > 1 { packing.width } else { 0 })?;
        self.reader.for_each_chunk(kernels, input, packing.scheme.scaling == Scaling::Tile, |first, values| {
            let end = first + values.len() / packing.width;
            let scales = &mut scales[packing.plain_scales_len(first)..packing.plain_scales_len(end)];
            let row_amax = row_amax.map(|amax| &amax[first..end]);
            codes.take((end - first) * packing.row_bytes()).fill(&mut self.staged, |stored| {
                if packing.layout.placement != Placement::Inline {
                    return Ok(kernels.encode(&encoding, values, row_amax, rotated, stored, scales)?);
                }
                let unpacked = self.unpacked.bytes(packing.scheme.element.bytes(values.len()))?;
                kernels.encode(&encoding, values, row_amax, rotated, unpacked, scales)?;
                packing.interleave(unpacked, scales, stored);
                Ok(())
            })
        })?;
        while codes.len() > 0 {
            codes.take(CHUNK_ELEMENTS).fill(&mut self.staged, |padding| {
                padding.fill(0);
                Ok(())
            })?;
        }
        output.scales.fill(&mut self.staged, |stored| {
            packing.place_scales(scales, stored);
            Ok(())
        })
    }
}
