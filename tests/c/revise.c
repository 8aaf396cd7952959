/* A format is too inaccurate for a layer: the step fails, the source survives, and a revised plan finishes the job. */
#include "support.h"

#define FP8 "{\"recipe\": \"all-linear\", \"format\": \"fp8\"}"
#define BF16_65536 0x4780

enum { LAYERS = 3, OUTPUTS = 3 };
static const int64_t SHAPE[] = {64, 256};
static const char *const NAMES[LAYERS] = {"a.weight", "b.weight", "c.weight"};

/* The second has an outlier. */
static lq_entry new_layer(size_t index) {
    lq_entry entry = new_weight(NAMES[index], SHAPE);
    if (index == 1) ((uint16_t *)entry.data)[5000] = BF16_65536;
    entry.flags = LQ_ENTRY_OVERWRITE;
    return entry;
}

static void check_intact(const lq_entry *inaccurate) {
    lq_entry original = new_layer(1);
    check_same_entry(inaccurate, &original);
    free(original.data);
}

static void through_the_table(lq_context *context) {
    lq_entry entries[] = {new_layer(0), new_layer(1), new_layer(2)};
    lq_table *table = new_table(entries, LAYERS);
    lq_report *report;
    OK(lq_quantize(context, table, FP8, NULL, &report, &error));
    CHECK(whole_layers(table) == 2 && lq_report_converted(report) == 2);
    check_intact(lq_table_find(table, "b.weight"));
    lq_report_free(report);
    free_table_and_data(table);
}

/* Writes the codes over `weight`. */
static lq_status run_in_place(lq_context *context, lq_plan *plan, size_t index, lq_entry *weight, lq_error **error) {
    const lq_step *step = lq_plan_step(plan, index);
    CHECK(step->output_count == OUTPUTS && !strcmp(step->name, weight->name));
    lq_entry outputs[OUTPUTS];
    char small[OUTPUTS][128];
    for (size_t i = 0; i < OUTPUTS; i++) {
        outputs[i] = step->outputs[i];
        outputs[i].data = i == 0 ? weight->data : small[i];
    }
    return lq_run_step(context, plan, index, weight, 1, outputs, OUTPUTS, NULL, error);
}

static void step_by_step(lq_context *context) {
    lq_entry entries[] = {new_layer(0), new_layer(1), new_layer(2)};
    lq_table *table = new_table(entries, LAYERS);
    lq_plan *plan, *revised;
    OK(lq_plan_new(context, table, FP8, &plan, &error));
    lq_table_free(table);
    OK(run_in_place(context, plan, 0, &entries[0], &error));
    FAILS(run_in_place(context, plan, 1, &entries[1], &error), LQ_ERROR_INACCURATE, "b.weight", NULL);
    check_intact(&entries[1]);

    OK(lq_plan_revise(context, plan, &revised, &error));
    lq_plan_free(plan);
    CHECK(lq_plan_step_count(revised) == 1);
    OK(run_in_place(context, revised, 0, &entries[2], &error));
    lq_report *report;
    OK(lq_plan_report(revised, &report, &error));
    CHECK(lq_report_converted(report) == 2);
    lq_report_free(report);
    lq_plan_free(revised);
    free_weights(entries, LAYERS);
}

int main(void) {
    lq_context *context = new_context();
    through_the_table(context);
    step_by_step(context);
    lq_context_free(context);
}
