/* Fails the n-th allocation, or cancels at the n-th callback, for every n. It replaces glibc's allocator, both to
 * refuse buffers and to count what is live. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../formats.h"

typedef enum { NO_FAULT, BUFFER, ALLOCATE_HOOK, PROGRESS_HOOK, AMAX_HOOK, FAULT_COUNT } fault;
/* Smaller requests always succeed: the library promises an error only for buffers. */
enum { BUFFER_BYTES = 32 << 10 };

static _Atomic fault armed;
static atomic_long countdown, live_blocks, mapped_bytes, refused_mappings;
static long errors[FAULT_COUNT], stopped_midway;

/* An allocation fails once. A cancel lasts, as the header asks. */
static int strikes(fault kind) {
    if (armed != kind) return 0;
    long left = --countdown;
    return kind == PROGRESS_HOOK || kind == AMAX_HOOK ? left <= 0 : left == 0;
}

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t), __libc_free(void *);
static int refused(size_t size) { return size >= BUFFER_BYTES && strikes(BUFFER); }

static void *counted(void *block) {
    live_blocks += block != NULL;
    return block;
}

void *malloc(size_t size) { return refused(size) ? NULL : counted(__libc_malloc(size)); }
void *calloc(size_t count, size_t size) { return refused(count * size) ? NULL : counted(__libc_calloc(count, size)); }
void *realloc(void *old, size_t size) { return !old ? malloc(size) : refused(size) ? NULL : __libc_realloc(old, size); }

void free(void *block) {
    live_blocks -= block != NULL;
    __libc_free(block);
}

int posix_memalign(void **block, size_t alignment, size_t size) {
    *block = refused(size) ? NULL : counted(__libc_memalign(alignment, size));
    return *block ? 0 : ENOMEM;
}

void *mmap64(void *address, size_t size, int protection, int flags, int file, off64_t offset) {
    if (refused(size)) {
        refused_mappings++;
        errno = ENOMEM;
        return MAP_FAILED;
    }
    mapped_bytes += (long)size;
    return (void *)syscall(SYS_mmap, address, size, protection, flags, file, offset);
}
void *mmap(void *, size_t, int, int, int, off_t) __attribute__((alias("mmap64")));

int munmap(void *address, size_t size) {
    mapped_bytes -= (long)size;
    return (int)syscall(SYS_munmap, address, size);
}

static int32_t allocate(void *user, lq_entry *entry) {
    if (strikes(ALLOCATE_HOOK)) return 1;
    entry->owner = entry->data = memset(malloc(entry->byte_len + 1), 0xff, entry->byte_len);
    return (void)user, 0;
}

static int32_t progress(void *user, const lq_progress *now) { return (void)user, (void)now, strikes(PROGRESS_HOOK); }

static int32_t reduce_amax(void *user, const char *name, uint32_t scope, float *amax, size_t count) {
    return (void)user, (void)name, (void)scope, (void)amax, (void)count, strikes(AMAX_HOOK);
}

static void duplicate(lq_entry *entry) {
    entry->owner = entry->data = memcpy(malloc(entry->byte_len + 1), entry->data, entry->byte_len);
}

static void duplicate_to_overwrite(lq_entry *entry) {
    duplicate(entry);
    entry->flags = LQ_ENTRY_OVERWRITE;
}

/* Stores a matrix by columns. Its strides lie behind the values, in the same allocation. */
static void transpose(lq_entry *entry) {
    if (entry->ndim != 2) {
        duplicate(entry);
        return;
    }
    size_t rows = entry->shape[0], columns = entry->shape[1], size = entry->byte_len / (rows * columns);
    size_t padded = (entry->byte_len + 7) / 8 * 8;
    char *stored = malloc(padded + 2 * sizeof(int64_t));
    for (size_t i = 0; i < rows * columns; i++)
        memcpy(stored + (i % columns * rows + i / columns) * size, (char *)entry->data + i * size, size);
    entry->strides = memcpy(stored + padded, (int64_t[]){1, (int64_t)rows}, 2 * sizeof(int64_t));
    entry->owner = entry->data = stored;
}

/* Whether each entry of `layer` in `part` is in `whole` too, with the same bytes. */
static int contains(const lq_table *whole, const lq_table *part, const char *layer) {
    for (size_t i = 0; i < lq_table_count(part); i++) {
        const lq_entry *entry = lq_table_entry(part, i), *twin = lq_table_find(whole, entry->name);
        if (strncmp(entry->name, layer, strlen(layer))) continue;
        if (!twin || twin->dtype != entry->dtype || twin->byte_len != entry->byte_len) return 0;
        if (memcmp(twin->data, entry->data, entry->byte_len)) return 0;
    }
    return 1;
}

static int is_new_layer(const lq_table *table, const lq_table *before, const lq_table *after, const char *layer) {
    if (contains(table, after, layer) && contains(after, table, layer)) return 1;
    CHECK(contains(table, before, layer) && contains(before, table, layer));
    return 0;
}

typedef struct {
    const lq_context *context;
    const lq_table *before, *after;
    void (*place)(lq_entry *);
    layout target;
    int threads;
} job;

/* Returns whether the call got as far as its `nth` chance of the fault. */
static int attempt(job work, fault kind, long nth) {
    lq_table *table = copy_table(work.before, work.place);
    accounts books = {0};
    lq_hooks hooks = new_hooks(&books);
    hooks.release = release_by_free;
    hooks.progress = progress;
    if (kind == ALLOCATE_HOOK) hooks.allocate = allocate;
    if (kind == AMAX_HOOK) hooks.reduce_amax = reduce_amax;

    lq_error *failure = NULL;
    countdown = nth;
    armed = kind;
    lq_status status = convert(work.context, table, work.target, work.threads, &hooks, &failure);
    armed = NO_FAULT;
    int struck = countdown <= 0;
    int converted = is_new_layer(table, work.before, work.after, "a.");
    converted += is_new_layer(table, work.before, work.after, "b.");
    if (status == LQ_OK) {
        /* A cancel comes too late once the last step is writing over its source, or is done. */
        CHECK(converted == 2 && (!struck || kind == PROGRESS_HOOK));
    } else {
        int cancels = kind == PROGRESS_HOOK || kind == AMAX_HOOK;
        check_error(__FILE__, __LINE__, status, failure, cancels ? LQ_ERROR_CANCELLED : LQ_ERROR_OUT_OF_MEMORY, NULL,
                    NULL);
        CHECK(struck);
        errors[kind]++;
        stopped_midway += converted == 1;
        OK(convert(work.context, table, work.target, work.threads, &hooks, &error));
    }
    check_same_table(table, work.after);
    free_table_and_data(table);
    return struck;
}

/* Compiling a recipe's patterns takes a few large blocks. They come first, hold no tensor data, and are spared. */
static long blocks_for_planning(job work) {
    lq_plan *plan;
    countdown = -1; /* below zero, it only counts */
    armed = BUFFER;
    OK(lq_plan_new(work.context, work.before, options_for(work.target, work.threads).json, &plan, &error));
    armed = NO_FAULT;
    lq_plan_free(plan);
    return -1 - countdown;
}

static void sweep(const lq_context *context, const lq_table *source, layout target, int threads, const char *storage) {
    lq_table *after = converted_copy(context, source, target);
    CHECK(has_changed(after, source));
    lq_table *before = copy_table(source, strcmp(storage, "strided") ? duplicate : transpose);
    job work = {context, before, after, duplicate, target, threads};
    if (!strcmp(storage, "overwrite")) work.place = duplicate_to_overwrite;
    attempt(work, NO_FAULT, 1); /* glibc keeps the memory of the first threads for later ones */
    for (fault kind = BUFFER; kind < FAULT_COUNT; kind++) {
        int struck = 1;
        for (long nth = kind == BUFFER ? blocks_for_planning(work) + 1 : 1; struck; nth++) {
            long blocks = live_blocks, bytes = mapped_bytes;
            struck = attempt(work, kind, nth);
            CHECK(live_blocks == blocks && mapped_bytes == bytes);
        }
    }
    free_table_and_data(before);
    lq_table_free(after);
}

static lq_table *new_model(const int64_t second_shape[2]) {
    static const int64_t FIRST_SHAPE[] = {128, 512};
    return new_table((lq_entry[]){new_weight("a.weight", FIRST_SHAPE), new_weight("b.weight", second_shape)}, 2);
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    const char *direction = argv[1], *storage = argv[2];
    const layout mxfp8 = {"comfy", "mxfp8"}, int8 = {"comfy", "int8"}, fp8 = {"comfy", "fp8"};
    lq_context *context = new_context();
    /* The large model's output is mapped, and takes two threads. */
    lq_table *small = new_model((int64_t[]){256, 256}), *large = new_model((int64_t[]){2048, 1024});
    int is_quantize = !strcmp(direction, "quantize"), is_dequantize = !strcmp(direction, "dequantize");
    for (size_t i = 0; i < COUNT(LAYOUTS); i++) {
        layout kind = LAYOUTS[i], other = strcmp(kind.format, "mxfp8") ? mxfp8 : int8;
        if (is_quantize)
            sweep(context, small, kind, 1, storage);
        else if (is_readable(kind))
            sweep(context, converted_copy(context, small, kind), is_dequantize ? DEQUANTIZED : other, 1, storage);
    }
    const lq_table *source = is_quantize ? large : converted_copy(context, large, mxfp8);
    sweep(context, source, is_dequantize ? DEQUANTIZED : fp8, 2, storage);

    CHECK(errors[BUFFER] && errors[ALLOCATE_HOOK] && errors[PROGRESS_HOOK] && stopped_midway);
    CHECK((errors[AMAX_HOOK] || is_dequantize) && (refused_mappings || !strcmp(storage, "overwrite")));
    printf("%ld failed calls\n", errors[BUFFER] + errors[ALLOCATE_HOOK] + errors[PROGRESS_HOOK] + errors[AMAX_HOOK]);
}
