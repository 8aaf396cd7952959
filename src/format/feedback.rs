//! Calibrated (GPTQ-style) rounding, which uses statistics of a layer's inputs.
//!
//! A row's error `e` costs `e' H e`, where `H` is the second moment of the inputs. As in GPTQ, columns are rounded one
//! at a time, and each compensates for the errors of earlier columns. Here `H` is a diagonal plus a few low-rank
//! directions, so a row only needs to track its error projected onto those directions: the *residual*.
//!
//! Reordering any sum would change the output bytes.

use super::{Family, MX_BLOCK, NonFinite, Scheme};

/// The number of low-rank directions.
pub(crate) const RANK: usize = 32;
/// The columns that are rounded together, where the format's own blocks are no larger.
pub(crate) const BLOCK: usize = 16;
/// Below this magnitude no sum overflows.
const LARGEST_WEIGHT: f32 = 1e15;

/// The precomputed factors for calibrated rounding of one layer.
pub(crate) struct ErrorFeedback {
    /// The column blocks, in rounding order. Empty if there is an `importance`, and only the diagonal of `H` is known.
    pub blocks: Vec<Block>,
    /// For ggml's types and W4A16: how much each column's error counts in the search for the scales.
    pub importance: Vec<f32>,
}

pub(crate) struct Block {
    /// The index of the block's first column.
    pub start: usize,
    /// The columns in rounding order, which is their own order unless the block compensates. `position` always means an
    /// index into this list.
    pub columns: Vec<Column>,
    /// The matrices behind `directions`, `for_residual` and `for_errors`, stored contiguously for prefetching. A block
    /// that does not compensate has only the first.
    pub factors: Vec<f32>,
}

pub(crate) struct Column {
    /// The column's index within the block.
    pub offset: usize,
    /// The cost of a squared error in this column, after later columns have compensated for it.
    pub cost: f32,
}

impl ErrorFeedback {
    /// Returns the number of columns that are rounded together.
    pub fn block_size(scheme: Scheme) -> usize {
        if scheme.family == Family::Mx { MX_BLOCK } else { BLOCK }
    }

    /// Returns whether columns compensate for each other's errors.
    pub fn carries_errors(&self) -> bool {
        !self.blocks.is_empty()
    }

    pub fn check_amax(amax: f32) -> Result<f32, NonFinite> {
        NonFinite::check_below(amax, LARGEST_WEIGHT)
    }

    /// Rounds one row. `choose` returns a block's scale, given the expected values of its columns. `round` receives
    /// that scale, a column and its value, and returns the value after quantization.
    pub fn round_row<Scale: Copy>(
        &self,
        row: &[f32],
        mut choose: impl FnMut(&Block, &[f32]) -> Scale,
        mut round: impl FnMut(Scale, usize, f32) -> f32,
    ) {
        let mut residual = [0.0; RANK];
        for block in &self.blocks {
            let source: Vec<_> = block.columns.iter().map(|column| row[block.start + column.offset]).collect();
            let mut expected = source.clone();
            if block.compensates() {
                for (value, factors) in expected.iter_mut().zip(block.for_residual().chunks(RANK)) {
                    *value = add_products(*value, factors, &residual);
                }
            }
            let (scale, mut from_expected, mut from_source) = (choose(block, &expected), Vec::new(), Vec::new());
            for (position, column) in block.columns.iter().enumerate() {
                let factors = if block.compensates() { block.for_errors(position) } else { &[] };
                let value = add_products(expected[position], factors, &from_expected);
                let decoded = round(scale, block.start + column.offset, value);
                from_expected.push(decoded - expected[position]);
                from_source.push(decoded - source[position]);
            }
            for (residual, parts) in residual.iter_mut().zip(block.directions().chunks(source.len())) {
                *residual = add_products(*residual, parts, &from_source);
            }
        }
    }
}

fn add_products(start: f32, factors: &[f32], values: &[f32]) -> f32 {
    factors.iter().zip(values).fold(start, |sum, (factor, &value)| factor.mul_add(value, sum))
}

impl Block {
    /// Returns the length of `factors` for `count` columns.
    pub fn factors_len(count: usize, compensates: bool) -> usize {
        count * RANK + if compensates { count * RANK + count * (count - 1) / 2 } else { 0 }
    }

    /// Whether the block's values are shifted to cancel earlier errors. Otherwise they only add their own to the
    /// residual.
    #[inline]
    pub fn compensates(&self) -> bool {
        self.factors.len() > self.columns.len() * RANK
    }

    /// Returns the matrix `[position, direction]` that maps the residual at the start of the block to value shifts.
    #[inline]
    pub fn for_residual(&self) -> &[f32] {
        &self.factors[self.columns.len() * RANK..2 * self.columns.len() * RANK]
    }

    /// Returns the matrix `[direction, position]` that maps rounding errors to the residual.
    #[inline]
    pub fn directions(&self) -> &[f32] {
        &self.factors[..self.columns.len() * RANK]
    }

    /// Returns the factors that map the errors at earlier positions to a further shift at `position`.
    #[inline]
    pub fn for_errors(&self, position: usize) -> &[f32] {
        &self.factors[2 * self.columns.len() * RANK + position * position.saturating_sub(1) / 2..][..position]
    }
}

/// Returns the reciprocal of `scale`. Calibrated rounding multiplies by it, whereas plain rounding divides.
pub(crate) fn inverse(scale: f32) -> f32 {
    scale.recip().min(f32::MAX)
}
