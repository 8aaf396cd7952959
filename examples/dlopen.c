/* Loads the library at run time, so that a program still starts without it.
 * cc examples/dlopen.c -Iinclude -ldl && ./a.out target/release/libloadquant.so */
#include <dlfcn.h>
#include <stdio.h>
#include "loadquant.h"

/* Declares a pointer with the name and type of a function in the header, and looks it up. */
#define LOAD(name)                                  \
    __typeof__(name) *name = dlsym(library, #name); \
    if (!name) return fprintf(stderr, "%s\n", dlerror()), 1

int main(int argc, char **argv) {
    void *library = dlopen(argc > 1 ? argv[1] : "libloadquant.so", RTLD_NOW | RTLD_LOCAL);
    if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
    LOAD(lq_context_new);
    LOAD(lq_context_free);
    LOAD(lq_table_new);
    LOAD(lq_table_free);
    LOAD(lq_quantize);
    LOAD(lq_report_converted);
    LOAD(lq_report_free);
    LOAD(lq_error_message);
    LOAD(lq_error_free);

    static uint16_t weight[256][256]; /* your loader's BF16 tensor */
    lq_entry entry = {.name = "mlp.weight", .data = weight, .byte_len = sizeof weight,
                      .shape = (int64_t[]){256, 256}, .ndim = 2, .dtype = LQ_DTYPE_BF16};
    const char *options = "{\"recipe\": \"all-linear\", \"format\": \"nvfp4\"}";
    lq_context *context = NULL;
    lq_table *table = NULL;
    lq_report *report = NULL;
    lq_error *error = NULL;
    int failed = lq_context_new(&context, &error) || lq_table_new(&entry, 1, &table, &error) ||
                 lq_quantize(context, table, options, NULL, &report, &error);
    if (failed)
        fprintf(stderr, "%s\n", lq_error_message(error));
    else
        printf("converted %zu layer\n", lq_report_converted(report));

    /* Free every object before the code that frees it is unloaded. */
    lq_error_free(error);
    lq_report_free(report);
    lq_table_free(table);
    lq_context_free(context);
    dlclose(library);
    return failed;
}
