//! Sixteen lanes with AVX-512, for the searches of ggml's types.

use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};

use bytemuck::{Pod, Zeroable};

use crate::format::lanes::Lanes;
use crate::kernels::cpu::vector::methods;

/// Sixteen floats. Only kernels run by `Vector::apart_in_wider_lanes` may compute with this type.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Sixteen(__m512);

macro_rules! operators {
    ($($operator:ident $method:ident $intrinsic:ident),*) => {$(
        impl $operator for Sixteen {
            type Output = Self;
            methods! { fn $method(self, other: Self) -> Self { Self($intrinsic(self.0, other.0)) } }
        }
    )*};
}

operators!(Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

impl Lanes for Sixteen {
    methods! {
        fn of(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
        fn min(self, other: Self) -> Self { Self(_mm512_min_ps(self.0, other.0)) }
        fn max(self, other: Self) -> Self { Self(_mm512_max_ps(self.0, other.0)) }
        fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
            Self(_mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0), otherwise.0, then.0))
        }
        fn masked(self, bits: u32) -> Self { Self(_mm512_and_ps(self.0, _mm512_set1_ps(f32::from_bits(bits)))) }
        fn look_up(self, table: &[f32; 16]) -> Self {
            Self(_mm512_permutexvar_ps(_mm512_castps_si512(self.0), bytemuck::cast(*table)))
        }
    }
}
