// Single values: F32 to a code and back. This mirrors src/format/element.rs.
// All of it runs on every SM from 75 on.
#pragma once

typedef unsigned char u8;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__

// The numbers of `Element` in src/format/element.rs.
enum Element : u32 { BF16, F16, F32, E4M3, E5M2, I8, E2M1, I4 };

constexpr u32 SIGN = 0x80000000u, INFINITY_BITS = 0x7f800000u;

INLINE u32 bits_of(float value) { return __float_as_uint(value); }
INLINE float float_of(u32 bits) { return __uint_as_float(bits); }
// As integers, magnitudes order like floats, with a NaN above all.
INLINE u32 magnitude_of(float value) { return bits_of(value) & ~SIGN; }
INLINE float with_sign_of(float value, float magnitude) { return float_of(bits_of(magnitude) | (bits_of(value) & SIGN)); }
INLINE u32 least(u32 a, u32 b) { return a < b ? a : b; }
INLINE u32 most(u32 a, u32 b) { return a > b ? a : b; }

INLINE u32 element_bits(u32 element) { return element == F32 ? 32 : element <= F16 ? 16 : element <= I8 ? 8 : 4; }

// A small float with subnormals. LARGEST is its largest finite value.
template <u32 MANTISSA, int LEAST_EXPONENT, u32 SIGN_BIT, u32 LARGEST>
struct Minifloat {
    static constexpr u32 FIRST_BINADE = LEAST_EXPONENT + 127;

    static INLINE u32 encode(float value) {
        // Adding a power of two whose last place is the minifloat's step rounds to nearest even.
        const u32 magnitude = least(magnitude_of(value), bits_of(float(LARGEST)));
        const u32 binade = most(magnitude >> 23, FIRST_BINADE);
        const u32 rounder = (binade + 23 - MANTISSA) << 23;
        const u32 steps = bits_of(float_of(magnitude) + float_of(rounder)) - rounder;
        return (((binade - FIRST_BINADE) << MANTISSA) + steps) | (bits_of(value) & SIGN ? SIGN_BIT : 0);
    }

    // `decode(encode(value))`, in fewer steps.
    static INLINE float nearest(float value) {
        const u32 magnitude = least(magnitude_of(value), bits_of(float(LARGEST)));
        const float rounder = float_of((most(magnitude >> 23, FIRST_BINADE) + 23 - MANTISSA) << 23);
        return with_sign_of(value, float_of(magnitude) + rounder - rounder);
    }

    // Codes beyond the largest finite value decode to NaN.
    static INLINE float decode(u32 code) {
        // With its fields in place the code is an F32, subnormals included, under another bias.
        const float rebiased = float_of((code & (SIGN_BIT - 1)) << (23 - MANTISSA));
        const float magnitude = rebiased * float_of((127 + FIRST_BINADE - 1) << 23);
        return float_of(magnitude > float(LARGEST) ? 0x7fc00000u : bits_of(magnitude) | (code & SIGN_BIT ? SIGN : 0));
    }
};

typedef Minifloat<10, -14, 0x8000, 65504> Half;
typedef Minifloat<3, -6, 0x80, 448> E4m3;
typedef Minifloat<2, -14, 0x80, 57344> E5m2;
typedef Minifloat<1, 0, 0x8, 6> E2m1;

INLINE float decode_e8m0(u32 byte) { return float_of(byte == 255 ? 0x7fc00000u : most(byte << 23, 1u << 22)); }

INLINE float decode_f16(u32 code) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)code));
    return value;
}

// Adding this rounds to an integer, which is left in the sum's low bits in two's complement.
constexpr float INTEGER_ROUNDER = 12582912.0f;

INLINE u32 encode_integer(float value, float largest) {
    const u32 clamped = least(magnitude_of(value), bits_of(largest)) | (bits_of(value) & SIGN);
    return bits_of(float_of(clamped) + INTEGER_ROUNDER);
}

INLINE u32 encode(u32 element, float value) {
    switch (element) {
        case BF16: return (bits_of(value) + 0x7fff + (bits_of(value) >> 16 & 1)) >> 16;
        case F16: return Half::encode(value);
        case E4M3: return E4m3::encode(value);
        case E5M2: return E5m2::encode(value);
        case E2M1: return E2m1::encode(value);
        case I8: return encode_integer(value, 127.0f) & 0xff;
        default: return encode_integer(value, 7.0f) & 0xf;
    }
}

INLINE float decode(u32 element, u32 code) {
    switch (element) {
        case BF16: return float_of(code << 16);
        case F16: return decode_f16(code);
        case F32: return float_of(code);
        case E4M3: return E4m3::decode(code);
        case E5M2: return E5m2::decode(code);
        case E2M1: return E2m1::decode(code);
        case I8: return float(int(code << 24) >> 24);
        default: return float(int(code << 28) >> 28);
    }
}
