// The interface between the mock's driver API and its kernel emulator.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "probe.h"

// Thrown on any API misuse. The call that catches it counts it, prints it and returns its code.
struct Misuse {
    int code;
    const char* what;
};

struct Kernel {
    const char* name;
    size_t argument_size;
    unsigned max_threads;
    void (*run)(char* argument);
};

// A live device allocation and its backing bytes. `len` is 0 if there is no allocation.
struct Span {
    uintptr_t address;
    size_t len;
    char* bytes;
};

Span span_at(int device, uintptr_t address);
// `text` is the PTX from its `.address_size` on. The driver loads no other.
bool add_module(const char* text, std::initializer_list<Kernel> kernels);
void run_grid(const Kernel& kernel, char* argument, int device, unsigned blocks, unsigned threads);
