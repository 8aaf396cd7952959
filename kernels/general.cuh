// The general kernels. They read every supported source at any size and write every layout, so dequantizing is just
// encoding to BF16 or F16. Warps are independent, and any grid size works for any matrix.
#pragma once

#include "grouped.cuh"
#include "matrix.cuh"
#include "search.cuh"

INLINE u64 first_warp() { return (u64(blockIdx.x) * blockDim.x + threadIdx.x) / 32; }
INLINE u64 warp_count() { return u64(gridDim.x) * blockDim.x / 32; }

// Calls `visit(row, column, values)` on all lanes, for every segment of the source.
template <class Visit>
INLINE void for_each_segment(const Arguments& a, Visit visit) {
    const u64 per_row = (a.width + SEGMENT - 1) / SEGMENT;
    for (u64 item = first_warp(); item < a.rows * per_row; item += warp_count()) {
        const u64 row = item / per_row, column = (item - row * per_row) * SEGMENT + 8 * lane();
        visit(row, column, load(a, row, column));
    }
}

// The squared error under `scale` over a group of LANES lanes, summed by halves.
template <u32 ELEMENT, u32 LANES>
INLINE float squared_error(const Eight& values, float scale) {
    Eight errors;
    EACH(j) {
        const float error = values.x[j] - decode(ELEMENT, encode(ELEMENT, values.x[j] / scale)) * scale;
        errors.x[j] = sum_over(error * error, LANES);
    }
    return sum_of(errors);
}

INLINE void general_amax(const Arguments& a) {
    u32 amax = 0;
    for_each_segment(a, [&](u64 row, u64, const Eight& values) {
        amax = most(amax, amax_of(values));
        if (!a.per_row) return;
        amax = most_over(amax, 32);
        if (lane() == 0) atomicMax(a.amax + row, amax);
        amax = 0;
    });
    amax = most_over(amax, 32);
    if (lane() == 0 && !a.per_row) atomicMax(a.amax, amax);
}

// FP8 with one scale per tensor. Non-finite values are detected through the amax.
INLINE void general_tensor(const Arguments& a) {
    const float scale = tensor_scale(a);
    for_each_segment(a, [&](u64 row, u64 column, const Eight& values) {
        const Eight scaled = divided(values, scale);
        if (a.target.element == E4M3) store_as<E4M3>(a, row, column, scaled);
        else store_as<E5M2>(a, row, column, scaled);
    });
}

INLINE void general_floats(const Arguments& a) {
    for_each_segment(a, [&](u64 row, u64 column, const Eight& values) {
        // The limits are the least magnitudes that round to infinity.
        report_if_beyond(a, amax_of(values), a.target.element == F16 ? bits_of(65520.0f) : 0x7f7f8000u);
        if (a.target.element == F16) store_as<F16>(a, row, column, values);
        else store_as<BF16>(a, row, column, values);
    });
}

template <u32 ELEMENT>
INLINE void general_mx(const Arguments& a) {
    for_each_segment(a, [&](u64 row, u64 column, const Eight& values) {
        const u32 amax = most_over(amax_of(values), 4);
        report_if_beyond(a, amax, mx_limit(ELEMENT));
        u32 byte = mx_byte(ELEMENT, amax);
        if (ELEMENT == E2M1 && a.search) {
            const u32 lower = most(byte, 1) - 1;
            const float error = squared_error<E2M1, 4>(values, decode_e8m0(byte));
            if (squared_error<E2M1, 4>(values, decode_e8m0(lower)) < error) byte = lower;
        }
        if (column < a.width && column % 32 == 0) *block_scale(a.target, row, column / 32) = u8(byte);
        store_as<ELEMENT>(a, row, column, amax == 0 ? Eight{} : times(values, mx_inverse(byte)));
    });
}

INLINE void general_mxfp8(const Arguments& a) { general_mx<E4M3>(a); }
INLINE void general_mxfp4(const Arguments& a) { general_mx<E2M1>(a); }

INLINE void general_nvfp4(const Arguments& a) {
    const float whole_scale = tensor_scale(a);
    for_each_segment(a, [&](u64 row, u64 column, const Eight& values) {
        const float amax = float_of(most_over(amax_of(values), 2));
        u32 code = E4m3::encode(amax / 6.0f / whole_scale);
        if (a.search) {
            // The search adds a block's errors in order, so the block's first lane does it alone.
            Eight high;
            EACH(j) high.x[j] = exchange(values.x[j], 1);
            code = most_over(lane() % 2 ? 0 : searched_nv_code(values, high, amax, whole_scale), 2);
        }
        if (column < a.width && column % 16 == 0) *block_scale(a.target, row, column / 16) = u8(code);
        store_as<E2M1>(a, row, column, divided(values, whole_scale * E4m3::decode(code)));
    });
}

// Calls `visit(column, values)` on all lanes, for every segment of a row as the target rotates it.
template <class Visit>
INLINE void pass_over_row(const Arguments& a, u64 row, Visit visit) {
    for (u64 start = 0; start < a.width; start += SEGMENT) {
        visit(start + 8 * lane(), rotated(load(a, row, start + 8 * lane()), a.target.rotation));
    }
}

INLINE float absmax_row_scale(const Arguments& a, u64 row) {
    u32 amax = 0;
    if (a.row_amax) amax = bits_of(a.row_amax[row]);
    else pass_over_row(a, row, [&](u64, const Eight& values) { amax = most(amax, amax_of(values)); });
    amax = most_over(amax, 32);
    report_if_beyond(a, amax, INFINITY_BITS);
    return scale_for(a, a.target.element, float_of(amax));
}

// Each warp processes a row, and rereads it from the cache on each pass.
INLINE void general_rows(const Arguments& a) {
    for (u64 row = first_warp(); row < a.rows; row += warp_count()) {
        float scale = absmax_row_scale(a, row);
        if (a.target.element == I4 && a.search) {
            scale = searched_int4_scale(scale, [&](float first, float second) {
                float2 errors = {};
                pass_over_row(a, row, [&](u64, const Eight& values) {
                    errors.x += squared_error<I4, 1>(values, first);
                    errors.y += squared_error<I4, 1>(values, second);
                });
                return float2{sum_over(errors.x, 32), sum_over(errors.y, 32)};
            });
        }
        if (lane() == 0) reinterpret_cast<float*>(a.target.row_scales)[row] = scale;
        pass_over_row(a, row, [&](u64 column, const Eight& values) {
            const Eight scaled = divided(values, scale);
            if (a.target.element == I8) store_as<I8>(a, row, column, scaled);
            else if (a.target.element == I4) store_as<I4>(a, row, column, scaled);
            else store_as<E4M3>(a, row, column, scaled);
        });
    }
}

INLINE void general_grouped(const Arguments& a) {
    for (u64 row = first_warp(); row < a.rows; row += warp_count()) {
        const float scale = absmax_row_scale(a, row);
        if (lane() == 0) reinterpret_cast<float*>(a.target.row_scales)[row] = scale;
        pass_over_row(a, row, [&](u64 column, const Eight& values) { store_grouped(a, row, column, values, scale); });
    }
}

// The pass before calibrated rounding, which visits a row's blocks in another order and so cannot rotate them itself.
INLINE void general_widen(const Arguments& a) {
    for (u64 row = first_warp(); row < a.rows; row += warp_count()) {
        u32 amax = 0;
        pass_over_row(a, row, [&](u64 column, const Eight& values) {
            amax = most(amax, amax_of(values));
            if (column < a.width) store_floats(a.widened + row * a.width + column, values.x);
        });
        amax = most_over(amax, 32);
        // `ErrorFeedback::check_amax`.
        report_if_beyond(a, amax, bits_of(1e15f));
        if (lane() == 0) a.widened[a.rows * a.width + row] = float_of(amax);
    }
}

// Each warp processes two adjacent tiles, one per half-warp.
INLINE void general_tiles(const Arguments& a) {
    const u64 per_band = (a.width + SEGMENT - 1) / SEGMENT, bands = (a.rows + TILE_SIZE - 1) / TILE_SIZE;
    for (u64 item = first_warp(); item < bands * per_band; item += warp_count()) {
        const u64 band = item / per_band, column = item % per_band * SEGMENT + 8 * lane();
        const u64 first = band * TILE_SIZE, end = first + TILE_SIZE < a.rows ? first + TILE_SIZE : a.rows;
        u32 amax = 0;
        for (u64 row = first; row < end; ++row) amax = most(amax, amax_of(load(a, row, column)));
        amax = most_over(amax, 16);
        report_if_beyond(a, amax, INFINITY_BITS);
        const float scale = scale_for(a, a.target.element, float_of(amax));
        if (column < a.width && column % TILE_SIZE == 0) {
            reinterpret_cast<float*>(a.target.block_scales)[band * a.target.blocks_per_row + column / TILE_SIZE] = scale;
        }
        for (u64 row = first; row < end; ++row) store_as<E4M3>(a, row, column, divided(load(a, row, column), scale));
    }
}

// This struct mirrors src/kernels/cuda/arguments.rs.
struct Gather {
    const u8* first_element;
    u8* out;
    u64 offset, len, element_size, dimensions;
    u64 shape[32];
    i64 steps[32];
};

// Copies a range of a strided tensor, at any alignment, in row-major order.
INLINE void gather_range(const Gather& g) {
    const u64 threads = u64(gridDim.x) * blockDim.x;
    for (u64 item = u64(blockIdx.x) * blockDim.x + threadIdx.x; item < g.len / g.element_size; item += threads) {
        const u8* from = g.first_element;
        u64 index = g.offset / g.element_size + item;
        for (u64 d = g.dimensions; d-- > 0; index /= g.shape[d]) from += i64(index % g.shape[d]) * g.steps[d];
        for (u64 byte = 0; byte < g.element_size; ++byte) g.out[item * g.element_size + byte] = from[byte];
    }
}
