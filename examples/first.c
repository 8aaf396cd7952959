/* cc examples/first.c -Iinclude -Ltarget/release -lloadquant -Wl,-rpath,$PWD/target/release */
#include <stdio.h>
#include "loadquant.h"

int main(void) {
    static uint16_t weight[256][256]; /* your loader's BF16 tensor */
    lq_entry entry = {.name = "mlp.weight", .data = weight, .byte_len = sizeof weight,
                      .shape = (int64_t[]){256, 256}, .ndim = 2, .dtype = LQ_DTYPE_BF16};
    const char *options = "{\"recipe\": \"all-linear\", \"format\": \"mxfp8\"}";
    lq_context *context = NULL;
    lq_table *table = NULL;
    lq_error *error = NULL;
    int failed = lq_context_new(&context, &error) || lq_table_new(&entry, 1, &table, &error) ||
                 lq_quantize(context, table, options, NULL, NULL, &error);
    if (failed)
        fprintf(stderr, "%s\n", lq_error_message(error));
    else
        printf("%zu bytes became %zu\n", sizeof weight, (size_t)lq_table_find(table, "mlp.weight")->byte_len);
    lq_error_free(error);
    lq_table_free(table);
    lq_context_free(context);
    return failed;
}
