/* lq_quantize: who owns which memory. */
#include "support.h"

static const int64_t SHAPE[] = {48, 96};

static void untouched_entries_stay_and_sources_are_released(lq_context *context) {
    lq_entry entries[] = {new_weight("a.weight", SHAPE), new_weight("lm_head.weight", SHAPE),
                          new_weight("b.weight", SHAPE)};
    entries[1].owner = entries[1].data;
    lq_table *table = new_table(entries, COUNT(entries));
    accounts books = {0};
    lq_hooks hooks = new_hooks(&books);
    hooks.release = release_by_free;
    lq_report *report;
    OK(lq_quantize(context, table, MXFP8, &hooks, &report, &error));

    CHECK(lq_report_converted(report) == 2 && whole_layers(table) == 2 && books.released == 2);
    const lq_entry *kept = lq_table_find(table, "lm_head.weight");
    CHECK(kept->data == entries[1].data && kept->owner == entries[1].owner && kept->flags == 0);
    CHECK(lq_table_find(table, "a.weight")->flags & LQ_ENTRY_TABLE_OWNED);

    OK(lq_quantize(context, table, MXFP8, &hooks, NULL, &error));
    CHECK(books.released == 2);
    lq_report_free(report);
    free_table_and_data(table);
}

static void sources_are_only_read(lq_context *context) {
    lq_entry entries[] = {new_weight("a.weight", SHAPE)}, copy = new_weight("a.weight", SHAPE);
    lq_table_free(converted_table(context, entries, 1, MXFP8));
    check_same_entry(entries, &copy);
    free_weights(entries, 1);
    free_weights(&copy, 1);
}

/* Converts two keys on one buffer, and returns how often it was released. */
static size_t releases_when_tied_to(lq_context *context, const char *second_name) {
    lq_entry first = new_weight("a.weight", SHAPE), entries[] = {first, first};
    entries[1].name = second_name;
    lq_table *expected = converted_table(context, entries, 2, MXFP8), *table = new_table(entries, 2);
    accounts books = {0};
    lq_hooks hooks = new_hooks(&books);
    hooks.release = release_by_free;
    OK(lq_quantize(context, table, MXFP8, &hooks, NULL, &error));
    check_same_table(table, expected);
    lq_table_free(expected);
    free_table_and_data(table);
    return books.released;
}

static void slices_of_one_owner_are_released_once(lq_context *context) {
    static const int64_t BOTH[] = {96, 96};
    lq_entry whole = new_weight("a.weight", BOTH);
    whole.owner = whole.data;
    whole.shape = SHAPE;
    whole.byte_len /= 2;
    lq_entry entries[] = {whole, whole};
    entries[1].name = "b.weight";
    entries[1].data = (char *)whole.data + whole.byte_len;
    lq_table *table = new_table(entries, 2);
    accounts books = {0};
    lq_hooks hooks = new_hooks(&books);
    hooks.release = release_by_free;
    OK(lq_quantize(context, table, MXFP8, &hooks, NULL, &error));
    CHECK(whole_layers(table) == 2 && books.released == 1);
    lq_table_free(table);
}

/* Two layers need six buffers. Whichever fails, nothing leaks, and a second call finishes the job. */
static void allocate_hook(lq_context *context, size_t fail_at) {
    lq_entry entries[] = {new_weight("a.weight", SHAPE), new_weight("b.weight", SHAPE)};
    lq_table *expected = converted_table(context, entries, 2, MXFP8), *table = new_table(entries, 2);
    accounts books = {.fail_at = fail_at};
    lq_hooks hooks = new_hooks(&books);
    hooks.allocate = allocate_dirty;
    hooks.release = release_by_free;
    if (fail_at) {
        FAILS(lq_quantize(context, table, MXFP8, &hooks, NULL, &error), LQ_ERROR_OUT_OF_MEMORY, NULL, NULL);
        CHECK(whole_layers(table) == (fail_at - 1) / 3);
        books.fail_at = 0;
    }
    OK(lq_quantize(context, table, MXFP8, &hooks, NULL, &error));
    check_same_table(table, expected);
    CHECK(COUNT(entries) + books.allocated - books.released == lq_table_count(table));
    for (size_t i = 0; i < lq_table_count(table); i++) CHECK(!(lq_table_entry(table, i)->flags & LQ_ENTRY_TABLE_OWNED));
    lq_table_free(expected);
    free_table_and_data(table);
}

static void table_outlives_its_context_and_names(void) {
    lq_context *context = new_context();
    char *name = strcpy(malloc(16), "a.weight");
    lq_entry entry = new_weight(name, SHAPE);
    lq_table *table = new_table(&entry, 1);
    free(name);
    OK(lq_table_set_metadata(table, "config", "{}", &error));
    lq_report *report;
    OK(lq_quantize(context, table, MXFP8, NULL, &report, &error));
    lq_context_free(context);
    free(entry.data);

    CHECK(whole_layers(table) == 1 && strstr(lq_report_json(report), "a.weight"));
    CHECK(!strcmp(lq_table_metadata(table, 0).key, "config") && !lq_table_metadata(table, 1).key);
    lq_report_free(report);
    lq_table_free(table);
}

int main(void) {
    lq_context *context = new_context();
    untouched_entries_stay_and_sources_are_released(context);
    sources_are_only_read(context);
    CHECK(releases_when_tied_to(context, "b.weight") == 1);
    CHECK(releases_when_tied_to(context, "lm_head.weight") == 0); /* the head still needs it */
    slices_of_one_owner_are_released_once(context);
    for (size_t fail_at = 0; fail_at <= 6; fail_at++) allocate_hook(context, fail_at);
    lq_context_free(context);
    table_outlives_its_context_and_names();
    return 0;
}
