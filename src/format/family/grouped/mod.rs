//! ComfyUI's W3A8 to W6A8: a few bits pick a level, which its group's scale turns into an INT8 ConvRot code.

mod levels;
mod tables;

use safetensors::Dtype;

use super::{Codec, Rows};
use crate::format::feedback::Block;
use crate::format::magnitude::amax;
use crate::format::{Element, Encoding, Plane, Planes, Role};
pub(crate) use levels::Levels;
pub(crate) use tables::{BINS, BINS_PER_CODE, CANDIDATES, SCALES, Tables};

/// The group size that loadquant writes: the number of values that share a scale.
pub(crate) const GROUP: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Grouped {
    pub bits: u8,
    /// The values that share a scale.
    pub size: u16,
    /// The type of that scale: E4M3 or F32.
    pub scale: Element,
    /// Whether a code indexes a table of levels. Otherwise the levels are integers, with zero at the middle code.
    pub has_codebook: bool,
}

/// Some bits of each code of a row, packed from the low end of each byte.
#[derive(Clone, Copy)]
pub(crate) struct BitPlane {
    /// The lowest of those bits.
    pub first: usize,
    pub bits: usize,
}

impl BitPlane {
    /// Returns the plane's byte offset in a row of `width` codes. Planes of lower bits come first.
    pub fn start(self, width: usize) -> usize {
        width * self.first / 8
    }
}

impl Grouped {
    /// Returns the variant that loadquant writes. Other variants can only be read.
    pub const fn written(bits: u8) -> Self {
        Self { bits, size: GROUP as u16, scale: Element::E4m3, has_codebook: !magnitudes(bits).is_empty() }
    }

    pub fn bit_planes(self) -> impl Iterator<Item = BitPlane> {
        let (all, low) = (usize::from(self.bits), if self.bits >= 4 { 4 } else { 2 });
        [BitPlane { first: 0, bits: low }, BitPlane { first: low, bits: all - low }]
            .into_iter()
            .filter(|it| it.bits > 0)
    }

    /// The first code whose level is not negative.
    pub fn middle(self) -> u8 {
        1 << (self.bits - 1)
    }

    /// Returns the sum of any code and the code of the opposite level.
    pub fn mirror(self) -> u8 {
        2 * self.middle() - u8::from(self.has_codebook)
    }

    /// The bytes of the codebook that is written, if there is one.
    pub fn codebook(self) -> Vec<u8> {
        self.codebook_levels().flat_map(f32::to_le_bytes).collect()
    }

    fn codebook_levels(self) -> impl Iterator<Item = f32> {
        let upper = magnitudes(self.bits).iter().copied();
        upper.clone().rev().map(|magnitude| -magnitude).chain(upper)
    }

    /// Fills a codec's codebook plane.
    pub fn write_codebook(self, plane: &mut [u8]) {
        for (bytes, level) in plane.chunks_exact_mut(4).zip(self.codebook_levels()) {
            bytes.copy_from_slice(&level.to_le_bytes());
        }
    }

    pub fn level(self, codebook: &[u8], code: u8) -> f32 {
        match self.has_codebook {
            true => Element::F32.read(codebook, code.into(), false),
            false => f32::from(code) - f32::from(self.middle()),
        }
    }

    fn read_code(self, row: &[u8], width: usize, column: usize) -> u8 {
        let part = |plane: BitPlane| {
            let bit = column * plane.bits;
            (row[plane.start(width) + bit / 8] >> (bit % 8) & ((1 << plane.bits) - 1)) << plane.first
        };
        self.bit_planes().map(part).sum()
    }

    /// The row must start as zeros.
    fn write_code(self, row: &mut [u8], width: usize, column: usize, code: u8) {
        for plane in self.bit_planes() {
            let bit = column * plane.bits;
            row[plane.start(width) + bit / 8] |= (code >> plane.first & ((1 << plane.bits) - 1)) << (bit % 8);
        }
    }
}

/// Returns the positive half of the codebook, if the layout has one. The values were fitted with Lloyd's algorithm,
/// jointly with the scale search, to a normal distribution, which is what rotated weights follow.
const fn magnitudes(bits: u8) -> &'static [f32] {
    match bits {
        3 => &[0.1085, 0.3377, 0.6113, 1.0],
        4 => &[0.0503, 0.1535, 0.2612, 0.3743, 0.4992, 0.6378, 0.8023, 1.0],
        _ => &[],
    }
}

/// The INT8 code that a level becomes under its group's scale. Adding zero drops the sign of a zero.
fn int8_code(level: f32, group_scale: f32) -> f32 {
    (level * group_scale).round_ties_even().clamp(-127.0, 127.0) + 0.0
}

impl Codec for Grouped {
    fn side_planes(&self, rows: usize, width: usize) -> Planes<Option<Plane>> {
        let groups =
            Planes::default().and(Role::BlockScale, self.scale.dtype(), [rows, width / usize::from(self.size)]);
        let scales = groups.and(Role::RowScale, Dtype::F32, [rows, 1]);
        if self.has_codebook { scales.and(Role::Codebook, Dtype::F32, [1, 1 << self.bits]) } else { scales }
    }

    fn encode(&self, encoding: &Encoding, rows: Rows, planes: Planes<&mut [u8]>) {
        let Planes([codes, group_scales, row_scales, _, codebook]) = planes;
        let (width, tables, levels) = (encoding.width, Tables::of(*self), Levels::of(*self));
        self.write_codebook(codebook);
        codes.fill(0);
        let outs = codes.chunks_exact_mut(width * usize::from(self.bits) / 8);
        for (row, (values, codes)) in rows.values.chunks_exact(width).zip(outs).enumerate() {
            let row_scale = encoding.scale_for(amax(values));
            Element::F32.write(row_scales, row, false, row_scale.to_bits());
            let in_bins = |value: f32| value.abs() * (BINS_PER_CODE / row_scale);
            let bin_of = |value: f32| (in_bins(value) as usize).min(BINS - 1);
            let mut choose = |start: usize, values: &[f32]| {
                let scale = group_scale(tables, std::array::from_fn(|i| bin_of(values[i])), encoding.search);
                group_scales[(row * width + start) / GROUP] = scale as u8;
                scale
            };
            let mut write = |column: usize, value: f32, code: u8| {
                self.write_code(
                    codes,
                    width,
                    column,
                    if value.is_sign_negative() { self.mirror() - code } else { code },
                );
            };
            if let Some(feedback) = rows.feedback {
                let round = |scale: usize, column, value: f32| {
                    let scale = Element::E4m3.decode(scale as u32);
                    let (index, level) = levels.nearest(in_bins(value), scale, levels.inverse(scale));
                    write(column, value, self.middle() + index.to_bits() as u8);
                    (level * row_scale).copysign(value)
                };
                feedback.round_row(values, |block: &Block, expected| choose(block.start, expected), round);
                continue;
            }
            for (start, values) in (0..).step_by(GROUP).zip(values.chunks_exact(GROUP)) {
                let scale = choose(start, values);
                for (column, &value) in (start..).zip(values) {
                    write(column, value, tables.nearest[scale][bin_of(value)]);
                }
            }
        }
    }

    fn decode(&self, encoding: &Encoding, planes: Planes<&[u8]>, values: &mut [f32]) {
        let (width, row_bytes) = (encoding.width, encoding.width * usize::from(self.bits) / 8);
        for (index, value) in values.iter_mut().enumerate() {
            let code = self.read_code(&planes[Role::Codes][index / width * row_bytes..], width, index % width);
            let group_scale = self.scale.read(planes[Role::BlockScale], index / usize::from(self.size), false);
            let row_scale = Element::F32.read(planes[Role::RowScale], index / width, false);
            *value = int8_code(self.level(planes[Role::Codebook], code), group_scale) * row_scale;
        }
    }

    fn code_bits(&self, _element: Element) -> usize {
        self.bits.into()
    }

    fn has_zero_code(&self) -> bool {
        false
    }
}

/// The E4M3 code of a group's scale. The errors are integers, so they may be added in any order.
fn group_scale(tables: &Tables, bins: [usize; GROUP], search: bool) -> usize {
    let largest = bins.into_iter().max().unwrap_or(0);
    if !search {
        return tables.absmax[largest].into();
    }
    let error =
        |&scale: &usize| bins.iter().fold(0u16, |sum, &bin| sum.saturating_add(tables.errors[bin * SCALES + scale]));
    let first = usize::from(tables.first_candidate[largest]);
    (first..first + CANDIDATES).min_by_key(error).unwrap_or(first)
}
