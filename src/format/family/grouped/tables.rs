//! Every answer that the grouped encoder needs, worked out once.
//!
//! Over its row's scale a magnitude lies between 0 and 127, and it decodes to an integer. A quarter of such a step
//! is all the precision that the choice needs, which leaves 512 bins. A group's scale is one of 126 E4M3 codes. So
//! the search is a sum of table rows, with no division or rounding, and it sees the error that the consumer will.

use bytemuck::{Pod, Zeroable};
use once_cell::sync::OnceCell;

use super::{Grouped, int8_code};
use crate::format::element::E4M3;
use crate::support::float_mode::with_ieee_floats;

pub(crate) const BINS_PER_CODE: f32 = 4.0;
pub(crate) const BINS: usize = 512;
/// The search tries this many E4M3 codes in a row, which is one binade.
pub(crate) const CANDIDATES: usize = 8;
/// So many of them lie below the absmax code.
const CANDIDATES_BELOW: usize = 3;
/// The code of the largest finite scale. Code 0, which is zero, is not used.
const LAST_SCALE: usize = 126;

/// Scales are E4M3 codes. `kernels/grouped.cuh` mirrors this struct.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Tables {
    /// By bin and scale: half the squared distance to the nearest level, in bins, less a constant. A row is longer
    /// than it needs to be, so that the same columns of all rows do not compete for a few sets of the cache.
    pub errors: [[u16; 136]; BINS],
    /// By scale and bin: the code of that level.
    pub nearest: [[u8; BINS]; 128],
    /// By a group's largest bin: the least scale whose top level reaches it.
    pub absmax: [u8; BINS],
    /// By the same: where the search starts.
    pub first_candidate: [u8; BINS],
}

impl Tables {
    /// The tables for a form that is written.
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

/// By scale and bin, in one run, all that guided rounding needs: the nearest level's code in the lowest byte, its mirror
/// in the next, and what it decodes to in the upper half, as the bits of a float.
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
