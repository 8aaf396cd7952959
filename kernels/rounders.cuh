// The formats of calibrated rounding, after the codecs in src/format/family. A rounder serves one lane of one row:
//
// - Its constructor gets the row's amax, and stores the row's scale if there is one.
// - `choose_scale` gets the lane's expected values of a block, and stores the block's scale. All lanes must call it.
// - `round` quantizes a value under that scale.
// - `store` stores eight codes, unless their column is past the end of the row. All lanes must call it.
#pragma once

#include "calibrated.cuh"
#include "grouped.cuh"
#include "search.cuh"

struct Rounded {
    u32 code;
    float decoded;
};

template <u32 COUNT>
INLINE float block_amax(const float (&values)[COUNT]) {
    u32 amax = 0;
    UNROLLED(i, COUNT) amax = most(amax, magnitude_of(values[i]));
    return float_of(most_over(amax, ROW_LANES));
}

// `write_calibrated`.
template <u32 ELEMENT>
struct ScaledRounder {
    const Arguments& a;
    const u32 row;
    float scale, inverse;

    INLINE Rounded round(float value) const {
        const float scaled = value * inverse;
        const u32 code = encode(ELEMENT, scaled);
        if (ELEMENT == I8) return {code, (float_of(encode_integer(scaled, 127.0f)) - INTEGER_ROUNDER) * scale};
        return {code, (ELEMENT == E2M1 ? E2m1::nearest(scaled) : E4m3::nearest(scaled)) * scale};
    }

    INLINE void store(u64 column, const u32 (&codes)[8]) const {
        __builtin_assume(a.width % 8 == 0);
        store_codes<ELEMENT>(a, row, column, codes);
    }
};

struct Int8Rounder : ScaledRounder<I8> {
    static constexpr u32 SIZE = 16;

    INLINE Int8Rounder(const Arguments& a, u32 row, float amax) : ScaledRounder{a, row} {
        scale = scale_for(a, I8, a.row_amax ? a.row_amax[row] : amax), inverse = inverse_of(scale);
        if (quarter() == 0) reinterpret_cast<float*>(a.target.row_scales)[row] = scale;
    }

    INLINE void choose_scale(u32, const float (&)[4], const Block<SIZE>&, SharedRow<SIZE>&) {}
};

struct Mxfp8Rounder : ScaledRounder<E4M3> {
    static constexpr u32 SIZE = 32;
    // The row's amax times `CALIBRATED_REACH`.
    const float reach;

    INLINE Mxfp8Rounder(const Arguments& a, u32 row, float amax) : ScaledRounder{a, row}, reach(2.0f * amax) {}

    INLINE void choose_scale(u32 start, const float (&expected)[8], const Block<SIZE>&, SharedRow<SIZE>&) {
        const u32 byte = mx_byte(E4M3, bits_of(fminf(block_amax(expected), reach)));
        scale = decode_e8m0(byte), inverse = mx_inverse(byte);
        if (quarter() == 0) *block_scale(a.target, row, start / SIZE) = u8(byte);
    }
};

struct Nvfp4Rounder : ScaledRounder<E2M1> {
    static constexpr u32 SIZE = 16;

    INLINE Nvfp4Rounder(const Arguments& a, u32 row, float) : ScaledRounder{a, row} {}

    INLINE void choose_scale(u32 start, const float (&expected)[4], const Block<SIZE>& block, SharedRow<SIZE>& shared) {
        const float absmax_scale = block_amax(expected) / 6.0f / a.target.tensor_scale;
        store_floats(shared.expected + 4 * quarter(), expected);
        __syncwarp();
        const u32 code = a.search ? searched_code(absmax_scale, block, shared) : most(e4m3_code(absmax_scale), 1);
        scale = a.target.tensor_scale * e4m3_value(code), inverse = inverse_of(scale);
        if (quarter() == 0) *block_scale(a.target, row, start / SIZE) = u8(code);
    }

    // `searched_scale`. Each lane has two trials, and the last lane repeats one.
    INLINE u32 searched_code(float absmax_scale, const Block<SIZE>& block, const SharedRow<SIZE>& shared) const {
        float values[SIZE], costs[SIZE];
        load_floats(values, shared.expected), load_floats(costs, block.costs);
        // The costs are not negative, so their bits order as they do. The earlier trial wins a tie.
        u32 lowest = ~0u, best = 0;
#pragma unroll 1
        for (u32 turn = 0; turn < 2; ++turn) {
            const u32 trial = least(2 * quarter() + turn, NV_TRIALS - 1), code = nv_candidate(absmax_scale, trial);
            const float factor = e4m3_value(code), tried = inverse_of(a.target.tensor_scale * NV_NUDGE * factor);
            float sum = 0.0f;
            UNROLLED(i, SIZE) {
                const float error = e2m1_error(values[i], tried);
                sum = __fmaf_rn(error * costs[i], error, sum);
            }
            if (const u32 cost = bits_of(sum * factor * factor); cost < lowest) lowest = cost, best = trial << 8 | code;
        }
        return least_over(lowest == least_over(lowest, ROW_LANES) ? best : ~0u, ROW_LANES) & 0xff;
    }
};

struct GroupedRounder {
    static constexpr u32 SIZE = 16;
    const Arguments& a;
    const u32 row;
    const float row_scale, to_bins, slope, intercept, last_pair;
    const float* levels;
    float scale, inverse;

    INLINE GroupedRounder(const Arguments& a, u32 row, float amax)
        : a(a), row(row), row_scale(scale_for(a, I8, amax)), to_bins(BINS_PER_CODE / row_scale), slope(a.feedback->slope),
          intercept(a.feedback->intercept), last_pair(a.feedback->last_pair) {
        // `round_rows` has a barrier before these are read.
        __shared__ float shared_levels[32];
        if (threadIdx.x < 32) shared_levels[threadIdx.x] = a.feedback->levels[threadIdx.x];
        levels = shared_levels;
        if (quarter() == 0) reinterpret_cast<float*>(a.target.row_scales)[row] = row_scale;
    }

    INLINE void choose_scale(u32 start, const float (&expected)[4], const Block<SIZE>&, SharedRow<SIZE>&) {
        u32 bins[4];
        UNROLLED(i, 4) bins[i] = bin_of(expected[i] * to_bins);
        const u32 code = group_scale(*a.tables, bins, a.search);
        scale = e4m3_value(code), inverse = slope / scale;
        if (quarter() == 0) a.target.block_scales[row * a.target.blocks_per_row + start / SIZE] = u8(code);
    }

    // `Levels::nearest`.
    INLINE Rounded round(float value) const {
        const float bins = fabsf(value) * to_bins;
        const float place = fminf(fmaxf(__fmaf_rn(bins, inverse, intercept), 0.0f), last_pair);
        const u32 lower = bits_of(place + INTEGER_ROUNDER) & 0xff;
        const auto int8_code = [&](float level) { return fminf(level * scale, 127.0f) + INTEGER_ROUNDER - INTEGER_ROUNDER; };
        const float low = int8_code(levels[lower]), high = int8_code(levels[lower + 1]);
        const bool is_low = bins * (2.0f / BINS_PER_CODE) < low + high;
        const u32 code = (1 << (a.target.group_bits - 1)) + lower + !is_low;
        return {bits_of(value) & SIGN ? a.mirror - code : code, with_sign_of(value, (is_low ? low : high) * row_scale)};
    }

    INLINE void store(u64 column, const u32 (&codes)[8]) const {
        if (column < a.width) store_bit_planes(a, row, column, codes);
    }
};
