/* Sources and outputs that touch an unmapped page, at either end. */
#define _GNU_SOURCE
#include <sys/mman.h>
#include <unistd.h>

#include "../formats.h"

static int at_the_end;
static struct {
    char *start;
    size_t size;
} mappings[32];
static size_t mapping_count;

static void *guarded(const void *contents, size_t size, int protection) {
    size_t page = (size_t)getpagesize(), inner = (size + page - 1) / page * page;
    char *start = mmap(NULL, inner + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED && mapping_count < COUNT(mappings));
    mappings[mapping_count].start = start;
    mappings[mapping_count++].size = inner + 2 * page;
    char *data = start + page + (at_the_end ? inner - size : 0);
    CHECK(!mprotect(start + page, inner, PROT_READ | PROT_WRITE));
    if (contents) memcpy(data, contents, size);
    else memset(data, 0xff, size);
    CHECK(!mprotect(start + page, inner, protection));
    return data;
}

static void guard_source(lq_entry *entry) { entry->data = guarded(entry->data, entry->byte_len, PROT_READ); }

static void guard_to_overwrite(lq_entry *entry) {
    entry->data = guarded(entry->data, entry->byte_len, PROT_READ | PROT_WRITE);
    entry->flags = LQ_ENTRY_OVERWRITE;
}

static int32_t guard_output(void *user, lq_entry *entry) {
    entry->data = guarded(NULL, entry->byte_len, PROT_READ | PROT_WRITE);
    return (void)user, 0;
}

static void check_both_ends(const lq_context *context, const lq_table *source, const lq_table *expected, layout target,
                            void (*place)(lq_entry *)) {
    for (at_the_end = 0; at_the_end < 2; at_the_end++) {
        lq_hooks hooks = new_hooks(NULL);
        hooks.allocate = guard_output;
        lq_table *table = copy_table(source, place);
        OK(convert(context, table, target, 1, &hooks, &error));
        check_same_table(table, expected);
        lq_table_free(table);
        for (; mapping_count; mapping_count--)
            munmap(mappings[mapping_count - 1].start, mappings[mapping_count - 1].size);
    }
}

/* Returns whether the layout takes this weight. */
static int check_round_trip(const lq_context *context, const lq_entry *weight, layout kind) {
    lq_table *source = new_table(weight, 1), *quantized = converted_copy(context, source, kind);
    int taken = has_changed(quantized, source);
    if (taken) {
        check_both_ends(context, source, quantized, kind, guard_source);
        check_both_ends(context, source, quantized, kind, guard_to_overwrite);
    }
    if (taken && is_readable(kind)) {
        lq_table *decoded = converted_copy(context, quantized, DEQUANTIZED);
        CHECK(has_changed(decoded, quantized));
        check_both_ends(context, quantized, decoded, DEQUANTIZED, guard_source);
        lq_table_free(decoded);
    }
    lq_table_free(quantized);
    lq_table_free(source);
    return taken;
}

int main(void) {
    /* Odd widths, and odd multiples of each block size. */
    static const int64_t SHAPES[][2] = {{3, 1}, {2, 7}, {5, 33}, {3, 48}, {3, 96}, {129, 192}, {3, 768}, {128, 384}};
    static const lq_dtype DTYPES[] = {LQ_DTYPE_BF16, LQ_DTYPE_F16, LQ_DTYPE_F32};
    lq_context *context = new_context();
    for (size_t d = 0; d < COUNT(DTYPES); d++) {
        int taken[COUNT(LAYOUTS)] = {0};
        for (size_t s = 0; s < COUNT(SHAPES); s++) {
            /* The sample's bits are finite in all three dtypes. */
            int64_t halves[] = {SHAPES[s][0], SHAPES[s][1] * (DTYPES[d] == LQ_DTYPE_F32 ? 2 : 1)};
            lq_entry weight = new_weight("a.weight", halves);
            weight.shape = SHAPES[s];
            weight.dtype = DTYPES[d];
            for (size_t i = 0; i < COUNT(LAYOUTS); i++) taken[i] += check_round_trip(context, &weight, LAYOUTS[i]);
            free(weight.data);
        }
        for (size_t i = 0; i < COUNT(LAYOUTS); i++) CHECK(taken[i]);
    }
    lq_context_free(context);
    return 0;
}
