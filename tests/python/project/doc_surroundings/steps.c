/* A loader of one weight, which compares what it is given with lq_quantize's result. */
#include "support.h"

static lq_entry weight;
static lq_table *expected;
static size_t committed;

static lq_entry find(const char *name) {
    CHECK(!strcmp(name, weight.name));
    return weight;
}

static void *allocate(size_t size) { return malloc(size); }

static void commit(const lq_step *step, const lq_entry *outputs) {
    for (size_t i = 0; i < step->output_count; i++, committed++) {
        check_same_entry(&outputs[i], lq_table_find(expected, outputs[i].name));
        free(outputs[i].data);
    }
}

int main(void) {
    weight = new_weight("blocks.0.up.weight", (int64_t[]){256, 256});
    lq_context *context = new_context();
    expected = converted_table(context, &weight, 1, MXFP8);
    lq_table *table = new_table(&weight, 1);
    lq_plan *plan;
    lq_error *error;
    CHECK(lq_plan_new(context, table, MXFP8, &plan, &error) == LQ_OK);
    /* FRAGMENT: lq_run_step( */
    CHECK(!error && committed == lq_table_count(expected));
    lq_plan_free(plan);
    free_table_and_data(table);
    lq_table_free(expected);
    lq_context_free(context);
}
