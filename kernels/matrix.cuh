// Reading and writing stored matrices, eight values to a thread.
//
// A warp covers a segment of 256 values of one row, so blocks and rotations need only shuffles.
// Lanes past the end of a row hold zeros, and still take part in them.
#pragma once

#include "arguments.cuh"
#include "eight.cuh"

constexpr u32 SEGMENT = 256, TILE_SIZE = 128;

// The byte that holds the block scale of `row` and `block`.
INLINE u8* block_scale(const Matrix& m, u64 row, u64 block) {
    if (m.placement == PLAIN) return m.block_scales + row * m.blocks_per_row + block;
    if (m.placement == INLINED) return m.codes + row * m.row_bytes + (m.family == NV ? block / 4 * 36 + block % 4 : block * 17);
    const u64 tile = row / 128 * ((m.blocks_per_row + 3) / 4) + block / 4;
    return m.block_scales + 512 * tile + 16 * (row % 32) + 4 * (row % 128 / 32) + block % 4;
}

INLINE u32 code_at(const u8* codes, u32 bits, u64 index, u32 even_high) {
    if (bits == 32) return reinterpret_cast<const u32*>(codes)[index];
    if (bits == 16) return reinterpret_cast<const unsigned short*>(codes)[index];
    return bits == 8 ? codes[index] : codes[index / 2] >> 4 * (index % 2 ^ even_high) & 0xf;
}

INLINE float source_scale(const Matrix& m, u64 row, u64 column) {
    if (m.family == MX) return decode_e8m0(*block_scale(m, row, column / 32));
    if (m.family == NV) return m.tensor_scale * E4m3::decode(*block_scale(m, row, column / 16));
    if (m.family <= TENSOR) return m.tensor_scale;
    const u64 index = m.family == ROW ? row : row / TILE_SIZE * m.blocks_per_row + column / TILE_SIZE;
    return decode(m.float_scales, code_at(m.family == ROW ? m.row_scales : m.block_scales, element_bits(m.float_scales), index, 0));
}

// Returns how many bits of a grouped code are stored in the first of a row's two bit planes.
INLINE u32 low_plane_bits(const Matrix& m) { return m.group_bits >= 4 ? 4 : 2; }

// Eight grouped values inside a row, before they are rotated back.
INLINE Eight decode_grouped(const Matrix& m, u64 width, u64 row, u64 column) {
    const u32 low = low_plane_bits(m), high = m.group_bits - low;
    const u8* codes = m.codes + row * m.row_bytes;
    // Eight codes occupy one byte of a plane for each bit that the plane holds per code.
    u32 low_word = 0, high_word = 0;
    for (u32 byte = 0; byte < low; ++byte) low_word |= u32(codes[column / 8 * low + byte]) << 8 * byte;
    for (u32 byte = 0; byte < high; ++byte) high_word |= u32(codes[(width * low + column * high) / 8 + byte]) << 8 * byte;
    // No group has fewer than four values.
    float scales[2];
    for (u32 half = 0; half < 2; ++half) {
        const u64 group = row * m.blocks_per_row + (column + 4 * half) / m.group_size;
        scales[half] = m.group_scales == F32 ? float_of(code_at(m.block_scales, 32, group, 0)) : E4m3::decode(m.block_scales[group]);
    }
    const float row_scale = reinterpret_cast<const float*>(m.row_scales)[row];
    Eight values;
    EACH(j) {
        const u32 code = (low_word >> low * j & ((1 << low) - 1)) | (high_word >> high * j & ((1 << high) - 1)) << low;
        const float level = m.codebook ? m.codebook[code] : float(int(code) - (1 << (m.group_bits - 1)));
        const float product = level * scales[j / 4];
        const bool is_nan = magnitude_of(product) > INFINITY_BITS;
        values.x[j] = (is_nan ? product : decode(I8, encode(I8, product))) * row_scale;
    }
    return values;
}

// Eight values of any other family, before they are rotated back.
INLINE Eight decode_scaled(const Matrix& m, u64 width, u64 row, u64 column) {
    const u32 bits = element_bits(m.element);
    const u8* codes = m.codes + row * m.row_bytes;
    u32 raw[8] = {};
    if (bits == 32 && width % 8 == 0) {
        const uint4* words = reinterpret_cast<const uint4*>(codes + 4 * column);
        const uint4 low = words[0], high = words[1];
        const u32 all[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        EACH(j) raw[j] = all[j];
    } else {
        EACH(j) if (column + j < width) raw[j] = code_at(codes, bits, column + j, m.even_high);
    }
    Eight values;
    const float scale = source_scale(m, row, column);
    EACH(j) values.x[j] = decode(m.element, raw[j]) * scale;
    return values;
}

// Eight values of anything that the library reads. It is out of line because the driver compiles
// the PTX on first use, and a copy in each kernel would make that wait much longer.
__device__ __noinline__ Eight load_any(const Arguments& a, u64 row, u64 column) {
    const Matrix& m = a.source;
    Eight values = {};
    if (column < a.width) {
        values = m.family == GROUPED ? decode_grouped(m, a.width, row, column) : decode_scaled(m, a.width, row, column);
    }
    values = rotated(values, m.rotation);
    if (a.column_scales) EACH(j) if (column + j < a.width) values.x[j] *= a.column_scales[column + j];
    return values;
}

// The eight source values from `column` on. All lanes must call it.
INLINE Eight load(const Arguments& a, u64 row, u64 column) {
    if (!a.is_dense) return load_any(a, row, column);
    const uint4 words = fetch_dense(a.source.codes + row * a.source.row_bytes, column, a.width);
    Eight values = a.source.element == BF16 ? unpack<BF16>(words) : unpack<F16>(words);
    if (a.column_scales && column < a.width) {
        float factors[8];
        load_floats(factors, a.column_scales + column);
        EACH(j) values.x[j] *= factors[j];
    }
    return values;
}

// Stores eight codes of ELEMENT. All lanes must call it.
template <u32 ELEMENT>
INLINE void store_codes(const Arguments& a, u64 row, u64 column, const u32 (&c)[8]) {
    const Matrix& m = a.target;
    u8* codes = m.codes + row * m.row_bytes;
    if (element_bits(ELEMENT) == 4) {
        u32 word = 0;
        EACH(j) word |= c[j] << 4 * (j ^ m.even_high);
        if (m.placement != INLINED) {
            if (column < a.width) *reinterpret_cast<u32*>(codes + column / 2) = word;
            return;
        }
        // A byte pairs a value in the first half of its block with one in the second.
        const u32 block = m.family == NV ? 16 : 32;
        const u32 upper = exchange(word, block / 16);
        if (column >= a.width || column % block >= block / 2) return;
        codes += column % block + (m.family == NV ? column / 64 * 36 + 4 + column % 64 / 16 * 8 : column / 32 * 17 + 1);
        EACH(j) codes[j] = u8(c[j] | (upper >> 4 * j) << 4);
    } else if (a.width % 8 != 0) {
        EACH(j) if (column + j < a.width) {
            if (element_bits(ELEMENT) == 8) codes[column + j] = u8(c[j]);
            else reinterpret_cast<unsigned short*>(codes)[column + j] = (unsigned short)c[j];
        }
    } else if (column >= a.width) {
        // Nothing to store.
    } else if (element_bits(ELEMENT) == 8) {
        *reinterpret_cast<uint2*>(codes + column) =
            uint2{c[0] | c[1] << 8 | c[2] << 16 | c[3] << 24, c[4] | c[5] << 8 | c[6] << 16 | c[7] << 24};
    } else {
        *reinterpret_cast<uint4*>(codes + 2 * column) =
            uint4{c[0] | c[1] << 16, c[2] | c[3] << 16, c[4] | c[5] << 16, c[6] | c[7] << 16};
    }
}

// Rounds eight scaled values to ELEMENT, and stores their codes. All lanes must call it.
template <u32 ELEMENT>
INLINE void store_as(const Arguments& a, u64 row, u64 column, const Eight& scaled) {
    u32 codes[8];
    EACH(j) codes[j] = encode(ELEMENT, scaled.x[j]);
    store_codes<ELEMENT>(a, row, column, codes);
}

// Divides by `scale`. A scale of zero marks a block whose codes are all zero.
INLINE Eight divided(const Eight& values, float scale) {
    Eight scaled = {};
    if (scale != 0.0f) EACH(j) scaled.x[j] = values.x[j] / scale;
    return scaled;
}
