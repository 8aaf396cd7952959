// The tuned kernels' arithmetic: the same codes as in element.cuh, in fewer instructions.
#pragma once

#include "eight.cuh"

// Returns the power of two that brings a scale near 1. The scale and its values are multiplied by this "lift" before a
// `Divisor` uses them, so that no intermediate result overflows or underflows for a representable quotient.
INLINE float lift_for(float scale) { return float_of((254 - least(most(bits_of(scale) >> 23, 1), 253)) << 23); }

// Computes correctly rounded quotients without dividing. Multiplying by the inverse gives an estimate, and one FMA
// gives its exact remainder. One correction is enough for 16-bit dividends, and two for any dividend. Both products are
// negated so that a dividend of -0 gives -0.
struct Divisor {
    const float scale, inverse;

    INLINE explicit Divisor(float lifted_scale) : scale(lifted_scale), inverse(1.0f / lifted_scale) {}

    template <u32 CORRECTIONS>
    INLINE float divide(float lifted) const {
        float quotient = lifted * inverse;
        UNROLLED(round, CORRECTIONS) quotient = __fmaf_rn(__fmaf_rn(quotient, scale, -lifted), -inverse, quotient);
        return quotient;
    }

    template <u32 CORRECTIONS>
    INLINE Eight divide(Eight lifted) const {
        EACH(j) lifted.x[j] = divide<CORRECTIONS>(lifted.x[j]);
        return lifted;
    }
};

INLINE u32 low_bytes(u32 a, u32 b, u32 c, u32 d) {
    return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
}

INLINE u32 high_bytes(float a, float b, float c, float d) {
    return __byte_perm(__byte_perm(bits_of(a), bits_of(b), 0x73), __byte_perm(bits_of(c), bits_of(d), 0x73), 0x5410);
}

// A row's scale keeps INT8 in range.
INLINE uint2 pack_i8(const Eight& scaled) {
    u32 c[8];
    EACH(j) c[j] = bits_of(scaled.x[j] + INTEGER_ROUNDER);
    return {low_bytes(c[0], c[1], c[2], c[3]), low_bytes(c[4], c[5], c[6], c[7])};
}

INLINE uint2 pack_e4m3(const Eight& scaled) {
#if HAS_E4M3
    unsigned short pairs[4];
    // The first operand goes to the upper byte.
    UNROLLED(i, 4) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(scaled.x[2 * i + 1]), "f"(scaled.x[2 * i]));
    return {pairs[0] | u32(pairs[1]) << 16, pairs[2] | u32(pairs[3]) << 16};
#else
    u32 c[8];
    EACH(j) c[j] = E4m3::encode(scaled.x[j]);
    return {low_bytes(c[0], c[1], c[2], c[3]), low_bytes(c[4], c[5], c[6], c[7])};
#endif
}

// The code of one magnitude, and the value of such a code.
INLINE u32 e4m3_code(float magnitude) { return pack_e4m3(Eight{{magnitude}}).x & 0xff; }
INLINE float e4m3_value(u32 code) { return float_of(code << 20) * 0x1p120f; }

// `pack_i4` and `pack_e2m1` put even columns in the low nibble.
INLINE u32 pack_i4(const Eight& scaled) {
    u32 word = 0;
    EACH(j) word |= encode(I4, scaled.x[j]) << 4 * j;
    return word;
}

INLINE u32 pack_e2m1(const Eight& scaled) {
    const float* x = scaled.x;
    u32 word = 0;
#if HAS_E2M1
    asm("{\n\t.reg .b8 %%pair<4>;\n\t"
        "cvt.rn.satfinite.e2m1x2.f32 %%pair0, %2, %1;\n\t"
        "cvt.rn.satfinite.e2m1x2.f32 %%pair1, %4, %3;\n\t"
        "cvt.rn.satfinite.e2m1x2.f32 %%pair2, %6, %5;\n\t"
        "cvt.rn.satfinite.e2m1x2.f32 %%pair3, %8, %7;\n\t"
        "mov.b32 %0, {%%pair0, %%pair1, %%pair2, %%pair3};\n\t}"
        : "=r"(word)
        : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "f"(x[4]), "f"(x[5]), "f"(x[6]), "f"(x[7]));
#else
    // E2M1 has 4 steps from 0 to 2, 2 steps up to 4, and 1 step up to 6. Each sum with 2^23 rounds one of these ranges.
    constexpr float UNIT = 8388608.0f;
    u32 signs[2] = {};
    EACH(j) {
        const auto stretch = [&](float start) { return __saturatef(__fmaf_rn(fabsf(x[j]), 0.5f, -0.5f * start)); };
        const float code = __fmaf_rn(stretch(2), 2.0f, __fmaf_rn(stretch(0), 4.0f, UNIT)) + stretch(4);
        word += (bits_of(code) - bits_of(UNIT)) << 4 * j;
    }
    UNROLLED(odd, 2) signs[odd] = high_bytes(x[odd], x[2 + odd], x[4 + odd], x[6 + odd]);
    word |= (signs[0] >> 4 & 0x08080808) | (signs[1] & 0x80808080);
#endif
    return word;
}

INLINE float round_i4(float magnitude) { return (fminf(magnitude, 7.0f) + INTEGER_ROUNDER) - INTEGER_ROUNDER; }

INLINE u32 in_nibble_order(u32 word, u32 even_high) {
    return (word << 4 * even_high & 0xf0f0f0f0) | (word >> 4 * even_high & 0x0f0f0f0f);
}

// The squared errors of eight INT4 values, given their quotients by `scale`.
INLINE Eight squared_i4_errors(const Eight& values, const Eight& quotients, float scale) {
    Eight errors;
    EACH(j) {
        const float error = fabsf(values.x[j]) - round_i4(fabsf(quotients.x[j])) * scale;
        errors.x[j] = error * error;
    }
    return errors;
}
