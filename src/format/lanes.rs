//! Arithmetic that is written once for the scalar reference, where it has one lane, and for the vector kernels.

use std::ops::{Add, Div, Mul, Sub};

/// Independent finite floats. Closures do not inherit a kernel's instruction set, so code over lanes uses plain loops.
pub(crate) trait Lanes:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    fn of(value: f32) -> Self;
    /// `self * factor + addend`, rounded once.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// `min` and `max` may return either zero when comparing +0 and -0.
    fn min(self, other: Self) -> Self;
    fn max(self, other: Self) -> Self;
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self;
    fn masked(self, bits: u32) -> Self;
    /// Returns the entry that the lowest four bits select. Adding [`ROUNDER`] puts an integer there.
    fn look_up(self, table: &[f32; 16]) -> Self;

    #[inline(always)]
    fn abs(self) -> Self {
        self.masked(0x7fff_ffff)
    }

    /// The nearest integer from `low` to `high`, ties to even.
    #[inline(always)]
    fn round_within(self, low: f32, high: f32) -> Self {
        self.max(Self::of(low)).min(Self::of(high)) + Self::of(ROUNDER) - Self::of(ROUNDER)
    }

    /// Returns the reciprocal, or zero if `self` is nearly zero.
    #[inline(always)]
    fn inverse_or_zero(self) -> Self {
        self.abs().if_less(Self::of(1e-30), Self::of(0.0), Self::of(1.0) / self)
    }

    /// The distance between F16's values at this magnitude.
    #[inline(always)]
    fn f16_step(self) -> Self {
        self.masked(0x7f80_0000).max(Self::of(1.0 / 16384.0)) * Self::of(1.0 / 1024.0)
    }

    #[inline(always)]
    fn nearest_f16(self) -> Self {
        let rounder = self.f16_step() * Self::of(ROUNDER);
        self + rounder - rounder
    }

    /// An F16 value at or just above this magnitude.
    #[inline(always)]
    fn f16_above(self) -> Self {
        self.f16_step().mul_add(Self::of(0.5), self).nearest_f16()
    }
}

/// 1.5 * 2^23. Adding it and subtracting it again rounds a small float of either sign to an integer.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

impl Lanes for f32 {
    fn of(value: f32) -> Self {
        value
    }

    fn mul_add(self, factor: Self, addend: Self) -> Self {
        f32::mul_add(self, factor, addend)
    }

    fn min(self, other: Self) -> Self {
        f32::min(self, other)
    }

    fn max(self, other: Self) -> Self {
        f32::max(self, other)
    }

    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
        if self < other { then } else { otherwise }
    }

    fn masked(self, bits: u32) -> Self {
        Self::from_bits(self.to_bits() & bits)
    }

    fn look_up(self, table: &[f32; 16]) -> Self {
        table[self.to_bits() as usize % 16]
    }
}
