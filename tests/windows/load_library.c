/* Loads a copy of the DLL at run time from a non-ASCII folder, as ctypes does, and converts a file in that folder. */
#include <stdio.h>
#include <windows.h>

#include "loadquant.h"

#define LOAD(name)                                                   \
    __typeof__(name) *name = (void *)GetProcAddress(library, #name); \
    if (!name) return fprintf(stderr, #name " is not exported\n"), 1

int main(void) {
    HMODULE library = LoadLibraryW(L".\\模型 é\\_native.dll");
    if (!library) return fprintf(stderr, "LoadLibraryW failed with %lu\n", GetLastError()), 1;
    LOAD(lq_context_new);
    LOAD(lq_context_free);
    LOAD(lq_convert_file);
    LOAD(lq_error_message);

    lq_context *context = NULL;
    lq_error *error = NULL;
    const char *in = u8"模型 é\\in.safetensors", *out = u8"模型 é\\выход.safetensors";
    if (lq_context_new(&context, &error) ||
        lq_convert_file(context, in, out, "{\"format\": \"fp8\"}", NULL, NULL, &error))
        return fprintf(stderr, "%s\n", lq_error_message(error)), 1;
    lq_context_free(context);
    return !FreeLibrary(library);
}
