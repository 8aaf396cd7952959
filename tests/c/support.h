/* What the C tests share: checks, sample weights, and hooks that keep accounts. */
#ifndef SUPPORT_H
#define SUPPORT_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "loadquant.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define MXFP8 "{\"recipe\": \"all-linear\", \"format\": \"mxfp8\"}"
#define BF16_NAN 0x7fc0
#define BF16_INFINITY 0x7f80

static inline void fail(const char *file, int line, const char *what, const char *detail) {
    fprintf(stderr, "%s:%d: %s %s\n", file, line, what, detail);
    abort();
}

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition, "is false"))

/* In both macros, the call passes `&error` as its last argument. */
#define OK(call)                                                                       \
    do {                                                                               \
        lq_error *error = NULL;                                                        \
        if ((call) != LQ_OK) fail(__FILE__, __LINE__, #call, lq_error_message(error)); \
        CHECK(error == NULL);                                                          \
    } while (0)

/* The call fails with `code`, and names `tensor`. Its message quotes `value`, which is a name or a number from the
 * call, never a phrase. Either may be null. */
#define FAILS(call, code, tensor, value)                                       \
    do {                                                                       \
        lq_error *error = NULL;                                                \
        lq_status returned = (call);                                           \
        check_error(__FILE__, __LINE__, returned, error, code, tensor, value); \
    } while (0)

static inline void check_error(const char *file, int line, lq_status returned, lq_error *error, lq_status code,
                               const char *tensor, const char *value) {
    if (returned == LQ_OK || !error) fail(file, line, "expected an error", "");
    const char *message = lq_error_message(error), *named = lq_error_tensor(error);
    if (returned != code || lq_error_code(error) != code) fail(file, line, "wrong code for:", message);
    if (!*message) fail(file, line, "the message is empty", "");
    if (value && !strstr(message, value)) fail(file, line, "the value is missing from:", message);
    if (tensor && !(named && !strcmp(named, tensor) && strstr(message, tensor)))
        fail(file, line, "the tensor is missing from:", message);
    lq_error_free(error);
}

static inline lq_context *new_context(void) {
    lq_context *context;
    OK(lq_context_new(&context, &error));
    return context;
}

static inline lq_table *new_table(const lq_entry *entries, size_t count) {
    lq_table *table;
    OK(lq_table_new(entries, count, &table, &error));
    return table;
}

/* A BF16 matrix from malloc, of small nonzero values that depend only on the shape. */
static inline lq_entry new_weight(const char *name, const int64_t shape[2]) {
    size_t count = (size_t)(shape[0] * shape[1]);
    uint16_t *values = (uint16_t *)malloc(2 * count);
    CHECK(values);
    uint32_t state = 1;
    for (size_t i = 0; i < count; i++) {
        state = state * 1664525u + 1013904223u;
        values[i] = (uint16_t)(0x3c00 | ((state >> 16) & 0x81ff));
    }
    lq_entry entry;
    memset(&entry, 0, sizeof entry);
    entry.name = name;
    entry.data = values;
    entry.byte_len = 2 * count;
    entry.shape = shape;
    entry.ndim = 2;
    entry.dtype = LQ_DTYPE_BF16;
    return entry;
}

static inline void free_weights(const lq_entry *entries, size_t count) {
    for (size_t i = 0; i < count; i++) free(entries[i].data);
}

static inline const lq_entry *find_part(const lq_table *table, const char *layer, const char *suffix) {
    char name[256];
    snprintf(name, sizeof name, "%s.%s", layer, suffix);
    return lq_table_find(table, name);
}

/* Checks that the table is loadable: each layer is BF16 alone, or codes with a scale and a marker.
 * Returns the number of converted layers. */
static inline size_t whole_layers(const lq_table *table) {
    size_t converted = 0;
    for (size_t i = 0; i < lq_table_count(table); i++) {
        char layer[128];
        snprintf(layer, sizeof layer, "%s", lq_table_entry(table, i)->name);
        char *suffix = strrchr(layer, '.');
        CHECK(suffix);
        *suffix++ = '\0';
        const lq_entry *weight = find_part(table, layer, "weight");
        CHECK(weight && weight->data);
        int quantized = weight->dtype != LQ_DTYPE_BF16;
        CHECK(quantized == (find_part(table, layer, "weight_scale") || find_part(table, layer, "weight_s_rel")));
        CHECK(quantized == (find_part(table, layer, "comfy_quant") != NULL));
        converted += quantized && !strcmp(suffix, "weight");
    }
    return converted;
}

static inline void check_same_entry(const lq_entry *actual, const lq_entry *expected) {
    CHECK(actual && expected);
    CHECK(actual->dtype == expected->dtype && actual->ndim == expected->ndim);
    for (uint32_t axis = 0; axis < actual->ndim; axis++) CHECK(actual->shape[axis] == expected->shape[axis]);
    CHECK(actual->byte_len == expected->byte_len && !memcmp(actual->data, expected->data, actual->byte_len));
}

static inline void check_same_table(const lq_table *actual, const lq_table *expected) {
    CHECK(lq_table_count(actual) == lq_table_count(expected));
    for (size_t i = 0; i < lq_table_count(expected); i++) {
        const lq_entry *entry = lq_table_entry(expected, i);
        check_same_entry(lq_table_find(actual, entry->name), entry);
    }
}

/* A table of the entries after one undisturbed lq_quantize, to compare with. */
static inline lq_table *converted_table(const lq_context *context, const lq_entry *entries, size_t count,
                                        const char *options) {
    lq_table *table = new_table(entries, count);
    OK(lq_quantize(context, table, options, NULL, NULL, &error));
    CHECK(whole_layers(table) > 0);
    return table;
}

static inline lq_hooks new_hooks(void *user) {
    lq_hooks hooks;
    memset(&hooks, 0, sizeof hooks);
    hooks.struct_size = sizeof hooks;
    hooks.user = user;
    return hooks;
}

/* The `user` of the two hooks below. They really allocate and free, so the sanitizer catches an
 * early, double or forgotten release. */
typedef struct {
    size_t allocated, released;
    size_t fail_at; /* the allocation that fails, counting from 1; 0 for none */
} accounts;

static inline int32_t allocate_dirty(void *user, lq_entry *entry) {
    accounts *books = (accounts *)user;
    if (books->allocated + 1 == books->fail_at) return 1;
    books->allocated++;
    entry->data = memset(malloc(entry->byte_len), 0xff, entry->byte_len);
    return 0;
}

static inline void release_by_free(void *user, const lq_entry *entry) {
    ((accounts *)user)->released++;
    free(entry->owner ? entry->owner : entry->data);
}

/* Frees a table, and the caller's data that is still in it. No two entries may share data. */
static inline void free_table_and_data(lq_table *table) {
    for (size_t i = 0; i < lq_table_count(table); i++) {
        const lq_entry *entry = lq_table_entry(table, i);
        if (!(entry->flags & LQ_ENTRY_TABLE_OWNED)) free(entry->data);
    }
    lq_table_free(table);
}

#endif
