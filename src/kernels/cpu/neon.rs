//! AArch64 with NEON, where a vector is a pair of registers.

use std::arch::aarch64::*;

use bytemuck::{Pod, Zeroable, cast};

use super::vector::{Vector, first, methods};

pub(super) const NAME: &str = "NEON";

pub(super) fn is_available() -> bool {
    std::arch::is_aarch64_feature_detected!("neon")
}

super::entry_points!(Neon, "neon");

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Neon(uint32x4_t, uint32x4_t);

/// Applies an intrinsic to both halves, reinterpreted as the types that it takes.
macro_rules! both {
    ($intrinsic:expr, $($vector:expr),+) => {
        Neon(cast($intrinsic($(cast($vector.0)),+)), cast($intrinsic($(cast($vector.1)),+)))
    };
}

impl Vector for Neon {
    const LANES: usize = 8;

    #[inline(always)]
    fn apart<Output>(kernel: impl FnOnce() -> Output) -> Output {
        // SAFETY: only the entry points name this type, and their callers have checked the CPU.
        unsafe { apart(kernel) }
    }

    methods! {
        fn splat_bits(bits: u32) -> Self { Self(vdupq_n_u32(bits), vdupq_n_u32(bits)) }
        fn of_fours(part: impl Fn(usize) -> [u8; 16]) -> Self { Self(cast(part(0)), cast(part(1))) }
        fn of_eights(part: impl Fn(usize) -> [u8; 32]) -> Self { cast(part(0)) }
        fn widen_f16_eights(part: impl Fn(usize) -> [u8; 16]) -> Self { Self::widen_f16(&part(0)) }
        fn widen_bf16(bytes: &[u8]) -> Self {
            let halves: uint16x8_t = cast(first::<16>(bytes));
            Self(vshll_n_u16::<16>(vget_low_u16(halves)), vshll_high_n_u16::<16>(halves))
        }
        fn widen_f16(bytes: &[u8]) -> Self {
            // The instructions are in every AArch64 CPU; their intrinsics need a newer compiler.
            let (halves, low, high): (uint16x8_t, _, _);
            halves = cast(first::<16>(bytes));
            std::arch::asm!(
                "fcvtl {low:v}.4s, {halves:v}.4h", "fcvtl2 {high:v}.4s, {halves:v}.8h",
                halves = in(vreg) halves, low = out(vreg) low, high = lateout(vreg) high, options(pure, nomem, nostack),
            );
            Self(low, high)
        }

        fn add(self, other: Self) -> Self { both!(vaddq_f32, self, other) }
        fn sub(self, other: Self) -> Self { both!(vsubq_f32, self, other) }
        fn mul(self, other: Self) -> Self { both!(vmulq_f32, self, other) }
        fn div(self, other: Self) -> Self { both!(vdivq_f32, self, other) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { both!(vfmaq_f32, addend, self, factor) }
        fn mul_sub(self, factor: Self, subtrahend: Self) -> Self { self.mul_add(factor, both!(vnegq_f32, subtrahend)) }
        fn min(self, other: Self) -> Self { both!(vminq_f32, self, other) }
        fn max(self, other: Self) -> Self { both!(vmaxq_f32, self, other) }
        fn less_than(self, other: Self) -> Self { both!(vcltq_f32, self, other) }

        fn and(self, other: Self) -> Self { both!(vandq_u32, self, other) }
        fn or(self, other: Self) -> Self { both!(vorrq_u32, self, other) }
        fn add_bits(self, other: Self) -> Self { both!(vaddq_u32, self, other) }
        fn min_bits(self, other: Self) -> Self { both!(vminq_u32, self, other) }
        fn max_bits(self, other: Self) -> Self { both!(vmaxq_u32, self, other) }
        fn min_halves(self, other: Self) -> Self { both!(vminq_u16, self, other) }
        fn max_halves(self, other: Self) -> Self { both!(vmaxq_u16, self, other) }
        fn sub_halves(self, other: Self) -> Self { both!(vsubq_s16, self, other) }
        fn greater_halves(self, other: Self) -> Self { both!(vcgtq_s16, self, other) }
        fn greater_bytes(self, other: Self) -> Self { both!(vcgtq_s8, self, other) }
        fn shift_left(self, count: u32) -> Self { both!(vshlq_u32, self, Self::splat_bits(count)) }
        fn shift_right(self, count: u32) -> Self { both!(vshlq_u32, self, Self::splat_bits(count.wrapping_neg())) }
        fn select(self, chosen: Self, other: Self) -> Self { both!(vbslq_u32, self, chosen, other) }
        fn round_to_int(self) -> Self { both!(vcvtnq_s32_f32, self) }
        fn truncate_to_int(self) -> Self { both!(vcvtq_s32_f32, self) }
        fn int_to_float(self) -> Self { both!(vcvtq_f32_s32, self) }
        fn look_up(self, table: &[f32; 16]) -> Self {
            let [a, b, c, d] = cast(*table);
            // Each byte of a lane needs the offset of the same byte of its entry.
            let first = both!(vmulq_u32, self.and(Self::splat_bits(15)), Self::splat_bits(0x0404_0404));
            both!(|offsets| vqtbl4q_u8(uint8x16x4_t(a, b, c, d), offsets), first.add_bits(Self::splat_bits(0x0302_0100)))
        }
        fn look_up_bytes(self, tables: Self) -> Self { both!(vqtbl1q_u8, tables, self) }

        fn swap<const DISTANCE: usize>(self) -> Self {
            match DISTANCE {
                1 => both!(vrev64q_u32, self),
                2 => both!(vextq_u32::<2>, self, self),
                _ => Self(self.1, self.0),
            }
        }
        fn pair_up<const DISTANCE: usize>(a: Self, b: Self) -> (Self, Self) {
            match DISTANCE {
                1 => (both!(vuzp1q_u32, a, b), both!(vuzp2q_u32, a, b)),
                2 => (both!(vzip1q_u64, a, b), both!(vzip2q_u64, a, b)),
                _ => (Self(a.0, b.0), Self(a.1, b.1)),
            }
        }
        fn zip(a: Self, b: Self) -> (Self, Self) { (both!(vzip1q_u32, a, b), both!(vzip2q_u32, a, b)) }
        fn zip_fours(a: Self, b: Self) -> (Self, Self) { Self::pair_up::<4>(a, b) }
        fn unzip_fours(a: Self, b: Self) -> (Self, Self) { Self::pair_up::<4>(a, b) }
        fn narrow(vectors: [Self; 4]) -> Self {
            let [a, b, c, d] = vectors.map(|vector| vqmovn_high_s32(vqmovn_s32(cast(vector.0)), cast(vector.1)));
            Self(cast(vqmovn_high_s16(vqmovn_s16(a), b)), cast(vqmovn_high_s16(vqmovn_s16(c), d)))
        }
        fn narrow_to_halves(vectors: [Self; 2]) -> Self {
            let [a, b] = vectors.map(|vector| vqmovn_high_s32(vqmovn_s32(cast(vector.0)), cast(vector.1)));
            Self(cast(a), cast(b))
        }
        fn narrow_halves(vectors: [Self; 2]) -> Self {
            let [a, b] = vectors.map(|vector| vqmovn_high_s16(vqmovn_s16(cast(vector.0)), cast(vector.1)));
            Self(cast(a), cast(b))
        }
        fn store_low_bytes(self, out: &mut [u8]) {
            out.copy_from_slice(&cast::<_, [u8; 8]>(vmovn_u16(vmovn_high_u32(vmovn_u32(self.0), self.1))));
        }
        fn store_nibbles(self, even_high: bool, out: &mut [u8]) {
            let (even, odd) = (vuzp1q_u8(cast(self.0), cast(self.1)), vuzp2q_u8(cast(self.0), cast(self.1)));
            let bytes = if even_high { vsliq_n_u8::<4>(odd, even) } else { vsliq_n_u8::<4>(even, odd) };
            out.copy_from_slice(&cast::<_, [u8; 16]>(bytes));
        }
        fn index_of_least(values: [u16; 8]) -> u8 {
            let is_other = vcgtq_u16(cast(values), vdupq_n_u16(vminvq_u16(cast(values))));
            vminvq_u16(vorrq_u16(is_other, cast([0u16, 1, 2, 3, 4, 5, 6, 7]))) as u8
        }
        fn prefetch(address: *const u8) {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
        fn prefetch_for_later(address: *const u8) {
            std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
    }
}
