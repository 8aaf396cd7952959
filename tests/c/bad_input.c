/* Each bad input is an error with the right code, and leaves a loadable table. */
#include "support.h"

static const int64_t SHAPE[] = {32, 64};

static void null_pointers(lq_context *context) {
    lq_entry weight = new_weight("a.weight", SHAPE), nameless = weight, shapeless = weight;
    nameless.name = NULL;
    shapeless.shape = NULL;
    lq_table *table = new_table(&weight, 1), *result = table;
    lq_plan *plan;
    lq_report *report;
#define REFUSES_NULL(call) FAILS(call, LQ_ERROR_INVALID_ARGUMENT, NULL, NULL)
    REFUSES_NULL(lq_context_new(NULL, &error));
    REFUSES_NULL(lq_table_new(NULL, 1, &result, &error));
    CHECK(result == NULL);
    REFUSES_NULL(lq_table_new(&weight, 1, NULL, &error));
    REFUSES_NULL(lq_table_new(&nameless, 1, &result, &error));
    REFUSES_NULL(lq_table_new(&shapeless, 1, &result, &error));
    REFUSES_NULL(lq_table_set_metadata(NULL, "key", "value", &error));
    REFUSES_NULL(lq_table_set_metadata(table, NULL, "value", &error));
    REFUSES_NULL(lq_quantize(NULL, table, MXFP8, NULL, NULL, &error));
    REFUSES_NULL(lq_quantize(context, NULL, MXFP8, NULL, NULL, &error));
    REFUSES_NULL(lq_plan_new(NULL, table, MXFP8, &plan, &error));
    REFUSES_NULL(lq_plan_new(context, NULL, MXFP8, &plan, &error));
    REFUSES_NULL(lq_plan_new(context, table, MXFP8, NULL, &error));
    REFUSES_NULL(lq_plan_report(NULL, &report, &error));
    REFUSES_NULL(lq_run_step(context, NULL, 0, &weight, 1, &weight, 1, NULL, &error));
    REFUSES_NULL(lq_probe(NULL, &error));
    CHECK(lq_quantize(context, NULL, NULL, NULL, NULL, NULL) == LQ_ERROR_INVALID_ARGUMENT);
    CHECK(whole_layers(table) == 0 && lq_table_find(table, "a.weight")->data == weight.data);

    CHECK(lq_table_count(NULL) == 0 && !lq_table_entry(NULL, 0) && !lq_table_entry(table, 1));
    CHECK(!lq_table_find(NULL, "a.weight") && !lq_table_find(table, NULL) && !lq_table_find(table, "absent"));
    CHECK(lq_plan_step_count(NULL) == 0 && !lq_plan_step(NULL, 0));
    CHECK(lq_error_message(NULL) && lq_report_text(NULL) && lq_report_json(NULL));
    lq_context_free(NULL);
    lq_table_free(NULL);
    lq_plan_free(NULL);
    lq_report_free(NULL);
    lq_error_free(NULL);
    free_table_and_data(table);
}

static void null_data(lq_context *context) {
    lq_entry weight = new_weight("a.weight", SHAPE);
    free(weight.data);
    weight.data = NULL;
    lq_table *table = new_table(&weight, 1); /* enough for a plan, but not to convert */
    FAILS(lq_quantize(context, table, MXFP8, NULL, NULL, &error), LQ_ERROR_INVALID_ARGUMENT, "a.weight", NULL);
    CHECK(lq_table_count(table) == 1 && lq_table_entry(table, 0)->dtype == LQ_DTYPE_BF16);
    lq_table_free(table);
}

static void entries_that_contradict_themselves(void) {
    static const int64_t HUGE_SHAPE[] = {INT64_C(1) << 40, INT64_C(1) << 40}, NEGATIVE[] = {-32, 64};
    static const int64_t WRAPS_TO_THE_LENGTH[] = {(INT64_C(1) << 57) + 32, 64};
    static const int64_t WIDE_STRIDES[] = {128, 1}, HUGE_STRIDES[] = {INT64_MAX, 1};
    lq_entry good = new_weight("a.weight", SHAPE), unchanged[] = {good, good};
    unchanged[1].name = "b.weight";
    lq_table_free(new_table(unchanged, 2));
#define REFUSES(change, value)                                                                            \
    do {                                                                                                  \
        lq_entry entries[] = {good, good};                                                                \
        entries[1].name = "b.weight";                                                                     \
        entries[1].change;                                                                                \
        lq_table *table;                                                                                  \
        FAILS(lq_table_new(entries, 2, &table, &error), LQ_ERROR_INVALID_TENSOR, entries[1].name, value); \
        CHECK(table == NULL);                                                                             \
    } while (0)
    REFUSES(byte_len -= 2, "4094");
    REFUSES(byte_len += 2, "4098");
    REFUSES(strides = WIDE_STRIDES, "4096");
    REFUSES(shape = HUGE_SHAPE, NULL);
    REFUSES(shape = WRAPS_TO_THE_LENGTH, NULL);
    REFUSES(strides = HUGE_STRIDES, NULL);
    REFUSES(shape = NEGATIVE, "-32");
    REFUSES(ndim = 33, "33");
    REFUSES(name = "a.weight", NULL);
    REFUSES(dtype = 0, NULL);
    REFUSES(dtype = 999, "999");
    REFUSES(device = 7, "7");
    REFUSES(flags = 1 << 20, "flags");
    free(good.data);
}

static void bad_options_and_hooks(lq_context *context) {
    lq_entry weight = new_weight("a.weight", SHAPE);
    lq_table *table = new_table(&weight, 1);
#define QUANTIZE(options, hooks) lq_quantize(context, table, options, hooks, NULL, &error)
    FAILS(QUANTIZE("{\"formt\": \"fp8\"}", NULL), LQ_ERROR_INVALID_OPTIONS, NULL, "formt");
    FAILS(QUANTIZE("{\"format\": \"fp7\"}", NULL), LQ_ERROR_INVALID_OPTIONS, NULL, "fp7");
    FAILS(QUANTIZE("{", NULL), LQ_ERROR_INVALID_OPTIONS, NULL, NULL);
    FAILS(QUANTIZE("{\"recipe\": \"no-such\"}", NULL), LQ_ERROR_INVALID_RECIPE, NULL, "no-such");
    lq_hooks unsized = {0};
    FAILS(QUANTIZE(MXFP8, &unsized), LQ_ERROR_INVALID_ARGUMENT, NULL, "struct_size");
    CHECK(whole_layers(table) == 0 && lq_table_find(table, "a.weight")->data == weight.data);
    free_table_and_data(table);
}

static void non_finite_weight(lq_context *context, uint16_t bits) {
    lq_entry entries[] = {new_weight("a.weight", SHAPE), new_weight("b.weight", SHAPE), new_weight("c.weight", SHAPE)};
    lq_table *expected = converted_table(context, entries, 3, MXFP8);
    uint16_t *last = (uint16_t *)entries[1].data + 32 * 64 - 1, finite = *last;
    *last = bits;
    lq_table *table = new_table(entries, 3);
    accounts books = {0};
    lq_hooks hooks = new_hooks(&books);
    hooks.allocate = allocate_dirty;
    hooks.release = release_by_free;
    FAILS(QUANTIZE(MXFP8, &hooks), LQ_ERROR_NON_FINITE, "b.weight", NULL);
    CHECK(whole_layers(table) == 1 && lq_table_find(table, "b.weight")->data == entries[1].data && *last == bits);

    *last = finite;
    OK(QUANTIZE(MXFP8, &hooks));
    check_same_table(table, expected);
    lq_table_free(expected);
    free_table_and_data(table);
}

int main(void) {
    lq_context *context = new_context();
    null_pointers(context);
    null_data(context);
    entries_that_contradict_themselves();
    bad_options_and_hooks(context);
    non_finite_weight(context, BF16_NAN);
    non_finite_weight(context, BF16_INFINITY);
    lq_context_free(context);
    return 0;
}
