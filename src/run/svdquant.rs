//! Splits a weight into SVDQuant's 16-bit branch and a smoothed residual.
//!
//! The branch is the top singular directions of the smoothed weight, found by randomized subspace iteration (Halko,
//! Martinsson and Tropp, 2011). Each iteration also gives the size of each column of the residual, from which the next
//! smoothing factors are computed. So a column that the branch absorbs can shrink its input much further.

use nalgebra::{DMatrix, DMatrixView};

use super::executor::Executor;
use super::smoothing::Smoothing;
use crate::format::family::svdquant::{self, Branch, FLOATS};
use crate::format::layout::BAND;
use crate::format::{Moment, Scheme};
use crate::kernels::cpu::host::{BandReader, Host};
use crate::kernels::matrix::Input;
use crate::kernels::matrix::low_rank::ScaledBranch;
use crate::kernels::matrix::workers::{self, Tick};
use crate::support::error::Result;
use crate::support::float_mode::with_ieee_floats;
use crate::support::memory::Scratch;

/// Each iteration reads the weight twice. Three more would lower the error of a layer's output by only 1%.
const ITERATIONS: usize = 2;
/// The subspace has this many more dimensions than the branch, which speeds up its convergence.
const OVERSAMPLING: usize = 16;
/// The length of the random part of each starting vector, beside a unit vector for one of the largest columns.
const NOISE: f32 = 0.3;
/// The rows are cut into at most this many parts, whatever the number of threads, so that sums have a fixed order.
const MAX_PARTS: usize = 32;

pub(super) struct Decomposition {
    /// The values of the three tensors, row-major and already rounded.
    stored: Branch<Vec<f32>>,
    /// What is subtracted from the smoothed weight to leave the residual.
    pub branch: ScaledBranch,
}

impl Decomposition {
    pub fn new(
        executor: &Executor,
        source: Input,
        scheme: Scheme,
        rank: usize,
        moment: &Moment,
        tick: Tick,
    ) -> Result<(Self, Smoothing)> {
        let (host, fetched) = (executor.host, executor.fetch(&source)?);
        let source = fetched.input();
        let amax = scheme.check_amax(host.amax(&[source], false, tick)?[0])?;
        let weight = Weight { host, source, energy: host.columns(&source, tick)?.squares, amax };
        with_ieee_floats(|| {
            let [smooth, down, up] = weight.factorize(rank, moment, tick)?;
            let own = source.column_scales.into_iter().flatten().chain(std::iter::repeat(&1.0));
            let smoothing = Smoothing {
                factors: smooth.iter().map(|factor| factor.recip()).collect(),
                column_scales: own.zip(&smooth).map(|(own, factor)| own * factor).collect(),
                source_amax: amax,
                amax: None,
            };
            let branch = ScaledBranch::new(&smooth, &down, up.clone());
            Ok((Self { stored: [smooth, down, up], branch }, smoothing))
        })
    }

    pub fn stored(&self) -> Branch<Vec<u8>> {
        let bytes_of = |value: &f32| (FLOATS.encode(*value) as u16).to_le_bytes();
        self.stored.each_ref().map(|values| values.iter().flat_map(bytes_of).collect())
    }
}

/// A weight in host memory or in a file. It is read a few rows at a time.
struct Weight<'a> {
    host: Host,
    source: Input<'a>,
    /// The sum of the squares in each column.
    energy: Vec<f64>,
    amax: f32,
}

impl<'a> Weight<'a> {
    fn factorize(&self, rank: usize, moment: &Moment, tick: Tick) -> Result<Branch<Vec<f32>>> {
        let (rows, width) = (self.source.packing.rows, self.source.packing.width);
        let smoothing = |residual_energy: Vec<f64>| {
            svdquant::smoothing(residual_energy, moment.columns().map(|(energy, _)| energy.into()).collect())
        };
        let mut smooth = smoothing(self.energy.clone());
        let mut directions = self.starting_vectors(&smooth, (rank + OVERSAMPLING).min(rows).min(width));
        let (mut up, mut down) = (DMatrix::zeros(0, 0), DMatrix::zeros(0, 0));
        // The products are taken of the weight over its largest value, so that their squares stay within range.
        let unit = self.amax.max(f32::MIN_POSITIVE);
        for _ in 0..ITERATIONS {
            up = (self.times(&scale_rows(directions, &smooth), tick)? / unit).qr().q();
            down = self.transpose_times(&up, tick)?;
            let rotation = singular_vectors(scale_rows(&down / unit, &smooth));
            (up, down) = (up * &rotation, down * &rotation);
            // The columns of `up` are orthonormal, so the branch and the residual share each column's energy.
            let absorbed =
                |column: usize| down.view((column, 0), (1, rank)).iter().map(|&it| f64::from(it).powi(2)).sum::<f64>();
            smooth = smoothing((0..width).map(|column| (self.energy[column] - absorbed(column)).max(0.0)).collect());
            directions = scale_rows(&down / unit, &smooth);
        }
        let row_major =
            |factor: DMatrix<f32>| factor.columns(0, rank).transpose().iter().copied().map(svdquant::stored).collect();
        Ok([smooth, row_major(down), row_major(up)])
    }

    /// Outlier columns are usually among the top directions, so starting near them saves an iteration.
    fn starting_vectors(&self, smooth: &[f32], count: usize) -> DMatrix<f32> {
        let smoothed = |&column: &usize| self.energy[column] * f64::from(smooth[column]).powi(2);
        let mut columns = Vec::from_iter(0..smooth.len());
        columns.sort_by(|a, b| smoothed(b).total_cmp(&smoothed(a)));
        let (mut random, size) = (fastrand::Rng::with_seed(0), NOISE / (smooth.len() as f32).sqrt());
        DMatrix::from_fn(smooth.len(), count, |column, vector| {
            f32::from(column == columns[vector]) + if random.bool() { size } else { -size }
        })
    }

    /// Returns `weight · right`.
    fn times(&self, right: &DMatrix<f32>, tick: Tick) -> Result<DMatrix<f32>> {
        let (right, count) = (right.transpose(), right.ncols());
        let parts = self.map_parts(
            tick,
            |part| DMatrix::zeros(count, part.packing.rows),
            |product, _, first, rows| {
                product.columns_mut(first, rows.ncols()).gemm(1.0, &right, &rows, 0.0);
            },
        )?;
        Ok(DMatrix::from_row_iterator(self.source.packing.rows, count, parts.iter().flatten().copied()))
    }

    /// Returns `weight' · right`.
    fn transpose_times(&self, right: &DMatrix<f32>, tick: Tick) -> Result<DMatrix<f32>> {
        let zeros = |_: &Input| DMatrix::zeros(self.source.packing.width, right.ncols());
        let parts = self.map_parts(tick, zeros, |sum, start, first, rows| {
            sum.gemm(1.0, &rows, &right.rows(start + first, rows.ncols()), 1.0);
        })?;
        Ok(parts.into_iter().sum())
    }

    /// Computes a matrix for each part of the weight, on all threads. `visit` receives that matrix, the part's first row
    /// in the weight, the first row of a chunk in the part, and the transpose of the chunk.
    fn map_parts(
        &self,
        tick: Tick,
        initial: impl Fn(&Input<'a>) -> DMatrix<f32>,
        visit: impl Fn(&mut DMatrix<f32>, usize, usize, DMatrixView<f32>) + Sync,
    ) -> Result<Vec<DMatrix<f32>>> {
        let (Self { host, source, .. }, width) = (self, self.source.packing.width);
        // A part of a few bands keeps the sums small beside the weight.
        let part_rows = source.packing.rows.div_ceil(MAX_PARTS).next_multiple_of(2 * BAND);
        let mut results: Vec<_> = source.bands(part_rows).map(|part| initial(&part)).collect();
        let tasks = source.bands(part_rows).zip((0..).step_by(part_rows)).zip(&mut results).collect();
        let threads = host.threads_for(source, BAND)?;
        workers::for_each(threads, tasks, tick, |state: &mut (BandReader, Scratch), ((part, start), result)| {
            let (reader, floats) = state;
            reader.for_each_chunk(host.kernels, &part, BAND, |first, chunk| {
                let values = floats.floats(chunk.len())?;
                host.kernels.widen(chunk, values);
                visit(result, start, first, DMatrixView::from_slice(values, width, chunk.len() / width));
                Ok(())
            })?;
            Ok(0)
        })?;
        Ok(results)
    }
}

fn scale_rows(mut matrix: DMatrix<f32>, factors: &[f32]) -> DMatrix<f32> {
    for column in matrix.as_mut_slice().chunks_mut(factors.len()) {
        column.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
    }
    matrix
}

/// Returns the right singular vectors of a tall matrix as columns, the most important first.
fn singular_vectors(matrix: DMatrix<f32>) -> DMatrix<f32> {
    let matrix = matrix.cast::<f64>();
    let eigen = (matrix.transpose() * &matrix).symmetric_eigen();
    let mut order = Vec::from_iter(0..matrix.ncols());
    order.sort_by(|&a, &b| eigen.eigenvalues[b].total_cmp(&eigen.eigenvalues[a]));
    eigen.eigenvectors.select_columns(&order).cast()
}
