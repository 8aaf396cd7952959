/* An engine writes a profile with nothing but stdio. The calibrated bytes are the same in place, and in any rounding mode. */
#define _POSIX_C_SOURCE 200809L
#include <fenv.h>
#include <unistd.h>

#include "formats.h"

enum { ROWS = 2304, WIDTH = 512 };

static void write_profile(FILE *file) {
    static const char HEADER[] =
        "{\"__metadata__\": {\"loadquant.profile\": \"1\"},"
        "\"tokens/a.weight\": {\"dtype\": \"I64\", \"shape\": [], \"data_offsets\": [0, 8]},"
        "\"amax/a.weight\": {\"dtype\": \"F32\", \"shape\": [], \"data_offsets\": [8, 12]},"
        "\"energy/a.weight\": {\"dtype\": \"F32\", \"shape\": [512], \"data_offsets\": [12, 2060]},"
        "\"directions/a.weight\": {\"dtype\": \"F32\", \"shape\": [512, 1], \"data_offsets\": [2060, 4108]}}";
    const uint64_t header_len = sizeof HEADER - 1, tokens = 4096;
    float amax = 30, energy[WIDTH], direction[WIDTH];
    for (int column = 0; column < WIDTH; column++) {
        energy[column] = 1 + column % 7 + 40 * (column % 16 == 0); /* Smoothing gains on such columns. */
        direction[column] = (column % 19 - 9) / 10.0f;
    }
    CHECK(fwrite(&header_len, 8, 1, file) && fwrite(HEADER, header_len, 1, file) && fwrite(&tokens, 8, 1, file));
    CHECK(fwrite(&amax, 4, 1, file) && fwrite(energy, sizeof energy, 1, file) && fwrite(direction, sizeof direction, 1, file));
    CHECK(!fclose(file));
}

static lq_table *calibrated(lq_context *context, lq_entry *weight, size_t kind, const char *profile, int threads) {
    char options[512];
    snprintf(options, sizeof options,
             "{\"recipe\": \"all-linear\", \"dialect\": \"%s\", \"format\": \"%s\", \"profile\": \"%s\", \"threads\": %d,"
             "\"smooth\": true}",
             LAYOUTS[kind].dialect, LAYOUTS[kind].format, profile, threads);
    lq_table *table = new_table(weight, 1);
    lq_report *report;
    OK(lq_quantize(context, table, options, NULL, &report, &error));
    CHECK(strstr(lq_report_json(report), "\"output_error\""));
    lq_report_free(report);
    return table;
}

int main(void) {
    static const int64_t SHAPE[] = {ROWS, WIDTH};
    char path[] = "/tmp/loadquant-profile-XXXXXX";
    write_profile(fdopen(mkstemp(path), "wb"));
    lq_context *context;
    OK(lq_context_new(&context, &error));
    for (size_t kind = 0; kind < sizeof LAYOUTS / sizeof *LAYOUTS; kind++) {
        lq_entry source = new_weight("a.weight", SHAPE), writable = new_weight("a.weight", SHAPE);
        memcpy(writable.data, source.data, source.byte_len);
        writable.flags = LQ_ENTRY_OVERWRITE;
        lq_table *expected = calibrated(context, &source, kind, path, 1);
        CHECK(!fesetround(FE_UPWARD));
        lq_table *in_place = calibrated(context, &writable, kind, path, 3);
        CHECK(!fesetround(FE_TONEAREST));
        check_same_table(in_place, expected);
        lq_table_free(expected);
        lq_table_free(in_place);
        free(source.data);
        free(writable.data);
    }
    lq_context_free(context);
    return unlink(path);
}
