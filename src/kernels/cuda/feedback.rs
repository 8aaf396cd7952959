//! Lays out the factors of calibrated rounding as `kernels/calibrated.cuh` reads them.

use crate::format::family::grouped::Levels;
use crate::format::feedback::{Block, RANK};
use crate::format::{ErrorFeedback, Grouped, Scheme};
use crate::support::error::Result;
use crate::support::memory::zeroed;

/// The sizes of `Link` and `Feedback`, in words.
const LINK: usize = 4;
const HEADER: usize = LINK + 4 + 32;

/// Returns a `Feedback`, followed by a record for each block.
pub(super) fn pack(feedback: &ErrorFeedback, scheme: Scheme) -> Result<Vec<u32>> {
    let mut words = zeroed(HEADER + feedback.blocks.iter().map(record_len).sum::<usize>())?;
    let (header, mut rest) = words.split_at_mut(HEADER);
    let (mut link, levels) = header.split_at_mut(LINK);
    if let Some(form) = scheme.family.grouped() {
        write_levels(form, bytemuck::cast_slice_mut(levels));
    }
    for block in &feedback.blocks {
        let len = record_len(block);
        link[..2].copy_from_slice(&[block.start as u32, (len / 4) as u32]);
        let (record, after) = rest.split_at_mut(len);
        let (next_link, body) = record.split_at_mut(LINK);
        write_block(block, body);
        (link, rest) = (next_link, after);
    }
    Ok(words)
}

fn record_len(block: &Block) -> usize {
    let size = block.columns.len();
    LINK + size * (2 + RANK) + if block.compensates() { size * (RANK + size) } else { 0 }
}

fn write_levels(form: Grouped, out: &mut [f32]) {
    let codebook = form.codebook();
    out[..3].copy_from_slice(&Levels::of(form).constants());
    for (level, code) in out[4..].iter_mut().zip(form.middle()..2 * form.middle()) {
        *level = form.level(&codebook, code);
    }
}

fn write_block(block: &Block, out: &mut [u32]) {
    let size = block.columns.len();
    for (position, column) in block.columns.iter().enumerate() {
        (out[position], out[size + position]) = (column.offset as u32, column.cost.to_bits());
    }
    let (directions, rest) = bytemuck::cast_slice_mut(&mut out[2 * size..]).split_at_mut(size * RANK);
    transpose(block.directions().chunks(size), RANK, directions);
    if block.compensates() {
        let (for_residual, for_errors) = rest.split_at_mut(size * RANK);
        transpose(block.for_residual().chunks(RANK), size, for_residual);
        transpose((0..size).map(|position| block.for_errors(position)), size, for_errors);
    }
}

/// Writes `rows` as the columns of a matrix that has `width` of them.
fn transpose<'a>(rows: impl Iterator<Item = &'a [f32]>, width: usize, out: &mut [f32]) {
    for (column, row) in rows.enumerate() {
        out[column..].iter_mut().step_by(width).zip(row).for_each(|(out, &value)| *out = value);
    }
}
