//! Turns a matrix that is stored as `[in, out]` into the `[out, in]` that the kernels read.

use super::storage::Source;
use crate::error::Result;
use crate::memory::Scratch;

/// So many of the source's rows give runs of a cache line or two in the result.
const ROWS_AT_ONCE: usize = 64;

/// `source` has `rows` rows of elements of `size` bytes, 2 or 4. `read` fetches a part of it.
pub(crate) fn transposed<'s>(
    source: Source,
    rows: usize,
    size: usize,
    read: impl Fn(Source) -> Result<Vec<u8>>,
    scratch: &'s mut Scratch,
) -> Result<&'s [u8]> {
    let (result, row_bytes) = (scratch.bytes(source.len)?, source.len / rows);
    for first in (0..rows).step_by(ROWS_AT_ONCE) {
        let band = read(source.slice(first * row_bytes, ROWS_AT_ONCE.min(rows - first) * row_bytes))?;
        match size {
            2 => scatter::<2>(&band, result, first, rows),
            _ => scatter::<4>(&band, result, first, rows),
        }
    }
    Ok(result)
}

/// Writes the rows of `band` as the columns of `result` from `first` on. `result` is `width` wide.
fn scatter<const SIZE: usize>(band: &[u8], result: &mut [u8], first: usize, width: usize) {
    let (band, result) = (band.as_chunks::<SIZE>().0, result.as_chunks_mut::<SIZE>().0);
    let height = result.len() / width;
    for (row, out) in result.chunks_exact_mut(width).enumerate() {
        out[first..].iter_mut().zip(band[row..].iter().step_by(height)).for_each(|(out, value)| *out = *value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_element_moves_to_its_mirror_place() {
        let (rows, columns) = (ROWS_AT_ONCE + 3, 5);
        let values: Vec<u16> = (0..(rows * columns) as u16).collect();
        let (source, mut scratch) = (Source::of_bytes(bytemuck::cast_slice(&values)), Scratch::default());
        let result: &[u16] = bytemuck::cast_slice(transposed(source, rows, 2, |s| s.to_vec(), &mut scratch).unwrap());
        assert!((0..result.len()).all(|at| result[at] == values[at % rows * columns + at / rows]));
    }
}
