// The tuned kernels for formats with per-row scales. Each thread block keeps one BF16 or F16 row in registers, so the
// row is read and rotated once. Eight lanes share 256 values, and each lane holds 8 of every 64.
#pragma once

#include "arguments.cuh"
#include "grouped.cuh"
#include "search.cuh"

constexpr u32 PARTS = 4;
// The maximum threads per block. Search kernels need more registers per thread.
constexpr u32 ROW_THREADS = 1024, SEARCH_THREADS = 512;

struct RowShare {
    Eight parts[PARTS];
    // The row's absmax scale.
    float scale;
};

INLINE u32 column_of(u32 part) { return threadIdx.x / 8 * 256 + part * 64 + threadIdx.x % 8 * 8; }

INLINE u32 most_over_block(u32 value) {
    __shared__ u32 of_warps[32];
    value = most_over(value, 32);
    if (lane() == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    return most_over(lane() < blockDim.x / 32 ? of_warps[lane()] : 0, 32);
}

template <u32 SOURCE, u32 ELEMENT, bool ROTATES>
INLINE RowShare load_row(const Arguments& a) {
    uint4 words[PARTS];
    UNROLLED(i, PARTS) words[i] = fetch_dense(a.source.codes + blockIdx.x * a.source.row_bytes, column_of(i), u32(a.width));
    Eight x[PARTS];
    UNROLLED(i, PARTS) x[i] = ROTATES ? butterflies(unpack<SOURCE>(words[i]), 64) : unpack<SOURCE>(words[i]);

    RowShare row;
    u32 amax = 0;
    UNROLLED(i, PARTS) {
        // The rotation's last stage joins values that are 64 apart, which one thread has.
        EACH(j) row.parts[i].x[j] = ROTATES ? ((x[i].x[j] + x[i ^ 1].x[j]) + (x[i ^ 2].x[j] - x[i ^ 3].x[j])) * 0.0625f : x[i].x[j];
        amax = most(amax, amax_of(row.parts[i]));
    }
    amax = most_over_block(amax);
    report_if_beyond(a, amax, INFINITY_BITS);
    row.scale = scale_for(a, ELEMENT, float_of(amax));
    return row;
}

INLINE void store_row_scale(const Arguments& a, float scale) {
    if (threadIdx.x == 0) reinterpret_cast<float*>(a.target.row_scales)[blockIdx.x] = scale;
}

// The multiple of the absmax scale with the least error. The sums are those of `row_error` in src/format/family/rows.rs.
INLINE float search_int4(const Arguments& a, const RowShare& row) {
    __shared__ float of_eights[PARTS * SEARCH_THREADS];
    const float lift = lift_for(row.scale);
    return searched_int4_scale(row.scale, [&](float first, float second) {
        float2 errors = {};
#pragma unroll 1
        for (u32 trial = 0; trial < 2; ++trial) {
            const float scale = trial == 0 ? first : second;
            const Divisor divisor(scale * lift);
            UNROLLED(i, PARTS) {
                const Eight quotients = divisor.divide<2>(times(row.parts[i], lift));
                of_eights[column_of(i) / 8] = sum_of(squared_i4_errors(row.parts[i], quotients, scale));
            }
            __syncthreads();
            // Every warp computes the full sum, which avoids broadcasting the result.
            float error = 0.0f;
#pragma unroll 1
            for (u32 index = lane(); index < u32(a.width) / 8; index += 32) error += of_eights[index];
            errors = {errors.y, sum_over(error, 32)};
            __syncthreads();
        }
        return errors;
    });
}

template <u32 SOURCE, u32 ELEMENT, bool ROTATES, bool SEARCH = false>
INLINE void tuned_integers(const Arguments& a) {
    const RowShare row = load_row<SOURCE, ELEMENT, ROTATES>(a);
    const float scale = SEARCH ? search_int4(a, row) : row.scale, lift = lift_for(scale);
    store_row_scale(a, scale);
    const Divisor divisor(scale * lift);
    u8* codes = a.target.codes + blockIdx.x * a.target.row_bytes;
    UNROLLED(i, PARTS) {
        if (column_of(i) >= u32(a.width)) return;
        const Eight scaled = divisor.divide<ROTATES ? 2 : 1>(times(row.parts[i], lift));
        if (ELEMENT == I8) *reinterpret_cast<uint2*>(codes + column_of(i)) = pack_i8(scaled);
        else *reinterpret_cast<u32*>(codes + column_of(i) / 2) = in_nibble_order(pack_i4(scaled), a.target.even_high);
    }
}

template <u32 SOURCE> INLINE void tuned_int8(const Arguments& a) { tuned_integers<SOURCE, I8, false>(a); }
template <u32 SOURCE> INLINE void tuned_int8_convrot(const Arguments& a) { tuned_integers<SOURCE, I8, true>(a); }
template <u32 SOURCE> INLINE void tuned_int4_convrot(const Arguments& a) { tuned_integers<SOURCE, I4, true>(a); }
template <u32 SOURCE> INLINE void tuned_int4_search(const Arguments& a) { tuned_integers<SOURCE, I4, true, true>(a); }

template <u32 SOURCE>
INLINE void tuned_grouped(const Arguments& a) {
    RowShare row = load_row<SOURCE, I8, true>(a);
    store_row_scale(a, row.scale);
    // Shift the parts down on each iteration, because registers cannot be indexed and unrolling is slow to compile.
#pragma unroll 1
    for (u32 part = 0; part < PARTS; ++part) {
        store_grouped(a, blockIdx.x, column_of(part), row.parts[0], row.scale);
        UNROLLED(i, PARTS - 1) row.parts[i] = row.parts[i + 1];
    }
}
