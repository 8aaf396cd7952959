/* The driver calls that need no context. This file also compiles alone, with mingw, as nvcuda.dll.
 * ../stand_in.py lists the environment variables, which are read at each call. */

#include "probe.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

static atomic_llong calls, first_failing, failing_count;
static atomic_int failure, is_initialised;

static long long setting(const char *name, long long otherwise) {
    const char *text = getenv(name);
    return text ? strtoll(text, NULL, 10) : otherwise;
}

/* Fails `count` calls with `error`, from the `nth` from now; the next call is the first. */
EXPORT void mock_fail(long long nth, long long count, int error) {
    first_failing = calls + nth;
    failing_count = count;
    failure = error;
}

EXPORT long long mock_calls(void) { return calls; }

static int injected_failure(void) {
    const long long call = ++calls;
    if (call == setting("STAND_IN_FAIL_AT", 0)) return (int)setting("STAND_IN_ERROR", OUT_OF_MEMORY);
    return call >= first_failing && call - first_failing < failing_count ? failure : SUCCESS;
}

int has_started(void) { return is_initialised; }

int begin_call(void) {
    const int error = injected_failure();
    return error ? error : is_initialised ? SUCCESS : NOT_INITIALIZED;
}

int sm_of(int device) {
    char *list = getenv("STAND_IN_SM");
    long sm = 0;
    if (!list) list = "120";
    for (int index = 0; index <= device && device < MAX_DEVICES; ++index) {
        sm = strtol(list, &list, 10);
        list += *list == ',';
    }
    return (int)sm;
}

size_t memory_of_a_device(void) { return (size_t)setting("STAND_IN_MEMORY", 24ll << 30); }

static int begin_device_call(int device) {
    const int error = begin_call();
    return error ? error : sm_of(device) ? SUCCESS : INVALID_DEVICE;
}

EXPORT int cuInit(unsigned flags) {
    int error = injected_failure();
    if (!error) error = flags ? INVALID_VALUE : (int)setting("STAND_IN_INIT_ERROR", sm_of(0) ? SUCCESS : NO_DEVICE);
    if (!error) is_initialised = 1;
    return error;
}

EXPORT int cuDriverGetVersion(int *version) {
    const int error = injected_failure();
    if (!error) *version = 12080;
    return error;
}

EXPORT int cuDeviceGetCount(int *count) {
    const int error = begin_call();
    if (!error) for (*count = 0; sm_of(*count); ++*count) {}
    return error;
}

EXPORT int cuDeviceGet(int *device, int ordinal) {
    const int error = begin_device_call(ordinal);
    if (!error) *device = ordinal;
    return error;
}

EXPORT int cuDeviceGetName(char *name, int len, int device) {
    const int error = begin_device_call(device);
    if (!error) snprintf(name, (size_t)len, "Mock GPU %d", device);
    return error;
}

EXPORT int cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { MAJOR = 75, MINOR = 76 };
    const int error = begin_device_call(device);
    if (error) return error;
    if (attribute != MAJOR && attribute != MINOR) return INVALID_VALUE;
    *value = attribute == MAJOR ? sm_of(device) / 10 : sm_of(device) % 10;
    return SUCCESS;
}

EXPORT int cuDeviceTotalMem_v2(size_t *bytes, int device) {
    const int error = begin_device_call(device);
    if (!error) *bytes = memory_of_a_device();
    return error;
}
