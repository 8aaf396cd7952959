//! Turns a matrix that is stored as `[in, out]` into the `[out, in]` that the kernels read.

use super::storage::Source;
use super::workers;
use crate::support::error::Result;
use crate::support::memory::{Device, Scratch, advise_huge_pages};

/// A tile's rows are whole cache lines. Matrix rows are a power of two apart, so a line is evicted before it is reused.
const TILE: usize = 32;
/// The number of source rows that are read, and split among threads, at a time.
const ROWS_AT_ONCE: usize = 16 * TILE;

/// Returns the transpose of a small matrix with `columns` columns, such as a plane of scales.
pub(crate) fn transposed<T: Copy>(values: &[T], columns: usize) -> Vec<T> {
    (0..columns).flat_map(|column| values[column..].iter().step_by(columns).copied()).collect()
}

pub(crate) struct Transposer {
    threads: usize,
    band: Scratch,
    result: Scratch,
}

impl Transposer {
    pub fn new(threads: usize) -> Self {
        Self { threads, band: Scratch::default(), result: Scratch::default() }
    }

    /// `source` has `rows` rows of elements of `size` bytes, 2 or 4. `download` fetches a part of it from a GPU.
    pub fn transposed(
        &mut self,
        source: Source,
        rows: usize,
        size: usize,
        download: impl Fn(Source) -> Result<Vec<u8>>,
    ) -> Result<&[u8]> {
        let (result, row_bytes) = (self.result.bytes(source.len)?, source.len / rows);
        let columns = row_bytes / size;
        advise_huge_pages(result);
        for first in (0..rows).step_by(ROWS_AT_ONCE) {
            let part = source.slice(first * row_bytes, ROWS_AT_ONCE.min(rows - first) * row_bytes);
            let downloaded = (part.device() != Device::Cpu).then(|| download(part)).transpose()?;
            let band = downloaded.as_deref().map_or(part, Source::of_bytes).read(&mut self.band)?;
            let strips: Vec<_> = (0..).step_by(TILE).zip(result.chunks_mut(TILE * rows * size)).collect();
            // Starting a thread costs as much as transposing a few hundred kilobytes.
            let threads = self.threads.min(band.len().div_ceil(1 << 20));
            workers::for_each(threads, strips, &mut |_| Ok(()), |(): &mut (), (column, out)| {
                let strip = Strip { columns, column, rows, first };
                if size == 2 {
                    strip.fill::<2>(band, out)
                } else {
                    strip.fill::<4>(band, out)
                }
                Ok(0)
            })?;
        }
        Ok(result)
    }
}

/// A strip of the source, one tile wide, that starts at `column` and row `first`. The source is `rows` x `columns`.
struct Strip {
    columns: usize,
    column: usize,
    rows: usize,
    first: usize,
}

impl Strip {
    /// `out` is the rows of the result that these columns become.
    fn fill<const SIZE: usize>(&self, band: &[u8], out: &mut [u8]) {
        let (band, out) = (band.as_chunks::<SIZE>().0, out.as_chunks_mut::<SIZE>().0);
        let (width, mut tile) = (out.len() / self.rows, [[[0; SIZE]; TILE]; TILE]);
        for (start, rows) in (self.first..).step_by(TILE).zip(band.chunks(TILE * self.columns)) {
            for (line, row) in tile.iter_mut().zip(rows.chunks(self.columns)) {
                line[..width].copy_from_slice(&row[self.column..][..width]);
            }
            let height = rows.len() / self.columns;
            for (column, out) in (0..TILE).zip(out.chunks_mut(self.rows)) {
                out[start..][..height].iter_mut().zip(&tile).for_each(|(out, line)| *out = line[column]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_element_moves_to_its_mirror_place() {
        let (rows, columns) = (ROWS_AT_ONCE + TILE + 3, 20 * TILE + 5);
        let values: Vec<u32> = (0..(rows * columns) as u32).collect();
        let (source, mut transposer) = (Source::of_bytes(bytemuck::cast_slice(&values)), Transposer::new(2));
        let result: &[u32] = bytemuck::cast_slice(transposer.transposed(source, rows, 4, |_| unreachable!()).unwrap());
        assert!((0..result.len()).all(|at| result[at] == values[at % rows * columns + at / rows]));
    }
}
