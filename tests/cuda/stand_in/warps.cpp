// Runs a translated kernel on the CPU, one block at a time, with a fiber per thread. A warp runs until it exits or
// reaches a barrier, and its lanes run one after another up to each shuffle. The driver's lock is held throughout.

#include <xmmintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iterator>

#include "ptx.h"

// Saves the registers that a call preserves, and continues on another stack.
extern "C" void switch_stack(void** from, void* to);
asm(".text\n.type switch_stack, @function\nswitch_stack:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");

u32 thread_id, block_size, block_id, grid_size;
bool corrupts_stores;

namespace {

constexpr u32 LANES = 32, MAX_THREADS = 1024, STACK_WORDS = 4096, SHARED_BYTES = 128 << 10;

// Where a lane has stopped.
enum Stop { SHUFFLE, BARRIER, END };

struct {
    const Kernel* kernel;
    char* argument;
    int device;
    void *scheduler, *suspended[MAX_THREADS];
    // What the first lane of the running warp has stopped at. The others must do the same.
    Stop stop;
    u32 distance;
    // Double-buffered, because a lane publishes its next value before later lanes have read its previous one.
    u32 offered[2][LANES], shuffles[MAX_THREADS];
    Misuse fault;
    // A cache of recently used allocations, which avoids most lookups.
    Span spans[8];
    u32 oldest_span;
    // The odd length keeps the stacks out of each other's cache sets.
    alignas(16) void* stacks[MAX_THREADS][STACK_WORDS + 40];
} block;

// This has the arrays of all kernels.
alignas(16) char shared_memory[SHARED_BYTES];
struct { u32 start, len; } shared_arrays[16];
u32 shared_count, shared_used;

[[noreturn]] void fault(int code, const char* cause) {
    block.fault = {code, cause};
    switch_stack(&block.suspended[thread_id], block.scheduler);
    __builtin_unreachable();
}

inline void pass_to_next_lane(Stop stop, u32 distance) {
    const u32 from = thread_id, lane = from % LANES;
    if (lane == 0) block.stop = stop, block.distance = distance;
    if (stop != block.stop || distance != block.distance) fault(LAUNCH_FAILED, "a lane missed a shuffle or a barrier");
    thread_id = from - lane + (lane + 1) % LANES;
    switch_stack(&block.suspended[from], lane == LANES - 1 && stop != SHUFFLE ? block.scheduler : block.suspended[thread_id]);
}

void run_thread() {
    block.kernel->run(block.argument);
    pass_to_next_lane(END, 0);
}

void run_block() {
    for (u32 thread = 0; thread < block_size; ++thread) {
        // What `switch_stack` pops: six registers, then where to go, aligned as after a call.
        block.stacks[thread][STACK_WORDS] = reinterpret_cast<void*>(run_thread);
        block.suspended[thread] = &block.stacks[thread][STACK_WORDS - 6];
        block.shuffles[thread] = 0;
    }
    memset(shared_memory, 0x7b, shared_used);
    const u32 warps = block_size / LANES;
    for (u32 ended = 0; ended < warps;) {
        for (u32 turn = 0; turn < warps; ++turn) {
            // Alternate the warp order between blocks, to expose missing barriers.
            thread_id = LANES * (block_id % 2 ? turn : warps - 1 - turn);
            switch_stack(&block.scheduler, block.suspended[thread_id]);
            if (block.fault.code) throw block.fault;
            ended += block.stop == END;
        }
        if (ended % warps) throw Misuse{LAUNCH_FAILED, "a warp missed a barrier"};
    }
}

// A GPU keeps subnormals and rounds to nearest, whatever the calling thread does.
struct IeeeMode {
    const unsigned saved = _mm_getcsr();
    IeeeMode() { _mm_setcsr(0x1f80); }
    ~IeeeMode() { _mm_setcsr(saved); }
};

// The code of the nearest finite value; of two as near, the even one.
template <u32 MANTISSA, int BIAS, u32 LARGEST_CODE>
u32 nearest_code(float magnitude) {
    static const struct Midpoints {
        float above[LARGEST_CODE];
        Midpoints() {
            const auto value = [](u32 code) {
                const u32 exponent = code >> MANTISSA, fraction = code % (1 << MANTISSA) + (exponent ? 1 << MANTISSA : 0);
                return std::ldexp(float(fraction), std::max(int(exponent), 1) - BIAS - int(MANTISSA));
            };
            for (u32 code = 0; code < LARGEST_CODE; ++code) above[code] = (value(code) + value(code + 1)) / 2;
        }
    } midpoints;
    const u32 code = std::lower_bound(midpoints.above, midpoints.above + LARGEST_CODE, magnitude) - midpoints.above;
    return code + (code < LARGEST_CODE && magnitude == midpoints.above[code] ? code % 2 : 0);
}

u32 e4m3(float value) { return value != value ? 0x7f : nearest_code<3, 7, 0x7e>(std::fabs(value)) | std::signbit(value) << 7; }
u32 e2m1(float value) { return value != value ? 7 : nearest_code<1, 1, 7>(std::fabs(value)) | std::signbit(value) << 3; }

}  // namespace

u32 e4m3_pair(float high, float low) { return e4m3(high) << 8 | e4m3(low); }
u32 e2m1_pair(float high, float low) { return e2m1(high) << 4 | e2m1(low); }
float widen_f16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

u32 shuffle(u32 value, u32 distance, u32 clamp, u32 mask) {
    if (mask != ~0u || clamp != LANES - 1 || distance >= LANES) fault(LAUNCH_FAILED, "a shuffle is not over one whole warp");
    const u32 lane = thread_id % LANES, set = block.shuffles[thread_id]++ % 2;
    block.offered[set][lane] = value;
    pass_to_next_lane(SHUFFLE, distance);
    return block.offered[set][lane ^ distance];
}

void barrier() { pass_to_next_lane(BARRIER, 0); }

char* global_bytes(u64 address, u32 len) {
    if (address % len) fault(MISALIGNED_ADDRESS, "a misaligned access");
    const auto holds = [&](const Span& span) { return address >= span.address && address + len <= span.address + span.len; };
    Span* span = std::find_if(block.spans, std::end(block.spans), holds);
    if (span == std::end(block.spans)) {
        *(span = &block.spans[block.oldest_span++ % 8]) = span_at(block.device, address);
        if (!holds(*span)) fault(ILLEGAL_ADDRESS, "a kernel reached outside the live memory of its device");
    }
    return span->bytes + (address - span->address);
}

char* generic_bytes(u64 address, u32 len) {
    const bool is_argument = address - u64(block.argument) <= block.kernel->argument_size - len;
    return is_argument ? reinterpret_cast<char*>(address) : global_bytes(address, len);
}

Shared::Shared(u32 len) : address(shared_used) { shared_arrays[shared_count++] = {shared_used, len}, shared_used += len + 64; }

char* shared_bytes(u64 address, u32 len) {
    const auto holds = [&](const auto& array) { return address - array.start <= array.len - len; };
    if (address % len || std::none_of(shared_arrays, shared_arrays + shared_count, holds)) {
        fault(ILLEGAL_ADDRESS, "a kernel reached outside its shared memory");
    }
    return shared_memory + address;
}

void run_grid(const Kernel& kernel, char* argument, int device, unsigned blocks, unsigned threads) {
    const IeeeMode mode;
    const char* corrupted = getenv("STAND_IN_WRONG");
    corrupts_stores = corrupted && strcmp(corrupted, kernel.name) == 0;
    block.kernel = &kernel, block.argument = argument, block.device = device, block.fault = {};
    std::fill(block.spans, std::end(block.spans), Span{});
    grid_size = blocks, block_size = threads;
    // Backwards, since nothing promises a kernel that its blocks run in order.
    for (block_id = blocks; block_id-- > 0;) run_block();
}
