//! x86-64 with AVX-512.

use std::arch::x86_64::*;

use bytemuck::{Pod, Zeroable, cast};

use super::vector::{Vector, first, methods};

pub(super) const NAME: &str = "AVX-512";

pub(super) fn is_available() -> bool {
    super::native::is_available()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
}

super::entry_points!(Avx512, "avx2,f16c,fma,avx512f,avx512vl,avx512bw,avx512dq");

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct Avx512(__m512i);

impl Avx512 {
    methods! {
        fn ps(self) -> __m512 { _mm512_castsi512_ps(self.0) }
        fn of(floats: __m512) -> Self { Self(_mm512_castps_si512(floats)) }
        fn pick_fours(a: Self, b: Self, fours: [i64; 4]) -> Self {
            let [i, j, k, l] = fours;
            let pairs = cast([2 * i, 2 * i + 1, 2 * j, 2 * j + 1, 2 * k, 2 * k + 1, 2 * l, 2 * l + 1]);
            Self(_mm512_permutex2var_epi64(a.0, pairs, b.0))
        }
        fn join(low: [u8; 16], high: [u8; 16]) -> __m256i { _mm256_set_m128i(cast(high), cast(low)) }
    }
}

impl Vector for Avx512 {
    const LANES: usize = 16;

    #[inline(always)]
    fn apart<Output>(kernel: impl FnOnce() -> Output) -> Output {
        // SAFETY: only the entry points name this type, and their callers have checked the CPU.
        unsafe { apart(kernel) }
    }

    methods! {
        fn splat_bits(bits: u32) -> Self { Self(_mm512_set1_epi32(bits as i32)) }
        fn of_fours(part: impl Fn(usize) -> [u8; 16]) -> Self {
            let low = _mm512_castsi256_si512(Self::join(part(0), part(1)));
            Self(_mm512_inserti32x4::<3>(_mm512_inserti32x4::<2>(low, cast(part(2))), cast(part(3))))
        }
        fn of_eights(part: impl Fn(usize) -> [u8; 32]) -> Self {
            Self(_mm512_inserti64x4::<1>(_mm512_castsi256_si512(cast(part(0))), cast(part(1))))
        }
        fn widen_bf16(bytes: &[u8]) -> Self { Self(_mm512_cvtepu16_epi32(cast(first::<32>(bytes)))).shift_left(16) }
        fn widen_f16(bytes: &[u8]) -> Self { Self::of(_mm512_cvtph_ps(cast(first::<32>(bytes)))) }
        fn widen_f16_eights(part: impl Fn(usize) -> [u8; 16]) -> Self { Self::of(_mm512_cvtph_ps(Self::join(part(0), part(1)))) }

        fn add(self, other: Self) -> Self { Self::of(_mm512_add_ps(self.ps(), other.ps())) }
        fn sub(self, other: Self) -> Self { Self::of(_mm512_sub_ps(self.ps(), other.ps())) }
        fn mul(self, other: Self) -> Self { Self::of(_mm512_mul_ps(self.ps(), other.ps())) }
        fn div(self, other: Self) -> Self { Self::of(_mm512_div_ps(self.ps(), other.ps())) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self::of(_mm512_fmadd_ps(self.ps(), factor.ps(), addend.ps())) }
        fn mul_sub(self, factor: Self, subtrahend: Self) -> Self {
            Self::of(_mm512_fmsub_ps(self.ps(), factor.ps(), subtrahend.ps()))
        }
        fn min(self, other: Self) -> Self { Self::of(_mm512_min_ps(self.ps(), other.ps())) }
        fn max(self, other: Self) -> Self { Self::of(_mm512_max_ps(self.ps(), other.ps())) }
        fn less_than(self, other: Self) -> Self { Self(_mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.ps(), other.ps()))) }

        fn and(self, other: Self) -> Self { Self(_mm512_and_si512(self.0, other.0)) }
        fn or(self, other: Self) -> Self { Self(_mm512_or_si512(self.0, other.0)) }
        fn add_bits(self, other: Self) -> Self { Self(_mm512_add_epi32(self.0, other.0)) }
        fn min_bits(self, other: Self) -> Self { Self(_mm512_min_epu32(self.0, other.0)) }
        fn max_bits(self, other: Self) -> Self { Self(_mm512_max_epu32(self.0, other.0)) }
        fn min_halves(self, other: Self) -> Self { Self(_mm512_min_epu16(self.0, other.0)) }
        fn max_halves(self, other: Self) -> Self { Self(_mm512_max_epu16(self.0, other.0)) }
        fn sub_halves(self, other: Self) -> Self { Self(_mm512_sub_epi16(self.0, other.0)) }
        fn greater_halves(self, other: Self) -> Self { Self(_mm512_movm_epi16(_mm512_cmpgt_epi16_mask(self.0, other.0))) }
        fn greater_bytes(self, other: Self) -> Self { Self(_mm512_movm_epi8(_mm512_cmpgt_epi8_mask(self.0, other.0))) }
        fn shift_left(self, count: u32) -> Self { Self(_mm512_sll_epi32(self.0, _mm_cvtsi32_si128(count as i32))) }
        fn shift_right(self, count: u32) -> Self { Self(_mm512_srl_epi32(self.0, _mm_cvtsi32_si128(count as i32))) }
        fn select(self, chosen: Self, other: Self) -> Self {
            Self(_mm512_mask_blend_epi32(_mm512_movepi32_mask(self.0), other.0, chosen.0))
        }
        fn round_to_int(self) -> Self { Self(_mm512_cvtps_epi32(self.ps())) }
        fn truncate_to_int(self) -> Self { Self(_mm512_cvttps_epi32(self.ps())) }
        fn int_to_float(self) -> Self { Self::of(_mm512_cvtepi32_ps(self.0)) }
        fn look_up(self, table: &[f32; 16]) -> Self { Self::of(_mm512_permutexvar_ps(self.0, cast(*table))) }
        fn look_up_bytes(self, tables: Self) -> Self { Self(_mm512_shuffle_epi8(tables.0, self.0)) }

        fn swap<const DISTANCE: usize>(self) -> Self {
            Self(match DISTANCE {
                1 => _mm512_shuffle_epi32::<0b10_11_00_01>(self.0),
                2 => _mm512_shuffle_epi32::<0b01_00_11_10>(self.0),
                _ => _mm512_permutex_epi64::<0b01_00_11_10>(self.0),
            })
        }
        fn pair_up<const DISTANCE: usize>(a: Self, b: Self) -> (Self, Self) {
            let (low, high) = match DISTANCE {
                1 => (_mm512_shuffle_ps::<0b10_00_10_00>(a.ps(), b.ps()), _mm512_shuffle_ps::<0b11_01_11_01>(a.ps(), b.ps())),
                2 => (_mm512_shuffle_ps::<0b01_00_01_00>(a.ps(), b.ps()), _mm512_shuffle_ps::<0b11_10_11_10>(a.ps(), b.ps())),
                _ => return (Self::pick_fours(a, b, [0, 4, 2, 6]), Self::pick_fours(a, b, [1, 5, 3, 7])),
            };
            (Self::of(low), Self::of(high))
        }
        fn zip(a: Self, b: Self) -> (Self, Self) { (Self(_mm512_unpacklo_epi32(a.0, b.0)), Self(_mm512_unpackhi_epi32(a.0, b.0))) }
        fn zip_fours(a: Self, b: Self) -> (Self, Self) { (Self::pick_fours(a, b, [0, 4, 1, 5]), Self::pick_fours(a, b, [2, 6, 3, 7])) }
        fn unzip_fours(a: Self, b: Self) -> (Self, Self) { (Self::pick_fours(a, b, [0, 2, 4, 6]), Self::pick_fours(a, b, [1, 3, 5, 7])) }
        fn narrow(vectors: [Self; 4]) -> Self {
            let [a, b, c, d] = vectors;
            let bytes = _mm512_packs_epi16(_mm512_packs_epi32(a.0, b.0), _mm512_packs_epi32(c.0, d.0));
            Self(_mm512_permutexvar_epi32(_mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), bytes))
        }
        fn narrow_to_halves(vectors: [Self; 2]) -> Self {
            Self(_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), _mm512_packs_epi32(vectors[0].0, vectors[1].0)))
        }
        fn narrow_halves(vectors: [Self; 2]) -> Self {
            Self(_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), _mm512_packs_epi16(vectors[0].0, vectors[1].0)))
        }
        fn store_low_bytes(self, out: &mut [u8]) { out.copy_from_slice(&cast::<_, [u8; 16]>(_mm512_cvtepi32_epi8(self.0))) }
        fn store_nibbles(self, even_high: bool, out: &mut [u8]) {
            let pairs = _mm512_maddubs_epi16(self.0, _mm512_set1_epi16(if even_high { 0x0110 } else { 0x1001 }));
            out.copy_from_slice(&cast::<_, [u8; 32]>(_mm512_cvtepi16_epi8(pairs)));
        }
        fn index_of_least(values: [u16; 8]) -> u8 { _mm_extract_epi8::<2>(_mm_minpos_epu16(cast(values))) as u8 }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn prefetch_for_later(address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}
