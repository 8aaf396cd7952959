//! x86-64 with AVX2, F16C and FMA.

use std::arch::x86_64::*;

use bytemuck::{Pod, Zeroable, cast};

use super::avx512::Sixteen;
use super::vector::{self, InEights, Tall, Vector, methods};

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
        fn floats(self) -> __m256 { _mm256_castsi256_ps(self.0) }
        fn of(floats: __m256) -> Self { Self(_mm256_castps_si256(floats)) }
    }
}

fn has_avx512() -> bool {
    is_x86_feature_detected!("avx512vl") && is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512dq")
}

#[inline(never)]
#[target_feature(enable = "avx512f,avx512vl,avx512bw,avx512dq")]
fn with_avx512<Output>(kernel: impl FnOnce() -> Output) -> Output {
    kernel()
}

impl InEights<Avx2> for Sixteen {
    const EIGHTS: usize = 2;

    #[inline(always)]
    fn eights(&mut self) -> &mut [Avx2] {
        bytemuck::cast_mut::<_, [Avx2; 2]>(self)
    }
}

impl Vector for Avx2 {
    type Wider = Sixteen;

    #[inline(always)]
    fn apart<Output>(kernel: impl FnOnce() -> Output) -> Output {
        // SAFETY: only the entry points name this type, and their callers have checked the CPU.
        unsafe { apart(kernel) }
    }

    #[inline(always)]
    fn apart_with_more_registers<Output>(kernel: impl FnOnce() -> Output) -> Output {
        // SAFETY: the CPU has the instructions.
        if has_avx512() { unsafe { with_avx512(kernel) } } else { Self::apart(kernel) }
    }

    #[inline(always)]
    fn apart_in_wider_lanes<Output>(kernel: impl FnOnce() -> Output) -> Option<Output> {
        // SAFETY: the CPU has the instructions.
        if has_avx512() { Some(unsafe { with_avx512(kernel) }) } else { None }
    }

    #[inline(always)]
    fn add_products<const TERMS: usize>(sums: &mut [Tall<Self>], factors: &[f32], values: &[Tall<Self>; TERMS]) {
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the CPU has the instructions.
            unsafe { add_wide_products(sums, factors, values) }
        } else {
            vector::add_products(sums, factors, values);
        }
    }

    methods! {
        fn splat_bits(bits: u32) -> Self { Self(_mm256_set1_epi32(bits as i32)) }
        fn load(bytes: &[u8; 32]) -> Self { Self(_mm256_loadu_si256(bytes.as_ptr().cast())) }
        fn widen_bf16(bytes: &[u8; 16]) -> Self {
            // The broadcast is free as part of the load, which leaves one in-lane shuffle.
            let twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(bytes.as_ptr().cast()));
            let to_high_halves = _mm256_setr_epi16(
                -1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706, -1, 0x0908, -1, 0x0b0a, -1, 0x0d0c, -1, 0x0f0e,
            );
            Self(_mm256_shuffle_epi8(twice, to_high_halves))
        }
        fn widen_f16(bytes: &[u8; 16]) -> Self { Self::of(_mm256_cvtph_ps(_mm_loadu_si128(bytes.as_ptr().cast()))) }
        fn to_bits(self) -> [u32; 8] { cast(self.0) }

        fn add(self, other: Self) -> Self { Self::of(_mm256_add_ps(self.floats(), other.floats())) }
        fn sub(self, other: Self) -> Self { Self::of(_mm256_sub_ps(self.floats(), other.floats())) }
        fn mul(self, other: Self) -> Self { Self::of(_mm256_mul_ps(self.floats(), other.floats())) }
        fn div(self, other: Self) -> Self { Self::of(_mm256_div_ps(self.floats(), other.floats())) }
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            Self::of(_mm256_fmadd_ps(self.floats(), factor.floats(), addend.floats()))
        }
        fn mul_sub(self, factor: Self, subtrahend: Self) -> Self {
            Self::of(_mm256_fmsub_ps(self.floats(), factor.floats(), subtrahend.floats()))
        }
        fn min(self, other: Self) -> Self { Self::of(_mm256_min_ps(self.floats(), other.floats())) }
        fn max(self, other: Self) -> Self { Self::of(_mm256_max_ps(self.floats(), other.floats())) }
        fn less_than(self, other: Self) -> Self { Self::of(_mm256_cmp_ps::<_CMP_LT_OQ>(self.floats(), other.floats())) }

        fn and(self, other: Self) -> Self { Self(_mm256_and_si256(self.0, other.0)) }
        fn or(self, other: Self) -> Self { Self(_mm256_or_si256(self.0, other.0)) }
        fn add_bits(self, other: Self) -> Self { Self(_mm256_add_epi32(self.0, other.0)) }
        fn min_bits(self, other: Self) -> Self { Self(_mm256_min_epu32(self.0, other.0)) }
        fn max_bits(self, other: Self) -> Self { Self(_mm256_max_epu32(self.0, other.0)) }
        fn min_halves(self, other: Self) -> Self { Self(_mm256_min_epu16(self.0, other.0)) }
        fn max_halves(self, other: Self) -> Self { Self(_mm256_max_epu16(self.0, other.0)) }
        fn sub_halves(self, other: Self) -> Self { Self(_mm256_sub_epi16(self.0, other.0)) }
        fn greater_halves(self, other: Self) -> Self { Self(_mm256_cmpgt_epi16(self.0, other.0)) }
        fn shift_left(self, count: u32) -> Self { Self(_mm256_sll_epi32(self.0, _mm_cvtsi32_si128(count as i32))) }
        fn shift_right(self, count: u32) -> Self { Self(_mm256_srl_epi32(self.0, _mm_cvtsi32_si128(count as i32))) }
        fn select(self, chosen: Self, other: Self) -> Self {
            Self::of(_mm256_blendv_ps(other.floats(), chosen.floats(), self.floats()))
        }
        fn all(self) -> bool { _mm256_movemask_ps(self.floats()) == 0xff }
        fn round_to_int(self) -> Self { Self(_mm256_cvtps_epi32(self.floats())) }
        fn truncate_to_int(self) -> Self { Self(_mm256_cvttps_epi32(self.floats())) }
        fn int_to_float(self) -> Self { Self::of(_mm256_cvtepi32_ps(self.0)) }
        fn look_up(self, table: &[f32; 16]) -> Self {
            let [low, high] = cast(*table);
            let (low, high) = (_mm256_permutevar8x32_ps(low, self.0), _mm256_permutevar8x32_ps(high, self.0));
            Self::of(_mm256_blendv_ps(low, high, self.shift_left(28).floats()))
        }

        fn swap<const DISTANCE: usize>(self) -> Self {
            Self(match DISTANCE {
                1 => _mm256_shuffle_epi32::<0b10_11_00_01>(self.0),
                2 => _mm256_shuffle_epi32::<0b01_00_11_10>(self.0),
                _ => _mm256_permute2x128_si256::<0x01>(self.0, self.0),
            })
        }
        fn pair_up<const DISTANCE: usize>(a: Self, b: Self) -> (Self, Self) {
            let (a, b) = (a.floats(), b.floats());
            let (low, high) = match DISTANCE {
                1 => (_mm256_shuffle_ps::<0b10_00_10_00>(a, b), _mm256_shuffle_ps::<0b11_01_11_01>(a, b)),
                2 => (_mm256_shuffle_ps::<0b01_00_01_00>(a, b), _mm256_shuffle_ps::<0b11_10_11_10>(a, b)),
                _ => (_mm256_permute2f128_ps::<0x20>(a, b), _mm256_permute2f128_ps::<0x31>(a, b)),
            };
            (Self::of(low), Self::of(high))
        }
        fn zip(a: Self, b: Self) -> (Self, Self) { (Self(_mm256_unpacklo_epi32(a.0, b.0)), Self(_mm256_unpackhi_epi32(a.0, b.0))) }
        fn narrow(vectors: [Self; 4]) -> Self {
            let [a, b, c, d] = vectors;
            let bytes = _mm256_packs_epi16(_mm256_packs_epi32(a.0, b.0), _mm256_packs_epi32(c.0, d.0));
            Self(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)))
        }
        fn narrow_halves(vectors: [Self; 2]) -> Self {
            Self(_mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi16(vectors[0].0, vectors[1].0)))
        }
        fn low_bytes(self) -> [u8; 8] {
            let halves = _mm_packus_epi32(_mm256_castsi256_si128(self.0), _mm256_extracti128_si256::<1>(self.0));
            _mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)).to_le_bytes()
        }
        fn join_nibbles(self, even_high: bool) -> [u8; 16] {
            let pairs = _mm256_maddubs_epi16(self.0, _mm256_set1_epi16(if even_high { 0x0110 } else { 0x1001 }));
            cast(_mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256::<1>(pairs)))
        }
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}

/// `add_products` with AVX-512, in the same order. Wider vectors help because this loop is compute-bound.
#[target_feature(enable = "avx512f")]
fn add_wide_products<const TERMS: usize>(sums: &mut [Tall<Avx2>], factors: &[f32], values: &[Tall<Avx2>; TERMS]) {
    for (sums, factors) in sums.as_chunks_mut::<8>().0.iter_mut().zip(factors.as_chunks::<TERMS>().0.as_chunks::<8>().0)
    {
        let mut wide: [[__m512; 2]; 8] = cast(*sums);
        for (term, &values) in values.iter().enumerate() {
            let [low, high] = cast(values);
            for (sums, factors) in wide.iter_mut().zip(factors) {
                let factor = _mm512_set1_ps(factors[term]);
                *sums = [_mm512_fmadd_ps(factor, low, sums[0]), _mm512_fmadd_ps(factor, high, sums[1])];
            }
        }
        *sums = cast(wide);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The other tests cover only the variant that this CPU selects.
    #[test]
    fn both_forms_of_the_product_have_the_scalar_bits() {
        assert!(is_available());
        let noise: Vec<f32> = (0..1024).map(|index| (index as f32).sin()).collect();
        let tall =
            |start: usize| -> Tall<Avx2> { bytemuck::pod_read_unaligned(bytemuck::cast_slice(&noise[start..][..32])) };
        let (values, start): ([_; 16], [_; 8]) =
            (std::array::from_fn(|term| tall(32 * term)), std::array::from_fn(tall));
        let (mut narrow, mut best) = (start, start);
        vector::add_products(&mut narrow, &noise[500..628], &values);
        Avx2::add_products(&mut best, &noise[500..628], &values);
        let sum = |row: usize, lane: usize| {
            (0..16)
                .fold(noise[row + lane], |sum, term| noise[500 + 16 * row + term].mul_add(noise[32 * term + lane], sum))
        };
        let expected: [[f32; 32]; 8] = std::array::from_fn(|row| std::array::from_fn(|lane| sum(row, lane)));
        assert_eq!([narrow, best].map(cast::<_, [[f32; 32]; 8]>), [expected; 2]);
    }
}
