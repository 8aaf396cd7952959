//! Guided rounding. Rows are independent and share all factors, so each lane takes a row.
//!
//! Most of the work is two small matrix products for each block: from the drift to the shifts, and from the errors
//! back to the drift.

use super::codes::{Code, F32, for_source, prefetch};
use super::grids::{self, Grid, Scale, Site};
use super::vector::{Vector, lanes, transpose};
use super::{Floats, Run, grouped, rows};
use crate::format::family::grouped::{Roundings, Tables};
use crate::format::family::tiles::tile_scale;
use crate::format::guide::{BLOCK, Column, RANK};
use crate::format::{Element, Encoding, Family, Grouped, Guide, MX_BLOCK, NonFinite, Planes};

/// A column must wait for the one before it, and it takes this many vectors to fill that wait.
const VECTORS: usize = 4;
/// The rows that are rounded together.
pub(super) const ROWS: usize = 8 * VECTORS;

/// A column of those rows.
type Tall<V> = [V; VECTORS];

/// Each of the rows is kept as floats, and as a byte for each code.
pub(super) fn room_for(width: usize) -> usize {
    ROWS * width + ROWS * width / 4
}

/// Rounds again under the scales that the plain kernel has written.
#[inline(always)]
pub(super) fn encode_fixed<V: Vector, C: Code>(code: C, guide: &Guide, run: Run) -> Result<(), NonFinite> {
    let Run { encoding, values, room, planes: Planes([codes, tile_scales, row_scales, ..]), .. } = run;
    let last_row = values.len() / encoding.width - 1;
    let scale_at = |row: usize, column| match encoding.scheme.family {
        Family::Rows => Element::F32.read(row_scales, row.min(last_row), false),
        Family::Tiles => tile_scale(tile_scales, encoding.width, row.min(last_row), column),
        _ => encoding.tensor_scale,
    };
    let work = Work { encoding, guide, values, room, block_scales: &mut [] };
    work.round::<V, BLOCK>(&grids::Fixed(code, scale_at), store::<V, C>(encoding, codes))
}

#[inline(always)]
pub(super) fn encode_mx<V: Vector, C: Code>(code: C, guide: &Guide, run: Run) -> Result<(), NonFinite> {
    let Run { encoding, values, room, planes: Planes([codes, block_scales, ..]), .. } = run;
    let work = Work { encoding, guide, values, room, block_scales };
    work.round::<V, MX_BLOCK>(&grids::Mx { _code: code, search: encoding.search }, store::<V, C>(encoding, codes))
}

#[inline(always)]
pub(super) fn encode_nv<V: Vector>(guide: &Guide, run: Run) -> Result<(), NonFinite> {
    let Run { encoding, values, room, planes: Planes([codes, block_scales, ..]), .. } = run;
    let work = Work { encoding, guide, values, room, block_scales };
    work.round::<V, BLOCK>(&grids::Nv(*encoding), store::<V, super::codes::E2m1>(encoding, codes))
}

#[inline(always)]
pub(super) fn encode_grouped<V: Vector>(form: Grouped, guide: &Guide, run: Run) -> Result<(), NonFinite> {
    let Run { encoding, values, room, planes: Planes([codes, block_scales, row_scales, _, codebook]), .. } = run;
    form.write_codebook(codebook);
    let (width, tables, roundings) = (encoding.width, Tables::of(form), Roundings::of(form));
    let grid = grids::Grouped { encoding: *encoding, mirror: form.mirror(), tables, roundings };
    Work { encoding, guide, values, room, block_scales }.round::<V, BLOCK>(
        &grid,
        #[inline(always)]
        |row, amax, unpacked| {
            Element::F32.write(row_scales, row, false, encoding.scale_for(amax).to_bits());
            grouped::pack_codes(form, unpacked, 0, width, &mut codes[row * width * usize::from(form.bits) / 8..]);
        },
    )
}

/// Stores rows of 8-bit or 4-bit codes.
#[inline(always)]
fn store<V: Vector, C: Code>(encoding: &Encoding, codes: &mut [u8]) -> impl FnMut(usize, f32, &[u8]) {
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
    guide: &'a Guide,
    values: Floats<'a>,
    room: &'a mut [f32],
    /// Empty, unless each block has a byte for its scale.
    block_scales: &'a mut [u8],
}

impl Work<'_> {
    /// Gives `finish` each row's number, its amax, and its codes, a byte each.
    #[inline(always)]
    fn round<V: Vector, const SIZE: usize>(
        self,
        grid: &impl Grid<SIZE>,
        mut finish: impl FnMut(usize, f32, &[u8]),
    ) -> Result<(), NonFinite> {
        let width = self.encoding.width;
        let (floats, codes) = self.room.split_at_mut(ROWS * width);
        let codes: &mut [u8] = bytemuck::cast_slice_mut(codes);
        for (first_row, rows) in (0..).step_by(ROWS).zip(self.values.chunks(ROWS * width)) {
            let (count, mut amax) = (rows.len() / width, [0.0; ROWS]);
            for ((row, floats), amax) in rows.chunks(width).zip(floats.chunks_mut(width)).zip(&mut amax) {
                for_source!(row.element, rows::widen(row.bytes, floats));
                rows::rotate::<V>(floats, self.encoding.scheme.rotation);
                *amax = Guide::check_amax(rows::amax::<V, F32>(bytemuck::cast_slice(floats)))?;
            }
            floats[count * width..].fill(0.0);

            let mut drift = [[V::splat(0.0); VECTORS]; RANK];
            for (turn, block) in self.guide.blocks.iter().enumerate() {
                if let Some(next) = self.guide.blocks.get(turn + 1) {
                    floats
                        .chunks(width)
                        .for_each(|row| prefetch::<V>(bytemuck::cast_slice(&row[next.start..][..SIZE]), 0));
                }
                let columns: &[Column; SIZE] =
                    block.columns[..].try_into().expect("the width is a multiple of the block");
                let source = load_columns::<V, SIZE>(&floats[block.start..], width);
                let expected = shifted(columns, &source, &drift);
                let mut scales = [Scale::new(V::splat(1.0), V::splat(1.0)); VECTORS];
                for (part, scale) in scales.iter_mut().enumerate() {
                    let row_amax = V::of_floats(&amax.as_chunks().0[part]);
                    let site = Site { first_row: first_row + 8 * part, first_column: block.start, row_amax, columns };
                    *scale = grid.choose(site, &lanes!(i in SIZE => expected[i][part]));
                }
                if !self.block_scales.is_empty() {
                    let bytes = [0, 1, 2, 3].map(
                        #[inline(always)]
                        |part| scales[part].byte.low_bytes(),
                    );
                    for (row, &byte) in (first_row..).zip(&bytes.as_flattened()[..count]) {
                        self.block_scales[(row * width + block.start) / SIZE] = byte;
                    }
                }
                let (block_codes, errors) = round_block(grid, columns, &scales, &source, &expected);
                store_columns(&block_codes, &mut codes[block.start..], width);
                add_to_drift(columns, &errors, &mut drift);
            }
            for (row, codes) in codes.chunks(width).take(count).enumerate() {
                finish(first_row + row, amax[row], codes);
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn load_columns<V: Vector, const SIZE: usize>(rows: &[f32], width: usize) -> [Tall<V>; SIZE] {
    let mut columns = [[V::splat(0.0); VECTORS]; SIZE];
    for part in 0..VECTORS {
        for (eighth, columns) in columns.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            let tile = lanes!(row in 8 => V::of_floats(&rows[(8 * part + row) * width..].as_chunks().0[eighth]));
            columns.iter_mut().zip(transpose(tile)).for_each(|(column, vector)| column[part] = vector);
        }
    }
    columns
}

/// Stores the low byte of each lane.
#[inline(always)]
fn store_columns<V: Vector, const SIZE: usize>(columns: &[Tall<V>; SIZE], rows: &mut [u8], width: usize) {
    for part in 0..VECTORS {
        let words = lanes!(word in 8 => match columns.as_chunks::<4>().0.get(word) {
            Some([a, b, c, d]) => a[part].or(b[part].shift_left(8)).or(c[part].shift_left(16)).or(d[part].shift_left(24)),
            None => V::splat_bits(0),
        });
        for (row, bytes) in transpose(words).into_iter().enumerate() {
            rows[(8 * part + row) * width..][..SIZE].copy_from_slice(&bytes.to_bytes()[..SIZE]);
        }
    }
}

#[inline(always)]
fn add_product<V: Vector>(sums: &mut Tall<V>, factor: f32, values: &Tall<V>) {
    *sums = lanes!(i in VECTORS => V::splat(factor).mul_add(values[i], sums[i]));
}

/// The values that the columns are expected to have, in the order in which they are rounded.
#[inline(always)]
fn shifted<V: Vector, const SIZE: usize>(
    columns: &[Column; SIZE],
    source: &[Tall<V>; SIZE],
    drift: &[Tall<V>; RANK],
) -> [Tall<V>; SIZE] {
    let mut expected = [[V::splat(0.0); VECTORS]; SIZE];
    // Two columns make eight sums, which is what the CPU needs to start a product in each cycle.
    for ([a, b], out) in columns.as_chunks().0.iter().zip(expected.as_chunks_mut().0) {
        let (mut first, mut second) = (source[a.offset % SIZE], source[b.offset % SIZE]);
        for (number, drift) in drift.iter().enumerate() {
            add_product(&mut first, a.for_drift[number], drift);
            add_product(&mut second, b.for_drift[number], drift);
        }
        *out = [first, second];
    }
    expected
}

/// The codes, by their place in the block; and each column's distance from its source, in the order of rounding.
#[inline(always)]
fn round_block<V: Vector, const SIZE: usize>(
    grid: &impl Grid<SIZE>,
    columns: &[Column; SIZE],
    scales: &[Scale<V>; VECTORS],
    source: &[Tall<V>; SIZE],
    expected: &[Tall<V>; SIZE],
) -> ([Tall<V>; SIZE], [Tall<V>; SIZE]) {
    let [mut codes, mut from_expected, mut from_source] = [[[V::splat(0.0); VECTORS]; SIZE]; 3];
    for (turn, column) in columns.iter().enumerate() {
        let (mut values, offset) = (expected[turn], column.offset % SIZE);
        for (&factor, errors) in column.for_errors.iter().zip(&from_expected[..turn]) {
            add_product(&mut values, factor, errors);
        }
        for part in 0..VECTORS {
            let (code, decoded) = grid.round(&scales[part], values[part]);
            codes[offset][part] = code;
            from_expected[turn][part] = decoded.sub(expected[turn][part]);
            from_source[turn][part] = decoded.sub(source[offset][part]);
        }
    }
    (codes, from_source)
}

#[inline(always)]
fn add_to_drift<V: Vector, const SIZE: usize>(
    columns: &[Column; SIZE],
    errors: &[Tall<V>; SIZE],
    drift: &mut [Tall<V>; RANK],
) {
    for (pair, sums) in drift.as_chunks_mut::<2>().0.iter_mut().enumerate() {
        let [mut first, mut second] = *sums;
        for (column, errors) in columns.iter().zip(errors) {
            add_product(&mut first, column.direction[2 * pair], errors);
            add_product(&mut second, column.direction[2 * pair + 1], errors);
        }
        *sums = [first, second];
    }
}
