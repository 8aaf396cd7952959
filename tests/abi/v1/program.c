/* A caller written against the first header, which lies beside it. It calls every function, and must run unchanged on
 * every later library, so it shares no code with the other tests. argv[1] is a folder to write in. */
#define _POSIX_C_SOURCE 200809L
#undef NDEBUG
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "loadquant.h"

static const char *OPTIONS = "{\"recipe\": \"all-linear\", \"format\": \"fp8\", \"target\": \"none\"}";
static const int64_t SHAPE[] = {2, 2};
static float values[] = {896, -2, 4, 0};
/* The values over a scale of 2, in E4M3. */
static const uint8_t CODES[] = {0x7e, 0xb8, 0x40, 0x00};
static const lq_entry WEIGHT = {
    .name = "fc.weight", .data = values, .byte_len = sizeof values, .shape = SHAPE, .ndim = 2, .dtype = LQ_DTYPE_F32};

typedef struct {
    int progress, allocate, release, reduce_amax;
    char memory[3][256];
} calls;

static int32_t progress(void *user, const lq_progress *now) {
    assert(!strcmp(now->name, "fc.weight") && now->bytes_done <= now->bytes_total && now->bytes_total == sizeof values);
    ((calls *)user)->progress++;
    return 0;
}

static int32_t allocate(void *user, lq_entry *entry) {
    calls *seen = user;
    assert(seen->allocate < 3 && entry->byte_len <= sizeof seen->memory[0] && entry->device == LQ_DEVICE_CPU);
    entry->data = seen->memory[seen->allocate++];
    return 0;
}

static void release(void *user, const lq_entry *entry) {
    assert(entry->data == values);
    ((calls *)user)->release++;
}

static int32_t reduce_amax(void *user, const char *name, uint32_t scope, float *amax, size_t count) {
    assert(strstr(name, "fc") && scope == LQ_AMAX_TENSOR && count == 1 && *amax == 896);
    ((calls *)user)->reduce_amax++;
    return 0;
}

/* The hooks are cut off after `size` bytes, in a block of just that size. Those beyond it must stay unused. */
static void quantize(const lq_context *context, size_t size) {
    calls seen = {0};
    lq_hooks all = {size, &seen, progress, allocate, release, NULL, reduce_amax};
    void *hooks = memcpy(malloc(size), &all, size);
    lq_table *table;
    assert(lq_table_new(&WEIGHT, 1, &table, NULL) == LQ_OK);
    assert(lq_table_set_metadata(table, "key", "value", NULL) == LQ_OK);
    assert(lq_quantize(context, table, OPTIONS, hooks, NULL, NULL) == LQ_OK);
    assert(!!seen.progress == (size > offsetof(lq_hooks, progress)));
    assert(!!seen.allocate == (size > offsetof(lq_hooks, allocate)));
    assert(!!seen.release == (size > offsetof(lq_hooks, release)));
    assert(!!seen.reduce_amax == (size > offsetof(lq_hooks, reduce_amax)));

    const lq_entry *codes = lq_table_find(table, "fc.weight"), *scale = lq_table_find(table, "fc.weight_scale");
    assert(codes->dtype == LQ_DTYPE_F8_E4M3 && codes->ndim == 2 && codes->shape[1] == 2 && codes->byte_len == 4);
    assert(!memcmp(codes->data, CODES, 4) && !memcmp(scale->data, &(float){2}, 4));
    assert(!(codes->flags & LQ_ENTRY_TABLE_OWNED) == !!seen.allocate);
    assert(lq_table_count(table) == 3 && lq_table_entry(table, 2) && !lq_table_entry(table, 3));
    lq_pair pair = lq_table_metadata(table, 0);
    assert(!strcmp(pair.key, "key") && !strcmp(pair.value, "value"));
    lq_table_free(table);
    free(hooks);
}

static void check_one_layer(lq_report *report) {
    assert(lq_report_converted(report) == 1 && strstr(lq_report_json(report), "\"bytes_after\""));
    assert(strstr(lq_report_text(report), "fp8"));
    lq_report_free(report);
}

static void run_steps(const lq_context *context) {
    lq_table *table;
    lq_plan *plan;
    assert(lq_table_new(&WEIGHT, 1, &table, NULL) == LQ_OK);
    assert(lq_plan_new(context, table, OPTIONS, &plan, NULL) == LQ_OK && lq_plan_step_count(plan) == 1);
    const lq_step *step = lq_plan_step(plan, 0);
    assert(step->input_count == 1 && step->output_count == 3 && !strcmp(step->inputs[0].name, "fc.weight"));
    assert(step->removed_count == 1 && !strcmp(step->removed[0], "fc.weight"));
    assert(step->renamed_count == 0 && step->metadata_count == 0);
    calls seen = {0};
    lq_entry outputs[3];
    const void *codes = NULL;
    for (size_t i = 0; i < 3; i++) {
        outputs[i] = step->outputs[i];
        allocate(&seen, &outputs[i]);
        if (!strcmp(outputs[i].name, "fc.weight")) codes = outputs[i].data;
    }
    assert(lq_run_step(context, plan, 0, &WEIGHT, 1, outputs, 3, NULL, NULL) == LQ_OK);
    assert(codes && !memcmp(codes, CODES, 4));
    lq_report *report;
    assert(lq_plan_report(plan, &report, NULL) == LQ_OK);
    check_one_layer(report);
    lq_plan_free(plan);
    lq_table_free(table);
}

static void convert_a_file(const lq_context *context) {
    const char *header = "{\"fc.weight\":{\"dtype\":\"F32\",\"shape\":[2,2],\"data_offsets\":[0,16]}}";
    FILE *file = fopen("in.safetensors", "wb");
    assert(file && fwrite(&(uint64_t){strlen(header)}, 8, 1, file) && fputs(header, file) >= 0);
    assert(fwrite(values, sizeof values, 1, file) && !fclose(file));
    lq_report *report;
    assert(lq_plan_file(context, "in.safetensors", OPTIONS, &report, NULL) == LQ_OK);
    check_one_layer(report);
    assert(lq_convert_file(context, "in.safetensors", "out.safetensors", OPTIONS, NULL, &report, NULL) == LQ_OK);
    check_one_layer(report);
    assert(lq_inspect_file("out.safetensors", "in.safetensors", NULL, &report, NULL) == LQ_OK);
    assert(strstr(lq_report_json(report), "\"faults\""));
    lq_report_free(report);
}

static void ask_and_fail(void) {
    lq_report *report;
    assert(lq_probe(&report, NULL) == LQ_OK && strstr(lq_report_json(report), "\"gpus\""));
    lq_report_free(report);
    assert(lq_recipes(NULL, &report, NULL) == LQ_OK && strstr(lq_report_json(report), "all-linear"));
    lq_report_free(report);
    assert(strchr(lq_version(), '.'));

    lq_entry cut = WEIGHT;
    cut.byte_len--;
    lq_table *table;
    lq_error *error;
    assert(lq_table_new(&cut, 1, &table, &error) == LQ_ERROR_INVALID_TENSOR && !table);
    assert(lq_error_code(error) == LQ_ERROR_INVALID_TENSOR && !strcmp(lq_error_tensor(error), "fc.weight"));
    assert(strstr(lq_error_message(error), "fc.weight"));
    lq_error_free(error);
}

int main(int argc, char **argv) {
    assert(argc == 2 && !chdir(argv[1]));
    lq_context *context;
    assert(lq_context_new(&context, NULL) == LQ_OK);
    for (size_t size = offsetof(lq_hooks, progress); size <= offsetof(lq_hooks, reduce_amax) + 8; size += 8)
        quantize(context, size);
    run_steps(context);
    convert_a_file(context);
    ask_and_fail();
    lq_context_free(context);
    return 0;
}
