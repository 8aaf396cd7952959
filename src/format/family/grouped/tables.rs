//! Precomputed lookup tables for the grouped encoder.
//!
//! A magnitude divided by its row's scale is between 0 and 127, and decodes to an integer. Quarter steps are precise
//! enough to choose a code, which gives 512 bins. A group's scale is one of 126 E4M3 codes. The search therefore only
//! sums table rows, with no division or rounding, and measures the error that the engine will see.

use bytemuck::{Pod, Zeroable};
use once_cell::sync::OnceCell;

use super::{Grouped, int8_code};
use crate::format::element::E4M3;
use crate::support::float_mode::with_ieee_floats;

pub(crate) const BINS_PER_CODE: f32 = 4.0;
pub(crate) const BINS: usize = 512;
/// The search tries this many E4M3 codes in a row, which is one binade.
pub(crate) const CANDIDATES: usize = 8;
/// The number of candidates below the absmax code.
const CANDIDATES_BELOW: usize = 3;
/// The code of the largest finite scale. Code 0, which is zero, is not used.
const LAST_SCALE: usize = 126;

/// Scales are E4M3 codes. `kernels/grouped.cuh` mirrors this struct.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Tables {
    /// Indexed by bin and scale: half the squared distance to the nearest level, in bins, minus a constant. Rows are
    /// padded so that the same column of different rows does not map to the same few cache sets.
    pub errors: [[u16; 136]; BINS],
    /// Indexed by scale and bin: the code of the nearest level.
    pub nearest: [[u8; BINS]; 128],
    /// Indexed by a group's largest bin: the smallest scale whose top level reaches that bin.
    pub absmax: [u8; BINS],
    /// Indexed by a group's largest bin: the first scale that the search tries.
    pub first_candidate: [u8; BINS],
}

impl Tables {
    /// Returns the tables for a variant from [`Grouped::written`].
    pub fn of(grouped: Grouped) -> &'static Self {
        static BY_BITS: [OnceCell<Box<Tables>>; 8] = [const { OnceCell::new() }; 8];
        BY_BITS[usize::from(grouped.bits)].get_or_init(|| with_ieee_floats(|| Self::new(grouped)))
    }

    fn new(grouped: Grouped) -> Box<Self> {
        let (mut tables, codebook) = (bytemuck::zeroed_box::<Self>(), grouped.codebook());
        let codes = grouped.middle()..2 * grouped.middle();
        let bin_of = |code: u8, scale: usize| {
            (int8_code(grouped.level(&codebook, code), E4M3.decode(scale as u32)) * BINS_PER_CODE) as i32
        };
        for scale in 1..=LAST_SCALE {
            let levels: Vec<_> = codes.clone().map(|code| (bin_of(code, scale), code)).collect();
            for bin in 0..BINS {
                // A bin's centre is half a bin further on, and (d + 1/2)^2 is d (d + 1) + 1/4.
                let error = |level: i32| (bin as i32 - level) * (bin as i32 - level + 1) / 2;
                let (least, code) = levels.iter().map(|&(level, code)| (error(level), code)).min().unwrap_or_default();
                (tables.errors[bin][scale], tables.nearest[scale][bin]) = (least.try_into().unwrap_or(u16::MAX), code);
            }
        }
        let mut scale = 1;
        for bin in 0..BINS {
            while scale < LAST_SCALE && bin_of(codes.end - 1, scale) < (bin as i32).min(127 * BINS_PER_CODE as i32) {
                scale += 1;
            }
            tables.absmax[bin] = scale as u8;
            tables.first_candidate[bin] =
                scale.saturating_sub(CANDIDATES_BELOW).clamp(1, LAST_SCALE + 1 - CANDIDATES) as u8;
        }
        tables
    }
}

/// The lookup table for calibrated rounding, indexed by `scale * BINS + bin`. Byte 0 of an entry is the nearest level's
/// code, byte 1 is the opposite level's code, and the upper half is the decoded value as float bits.
#[repr(transparent)]
#[derive(Clone, Copy, Zeroable)]
pub(crate) struct Roundings(pub [u32; 128 * BINS]);

impl Roundings {
    pub fn of(grouped: Grouped) -> &'static Self {
        static BY_BITS: [OnceCell<Box<Roundings>>; 8] = [const { OnceCell::new() }; 8];
        BY_BITS[usize::from(grouped.bits)].get_or_init(|| with_ieee_floats(|| Self::new(grouped)))
    }

    fn new(grouped: Grouped) -> Box<Self> {
        let (mut roundings, codebook) = (bytemuck::zeroed_box::<Self>(), grouped.codebook());
        for scale in 1..=LAST_SCALE {
            for (rounding, code) in roundings.0[scale * BINS..].iter_mut().zip(Tables::of(grouped).nearest[scale]) {
                let level = int8_code(grouped.level(&codebook, code), E4M3.decode(scale as u32));
                *rounding = level.to_bits() | u32::from(grouped.mirror() - code) << 8 | u32::from(code);
            }
        }
        roundings
    }
}
