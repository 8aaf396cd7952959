//! Where codes and scales lie in memory: all that a dialect tells the kernels.

use super::{Element, Scaling, Scheme, TILE};

/// Work is cut at multiples of this many rows. Such a band is a whole matrix in every layout:
/// its codes are contiguous, and so are its scales.
pub(crate) const BAND: usize = 128;

/// The order of 4-bit codes. The numbers are shared with the CUDA kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Nibbles {
    EvenLow = 0,
    EvenHigh = 1,
}

/// Where block scales go. The numbers are shared with the CUDA kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Placement {
    /// Row-major, in a tensor of their own.
    Plain = 0,
    /// In cuBLAS's zero-padded tiles of 128 x 4, in a tensor of their own.
    Swizzled = 1,
    /// Before their codes, as in ggml, where a byte pairs the two halves of a block.
    Inline = 2,
}

/// The layout descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub nibbles: Nibbles,
    pub placement: Placement,
    /// Zero rows are added to the codes up to a multiple of this, which divides [`BAND`].
    pub row_multiple: usize,
    /// The type of row and tile scales. Only F32 is written.
    pub float_scales: Element,
}

impl Layout {
    pub const PLAIN: Self =
        Self { nibbles: Nibbles::EvenLow, placement: Placement::Plain, row_multiple: 1, float_scales: Element::F32 };
}

/// A stored matrix: its numbers, its layout and its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Packing {
    pub scheme: Scheme,
    pub layout: Layout,
    pub rows: usize,
    pub width: usize,
}

impl Packing {
    pub fn with_rows(self, rows: usize) -> Self {
        Self { rows, ..self }
    }

    pub fn stored_rows(&self) -> usize {
        self.rows.next_multiple_of(self.layout.row_multiple)
    }

    pub fn row_bytes(&self) -> usize {
        let inline = if self.layout.placement == Placement::Inline { self.scale_columns() } else { 0 };
        self.scheme.element.bytes(self.width) + inline
    }

    pub fn codes_len(&self) -> usize {
        self.stored_rows() * self.row_bytes()
    }

    pub fn scale_columns(&self) -> usize {
        self.scheme.scales_per_row(self.width)
    }

    /// The rows and columns of the scale tensor, with their padding.
    pub fn scales_shape(&self) -> [usize; 2] {
        let columns = self.scale_columns();
        match self.layout.placement {
            Placement::Plain if self.scheme.scaling == Scaling::Tile => [self.rows.div_ceil(TILE), columns],
            Placement::Plain => [self.rows, columns],
            Placement::Swizzled => [self.rows.next_multiple_of(BAND), columns.next_multiple_of(4)],
            Placement::Inline => [0, 0],
        }
    }

    pub fn scales_len(&self) -> usize {
        let [rows, columns] = self.scales_shape();
        rows * columns * if self.has_float_scales() { self.layout.float_scales.bytes(1) } else { 1 }
    }

    /// The bytes of the row-major scales that the kernels use for the first `rows` rows.
    pub fn plain_scales_len(&self, rows: usize) -> usize {
        Self { layout: Layout::PLAIN, rows, ..*self }.scales_len()
    }

    fn has_float_scales(&self) -> bool {
        matches!(self.scheme.scaling, Scaling::Row | Scaling::Tile)
    }

    /// Moves row-major scales to their stored places, and zeroes the padding.
    pub fn place_scales(&self, plain: &[u8], stored: &mut [u8]) {
        match self.layout.placement {
            Placement::Plain => stored.copy_from_slice(plain),
            Placement::Inline => {}
            Placement::Swizzled => {
                let columns = self.scale_columns();
                if plain.len() != stored.len() {
                    stored.fill(0);
                }
                for (row, scales) in plain.chunks_exact(columns).enumerate() {
                    let stored = &mut stored[swizzle(row, 0, columns)..];
                    let (quads, rest) = scales.as_chunks::<4>();
                    for (quad, tile) in quads.iter().zip(stored.chunks_mut(512)) {
                        tile[..4].copy_from_slice(quad);
                    }
                    if !rest.is_empty() {
                        stored[512 * quads.len()..][..rest.len()].copy_from_slice(rest);
                    }
                }
            }
        }
    }

    /// The reverse of [`Self::place_scales`]. Float scales are widened to F32.
    pub fn gather_scales(&self, stored: &[u8], plain: &mut [u8]) {
        let columns = self.scale_columns();
        if self.has_float_scales() {
            for (bytes, scale) in plain.chunks_exact_mut(4).zip(self.layout.float_scales.read_all(stored)) {
                bytes.copy_from_slice(&scale.to_le_bytes());
            }
        } else if self.layout.placement == Placement::Swizzled {
            for (row, scales) in plain.chunks_exact_mut(columns).enumerate() {
                for (column, scale) in scales.iter_mut().enumerate() {
                    *scale = stored[swizzle(row, column, columns)];
                }
            }
        } else {
            plain.copy_from_slice(stored);
        }
    }

    /// Packs even-low 4-bit codes and their scales into [`Placement::Inline`] blocks.
    pub fn interleave(&self, codes: &[u8], scales: &[u8], stored: &mut [u8]) {
        let (scales_per_unit, block_bytes) = if self.scheme.scaling == Scaling::Nv { (4, 8) } else { (1, 16) };
        let units = stored.chunks_exact_mut(scales_per_unit * (1 + block_bytes));
        let mut blocks = codes.chunks_exact(block_bytes);
        for (unit, scales) in units.zip(scales.chunks_exact(scales_per_unit)) {
            let (head, body) = unit.split_at_mut(scales_per_unit);
            head.copy_from_slice(scales);
            for (packed, block) in body.chunks_exact_mut(block_bytes).zip(&mut blocks) {
                let (low, high) = block.split_at(block_bytes / 2);
                for ((pair, low), high) in packed.chunks_exact_mut(2).zip(low).zip(high) {
                    pair[0] = low & 0xf | high << 4;
                    pair[1] = low >> 4 | high & 0xf0;
                }
            }
        }
    }
}

/// The byte at which cuBLAS expects the scale of `row` and `column`.
#[inline]
fn swizzle(row: usize, column: usize, columns: usize) -> usize {
    512 * (row / 128 * columns.div_ceil(4) + column / 4) + 16 * (row % 32) + 4 * (row % 128 / 32) + column % 4
}
