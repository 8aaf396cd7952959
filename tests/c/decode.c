/* lq_table_weight describes each result, and lq_decode gives the values that dequantizing the table gives. */
#include "formats.h"

/* Some layouts pad this number of rows. */
enum { ROWS = 136, WIDTH = 256 };

static lq_encoding encoding_for(const char *dialect, const char *format, size_t rows) {
    return (lq_encoding){.struct_size = sizeof(lq_encoding), .format = format, .dialect = dialect, .rows = rows,
                         .width = WIDTH, .dtype = LQ_DTYPE_F32};
}

static void a_described_weight_decodes(lq_context *context, layout kind) {
    const int64_t shape[] = {strcmp(kind.format, "fp8-block") ? ROWS : 256, WIDTH};
    lq_entry source = new_weight("a.weight", shape);
    lq_table *table = new_table(&source, 1);
    const lq_weight *weight, *other;
    OK(lq_table_weight(table, 0, &weight, &error));
    CHECK(!strcmp(weight->format, "bf16") && !weight->dialect && weight->ggml_type == 30);
    OK(convert(context, table, kind, 1, NULL, &error));

    OK(lq_table_find_weight(table, "a.weight", &weight, &error));
    if (!weight || !weight->format || strcmp(weight->format, kind.format) || strcmp(weight->dialect, kind.dialect))
        fail(__FILE__, __LINE__, kind.dialect, kind.format);
    CHECK(weight->ndim == 2 && weight->shape[0] == shape[0] && weight->shape[1] == WIDTH);
    CHECK((weight->ggml_type >= 0) == !strcmp(kind.dialect, "ggml") && weight->part_count == LQ_PART_COUNT);
    OK(lq_table_weight(table, lq_table_count(table), &other, &error));
    CHECK(!other);
    OK(lq_table_find_weight(table, "a.weight_scale", &other, &error));
    CHECK(!other);

    lq_buffer parts[LQ_PART_COUNT] = {{0}};
    for (size_t i = 0; i < LQ_PART_COUNT; i++)
        if (weight->parts[i]) parts[i] = (lq_buffer){weight->parts[i]->data, weight->parts[i]->byte_len};
    const lq_encoding encoding = encoding_for(weight->dialect, weight->format, shape[0]);
    const size_t len = 4 * shape[0] * WIDTH;
    char *values = (char *)malloc(len + 1) + 1;
    OK(lq_decode(&encoding, parts, LQ_PART_COUNT, values, &error));

    OK(convert(context, table, (layout){"comfy", "f32"}, 1, NULL, &error));
    const lq_entry *expected = lq_table_find(table, "a.weight");
    if (expected->byte_len != len || memcmp(expected->data, values, len))
        fail(__FILE__, __LINE__, kind.dialect, kind.format);
    free(values - 1);
    lq_table_free(table);
    free(source.data);
}

/* INT8 with one scale for the tensor is not what lq_encode writes as "int8". */
static void a_variant_has_no_format(void) {
    static int8_t codes[64][64];
    static float scale = 1;
    static char marker[] = "{\"format\": \"int8_tensorwise\"}";
    lq_entry entries[] = {
        {.name = "a.weight", .data = codes, .byte_len = sizeof codes, .shape = (int64_t[]){64, 64}, .ndim = 2,
         .dtype = LQ_DTYPE_I8},
        {.name = "a.comfy_quant", .data = marker, .byte_len = sizeof marker - 1,
         .shape = (int64_t[]){sizeof marker - 1}, .ndim = 1, .dtype = LQ_DTYPE_U8},
        {.name = "a.weight_scale", .data = &scale, .byte_len = 4, .dtype = LQ_DTYPE_F32},
    };
    lq_table *whole = new_table(entries, 3), *damaged = new_table(entries, 2);
    const lq_weight *weight;
    OK(lq_table_weight(whole, 0, &weight, &error));
    CHECK(!weight->format && !weight->dialect && *weight->layout && weight->parts[LQ_PART_TENSOR_SCALE]->data == &scale);
    OK(lq_table_weight(whole, 1, &weight, &error));
    CHECK(!weight);
    FAILS(lq_table_weight(damaged, 0, &weight, &error), LQ_ERROR_INVALID_TENSOR, "a.weight", NULL);
    FAILS(lq_table_weight(NULL, 0, &weight, &error), LQ_ERROR_INVALID_ARGUMENT, NULL, "table");
    FAILS(lq_table_weight(whole, 0, NULL, &error), LQ_ERROR_INVALID_ARGUMENT, NULL, "weight");
    FAILS(lq_table_find_weight(whole, NULL, &weight, &error), LQ_ERROR_INVALID_ARGUMENT, NULL, "name");
    lq_table_free(whole);
    lq_table_free(damaged);
}

static void misuse_is_refused(void) {
    static uint16_t blocks[2 * WIDTH];
    static float values[WIDTH];
    lq_encoding encoding = encoding_for(NULL, "q8_0", 1);
    lq_buffer part = {blocks, WIDTH / 32 * 34}, cut = {blocks, part.byte_len - 1}, absent = {NULL, part.byte_len};
    OK(lq_decode(&encoding, &part, 1, values, &error));
    FAILS(lq_decode(&encoding, &cut, 1, values, &error), LQ_ERROR_INVALID_ARGUMENT, NULL, "272");
    FAILS(lq_decode(&encoding, &absent, 1, values, &error), LQ_ERROR_INVALID_ARGUMENT, NULL, NULL);
    FAILS(lq_decode(&encoding, NULL, 0, values, &error), LQ_ERROR_INVALID_ARGUMENT, NULL, NULL);
    FAILS(lq_decode(&encoding, &part, 1, NULL, &error), LQ_ERROR_INVALID_ARGUMENT, NULL, "values");
    FAILS(lq_decode(&encoding, &part, 1, blocks, &error), LQ_ERROR_INVALID_ARGUMENT, NULL, NULL);
    FAILS(lq_decode(NULL, &part, 1, values, &error), LQ_ERROR_INVALID_ARGUMENT, NULL, NULL);
    blocks[0] = 0x7e00; /* a NaN in F16 */
    FAILS(lq_decode(&encoding, &part, 1, values, &error), LQ_ERROR_NON_FINITE, NULL, NULL);
    encoding.format = "fp8"; /* Its tensor scale cannot be omitted. */
    FAILS(lq_decode(&encoding, &part, 1, values, &error), LQ_ERROR_INVALID_ARGUMENT, NULL, NULL);
    encoding = encoding_for(NULL, "q8_0", 0);
    OK(lq_decode(&encoding, NULL, 0, NULL, &error));
}

int main(void) {
    lq_context *context = new_context();
    for (size_t kind = 0; kind < COUNT(LAYOUTS); kind++) a_described_weight_decodes(context, LAYOUTS[kind]);
    a_variant_has_no_format();
    misuse_is_refused();
    lq_context_free(context);
    return 0;
}
