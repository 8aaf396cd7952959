/* Declarations that probe.c shares with the rest of the mock. The error codes match the real driver's. */
#ifndef STAND_IN_PROBE_H
#define STAND_IN_PROBE_H

#include <stddef.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_PTX = 218,
    UNSUPPORTED_PTX_VERSION = 222,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    ILLEGAL_ADDRESS = 700,
    MISALIGNED_ADDRESS = 716,
    LAUNCH_FAILED = 719,
    MAX_DEVICES = 8
};

#ifdef __cplusplus
extern "C" {
#endif

/* Whether cuInit has succeeded. */
int has_started(void);
/* Counts a driver call, and returns the injected error, if any. */
int begin_call(void);
/* The compute capability of `device`, such as 89, or 0 if there is no such device. */
int sm_of(int device);
size_t memory_of_a_device(void);

#ifdef __cplusplus
}
#endif

#endif
