/* A host that flushes subnormals to zero, or rounds another way, gets the same bytes and keeps its mode. */
#include "formats.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
/* Flush-to-zero, denormals-are-zero, both, and rounding towards zero. */
static const unsigned MODES[] = {0x8000, 0x0040, 0x8040, 0x6000};
static unsigned get_mode(void) { return _mm_getcsr() & ~0x3fu; } /* the low bits only record exceptions */
static void set_mode(unsigned mode) { _mm_setcsr(mode); }
#else
/* Flush-to-zero, and rounding towards zero. */
static const unsigned MODES[] = {1u << 24, 3u << 22};
static unsigned get_mode(void) { return __builtin_aarch64_get_fpcr(); }
static void set_mode(unsigned mode) { __builtin_aarch64_set_fpcr(mode); }
#endif

static unsigned host_mode;

static int32_t progress(void *user, const lq_progress *now) {
    CHECK(get_mode() == host_mode);
    return (void)user, (void)now, 0;
}

static int32_t allocate(void *user, lq_entry *entry) {
    CHECK(get_mode() == host_mode);
    return allocate_dirty(user, entry);
}

static void release(void *user, const lq_entry *entry) {
    CHECK(get_mode() == host_mode);
    release_by_free(user, entry);
}

static int32_t reduce_amax(void *user, const char *name, uint32_t scope, float *amax, size_t count) {
    CHECK(get_mode() == host_mode);
    return (void)user, (void)name, (void)scope, (void)amax, (void)count, 0;
}

static void duplicate(lq_entry *entry) {
    entry->data = memcpy(malloc(entry->byte_len + 1), entry->data, entry->byte_len);
}

static void check_every_mode(const lq_context *context, const lq_table *source, layout target) {
    lq_table *expected = converted_copy(context, source, target);
    CHECK(has_changed(expected, source));
    for (size_t i = 0; i < COUNT(MODES); i++) {
        accounts books = {0};
        lq_hooks hooks = new_hooks(&books);
        hooks.progress = progress, hooks.allocate = allocate, hooks.release = release, hooks.reduce_amax = reduce_amax;
        lq_table *table = copy_table(source, duplicate);
        unsigned usual = get_mode();
        set_mode(host_mode = usual | MODES[i]);
        OK(convert(context, table, target, 2, &hooks, &error));
        CHECK(get_mode() == host_mode && books.allocated && books.released);
        set_mode(usual);
        check_same_table(table, expected);
        free_table_and_data(table);
    }
    lq_table_free(expected);
}

/* BF16 values with this biased exponent, or one up to `spread` (0 or 3) higher. */
static lq_entry small_weight(const char *name, const int64_t shape[2], unsigned exponent, unsigned spread) {
    lq_entry entry = new_weight(name, shape);
    uint16_t *values = entry.data;
    for (size_t i = 0; i < entry.byte_len / 2; i++)
        values[i] = (uint16_t)((values[i] & 0x807f) | (exponent + (values[i] >> 7 & spread)) << 7);
    return entry;
}

int main(void) {
    static const int64_t SHAPE[] = {128, 128}, TWO_THREADS[] = {1056, 1024};
    lq_context *context = new_context();
    /* Subnormal values; normal ones whose scales are subnormal; and ordinary ones, which rounding would move. */
    lq_entry weights[] = {small_weight("a.weight", SHAPE, 0, 0), small_weight("b.weight", SHAPE, 1, 3),
                          new_weight("c.weight", SHAPE)};
    lq_table *source = new_table(weights, COUNT(weights));
    for (size_t i = 0; i < COUNT(LAYOUTS); i++) {
        check_every_mode(context, source, LAYOUTS[i]);
        if (!is_readable(LAYOUTS[i])) continue;
        lq_table *quantized = converted_copy(context, source, LAYOUTS[i]);
        check_every_mode(context, quantized, DEQUANTIZED);
        lq_table_free(quantized);
    }
    free_table_and_data(source);

    /* A new thread inherits the mode of the one that starts it. */
    lq_entry large = small_weight("a.weight", TWO_THREADS, 0, 3);
    source = new_table(&large, 1);
    check_every_mode(context, source, (layout){"comfy", "mxfp8"});
    free_table_and_data(source);
    lq_context_free(context);
    return 0;
}
