/* The sanitizer reports the source if the hook does not free it. */
#include "support.h"

int main(void) {
    lq_entry weight = new_weight("blocks.0.up.weight", (int64_t[]){256, 256});
    lq_context *context = new_context();
    lq_table *table = new_table(&weight, 1);
    lq_report *report;
    lq_error *error;
    /* FRAGMENT: .release = release */
    CHECK(!error && lq_report_converted(report) == 1);
    lq_report_free(report);
    free_table_and_data(table);
    lq_context_free(context);
}
