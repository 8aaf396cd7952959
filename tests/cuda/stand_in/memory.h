// Device and pinned memory. Host access to a device address faults. The bytes are stored in a shadow mapping between
// two guard pages, which only copies and kernels can access.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>

#include "device.h"

class Allocation {
public:
    static constexpr int HOST = -1;
    const int device;
    const size_t len;

    Allocation(int device, size_t len) : device(device), len(len), span(round_up(len, PAGE) + 2 * PAGE) {
        mapping = static_cast<char*>(mmap(nullptr, 2 * span, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        if (mapping == MAP_FAILED || mprotect(mapping + PAGE, span - 2 * PAGE, PROT_READ | PROT_WRITE) != 0) {
            throw Misuse{OUT_OF_MEMORY, "the mock itself is out of memory"};
        }
        // A driver aligns to 256. The kernels need only 16, which puts the guard page nearer the end.
        bytes = mapping + span - PAGE - round_up(len, 16);
        memset(mapping + PAGE, GARBAGE, span - 2 * PAGE);
    }
    Allocation(const Allocation&) = delete;
    ~Allocation() { munmap(mapping, 2 * span); }

    uintptr_t address() const { return reinterpret_cast<uintptr_t>(device == HOST ? bytes : bytes + span); }
    char* at(uintptr_t inside) const { return bytes + (inside - address()); }

    // The guard pages miss a write that is only just outside.
    bool has_clean_margins() const {
        const auto is_garbage = [](char byte) { return byte == GARBAGE; };
        return std::all_of(mapping + PAGE, bytes, is_garbage) &&
               std::all_of(bytes + len, mapping + span - PAGE, is_garbage);
    }

private:
    static constexpr size_t PAGE = 4096;
    static constexpr char GARBAGE = 0x7b;
    static size_t round_up(size_t len, size_t unit) { return (len + unit - 1) / unit * unit; }

    const size_t span;
    char *mapping, *bytes;
};
