/* Overwriting with little memory. It replaces glibc's malloc and reads the resident size, so it runs without ASan. */
#define _GNU_SOURCE
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../c/support.h"

/* Smaller requests always succeed: the library promises an error only for buffers. */
enum { BUFFER_BYTES = 32 << 10 };
static atomic_int starving;

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
static int refused(size_t size) { return starving && size >= BUFFER_BYTES; }
void *malloc(size_t size) { return refused(size) ? NULL : __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return refused(count * size) ? NULL : __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { return refused(size) ? NULL : __libc_realloc(old, size); }

static size_t peak_bytes(void) {
    struct rusage usage;
    CHECK(!getrusage(RUSAGE_SELF, &usage));
    return (size_t)usage.ru_maxrss << 10;
}

/* Prints how far the peak rose beyond the scales. It forks, because a process inherits its parent's peak at exec. */
static void measure(lq_context *context, const char *options, uint64_t flags) {
    int status = 0;
    if (fork() != 0) {
        CHECK(wait(&status) > 0 && status == 0);
        return;
    }
    static const int64_t SHAPE[] = {8192, 8192};
    lq_entry weight = new_weight("a.weight", SHAPE);
    weight.flags = flags;
    lq_table *table = new_table(&weight, 1);
    size_t before = peak_bytes(), scales = 0;
    OK(lq_quantize(context, table, options, NULL, NULL, &error));
    CHECK(lq_table_find(table, "a.weight")->dtype != LQ_DTYPE_BF16);
    for (size_t i = 0; i < lq_table_count(table); i++)
        if (strcmp(lq_table_entry(table, i)->name, "a.weight")) scales += lq_table_entry(table, i)->byte_len;
    printf("%lld\n", (long long)(peak_bytes() - before) - (long long)scales);
    exit(0);
}

/* Memory runs out at the first progress call that reports at least `*user` bytes. */
static int32_t starve(void *user, const lq_progress *progress) {
    if (progress->bytes_done >= *(uint64_t *)user) starving = 1;
    return 0;
}

/* The rows are so wide that a buffer for one of them is refused. */
static void run_out_of_memory(lq_context *context, const char *options) {
    static const int64_t SHAPE[] = {384, 16384};
    lq_entry source = new_weight("a.weight", SHAPE);
    lq_table *expected = new_table(&source, 1);
    OK(lq_quantize(context, expected, options, NULL, NULL, &error));
    uint64_t moments[] = {0, 1, source.byte_len / 2};
    for (size_t i = 0; i < COUNT(moments); i++) {
        lq_entry weight = new_weight("a.weight", SHAPE);
        weight.flags = LQ_ENTRY_OVERWRITE;
        lq_table *table = new_table(&weight, 1);
        lq_hooks hooks = new_hooks(&moments[i]);
        hooks.progress = starve;
        lq_status status = lq_quantize(context, table, options, &hooks, NULL, NULL);
        CHECK(starving);
        starving = 0;
        /* The first band needs a buffer, so starving from the start must be felt. */
        CHECK(status != LQ_OK || moments[i] > 0);
        if (status != LQ_OK) {
            CHECK(status == LQ_ERROR_OUT_OF_MEMORY && lq_table_count(table) == 1);
            check_same_entry(lq_table_find(table, "a.weight"), &source);
            OK(lq_quantize(context, table, options, NULL, NULL, &error));
        }
        check_same_table(table, expected);
        CHECK(lq_table_find(table, "a.weight")->data == weight.data);
        free_table_and_data(table);
    }
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    if (!strcmp(argv[1], "starve")) run_out_of_memory(new_context(), argv[2]);
    else measure(new_context(), argv[2], strcmp(argv[1], "overwrite") ? 0 : LQ_ENTRY_OVERWRITE);
}
