// What a kernel is given, and the scales that follow from it.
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

struct Arguments {
    Matrix source, target;
    const float* column_scales;
    const float* row_amax;
    const Tables* tables;
    // The bits of the amax, or of each row's. An encoder leaves it alone unless it is not finite.
    u32* amax;
    // If it is not null, the target's tensor scale follows from `*amax`, and is stored here.
    float* stored_scale;
    u64 rows, width;
    // 2^63 over the target's blocks in a row, rounded up.
    u64 inverse_of_blocks;
    // The bytes from one of the target's block scales to that 1, 32 and 128 rows down, and 4 blocks on.
    u32 scale_steps[4];
    float top, least_scale;
    u32 search, per_row, stores_reciprocal;
    // `Grouped::mirror` of the target.
    u32 mirror;
    // Whether the source is plain BF16 or F16, in rows that are a whole number of 16-byte loads.
    u32 is_dense, padding;
};
static_assert(sizeof(Arguments) == 288, "src/kernels/cuda/arguments.rs asserts the same size");

INLINE void report_if_beyond(const Arguments& a, u32 amax, u32 limit) {
    if (amax >= limit) atomicMax(a.amax, INFINITY_BITS);
}

// `Encoding::scale_for`.
INLINE float scale_for(const Arguments& a, u32 element, float amax) {
    if (element == I4) return (amax > 1e-10f ? amax : 1e-10f) / a.top;
    const float scale = amax / a.top, floor = element == I8 ? 1e-30f : a.least_scale;
    return scale == 0.0f && element != I8 ? 1.0f : scale > floor ? scale : floor;
}

// The target's tensor scale. Where an earlier kernel has left the amax, the host need not wait for it.
INLINE float tensor_scale(const Arguments& a) {
    if (!a.stored_scale) return a.target.tensor_scale;
    const float scale = scale_for(a, E4M3, float_of(*a.amax));
    if (blockIdx.x == 0 && threadIdx.x == 0) *a.stored_scale = a.stores_reciprocal ? 1.0f / scale : scale;
    return scale;
}

// `Mx::limit`: 248 * 2^120 and 3.5 * 2^126 are the least magnitudes that decode to infinity.
constexpr u32 mx_limit(u32 element) { return element == E4M3 ? 0x7f780000u : 0x7f600000u; }

// The E8M0 byte of the least scale under which a code reaches `amax`.
INLINE u32 mx_byte(u32 element, u32 amax) {
    const u32 largest = bits_of(element == E4M3 ? 448.0f : 6.0f), offset = (largest >> 23) - 127;
    // The addition carries into the exponent just when the mantissa exceeds the largest code's.
    return most((amax + 0x7fffff - (largest & 0x7fffff)) >> 23, offset) - offset;
}

// Dividing by a power of two is multiplying by its inverse, exactly.
INLINE float mx_inverse(u32 byte) { return float_of((254 - byte) << 23); }

// NVFP4's search: the scale code from 2 below the absmax code `first` to 6 above it that has the least `error_of(code)`.
// Of equals `first` wins, and then the lowest. Out of range, a candidate repeats another.
template <class Error>
INLINE u32 best_nv_code(u32 first, Error error_of) {
    u32 best = first;
    float lowest = float_of(INFINITY_BITS);
#pragma unroll 1
    for (int offset = -2; offset <= 6; ++offset) {
        const u32 code = min(max(int(first) + offset, first > 0 ? 1 : 0), 126);
        const float error = error_of(code);
        if (error < lowest || (error == lowest && offset == 0)) lowest = error, best = code;
    }
    return best;
}

constexpr u32 INT4_TRIALS = 11;

// `INT4_SEARCH`: 1, 0.95, and so on down to 0.5.
INLINE float int4_multiple(u32 trial) { return float(20 - trial) / 20.0f; }
