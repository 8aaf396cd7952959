//! Measures a layer's error on a few of its rows.
//!
//! The rows are encoded once more on the CPU, before the layer is. Every back end gives the same
//! bytes, so this needs nothing of the output, which may be on a GPU, in a file, or over its source.

use super::executor::Executor;
use crate::cpu::Run;
use crate::cpu::host::BandReader;
use crate::error::Result;
use crate::float_mode::with_ieee_floats;
use crate::format::accuracy::{Accuracy, Tally};
use crate::format::layout::BAND;
use crate::format::{Encoding, Layout, Packing, Planes, Role};
use crate::matrix::Input;
use crate::matrix::storage::{Origin, Source};
use crate::memory::{Device, Scratch};

/// A first look takes one value in this many, in whole rows, and at least one row.
const SHARE: usize = 4096;
const MOST_VALUES: usize = 1 << 14;
/// A second look, at what seems blank or ruined, takes this many rows from up to [`SPOTS`] places.
const ROWS_TO_CONFIRM: usize = 32;
const SPOTS: usize = 4;
/// Wider rows are no model's, and would take much memory.
const WIDEST: usize = 1 << 20;
/// Reading rows back makes a GPU wait. Without a tensor scale no outlier can ruin a whole layer,
/// so there only one step in this many is sampled.
const GPU_STEPS: usize = 16;

#[derive(Default)]
struct Sampler {
    reader: BandReader,
    floats: Scratch,
    bytes: Scratch,
}

/// The accuracy that `input` will have in `encoding`, if it is sampled. `step` is its step's number.
pub(super) fn measure(
    executor: &Executor,
    step: usize,
    input: Input,
    encoding: &Encoding,
    row_amax: Option<&[f32]>,
) -> Option<Accuracy> {
    let Packing { rows, width, .. } = input.packing;
    let on_gpu = input.planes.0.into_iter().filter(|part| part.device() != Device::Cpu);
    let is_cheap = |part: Source| {
        // Any part of a strided tensor on a GPU costs a copy of all of it.
        let is_strided = matches!(part.origin, Origin::Tensor(tensor) if tensor.strides.is_some());
        !is_strided && (encoding.scheme.family.has_tensor_scale() || step.is_multiple_of(GPU_STEPS))
    };
    if encoding.scheme.is_float() || width > WIDEST || !on_gpu.into_iter().all(is_cheap) {
        return None;
    }
    // A failure here is one that the encoding will meet and report.
    let mut sampler = Sampler::default();
    let mut look = |band: usize, count: usize, visit: Compare| {
        let first = band * BAND;
        let (part, row_amax) = (input.rows(first, count.min(rows - first)), row_amax.map(|amax| &amax[first..]));
        with_ieee_floats(|| sampler.compare(executor, part, encoding, row_amax, visit)).ok()
    };
    let (bands, mut tally) = (rows.div_ceil(BAND), Tally::default());
    let count = ((rows * width / SHARE).min(MOST_VALUES) / width).clamp(1, BAND);
    look((bands - 1) / 2, count, &mut |source, decoded| tally.add(source, decoded))?;
    if let Some(accuracy) = tally.accuracy_unless_blank().filter(|accuracy| !accuracy.is_ruined) {
        return Some(accuracy);
    }

    // The median row speaks for the layer, since the outliers may fill a row of their own.
    let (spots, mut of_rows) = ((0..bands).step_by(bands.div_ceil(SPOTS)), Vec::new());
    for band in spots.clone() {
        look(band, ROWS_TO_CONFIRM / spots.len(), &mut |source, decoded| {
            for (source, decoded) in source.chunks(width).zip(decoded.chunks(width)) {
                let mut tally = Tally::default();
                tally.add(source, decoded);
                of_rows.extend(tally.accuracy_unless_blank());
            }
        })?;
    }
    of_rows.sort_by(|a, b| a.error.total_cmp(&b.error));
    of_rows.get(of_rows.len() / 2).copied()
}

/// It gets some rows' values, and what they decode to.
type Compare<'a> = &'a mut dyn FnMut(&[f32], &[f32]);

impl Sampler {
    fn compare(
        &mut self,
        executor: &Executor,
        part: Input,
        encoding: &Encoding,
        row_amax: Option<&[f32]>,
        visit: Compare,
    ) -> Result<()> {
        let (kernels, width) = (executor.host.kernels, encoding.width);
        let mut fetched = Planes::<Option<Vec<u8>>>::default();
        for role in Role::ALL.into_iter().filter(|&role| part.planes[role].device() != Device::Cpu) {
            fetched[role] = Some(executor.read(part.planes[role])?);
        }
        let planes = Planes::from_fn(|role| fetched[role].as_deref().map_or(part.planes[role], Source::of_bytes));
        self.reader.for_each_chunk(kernels, &Input { planes, ..part }, 1, |first, values| {
            let rows = values.len() / width;
            let lens = Packing { scheme: encoding.scheme, layout: Layout::PLAIN, rows, width }.lens();
            let mut planes = lens.carve(self.bytes.bytes(lens.total())?);
            let (source, decoded) = self.floats.floats(2 * values.len())?.split_at_mut(values.len());
            let row_amax = row_amax.map(|amax| &amax[first..][..rows]);
            kernels.encode(Run {
                encoding,
                values,
                row_amax,
                rotated: &mut decoded[..width],
                planes: planes.reborrow(),
            })?;
            kernels.decode(encoding, planes.freeze(), decoded);
            kernels.widen(values, source);
            visit(source, decoded);
            Ok(())
        })
    }
}
