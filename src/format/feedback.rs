//! Rounding that is guided by a layer's inputs.
//!
//! What a row's error `e` costs is `e' H e`, where `H` is the second moment of the inputs. As in GPTQ, the columns are
//! rounded in turn, and each makes up for the errors of those before it. But here `H` is a diagonal plus a few
//! directions, so all that a row must remember is its error along those: its *drift*.
//!
//! The order of every sum is part of the bytes.

use super::NonFinite;

/// The number of directions.
pub(crate) const RANK: usize = 32;
/// The columns that are rounded together, where the format's own blocks are no larger.
pub(crate) const BLOCK: usize = 16;
/// Below this magnitude no sum overflows.
const LARGEST_WEIGHT: f32 = 1e15;

/// How to round any row of one layer.
pub(crate) struct ErrorFeedback {
    /// In the order in which they are rounded. For ggml's types there are none if only the diagonal is known.
    pub blocks: Vec<Block>,
    /// For ggml's types: how much each column's error counts in the search for the scales.
    pub importance: Vec<f32>,
}

pub(crate) struct Block {
    /// Its first column.
    pub start: usize,
    /// In the order in which they are rounded. A column's number in that order is its *turn*.
    pub columns: Vec<Column>,
    /// The three matrices that its methods give, in one run so that a kernel can prefetch them.
    pub factors: Vec<f32>,
}

pub(crate) struct Column {
    /// Its place in the block.
    pub offset: usize,
    /// What a squared error here costs, once the later columns have made up for it as far as they can.
    pub cost: f32,
}

impl ErrorFeedback {
    /// Whether a column makes up for the errors of others.
    pub fn carries_errors(&self) -> bool {
        !self.blocks.is_empty()
    }

    pub fn check_amax(amax: f32) -> Result<f32, NonFinite> {
        NonFinite::check_below(amax, LARGEST_WEIGHT)
    }

    /// Rounds one row. `choose` gives a block's scale for the values that its columns are expected to have. `round`
    /// gets that scale, a column and its value, and gives what the value's code decodes to.
    pub fn round_row<Scale: Copy>(
        &self,
        row: &[f32],
        mut choose: impl FnMut(&Block, &[f32]) -> Scale,
        mut round: impl FnMut(Scale, usize, f32) -> f32,
    ) {
        let mut drift = [0.0; RANK];
        for block in &self.blocks {
            let source: Vec<_> = block.columns.iter().map(|column| row[block.start + column.offset]).collect();
            let shifts = source.iter().zip(block.for_drift().chunks(RANK));
            let expected: Vec<_> = shifts.map(|(&value, factors)| add_products(value, factors, &drift)).collect();
            let (scale, mut from_expected, mut from_source) = (choose(block, &expected), Vec::new(), Vec::new());
            for (turn, column) in block.columns.iter().enumerate() {
                let value = add_products(expected[turn], block.for_errors(turn), &from_expected);
                let decoded = round(scale, block.start + column.offset, value);
                from_expected.push(decoded - expected[turn]);
                from_source.push(decoded - source[turn]);
            }
            for (drift, parts) in drift.iter_mut().zip(block.directions().chunks(source.len())) {
                *drift = add_products(*drift, parts, &from_source);
            }
        }
    }
}

fn add_products(start: f32, factors: &[f32], values: &[f32]) -> f32 {
    factors.iter().zip(values).fold(start, |sum, (factor, &value)| factor.mul_add(value, sum))
}

impl Block {
    /// By turn and direction: how a value is to shift for the drift at the start of the block.
    #[inline]
    pub fn for_drift(&self) -> &[f32] {
        &self.factors[..self.columns.len() * RANK]
    }

    /// By direction and turn: what an error adds to the drift.
    #[inline]
    pub fn directions(&self) -> &[f32] {
        &self.factors[self.columns.len() * RANK..2 * self.columns.len() * RANK]
    }

    /// How a value is to shift further for the error of each earlier turn.
    #[inline]
    pub fn for_errors(&self, turn: usize) -> &[f32] {
        &self.factors[2 * self.columns.len() * RANK + turn * turn.saturating_sub(1) / 2..][..turn]
    }
}

/// What guided rounding multiplies by, where plain rounding divides by `scale`.
pub(crate) fn inverse(scale: f32) -> f32 {
    scale.recip().min(f32::MAX)
}
