//! Finds the nearest level by arithmetic. Calibrated rounding has one row in each lane, so it cannot use a group's
//! tables.

use super::{BINS_PER_CODE, Grouped, magnitudes};
use crate::format::lanes::{Lanes, ROUNDER};

/// The levels that are not negative.
#[derive(Clone, Copy)]
pub(crate) struct Levels {
    /// The codebook's levels, and the same from the second on.
    codebook: Option<[[f32; 16]; 2]>,
    /// Rounding `slope * level + intercept` gives the index of the lower of two levels, one of which is the nearest.
    slope: f32,
    intercept: f32,
    last_pair: f32,
}

impl Levels {
    pub fn of(form: Grouped) -> Self {
        let from = |start: usize| std::array::from_fn(|i| magnitudes(form.bits).get(start + i).copied().unwrap_or(0.0));
        let (slope, intercept) = match form.bits {
            3 => (3.45, -0.73),
            4 => (8.0, -0.63),
            _ => (1.0, -0.5),
        };
        let codebook = form.has_codebook.then(|| [from(0), from(1)]);
        Self { codebook, slope, intercept, last_pair: f32::from(form.middle() - 2) }
    }

    /// Returns the factor that [`Self::nearest`] needs for a group's scale.
    #[inline(always)]
    pub fn inverse<L: Lanes>(&self, scale: L) -> L {
        L::of(self.slope / BINS_PER_CODE) / scale
    }

    /// For a magnitude in bins, returns the nearest level's index plus [`ROUNDER`], and the INT8 code that it decodes
    /// to.
    #[inline(always)]
    pub fn nearest<L: Lanes>(&self, bins: L, scale: L, inverse: L) -> (L, L) {
        let rounder = L::of(ROUNDER);
        let lower = bins.mul_add(inverse, L::of(self.intercept)).max(L::of(0.0)).min(L::of(self.last_pair)) + rounder;
        let (low, high) = match &self.codebook {
            Some([levels, next]) => (lower.look_up(levels), lower.look_up(next)),
            None => (lower - rounder, lower - L::of(ROUNDER - 1.0)),
        };
        let low = (low * scale).min(L::of(127.0)) + rounder - rounder;
        let high = (high * scale).min(L::of(127.0)) + rounder - rounder;
        let (halves, middle) = (bins * L::of(2.0 / BINS_PER_CODE), low + high);
        (halves.if_less(middle, lower, lower + L::of(1.0)), halves.if_less(middle, low, high))
    }

    /// Returns the numerator of [`Self::inverse`], and the intercept and upper limit of the index, for the CUDA kernel.
    pub fn constants(&self) -> [f32; 3] {
        [self.slope / BINS_PER_CODE, self.intercept, self.last_pair]
    }
}

#[cfg(test)]
mod tests {
    use super::super::{BINS, SCALES, Tables, int8_code};
    use super::*;
    use crate::format::element::E4M3;

    #[test]
    fn the_decoded_values_are_those_of_the_tables() {
        for form in (3..=6).map(Grouped::written) {
            let (levels, codebook) = (Levels::of(form), form.codebook());
            // A near miss is allowed where a codebook's levels are under two INT8 codes apart, or the last is clipped.
            let is_usual = |code: usize| !form.has_codebook || (16.0..=128.0).contains(&E4M3.decode(code as u32));
            for code in (1..SCALES).filter(|&code| is_usual(code)) {
                let scale = E4M3.decode(code as u32);
                let decode = |code| int8_code(form.level(&codebook, code), scale);
                for bin in 0..BINS {
                    let (index, level) = levels.nearest(bin as f32 + 0.5, scale, levels.inverse(scale));
                    assert_eq!(level, decode(form.middle() + index.to_bits() as u8));
                    assert_eq!(level, decode(Tables::of(form).nearest[code][bin]), "{form:?}, {scale}, {bin}");
                }
            }
        }
    }
}
