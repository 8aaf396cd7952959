/* Progress, cancel, and a second call that finishes the job. */
#include <pthread.h>

#include "support.h"

static const int64_t SHAPE[] = {1024, 1024};

typedef struct {
    pthread_t caller;
    size_t calls, cancel_at; /* counting from 1; 0 never cancels */
    uint64_t done, total;
} watcher;

static int32_t watch(void *user, const lq_progress *progress) {
    watcher *seen = user;
    CHECK(pthread_equal(pthread_self(), seen->caller));
    CHECK(progress->name && progress->bytes_done >= seen->done && progress->bytes_done <= progress->bytes_total);
    CHECK(!seen->calls || progress->bytes_total == seen->total);
    seen->done = progress->bytes_done;
    seen->total = progress->bytes_total;
    return ++seen->calls == seen->cancel_at;
}

static void cancel_at_every_call(lq_context *context, const char *options) {
    lq_entry entries[] = {new_weight("a.weight", SHAPE), new_weight("b.weight", SHAPE), new_weight("c.weight", SHAPE)};
    watcher full = {.caller = pthread_self()};
    lq_hooks hooks = new_hooks(&full);
    hooks.progress = watch;
    lq_table *expected = new_table(entries, COUNT(entries));
    OK(lq_quantize(context, expected, options, &hooks, NULL, &error));
    CHECK(full.calls >= COUNT(entries));
    CHECK(full.total == COUNT(entries) * entries[0].byte_len && full.done == full.total);

    int stopped_midway = 0;
    for (size_t call = 1; call <= full.calls; call++) {
        watcher seen = {.caller = pthread_self(), .cancel_at = call};
        hooks.user = &seen;
        lq_table *table = new_table(entries, COUNT(entries));
        lq_status status = lq_quantize(context, table, options, &hooks, NULL, NULL);
        size_t converted = whole_layers(table);
        /* The number of calls may vary with timing, and a cancel after the last byte may come too late. */
        CHECK(status == LQ_ERROR_CANCELLED || (status == LQ_OK && seen.done == seen.total));
        stopped_midway |= converted > 0 && converted < COUNT(entries);

        lq_report *report;
        OK(lq_quantize(context, table, options, NULL, &report, &error));
        CHECK(lq_report_converted(report) == COUNT(entries) - converted);
        check_same_table(table, expected);
        lq_report_free(report);
        lq_table_free(table);
    }
    CHECK(stopped_midway);
    lq_table_free(expected);
    free_weights(entries, COUNT(entries));
}

int main(void) {
    lq_context *context = new_context();
    cancel_at_every_call(context, MXFP8);
    cancel_at_every_call(context, "{\"recipe\": \"all-linear\", \"format\": \"fp8\", \"threads\": 1}");
    lq_context_free(context);
    return 0;
}
