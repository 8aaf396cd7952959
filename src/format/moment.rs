//! The second moment of a layer's inputs, and the [`ErrorFeedback`] derived from it. Reordering any sum would change
//! the output bytes.

use std::cmp::Reverse;

use super::Scheme;
use super::family::ggml::LARGEST_BLOCK;
use super::feedback::{Block, Column, ErrorFeedback, RANK};
use super::rotate::rotate_each;

/// The fraction of a column's energy (mean square) added to the diagonal. The second term is divided by the token
/// count.
const DAMPING: f32 = 0.03;
const DAMPING_FOR_ONE_TOKEN: f32 = 16.0;
/// The fraction of the diagonal's mean that is also added. With a lower floor, an unimportant column can shift far
/// enough to distort its block's scale.
const FLOOR: f32 = 0.1;

/// A block does not compensate if the errors that it then leaves along the directions cost less than this share of its
/// other errors. Most of a wide layer's blocks qualify, and need half the work.
const NEGLIGIBLE: f64 = 0.025;

/// The second moment of a layer's inputs, `diag(rest) + directions · directions'`, over their mean square.
pub(crate) struct Moment {
    rest: Vec<f32>,
    /// The whole diagonal: each column's mean square.
    energy: Vec<f32>,
    /// Empty if only the diagonal is known.
    directions: Vec<[f32; RANK]>,
    tokens: u64,
}

impl Moment {
    /// A shorter recording is mixed with white noise. In flan-t5-base that helps little beyond half as many tokens.
    pub const TOKENS_WITHOUT_PRIOR: u64 = 512;

    /// Builds the moment from each column's mean square and its direction components, normalized by the column's RMS.
    pub fn new(energy: &[f32], mut directions: Vec<[f32; RANK]>, tokens: u64) -> Self {
        let Self { mut rest, mut energy, .. } = Self::diagonal(energy);
        for ((rest, energy), direction) in rest.iter_mut().zip(&mut energy).zip(&mut directions) {
            let (root, share) = (energy.sqrt(), Self::share(direction));
            (*rest, *energy) = (*energy * (1.0 - share).max(0.0), *energy * share.max(1.0));
            direction.iter_mut().for_each(|part| *part *= root);
        }
        Self { rest, energy, directions, tokens }
    }

    /// Builds a diagonal moment from each column's mean square, in any unit.
    pub fn diagonal(energy: &[f32]) -> Self {
        let unit = mean(energy);
        // All-zero inputs carry no information, and result in plain rounding.
        let rest: Vec<_> = energy.iter().map(|energy| if unit > 0.0 { energy / unit } else { 0.0 }).collect();
        Self { energy: rest.clone(), rest, directions: Vec::new(), tokens: u64::MAX }
    }

    /// Returns the squared norm of a column's direction components. Eight accumulators let this vectorize.
    #[inline(always)]
    pub fn share(direction: &[f32; RANK]) -> f32 {
        let mut sums = [0.0; 8];
        for parts in direction.as_chunks::<8>().0 {
            sums.iter_mut().zip(parts).for_each(|(sum, part)| *sum += part * part);
        }
        ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]))
    }

    /// Returns the summed mean squares of the outputs that the weights in `rows` produce.
    #[inline(always)]
    pub fn output_energy(&self, rows: &[f32]) -> f64 {
        // The directions of this many columns stay in the cache for all rows.
        const COLUMNS: usize = 64;
        let width = self.rest.len();
        let (mut diagonal, mut along) = ([0.0; COLUMNS], vec![[0.0; RANK]; rows.len() / width]);
        for (start, rest) in (0..).step_by(COLUMNS).zip(self.rest.chunks(COLUMNS)) {
            for (row, along) in rows.chunks(width).zip(&mut along) {
                let (values, mut sums) = (&row[start..][..rest.len()], *along);
                for ((sum, &value), &rest) in diagonal.iter_mut().zip(values).zip(rest) {
                    *sum += f64::from(rest) * f64::from(value).powi(2);
                }
                for (value, direction) in values.iter().zip(self.directions.get(start..).unwrap_or_default()) {
                    sums.iter_mut().zip(direction).for_each(|(sum, part)| *sum += value * part);
                }
                *along = sums;
            }
        }
        diagonal.iter().sum::<f64>() + along.as_flattened().iter().map(|&sum| f64::from(sum).powi(2)).sum::<f64>()
    }

    /// Returns each column's mean square, and the part of it that the directions do not explain.
    pub fn columns(&self) -> impl Iterator<Item = (f32, f32)> {
        self.energy.iter().copied().zip(self.rest.iter().copied())
    }

    /// Returns the moment of the inputs after each column is multiplied by its factor. The inputs must not be all
    /// zeros.
    pub fn scaled(&self, factors: &[f32]) -> Self {
        let energy: Vec<_> = self.energy.iter().zip(factors).map(|(energy, factor)| energy * factor * factor).collect();
        let unit = mean(&energy).sqrt();
        let factors = || factors.iter().map(|factor| factor / unit);
        let squared = |values: &[f32]| values.iter().zip(factors()).map(|(value, by)| value * by * by).collect();
        Self {
            rest: squared(&self.rest),
            energy: squared(&self.energy),
            directions: self.directions.iter().zip(factors()).map(|(row, factor)| row.map(|it| it * factor)).collect(),
            tokens: self.tokens,
        }
    }

    /// Returns a copy with a larger diagonal, because real inputs will differ from the calibration inputs. If
    /// `rotation` is above 1, it is the moment of the rotated inputs.
    #[inline(always)]
    fn damped_and_rotated(&self, rotation: usize) -> Self {
        let damping = DAMPING + DAMPING_FOR_ONE_TOKEN / self.tokens as f32;
        let mut rest: Vec<_> = self.columns().map(|(energy, rest)| rest + damping * energy).collect();
        let floor = (FLOOR * mean(&rest)).max(1e-6);
        rest.iter_mut().for_each(|rest| *rest += floor);
        let mut directions = self.directions.clone();
        directions.resize(rest.len(), [0.0; RANK]);
        if rotation > 1 {
            // A rotation spreads the diagonal evenly over its run.
            for (rest, directions) in rest.chunks_mut(rotation).zip(directions.chunks_mut(rotation)) {
                rest.fill(mean(rest));
                rotate_each(directions, rotation);
            }
        }
        let energy = rest.iter().zip(&directions).map(|(rest, direction)| rest + Self::share(direction)).collect();
        Self { rest, energy, directions, tokens: self.tokens }
    }

    /// Returns the columns in rounding order, by block. High-energy columns go first, while many remain to compensate.
    fn order(&self, size: usize) -> Vec<Vec<usize>> {
        let (energy, all) = (&self.energy, Vec::from_iter(0..self.energy.len()));
        let mut blocks: Vec<_> = all.chunks(size).map(<[usize]>::to_vec).collect();
        blocks.iter_mut().for_each(|block| block.sort_by(|&a, &b| energy[b].total_cmp(&energy[a])));
        blocks.sort_by_cached_key(|block| Reverse(block.iter().map(|&column| energy[column]).sum::<f32>().to_bits()));
        blocks
    }
}

#[inline(always)]
fn mean(values: &[f32]) -> f32 {
    // Eight running sums let this vectorize.
    let mut sums = [0.0; 8];
    let (eights, rest) = values.as_chunks::<8>();
    eights.iter().for_each(|eight| (0..8).for_each(|lane| sums[lane] += f64::from(eight[lane])));
    let total = sums.into_iter().chain(rest.iter().copied().map(f64::from)).sum::<f64>();
    (total / values.len() as f64) as f32
}

impl ErrorFeedback {
    /// Always inlined, so that back ends can compile it for wider vectors. The result is bit-identical.
    #[inline(always)]
    pub fn new(moment: &Moment, scheme: Scheme) -> Self {
        if scheme.family.codec().searches_by_importance() && moment.directions.is_empty() {
            return Self { blocks: Vec::new(), importance: importance(moment.rest.clone()) };
        }
        // In a short recording, all of `rest` may be the added noise.
        let usual_rest = if moment.tokens < Moment::TOKENS_WITHOUT_PRIOR { 0.0 } else { mean(&moment.rest) };
        let moment = moment.damped_and_rotated(scheme.rotation);
        let order = moment.order(Self::block_size(scheme));
        let mut residual_cost = ResidualCost::after_last_column();
        let mut blocks = Vec::with_capacity(order.len());
        for columns in order.iter().rev() {
            blocks.push(Block::new(&moment, columns, usual_rest, &mut residual_cost));
        }
        blocks.reverse();
        let mut costs = Vec::new();
        if scheme.family.codec().searches_by_importance() {
            costs.resize(moment.rest.len(), 0.0);
            for block in &blocks {
                block.columns.iter().for_each(|column| costs[block.start + column.offset] = column.cost);
            }
        }
        Self { blocks, importance: importance(costs) }
    }
}

/// Normalizes each block's costs to a mean of 1, since only ratios matter. The floor keeps least squares stable.
#[inline(always)]
fn importance(mut costs: Vec<f32>) -> Vec<f32> {
    for block in costs.chunks_mut(LARGEST_BLOCK) {
        let unit = mean(block);
        block.iter_mut().for_each(|cost| *cost = if unit > 0.0 { *cost / unit + 1e-6 } else { 1.0 });
    }
    costs
}

type Wide = [f64; RANK];

/// A residual `z` costs `z' M z`, where `M` is `matrix` plus the outer product of the two `pending` vectors.
#[repr(align(64))]
struct ResidualCost {
    matrix: [Wide; RANK],
    pending: [Wide; 2],
}

impl ResidualCost {
    /// Nothing can compensate for the residual after the last column, so its cost matrix is the identity.
    fn after_last_column() -> Self {
        let matrix = std::array::from_fn(|row| std::array::from_fn(|column| f64::from(row == column)));
        Self { matrix, pending: [[0.0; RANK]; 2] }
    }

    /// Returns `M direction`. It adds the pending product to the matrix in the same pass.
    #[inline(always)]
    fn times(&mut self, direction: &Wide) -> Wide {
        let (mut product, [left, right]) = ([0.0; RANK], std::mem::take(&mut self.pending));
        for ((row, &factor), &part) in self.matrix.iter_mut().zip(&left).zip(direction) {
            let mut updated = *row;
            add_multiple(&mut updated, &right, factor);
            add_multiple(&mut product, &updated, part);
            *row = updated;
        }
        product
    }
}

impl Block {
    /// `residual_cost` is updated from its value after this block to that before it. `usual_rest` is the mean of the
    /// recorded `rest`, before damping.
    #[inline(always)]
    fn new(moment: &Moment, columns: &[usize], usual_rest: f32, residual_cost: &mut ResidualCost) -> Self {
        let (start, count) = (columns.iter().copied().min().unwrap_or(0), columns.len());
        // If the directions explain nearly all of the inputs, the real cost of the other errors is far below the
        // damped cost.
        let rest: f32 = columns.iter().map(|&column| moment.rest[column]).sum();
        let (mut allowance, mut described) =
            (NEGLIGIBLE * f64::from(rest.min(count as f32 * usual_rest)), Vec::with_capacity(count));
        for offset in 0..count {
            let direction = moment.directions[start + offset].map(f64::from);
            let along = dot(&direction, &residual_cost.times(&direction));
            allowance -= along;
            if allowance < 0.0 {
                return Self::compensating(moment, start, columns, residual_cost);
            }
            described.push(Column { offset, cost: moment.rest[start + offset] + along as f32 });
        }
        Self::with_directions(moment, start, described, false)
    }

    /// Fills in the block's directions. Its other factors are zero.
    #[inline(always)]
    fn with_directions(moment: &Moment, start: usize, columns: Vec<Column>, compensates: bool) -> Self {
        let mut factors = vec![0.0; Self::factors_len(columns.len(), compensates)];
        for (position, column) in columns.iter().enumerate() {
            for (number, &part) in moment.directions[start + column.offset].iter().enumerate() {
                factors[number * columns.len() + position] = part;
            }
        }
        Self { start, columns, factors }
    }

    #[inline(always)]
    fn compensating(moment: &Moment, start: usize, columns: &[usize], residual_cost: &mut ResidualCost) -> Self {
        let count = columns.len();
        let directions: Vec<Wide> = columns.iter().map(|&column| moment.directions[column].map(f64::from)).collect();
        // Compute each column's cost, and its best shift for the residual at that column.
        let (mut described, mut shifts) = (Vec::with_capacity(count), vec![[0.0; RANK]; count]);
        for ((direction, &column), shift) in directions.iter().zip(columns).zip(&mut shifts).rev() {
            let pull = residual_cost.times(direction);
            let cost = f64::from(moment.rest[column]) + dot(direction, &pull);
            add_multiple(shift, &pull, -cost.recip());
            residual_cost.pending = [pull, *shift];
            described.push(Column { offset: column - start, cost: cost as f32 });
        }
        described.reverse();
        let mut block = Self::with_directions(moment, start, described, true);
        // The residual at a column is the one at the start of the block, plus the earlier columns' shifts and errors.
        let (for_residual, mut for_errors) = block.factors[count * RANK..].split_at_mut(count * RANK);
        for position in 0..count {
            let (own, mut total) = (shifts[position], shifts[position]);
            for (earlier, factor) in for_errors.split_off_mut(..position).into_iter().flatten().enumerate() {
                let share = dot(&own, &directions[earlier]);
                add_multiple(&mut total, &shifts[earlier], share);
                *factor = share as f32;
            }
            shifts[position] = total;
            for_residual[position * RANK..].iter_mut().zip(total).for_each(|(factor, shift)| *factor = shift as f32);
        }
        block
    }
}

#[inline(always)]
fn add_multiple(sums: &mut Wide, values: &Wide, factor: f64) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum = value.mul_add(factor, *sum));
}

/// Eight running sums, which the compiler may keep in vectors.
#[inline(always)]
fn dot(a: &Wide, b: &Wide) -> f64 {
    let mut sums = [0.0; 8];
    for (a, b) in a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0) {
        (0..8).for_each(|lane| sums[lane] = a[lane].mul_add(b[lane], sums[lane]));
    }
    ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]))
}
