//! Reads a file's weights as F32, a band at a time, on all cores.

use super::super::checkpoint::Checkpoint;
use crate::format::layout::BAND;
use crate::format::{Element, Layout, Packing, Scheme};
use crate::kernels::cpu::Kernels;
use crate::kernels::cpu::host::{BandReader, Host};
use crate::kernels::matrix::Input;
use crate::kernels::matrix::workers::{self, Tick};
use crate::model::dialect::{Readable, State};
use crate::options::Options;
use crate::plan::{Parts, Step};
use crate::run::operand::{Factors, Operand};
use crate::support::error::Result;
use crate::support::memory::Scratch;
use crate::table::TensorInfo;

/// Returns how to decode a tensor, or `None` if it is empty or its layout is unsupported.
pub(super) fn readable(info: &TensorInfo, state: &State) -> Option<Readable> {
    match state {
        _ if info.elements() == 0 => None,
        State::Plain => Some(Readable::plain(info, Element::of_float(info.dtype())?)),
        State::Quantized(layer) => Some(layer.readable.clone()),
        State::Foreign(_) | State::Unexplained(_) => None,
    }
}

/// A weight whose small scales have been read.
pub(super) struct Opened<'a> {
    parts: Parts,
    operands: Vec<Operand<'a>>,
    factors: Factors,
}

impl<'a> Opened<'a> {
    pub fn new(file: &'a Checkpoint, key: &str, readable: &Readable) -> Result<Self> {
        let mut step = Step::named(key);
        let parts = step.read_weight(&file.table, key, readable)?;
        let operands = file.operands(&step.inputs)?;
        let factors = Factors::read(&parts, &operands, |source| source.to_vec())?;
        Ok(Self { parts, operands, factors })
    }

    /// A matrix of plain floats.
    pub fn of_floats(operand: Operand<'a>, [rows, width]: [usize; 2]) -> Result<Self> {
        let scheme = Scheme::plain(operand.float.unwrap_or(Element::F32));
        let parts = Parts {
            packing: Packing { scheme, layout: Layout::PLAIN, rows, width },
            experts: 1,
            codes: 0,
            side_planes: Vec::new(),
            branch: None,
            column_scales: Vec::new(),
            reciprocal: false,
        };
        let operands = vec![operand];
        Ok(Self { factors: Factors::read(&parts, &operands, |source| source.to_vec())?, parts, operands })
    }

    /// Returns the first `rows` rows of each expert, split into bands.
    pub fn bands(&self, rows: usize) -> impl Iterator<Item = Input<'_>> {
        self.factors.matrices(&self.parts, &self.operands).into_iter().flat_map(move |matrix| bands_of(matrix, rows))
    }

    /// Like [`Self::bands`], for one expert.
    pub fn expert_bands(&self, expert: usize, rows: usize) -> impl Iterator<Item = Input<'_>> {
        bands_of(self.factors.matrices(&self.parts, &self.operands)[expert], rows)
    }
}

fn bands_of(matrix: Input<'_>, rows: usize) -> impl Iterator<Item = Input<'_>> {
    Input { packing: matrix.packing.with_rows(rows), ..matrix }.bands(matrix.band_rows(1 << 18))
}

/// Decodes each group of equally shaped bands and passes the values to `visit`. Only the first band of a group counts
/// towards progress.
pub(super) fn for_each<const SIDES: usize>(
    groups: Vec<[Input; SIDES]>,
    tick: Tick,
    visit: impl Fn([&[f32]; SIDES]) + Sync,
) -> Result<()> {
    let host = Host { kernels: Kernels::best(), threads: Options::default().thread_count() };
    let threads = groups.first().map_or(Ok(1), |bands| host.threads_for(&bands[0], BAND))?;
    workers::for_each(threads, groups, tick, |(reader, buffers): &mut (BandReader, Vec<Scratch>), bands| {
        buffers.resize_with(SIDES, Scratch::default);
        let mut sides: [&[f32]; SIDES] = [&[]; SIDES];
        for ((side, band), buffer) in sides.iter_mut().zip(&bands).zip(buffers) {
            *side = values(host.kernels, reader, band, buffer)?;
        }
        visit(sides);
        Ok(bands[0].byte_len())
    })
}

/// A whole band as F32.
fn values<'s>(kernels: Kernels, reader: &mut BandReader, band: &Input, scratch: &'s mut Scratch) -> Result<&'s [f32]> {
    let width = band.packing.width;
    let values = scratch.floats(band.packing.rows * width)?;
    reader.for_each_chunk(kernels, band, 1, |first, chunk| {
        kernels.widen(chunk, &mut values[first * width..][..chunk.len()]);
        Ok(())
    })?;
    Ok(values)
}
