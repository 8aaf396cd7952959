//! The recorded statistics of one layer input, and the second moment that they approximate.

use std::fmt;
use std::sync::Arc;

use indexmap::IndexMap;
use safetensors::Dtype;

use super::{Stored, incomplete};
use crate::format::Moment;
use crate::format::feedback::RANK;
use crate::support::error::Result;
use crate::support::float_mode::with_ieee_floats;
use crate::support::shared_file::SharedFile;

/// The tensors that may accompany an `energy` tensor.
pub(super) const PARTS: [&str; 4] = ["directions", "rotated_directions", "amax", "tokens"];
/// No model has wider layers, and calibrated rounding needs about 300 bytes per column.
const MAX_WIDTH: usize = 1 << 18;
const MAX_COLUMNS: usize = 1 << 24;
/// The directions explain at most all of a column's energy, plus some rounding error.
const LARGEST_SHARE: f32 = 1.05;
/// Headroom for inputs larger than the recorded ones. Activations use float formats, so it costs little precision.
const MARGIN: f32 = 4.0;
/// An entry has outlier tokens if one value is this many times the norm of a typical token, and [`CONCENTRATED`] also
/// applies.
const OUTLIER_RATIO: f32 = 8.0;
/// The minimum ratio of the columns' mean energy to their median, in an entry with outlier tokens.
const CONCENTRATED: f32 = 16.0;
/// A very short recording is weighed against this many tokens of white noise.
const PRIOR_TOKENS: f32 = 64.0;

/// An expert with fewer tokens than this is not calibrated, because so few say nothing about the other tokens it will
/// get.
const MIN_EXPERT_TOKENS: u64 = 128;

pub(crate) struct InputStats {
    file: Arc<SharedFile>,
    /// The energy of each column, with stacked experts concatenated. An importance matrix has only this.
    energy: Stored,
    directions: Option<Stored>,
    rotated_directions: Option<Stored>,
    amax: Option<f32>,
    /// The number of recorded tokens, or 0 if it is unknown. For stacked experts it is the mean.
    pub tokens: u64,
    /// The number of tokens that each expert saw. It is empty unless the entry is a recording of stacked experts.
    expert_tokens: Vec<u64>,
    pub findings: Findings,
}

/// What checking an entry's values has shown.
#[derive(Clone, Copy)]
pub(crate) struct Findings {
    /// Whether a few outlier tokens dominate the statistics. Calibrating for those few would harm the model.
    pub has_outlier_tokens: bool,
    /// About how much of the squared error of the layer's output is left by calibrated rounding, from 0 to 1.
    pub remaining_error: f64,
}

impl Default for Findings {
    fn default() -> Self {
        Self { has_outlier_tokens: false, remaining_error: 1.0 }
    }
}

impl InputStats {
    /// Reads the entry `key`. `is_limited` means that the recorder capped the magnitude of each token. Its values
    /// are checked unless the result is `known`.
    pub(super) fn read(
        file: &Arc<SharedFile>,
        stored: &IndexMap<String, Stored>,
        key: &str,
        is_limited: bool,
        known: Option<Findings>,
    ) -> Result<Self> {
        let part = |kind: &str| stored.get(&format!("{kind}/{key}")).cloned();
        let energy = stored[&format!("energy/{key}")].clone();
        let required = |kind: &str| part(kind).ok_or_else(|| energy.fault(format!("has no matching {kind} tensor")));
        let (amax, tokens) = (required("amax")?, required("tokens")?);
        let experts = tokens.0.elements();
        let most = MAX_WIDTH.saturating_mul(experts.max(1)).min(MAX_COLUMNS);
        if !matches!(*energy.0.shape(), [columns] if (1..=most).contains(&columns)) {
            return Err(energy.fault(format!("must be a vector of 1 to {most} values")));
        }
        let largest = if amax.0.elements() == 1 { amax.floats(file)?[0] } else { -1.0 };
        if !(0.0..f32::MAX / MARGIN).contains(&largest) {
            return Err(amax.fault("must be one non-negative number"));
        }
        let is_valid = tokens.0.dtype() == Dtype::I64 && energy.0.elements().is_multiple_of(experts);
        let bytes = if is_valid { tokens.bytes(file)? } else { Vec::new() };
        let counts: Vec<u64> = bytes.as_chunks::<8>().0.iter().map(|&bytes| u64::from_le_bytes(bytes)).collect();
        let count = counts.iter().copied().max().unwrap_or(0);
        if !(1..=i64::MAX as u64).contains(&count) {
            return Err(tokens.fault("must be one positive I64, or one I64 for each expert"));
        }
        let (directions, rotated_directions) = (Some(required("directions")?), part("rotated_directions"));
        let mut entry = Self {
            file: file.clone(),
            energy,
            directions,
            rotated_directions,
            amax: Some(largest),
            tokens: counts.iter().copied().fold(0, u64::saturating_add).div_ceil(experts as u64),
            expert_tokens: if experts > 1 { counts } else { Vec::new() },
            findings: known.unwrap_or_default(),
        };
        if known.is_some() {
            return Ok(entry);
        }
        let energy = entry.read_energy()?;
        // The largest value alone adds this much to its column's energy, which even F16 can hold.
        let needs_energy = largest * largest / count as f32 > 1e-6;
        let has_energy = energy.iter().any(|&value| value > 0.0);
        if needs_energy && !has_energy {
            return Err(incomplete(format_args!("'{}'", entry.energy.0.name())));
        }
        if has_energy && largest == 0.0 {
            return Err(incomplete(format_args!("'{}'", amax.0.name())));
        }
        entry.findings.has_outlier_tokens = !is_limited && has_outlier_tokens(energy.clone(), largest);
        // Both sets are checked. The last is the one for the rotated formats, which a budget prefers.
        let mut sets = entry.directions.iter().chain(&entry.rotated_directions);
        let directions = sets.try_fold(Vec::new(), |_, set| entry.read_directions(set))?;
        if !entry.findings.has_outlier_tokens {
            entry.findings.remaining_error = remaining_error(&energy, &directions);
        }
        Ok(entry)
    }

    pub(super) fn diagonal(file: &Arc<SharedFile>, energy: Stored, tokens: u64) -> Result<Self> {
        if !(1..=MAX_COLUMNS).contains(&energy.0.elements()) {
            return Err(energy.fault(format!("must have 1 to {MAX_COLUMNS} values")));
        }
        let entry = Self {
            file: file.clone(),
            energy,
            directions: None,
            rotated_directions: None,
            amax: None,
            tokens,
            expert_tokens: Vec::new(),
            findings: Findings::default(),
        };
        entry.read_energy()?;
        Ok(entry)
    }

    /// Returns the total number of columns over all experts.
    pub fn columns(&self) -> usize {
        self.energy.0.elements()
    }

    pub fn fits(&self, experts: usize, width: usize) -> bool {
        let has_these_experts = self.directions.is_none() || experts == self.expert_tokens.len().max(1);
        self.columns() == experts * width && width <= MAX_WIDTH && has_these_experts
    }

    pub fn is_stacked(&self) -> bool {
        !self.expert_tokens.is_empty()
    }

    /// Returns the statistics of one of the stacked experts. They have no amax, because only the stack's was recorded.
    pub fn of_expert(&self, expert: usize) -> Option<Self> {
        let (tokens, experts) = (*self.expert_tokens.get(expert)?, self.expert_tokens.len());
        let part = |all: &Stored| all.part(expert, experts);
        Some(Self {
            file: self.file.clone(),
            energy: part(&self.energy)?,
            directions: self.directions.as_ref().and_then(part),
            rotated_directions: None,
            amax: None,
            expert_tokens: vec![tokens],
            ..*self
        })
    }

    /// Whether the statistics are fit for smoothing. In an importance matrix, a few outlier tokens may dominate a
    /// column.
    pub fn allows_smoothing(&self) -> bool {
        self.directions.is_some() && !self.findings.has_outlier_tokens
    }

    /// Returns the largest magnitude that a scale for this input must cover.
    pub fn reach(&self) -> Option<f32> {
        self.amax.map(|amax| amax * MARGIN)
    }

    /// The moment of each expert's inputs, for a format that rotates or for one that does not.
    pub fn moments(&self, width: usize, is_rotated: bool) -> Result<Vec<Moment>> {
        let uncalibrated = || Moment::diagonal(&vec![1.0; width]);
        if self.findings.has_outlier_tokens {
            return Ok((0..self.columns() / width).map(|_| uncalibrated()).collect());
        }
        let read = || {
            let mut energy = self.read_energy()?;
            Ok(match self.rotated_directions.as_ref().filter(|_| is_rotated).or(self.directions.as_ref()) {
                Some(set) => {
                    let mut directions = self.read_directions(set)?;
                    let counts = if self.is_stacked() { &self.expert_tokens[..] } else { &[self.tokens] };
                    let moment = |((energy, directions), &tokens): ((&mut [f32], &mut [[f32; RANK]]), &u64)| {
                        if self.is_stacked() && tokens < MIN_EXPERT_TOKENS {
                            return uncalibrated();
                        }
                        shrink_towards_white_noise(energy, directions, tokens);
                        Moment::new(energy, directions.to_vec(), tokens)
                    };
                    energy.chunks_mut(width).zip(directions.chunks_mut(width)).zip(counts).map(moment).collect()
                }
                None => energy.chunks(width).map(Moment::diagonal).collect(),
            })
        };
        with_ieee_floats(read).map_err(|failure: crate::support::error::Error| failure.within(self.file.path.display()))
    }

    pub(super) fn read_energy(&self) -> Result<Vec<f32>> {
        let energy = self.energy.floats(&self.file)?;
        if energy.iter().any(|&value| value < 0.0) {
            Err(self.energy.fault("contains a negative value"))
        } else {
            Ok(energy)
        }
    }

    fn read_directions(&self, set: &Stored) -> Result<Vec<[f32; RANK]>> {
        let rank = match *set.0.shape() {
            [width, rank @ 1..=RANK] if width == self.columns() => rank,
            _ => return Err(set.fault(format!("must have {} rows, and 1 to {RANK} columns", self.columns()))),
        };
        let padded = |row: &[f32]| std::array::from_fn(|number| row.get(number).copied().unwrap_or(0.0));
        let directions: Vec<[f32; RANK]> = match set.floats(&self.file)? {
            floats if rank == RANK && floats.capacity() == floats.len() => bytemuck::cast_vec(floats),
            floats => floats.chunks(rank).map(padded).collect(),
        };
        if directions.iter().any(|row| Moment::share(row) > LARGEST_SHARE) {
            return Err(set.fault("has a row that is longer than 1"));
        }
        Ok(directions)
    }
}

/// A few tokens leave some columns almost unused that other inputs do use, and the rounding would push its errors into
/// those columns. So the second moment is mixed with a multiple of the identity, whose share falls as tokens are added.
fn shrink_towards_white_noise(energy: &mut [f32], directions: &mut [[f32; RANK]], tokens: u64) {
    if tokens >= Moment::TOKENS_WITHOUT_PRIOR {
        return;
    }
    let prior = PRIOR_TOKENS * (1.0 - tokens as f32 / Moment::TOKENS_WITHOUT_PRIOR as f32);
    let share = prior / (prior + tokens as f32);
    let mean = (energy.iter().copied().map(f64::from).sum::<f64>() / energy.len() as f64) as f32;
    for (energy, direction) in energy.iter_mut().zip(directions) {
        let recorded = (1.0 - share) * *energy;
        *energy = recorded + share * mean;
        // The directions are relative to the column's energy, and explain none of the noise.
        let factor = if *energy > 0.0 { (recorded / *energy).sqrt() } else { 0.0 };
        direction.iter_mut().for_each(|part| *part *= factor);
    }
}

/// Calibrated rounding cancels most of the error along the directions, and none of the rest.
fn remaining_error(energy: &[f32], directions: &[[f32; RANK]]) -> f64 {
    const LEFT_ALONG_DIRECTIONS: f64 = 0.1;
    let total: f64 = energy.iter().copied().map(f64::from).sum();
    let explained = |(energy, direction)| f64::from(energy * Moment::share(direction).min(1.0));
    let along: f64 = energy.iter().zip(directions).map(explained).sum();
    if total > 0.0 { 1.0 - (1.0 - LEFT_ALONG_DIRECTIONS) * along / total } else { 1.0 }
}

fn has_outlier_tokens(mut energy: Vec<f32>, amax: f32) -> bool {
    energy.retain(|&value| value > 0.0);
    let columns = energy.len();
    if columns == 0 {
        return false;
    }
    let total: f64 = energy.iter().copied().map(f64::from).sum();
    let median = *energy.select_nth_unstable_by(columns / 2, f32::total_cmp).1;
    // The squared norm of a token that is as large in every column as most are in the median one.
    let typical = f64::from(median) * columns as f64;
    f64::from(amax / OUTLIER_RATIO).powi(2) > typical && total > f64::from(CONCENTRATED) * typical
}

impl fmt::Debug for InputStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.energy.0.name())
    }
}
