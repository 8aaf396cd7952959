/* Rounds of dlopen, convert and dlclose. It is not linked to the library. Usage: reload LIBRARY main|thread ROUNDS */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <unistd.h>

#include "../support.h"

enum { WARM_UP = 20 };
static const char *path;
static lq_entry weight;

#define CALL(name) (__extension__(__typeof__(name) *) dlsym(library, #name))

static void *convert_once(void *unused) {
    const char *options = "{\"recipe\": \"all-linear\", \"format\": \"mxfp8\", \"target\": \"none\", \"threads\": 2}";
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    CHECK(library);
    lq_context *context;
    lq_table *table;
    CHECK(!CALL(lq_context_new)(&context, NULL) && !CALL(lq_table_new)(&weight, 1, &table, NULL));
    CHECK(!CALL(lq_quantize)(context, table, options, NULL, NULL, NULL));
    CHECK(CALL(lq_table_find)(table, weight.name)->dtype == LQ_DTYPE_F8_E4M3);
    CALL(lq_table_free)(table);
    CALL(lq_context_free)(context);
    CHECK(!dlclose(library));
    return unused;
}

/* The thread exits after dlclose, so a destructor that the library left on it would run unmapped code. */
static void *convert_on_a_thread(void *unused) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, convert_once, NULL) && !pthread_join(thread, NULL));
    return unused;
}

typedef struct {
    long heap, resident, thread_key, descriptor;
} usage;

/* Keys and descriptors are given out lowest first, so the next one counts those in use. */
static usage measure(void) {
    long pages;
    FILE *statm = fopen("/proc/self/statm", "r");
    CHECK(statm && fscanf(statm, "%*d %ld", &pages) == 1);
    int descriptor = fileno(statm);
    fclose(statm);
    pthread_key_t key;
    CHECK(!pthread_key_create(&key, NULL) && !pthread_key_delete(key));
    struct mallinfo2 heap = mallinfo2();
    return (usage){(long)(heap.uordblks + heap.hblkhd), pages * getpagesize(), key, descriptor};
}

int main(int argc, char **argv) {
    CHECK(argc == 4);
    int rounds = atoi(argv[3]);
    path = argv[1];
    void *(*round)(void *) = strcmp(argv[2], "thread") ? convert_once : convert_on_a_thread;
    /* Just over one band, so that a second thread starts. */
    weight = new_weight("a.weight", (int64_t[]){1056, 1024});
    for (int i = 0; i < WARM_UP; i++) round(NULL);
    usage before = measure();
    for (int i = 0; i < rounds; i++) round(NULL);
    usage after = measure();
    printf("heap %+ld, resident %+ld, keys %+ld\n", after.heap - before.heap, after.resident - before.resident,
           after.thread_key - before.thread_key);
    fflush(stdout);
    CHECK(after.thread_key == before.thread_key && after.descriptor == before.descriptor);
    /* The smallest block, lost in each round, would come to four times this. */
    CHECK(after.heap - before.heap < 8 * rounds);
    CHECK(after.resident - before.resident < 4 << 20);
}
