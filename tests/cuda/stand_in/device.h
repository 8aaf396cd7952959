// What the driver's side of the stand-in and the kernels' side know of each other.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "probe.h"

// Thrown at any misuse. The call that meets it counts it, prints it and returns its code.
struct Misuse {
    int code;
    const char* what;
};

struct Kernel {
    const char* name;
    size_t argument_size;
    unsigned most_threads;
    void (*run)(char* argument);
};

// A live allocation of a device, and where its bytes lie. Its length is 0 if there is none.
struct Span {
    uintptr_t address;
    size_t len;
    char* bytes;
};

Span span_at(int device, uintptr_t address);
// `text` is the PTX from its `.address_size` on. The driver loads no other.
bool add_module(const char* text, std::initializer_list<Kernel> kernels);
void run_grid(const Kernel& kernel, char* argument, int device, unsigned blocks, unsigned threads);
