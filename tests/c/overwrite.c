/* LQ_ENTRY_OVERWRITE: the codes land in the source's bytes. Its memory use is tested in tests/cpp. */
#include <fenv.h>

#include "formats.h"

enum { MAX_ENTRIES = 12 };

#define EXPERTS_RECIPE "{\"version\": 1, \"name\": \"experts\", \"layers\": [{\"match\": \"*\", \"take\": \"experts\"}]}"

static const char *recipe_options(const char *recipe, size_t kind, int threads) {
    static char options[512];
    snprintf(options, sizeof options, "{\"recipe\": %s, \"dialect\": \"%s\", \"format\": \"%s\", \"threads\": %d}",
             recipe, LAYOUTS[kind].dialect, LAYOUTS[kind].format, threads);
    return options;
}

/* A matrix or stacked experts, in BF16 or F32. */
static lq_entry new_source(const char *name, const int64_t *shape, uint32_t ndim, lq_dtype dtype) {
    const int64_t flat[] = {ndim == 3 ? shape[0] * shape[1] : shape[0], shape[ndim - 1]};
    lq_entry entry = new_weight(name, flat);
    entry.shape = shape;
    entry.ndim = ndim;
    if (dtype == LQ_DTYPE_F32) {
        uint16_t *narrow = entry.data;
        uint32_t *wide = malloc(2 * entry.byte_len);
        for (size_t i = 0; i < entry.byte_len / 2; i++) wide[i] = (uint32_t)narrow[i] << 16 | (uint16_t)(i * 40503);
        free(narrow);
        entry.data = wide;
        entry.byte_len *= 2;
        entry.dtype = dtype;
    }
    return entry;
}

static lq_entry writable_copy(lq_entry entry) {
    entry.data = memcpy(malloc(entry.byte_len), entry.data, entry.byte_len);
    entry.flags = LQ_ENTRY_OVERWRITE;
    return entry;
}

/* The name of the codes differs by dialect. They are the largest entry. */
static const lq_entry *find_codes(const lq_table *table) {
    const lq_entry *codes = lq_table_entry(table, 0);
    for (size_t i = 1; i < lq_table_count(table); i++)
        if (lq_table_entry(table, i)->byte_len > codes->byte_len) codes = lq_table_entry(table, i);
    return codes;
}

static void through_the_table(lq_context *context, lq_entry source, const char *options, const lq_table *expected) {
    lq_entry weight = writable_copy(source);
    lq_table *table = new_table(&weight, 1);
    accounts books = {0};
    lq_hooks hooks = new_hooks(&books);
    hooks.release = release_by_free;
    OK(lq_quantize(context, table, options, &hooks, NULL, &error));
    check_same_table(table, expected);
    CHECK(find_codes(table)->data == weight.data && !(find_codes(table)->flags & LQ_ENTRY_TABLE_OWNED));
    CHECK(books.released == 0);
    free_table_and_data(table);
}

static void step_by_step(lq_context *context, lq_entry source, const char *options, const lq_table *expected) {
    lq_entry weight = writable_copy(source), outputs[MAX_ENTRIES];
    lq_table *table = new_table(&weight, 1);
    lq_plan *plan;
    OK(lq_plan_new(context, table, options, &plan, &error));
    size_t written = 0, in_place = 0;
    for (size_t index = 0; index < lq_plan_step_count(plan); index++) {
        const lq_step *step = lq_plan_step(plan, index);
        CHECK(step->input_count <= 1 && step->output_count <= MAX_ENTRIES);
        for (size_t i = 0; i < step->output_count; i++) {
            int is_codes = !strcmp(step->outputs[i].name, find_codes(expected)->name);
            outputs[i] = step->outputs[i];
            outputs[i].owner = is_codes ? NULL : malloc(outputs[i].byte_len);
            outputs[i].data = is_codes ? weight.data : outputs[i].owner;
            in_place += is_codes;
        }
        OK(lq_run_step(context, plan, index, &weight, step->input_count, outputs, step->output_count, NULL, &error));
        for (size_t i = 0; i < step->output_count; i++, written++) {
            check_same_entry(&outputs[i], lq_table_find(expected, outputs[i].name));
            free(outputs[i].owner);
        }
    }
    CHECK(in_place == 1 && written == lq_table_count(expected));
    lq_plan_free(plan);
    free_table_and_data(table);
}

static void same_bytes(lq_context *context, const char *recipe, size_t kind, lq_entry source) {
    lq_table *expected = new_table(&source, 1);
    lq_report *report;
    OK(lq_quantize(context, expected, recipe_options(recipe, kind, 1), NULL, &report, &error));
    if (lq_report_converted(report) != 1) fail(__FILE__, __LINE__, LAYOUTS[kind].format, lq_report_text(report));
    lq_report_free(report);

    through_the_table(context, source, recipe_options(recipe, kind, 1), expected);
    step_by_step(context, source, recipe_options(recipe, kind, 3), expected);
    CHECK(!fesetround(FE_UPWARD));
    through_the_table(context, source, recipe_options(recipe, kind, 8), expected);
    CHECK(fegetround() == FE_UPWARD && !fesetround(FE_TONEAREST));
    lq_table_free(expected);
    free(source.data);
}

/* The damage is in the last row, so an encoder that did not scan first would have written by then. */
static void damage_leaves_the_source_intact(lq_context *context, size_t kind, uint16_t damage, int rounding) {
    static const int64_t SHAPE[] = {1024, 512};
    lq_entry source = new_weight("a.weight", SHAPE);
    ((uint16_t *)source.data)[source.byte_len / 2 - 1] = damage;
    lq_entry weight = writable_copy(source);
    lq_table *table = new_table(&weight, 1);
    CHECK(!fesetround(rounding));
    FAILS(lq_quantize(context, table, recipe_options(EVERY_MATRIX, kind, 3), NULL, NULL, &error), LQ_ERROR_NON_FINITE,
          "a.weight", NULL);
    CHECK(!fesetround(FE_TONEAREST));
    check_same_entry(lq_table_find(table, "a.weight"), &source);
    free_table_and_data(table);
    free(source.data);
}

/* Finite, but a rotation's sums overflow. Rounding toward zero would hide that from a careless scan. */
static void overflow_leaves_the_source_intact(lq_context *context, const char *options, int rounding) {
    static const int64_t SHAPE[] = {1024, 512};
    lq_entry source = new_weight("a.weight", SHAPE);
    for (size_t i = 1; i <= 512; i++) ((uint16_t *)source.data)[source.byte_len / 2 - i] = 0x7f7f;
    lq_entry weight = writable_copy(source);
    lq_table *table = new_table(&weight, 1);
    CHECK(!fesetround(rounding));
    FAILS(lq_quantize(context, table, options, NULL, NULL, &error), LQ_ERROR_NON_FINITE, "a.weight", NULL);
    CHECK(!fesetround(FE_TONEAREST));
    check_same_entry(lq_table_find(table, "a.weight"), &source);
    free_table_and_data(table);
    free(source.data);
}

/* Two weights in one arena, `offset` bytes apart. Only the first is flagged. */
static void neighbours(lq_context *context, size_t offset) {
    static const int64_t SHAPE[] = {64, 256}, BOTH[] = {128, 256};
    lq_entry original = new_weight("a.weight", BOTH), arena = writable_copy(original), entries[] = {arena, arena};
    entries[0].shape = entries[1].shape = SHAPE;
    entries[0].byte_len = entries[1].byte_len = arena.byte_len / 2;
    entries[1].name = "lm_head.weight";
    entries[1].data = (char *)arena.data + offset;
    entries[1].flags = 0;
    lq_table *table = new_table(entries, 2);
    if (offset < entries[0].byte_len) {
        FAILS(lq_quantize(context, table, MXFP8, NULL, NULL, &error), LQ_ERROR_INVALID_ARGUMENT, "a.weight",
              "lm_head.weight");
        check_same_entry(&arena, &original);
    } else {
        OK(lq_quantize(context, table, MXFP8, NULL, NULL, &error));
        CHECK(whole_layers(table) == 1 && lq_table_find(table, "a.weight")->data == arena.data);
        CHECK(!memcmp(entries[1].data, (char *)original.data + offset, entries[1].byte_len));
    }
    lq_table_free(table);
    free(arena.data);
    free(original.data);
}

/* A step's output may lie on its input only if it is the codes, at the same pointer, and the input is flagged. */
static void step_refuses_overlap(lq_context *context, const char *output, size_t offset, uint64_t flags) {
    static const int64_t SHAPE[] = {64, 256};
    lq_entry source = new_weight("a.weight", SHAPE), weight = writable_copy(source), outputs[MAX_ENTRIES];
    weight.flags = flags;
    lq_table *table = new_table(&weight, 1);
    lq_plan *plan;
    OK(lq_plan_new(context, table, MXFP8, &plan, &error));
    const lq_step *step = lq_plan_step(plan, 0);
    for (size_t i = 0; i < step->output_count; i++) {
        outputs[i] = step->outputs[i];
        outputs[i].owner = malloc(outputs[i].byte_len);
        outputs[i].data = strcmp(outputs[i].name, output) ? outputs[i].owner : (char *)weight.data + offset;
    }
    FAILS(lq_run_step(context, plan, 0, &weight, 1, outputs, step->output_count, NULL, &error),
          LQ_ERROR_INVALID_ARGUMENT, NULL, NULL);
    check_same_entry(&weight, &source);
    for (size_t i = 0; i < step->output_count; i++) free(outputs[i].owner);
    lq_plan_free(plan);
    free_table_and_data(table);
    free(source.data);
}

int main(void) {
    static const int64_t RAGGED[] = {2101, 768}, WHOLE_BLOCKS[] = {1152, 768}, SMALL[] = {128, 256};
    static const int64_t EXPERTS[] = {5, 288, 768};
    lq_context *context = new_context();
    for (size_t kind = 0; kind < COUNT(LAYOUTS); kind++) {
        int rotates = strstr(LAYOUTS[kind].format, "convrot") || strstr(LAYOUTS[kind].format, "a8");
        const int64_t *large = strcmp(LAYOUTS[kind].format, "fp8-block") ? RAGGED : WHOLE_BLOCKS;
        same_bytes(context, EVERY_MATRIX, kind, new_source("a.weight", large, 2, LQ_DTYPE_BF16));
        same_bytes(context, EVERY_MATRIX, kind, new_source("a.weight", WHOLE_BLOCKS, 2, LQ_DTYPE_F32));
        same_bytes(context, EVERY_MATRIX, kind, new_source("a.weight", SMALL, 2, LQ_DTYPE_BF16));
        /* No other engine loads stacked experts. */
        if (!strcmp(LAYOUTS[kind].dialect, "comfy") && !rotates)
            same_bytes(context, EXPERTS_RECIPE, kind, new_source("a.experts.weight", EXPERTS, 3, LQ_DTYPE_BF16));
        damage_leaves_the_source_intact(context, kind, BF16_NAN, FE_TONEAREST);
        damage_leaves_the_source_intact(context, kind, BF16_NAN, FE_TOWARDZERO);
        damage_leaves_the_source_intact(context, kind, BF16_INFINITY, FE_DOWNWARD);
        if (rotates) {
            overflow_leaves_the_source_intact(context, recipe_options(EVERY_MATRIX, kind, 3), FE_TONEAREST);
            overflow_leaves_the_source_intact(context, recipe_options(EVERY_MATRIX, kind, 3), FE_TOWARDZERO);
        }
    }
    neighbours(context, 0);
    neighbours(context, 2 * 64 * 256 - 1);
    neighbours(context, 2 * 64 * 256);
    step_refuses_overlap(context, "a.weight", 0, 0);
    step_refuses_overlap(context, "a.weight", 16, LQ_ENTRY_OVERWRITE);
    step_refuses_overlap(context, "a.weight_scale", 0, LQ_ENTRY_OVERWRITE);
    lq_context_free(context);
}
