// What an engine with its own rules and threads calls in place of ggml_quantize_chunk.
#pragma once

#include <ggml.h>
#include <loadquant.h>

// lq_encode also takes BF16 and F16, which saves the engine its pass through F32.
inline size_t quantize_chunk(ggml_type type, const float *source, void *result, int64_t start, int64_t rows,
                             int64_t width, const float *imatrix) {
    const size_t row_size = ggml_row_size(type, width);
    const lq_encoding encoding = {sizeof encoding, ggml_type_name(type), "ggml", size_t(rows), size_t(width),
                                  LQ_DTYPE_F32, /*flags=*/0, imatrix, /*threads=*/1};
    const lq_buffer blocks = {static_cast<char *>(result) + start / width * row_size, rows * row_size};
    if (lq_encode(&encoding, source + start, &blocks, 1, nullptr) == LQ_OK) return blocks.byte_len;
    return ggml_quantize_chunk(type, source, result, start, rows, width, imatrix);  // such as a type that it lacks
}
