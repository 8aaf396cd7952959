//! Rounds values to the levels of a block type.

use crate::format::lanes::{Lanes, ROUNDER};

/// The levels of IQ4_NL and IQ4_XS, which are closer together near zero.
pub(super) const IQ4: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Those levels as floats, and the midpoint between each level and the next.
const IQ4_TABLES: ([f32; 16], [f32; 16]) = {
    let (mut levels, mut midpoints, mut index) = ([0.0; 16], [0.0; 16], 0);
    while index < 16 {
        levels[index] = IQ4[index] as f32;
        if index > 0 {
            midpoints[index - 1] = (levels[index - 1] + levels[index]) / 2.0;
        }
        index += 1;
    }
    (levels, midpoints)
};

/// The levels that an encoder may write.
#[derive(Clone, Copy)]
pub(crate) enum LevelSet {
    /// The integers from a minimum to a maximum. Each is its own code, apart from the type's bias.
    Integers(f32, f32),
    /// [`IQ4`], whose codes are indices.
    Iq4,
}

impl LevelSet {
    #[inline(always)]
    pub fn lowest(self) -> f32 {
        match self {
            Self::Integers(low, _) => low,
            Self::Iq4 => IQ4_TABLES.0[0],
        }
    }

    /// Returns the code of the nearest level, and that level.
    #[inline(always)]
    fn nearest<L: Lanes>(self, scaled: L) -> (L, L) {
        match self {
            Self::Integers(low, high) => (scaled.round_within(low, high), scaled.round_within(low, high)),
            Self::Iq4 => {
                // These equal bins are placed so that bin `i` contains midpoint `i`. One comparison then decides.
                let bin = scaled.mul_add(L::of(1.0 / 14.2), L::of(7.38)).max(L::of(0.0)).min(L::of(14.0));
                let bin = bin + L::of(ROUNDER);
                let index = scaled.if_less(bin.look_up(&IQ4_TABLES.1), bin, bin + L::of(1.0));
                (index - L::of(ROUNDER), index.look_up(&IQ4_TABLES.0))
            }
        }
    }

    /// Returns the level for `value * inverse`. It is faster than [`Line::nearest`], and may differ slightly.
    #[inline(always)]
    pub fn trial<L: Lanes>(self, value: L, inverse: L) -> L {
        match self {
            Self::Integers(low, high) => {
                let rounded = value.mul_add(inverse, L::of(ROUNDER));
                rounded.max(L::of(ROUNDER + low)).min(L::of(ROUNDER + high)) - L::of(ROUNDER)
            }
            Self::Iq4 => self.nearest(value * inverse).1,
        }
    }
}

/// The affine map from a run's levels to values.
#[derive(Clone, Copy)]
pub(crate) struct Line<L> {
    pub step: L,
    pub offset: L,
    pub inverse: L,
}

impl<L: Lanes> Line<L> {
    #[inline(always)]
    pub fn new(step: L, offset: L) -> Self {
        Self { step, offset, inverse: step.inverse_or_zero() }
    }

    /// Returns the code of the nearest level, and that level.
    #[inline(always)]
    pub fn nearest(self, value: L, levels: LevelSet) -> (L, L) {
        levels.nearest((value + self.offset) * self.inverse)
    }

    #[inline(always)]
    pub fn value(self, level: L) -> L {
        self.step * level - self.offset
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bins_find_the_nearest_iq4_level() {
        for scaled in (-2000..2000).map(|eighths| eighths as f32 / 8.0) {
            let (code, level) = LevelSet::Iq4.nearest(scaled);
            let least = IQ4.iter().map(|&other| (f32::from(other) - scaled).abs()).fold(f32::MAX, f32::min);
            assert_eq!(((level - scaled).abs(), level), (least, f32::from(IQ4[code as usize])), "{scaled}");
        }
    }
}
