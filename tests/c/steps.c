/* lq_plan_new and lq_run_step, into the caller's buffers. */
#include "support.h"

enum { MAX_OUTPUTS = 5 };

/* Buffers for a step, filled with `fill`, at odd addresses and ending where the sanitizer watches. */
static void new_outputs(const lq_step *step, lq_entry *outputs, int fill) {
    CHECK(step->output_count <= MAX_OUTPUTS);
    for (size_t i = 0; i < step->output_count; i++) {
        outputs[i] = step->outputs[i];
        CHECK(!outputs[i].data);
        outputs[i].owner = malloc(outputs[i].byte_len + 1);
        outputs[i].data = memset((char *)outputs[i].owner + 1, fill, outputs[i].byte_len);
    }
}

static void free_outputs(const lq_step *step, lq_entry *outputs) {
    for (size_t i = 0; i < step->output_count; i++) free(outputs[i].owner);
}

static lq_plan *plan_without_data(lq_context *context, lq_entry weight, const char *options) {
    weight.data = NULL;
    lq_table *table = new_table(&weight, 1);
    lq_plan *plan;
    OK(lq_plan_new(context, table, options, &plan, &error));
    CHECK(lq_table_count(table) == 1 && lq_table_entry(table, 0)->dtype == LQ_DTYPE_BF16);
    lq_table_free(table);
    return plan;
}

/* A byte that is not written would differ between the two fills. */
static void every_output_byte_is_written(lq_context *context, const char *format, int64_t rows, int64_t width) {
    char options[128];
    snprintf(options, sizeof options, "{\"recipe\": \"all-linear\", \"format\": \"%s\"}", format);
    const int64_t shape[] = {rows, width};
    lq_entry weight = new_weight("a.weight", shape), outputs[MAX_OUTPUTS];
    lq_table *expected = converted_table(context, &weight, 1, options);
    lq_plan *plan = plan_without_data(context, weight, options);

    CHECK(lq_plan_step_count(plan) == 1 && !lq_plan_step(plan, 1));
    const lq_step *step = lq_plan_step(plan, 0);
    CHECK(step->input_count == 1 && !strcmp(step->inputs[0].name, "a.weight"));
    CHECK(step->removed_count == 1 && !strcmp(step->removed[0], "a.weight"));
    CHECK(step->output_count == lq_table_count(expected));
    for (int fill = 0; fill <= 0xff; fill += 0xff) {
        new_outputs(step, outputs, fill);
        OK(lq_run_step(context, plan, 0, &weight, 1, outputs, step->output_count, NULL, &error));
        for (size_t i = 0; i < step->output_count; i++)
            check_same_entry(&outputs[i], lq_table_find(expected, outputs[i].name));
        free_outputs(step, outputs);
    }
    lq_plan_free(plan);
    lq_table_free(expected);
    free(weight.data);
}

static void padding_is_zero(lq_context *context) {
    static const int64_t SHAPE[] = {16, 48};
    lq_entry weight = new_weight("a.weight", SHAPE);
    lq_table *table = new_table(&weight, 1);
    accounts books = {0};
    lq_hooks hooks = new_hooks(&books);
    hooks.allocate = allocate_dirty;
    hooks.release = release_by_free;
    OK(lq_quantize(context, table, "{\"recipe\": \"all-linear\", \"format\": \"nvfp4\"}", &hooks, NULL, &error));

    /* 16 x 3 scales in one swizzled tile of 128 x 4. */
    const lq_entry *scales = lq_table_find(table, "a.weight_scale");
    CHECK(scales->byte_len == 512);
    for (size_t row = 0; row < 128; row++)
        for (size_t column = 0; column < 4; column++) {
            uint8_t scale = ((const uint8_t *)scales->data)[16 * (row % 32) + 4 * (row / 32) + column];
            CHECK(row < 16 && column < 3 ? scale > 0 && scale < 0x7f : scale == 0);
        }
    free_table_and_data(table);
}

static void negative_strides(lq_context *context) {
    static const int64_t SHAPE[] = {40, 64}, BACKWARDS[] = {-64, -1};
    lq_entry weight = new_weight("a.weight", SHAPE), reversed = new_weight("a.weight", SHAPE);
    size_t last = weight.byte_len / 2 - 1;
    uint16_t *storage = reversed.data;
    for (size_t i = 0; i <= last; i++) storage[last - i] = ((uint16_t *)weight.data)[i];
    reversed.data = storage + last;
    reversed.strides = BACKWARDS;
    lq_table *expected = converted_table(context, &weight, 1, MXFP8);
    lq_table *table = converted_table(context, &reversed, 1, MXFP8);
    check_same_table(table, expected);
    lq_table_free(table);
    lq_table_free(expected);
    free(storage);
    free(weight.data);
}

static void buffers_that_contradict_the_plan_are_refused(lq_context *context) {
    static const int64_t SHAPE[] = {32, 64}, OTHER[] = {64, 32};
    lq_entry weight = new_weight("a.weight", SHAPE), outputs[MAX_OUTPUTS];
    lq_plan *plan = plan_without_data(context, weight, MXFP8);
    const lq_step *step = lq_plan_step(plan, 0);
    size_t count = step->output_count;
    new_outputs(step, outputs, 0xff);
#define RUN(index, input, output_count) lq_run_step(context, plan, index, input, 1, outputs, output_count, NULL, &error)
    FAILS(RUN(1, &weight, count), LQ_ERROR_INVALID_ARGUMENT, NULL, NULL);
    FAILS(RUN(0, NULL, count), LQ_ERROR_INVALID_ARGUMENT, NULL, NULL);
    FAILS(RUN(0, &weight, count - 1), LQ_ERROR_INVALID_ARGUMENT, NULL, NULL);

    lq_entry other = weight;
    other.shape = OTHER;
    FAILS(RUN(0, &other, count), LQ_ERROR_INVALID_ARGUMENT, "a.weight", "[64, 32]");

    lq_entry good = outputs[0];
    outputs[0].byte_len--;
    FAILS(RUN(0, &weight, count), LQ_ERROR_INVALID_TENSOR, good.name, NULL);
    outputs[0] = good;
    outputs[0].data = NULL;
    FAILS(RUN(0, &weight, count), LQ_ERROR_INVALID_ARGUMENT, good.name, NULL);
    outputs[0].data = weight.data;
    FAILS(RUN(0, &weight, count), LQ_ERROR_INVALID_ARGUMENT, NULL, NULL);
    outputs[0] = good;
    OK(RUN(0, &weight, count));
#undef RUN
    CHECK(lq_plan_batch_len(plan, 0) == 1 && !lq_plan_batch_len(plan, 1) && !lq_plan_batch_len(NULL, 0));
#define RUN(first, steps) lq_run_steps(context, plan, first, steps, &weight, 1, outputs, count, NULL, &error)
    FAILS(RUN(0, 0), LQ_ERROR_INVALID_ARGUMENT, NULL, NULL);
    FAILS(RUN(0, 2), LQ_ERROR_INVALID_ARGUMENT, NULL, NULL);
    FAILS(RUN(0, SIZE_MAX), LQ_ERROR_INVALID_ARGUMENT, NULL, NULL);
    FAILS(RUN(SIZE_MAX, 1), LQ_ERROR_INVALID_ARGUMENT, NULL, NULL);
    OK(RUN(0, 1));
#undef RUN
    free_outputs(step, outputs);
    lq_plan_free(plan);
    free(weight.data);
}

int main(void) {
    static const char *const FORMATS[] = {"fp8", "fp8-e5m2", "mxfp8", "nvfp4", "int8",
                                          "int8-convrot", "int4-convrot", "w4a8"};
    lq_context *context = new_context();
    for (size_t i = 0; i < COUNT(FORMATS); i++) {
        every_output_byte_is_written(context, FORMATS[i], 17, 64);
        every_output_byte_is_written(context, FORMATS[i], 161, 320);
    }
    every_output_byte_is_written(context, "nvfp4", 16, 48);
    padding_is_zero(context);
    negative_strides(context);
    buffers_that_contradict_the_plan_are_refused(context);
    lq_context_free(context);
    return 0;
}
