/* The layouts that the tests write, and copies of tables in memory of a test's choosing. */
#ifndef FORMATS_H
#define FORMATS_H

#include "support.h"

typedef struct {
    const char *dialect, *format;
} layout;

/* The sample has a scale for the tensor, swizzled block scales, a rotation, and scales among the codes. */
static const layout LAYOUTS[] = {
    {"comfy", "fp8"},
    {"comfy", "nvfp4"},
    {"comfy", "int8-convrot"},
    {"ggml", "mxfp4"},
#ifndef SAMPLE_OF_LAYOUTS
    {"comfy", "fp8-e5m2"},
    {"comfy", "mxfp8"},
    {"comfy", "int8"},
    {"comfy", "int4-convrot"},
    {"comfy", "w6a8"},
    {"comfy", "w5a8"},
    {"comfy", "w4a8"},
    {"comfy", "w3a8"},
    {"comfy-legacy", "fp8"},
    {"compressed-tensors", "fp8-channel"},
    {"compressed-tensors", "fp8-block"},
    {"compressed-tensors", "mxfp8"},
    {"compressed-tensors", "nvfp4"},
    {"compressed-tensors", "w4a16"},
    {"compressed-tensors", "mxfp4"},
    {"compressed-tensors", "int8"},
    {"modelopt", "fp8-channel"},
    {"modelopt", "fp8-block"},
    {"modelopt", "mxfp8"},
    {"modelopt", "nvfp4"},
    {"modelopt", "mxfp4"},
    {"modelopt", "int8"},
    {"ggml", "nvfp4"},
    {"ggml", "q8_0"},
    {"ggml", "q6_k"},
    {"ggml", "q5_k"},
    {"ggml", "q4_k"},
    {"ggml", "q4_0"},
#endif
};
static const layout DEQUANTIZED = {"comfy", "bf16"};

/* ggml's blocks are read by the table's metadata, which these copies lack. */
static inline int is_readable(layout kind) { return strcmp(kind.dialect, "ggml"); }

/* A recipe. Compiling the patterns of "all-linear" would take longer than a small conversion. */
#define EVERY_MATRIX "{\"version\": 1, \"layers\": [{\"match\": \"*\"}]}"

typedef struct {
    char json[320];
} options_text;

/* Converts to `kind` on the CPU, whatever the table holds now. */
static inline options_text options_for(layout kind, int threads) {
    options_text options;
    snprintf(options.json, sizeof options.json,
             "{\"allow_inaccurate\": true, "
             "\"recipe\": " EVERY_MATRIX ", \"target\": \"none\", \"backend\": \"cpu\", \"requantize\": true,"
             " \"dialect\": \"%s\", \"format\": \"%s\", \"threads\": %d}",
             kind.dialect, kind.format, threads);
    return options;
}

static inline lq_status convert(const lq_context *context, lq_table *table, layout kind, int threads,
                                const lq_hooks *hooks, lq_error **error) {
    return lq_quantize(context, table, options_for(kind, threads).json, hooks, NULL, error);
}

/* A table with the entries and metadata of `original`. `place` may change each entry, say to move its data. */
static inline lq_table *copy_table(const lq_table *original, void (*place)(lq_entry *entry)) {
    lq_entry entries[32];
    size_t count = lq_table_count(original);
    CHECK(count <= COUNT(entries));
    for (size_t i = 0; i < count; i++) {
        entries[i] = *lq_table_entry(original, i);
        entries[i].flags = 0;
        entries[i].owner = NULL;
        if (place) place(&entries[i]);
    }
    lq_table *table = new_table(entries, count);
    lq_pair pair;
    for (size_t i = 0; (pair = lq_table_metadata(original, i)).key; i++)
        OK(lq_table_set_metadata(table, pair.key, pair.value, &error));
    return table;
}

/* The result of an undisturbed call on one thread. It may borrow data from `original`. */
static inline lq_table *converted_copy(const lq_context *context, const lq_table *original, layout kind) {
    lq_table *table = copy_table(original, NULL);
    OK(convert(context, table, kind, 1, NULL, &error));
    return table;
}

/* Whether the layer "a" has been converted, where `original` is what the table was. */
static inline int has_changed(const lq_table *table, const lq_table *original) {
    const lq_entry *now = lq_table_find(table, "a.weight"), *before = lq_table_find(original, "a.weight");
    return now && before ? now->data != before->data : now != before;
}

#endif
