// Runs the real kernel source on the CPU: a warp at a time, with one fiber for each of its lanes.
// The driver's lock is held throughout. This file is compiled with -fsanitize=alignment.

#include <xmmintrin.h>

#include <cstring>
#include <type_traits>

#include "device.h"

// Saves the registers that a call preserves, and continues on another stack.
extern "C" void switch_stack(void** from, void* to);
asm(".text\n.type switch_stack, @function\nswitch_stack:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");

namespace {

constexpr unsigned LANES = 32, STACK_WORDS = 4096;

struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

// Lanes take turns in order, each up to its next shuffle.
struct {
    const Kernel* kernel;
    const void* argument;
    void *scheduler, *suspended[LANES];
    unsigned lane, finished, shuffles[LANES];
    // A lane offers its next value while later ones have yet to take its last, hence two sets.
    unsigned offered[2][LANES], distance[2];
    int fault;
    const char* cause;
    // The odd length keeps the stacks out of each other's cache sets.
    alignas(16) void* stacks[LANES][STACK_WORDS + 40];
} warp;

[[noreturn]] void fault(int code, const char* cause) {
    warp.fault = code, warp.cause = cause;
    switch_stack(&warp.suspended[warp.lane], warp.scheduler);
    __builtin_unreachable();
}

inline void pass_to_next_lane() {
    const unsigned from = warp.lane;
    warp.lane = (from + 1) % LANES;
    threadIdx.x += warp.lane - from;
    switch_stack(&warp.suspended[from], warp.finished == LANES ? warp.scheduler : warp.suspended[warp.lane]);
}

void run_lane() {
    warp.kernel->run(warp.argument);
    if (warp.shuffles[warp.lane] != warp.shuffles[0]) fault(LAUNCH_FAILED, "a lane missed a shuffle");
    ++warp.finished;
    pass_to_next_lane();
}

// Out of line, so that every switch returns to one address and is predicted.
[[gnu::noinline]] unsigned __shfl_xor_sync(unsigned mask, unsigned value, unsigned distance) {
    const unsigned lane = warp.lane, set = warp.shuffles[lane]++ % 2;
    if (lane == 0) warp.distance[set] = distance;
    if (warp.finished || distance != warp.distance[set]) fault(LAUNCH_FAILED, "a lane missed a shuffle");
    if (mask != ~0u || distance >= LANES) fault(LAUNCH_FAILED, "a shuffle is not over one whole warp");
    warp.offered[set][lane] = value;
    pass_to_next_lane();
    return warp.offered[set][lane ^ distance];
}

inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline void atomicMax(unsigned* at, unsigned value) { *at = *at > value ? *at : value; }

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

}  // namespace

extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) { fault(MISALIGNED_ADDRESS, "a misaligned access"); }

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __noinline__ __attribute__((noinline))
#define __forceinline__ inline __attribute__((always_inline))

#include "../../../kernels/loadquant.cu"

namespace {

template <class... T>
void translate_each(const Translate& translate, T*&... pointers) {
    ((pointers = pointers ? reinterpret_cast<T*>(translate(pointers)) : nullptr), ...);
}

void translate_pointers(Gather& g, const Translate& translate) { translate_each(translate, g.first_element, g.out); }

void translate_pointers(Arguments& a, const Translate& translate) {
    for (Matrix* m : {&a.source, &a.target}) {
        translate_each(translate, m->codes, m->block_scales, m->row_scales, m->codebook);
    }
    translate_each(translate, a.column_scales, a.row_amax, a.tables, a.amax);
}

template <class Argument, void (*FUNCTION)(Argument)>
Kernel describe(const char* name) {
    return {name, sizeof(Argument),
            [](void* argument, const Translate& how) { translate_pointers(*static_cast<Argument*>(argument), how); },
            [](const void* argument) { FUNCTION(*static_cast<const Argument*>(argument)); }};
}

#define DESCRIBE(name) describe<Arguments, name##_dense>(#name "_dense"), describe<Arguments, name##_any>(#name "_any"),
const Kernel KERNELS[] = {FOR_EACH_KERNEL(DESCRIBE) describe<Gather, gather>("gather")};

// A GPU keeps subnormals and rounds to nearest, whatever the calling thread does.
struct IeeeMode {
    const unsigned saved = _mm_getcsr();
    IeeeMode() { _mm_setcsr(0x1f80); }
    ~IeeeMode() { _mm_setcsr(saved); }
};

}  // namespace

const Kernel* find_kernel(const std::string& name) {
    for (const Kernel& kernel : KERNELS) {
        if (name == kernel.name) return &kernel;
    }
    return nullptr;
}

void run_grid(const Kernel& kernel, const void* argument, unsigned blocks, unsigned threads) {
    const IeeeMode mode;
    warp.kernel = &kernel, warp.argument = argument, warp.fault = SUCCESS;
    gridDim.x = blocks, blockDim.x = threads;
    // Backwards, since nothing promises a kernel that its blocks run in order.
    for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
        for (unsigned first = 0; first < threads; first += LANES) {
            for (unsigned lane = 0; lane < LANES; ++lane) {
                // What `switch_stack` pops: six registers, then where to go, aligned as after a call.
                warp.stacks[lane][STACK_WORDS] = reinterpret_cast<void*>(run_lane);
                warp.suspended[lane] = &warp.stacks[lane][STACK_WORDS - 6];
                warp.shuffles[lane] = 0;
            }
            threadIdx.x = first, warp.lane = warp.finished = 0;
            switch_stack(&warp.scheduler, warp.suspended[0]);
            if (warp.fault) throw Misuse{warp.fault, std::string(kernel.name) + ": " + warp.cause};
        }
    }
}
