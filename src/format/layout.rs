//! The memory layout of codes and scales. This is all that the kernels know about a dialect.

use std::ops::Range;

use safetensors::Dtype;

use super::{Element, Encoding, Family, Plane, Planes, Role, Scheme};

/// A *band* is a slice of a matrix that starts at a multiple of this many rows, and is the unit of work. In every
/// layout that the kernels see, a band's codes and scales are contiguous, so a band can be treated as a matrix of its own.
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
    /// The type of the float scales of rows and blocks.
    pub float_scales: Element,
    /// Whether plain block scales are column-major. A step transposes them as a whole, so no kernel sees this set.
    pub transposes_scales: bool,
}

impl Layout {
    pub const PLAIN: Self = Self {
        nibbles: Nibbles::EvenLow,
        placement: Placement::Plain,
        row_multiple: 1,
        float_scales: Element::F32,
        transposes_scales: false,
    };

    /// Returns the plain layout, with float scales of the type that `family` stores.
    pub fn row_major(family: Family) -> Self {
        Self { float_scales: family.codec().float_scales(), ..Self::PLAIN }
    }
}

/// Describes a stored matrix: its scheme, layout and size.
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

    /// Returns the same matrix in the plain layout that codecs use.
    pub fn unplaced(self) -> Self {
        Self { layout: Layout::PLAIN, ..self }
    }

    pub fn row_bytes(&self) -> usize {
        let inline = if self.layout.placement == Placement::Inline { self.blocks_per_row() } else { 0 };
        self.scheme.family.codec().row_bytes(self.scheme.element, self.width) + inline
    }

    pub fn blocks_per_row(&self) -> usize {
        self.scheme.family.codec().side_planes(0, self.width)[Role::BlockScale].map_or(0, |plane| plane.shape[1])
    }

    /// The planes as they are stored, with their padding.
    pub fn planes(&self) -> Planes<Option<Plane>> {
        let mut planes = self.scheme.family.codec().side_planes(self.rows, self.width);
        for role in [Role::BlockScale, Role::RowScale] {
            if let Some(plane) = planes[role].as_mut().filter(|plane| plane.dtype == Dtype::F32) {
                plane.dtype = self.layout.float_scales.dtype();
            }
        }
        planes[Role::BlockScale] = planes[Role::BlockScale].and_then(|plane| match self.layout.placement {
            Placement::Plain if self.layout.transposes_scales => {
                Some(Plane { shape: [plane.shape[1], plane.shape[0]], ..plane })
            }
            Placement::Plain => Some(plane),
            Placement::Swizzled => Some(Plane {
                shape: [plane.shape[0].next_multiple_of(BAND), plane.shape[1].next_multiple_of(4)],
                ..plane
            }),
            Placement::Inline => None,
        });
        let dtype = self.scheme.family.codec().codes_dtype(self.scheme.element);
        planes.and(Role::Codes, dtype, [self.stored_rows(), self.row_bytes() / (dtype.bitsize() / 8)])
    }

    /// Returns the stored planes other than the codes.
    pub fn side_planes(&self) -> impl Iterator<Item = (Role, Plane)> + use<> {
        Role::ALL.into_iter().zip(self.planes().0).skip(1).filter_map(|(role, plane)| Some((role, plane?)))
    }

    /// Returns each plane's size in bytes, or 0 if the plane is absent.
    pub fn all_lens(&self) -> Planes<usize> {
        Planes(self.planes().0.map(|plane| plane.map_or(0, |plane| plane.byte_len())))
    }

    /// Like [`Self::all_lens`], but without the tensor scale, which the kernels receive as a number.
    pub fn lens(&self) -> Planes<usize> {
        self.all_lens().with(Role::TensorScale, 0)
    }

    /// Returns each plane's byte range for `count` rows starting at `first`, excluding the padding of the codes.
    pub fn spans(&self, first: usize, count: usize) -> Planes<Range<usize>> {
        let (starts, lens) = (self.with_rows(first).lens(), self.with_rows(count).lens());
        let span = |role: Role| if role.is_banded() { starts[role]..starts[role] + lens[role] } else { 0..lens[role] };
        Planes::from_fn(span).with(Role::Codes, first * self.row_bytes()..(first + count) * self.row_bytes())
    }

    /// Moves a codec's scales to their stored places, and zeroes the padding.
    pub fn place(&self, role: Role, plain: &[u8], stored: &mut [u8]) {
        if role.is_banded() && self.layout.float_scales == Element::Bf16 {
            // The scales are BF16 values already, so their upper halves are enough.
            for (half, &[_, _, low, high]) in stored.as_chunks_mut().0.iter_mut().zip(plain.as_chunks().0) {
                *half = [low, high];
            }
            return;
        }
        if (role, self.layout.placement) != (Role::BlockScale, Placement::Swizzled) {
            return stored.copy_from_slice(plain);
        }
        let columns = self.blocks_per_row();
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

    /// The reverse of [`Self::place`]. Float scales are widened to F32.
    pub fn gather(&self, role: Role, stored: &[u8], plain: &mut [u8]) {
        if let Some(float) = self.planes()[role].and_then(|plane| Element::of_float(plane.dtype)) {
            for (bytes, scale) in plain.chunks_exact_mut(4).zip(float.read_all(stored)) {
                bytes.copy_from_slice(&scale.to_le_bytes());
            }
        } else if (role, self.layout.placement) == (Role::BlockScale, Placement::Swizzled) {
            let columns = self.blocks_per_row();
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
        let (scales_per_unit, block_bytes) = if self.scheme.family == Family::Nv { (4, 8) } else { (1, 16) };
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

impl Encoding {
    /// The standard absmax encoding of `packing`.
    pub fn of(packing: &Packing) -> Self {
        Self { even_high: packing.layout.nibbles == Nibbles::EvenHigh, ..Self::new(packing.scheme, packing.width) }
    }

    /// Returns the encoding for converting `source` to `target`, with a minimum scale that the loader can handle.
    pub fn between(source: Scheme, target: &Packing, stores_reciprocal: bool) -> Self {
        let least_scale = match target.scheme.is_scaled_fp8() {
            // A loader that computes in F16 must be able to invert the scale.
            true if source.element == Element::F16 => 1.0 / Element::F16.largest(),
            false if stores_reciprocal => f32::MIN_POSITIVE,
            _ => 0.0,
        };
        Self { least_scale, ..Self::of(target) }
    }

    /// Raises the minimum scale for loaders that may round the tensor scale to F16. This keeps the scale's rounding
    /// error near or below the quantization error.
    pub fn for_f16_scales(self) -> Self {
        const F16_SUBNORMAL_STEP: f32 = 1.0 / (1 << 24) as f32;
        let steps = match self.scheme.element {
            _ if !self.scheme.family.has_tensor_scale() => 0.0,
            Element::E4m3 => 64.0,
            // A higher floor would change the bytes of ordinary weights.
            Element::E5m2 => 8.0,
            _ => 16.0,
        };
        Self { least_scale: self.least_scale.max(steps * F16_SUBNORMAL_STEP), ..self }
    }
}

/// The byte at which cuBLAS expects the scale of `row` and `column`.
#[inline]
fn swizzle(row: usize, column: usize, columns: usize) -> usize {
    512 * (row / 128 * columns.div_ceil(4) + column / 4) + 16 * (row % 32) + 4 * (row % 128 / 32) + column % 4
}
