// The kernels. Each gives the bytes of a codec in src/format/family, from any source that the library
// reads, so decoding is encoding to BF16 or F16. Compile without fused multiply-add.
//
// Warps work alone: there is no shared memory and no barrier. Any grid covers any matrix.

#include "grouped.cuh"
#include "matrix.cuh"

// A warp loads this many segments before it computes, to keep enough memory traffic in flight.
constexpr u32 BATCH = 4;

INLINE u64 first_warp() { return (u64(blockIdx.x) * blockDim.x + threadIdx.x) / 32; }
INLINE u64 warp_count() { return u64(gridDim.x) * blockDim.x / 32; }

// Calls `visit(row, column, values)` on all lanes, for every segment of the source.
template <bool DENSE, class Visit>
INLINE void for_each_segment(const Arguments& a, Visit visit) {
    constexpr u32 COUNT = DENSE ? BATCH : 1;
    const u64 per_row = (a.width + COUNT * SEGMENT - 1) / (COUNT * SEGMENT);
    for (u64 item = first_warp(); item < a.rows * per_row; item += warp_count()) {
        const u64 row = item / per_row, start = (item - row * per_row) * COUNT * SEGMENT;
        // Unpacking waits for its load, so it comes after all of them.
        uint4 words[COUNT] = {};
#pragma unroll
        for (u32 i = 0; i < COUNT; ++i) {
            if (DENSE) words[i] = fetch_dense(a, row, start + i * SEGMENT + 8 * lane());
        }
#pragma unroll
        for (u32 i = 0; i < COUNT; ++i) {
            if (start + i * SEGMENT >= a.width) break;
            const u64 column = start + i * SEGMENT + 8 * lane();
            visit(row, column, DENSE ? unpack_dense(a, words[i]) : load_any(a, row, column));
        }
    }
}

INLINE void report_if_beyond(const Arguments& a, u32 amax, u32 limit) {
    if (amax >= limit) atomicMax(a.amax, INFINITY_BITS);
}

// `Encoding::scale_for`.
INLINE float scale_for(const Arguments& a, float amax) {
    if (a.target.element == I4) return (amax > 1e-10f ? amax : 1e-10f) / a.top;
    const float scale = amax / a.top, floor = a.target.element == I8 ? 1e-30f : a.least_scale;
    return scale == 0.0f && a.target.element != I8 ? 1.0f : scale > floor ? scale : floor;
}

// The squared error under `scale` over a group of LANES lanes, summed by halves.
template <u32 ELEMENT, u32 LANES>
INLINE float squared_error(const Eight& values, float scale) {
    float e[8];
    EACH(j) {
        const float error = values.x[j] - decode(ELEMENT, encode(ELEMENT, values.x[j] / scale)) * scale;
        e[j] = error * error;
        for (u32 distance = LANES / 2; distance > 0; distance /= 2) e[j] += exchange(e[j], distance);
    }
    return ((e[0] + e[4]) + (e[2] + e[6])) + ((e[1] + e[5]) + (e[3] + e[7]));
}

template <bool DENSE>
INLINE void find_amax(const Arguments& a) {
    u32 amax = 0;
    for_each_segment<DENSE>(a, [&](u64 row, u64, const Eight& values) {
        amax = most(amax, amax_of(values));
        if (!a.per_row) return;
        amax = most_over(amax, 32);
        if (lane() == 0) atomicMax(a.amax + row, amax);
        amax = 0;
    });
    amax = most_over(amax, 32);
    if (lane() == 0 && !a.per_row) atomicMax(a.amax, amax);
}

// FP8 under one scale, whose amax phase has ruled out non-finite values.
template <bool DENSE>
INLINE void encode_tensor(const Arguments& a) {
    for_each_segment<DENSE>(a, [&](u64 row, u64 column, const Eight& values) {
        const Eight scaled = divided(values, a.target.tensor_scale);
        if (a.target.element == E4M3) store_as<E4M3>(a, row, column, scaled);
        else store_as<E5M2>(a, row, column, scaled);
    });
}

template <bool DENSE>
INLINE void encode_floats(const Arguments& a) {
    for_each_segment<DENSE>(a, [&](u64 row, u64 column, const Eight& values) {
        // The limits are the least magnitudes that round to infinity.
        report_if_beyond(a, amax_of(values), a.target.element == F16 ? bits_of(65520.0f) : 0x7f7f8000u);
        if (a.target.element == F16) store_as<F16>(a, row, column, values);
        else store_as<BF16>(a, row, column, values);
    });
}

template <bool DENSE, u32 ELEMENT>
INLINE void encode_mx(const Arguments& a) {
    for_each_segment<DENSE>(a, [&](u64 row, u64 column, const Eight& values) {
        const u32 amax = most_over(amax_of(values), 4), largest = bits_of(ELEMENT == E4M3 ? 448.0f : 6.0f);
        // `Mx::limit`: 248 * 2^120 and 3.5 * 2^126 are the least magnitudes that decode to infinity.
        report_if_beyond(a, amax, ELEMENT == E4M3 ? 0x7f780000u : 0x7f600000u);
        // The addition carries into the exponent just when the mantissa exceeds the largest code's.
        const u32 offset = (largest >> 23) - 127;
        u32 byte = most((amax + 0x7fffff - (largest & 0x7fffff)) >> 23, offset) - offset;
        if (ELEMENT == E2M1 && a.search) {
            const u32 lower = most(byte, 1) - 1;
            const float error = squared_error<E2M1, 4>(values, decode_e8m0(byte));
            if (squared_error<E2M1, 4>(values, decode_e8m0(lower)) < error) byte = lower;
        }
        if (column < a.width && column % 32 == 0) *block_scale(a.target, row, column / 32) = u8(byte);
        // Dividing by a power of two is multiplying by its inverse, exactly.
        const float inverse = float_of((254 - byte) << 23);
        Eight scaled;
        EACH(j) scaled.x[j] = amax == 0 ? 0.0f : values.x[j] * inverse;
        store_as<ELEMENT>(a, row, column, scaled);
    });
}

template <bool DENSE> INLINE void encode_mxfp8(const Arguments& a) { encode_mx<DENSE, E4M3>(a); }
template <bool DENSE> INLINE void encode_mxfp4(const Arguments& a) { encode_mx<DENSE, E2M1>(a); }

template <bool DENSE, bool SEARCH>
INLINE void encode_nv(const Arguments& a) {
    for_each_segment<DENSE>(a, [&](u64 row, u64 column, const Eight& values) {
        const float tensor_scale = a.target.tensor_scale;
        u32 code = E4m3::encode(float_of(most_over(amax_of(values), 2)) / 6.0f / tensor_scale);
        if (SEARCH) {
            const u32 first = code;
            float lowest = squared_error<E2M1, 2>(values, tensor_scale * E4m3::decode(code));
#pragma unroll 1
            for (u32 step = 0; step <= 8; step += step == 1 ? 2 : 1) {
                // Out of range, a candidate repeats an earlier one, and so cannot win.
                const u32 candidate = least(most(first + step, 1 + 2), 126 + 2) - 2;
                const float error = squared_error<E2M1, 2>(values, tensor_scale * E4m3::decode(candidate));
                if (error < lowest) lowest = error, code = candidate;
            }
        }
        if (column < a.width && column % 16 == 0) *block_scale(a.target, row, column / 16) = u8(code);
        store_as<E2M1>(a, row, column, divided(values, tensor_scale * E4m3::decode(code)));
    });
}

template <bool DENSE> INLINE void encode_nvfp4(const Arguments& a) { encode_nv<DENSE, false>(a); }
template <bool DENSE> INLINE void search_nvfp4(const Arguments& a) { encode_nv<DENSE, true>(a); }

// Calls `visit(column, values)` on all lanes, for every segment of a row as the target rotates it.
template <bool DENSE, class Visit>
INLINE void pass_over_row(const Arguments& a, u64 row, Visit visit) {
    for (u64 start = 0; start < a.width; start += SEGMENT) {
        Eight values = load<DENSE>(a, row, start + 8 * lane());
        rotate(values, a.target.rotation);
        visit(start + 8 * lane(), values);
    }
}

template <bool DENSE>
INLINE float absmax_row_scale(const Arguments& a, u64 row) {
    u32 amax = 0;
    if (a.row_amax) amax = bits_of(a.row_amax[row]);
    else pass_over_row<DENSE>(a, row, [&](u64, const Eight& values) { amax = most(amax, amax_of(values)); });
    amax = most_over(amax, 32);
    report_if_beyond(a, amax, INFINITY_BITS);
    return scale_for(a, float_of(amax));
}

// A warp takes a row, and reads it again from the cache for each pass.
template <bool DENSE>
INLINE void encode_rows(const Arguments& a) {
    for (u64 row = first_warp(); row < a.rows; row += warp_count()) {
        float scale = absmax_row_scale<DENSE>(a, row);
        if (a.target.element == I4 && a.search) {
            constexpr u32 COUNT = 11;
            const float multiples[COUNT] = {1.0f, 0.95f, 0.9f, 0.85f, 0.8f, 0.75f, 0.7f, 0.65f, 0.6f, 0.55f, 0.5f};
            float errors[COUNT] = {}, lowest = float_of(INFINITY_BITS);
            const float first = scale;
            pass_over_row<DENSE>(a, row, [&](u64, const Eight& values) {
#pragma unroll
                for (u32 i = 0; i < COUNT; ++i) errors[i] += squared_error<I4, 1>(values, first * multiples[i]);
            });
#pragma unroll
            for (u32 i = 0; i < COUNT; ++i) {
                for (u32 distance = 16; distance > 0; distance /= 2) errors[i] += exchange(errors[i], distance);
                if (errors[i] < lowest) lowest = errors[i], scale = first * multiples[i];
            }
        }
        if (lane() == 0) reinterpret_cast<float*>(a.target.row_scales)[row] = scale;
        pass_over_row<DENSE>(a, row, [&](u64 column, const Eight& values) {
            const Eight scaled = divided(values, scale);
            if (a.target.element == I8) store_as<I8>(a, row, column, scaled);
            else if (a.target.element == I4) store_as<I4>(a, row, column, scaled);
            else store_as<E4M3>(a, row, column, scaled);
        });
    }
}

template <bool DENSE>
INLINE void encode_grouped(const Arguments& a) {
    for (u64 row = first_warp(); row < a.rows; row += warp_count()) {
        const float scale = absmax_row_scale<DENSE>(a, row);
        if (lane() == 0) reinterpret_cast<float*>(a.target.row_scales)[row] = scale;
        pass_over_row<DENSE>(a, row, [&](u64 column, const Eight& values) { store_grouped(a, row, column, values, scale); });
    }
}

// A warp takes two tiles side by side, one for each half of its lanes.
template <bool DENSE>
INLINE void encode_tiles(const Arguments& a) {
    const u64 per_band = (a.width + SEGMENT - 1) / SEGMENT, bands = (a.rows + TILE_SIZE - 1) / TILE_SIZE;
    for (u64 item = first_warp(); item < bands * per_band; item += warp_count()) {
        const u64 band = item / per_band, column = item % per_band * SEGMENT + 8 * lane();
        const u64 first = band * TILE_SIZE, end = first + TILE_SIZE < a.rows ? first + TILE_SIZE : a.rows;
        u32 amax = 0;
        for (u64 row = first; row < end; ++row) amax = most(amax, amax_of(load<DENSE>(a, row, column)));
        amax = most_over(amax, 16);
        report_if_beyond(a, amax, INFINITY_BITS);
        const float scale = scale_for(a, float_of(amax));
        if (column < a.width && column % TILE_SIZE == 0) {
            reinterpret_cast<float*>(a.target.block_scales)[band * a.target.blocks_per_row + column / TILE_SIZE] = scale;
        }
        for (u64 row = first; row < end; ++row) store_as<E4M3>(a, row, column, divided(load<DENSE>(a, row, column), scale));
    }
}

// This struct mirrors src/cuda/arguments.rs.
struct Gather {
    const u8* first_element;
    u8* out;
    u64 offset, len, element_size, dimensions;
    u64 shape[32];
    i64 steps[32];
};

// Copies a range of a strided tensor, at any alignment, in row-major order.
extern "C" __global__ void gather(const __grid_constant__ Gather g) {
    const u64 threads = u64(gridDim.x) * blockDim.x;
    for (u64 item = u64(blockIdx.x) * blockDim.x + threadIdx.x; item < g.len / g.element_size; item += threads) {
        const u8* from = g.first_element;
        u64 index = g.offset / g.element_size + item;
        for (u64 d = g.dimensions; d-- > 0; index /= g.shape[d]) from += i64(index % g.shape[d]) * g.steps[d];
        for (u64 byte = 0; byte < g.element_size; ++byte) g.out[item * g.element_size + byte] = from[byte];
    }
}

// Each of these is two kernels that take `Arguments`: NAME_dense and NAME_any. See `load`.
#define FOR_EACH_KERNEL(X) \
    X(find_amax) X(encode_floats) X(encode_tensor) X(encode_mxfp8) X(encode_mxfp4) X(encode_nvfp4) X(search_nvfp4) \
    X(encode_rows) X(encode_grouped) X(encode_tiles)

// `__grid_constant__` lets `load_any` read the arguments where they lie, with no copy for each thread.
#define DEFINE_KERNELS(name) \
    extern "C" __global__ void __launch_bounds__(128) name##_dense(const Arguments a) { name<true>(a); } \
    extern "C" __global__ void __launch_bounds__(128, 4) name##_any(const __grid_constant__ Arguments a) { \
        name<false>(a); \
    }

FOR_EACH_KERNEL(DEFINE_KERNELS)
