//! Rounding that is guided by a layer's inputs.
//!
//! What a row's error `e` costs is `e' H e`, where `H` is the second moment of the inputs. As in GPTQ, the columns are
//! rounded in turn, and each makes up for the errors of those before it. But here `H` is a diagonal plus a few
//! directions, so all that a row must remember is its error along those: its *drift*.
//!
//! The order of every sum is part of the bytes.

use std::cmp::Reverse;

use super::rotate::rotate;
use super::{Family, MX_BLOCK, NonFinite, Scheme};

/// The number of directions.
pub(crate) const RANK: usize = 32;
/// The columns that are rounded together, where the format's own blocks are no larger.
pub(crate) const BLOCK: usize = 16;
/// Below this magnitude no sum overflows.
const LARGEST_WEIGHT: f32 = 1e15;

/// The share of a column's energy that is added to the diagonal, and how much more for a single token.
const DAMPING: f32 = 0.03;
const DAMPING_FOR_ONE_TOKEN: f32 = 16.0;
/// The share of the diagonal's mean that is added too. With less, a column that hardly counts can shift so far that it
/// spoils its block's scale.
const FLOOR: f32 = 0.1;

/// The second moment of a layer's inputs, `diag(rest) + directions · directions'`, over their mean square.
pub(crate) struct Moment {
    rest: Vec<f32>,
    directions: Vec<[f32; RANK]>,
    tokens: u64,
}

impl Moment {
    /// From each column's mean square, and its parts in the directions over the root of that.
    pub fn new(energy: &[f32], mut directions: Vec<[f32; RANK]>, tokens: u64) -> Self {
        let (unit, mut rest) = (mean(energy), Vec::with_capacity(energy.len()));
        for (&energy, direction) in energy.iter().zip(&mut directions) {
            // Inputs that were all zero say nothing, and the rounding is then the plain one.
            let energy = if unit > 0.0 { energy / unit } else { 0.0 };
            rest.push(energy * (1.0 - Self::share(direction)).max(0.0));
            direction.iter_mut().for_each(|part| *part *= energy.sqrt());
        }
        Self { rest, directions, tokens }
    }

    /// The squared length of a column's parts. Eight running sums fit a vector.
    pub fn share(direction: &[f32; RANK]) -> f32 {
        let mut sums = [0.0; 8];
        for parts in direction.as_chunks::<8>().0 {
            sums.iter_mut().zip(parts).for_each(|(sum, part)| *sum += part * part);
        }
        sums.iter().sum()
    }

    /// The mean square of the product of the inputs with a row.
    pub fn output_energy(&self, row: impl Iterator<Item = f32>) -> f64 {
        let (mut diagonal, mut along) = (0.0, [0.0; RANK]);
        for ((value, &rest), direction) in row.zip(&self.rest).zip(&self.directions) {
            diagonal += f64::from(rest) * f64::from(value).powi(2);
            along.iter_mut().zip(direction).for_each(|(sum, part)| *sum += value * part);
        }
        diagonal + along.iter().map(|&sum| f64::from(sum).powi(2)).sum::<f64>()
    }

    /// The same with a larger diagonal, since other inputs will differ from those that were recorded.
    fn damped(&self) -> Self {
        let damping = DAMPING + DAMPING_FOR_ONE_TOKEN / self.tokens as f32;
        let mut rest: Vec<_> =
            self.rest.iter().zip(self.energy()).map(|(rest, energy)| rest + damping * energy).collect();
        let floor = (FLOOR * mean(&rest)).max(1e-6);
        rest.iter_mut().for_each(|rest| *rest += floor);
        Self { rest, directions: self.directions.clone(), ..*self }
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

    /// The columns by block. Those with the most energy go first, while there are many left to make up for them.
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

/// How to round any row of one layer.
pub(crate) struct Guide {
    /// In the order in which they are rounded.
    pub blocks: Vec<Block>,
}

pub(crate) struct Block {
    /// Its first column.
    pub start: usize,
    /// In the order in which they are rounded.
    pub columns: Vec<Column>,
}

#[derive(Clone)]
pub(crate) struct Column {
    /// Its place in the block.
    pub offset: usize,
    /// What a squared error here costs, once the later columns have made up for it as far as they can.
    pub cost: f32,
    /// How its value is to shift for the drift at the start of its block.
    pub for_drift: [f32; RANK],
    /// How it is to shift further for the error of each earlier column of the block.
    pub for_errors: [f32; MX_BLOCK],
    /// What its own error adds to the drift.
    pub direction: [f32; RANK],
}

impl Guide {
    pub fn new(moment: &Moment, scheme: Scheme) -> Self {
        let mut moment = moment.damped();
        if scheme.rotation > 1 {
            moment = moment.rotated(scheme.rotation);
        }
        let order = moment.order(if scheme.family == Family::Mx { MX_BLOCK } else { BLOCK });
        // After the last column nothing is left to make up for the drift, so all of it counts.
        let mut drift_cost = std::array::from_fn(|row| std::array::from_fn(|column| f64::from(row == column)));
        let mut blocks: Vec<_> = order.iter().rev().map(|block| Block::new(&moment, block, &mut drift_cost)).collect();
        blocks.reverse();
        Self { blocks }
    }

    pub fn check_amax(amax: f32) -> Result<f32, NonFinite> {
        if amax < LARGEST_WEIGHT { Ok(amax) } else { Err(NonFinite) }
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
            let source = |column: &Column| row[block.start + column.offset];
            let expected: Vec<_> =
                block.columns.iter().map(|column| add_products(source(column), &column.for_drift, &drift)).collect();
            let (scale, mut errors) = (choose(block, &expected), Vec::new());
            for (column, &expected) in block.columns.iter().zip(&expected) {
                let decoded =
                    round(scale, block.start + column.offset, add_products(expected, &column.for_errors, &errors));
                errors.push(decoded - expected);
                for (drift, part) in drift.iter_mut().zip(column.direction) {
                    *drift = part.mul_add(decoded - source(column), *drift);
                }
            }
        }
    }
}

fn add_products(start: f32, factors: &[f32], values: &[f32]) -> f32 {
    factors.iter().zip(values).fold(start, |sum, (factor, &value)| factor.mul_add(value, sum))
}

type Wide = [f64; RANK];

impl Block {
    /// A drift `z` costs `z' drift_cost z`: on entry after this block, and on return before it.
    fn new(moment: &Moment, columns: &[usize], drift_cost: &mut [Wide; RANK]) -> Self {
        let start = columns.iter().copied().min().unwrap_or(0);
        let directions: Vec<Wide> = columns.iter().map(|&column| moment.directions[column].map(f64::from)).collect();
        // Each column's cost, and its best shift for the drift that it meets.
        let (mut costs, mut shifts) = (vec![0.0; columns.len()], vec![[0.0; RANK]; columns.len()]);
        for (turn, direction) in directions.iter().enumerate().rev() {
            let mut pull = [0.0; RANK];
            drift_cost.iter().zip(direction).for_each(|(row, &part)| add_multiple(&mut pull, row, part));
            costs[turn] = f64::from(moment.rest[columns[turn]]) + dot(direction, &pull);
            add_multiple(&mut shifts[turn], &pull, -costs[turn].recip());
            drift_cost.iter_mut().zip(pull).for_each(|(row, part)| add_multiple(row, &shifts[turn], part));
        }
        // That drift is the block's first, plus the shifts and errors of the columns before.
        let column = |turn: usize| {
            let (own, mut for_errors) = (shifts[turn], [0.0; MX_BLOCK]);
            for earlier in 0..turn {
                let (share, shift) = (dot(&own, &directions[earlier]), shifts[earlier]);
                add_multiple(&mut shifts[turn], &shift, share);
                for_errors[earlier] = share as f32;
            }
            let (for_drift, direction) = (shifts[turn].map(|part| part as f32), moment.directions[columns[turn]]);
            Column { offset: columns[turn] - start, cost: costs[turn] as f32, for_drift, for_errors, direction }
        };
        Self { start, columns: (0..columns.len()).map(column).collect() }
    }
}

fn add_multiple(sums: &mut Wide, values: &Wide, factor: f64) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value * factor);
}

/// Four running sums, which the compiler may keep in one vector.
fn dot(a: &Wide, b: &Wide) -> f64 {
    let mut sums = [0.0; 4];
    for (a, b) in a.as_chunks::<4>().0.iter().zip(b.as_chunks::<4>().0) {
        (0..4).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.iter().sum()
}

/// What guided rounding multiplies by, where plain rounding divides by `scale`.
pub(crate) fn inverse(scale: f32) -> f32 {
    scale.recip().min(f32::MAX)
}
