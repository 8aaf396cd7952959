//! The second moment of a layer's inputs, and the [`ErrorFeedback`] derived from it. Reordering any sum would change
//! the output bytes.

use std::cmp::Reverse;

use super::family::ggml::LARGEST_BLOCK;
use super::feedback::{BLOCK, Block, Column, ErrorFeedback, RANK};
use super::rotate::rotate;
use super::{Family, MX_BLOCK, Scheme};

/// The fraction of a column's energy (mean square) added to the diagonal. The second term is divided by the token
/// count.
const DAMPING: f32 = 0.03;
const DAMPING_FOR_ONE_TOKEN: f32 = 16.0;
/// The fraction of the diagonal's mean that is also added. With a lower floor, an unimportant column can shift far
/// enough to distort its block's scale.
const FLOOR: f32 = 0.1;

/// The second moment of a layer's inputs, `diag(rest) + directions · directions'`, over their mean square.
pub(crate) struct Moment {
    rest: Vec<f32>,
    /// Empty if only the diagonal is known.
    directions: Vec<[f32; RANK]>,
    tokens: u64,
}

impl Moment {
    /// Builds the moment from each column's mean square and its direction components, normalized by the column's RMS.
    pub fn new(energy: &[f32], mut directions: Vec<[f32; RANK]>, tokens: u64) -> Self {
        let mut rest = Self::diagonal(energy).rest;
        for (energy, direction) in rest.iter_mut().zip(&mut directions) {
            let root = energy.sqrt();
            *energy *= (1.0 - Self::share(direction)).max(0.0);
            direction.iter_mut().for_each(|part| *part *= root);
        }
        Self { rest, directions, tokens }
    }

    /// Builds a diagonal moment from each column's mean square, in any unit.
    pub fn diagonal(energy: &[f32]) -> Self {
        let unit = mean(energy);
        // All-zero inputs carry no information, and result in plain rounding.
        let rest = energy.iter().map(|energy| if unit > 0.0 { energy / unit } else { 0.0 }).collect();
        Self { rest, directions: Vec::new(), tokens: u64::MAX }
    }

    /// Returns the squared norm of a column's direction components. Eight accumulators let this vectorize.
    pub fn share(direction: &[f32; RANK]) -> f32 {
        let mut sums = [0.0; 8];
        for parts in direction.as_chunks::<8>().0 {
            sums.iter_mut().zip(parts).for_each(|(sum, part)| *sum += part * part);
        }
        sums.iter().sum()
    }

    /// Returns the mean square of the output that the weights in `row` produce.
    pub fn output_energy(&self, row: impl Iterator<Item = f32>) -> f64 {
        let (mut diagonal, mut along) = (0.0, [0.0; RANK]);
        let directions = self.directions.iter().chain(std::iter::repeat(&[0.0; RANK]));
        for ((value, &rest), direction) in row.zip(&self.rest).zip(directions) {
            diagonal += f64::from(rest) * f64::from(value).powi(2);
            along = std::array::from_fn(|number| along[number] + value * direction[number]);
        }
        diagonal + along.iter().map(|&sum| f64::from(sum).powi(2)).sum::<f64>()
    }

    /// Returns each column's mean square, and the part of it that the directions do not explain.
    pub fn columns(&self) -> impl Iterator<Item = (f32, f32)> {
        let directions = self.directions.iter().chain(std::iter::repeat(&[0.0; RANK]));
        self.rest.iter().zip(directions).map(|(&rest, direction)| (rest + Self::share(direction), rest))
    }

    /// Returns the moment of the inputs after each column is multiplied by its factor. The inputs must not be all zeros.
    pub fn scaled(&self, factors: &[f32]) -> Self {
        let energy: Vec<_> =
            self.columns().zip(factors).map(|((energy, _), factor)| energy * factor * factor).collect();
        let unit = mean(&energy).sqrt();
        let factors = || factors.iter().map(|factor| factor / unit);
        Self {
            rest: self.rest.iter().zip(factors()).map(|(rest, factor)| rest * factor * factor).collect(),
            directions: self.directions.iter().zip(factors()).map(|(row, factor)| row.map(|it| it * factor)).collect(),
            tokens: self.tokens,
        }
    }

    /// Returns a copy with a larger diagonal, because real inputs will differ from the calibration inputs.
    fn damped(&self) -> Self {
        let damping = DAMPING + DAMPING_FOR_ONE_TOKEN / self.tokens as f32;
        let mut damped = Self { rest: self.rest.clone(), directions: self.directions.clone(), ..*self };
        damped.directions.resize(self.rest.len(), [0.0; RANK]);
        damped.rest = self.rest.iter().zip(damped.energy()).map(|(rest, energy)| rest + damping * energy).collect();
        let floor = (FLOOR * mean(&damped.rest)).max(1e-6);
        damped.rest.iter_mut().for_each(|rest| *rest += floor);
        damped
    }

    fn energy(&self) -> impl Iterator<Item = f32> {
        self.rest.iter().zip(&self.directions).map(|(rest, direction)| rest + Self::share(direction))
    }

    /// The moment of the rotated inputs. A rotation spreads the diagonal evenly over its run.
    fn rotated(mut self, size: usize) -> Self {
        let mut run = vec![0.0; size];
        for (rest, directions) in self.rest.chunks_mut(size).zip(self.directions.chunks_mut(size)) {
            rest.fill(mean(rest));
            for number in 0..RANK {
                run.iter_mut().zip(&*directions).for_each(|(value, direction)| *value = direction[number]);
                rotate(&mut run, size);
                run.iter().zip(&mut *directions).for_each(|(value, direction)| direction[number] = *value);
            }
        }
        self
    }

    /// Returns the columns in rounding order, by block. High-energy columns go first, while many remain to compensate.
    fn order(&self, size: usize) -> Vec<Vec<usize>> {
        let (energy, all): (Vec<_>, Vec<_>) = self.energy().zip(0..).unzip();
        let mut blocks: Vec<_> = all.chunks(size).map(<[usize]>::to_vec).collect();
        blocks.iter_mut().for_each(|block| block.sort_by(|&a, &b| energy[b].total_cmp(&energy[a])));
        blocks.sort_by_cached_key(|block| Reverse(block.iter().map(|&column| energy[column]).sum::<f32>().to_bits()));
        blocks
    }
}

fn mean(values: &[f32]) -> f32 {
    (values.iter().map(|&value| f64::from(value)).sum::<f64>() / values.len() as f64) as f32
}

impl ErrorFeedback {
    /// Always inlined, so that back ends can compile it for wider vectors. The result is bit-identical.
    #[inline(always)]
    pub fn new(moment: &Moment, scheme: Scheme) -> Self {
        if scheme.family.searches_by_importance() && moment.directions.is_empty() {
            return Self { blocks: Vec::new(), importance: importance(moment.rest.clone()) };
        }
        let mut moment = moment.damped();
        if scheme.rotation > 1 {
            moment = moment.rotated(scheme.rotation);
        }
        let order = moment.order(if scheme.family == Family::Mx { MX_BLOCK } else { BLOCK });
        // Nothing can compensate for the residual after the last column, so its cost matrix is the identity.
        let mut residual_cost = std::array::from_fn(|row| std::array::from_fn(|column| f64::from(row == column)));
        let mut blocks = Vec::with_capacity(order.len());
        for columns in order.iter().rev() {
            blocks.push(Block::new(&moment, columns, &mut residual_cost));
        }
        blocks.reverse();
        let mut costs = Vec::new();
        if scheme.family.searches_by_importance() {
            costs.resize(moment.rest.len(), 0.0);
            for block in &blocks {
                block.columns.iter().for_each(|column| costs[block.start + column.offset] = column.cost);
            }
        }
        Self { blocks, importance: importance(costs) }
    }
}

/// Normalizes each block's costs to a mean of 1, since only ratios matter. The floor keeps least squares stable.
fn importance(mut costs: Vec<f32>) -> Vec<f32> {
    for block in costs.chunks_mut(LARGEST_BLOCK) {
        let unit = mean(block);
        block.iter_mut().for_each(|cost| *cost = if unit > 0.0 { *cost / unit + 1e-6 } else { 1.0 });
    }
    costs
}

type Wide = [f64; RANK];

impl Block {
    /// A residual `z` costs `z' residual_cost z`. The matrix is updated from its value after this block to that before
    /// it.
    #[inline(always)]
    fn new(moment: &Moment, columns: &[usize], residual_cost: &mut [Wide; RANK]) -> Self {
        let start = columns.iter().copied().min().unwrap_or(0);
        let directions: Vec<Wide> = columns.iter().map(|&column| moment.directions[column].map(f64::from)).collect();
        // Compute each column's cost, and its best shift for the residual at that column.
        let (mut costs, mut shifts) = (vec![0.0; columns.len()], vec![[0.0; RANK]; columns.len()]);
        for (position, direction) in directions.iter().enumerate().rev() {
            let mut pull = [0.0; RANK];
            for (row, &part) in residual_cost.iter().zip(direction) {
                add_multiple(&mut pull, row, part);
            }
            costs[position] = f64::from(moment.rest[columns[position]]) + dot(direction, &pull);
            add_multiple(&mut shifts[position], &pull, -costs[position].recip());
            let shift = shifts[position];
            for (row, part) in residual_cost.iter_mut().zip(pull) {
                add_multiple(row, &shift, part);
            }
        }
        // The residual at a column is the one at the start of the block, plus the earlier columns' shifts and errors.
        let count = columns.len();
        let mut factors = vec![0.0; 2 * count * RANK + count * (count - 1) / 2];
        let (for_residual, rest) = factors.split_at_mut(count * RANK);
        let (transposed, mut for_errors) = rest.split_at_mut(count * RANK);
        for position in 0..count {
            let own = shifts[position];
            for (earlier, factor) in for_errors.split_off_mut(..position).into_iter().flatten().enumerate() {
                let (share, shift) = (dot(&own, &directions[earlier]), shifts[earlier]);
                add_multiple(&mut shifts[position], &shift, share);
                *factor = share as f32;
            }
            for number in 0..RANK {
                for_residual[position * RANK + number] = shifts[position][number] as f32;
                transposed[number * count + position] = directions[position][number] as f32;
            }
        }
        let column = |(column, cost): (&usize, f64)| Column { offset: column - start, cost: cost as f32 };
        Self { start, columns: columns.iter().zip(costs).map(column).collect(), factors }
    }
}

#[inline(always)]
fn add_multiple(sums: &mut Wide, values: &Wide, factor: f64) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value * factor);
}

/// Four running sums, which the compiler may keep in one vector.
#[inline(always)]
fn dot(a: &Wide, b: &Wide) -> f64 {
    let mut sums = [0.0; 4];
    for (a, b) in a.as_chunks::<4>().0.iter().zip(b.as_chunks::<4>().0) {
        (0..4).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.iter().sum()
}
