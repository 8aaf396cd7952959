//! Reads and writes one block. A *level* is the integer that a code represents, and a value is `step * level - offset`.
//! A *run* is a sub-block of values that share a step and an offset.

use half::f16;

use super::types::{BitPlane, BlockType, Levels};
use crate::format::element::{E4M3, power_of_two};

/// The values in the largest block.
pub(crate) const LARGEST_BLOCK: usize = 256;

impl BlockType {
    /// The step and the offset of the value at `index`.
    #[inline(always)]
    pub fn step_and_offset(self, block: &[u8], index: usize) -> (f32, f32) {
        let (run, half) = (index / self.row().run, |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32());
        // Joins a 6-bit scale that is split across two bytes, and subtracts its bias of 32.
        let joined = |low: u8, high: u8| f32::from(low & 15 | (high & 3) << 4) - 32.0;
        match self {
            Self::Q4_0 | Self::Q5_0 | Self::Q8_0 | Self::Iq4Nl => (half(0), 0.0),
            Self::Q4_1 | Self::Q5_1 => (half(0), -half(2)),
            Self::Q2K => (half(80) * f32::from(block[run] & 15), half(82) * f32::from(block[run] >> 4)),
            Self::Q3K => {
                let (low, high) = (block[96 + run % 8] >> (run / 8 * 4), block[104 + run % 4] >> (run / 4 * 2));
                (half(108) * joined(low, high), 0.0)
            }
            Self::Q4K | Self::Q5K => {
                // Runs 0 to 3 store each multiple in a byte. Runs 4 to 7 use a nibble plus the top bits of those bytes.
                let multiple = |which: usize| match run {
                    0..4 => block[4 + 4 * which + run] & 63,
                    _ => block[8 + run] >> (4 * which) & 15 | block[4 * which + run] >> 6 << 4,
                };
                (half(0) * f32::from(multiple(0)), half(2) * f32::from(multiple(1)))
            }
            Self::Q6K => (half(208) * f32::from(block[192 + run].cast_signed()), 0.0),
            Self::Iq4Xs => {
                let (low, high) = (block[4 + run / 2] >> (run % 2 * 4), block[2 + run / 4] >> (run % 4 * 2));
                (half(0) * joined(low, high), 0.0)
            }
            Self::Mxfp4 => {
                (power_of_two(i32::from(block[0].max(1)) - 128) * if block[0] == 0 { 0.5 } else { 1.0 }, 0.0)
            }
            Self::Nvfp4 => match block[run] {
                // These are E4M3's NaNs, as ggml reads them.
                0x7f => (0.0, 0.0),
                0xff => (240.0, 0.0),
                code => (E4M3.decode(code.into()).abs() / 2.0, 0.0),
            },
        }
    }

    /// Stores a block's [`Scales`](super::search::Scales). `unit` and `multiple` return the bits of each field.
    #[inline(always)]
    pub fn write_scales(self, unit: impl Fn(usize) -> u16, multiple: impl Fn(usize) -> u8, block: &mut [u8]) {
        let half = |which: usize| unit(which).to_le_bytes();
        // A signed 6-bit multiple has a bias of 32, and is split. A byte holds parts of runs that are `stride` apart.
        let biased = |run: usize| multiple(run).wrapping_add(32);
        let nibbles = |run: usize, stride: usize| biased(run) & 15 | biased(run + stride) << 4;
        let top_bits =
            |run: usize, stride: usize| (0..4).fold(0, |byte, i| byte | biased(run + i * stride) >> 4 << (2 * i));
        match self {
            Self::Q4_0 | Self::Q5_0 | Self::Q8_0 | Self::Iq4Nl => block[..2].copy_from_slice(&half(0)),
            // These store the minimum, which is the offset with the opposite sign.
            Self::Q4_1 | Self::Q5_1 => {
                block[..4].copy_from_slice([half(0), (unit(1) ^ 0x8000).to_le_bytes()].as_flattened());
            }
            Self::Q2K => {
                (0..16).for_each(|run| block[run] = multiple(run) | multiple(16 + run) << 4);
                block[80..].copy_from_slice([half(0), half(1)].as_flattened());
            }
            Self::Q3K => {
                (0..8).for_each(|run| block[96 + run] = nibbles(run, 8));
                (0..4).for_each(|run| block[104 + run] = top_bits(run, 4));
                block[108..].copy_from_slice(&half(0));
            }
            Self::Iq4Xs => {
                block[..2].copy_from_slice(&half(0));
                (0..2).for_each(|byte| block[2 + byte] = top_bits(4 * byte, 1));
                (0..4).for_each(|byte| block[4 + byte] = nibbles(2 * byte, 1));
            }
            Self::Q4K | Self::Q5K => {
                block[..4].copy_from_slice([half(0), half(1)].as_flattened());
                for run in 0..4 {
                    block[4 + run] = multiple(run) | multiple(4 + run) >> 4 << 6;
                    block[8 + run] = multiple(8 + run) | multiple(12 + run) >> 4 << 6;
                    block[12 + run] = multiple(4 + run) & 15 | multiple(12 + run) << 4;
                }
            }
            Self::Q6K => {
                (0..16).for_each(|run| block[192 + run] = multiple(run));
                block[208..].copy_from_slice(&half(0));
            }
            Self::Mxfp4 | Self::Nvfp4 => unreachable!("{self:?} is encoded by its own family"),
        }
    }

    #[inline(always)]
    pub(super) fn read_levels(self, block: &[u8], levels: &mut [u8]) {
        levels.fill(0);
        let (low, high) = self.row().planes;
        low.read(block, 0, levels);
        if let Some(high) = high {
            high.read(block, low.bits, levels);
        }
        for code in levels {
            *code = match self.row().levels {
                Levels::Biased(bias) => code.wrapping_sub(bias),
                Levels::Table(table) => table[usize::from(*code % 16)].cast_unsigned(),
            };
        }
    }

    /// `codes` are signed bytes that lack the type's bias.
    #[inline(always)]
    pub fn write_codes(self, codes: &[u8], block: &mut [u8]) {
        let bias = if let Levels::Biased(bias) = self.row().levels { bias } else { 0 };
        let ((low, high), codes) = (self.row().planes, &codes[..self.size().values]);
        low.write(codes, bias, 0, block);
        if let Some(high) = high {
            high.write(codes, bias, low.bits, block);
        }
    }
}

/// In both methods, `place` is the position of the plane's lowest bit within a code.
impl BitPlane {
    #[inline(always)]
    fn read(self, block: &[u8], place: usize, codes: &mut [u8]) {
        let Self { start, bits, group } = self;
        for (bytes, codes) in block[start..].chunks_exact(group).zip(codes.chunks_exact_mut(group * 8 / bits)) {
            for (number, codes) in codes.chunks_exact_mut(group).enumerate() {
                for (code, byte) in codes.iter_mut().zip(bytes) {
                    *code |= (byte >> (number * bits) & u8::MAX >> (8 - bits)) << place;
                }
            }
        }
    }

    #[inline(always)]
    fn write(self, codes: &[u8], bias: u8, place: usize, block: &mut [u8]) {
        let Self { start, bits, group } = self;
        // Eight codes are handled at once, as the bytes of a word.
        const ONES: u64 = 0x0101_0101_0101_0101;
        let field = |eight: [u8; 8]| {
            let word = u64::from_le_bytes(eight);
            let biased = ((word & (0x7f * ONES)) + u64::from(bias) * ONES) ^ word & (0x80 * ONES);
            biased >> place & (u64::from(u8::MAX >> (8 - bits)) * ONES)
        };
        let codes = codes.as_chunks::<8>().0;
        if group == 1 {
            // The product gathers the lowest bit of each byte in its top byte.
            for (byte, &eight) in block[start..].iter_mut().zip(codes) {
                *byte = (field(eight).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
            }
            return;
        }
        let words = group / 8;
        for (out, codes) in
            block[start..].as_chunks_mut().0.chunks_exact_mut(words).zip(codes.chunks_exact(words * 8 / bits))
        {
            let mut joined = [0; 8];
            for (number, codes) in codes.chunks_exact(words).enumerate() {
                for (word, &eight) in joined.iter_mut().zip(codes) {
                    *word |= field(eight) << (number * bits);
                }
            }
            out.iter_mut().zip(joined).for_each(|(bytes, word)| *bytes = word.to_le_bytes());
        }
    }
}
