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
/// The length of a bin's row of errors. It is odd, so that the rows do not all map to the same few cache sets.
pub(crate) const SCALES: usize = LAST_SCALE + 1;

/// Scales are E4M3 codes. `kernels/grouped.cuh` mirrors this struct.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Tables {
    /// Indexed by `bin * SCALES + scale`: half the squared distance to the nearest level, in bins, minus a constant. It
    /// is padded, so that a kernel needs no bounds check for a 16-bit offset.
    pub errors: [u16; (1 << 16) + 256],
    /// Indexed by scale and bin: the code of the nearest level.
    pub nearest: [[u8; BINS]; 128],
    /// Indexed by a group's largest bin: the smallest scale whose top level reaches that bin.
    pub absmax: [u8; BINS],
    /// Indexed by a group's largest bin: the first scale that the search tries.
    pub first_candidate: [u8; BINS],
    /// Indexed by scale: `nearest` as a binary search tree. Node 1 is the root, the children of node `n` are `2n` and
    /// `2n + 1`, and a leaf's number is a code. A node holds the last `bin / 2 - 128` that goes to its first child.
    pub thresholds: [[[i8; 16]; 2]; 128],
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
                (tables.errors[bin * SCALES + scale], tables.nearest[scale][bin]) =
                    (least.try_into().unwrap_or(u16::MAX), code);
            }
            for node in 1..grouped.middle() {
                let second_child = 2 * node + 1;
                let its_first_code = second_child << (grouped.middle().ilog2() - second_child.ilog2());
                let bins_below = tables.nearest[scale].partition_point(|&code| code < its_first_code);
                tables.thresholds[scale].as_flattened_mut()[usize::from(node)] = (bins_below as i32 / 2 - 129) as i8;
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
