/* lq_encode: the bytes of a plan, in buffers that end where the sanitizer watches. */
#include <math.h>

#include "formats.h"

enum { ROWS = 384, WIDTH = 256 };

static lq_encoding encoding_for(const char *dialect, const char *format) {
    return (lq_encoding){.struct_size = sizeof(lq_encoding), .format = format, .dialect = dialect, .rows = ROWS,
                         .width = WIDTH, .dtype = LQ_DTYPE_BF16};
}

static int has_entry(const lq_table *table, lq_buffer part) {
    for (size_t i = 0; i < lq_table_count(table); i++) {
        const lq_entry *entry = lq_table_entry(table, i);
        if (entry->byte_len == part.byte_len && !memcmp(entry->data, part.data, part.byte_len)) return 1;
    }
    return 0;
}

static void each_part_is_an_entry_of_the_plan(lq_context *context, lq_entry weight, const char *dialect, const char *format) {
    char options[128];
    snprintf(options, sizeof options, "{\"recipe\": \"all-linear\", \"dialect\": \"%s\", \"format\": \"%s\"}", dialect, format);
    lq_table *expected = new_table(&weight, 1);
    OK(lq_quantize(context, expected, options, NULL, NULL, &error));
    lq_encoding encoding = encoding_for(dialect, format);
    lq_buffer parts[LQ_PART_COUNT];
    OK(lq_encode_sizes(&encoding, parts, &error));
    CHECK(parts[LQ_PART_CODES].byte_len > 0);
    for (size_t i = 0; i < LQ_PART_COUNT; i++) parts[i].data = (char *)malloc(parts[i].byte_len + 1) + 1;
    OK(lq_encode(&encoding, weight.data, parts, LQ_PART_COUNT, &error));
    for (size_t i = 0; i < LQ_PART_COUNT; i++) {
        if (parts[i].byte_len && !has_entry(expected, parts[i])) fail(__FILE__, __LINE__, dialect, format);
        free((char *)parts[i].data - 1);
    }
    lq_table_free(expected);
}

static void misuse_is_refused(lq_entry weight) {
    const lq_encoding good = encoding_for(NULL, "Q4_K");
    lq_buffer part = {malloc(ROWS * 144), ROWS * 144};
    float importance[WIDTH] = {1, NAN};
#define WITH(change, code, value)                                                       \
    do {                                                                                \
        lq_encoding encoding = good;                                                    \
        lq_buffer codes = part;                                                         \
        change;                                                                         \
        FAILS(lq_encode(&encoding, weight.data, &codes, 1, &error), code, NULL, value); \
    } while (0)
    WITH(encoding.struct_size = 8, LQ_ERROR_INVALID_ARGUMENT, "struct_size");
    WITH(encoding.format = NULL, LQ_ERROR_INVALID_ARGUMENT, "format");
    WITH(encoding.format = "iq2_xxs", LQ_ERROR_INVALID_OPTIONS, "iq2_xxs");
    WITH(encoding.format = "int8", LQ_ERROR_INVALID_ARGUMENT, NULL);
    WITH(encoding.dialect = "comfy", LQ_ERROR_UNSUPPORTED, "comfy");
    WITH(encoding.width = 128, LQ_ERROR_UNSUPPORTED, "256");
    WITH(encoding.width = 0, LQ_ERROR_INVALID_ARGUMENT, NULL);
    WITH(encoding.rows = SIZE_MAX, LQ_ERROR_INVALID_ARGUMENT, NULL);
    WITH(encoding.dtype = LQ_DTYPE_I8, LQ_ERROR_INVALID_ARGUMENT, "I8");
    WITH(encoding.flags = 2, LQ_ERROR_INVALID_ARGUMENT, "flags");
    WITH(encoding.importance = importance, LQ_ERROR_INVALID_ARGUMENT, "importance");
    WITH(codes.byte_len--, LQ_ERROR_INVALID_ARGUMENT, NULL);
    WITH(codes.data = NULL, LQ_ERROR_INVALID_ARGUMENT, NULL);
    WITH(codes.data = weight.data, LQ_ERROR_INVALID_ARGUMENT, NULL);
    WITH(codes.data = &codes, LQ_ERROR_INVALID_ARGUMENT, NULL);
    struct {
        lq_encoding known;
        size_t newer;
    } grown = {good, 0};
    grown.known.struct_size = sizeof grown;
    OK(lq_encode(&grown.known, weight.data, &part, 1, &error));
    grown.newer = 1;
    FAILS(lq_encode(&grown.known, weight.data, &part, 1, &error), LQ_ERROR_INVALID_ARGUMENT, NULL, NULL);
    FAILS(lq_encode(NULL, weight.data, &part, 1, &error), LQ_ERROR_INVALID_ARGUMENT, NULL, NULL);
    FAILS(lq_encode(&good, NULL, &part, 1, &error), LQ_ERROR_INVALID_ARGUMENT, NULL, NULL);
    FAILS(lq_encode_sizes(&good, NULL, &error), LQ_ERROR_INVALID_ARGUMENT, NULL, NULL);
    OK(lq_encode(&good, weight.data, &part, 1, &error));
    lq_encoding empty = good;
    empty.rows = 0;
    OK(lq_encode(&empty, NULL, NULL, 0, &error));
    WITH(((uint16_t *)weight.data)[ROWS * WIDTH - 1] = BF16_NAN, LQ_ERROR_NON_FINITE, NULL);
    free(part.data);
}

int main(void) {
    static const int64_t SHAPE[] = {ROWS, WIDTH};
    lq_context *context = new_context();
    lq_entry weight = new_weight("a.weight", SHAPE);
    for (size_t kind = 0; kind < COUNT(LAYOUTS); kind++)
        each_part_is_an_entry_of_the_plan(context, weight, LAYOUTS[kind].dialect, LAYOUTS[kind].format);
    misuse_is_refused(weight);
    free(weight.data);
    lq_context_free(context);
    return 0;
}
