// Calibrated rounding: `round_row` of src/format/feedback.rs, on the values that `general_widen` has stored. Reordering
// any sum would change the output bytes.
//
// A row's blocks depend on each other, so the rows are the only independent work. To give a large GPU enough warps, four
// lanes share a row. Each has a quarter of a block's positions, and keeps a quarter of the residual in registers. A
// thread block takes its 32 rows through the blocks together, with one copy of the factors in shared memory. There are
// too few warps to hide the latency of memory, so the next block is fetched into registers while this one is rounded.
#pragma once

#include "matrix.cuh"

constexpr u32 RANK = 32, ROW_LANES = 4, CALIBRATED_THREADS = 128;

// The next three structs mirror what src/kernels/cuda/feedback.rs writes.
struct alignas(16) Link {
    // A block's first column, and the size of its record in units of 16 bytes. The size is 0 after the last block.
    u32 start, size;
};

// The blocks' records follow this, in rounding order.
struct Feedback {
    Link first;
    // For the grouped formats: `Levels::constants`, and the levels that are not negative.
    float slope, intercept, last_pair, padding;
    float levels[32];
};

template <u32 SIZE>
struct Block {
    Link next;
    // These are indexed by position. In each matrix, a row has the factors of one term of the sums.
    u32 offsets[SIZE];
    float costs[SIZE];
    float directions[SIZE][RANK];
    // The record of a block that does not compensate ends here.
    float for_residual[RANK][SIZE], for_errors[SIZE][SIZE];
};

// What the lanes of one row pass to each other. The padding puts a warp's eight rows in different banks.
template <u32 SIZE>
struct alignas(16) SharedRow {
    float residual[RANK];
    // These are indexed by column.
    float source[SIZE];
    u32 codes[SIZE];
    // These are indexed by position.
    float expected[SIZE], from_expected[SIZE], from_source[SIZE];
    float padding[4];
};

// Which of its row's four lanes this is.
INLINE u32 quarter() { return threadIdx.x % ROW_LANES; }

// Adds `factors[term][first + i] * values[term]` to each `sums[i]`, for TERMS terms in order.
template <u32 TERMS, u32 COUNT, u32 STRIDE>
INLINE void add_products(float (&sums)[COUNT], const float (*factors)[STRIDE], u32 first, const float* values) {
    constexpr u32 STEP = TERMS < 8 ? TERMS : 8;
#pragma unroll 1
    for (u32 done = 0; done < TERMS; done += STEP) {
        float terms[STEP], row[COUNT];
        load_floats(terms, values + done);
        UNROLLED(term, STEP) {
            load_floats(row, factors[done] + first + term * STRIDE);
            UNROLLED(i, COUNT) sums[i] = __fmaf_rn(row[i], terms[term], sums[i]);
        }
    }
}

// Shifts the values of a block, so that each compensates for the errors at earlier positions. The lanes take turns.
template <u32 SIZE, u32 COUNT, class Rounder>
INLINE void compensate(float (&values)[COUNT], const Block<SIZE>& block, SharedRow<SIZE>& shared, const Rounder& rounder) {
    const u32 first = quarter() * COUNT;
    float expected[COUNT];
    UNROLLED(i, COUNT) expected[i] = values[i];
#pragma unroll 1
    for (u32 turn = 0; turn < SIZE; turn += COUNT) {
        if (first == turn) {
            float errors[COUNT], factors[COUNT];
            UNROLLED(i, COUNT) {
                errors[i] = rounder.round(values[i]).decoded - expected[i];
                load_floats(factors, block.for_errors[first] + first + i * SIZE);
                UNROLLED(j, COUNT) if (j > i) values[j] = __fmaf_rn(factors[j], errors[i], values[j]);
            }
            store_floats(shared.from_expected + first, errors);
        }
        __syncwarp();
        if (first > turn) add_products<COUNT>(values, block.for_errors + turn, first, shared.from_expected + turn);
    }
}

// `Rounder` is one of the formats in rounders.cuh.
template <class Rounder>
INLINE void round_rows(const Arguments& a) {
    constexpr u32 SIZE = Rounder::SIZE, COUNT = SIZE / ROW_LANES, ROWS = CALIBRATED_THREADS / ROW_LANES;
    constexpr u32 FULL_SIZE = sizeof(Block<SIZE>) / 16, FETCHES = (FULL_SIZE - 1) / CALIBRATED_THREADS + 1;
    __shared__ Block<SIZE> block;
    __shared__ SharedRow<SIZE> shared_rows[ROWS];
    SharedRow<SIZE>& shared = shared_rows[threadIdx.x / ROW_LANES];
    // Lanes past the last row repeat it, and so rewrite identical bytes.
    const u32 row = least(blockIdx.x * ROWS + threadIdx.x / ROW_LANES, u32(a.rows) - 1), first = quarter() * COUNT;
    Rounder rounder(a, row, a.widened[a.rows * a.width + row]);

    Link next = a.feedback->first;
    const uint4* record = reinterpret_cast<const uint4*>(a.feedback + 1) + threadIdx.x;
    uint4 next_words[FETCHES] = {};
    float next_source[COUNT], residual[RANK / ROW_LANES] = {};
    const auto fetch = [&] {
        UNROLLED(i, FETCHES) {
            if (i * CALIBRATED_THREADS + threadIdx.x < next.size) next_words[i] = record[i * CALIBRATED_THREADS];
        }
        load_floats(next_source, a.widened + row * a.width + first + next.start);
        record += next.size;
    };
    fetch();
#pragma unroll 1
    do {
        __syncthreads();
        UNROLLED(i, FETCHES) {
            const u32 index = i * CALIBRATED_THREADS + threadIdx.x;
            if (index < FULL_SIZE) reinterpret_cast<uint4*>(&block)[index] = next_words[i];
        }
        store_floats(shared.source + first, next_source);
        store_floats(shared.residual + quarter() * (RANK / ROW_LANES), residual);
        __syncthreads();
        const u32 start = next.start;
        const bool compensates = next.size == FULL_SIZE;
        next = block.next;
        fetch();

        u32 offsets[COUNT];
        float source[COUNT], values[COUNT];
        UNROLLED(i, COUNT) offsets[i] = block.offsets[first + i], values[i] = source[i] = shared.source[offsets[i]];
        if (compensates) add_products<RANK>(values, block.for_residual, first, shared.residual);
        rounder.choose_scale(start, values, block, shared);
        if (compensates) compensate(values, block, shared, rounder);
        UNROLLED(i, COUNT) {
            const auto [code, decoded] = rounder.round(values[i]);
            shared.codes[offsets[i]] = code, values[i] = decoded - source[i];
        }
        store_floats(shared.from_source + first, values);
        __syncwarp();
        add_products<SIZE>(residual, block.directions, quarter() * (RANK / ROW_LANES), shared.from_source);

        // A lane stores eight codes. In a block of 16, the last two lanes are given a column past the end.
        u32 codes[8];
        EACH(j) codes[j] = shared.codes[quarter() % (SIZE / 8) * 8 + j];
        rounder.store(8 * quarter() < SIZE ? start + 8 * quarter() : a.width, codes);
    } while (next.size != 0);
}
