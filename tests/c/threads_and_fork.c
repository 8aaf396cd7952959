/* Many callers at once, and calls in a forked child. Every call here starts threads of its own. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "formats.h"

enum { CALLERS = 8, THREADS = 3 };
static lq_table *source, *expected[CALLERS];
static pthread_barrier_t start;

static long thread_count(void) {
    char line[256];
    long count = 0;
    FILE *status = fopen("/proc/self/status", "r");
    CHECK(status);
    while (fgets(line, sizeof line, status)) sscanf(line, "Threads: %ld", &count);
    fclose(status);
    return count;
}

/* The kernel still counts a thread for a moment after it is joined. */
static void check_no_thread_is_left(void) {
    for (int tries = 0; tries < 1000 && thread_count() != 1; tries++) usleep(1000);
    CHECK(thread_count() == 1);
}

/* With a null `shared`, it makes a context of its own. */
static void check_conversion(const lq_context *shared, size_t index) {
    lq_context *own = shared ? NULL : new_context();
    lq_table *table = copy_table(source, NULL);
    OK(convert(shared ? shared : own, table, LAYOUTS[index], THREADS, NULL, &error));
    check_same_table(table, expected[index]);
    lq_table_free(table);
    lq_context_free(own);
}

typedef struct {
    pthread_t thread;
    const lq_context *shared;
    size_t index;
} caller;

static void *call(void *argument) {
    const caller *self = argument;
    pthread_barrier_wait(&start);
    for (size_t round = 0; round < 2; round++) check_conversion(self->shared, (self->index + round) % CALLERS);
    return NULL;
}

static void call_at_once(const lq_context *shared) {
    caller callers[CALLERS];
    for (size_t i = 0; i < CALLERS; i++) {
        callers[i] = (caller){.shared = shared, .index = i};
        CHECK(!pthread_create(&callers[i].thread, NULL, call, &callers[i]));
    }
    for (size_t i = 0; i < CALLERS; i++) CHECK(!pthread_join(callers[i].thread, NULL));
    check_no_thread_is_left();
}

static void call_after_fork(const lq_context *inherited) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        alarm(60); /* waiting for a thread of the parent's would never end */
        check_conversion(inherited, 0);
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    check_conversion(inherited, 0);
    check_no_thread_is_left();
}

int main(void) {
    lq_entry weight = new_weight("a.weight", (int64_t[]){2304, 1024});
    source = new_table(&weight, 1);
    lq_context *reference = new_context(), *shared = new_context();
    for (size_t i = 0; i < CALLERS; i++) {
        expected[i] = converted_copy(reference, source, LAYOUTS[i]);
        CHECK(has_changed(expected[i], source));
    }
    CHECK(!pthread_barrier_init(&start, NULL, CALLERS));
    call_at_once(shared);
    call_at_once(NULL);
    call_after_fork(shared);
    call_after_fork(NULL);
    for (size_t i = 0; i < CALLERS; i++) lq_table_free(expected[i]);
    free_table_and_data(source);
    lq_context_free(reference);
    lq_context_free(shared);
    return 0;
}
