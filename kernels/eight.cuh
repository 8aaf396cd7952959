// Operations on eight consecutive values per thread, and warp-level reductions over them.
#pragma once

#include "element.cuh"

#define UNROLLED(i, count) _Pragma("unroll") for (u32 i = 0; i < (count); ++i)
#define EACH(j) UNROLLED(j, 8)

struct Eight {
    float x[8];
};

INLINE u32 lane() { return threadIdx.x % 32; }
INLINE u32 exchange(u32 value, u32 distance) { return __shfl_xor_sync(0xffffffffu, value, distance); }
INLINE float exchange(float value, u32 distance) { return float_of(exchange(bits_of(value), distance)); }

// Eight 16-bit values of a row, or zeros past its end.
template <class Index>
INLINE uint4 fetch_dense(const u8* row, Index column, Index width) {
    uint4 words = {};
    if (column < width) words = *reinterpret_cast<const uint4*>(row + 2 * column);
    return words;
}

template <u32 SOURCE>
INLINE Eight unpack(uint4 words) {
    const u32 pairs[4] = {words.x, words.y, words.z, words.w};
    Eight values;
    EACH(j) values.x[j] = decode(SOURCE, j % 2 ? pairs[j / 2] >> 16 : pairs[j / 2] & 0xffff);
    return values;
}

// These move COUNT floats, four at a time. The address is aligned to 16 bytes.
template <u32 COUNT>
INLINE void load_floats(float (&values)[COUNT], const float* from) {
    UNROLLED(i, COUNT / 4) {
        const float4 four = reinterpret_cast<const float4*>(from)[i];
        values[4 * i] = four.x, values[4 * i + 1] = four.y, values[4 * i + 2] = four.z, values[4 * i + 3] = four.w;
    }
}

template <u32 COUNT>
INLINE void store_floats(float* to, const float (&values)[COUNT]) {
    UNROLLED(i, COUNT / 4) {
        reinterpret_cast<float4*>(to)[i] = {values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]};
    }
}

INLINE Eight times(Eight values, float factor) {
    EACH(j) values.x[j] *= factor;
    return values;
}

INLINE u32 amax_of(const Eight& values) {
    u32 amax = 0;
    EACH(j) amax = most(amax, magnitude_of(values.x[j]));
    return amax;
}

// The maximum over each aligned group of `lanes` lanes.
INLINE u32 most_over(u32 value, u32 lanes) {
    for (u32 distance = lanes / 2; distance > 0; distance /= 2) value = most(value, exchange(value, distance));
    return value;
}

INLINE u32 least_over(u32 value, u32 lanes) { return ~most_over(~value, lanes); }

// `sum_by_halves`, within a thread and over a warp.
INLINE float sum_of(const Eight& e) { return ((e.x[0] + e.x[4]) + (e.x[2] + e.x[6])) + ((e.x[1] + e.x[5]) + (e.x[3] + e.x[7])); }

INLINE float sum_over(float value, u32 lanes) {
    for (u32 distance = lanes / 2; distance > 0; distance /= 2) value += exchange(value, distance);
    return value;
}

// ConvRot's sums, in the order of src/format/rotate.rs, for lanes that hold a row's values in order.
INLINE Eight butterflies(Eight values, u32 rotation) {
    float* x = values.x;
    float sum[8], difference[8];
    EACH(j) sum[j] = x[j] + x[j ^ 1], difference[j] = x[j] - x[j ^ 1];
    EACH(j) x[j] = sum[j] + difference[j ^ 2];
    if (rotation >= 16) {
        EACH(j) sum[j] = x[j] + x[j ^ 4], difference[j] = x[j] - x[j ^ 4];
        EACH(j) x[j] = sum[j] + exchange(difference[j], 1);
    }
    for (u32 distance = 2; 32 * distance <= rotation; distance *= 4) {
        EACH(j) {
            const float other = exchange(x[j], distance);
            x[j] = (x[j] + other) + exchange(x[j] - other, 2 * distance);
        }
    }
    return values;
}

INLINE Eight rotated(const Eight& values, u32 rotation) {
    if (rotation == 1) return values;
    return times(butterflies(values, rotation), rotation == 4 ? 0.5f : rotation == 16 ? 0.25f : rotation == 64 ? 0.125f : 0.0625f);
}
