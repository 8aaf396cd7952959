//! Vectorized calibrated rounding. Rows are independent and share all factors, so each lane processes one row.
//!
//! Most of the work is two small matmuls per block: one maps the residual to shifts, and the other maps the errors back
//! to the residual.

use std::cell::RefCell;
use std::marker::PhantomData;

use super::codes::{Code, I4, for_source};
use super::grids::{self, Grid, Scale, Site};
use super::vector::{Tall, VECTORS, Vector, add_product, lanes, transpose};
use super::{Floats, Run, grouped, int_groups, rows};
use crate::format::family::grouped::{Roundings, Tables};
use crate::format::family::tiles::tile_scale;
use crate::format::feedback::{BLOCK, Block, Column, RANK};
use crate::format::{BlockType, Element, Encoding, ErrorFeedback, Grouped, NonFinite, Planes};

/// The rows that are rounded together.
pub(super) const ROWS: usize = 8 * VECTORS;

/// One block of `ROWS` rows, indexed by vector and column. It holds the values' bits until codes replace them.
type Tile<const SIZE: usize> = [[[u32; 8]; SIZE]; VECTORS];

/// Returns the floats needed for the tiles, plus eight rows that are being loaded or stored.
pub(super) fn scratch_len(width: usize) -> usize {
    (ROWS + 8) * width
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
    work.round::<V, BLOCK>(&grids::Fixed { code: PhantomData::<C>, scale_at }, store::<C>(encoding, codes))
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
        .round::<V, SIZE>(&grid, store::<G::Code>(encoding, codes))
}

#[inline(always)]
pub(super) fn encode_grouped<V: Vector>(form: Grouped, feedback: &ErrorFeedback, run: Run) -> Result<(), NonFinite> {
    let Run { encoding, values, scratch, planes: Planes([codes, block_scales, row_scales, _, codebook]), .. } = run;
    form.write_codebook(codebook);
    let (width, tables, roundings) = (encoding.width, Tables::of(form), Roundings::of(form));
    let grid = grids::Grouped { encoding: *encoding, tables, roundings };
    Work { encoding, feedback, values, scratch, block_scales }.round::<V, BLOCK>(
        &grid,
        #[inline(always)]
        |row, amax, unpacked| {
            Element::F32.write(row_scales, row, false, encoding.scale_for(amax).to_bits());
            grouped::pack_codes(form, unpacked, 0, width, &mut codes[row * width * usize::from(form.bits) / 8..]);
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
        .round::<V, BLOCK>(&grid, store::<I4>(&even_low, codes))
}

/// Stores rows of 8-bit or 4-bit codes.
#[inline(always)]
fn store<C: Code>(encoding: &Encoding, codes: &mut [u8]) -> impl FnMut(usize, f32, &[u8]) {
    let (row_bytes, shifts) = (C::ELEMENT.bytes(encoding.width), if encoding.even_high { [4, 0] } else { [0, 4] });
    #[inline(always)]
    move |row, _, unpacked| {
        let out = &mut codes[row * row_bytes..][..row_bytes];
        if C::ELEMENT.bits() == 8 {
            return out.copy_from_slice(unpacked);
        }
        for (byte, [even, odd]) in out.iter_mut().zip(unpacked.as_chunks().0) {
            *byte = even << shifts[0] | odd << shifts[1];
        }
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
    /// Rounds all rows, and calls `finish` with each row's index, amax and codes (one byte per code).
    #[inline(always)]
    fn round<V: Vector, const SIZE: usize>(
        self,
        grid: &impl Grid<SIZE>,
        mut finish: impl FnMut(usize, f32, &[u8]),
    ) -> Result<(), NonFinite> {
        let width = self.encoding.width;
        let (tiles, eight_rows) = self.scratch.split_at_mut(ROWS * width);
        let tiles: &mut [Tile<SIZE>] = bytemuck::cast_slice_mut(tiles);
        let [mut expected, mut errors] = [[[V::splat(0.0); VECTORS]; SIZE]; 2];
        for (first_row, rows) in (0..).step_by(ROWS).zip(self.values.chunks(ROWS * width)) {
            let (count, amax) = (rows.len() / width, load::<V, SIZE>(self.encoding, rows, eight_rows, tiles)?);
            let mut residual = [[V::splat(0.0); VECTORS]; RANK];
            for (index, block) in self.feedback.blocks.iter().enumerate() {
                let columns: &[Column; SIZE] =
                    block.columns[..].try_into().expect("the width is a multiple of the block");
                let tile = &tiles[block.start / SIZE];
                for (values, column) in expected.iter_mut().zip(columns) {
                    *values = lanes!(part in VECTORS => V::of_bits(tile[part][column.offset % SIZE]));
                }
                V::add_products(&mut expected, block.for_residual(), &residual);
                let mut scales = [Scale::new(V::splat(1.0), V::splat(1.0)); VECTORS];
                for (part, scale) in scales.iter_mut().enumerate() {
                    let row_amax = V::of_floats(&amax[part]);
                    let site = Site { first_row: first_row + 8 * part, first_column: block.start, row_amax, columns };
                    *scale = grid.choose(site, &lanes!(i in SIZE => expected[i][part]));
                }
                if !self.block_scales.is_empty() {
                    let mut bytes = [[0; 8]; VECTORS];
                    (0..VECTORS).for_each(|part| bytes[part] = scales[part].byte.to_bits());
                    for (row, &byte) in (first_row..).zip(&bytes.as_flattened()[..count]) {
                        self.block_scales[row * (width / SIZE) + block.start / SIZE] = byte as u8;
                    }
                }
                let next = self.feedback.blocks.get(index + 1).unwrap_or(block);
                round_block(grid, [block, next], &scales, tiles, &mut expected, &mut errors);
                V::add_products(&mut residual, block.directions(), &errors);
            }
            let codes = &mut bytemuck::cast_slice_mut(eight_rows)[..8 * width];
            for (part, amax) in amax.iter().enumerate().take(count.div_ceil(8)) {
                gather_codes::<V, SIZE>(tiles, part, codes);
                for (lane, codes) in codes.chunks(width).take(count - 8 * part).enumerate() {
                    finish(first_row + 8 * part + lane, amax[lane], codes);
                }
            }
        }
        Ok(())
    }
}

/// Widens, rotates and transposes `rows` into the tiles, and returns each row's amax. Missing rows are zeros.
#[inline(always)]
fn load<V: Vector, const SIZE: usize>(
    encoding: &Encoding,
    rows: Floats,
    eight_rows: &mut [f32],
    tiles: &mut [Tile<SIZE>],
) -> Result<[[f32; 8]; VECTORS], NonFinite> {
    let (width, mut all_amax) = (encoding.width, [[0.0; 8]; VECTORS]);
    let mut rows = rows.chunks(width);
    for (part, amax) in all_amax.iter_mut().enumerate() {
        for floats in eight_rows.chunks_mut(width) {
            match rows.next() {
                Some(row) => for_source!(row.element, rows::widen(row.bytes, floats)),
                None => floats.fill(0.0),
            }
            super::rotation::rotate::<V>(floats, encoding.scheme.rotation);
        }
        let (runs, mut largest) = (eight_rows.as_chunks::<8>().0, V::splat_bits(0));
        let starts: [_; 8] = std::array::from_fn(|row| &runs[row * width / 8..][..width / 8]);
        for run in 0..width / 8 {
            let columns = transpose(lanes!(row in 8 => V::of_floats(&starts[row][run])));
            for (out, column) in tiles[run / (SIZE / 8)][part][run % (SIZE / 8) * 8..].iter_mut().zip(columns) {
                (*out, largest) = (column.to_bits(), largest.max_bits(column.abs()));
            }
        }
        *amax = largest.to_floats();
        amax.iter().try_for_each(|&amax| ErrorFeedback::check_amax(amax).map(drop))?;
    }
    Ok(all_amax)
}

/// The codes of one vector's eight rows, a byte each.
#[inline(always)]
fn gather_codes<V: Vector, const SIZE: usize>(tiles: &[Tile<SIZE>], part: usize, rows: &mut [u8]) {
    let width = rows.len() / 8;
    for (start, tile) in (0..).step_by(SIZE).zip(tiles) {
        let words = lanes!(word in 8 => match tile[part].as_chunks::<4>().0.get(word) {
            Some(&[a, b, c, d]) => {
                V::of_bits(a).or(V::of_bits(b).shift_left(8)).or(V::of_bits(c).shift_left(16)).or(V::of_bits(d).shift_left(24))
            }
            None => V::splat_bits(0),
        });
        for (row, bytes) in transpose(words).into_iter().enumerate() {
            rows[row * width + start..][..SIZE].copy_from_slice(&bytes.to_bytes()[..SIZE]);
        }
    }
}

/// Rounds one block while prefetching the next. Writes the codes to the block's tile and the rounding errors to
/// `errors`, and overwrites `expected`.
#[inline(always)]
fn round_block<V: Vector, const SIZE: usize>(
    grid: &impl Grid<SIZE>,
    [block, next]: [&Block; 2],
    scales: &[Scale<V>; VECTORS],
    tiles: &mut [Tile<SIZE>],
    expected: &mut [Tall<V>; SIZE],
    errors: &mut [Tall<V>; SIZE],
) {
    V::prefetch(next.columns.as_ptr().cast());
    let factors_per_column = 2 * RANK + SIZE / 2;
    let ahead: [(*const u8, usize); 2] =
        [(next.factors.as_ptr().cast(), 4 * factors_per_column), (tiles[next.start / SIZE].as_ptr().cast(), 4 * ROWS)];
    let tile = &mut tiles[block.start / SIZE];
    for (position, column) in block.columns[..SIZE].iter().enumerate() {
        for (start, len) in ahead {
            for line in 0..len.div_ceil(64) {
                V::prefetch(start.wrapping_add(position * len + 64 * line));
            }
        }
        let mut values = expected[position];
        // At earlier positions, `expected` now holds the decoded value minus the expected value.
        for (&factor, missed) in block.for_errors(position).iter().zip(&*expected) {
            add_product(&mut values, factor, missed);
        }
        for part in 0..VECTORS {
            let (code, decoded) = grid.round(&scales[part], values[part]);
            let source = std::mem::replace(&mut tile[part][column.offset % SIZE], code.to_bits());
            expected[position][part] = decoded.sub(expected[position][part]);
            errors[position][part] = decoded.sub(V::of_bits(source));
        }
    }
}
