// A drop-in replacement for ggml_quantize_chunk, for an engine that has its own layer rules and threads.
#pragma once

#include <ggml.h>

#include <algorithm>
#include <cmath>
#include <loadquant.hpp>

// Throws loadquant::Error on a NaN or an infinity, and for NVFP4, whose tensor scale this signature cannot return.
// ggml encodes the types that loadquant lacks, such as Q3_K.
// loadquant::encode also takes BF16 and F16, which saves the engine its pass through F32.
inline size_t quantize_chunk(ggml_type type, const float *source, void *result, int64_t start, int64_t rows,
                             int64_t width, const float *imatrix) {
    const float *values = source + start;
    const lq_encoding encoding = {sizeof encoding, ggml_type_name(type), "ggml", size_t(rows), size_t(width),
                                  LQ_DTYPE_F32, /*flags=*/0, imatrix, /*threads=*/1};
    lq_buffer parts[LQ_PART_COUNT] = {};
    const bool is_unknown_type = lq_encode_sizes(&encoding, parts, nullptr) == LQ_ERROR_INVALID_OPTIONS;
    if (is_unknown_type) {
        if (!std::all_of(values, values + rows * width, [](float value) { return std::isfinite(value); }))
            throw loadquant::Error(LQ_ERROR_NON_FINITE, "the matrix holds a NaN or an infinity");
        return ggml_quantize_chunk(type, source, result, start, rows, width, imatrix);
    }
    if (parts[LQ_PART_TENSOR_SCALE].byte_len > 0)
        throw loadquant::Error(LQ_ERROR_UNSUPPORTED, std::string(encoding.format) +
                               " needs a tensor scale; call loadquant::encode on the whole matrix");

    const size_t row_size = ggml_row_size(type, width);
    const lq_buffer blocks = {static_cast<char *>(result) + start / width * row_size, rows * row_size};
    loadquant::encode(encoding, values, {blocks});
    return blocks.byte_len;
}
