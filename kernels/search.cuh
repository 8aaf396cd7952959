// The scale searches of src/format/family/nv.rs and rows.rs. Reordering any sum would change the output bytes.
#pragma once

#include "quick.cuh"

// `feedback::inverse`.
INLINE float inverse_of(float scale) { return fminf(1.0f / scale, 0x1.fffffep127f); }

// The error of one value in `e2m1_cost`, in units of the scale.
INLINE float e2m1_error(float value, float inverse) {
    const float scaled = fabsf(value) * inverse, reachable = fminf(scaled, 6.0f), binade = fmaxf(reachable, 1.0f);
    return scaled - __fmaf_rn(binade, -4194304.0f, __fmaf_rn(binade, 4194304.0f, reachable));
}

constexpr u32 NV_TRIALS = 6;
// See `NV_NUDGE` in src/format/family/nv.rs.
constexpr float NV_NUDGE = 1.0f - 0x1p-20f;

// The scale code of one of `NV_TRIALS`.
INLINE u32 nv_candidate(float absmax_scale, u32 trial) {
    const u32 place = trial < 3 ? trial : trial - 3, centre = e4m3_code(absmax_scale * (trial < 3 ? 0.97f : 1.46f));
    return min(max(int(centre) + (place == 1 ? -1 : int(place / 2)), 1), 126);
}

// Returns the E4M3 code of a block's scale. The earlier candidate wins a tie.
INLINE u32 searched_nv_code(const Eight& low, const Eight& high, float amax, float whole_scale) {
    const float absmax_scale = amax / 6.0f / whole_scale;
    u32 best = 0;
    float lowest = 0.0f;
#pragma unroll 1
    for (u32 trial = 0; trial < NV_TRIALS; ++trial) {
        const u32 code = nv_candidate(absmax_scale, trial);
        const float factor = e4m3_value(code), inverse = inverse_of(whole_scale * NV_NUDGE * factor);
        float sum = 0.0f;
        UNROLLED(j, 16) {
            const float error = e2m1_error(j < 8 ? low.x[j] : high.x[j - 8], inverse);
            sum = __fmaf_rn(error, error, sum);
        }
        if (const float cost = sum * factor * factor; trial == 0 || cost < lowest) lowest = cost, best = code;
    }
    return absmax_scale > 0.0f ? best : 0;
}

// Returns the scale of an INT4 row. It tries the indices 0, 3, 6 and 9 of `INT4_SEARCH`, and then two beside the best.
// `errors_of` takes two scales, so that a kernel can try both in one pass over the row.
template <class Errors>
INLINE float searched_int4_scale(float absmax_scale, Errors errors_of) {
    // `INT4_SEARCH` is 1, 0.95, and so on down to 0.5.
    const auto scale_at = [&](u32 index) { return absmax_scale * (float(20 - index) / 20.0f); };
    u32 best = 0;
    float lowest = float_of(INFINITY_BITS);
#pragma unroll 1
    for (u32 pass = 0; pass < 3; ++pass) {
        const u32 first = pass < 2 ? 6 * pass : best == 0 ? 1 : best - 1;
        const u32 second = pass < 2 ? first + 3 : best == 0 ? 2 : best + 1;
        const float2 errors = errors_of(scale_at(first), scale_at(second));
        if (errors.x < lowest) lowest = errors.x, best = first;
        if (errors.y < lowest) lowest = errors.y, best = second;
    }
    return scale_at(best);
}
