// Kernel arguments, and the scales computed from them.
#pragma once

#include "element.cuh"

// The numbers that src/kernels/cuda/arguments.rs gives `Family` and `Placement`.
enum Family : u32 { UNSCALED, TENSOR, ROW, TILE, MX, NV, GROUPED };
enum Placement : u32 { PLAIN, SWIZZLED, INLINED };

// These two structs mirror src/kernels/cuda/arguments.rs. A plane is aligned to 16 bytes.
struct Matrix {
    u8* codes;
    u8* block_scales;
    u8* row_scales;
    const float* codebook;
    u64 row_bytes, blocks_per_row;
    u32 element, family, rotation, even_high, placement, float_scales;
    float tensor_scale;
    // The bits of a grouped code, the values in a group, and the element of its scale.
    u32 group_bits, group_size, group_scales;
};

struct Tables;
struct Feedback;

struct Arguments {
    Matrix source, target;
    const float* column_scales;
    const float* row_amax;
    const Tables* tables;
    // For calibrated rounding: its factors, and room for the rotated values in F32, followed by each row's amax.
    const Feedback* feedback;
    float* widened;
    // The bits of the tensor's amax, or of each row's. Encoders write here only to report a non-finite value.
    u32* amax;
    // If not null, the kernel computes the target's tensor scale from `*amax` and stores it here.
    float* stored_scale;
    u64 rows, width;
    // ceil(2^63 / target.blocks_per_row).
    u64 inverse_of_blocks;
    // The byte strides between target block scales that are 1, 32 and 128 rows apart, and 4 blocks apart.
    u32 scale_steps[4];
    float top, least_scale;
    u32 search, per_row, stores_reciprocal;
    // `Grouped::mirror` of the target.
    u32 mirror;
    // Whether the source is BF16 or F16, in rows that are a whole number of 16-byte loads.
    u32 is_dense, padding;
};
static_assert(sizeof(Arguments) == 304, "src/kernels/cuda/arguments.rs asserts the same size");

INLINE void report_if_beyond(const Arguments& a, u32 amax, u32 limit) {
    if (amax >= limit) atomicMax(a.amax, INFINITY_BITS);
}

// `Encoding::scale_for`.
INLINE float scale_for(const Arguments& a, u32 element, float amax) {
    if (element == I4) return (amax > 1e-10f ? amax : 1e-10f) / a.top;
    const float scale = amax / a.top, floor = element == I8 ? 1e-30f : a.least_scale;
    return scale == 0.0f && element != I8 ? 1.0f : scale > floor ? scale : floor;
}

// Returns the target's tensor scale. Computing it here from an earlier kernel's amax saves a host synchronization.
INLINE float tensor_scale(const Arguments& a) {
    if (!a.stored_scale) return a.target.tensor_scale;
    const float scale = scale_for(a, E4M3, float_of(*a.amax));
    if (blockIdx.x == 0 && threadIdx.x == 0) *a.stored_scale = a.stores_reciprocal ? 1.0f / scale : scale;
    return scale;
}

// Mirrors `Mx::limit`: 248 * 2^120 and 3.5 * 2^126 are the smallest magnitudes that decode to infinity.
constexpr u32 mx_limit(u32 element) { return element == E4M3 ? 0x7f780000u : 0x7f600000u; }

// Returns the E8M0 byte of the smallest scale that can represent `amax`.
INLINE u32 mx_byte(u32 element, u32 amax) {
    const u32 largest = bits_of(element == E4M3 ? 448.0f : 6.0f), offset = (largest >> 23) - 127;
    // The addition carries into the exponent just when the mantissa exceeds the largest code's.
    return most((amax + 0x7fffff - (largest & 0x7fffff)) >> 23, offset) - offset;
}

// Dividing by a power of two is multiplying by its inverse, exactly.
INLINE float mx_inverse(u32 byte) { return float_of((254 - byte) << 23); }
