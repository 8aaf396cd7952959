/* Plans, converts and inspects one tiny file. */
#define _POSIX_C_SOURCE 200809L
#include <unistd.h>

#include "support.h"

static void write_model(const char *path) {
    const char header[] = "{\"a.weight\": {\"dtype\": \"BF16\", \"shape\": [64, 64], \"data_offsets\": [0, 8192]}}";
    const int64_t shape[2] = {64, 64};
    const uint64_t header_len = strlen(header);
    lq_entry weight = new_weight("a.weight", shape);
    FILE *file = fopen(path, "wb");
    CHECK(file && fwrite(&header_len, 8, 1, file) && fwrite(header, header_len, 1, file));
    CHECK(fwrite(weight.data, weight.byte_len, 1, file) && !fclose(file));
    free_weights(&weight, 1);
}

static int32_t cancel(void *user, const lq_progress *progress) {
    (void)user;
    return progress->bytes_done > 0;
}

/* Another rank has a far larger value. */
static int32_t reduce(void *user, const char *name, uint32_t scope, float *amax, size_t count) {
    CHECK(!strcmp(name, "a.weight") && scope == LQ_AMAX_TENSOR && count == 1);
    ++*(int *)user;
    amax[0] = 448 * 1024;
    return 0;
}

static int holds_float(const char *path, float value) {
    static char bytes[1 << 14];
    FILE *file = fopen(path, "rb");
    CHECK(file);
    size_t len = fread(bytes, 1, sizeof bytes, file);
    CHECK(!fclose(file));
    for (size_t at = 0; at + 4 <= len; at += 4)
        if (!memcmp(bytes + at, &value, 4)) return 1;
    return 0;
}

int main(void) {
    char folder[] = "/tmp/loadquant-files-XXXXXX";
    CHECK(mkdtemp(folder) && !chdir(folder));
    const char *in = "in.safetensors", *out = "out.safetensors";
    lq_context *context = new_context();
    lq_report *report;

    FAILS(lq_plan_file(context, in, MXFP8, &report, &error), LQ_ERROR_IO, NULL, in);
    CHECK(report == NULL);
    write_model(in);
    OK(lq_plan_file(context, in, MXFP8, &report, &error));
    CHECK(lq_report_converted(report) == 1);
    lq_report_free(report);

    lq_hooks hooks = new_hooks(NULL);
    hooks.progress = cancel;
    FAILS(lq_convert_file(context, in, out, MXFP8, &hooks, NULL, &error), LQ_ERROR_CANCELLED, NULL, NULL);
    CHECK(access(out, F_OK) != 0);

    OK(lq_convert_file(context, in, out, MXFP8, NULL, &report, &error));
    CHECK(lq_report_converted(report) == 1);
    lq_report_free(report);
    FAILS(lq_convert_file(context, in, out, MXFP8, NULL, NULL, &error), LQ_ERROR_IO, NULL, out);
    const char *again = "{\"recipe\": \"all-linear\", \"format\": \"nvfp4\", \"overwrite\": true}";
    OK(lq_convert_file(context, in, out, again, NULL, NULL, &error));

    OK(lq_inspect_file(out, in, NULL, &report, &error));
    CHECK(strstr(lq_report_json(report), "\"faults\":[]") && strstr(lq_report_text(report), "nvfp4"));
    CHECK(strstr(lq_report_json(report), "\"a.weight\""));
    lq_report_free(report);

    int reductions = 0;
    hooks = new_hooks(&reductions);
    hooks.reduce_amax = reduce;
    const char *fp8 =
        "{\"recipe\": \"all-linear\", \"format\": \"fp8\", \"overwrite\": true, \"allow_inaccurate\": true}";
    OK(lq_convert_file(context, in, out, fp8, &hooks, NULL, &error));
    CHECK(reductions == 1 && holds_float(out, 1024));

    lq_context_free(context);
    /* Removing the folder shows that no temporary file was left. */
    CHECK(!remove(in) && !remove(out) && !rmdir(folder));
    return 0;
}
