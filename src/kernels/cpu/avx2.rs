//! x86-64 with AVX2, F16C and FMA.

use std::arch::x86_64::*;

use bytemuck::{Pod, Zeroable, cast};

use super::vector::{Vector, first, methods};

pub(super) const NAME: &str = "AVX2";

pub(super) fn is_available() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") && is_x86_feature_detected!("fma")
}

super::entry_points!(Avx2, "avx2,f16c,fma");

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct Avx2(__m256i);

impl Avx2 {
    methods! {
        fn ps(self) -> __m256 { _mm256_castsi256_ps(self.0) }
        fn of(floats: __m256) -> Self { Self(_mm256_castps_si256(floats)) }
    }
}

impl Vector for Avx2 {
    const LANES: usize = 8;

    #[inline(always)]
    fn apart<Output>(kernel: impl FnOnce() -> Output) -> Output {
        // SAFETY: only the entry points name this type, and their callers have checked the CPU.
        unsafe { apart(kernel) }
    }

    methods! {
        fn splat_bits(bits: u32) -> Self { Self(_mm256_set1_epi32(bits as i32)) }
        fn of_fours(part: impl Fn(usize) -> [u8; 16]) -> Self { Self(_mm256_set_m128i(cast(part(1)), cast(part(0)))) }
        fn of_eights(part: impl Fn(usize) -> [u8; 32]) -> Self { cast(part(0)) }
        fn widen_f16_eights(part: impl Fn(usize) -> [u8; 16]) -> Self { Self::widen_f16(&part(0)) }
        fn widen_bf16(bytes: &[u8]) -> Self {
            // The broadcast is free as part of the load, which leaves one in-lane shuffle.
            let twice = _mm256_broadcastsi128_si256(cast(first::<16>(bytes)));
            let to_high_halves = _mm256_setr_epi16(
                -1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706, -1, 0x0908, -1, 0x0b0a, -1, 0x0d0c, -1, 0x0f0e,
            );
            Self(_mm256_shuffle_epi8(twice, to_high_halves))
        }
        fn widen_f16(bytes: &[u8]) -> Self { Self::of(_mm256_cvtph_ps(cast(first::<16>(bytes)))) }

        fn add(self, other: Self) -> Self { Self::of(_mm256_add_ps(self.ps(), other.ps())) }
        fn sub(self, other: Self) -> Self { Self::of(_mm256_sub_ps(self.ps(), other.ps())) }
        fn mul(self, other: Self) -> Self { Self::of(_mm256_mul_ps(self.ps(), other.ps())) }
        fn div(self, other: Self) -> Self { Self::of(_mm256_div_ps(self.ps(), other.ps())) }
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            Self::of(_mm256_fmadd_ps(self.ps(), factor.ps(), addend.ps()))
        }
        fn mul_sub(self, factor: Self, subtrahend: Self) -> Self {
            Self::of(_mm256_fmsub_ps(self.ps(), factor.ps(), subtrahend.ps()))
        }
        fn min(self, other: Self) -> Self { Self::of(_mm256_min_ps(self.ps(), other.ps())) }
        fn max(self, other: Self) -> Self { Self::of(_mm256_max_ps(self.ps(), other.ps())) }
        fn less_than(self, other: Self) -> Self { Self::of(_mm256_cmp_ps::<_CMP_LT_OQ>(self.ps(), other.ps())) }

        fn and(self, other: Self) -> Self { Self(_mm256_and_si256(self.0, other.0)) }
        fn or(self, other: Self) -> Self { Self(_mm256_or_si256(self.0, other.0)) }
        fn add_bits(self, other: Self) -> Self { Self(_mm256_add_epi32(self.0, other.0)) }
        fn min_bits(self, other: Self) -> Self { Self(_mm256_min_epu32(self.0, other.0)) }
        fn max_bits(self, other: Self) -> Self { Self(_mm256_max_epu32(self.0, other.0)) }
        fn min_halves(self, other: Self) -> Self { Self(_mm256_min_epu16(self.0, other.0)) }
        fn max_halves(self, other: Self) -> Self { Self(_mm256_max_epu16(self.0, other.0)) }
        fn sub_halves(self, other: Self) -> Self { Self(_mm256_sub_epi16(self.0, other.0)) }
        fn greater_halves(self, other: Self) -> Self { Self(_mm256_cmpgt_epi16(self.0, other.0)) }
        fn greater_bytes(self, other: Self) -> Self { Self(_mm256_cmpgt_epi8(self.0, other.0)) }
        fn shift_left(self, count: u32) -> Self { Self(_mm256_sll_epi32(self.0, _mm_cvtsi32_si128(count as i32))) }
        fn shift_right(self, count: u32) -> Self { Self(_mm256_srl_epi32(self.0, _mm_cvtsi32_si128(count as i32))) }
        fn select(self, chosen: Self, other: Self) -> Self {
            Self::of(_mm256_blendv_ps(other.ps(), chosen.ps(), self.ps()))
        }
        fn round_to_int(self) -> Self { Self(_mm256_cvtps_epi32(self.ps())) }
        fn truncate_to_int(self) -> Self { Self(_mm256_cvttps_epi32(self.ps())) }
        fn int_to_float(self) -> Self { Self::of(_mm256_cvtepi32_ps(self.0)) }
        fn look_up(self, table: &[f32; 16]) -> Self {
            let [low, high] = cast(*table);
            let (low, high) = (_mm256_permutevar8x32_ps(low, self.0), _mm256_permutevar8x32_ps(high, self.0));
            Self::of(_mm256_blendv_ps(low, high, self.shift_left(28).ps()))
        }
        fn look_up_bytes(self, tables: Self) -> Self { Self(_mm256_shuffle_epi8(tables.0, self.0)) }

        fn swap<const DISTANCE: usize>(self) -> Self {
            Self(match DISTANCE {
                1 => _mm256_shuffle_epi32::<0b10_11_00_01>(self.0),
                2 => _mm256_shuffle_epi32::<0b01_00_11_10>(self.0),
                _ => _mm256_permute2x128_si256::<0x01>(self.0, self.0),
            })
        }
        fn pair_up<const DISTANCE: usize>(a: Self, b: Self) -> (Self, Self) {
            let (a, b) = (a.ps(), b.ps());
            let (low, high) = match DISTANCE {
                1 => (_mm256_shuffle_ps::<0b10_00_10_00>(a, b), _mm256_shuffle_ps::<0b11_01_11_01>(a, b)),
                2 => (_mm256_shuffle_ps::<0b01_00_01_00>(a, b), _mm256_shuffle_ps::<0b11_10_11_10>(a, b)),
                _ => (_mm256_permute2f128_ps::<0x20>(a, b), _mm256_permute2f128_ps::<0x31>(a, b)),
            };
            (Self::of(low), Self::of(high))
        }
        fn zip(a: Self, b: Self) -> (Self, Self) { (Self(_mm256_unpacklo_epi32(a.0, b.0)), Self(_mm256_unpackhi_epi32(a.0, b.0))) }
        fn zip_fours(a: Self, b: Self) -> (Self, Self) { Self::pair_up::<4>(a, b) }
        fn unzip_fours(a: Self, b: Self) -> (Self, Self) { Self::pair_up::<4>(a, b) }
        fn narrow(vectors: [Self; 4]) -> Self {
            let [a, b, c, d] = vectors;
            let bytes = _mm256_packs_epi16(_mm256_packs_epi32(a.0, b.0), _mm256_packs_epi32(c.0, d.0));
            Self(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)))
        }
        fn narrow_to_halves(vectors: [Self; 2]) -> Self {
            Self(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi32(vectors[0].0, vectors[1].0)))
        }
        fn narrow_halves(vectors: [Self; 2]) -> Self {
            Self(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi16(vectors[0].0, vectors[1].0)))
        }
        fn store_low_bytes(self, out: &mut [u8]) {
            let halves = _mm_packus_epi32(_mm256_castsi256_si128(self.0), _mm256_extracti128_si256::<1>(self.0));
            out.copy_from_slice(&_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)).to_le_bytes());
        }
        fn store_nibbles(self, even_high: bool, out: &mut [u8]) {
            let pairs = _mm256_maddubs_epi16(self.0, _mm256_set1_epi16(if even_high { 0x0110 } else { 0x1001 }));
            let bytes = _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256::<1>(pairs));
            out.copy_from_slice(&cast::<_, [u8; 16]>(bytes));
        }
        fn index_of_least(values: [u16; 8]) -> u8 { _mm_extract_epi8::<2>(_mm_minpos_epu16(cast(values))) as u8 }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn prefetch_for_later(address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}
