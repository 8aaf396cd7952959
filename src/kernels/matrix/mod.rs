//! Types that both back ends share: input and output matrices, and their bands of rows.

pub(crate) mod low_rank;
pub(crate) mod storage;
pub(crate) mod transpose;
pub(crate) mod workers;

use crate::format::layout::BAND;
use crate::format::{Encoding, ErrorFeedback, Packing, Planes, Role};
use crate::support::memory::Device;
use low_rank::LowRank;
use storage::{Sink, Source};

/// A stored matrix, of floats or quantized. Its values are `(decoded + added) * column_scales - subtracted`.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    pub packing: Packing,
    pub planes: Planes<Source<'a>>,
    pub tensor_scale: f32,
    /// Factors to fold into each column.
    pub column_scales: Option<&'a [f32]>,
    /// The branches of an SVDQuant source and of an SVDQuant target. No GPU kernel reads or writes that format.
    pub added: Option<LowRank<'a>>,
    pub subtracted: Option<LowRank<'a>>,
}

impl<'a> Input<'a> {
    pub fn new(packing: Packing, planes: Planes<Source<'a>>) -> Self {
        Self { packing, planes, tensor_scale: 1.0, column_scales: None, added: None, subtracted: None }
    }

    /// Whether the stored bytes are the values, with nothing to decode.
    pub fn is_plain(&self) -> bool {
        self.packing.scheme.is_float() && self.column_scales.is_none() && !self.has_low_rank()
    }

    pub fn has_low_rank(&self) -> bool {
        self.added.or(self.subtracted).is_some()
    }

    pub fn is_on_gpu(&self) -> bool {
        self.planes.0.iter().any(|plane| plane.device() != Device::Cpu)
    }

    /// Returns the size of the codes, which is the unit of progress reports.
    pub fn byte_len(&self) -> usize {
        self.packing.rows * self.packing.row_bytes()
    }

    /// Rows per band, for bands of about `elements` values.
    pub fn band_rows(&self, elements: usize) -> usize {
        (elements / self.packing.width / BAND).max(1) * BAND
    }

    /// Cuts the matrix at every `rows` rows, a multiple of [`BAND`].
    pub fn bands(self, rows: usize) -> impl Iterator<Item = Self> {
        (0..self.packing.rows).step_by(rows).map(move |first| self.rows(first, rows.min(self.packing.rows - first)))
    }

    /// `count` rows from `first`, which is a multiple of [`BAND`] unless the matrix is of floats.
    pub fn rows(self, first: usize, count: usize) -> Self {
        let spans = self.packing.spans(first, count);
        let planes = Planes::from_fn(|role| self.planes[role].slice(spans[role].start, spans[role].len()));
        let [added, subtracted] = [self.added, self.subtracted].map(|term| term.map(|term| term.skip_rows(first)));
        Self { packing: self.packing.with_rows(count), planes, added, subtracted, ..self }
    }
}

/// The destination of an encoded matrix.
pub(crate) struct Output<'a> {
    pub packing: Packing,
    pub encoding: Encoding,
    /// The planes that are split into bands.
    pub planes: Planes<Sink<'a>>,
    /// Each row's amax, when it was found beforehand.
    pub row_amax: Option<&'a [f32]>,
    pub feedback: Option<&'a ErrorFeedback>,
}

/// A matrix, or a band of one, to convert.
pub(crate) struct Task<'a> {
    pub input: Input<'a>,
    pub output: Output<'a>,
}

impl Task<'_> {
    /// Cuts the task into bands of about `elements` values.
    pub fn bands(&mut self, elements: usize) -> impl Iterator<Item = Task<'_>> {
        let Output { packing, encoding, mut row_amax, feedback, .. } = self.output;
        let mut planes = Planes(self.output.planes.0.each_mut().map(Sink::reborrow));
        self.input.bands(self.input.band_rows(elements)).map(move |input| {
            let packing = packing.with_rows(input.packing.rows);
            let row_amax = row_amax.as_mut().and_then(|amax| amax.split_off(..packing.rows));
            Task {
                input,
                output: Output { packing, encoding, planes: take_matrix(&mut planes, &packing), row_amax, feedback },
            }
        })
    }
}

/// Splits the space for one matrix off the front of each plane.
pub(crate) fn take_matrix<'a>(sinks: &mut Planes<Sink<'a>>, packing: &Packing) -> Planes<Sink<'a>> {
    let lens = packing.lens();
    Planes::from_fn(|role: Role| sinks[role].take(lens[role]))
}
