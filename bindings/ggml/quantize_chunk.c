/* Replaces ggml_quantize_chunk in a ggml engine. It compiles as C99 and as C++.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * Compile this file and the engine, but not ggml, with -Dggml_quantize_chunk=loadquant_quantize_chunk, and link
 * loadquant. The CMake target loadquant::ggml does that. ggml.h then declares the function below, so the compiler checks
 * it against the engine's own version of ggml. */
#ifndef ggml_quantize_chunk
#error "compile with -Dggml_quantize_chunk=loadquant_quantize_chunk"
#endif

#include <ggml.h>
#include <stdlib.h>
#include <string.h>

#include "../../include/loadquant.h"

/* The macro is restored at the end, because a unity build may append the engine's sources to this file. */
#pragma push_macro("ggml_quantize_chunk")
#undef ggml_quantize_chunk

#ifdef __cplusplus
extern "C" {
#endif
GGML_API size_t ggml_quantize_chunk(enum ggml_type type, const float *source, void *result, int64_t start, int64_t rows,
                                    int64_t width, const float *imatrix);
#ifdef __cplusplus
}
#endif

static int loadquant_is_switched_off(void) {
    const char *value = getenv("LOADQUANT_USE_GGML");
    return value && *value && strcmp(value, "0") != 0;
}

/* Whether loadquant's result is exactly the `byte_len` bytes that ggml expects. That is false for a type that loadquant
 * lacks, and for NVFP4, whose tensor scale ggml_quantize_chunk has no way to return. */
static int loadquant_has_same_layout(const lq_encoding *encoding, size_t byte_len) {
    lq_buffer parts[LQ_PART_COUNT];
    if (lq_encode_sizes(encoding, parts, NULL) != LQ_OK) return 0;
    for (size_t part = 0; part < LQ_PART_COUNT; part++)
        if (parts[part].byte_len != (part == LQ_PART_CODES ? byte_len : 0)) return 0;
    return 1;
}

/* An imatrix is prepared again in every call, so one that would change nothing is dropped. */
static const float *loadquant_useful_imatrix(const char *type_name, const float *imatrix, size_t width) {
    /* ggml ignores it for these types too. */
    if (!imatrix || strcmp(type_name, "q8_0") == 0 || strcmp(type_name, "mxfp4") == 0) return NULL;
    /* stable-diffusion.cpp passes ones when it has no imatrix. */
    const float one = 1;
    const int is_ones = !memcmp(imatrix, &one, sizeof one) && !memcmp(imatrix, imatrix + 1, (width - 1) * sizeof one);
    return is_ones ? NULL : imatrix;
}

/* This tests the bits, because -ffast-math removes calls of isfinite. */
static int loadquant_all_finite(const float *values, size_t count) {
    const uint32_t exponent = 0x7f800000;
    for (size_t index = 0; index < count; index++) {
        uint32_t bits;
        memcpy(&bits, &values[index], sizeof bits);
        if ((bits & exponent) == exponent) return 0;
    }
    return 1;
}

size_t loadquant_quantize_chunk(enum ggml_type type, const float *source, void *result, int64_t start, int64_t rows,
                                int64_t width, const float *imatrix) {
    /* ggml copies floats, infinities included, and has its own assertions for a chunk that is not whole rows. */
    if (!ggml_is_quantized(type) || width <= 0 || start % width != 0 || loadquant_is_switched_off())
        return ggml_quantize_chunk(type, source, result, start, rows, width, imatrix);

    lq_encoding encoding;
    memset(&encoding, 0, sizeof encoding);
    encoding.struct_size = sizeof encoding;
    encoding.format = ggml_type_name(type);
    encoding.dialect = "ggml";
    encoding.rows = (size_t)rows;
    encoding.width = (size_t)width;
    encoding.dtype = LQ_DTYPE_F32;
    encoding.importance = loadquant_useful_imatrix(encoding.format, imatrix, encoding.width);

    const size_t row_size = ggml_row_size(type, width);
    const lq_buffer blocks = {(char *)result + (size_t)(start / width) * row_size, encoding.rows * row_size};
    if (!loadquant_has_same_layout(&encoding, blocks.byte_len))
        return ggml_quantize_chunk(type, source, result, start, rows, width, imatrix);

    lq_error *error = NULL;
    lq_status status = lq_encode(&encoding, source + start, &blocks, 1, &error);
    if (status == LQ_ERROR_NON_FINITE && loadquant_all_finite(source + start, encoding.rows * encoding.width)) {
        /* loadquant has one limit on magnitudes for all types. Some types can hold more. */
        ggml_quantize_chunk(type, source, result, start, rows, width, imatrix);
        if (ggml_validate_row_data(type, blocks.data, blocks.byte_len)) status = LQ_OK;
    }
    /* The signature has no status, and engines call it on threads that catch no exception. So it fails as ggml does. */
    if (status != LQ_OK)
        GGML_ABORT("loadquant cannot encode a matrix of width %lld as %s: %s", (long long)width, encoding.format,
                   lq_error_message(error));
    lq_error_free(error);
    return blocks.byte_len;
}

#pragma pop_macro("ggml_quantize_chunk")
