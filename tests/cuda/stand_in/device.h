// What the driver's side of the stand-in and the kernels' side know of each other.
#pragma once

#include <functional>
#include <string>

#include "probe.h"

// Thrown at any misuse. The call that meets it counts it, prints it and returns its code.
struct Misuse {
    int code;
    std::string what;
};

// Gives the place where a device address can be read and written.
using Translate = std::function<char*(const void* address)>;

struct Kernel {
    const char* name;
    size_t argument_size;
    // Translates each pointer in the argument.
    void (*translate)(void* argument, const Translate&);
    void (*run)(const void* argument);
};

const Kernel* find_kernel(const std::string& name);
void run_grid(const Kernel& kernel, const void* argument, unsigned blocks, unsigned threads);
