//! Finds the zeros that an unfinished download leaves in a file that was given its full size in advance.
//!
//! Real models contain zeros too, in zero-initialized layers and padding rows. Those zeros start at tensor or row
//! boundaries, while a download can stop anywhere. So this module samples the file and examines each place where data
//! turns into zeros.

use std::path::PathBuf;

use crate::model::dialect::Fault;
use crate::support::error::{Error, Result, error};
use crate::support::message::Code;
use crate::support::shared_file::SharedFile;
use crate::table::TensorInfo;

/// The size of one sample, which is also the shortest gap that can be found.
const SAMPLE_BYTES: u64 = 4096;

/// How closely a file is sampled.
#[derive(Clone, Copy)]
pub(super) enum Sampling {
    /// A few hundred samples at most, which is cheap even if the file is not in the page cache.
    Sparse,
    /// For a caller that reads the whole file anyway.
    Dense,
}

/// A tensor, and its position in the file.
type Placed<'a> = (&'a TensorInfo, u64);

/// The place where a file's data turns into zeros.
pub(super) struct Gap {
    path: PathBuf,
    tensor: String,
    offset: u64,
}

impl Gap {
    pub fn into_error(self) -> Error {
        error!(InvalidFile, "{}", self.text()).in_tensor(&self.tensor).within(self.path.display())
    }

    pub fn into_fault(self) -> Fault {
        Fault::new(&self.tensor, Code::IncompleteFile.message(format!("{}: {}", self.path.display(), self.text())))
    }

    fn text(&self) -> String {
        let advice = "The download is probably incomplete. Let it finish, or download the file again";
        format!("the data turns into zeros at byte {} of the file. {advice}", self.offset)
    }
}

/// Finds the first gap, if the file is probably incomplete. `tensors` must be sorted by offset.
pub(super) fn find_gap(file: &SharedFile, tensors: &[Placed], sampling: Sampling) -> Result<Option<Gap>> {
    const MIN_SAMPLES: u64 = 32;
    const MAX_SPARSE_SAMPLES: u64 = 256;
    const DENSE_STRIDE: u64 = 256 << 10;
    let (Some(&(_, start)), Some(end)) = (tensors.first(), tensors.iter().copied().map(end_of).max()) else {
        return Ok(None);
    };
    if end - start < 2 * SAMPLE_BYTES {
        return Ok(None);
    }
    let (data, last) = (Data { file, tensors, start, len: end - start }, end - SAMPLE_BYTES);
    let stride = match (sampling, data.len.div_ceil(MIN_SAMPLES).min(DENSE_STRIDE)) {
        (Sampling::Sparse, stride) => stride.max(data.len.div_ceil(MAX_SPARSE_SAMPLES)),
        (Sampling::Dense, stride) => stride,
    };
    let mut filled = None;
    for position in (start..last).step_by(stride as usize).chain([last]) {
        if !data.is_zero(position, SAMPLE_BYTES)? {
            filled = Some(position);
        } else if let Some(filled) = filled.take() {
            let edge = data.edge_between(filled, position)?;
            if let Some(info) = data.cut_tensor(edge)? {
                return Ok(Some(Gap { path: file.path.clone(), tensor: info.name().to_owned(), offset: edge }));
            }
        }
    }
    Ok(None)
}

fn end_of((info, offset): Placed) -> u64 {
    offset + info.byte_len() as u64
}

struct Data<'a> {
    file: &'a SharedFile,
    tensors: &'a [Placed<'a>],
    start: u64,
    len: u64,
}

impl<'a> Data<'a> {
    /// Reads `len` bytes, but no more than one sample.
    fn sample(&self, position: u64, len: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len.min(SAMPLE_BYTES) as usize];
        self.file.read_at(position, &mut bytes)?;
        Ok(bytes)
    }

    /// Whether the range is zero at its start, middle and end.
    fn is_zero(&self, position: u64, len: u64) -> Result<bool> {
        let last = len.saturating_sub(SAMPLE_BYTES);
        for step in [0, last, last / 2].into_iter().take(if last == 0 { 1 } else { 3 }) {
            if self.sample(position + step, len)?.iter().any(|&byte| byte != 0) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Finds the first byte of a run of zeros, by bisecting between a sample with data and a later all-zero one.
    fn edge_between(&self, mut filled: u64, mut empty: u64) -> Result<u64> {
        while empty - filled > 1 {
            let middle = filled.midpoint(empty);
            if self.is_zero(middle, SAMPLE_BYTES)? {
                empty = middle;
            } else {
                filled = middle;
            }
        }
        Ok(empty)
    }

    /// Returns the first damaged tensor, unless the zeros that start at `edge` look like those of a real model.
    fn cut_tensor(&self, edge: u64) -> Result<Option<&'a TensorInfo>> {
        // The last few values of any tensor may be zero.
        const CHANCE_ZEROS: u64 = 32;
        // A file with less data than this before its zeros, such as only a few scales, is a placeholder.
        const MIN_DOWNLOADED: u64 = 16 << 10;
        let ahead = &self.tensors[self.tensors.partition_point(|&tensor| end_of(tensor) < edge + CHANCE_ZEROS)..];
        let Some((&(info, offset), rest)) = ahead.split_first() else { return Ok(None) };
        let (is_inside, remaining) = (offset < edge, end_of((info, offset)) - edge.max(offset));
        if is_inside && self.is_mid_row((info, offset), edge)? {
            return Ok(Some(info));
        }
        let is_gap = self.is_zero(edge.max(offset), remaining)?
            && if is_inside && remaining >= SAMPLE_BYTES {
                // Padding rows may be followed by one all-zero layer by chance, but rarely by two.
                self.starts_with_zeros(rest, 2, 0)?
            } else {
                // An untrained ControlNet has many zero layers in a row, but they are a small part of it.
                let has_weights = edge - self.start >= MIN_DOWNLOADED;
                has_weights && self.starts_with_zeros(if is_inside { rest } else { ahead }, 8, self.len / 4)?
            };
        Ok(is_gap.then_some(info))
    }

    /// Whether `edge` is in the middle of a row, between a row of dense data and a row of zeros.
    fn is_mid_row(&self, tensor: Placed, edge: u64) -> Result<bool> {
        const MIN_MISSING_BYTES: u64 = 32;
        let (info, offset) = tensor;
        let rows: usize = match info.shape() {
            [] | [_] => 1,
            [rows @ .., _] if rows.len() <= 2 => rows.iter().product(),
            [filters, ..] => *filters,
        };
        let row = (info.byte_len() / rows) as u64;
        let Some(column) = (edge - offset).checked_rem(row) else { return Ok(false) };
        let (missing, next) = (row - column, edge - column + row);
        if column == 0 || missing < MIN_MISSING_BYTES || edge - offset < row {
            return Ok(false);
        }
        // A sparse matrix, or one with columns of padding, has these zeros in the previous row too.
        let above = self.sample(edge - row, missing)?;
        let is_dense = 3 * above.iter().filter(|&&byte| byte != 0).count() > above.len();
        Ok(is_dense && self.is_zero(edge, missing)? && self.is_zero(next, row.min(end_of(tensor) - next))?)
    }

    /// Whether the leading all-zero tensors include at least `min_matrices` matrices and `min_bytes` bytes.
    fn starts_with_zeros(&self, tensors: &[Placed], min_matrices: usize, min_bytes: u64) -> Result<bool> {
        let (mut matrices, mut bytes) = (0, 0);
        for &(info, offset) in tensors {
            let len = info.byte_len() as u64;
            if !self.is_zero(offset, len)? {
                break;
            }
            matrices += usize::from(info.shape().len() >= 2 && len >= SAMPLE_BYTES);
            bytes += len;
            if matrices >= min_matrices && bytes >= min_bytes {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
