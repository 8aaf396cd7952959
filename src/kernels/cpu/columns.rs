//! Transposes rows or blocks, so that each lane holds one of them and each vector holds one of their columns.

use super::Floats;
use super::codes::{Float, for_source, prefetch};
use super::lanewise::Lanewise;
use super::vector::{MAX_LANES, Vector, first, lanes, transpose};
use crate::format::{Element, ErrorFeedback, magnitude};

/// Loads sixteen columns. `row` returns the bytes of a lane's row, from the first of those columns on.
#[inline(always)]
pub(super) fn load<'a, V: Vector, F: Float>(row: impl Fn(usize) -> &'a [u8]) -> [V; 16] {
    if F::ELEMENT == Element::Bf16 {
        // Transposing pairs of values takes half the shuffles.
        let pairs = transpose(lanes!(i in 8 => V::of_eights(|eight| first(row(8 * eight + i)))));
        return lanes!(i in 16 => match i % 2 {
            0 => pairs[i / 2].shift_left(16),
            _ => pairs[i / 2].and(V::splat_bits(0xffff_0000)),
        });
    }
    let mut columns = [V::splat_bits(0); 16];
    for (half, columns) in columns.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        *columns = transpose(lanes!(i in 8 => match F::ELEMENT {
            Element::F16 => V::widen_f16_eights(|eight| first(&row(8 * eight + i)[16 * half..])),
            _ => V::of_eights(|eight| first(&row(8 * eight + i)[32 * half..])),
        }));
    }
    columns
}

/// Loads each of `batch`'s blocks into a lane, and returns the largest magnitude. Missing blocks repeat the last.
#[inline(always)]
pub(super) fn load_blocks<V: Vector>(batch: Floats, columns: &mut [Lanewise<V>]) -> f32 {
    prefetch::<V>(batch.bytes, batch.bytes.len());
    let (size, last) = (columns.len(), batch.len() - columns.len());
    load_from(batch, &std::array::from_fn(|lane| (lane * size).min(last)), columns)
}

/// Loads the importance of the blocks of a batch that starts at value `start` of a matrix.
#[inline(always)]
pub(super) fn load_importance<V: Vector>(feedback: &ErrorFeedback, start: usize, columns: &mut [Lanewise<V>]) {
    let (size, width) = (columns.len(), feedback.importance.len());
    let mut next = start % width;
    let starts = std::array::from_fn(|_| {
        let column = next;
        next = if column + size == width { 0 } else { column + size };
        column
    });
    load_from(Floats { element: Element::F32, bytes: bytemuck::cast_slice(&feedback.importance) }, &starts, columns);
}

/// Loads the block at each of `starts` into a lane, and returns the largest magnitude. It is compiled only once.
#[inline(always)]
fn load_from<V: Vector>(values: Floats, starts: &[usize; MAX_LANES], columns: &mut [Lanewise<V>]) -> f32 {
    #[inline(always)]
    fn kernel<V: Vector, F: Float>(bytes: &[u8], starts: &[usize; MAX_LANES], columns: &mut [Lanewise<V>]) -> f32 {
        let (mut blocks, mut maxima) = ([bytes; MAX_LANES], V::splat(0.0));
        for (block, start) in blocks[..V::LANES].iter_mut().zip(starts) {
            *block = &bytes[start * F::SIZE..][..columns.len() * F::SIZE];
        }
        for (part, columns) in columns.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let loaded = load::<V, F>(|lane| &blocks[lane][16 * part * F::SIZE..][..16 * F::SIZE]);
            for (column, values) in columns.iter_mut().zip(loaded) {
                (column.0, maxima) = (values, maxima.max_bits(values.abs()));
            }
        }
        magnitude::amax(maxima.floats())
    }
    V::apart(
        #[inline(always)]
        || for_source!(values.element, kernel(values.bytes, starts, columns)),
    )
}

/// Joins the codes of four columns, which are below 256, into a word.
#[inline(always)]
pub(super) fn join_bytes<V: Vector>([a, b, c, d]: [V; 4]) -> V {
    a.or(b.shift_left(8)).or(c.shift_left(16)).or(d.shift_left(24))
}

/// Stores eight words of each lane in that lane's row. The rows start `stride` bytes apart.
#[inline(always)]
pub(super) fn store_words<V: Vector>(words: [V; 8], rows: &mut [u8], stride: usize) {
    for (lane, bytes) in transpose(words).iter().enumerate() {
        for (eight, bytes) in bytemuck::bytes_of(bytes).chunks_exact(32).enumerate() {
            rows[(8 * eight + lane) * stride..][..32].copy_from_slice(bytes);
        }
    }
}
