// The tuned kernels for FP8, MXFP8 and NVFP4. They treat a BF16 or F16 matrix as a flat sequence of runs of 16 values:
// one NVFP4 block, or half an MX block. Each thread processes whole runs, and the grid covers all runs.
#pragma once

#include "arguments.cuh"
#include "search.cuh"

constexpr u32 RUN_THREADS = 128;

struct Run {
    Eight low, high;
    INLINE u32 amax() const { return most(amax_of(low), amax_of(high)); }

    // Like `amax`, in half the instructions. Use it only if an earlier kernel checks for NaN.
    INLINE float finite_amax() const {
        float amax = 0.0f;
        EACH(j) amax = fmaxf(fmaxf(amax, fabsf(low.x[j])), fabsf(high.x[j]));
        return amax;
    }
};

INLINE Run times(const Run& run, float factor) { return {times(run.low, factor), times(run.high, factor)}; }

// This thread's COUNT runs within a share of the matrix. Kernels load them first, to keep the memory bus busy. Threads
// past the end repeat the last run (or the last two, if LANES is 2), and so rewrite identical bytes.
template <u32 SOURCE, u32 COUNT, u32 LANES = 1>
struct Runs {
    u32 indices[COUNT];
    uint4 words[COUNT][2];

    INLINE Runs(const Arguments& a, u32 share) {
        const u32 last = u32(a.rows * a.width / 16) - LANES + threadIdx.x % LANES;
        UNROLLED(i, COUNT) {
            indices[i] = least((share * COUNT + i) * RUN_THREADS + threadIdx.x, last);
            const uint4* at = reinterpret_cast<const uint4*>(a.source.codes + 32ull * indices[i]);
            words[i][0] = at[0], words[i][1] = at[1];
        }
    }

    template <class Visit>
    INLINE void each(Visit visit) const {
        UNROLLED(i, COUNT) visit(indices[i], Run{unpack<SOURCE>(words[i][0]), unpack<SOURCE>(words[i][1])});
    }
};

// The byte for the scale of the matrix's `index`-th block.
INLINE u8& scale_of_block(const Arguments& a, u32 index) {
    // `index / blocks_per_row`, as a multiplication.
    const u32 row = u32(__umul64hi(2 * index, a.inverse_of_blocks)), block = index - row * u32(a.target.blocks_per_row);
    const u32* steps = a.scale_steps;
    return a.target.block_scales[row % 32 * steps[0] + row / 32 % 4 * steps[1] + row / 128 * steps[2] + block / 4 * steps[3] + block % 4];
}

INLINE uint4 joined(uint2 low, uint2 high) { return {low.x, low.y, high.x, high.y}; }

// Uses a grid-stride loop, so that a small grid limits contention on the atomic result.
template <u32 SOURCE>
INLINE void tuned_amax(const Arguments& a) {
    // The maximum as bits, with the sign shifted out. A word's lower half only breaks ties, so it needs no mask.
    u32 doubled = 0;
#pragma unroll 1
    for (u32 share = blockIdx.x; share * 4 * RUN_THREADS < u32(a.rows * a.width / 16); share += gridDim.x) {
        const Runs<SOURCE, 4> runs(a, share);
        UNROLLED(i, 8) {
            const uint4 words = runs.words[i / 2][i % 2];
            const u32 pairs[4] = {words.x, words.y, words.z, words.w};
            UNROLLED(j, 4) doubled = most(doubled, most(pairs[j] << 1, pairs[j] << 17));
        }
    }
    const u32 amax = magnitude_of(decode(SOURCE, most_over(doubled, 32) >> 17));
    if (lane() == 0) atomicMax(a.amax, amax);
}

template <u32 SOURCE>
INLINE void tuned_fp8(const Arguments& a) {
    const Runs<SOURCE, 2> runs(a, blockIdx.x);
    const float scale = tensor_scale(a), lift = lift_for(scale);
    const Divisor divisor(scale * lift);
    runs.each([&](u32 index, const Run& run) {
        const Run lifted = times(run, lift);
        reinterpret_cast<uint4*>(a.target.codes)[index] =
            joined(pack_e4m3(divisor.divide<1>(lifted.low)), pack_e4m3(divisor.divide<1>(lifted.high)));
    });
}

template <u32 SOURCE>
INLINE void tuned_mxfp8(const Arguments& a) {
    u32 overall = 0;
    Runs<SOURCE, 2, 2>(a, blockIdx.x).each([&](u32 index, const Run& run) {
        const u32 amax = most_over(run.amax(), 2), byte = mx_byte(E4M3, amax);
        overall = most(overall, amax);
        scale_of_block(a, index / 2) = u8(byte);
        const Run scaled = times(run, mx_inverse(byte));
        const uint4 codes = joined(pack_e4m3(scaled.low), pack_e4m3(scaled.high));
        // A block of zeros has no signs.
        reinterpret_cast<uint4*>(a.target.codes)[index] = amax == 0 ? uint4{} : codes;
    });
    report_if_beyond(a, overall, mx_limit(E4M3));
}

template <u32 SOURCE, bool SEARCH>
INLINE void tuned_nv(const Arguments& a) {
    const Runs<SOURCE, SEARCH ? 2 : 4> runs(a, blockIdx.x);
    const float whole_scale = tensor_scale(a), lift = lift_for(whole_scale);
    const Divisor by_whole_scale(whole_scale * lift);
    runs.each([&](u32 index, const Run& run) {
        const Run lifted = times(run, lift);
        const u32 code = SEARCH ? searched_nv_code(run.low, run.high, run.finite_amax(), whole_scale)
                                : e4m3_code(by_whole_scale.divide<2>(run.finite_amax() / 6.0f * lift));
        scale_of_block(a, index) = u8(code);
        const float scale = whole_scale * e4m3_value(code);
        const Divisor divisor(scale * lift);
        const uint2 codes = {in_nibble_order(pack_e2m1(divisor.divide<1>(lifted.low)), a.target.even_high),
                             in_nibble_order(pack_e2m1(divisor.divide<1>(lifted.high)), a.target.even_high)};
        reinterpret_cast<uint2*>(a.target.codes)[index] = scale == 0.0f ? uint2{} : codes;
    });
}

template <u32 SOURCE> INLINE void tuned_nvfp4(const Arguments& a) { tuned_nv<SOURCE, false>(a); }
template <u32 SOURCE> INLINE void tuned_nvfp4_search(const Arguments& a) { tuned_nv<SOURCE, true>(a); }
