//! A low-rank matrix that is added to, or subtracted from, a matrix as it is read.

use nalgebra::{DMatrixView, DMatrixViewMut};

use super::transpose::transposed;

/// The product of two row-major factors.
#[derive(Clone, Copy)]
pub(crate) struct LowRank<'a> {
    pub rank: usize,
    /// `[rows, rank]`.
    pub up: &'a [f32],
    /// `[rank, width]`.
    pub down: &'a [f32],
}

impl LowRank<'_> {
    /// Each product repacks `down`, so it should cover at least this many rows.
    pub const ROWS_TOGETHER: usize = 64;

    /// Leaves out the rows before `first`.
    pub fn skip_rows(self, first: usize) -> Self {
        Self { up: &self.up[first * self.rank..], ..self }
    }

    /// Adds `sign` times the first rows to `values`, which are whole rows.
    pub fn add_to(&self, values: &mut [f32], sign: f32) {
        let Self { rank, up, down } = *self;
        let width = down.len() / rank;
        let rows = values.len() / width;
        // nalgebra is column-major, so this computes the transpose. Do not give it views with a row stride: for small
        // matrices, version 0.35 then indexes out of bounds.
        let down = DMatrixView::from_slice(down, width, rank);
        let up = DMatrixView::from_slice(up, rank, rows);
        DMatrixViewMut::from_slice(values, width, rows).gemm(sign, &down, &up, 1.0);
    }
}

/// SVDQuant's branch, multiplied by its smoothing factors. With the residual, it adds up to the smoothed weight.
pub(crate) struct ScaledBranch {
    rank: usize,
    up: Vec<f32>,
    down: Vec<f32>,
}

impl ScaledBranch {
    /// The arguments are the three tensors as they are stored.
    pub fn new(smooth: &[f32], down: &[f32], up: Vec<f32>) -> Self {
        let rank = down.len() / smooth.len();
        let mut down = transposed(down, rank);
        down.iter_mut().zip(smooth.iter().cycle()).for_each(|(value, factor)| *value *= factor);
        Self { rank, up, down }
    }

    pub fn product(&self) -> LowRank<'_> {
        LowRank { rank: self.rank, up: &self.up, down: &self.down }
    }
}
