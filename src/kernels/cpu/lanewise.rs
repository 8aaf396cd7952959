//! Adapts a `Vector` to the `format::lanes::Lanes` trait.

use std::ops::{Add, Div, Mul, Sub};

use super::vector::Vector;
use crate::format::lanes::Lanes;

#[derive(Clone, Copy)]
pub(super) struct Lanewise<V>(pub V);

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl<V: Vector> $operator for Lanewise<V> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0.$method(other.0))
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl<V: Vector> Lanes for Lanewise<V> {
    #[inline(always)]
    fn of(value: f32) -> Self {
        Self(V::splat(value))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(self.0.mul_add(factor.0, addend.0))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(self.0.min(other.0))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(self.0.max(other.0))
    }

    #[inline(always)]
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
        Self(self.0.less_than(other.0).select(then.0, otherwise.0))
    }

    #[inline(always)]
    fn masked(self, bits: u32) -> Self {
        Self(self.0.and(V::splat_bits(bits)))
    }

    #[inline(always)]
    fn look_up(self, table: &[f32; 16]) -> Self {
        Self(self.0.look_up(table))
    }
}
