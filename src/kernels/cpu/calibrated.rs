//! Vectorized calibrated rounding. Rows are independent and share all factors, so each lane processes one row.
//!
//! Most of the work is two small matmuls per block: one maps the residual to shifts, and the other maps the errors back
//! to the residual.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::mem::replace;

use super::codes::{Code, F32, Float, I4, for_source, pack_nibbles, prefetch};
use super::columns::{self, join_bytes, store_words};
use super::grids::{self, Grid, Scale, Site, Tall, VECTORS};
use super::vector::{MAX_LANES, Vector, lanes};
use super::{Floats, Run, grouped, int_groups, rotation};
use crate::format::family::grouped::{Levels, Tables};
use crate::format::family::tiles::tile_scale;
use crate::format::feedback::{BLOCK, Block, Column, RANK};
use crate::format::{BlockType, Element, Encoding, ErrorFeedback, Grouped, NonFinite, Planes};

/// The most rows that are rounded together.
pub(super) const ROWS: usize = MAX_LANES * VECTORS;

/// Returns the floats needed for the tiles and their alignment, plus the codes of one vector's rows.
pub(super) fn scratch_len(width: usize) -> usize {
    ROWS * width + MAX_LANES + MAX_LANES * width.next_multiple_of(32) / 4
}

/// Rounds again with error feedback, keeping the scales that the plain kernel wrote.
#[inline(always)]
pub(super) fn encode_fixed<V: Vector, C: Code>(feedback: &ErrorFeedback, run: Run) -> Result<(), NonFinite> {
    let Run { encoding, values, scratch, planes: Planes([codes, tile_scales, row_scales, ..]), .. } = run;
    let last_row = values.len() / encoding.width - 1;
    let scale_at = |row: usize, column| match (row_scales.is_empty(), tile_scales.is_empty()) {
        (false, _) => Element::F32.read(row_scales, row.min(last_row), false),
        (true, false) => tile_scale(tile_scales, encoding.width, row.min(last_row), column),
        (true, true) => encoding.tensor_scale,
    };
    let work = Work { encoding, feedback, values, scratch, block_scales: &mut [] };
    work.round::<V, BLOCK>(&grids::Fixed { code: PhantomData::<C>, scale_at }, store::<V, C>(encoding, codes))
}

/// Encodes the families that store one scale byte per block of `SIZE` values.
#[inline(always)]
pub(super) fn encode_blocks<V: Vector, G: Grid<SIZE>, const SIZE: usize>(
    grid: G,
    feedback: &ErrorFeedback,
    run: Run,
) -> Result<(), NonFinite> {
    let Run { encoding, values, scratch, planes: Planes([codes, block_scales, ..]), .. } = run;
    Work { encoding, feedback, values, scratch, block_scales }
        .round::<V, SIZE>(&grid, store::<V, G::Code>(encoding, codes))
}

#[inline(always)]
pub(super) fn encode_grouped<V: Vector>(form: Grouped, feedback: &ErrorFeedback, run: Run) -> Result<(), NonFinite> {
    let Run { encoding, values, scratch, planes: Planes([codes, block_scales, row_scales, _, codebook]), .. } = run;
    form.write_codebook(codebook);
    let (width, grid) = (
        encoding.width,
        grids::Grouped { encoding: *encoding, form, tables: Tables::of(form), levels: Levels::of(form) },
    );
    Work { encoding, feedback, values, scratch, block_scales }.round::<V, BLOCK>(
        &grid,
        #[inline(always)]
        |row, scale, unpacked| {
            Element::F32.write(row_scales, row, false, scale.to_bits());
            grouped::pack_codes::<V>(form, unpacked, 0, width, &mut codes[row * width * usize::from(form.bits) / 8..]);
        },
    )
}

/// Rounds again with error feedback, keeping the scales that are stored in the blocks.
#[inline(always)]
pub(super) fn encode_ggml<V: Vector>(
    block_type: BlockType,
    feedback: &ErrorFeedback,
    run: Run,
) -> Result<(), NonFinite> {
    let Run { encoding, values, scratch, planes: Planes([blocks, ..]), .. } = run;
    let row_bytes = blocks.len() / (values.len() / encoding.width);
    let grid = grids::Ggml { block_type, levels: block_type.levels(), row_bytes, blocks: RefCell::new(blocks) };
    Work { encoding, feedback, values, scratch, block_scales: &mut [] }.round::<V, BLOCK>(
        &grid,
        #[inline(always)]
        |row, _, codes| block_type.write_row_codes(codes, &mut grid.blocks.borrow_mut()[row * row_bytes..]),
    )
}

/// Rounds again with error feedback, keeping the scales that the plain kernel wrote.
#[inline(always)]
pub(super) fn encode_int_groups<V: Vector>(feedback: &ErrorFeedback, run: Run) -> Result<(), NonFinite> {
    let Run { encoding, values, scratch, planes: Planes([codes, scales, ..]), .. } = run;
    let (grid, even_low) =
        (int_groups::Scaled { scales, width: encoding.width }, Encoding { even_high: false, ..*encoding });
    Work { encoding, feedback, values, scratch, block_scales: &mut [] }
        .round::<V, BLOCK>(&grid, store::<V, I4>(&even_low, codes))
}

/// Stores rows of 8-bit or 4-bit codes.
#[inline(always)]
fn store<V: Vector, C: Code>(encoding: &Encoding, codes: &mut [u8]) -> impl FnMut(usize, f32, &[u8]) {
    let (row_bytes, even_high) = (C::ELEMENT.bytes(encoding.width), encoding.even_high);
    #[inline(always)]
    move |row, _, unpacked| {
        let out = &mut codes[row * row_bytes..][..row_bytes];
        if C::ELEMENT.bits() == 8 { out.copy_from_slice(unpacked) } else { pack_nibbles::<V>(unpacked, even_high, out) }
    }
}

struct Work<'a> {
    encoding: &'a Encoding,
    feedback: &'a ErrorFeedback,
    values: Floats<'a>,
    scratch: &'a mut [f32],
    /// Empty, unless each block has a byte for its scale.
    block_scales: &'a mut [u8],
}

impl Work<'_> {
    /// Rounds all rows, and calls `finish` with each row's index, its [`Grid::of_row`] and its codes, a byte each.
    #[inline(always)]
    fn round<V: Vector, const SIZE: usize>(
        self,
        grid: &impl Grid<SIZE>,
        mut finish: impl FnMut(usize, f32, &[u8]),
    ) -> Result<(), NonFinite> {
        let (width, together) = (self.encoding.width, VECTORS * V::LANES);
        // A tile is one block's columns. Once it is rounded, its first quarter holds the codes, four in a word.
        let (tiles, codes) = self.scratch.split_at_mut(together * width + MAX_LANES);
        let tiles = &mut bytemuck::pod_align_to_mut::<f32, Tall<V>>(tiles).1[..width];
        let [mut expected, mut errors] = [[[V::splat(0.0); VECTORS]; SIZE]; 2];
        for (first_row, rows) in (0..).step_by(together).zip(self.values.chunks(together * width)) {
            let (count, amax) = (rows.len() / width, load::<V>(self.encoding, rows, tiles));
            bytemuck::cast_slice(&amax).iter().try_for_each(|&amax| ErrorFeedback::check_amax(amax).map(drop))?;
            let of_rows =
                lanes!(part in VECTORS => V::from_fn(|lane| grid.of_row(amax[part].floats()[lane]).to_bits()));
            let mut residual = [[V::splat(0.0); VECTORS]; RANK];
            for (index, block) in self.feedback.blocks.iter().enumerate() {
                let columns: &[Column; SIZE] =
                    block.columns[..].try_into().expect("the width is a multiple of the block");
                let tile = &mut tiles.as_chunks_mut::<SIZE>().0[block.start / SIZE];
                if block.compensates() {
                    for (values, column) in expected.iter_mut().zip(columns) {
                        *values = tile[column.offset % SIZE];
                    }
                    add_products(&mut expected, block.for_residual(), &residual, []);
                }
                let sites = std::array::from_fn(|part| Site {
                    first_row: first_row + V::LANES * part,
                    first_column: block.start,
                    of_row: of_rows[part],
                    columns,
                });
                let scales = grid.choose_all(sites, if block.compensates() { &expected } else { tile });
                if !self.block_scales.is_empty() {
                    let bytes = lanes!(part in VECTORS => scales[part].byte);
                    for (row, &byte) in (first_row..).zip(&bytemuck::cast_slice::<V, u32>(&bytes)[..count]) {
                        self.block_scales[row * (width / SIZE) + block.start / SIZE] = byte as u8;
                    }
                }
                round_block(grid, block, &scales, tile, &mut expected, &mut errors);
                let next = self.feedback.blocks.get(index + 1).unwrap_or(block);
                // The next rows stream in while these are rounded.
                let (source_len, next_rows) = (rows.element.bytes(together * SIZE), rows.bytes.as_ptr_range().end);
                let ahead = [
                    (tiles[next.start].as_ptr().cast(), SIZE * size_of::<Tall<V>>()),
                    (next.factors.as_ptr().cast(), size_of_val(&next.factors[..])),
                    (next_rows.wrapping_add(index * source_len), source_len),
                ];
                V::prefetch(next.columns.as_ptr().cast());
                add_products(&mut residual, block.directions(), &errors, ahead);
            }
            let (codes, stride) = (bytemuck::cast_slice_mut(codes), width.next_multiple_of(32));
            for (part, of_rows) in of_rows.iter().enumerate().take(count.div_ceil(V::LANES)) {
                for (start, columns) in (0..).step_by(32).zip(tiles.chunks(32)) {
                    let words = lanes!(word in 8 => {
                        let (tile, place) = (word / (SIZE / 4), word % (SIZE / 4));
                        // A row may end after 16 of these 32 columns. The words past its end are never read.
                        columns[(tile * SIZE + place).min(columns.len() - 1)][part]
                    });
                    store_words(words, &mut codes[start..], stride);
                }
                for (lane, &of_row) in of_rows.floats().iter().enumerate().take(count - V::LANES * part) {
                    finish(first_row + V::LANES * part + lane, of_row, &codes[lane * stride..][..width]);
                }
            }
        }
        Ok(())
    }
}

/// Widens, rotates and transposes `rows` into the tiles, and returns each row's amax. Missing rows repeat the last. It
/// is compiled only once.
#[inline(always)]
fn load<V: Vector>(encoding: &Encoding, rows: Floats, tiles: &mut [Tall<V>]) -> Tall<V> {
    V::apart(
        #[inline(always)]
        || for_source!(rows.element, load_from(encoding, rows.bytes, tiles)),
    )
}

#[inline(always)]
fn load_from<V: Vector, F: Float>(encoding: &Encoding, bytes: &[u8], tiles: &mut [Tall<V>]) -> Tall<V> {
    // Each row is read in stretches of this many columns, which are rotated within the first-level cache.
    const STRETCH: usize = 256;
    let (row_bytes, rotation) = (encoding.width * F::SIZE, encoding.scheme.rotation);
    let (mut rotated, mut all_amax) = ([[0.0; STRETCH + 16]; MAX_LANES], [V::splat(0.0); VECTORS]);
    for (start, tiles) in (0..).step_by(STRETCH * F::SIZE).zip(tiles.chunks_mut(STRETCH)) {
        for (part, amax) in all_amax.iter_mut().enumerate() {
            // The same lane of the next vector is read next, or else that of the first vector in the next stretch.
            let to_next = match part + 1 < VECTORS {
                true => V::LANES * row_bytes,
                false => (STRETCH * F::SIZE).wrapping_sub(part * V::LANES * row_bytes),
            };
            let (mut rows, len) = ([bytes; MAX_LANES], tiles.len());
            for (lane, (row, rotated)) in rows[..V::LANES].iter_mut().zip(&mut rotated).enumerate() {
                let first = ((V::LANES * part + lane) * row_bytes).min(bytes.len() - row_bytes);
                *row = &bytes[first + start..][..len * F::SIZE];
                prefetch::<V>(row, to_next);
                if rotation > 1 {
                    for column in tiles.iter().skip(lane * STRETCH / V::LANES).take(STRETCH / V::LANES) {
                        V::prefetch_for_later(std::ptr::from_ref(&column[part]).cast());
                    }
                    rotation::load_part::<V, F>(row, rotation, &mut rotated[..len]);
                }
            }
            for (index, tile) in tiles.as_chunks_mut::<16>().0.iter_mut().enumerate().take(STRETCH / 16) {
                let loaded = match rotation {
                    1 => columns::load::<V, F>(|lane| &rows[lane][16 * index * F::SIZE..][..16 * F::SIZE]),
                    _ => columns::load::<V, F32>(|lane| bytemuck::cast_slice(&rotated[lane][16 * index..][..16])),
                };
                for (column, values) in tile.iter_mut().zip(loaded) {
                    (column[part], *amax) = (values, amax.max_bits(values.abs()));
                }
            }
        }
    }
    all_amax
}

/// Rounds one block. Writes the codes to the block's tile and the rounding errors to
/// `errors`, and overwrites `expected`.
#[inline(always)]
fn round_block<V: Vector, const SIZE: usize>(
    grid: &impl Grid<SIZE>,
    block: &Block,
    scales: &[Scale<V>; VECTORS],
    tile: &mut [Tall<V>; SIZE],
    expected: &mut [Tall<V>; SIZE],
    errors: &mut [Tall<V>; SIZE],
) {
    if block.compensates() {
        for (position, column) in block.columns[..SIZE].iter().enumerate() {
            let mut values = expected[position];
            // At earlier positions, `expected` now holds the decoded value minus the expected value.
            for (&factor, missed) in block.for_errors(position).iter().zip(&*expected) {
                add_product(&mut values, factor, missed);
            }
            for part in 0..VECTORS {
                let (code, decoded) = grid.round(&scales[part], values[part]);
                expected[position][part] = decoded.sub(expected[position][part]);
                errors[position][part] = decoded.sub(replace(&mut tile[column.offset % SIZE][part], code));
            }
        }
    } else {
        for (part, &scale) in scales.iter().enumerate() {
            for (errors, values) in errors.iter_mut().zip(&mut *tile) {
                let (code, decoded) = grid.round(&scale, values[part]);
                errors[part] = decoded.sub(replace(&mut values[part], code));
            }
        }
    }
    for word in 0..SIZE / 4 {
        tile[word] = lanes!(part in VECTORS => join_bytes(lanes!(i in 4 => tile[4 * word + i][part])));
    }
}

#[inline(always)]
fn add_product<V: Vector>(sums: &mut Tall<V>, factor: f32, values: &Tall<V>) {
    *sums = lanes!(i in VECTORS => V::splat(factor).mul_add(values[i], sums[i]));
}

/// Computes `sums += factors * values` as a matmul, adding terms in order. Meanwhile it prefetches the ranges in
/// `ahead`.
#[inline(always)]
fn add_products<V: Vector, const TERMS: usize, const RANGES: usize>(
    sums: &mut [Tall<V>],
    factors: &[f32],
    values: &[Tall<V>; TERMS],
    ahead: [(*const u8, usize); RANGES],
) {
    // The sums in progress fill half of the registers, of which the wider vectors have twice as many.
    let together = V::LANES / VECTORS;
    let steps = sums.len() / together * (TERMS / 4);
    let mut ahead = ahead.map(|(start, len)| (start, len.div_ceil(64 * steps)));
    for (sums, factors) in sums.chunks_exact_mut(together).zip(factors.as_chunks::<TERMS>().0.chunks_exact(together)) {
        let mut running = [sums[0]; MAX_LANES / VECTORS];
        running[..together].copy_from_slice(sums);
        // Unrolling by four reduces loop overhead.
        for four in 0..TERMS / 4 {
            for (address, lines) in &mut ahead {
                for _ in 0..*lines {
                    V::prefetch_for_later(*address);
                    *address = address.wrapping_add(64);
                }
            }
            for term in (0..4).map(|step| 4 * four + step) {
                for (running, factors) in running.iter_mut().zip(factors) {
                    add_product(running, factors[term], &values[term]);
                }
            }
        }
        sums.copy_from_slice(&running[..together]);
    }
}
