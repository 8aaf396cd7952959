// Encodes the grouped formats by the tables of src/format/family/grouped.
#pragma once

#include "matrix.cuh"

constexpr u32 BINS = 512, SCALES = 127, CANDIDATES = 8;
constexpr float BINS_PER_CODE = 4.0f;

// This struct mirrors src/format/family/grouped/tables.rs.
struct Tables {
    unsigned short errors[(1 << 16) + 256];
    u8 nearest[128][BINS];
    u8 absmax[BINS], first_candidate[BINS];
    // Only the CPU uses these.
    signed char thresholds[128][32];
};

// The bin of a value that has been multiplied by `BINS_PER_CODE / row_scale`. Comparing bits keeps a NaN, which is
// reported elsewhere, inside the tables.
INLINE u32 bin_of(float in_bins) { return u32(float_of(least(magnitude_of(in_bins), bits_of(float(BINS - 1))))); }

// The E4M3 code of the scale of a group, of which each lane has COUNT values. All lanes must call it.
template <u32 COUNT>
INLINE u32 group_scale(const Tables& tables, const u32 (&bins)[COUNT], bool search) {
    constexpr u32 LANES = 16 / COUNT;
    u32 largest = 0;
    UNROLLED(j, COUNT) largest = most(largest, bins[j]);
    largest = most_over(largest, LANES);
    if (!search) return tables.absmax[largest];
    const u32 first = tables.first_candidate[largest];
    u32 best = ~0u;
    UNROLLED(index, CANDIDATES) {
        u32 sum = 0;
        UNROLLED(j, COUNT) sum += tables.errors[u64(bins[j] * SCALES + first) + index];
        for (u32 distance = LANES / 2; distance > 0; distance /= 2) sum += exchange(sum, distance);
        // Packing the index into the low bits makes the minimum carry it too, and the earlier candidate wins a tie.
        best = least(best, least(sum, 0xffff) * CANDIDATES + index);
    }
    return first + best % CANDIDATES;
}

// Stores `bits` bits of each of eight codes, from bit `first` on, in their bit plane.
INLINE void store_bit_plane(u8* row, u64 width, u64 column, const u32 (&codes)[8], u32 first, u32 bits) {
    u32 word = 0;
    EACH(j) word |= (codes[j] >> first & ((1 << bits) - 1)) << bits * j;
    u8* at = row + (width * first + column * bits) / 8;
    if (bits == 4) *reinterpret_cast<u32*>(at) = word;
    if (bits == 2) *reinterpret_cast<unsigned short*>(at) = (unsigned short)word;
    if (bits == 1) *at = u8(word);
}

INLINE void store_bit_planes(const Arguments& a, u64 row, u64 column, const u32 (&codes)[8]) {
    const Matrix& m = a.target;
    const u32 low = low_plane_bits(m);
    store_bit_plane(m.codes + row * m.row_bytes, a.width, column, codes, 0, low);
    store_bit_plane(m.codes + row * m.row_bytes, a.width, column, codes, low, m.group_bits - low);
}

// Encodes eight rotated values under their row's scale. All lanes must call it.
INLINE void store_grouped(const Arguments& a, u64 row, u64 column, const Eight& values, float row_scale) {
    const Matrix& m = a.target;
    const float factor = BINS_PER_CODE / row_scale;
    u32 bins[8], codes[8];
    EACH(j) bins[j] = bin_of(values.x[j] * factor);
    const u32 scale = group_scale(*a.tables, bins, a.search);
    if (column >= a.width) return;
    if (column % 16 == 0) m.block_scales[row * m.blocks_per_row + column / 16] = u8(scale);
    EACH(j) {
        const u32 code = a.tables->nearest[scale][bins[j]];
        codes[j] = bits_of(values.x[j]) & SIGN ? a.mirror - code : code;
    }
    store_bit_planes(a, row, column, codes);
}
