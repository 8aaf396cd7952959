//! One float scale for each square tile.

use std::ops::Range;

use safetensors::Dtype;

use super::{Codec, Rows, read_scaled, write_calibrated, write_run};
use crate::format::magnitude::amax;
use crate::format::{Element, Encoding, Plane, Planes, Role};

/// The side of a tile.
pub(crate) const TILE: usize = 128;

pub(super) struct TileScaled;

impl Codec for TileScaled {
    fn side_planes(&self, rows: usize, width: usize) -> Planes<Option<Plane>> {
        Planes::default().and(Role::BlockScale, Dtype::F32, [rows.div_ceil(TILE), width.div_ceil(TILE)])
    }

    fn encode(&self, encoding: &Encoding, rows: Rows, mut planes: Planes<&mut [u8]>) {
        let width = encoding.width;
        for (band, rows) in rows.values.chunks(TILE * width).enumerate() {
            for column in (0..width).step_by(TILE) {
                let runs = || rows.chunks_exact(width).map(|row| &row[column..column + TILE]);
                let (tile, scale) =
                    ((band * width + column) / TILE, encoding.scale_for(runs().map(amax).fold(0.0, f32::max)));
                Element::F32.write(&mut planes[Role::BlockScale][..], tile, false, scale.to_bits());
                for (row, run) in runs().enumerate() {
                    write_run(encoding, &mut planes[Role::Codes][..], (band * TILE + row) * width + column, run, scale);
                }
            }
        }
        if let (Some(feedback), Planes([codes, scales, ..])) = (rows.feedback, planes) {
            write_calibrated(encoding, feedback, rows.values, codes, |row, block, _| {
                tile_scale(scales, width, row, block.start)
            });
        }
    }

    fn decode(&self, encoding: &Encoding, planes: Planes<&[u8]>, values: &mut [f32]) {
        let width = encoding.width;
        let scale_at = |index| tile_scale(planes[Role::BlockScale], width, index / width, index % width);
        read_scaled(encoding, planes[Role::Codes], values, scale_at);
    }

    fn rows_together(&self) -> usize {
        TILE
    }

    fn values_under_scale(&self, width: usize, tile: usize) -> Option<Range<usize>> {
        let (row, column) = (tile / width.div_ceil(TILE) * TILE, tile % width.div_ceil(TILE) * TILE);
        Some(row * width + column..row * width + width.min(column + TILE))
    }
}

pub(crate) fn tile_scale(scales: &[u8], width: usize, row: usize, column: usize) -> f32 {
    Element::F32.read(scales, row / TILE * width.div_ceil(TILE) + column / TILE, false)
}
