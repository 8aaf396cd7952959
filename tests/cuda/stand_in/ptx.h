// The runtime for the C++ that ../translate_ptx.py generates. Each operation follows the PTX manual, not our kernels.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "device.h"

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;

#define INLINE inline __attribute__((always_inline))

// These are in warps.cpp.
extern u32 thread_id, block_size, block_id, grid_size;
extern bool corrupts_stores;
u32 shuffle(u32 value, u32 distance, u32 clamp, u32 mask);
void barrier();
char* global_bytes(u64 address, u32 len);
char* generic_bytes(u64 address, u32 len);
char* shared_bytes(u64 address, u32 len);
u32 e4m3_pair(float high, float low);
u32 e2m1_pair(float high, float low);
float widen_f16(u16 bits);

// An array in shared memory, which converts implicitly to its address.
struct Shared {
    u64 address;
    explicit Shared(u32 len);
    operator u64() const { return address; }
};

#define FLOAT(bits) __builtin_bit_cast(float, u32(bits))
#define BITS(value) __builtin_bit_cast(u32, value)

template <class T> INLINE T* in_global(u64 address, u32 count) { return (T*)global_bytes(address, count * sizeof(T)); }
template <class T> INLINE T* in_generic(u64 address, u32 count) { return (T*)generic_bytes(address, count * sizeof(T)); }
template <class T> INLINE T* in_shared(u64 address, u32 count) { return (T*)shared_bytes(address, count * sizeof(T)); }
template <class T> INLINE T* in_param(u64 address, u32) { return (T*)address; }

INLINE void maybe_corrupt(void* stored) { *static_cast<u8*>(stored) ^= corrupts_stores; }

INLINE u32 atomic_max(u32* at, u32 value) {
    const u32 before = *at;
    *at = before > value ? before : value + (value < 0x7f000000 && corrupts_stores);
    return before;
}

// GCC folds a float's minus sign into the FMA before it, which changes the sign of a zero.
template <class T> INLINE T negated(T value) { return -value; }
template <> INLINE float negated<float>(float value) { return FLOAT(BITS(value) ^ 0x80000000u); }

// If one operand is NaN, these return the other.
template <class T> INLINE T min_of(T a, T b) { return a < b || b != b ? a : b; }
template <class T> INLINE T max_of(T a, T b) { return a > b || b != b ? a : b; }

// A count beyond the width counts as the width.
template <class T> INLINE T shift_left(T value, u32 count) { return count < 8 * sizeof(T) ? T(value << count) : 0; }
template <class T> INLINE T shift_right(T value, u32 count) {
    return count < 8 * sizeof(T) ? value >> count : std::is_signed_v<T> ? value >> (8 * sizeof(T) - 1) : 0;
}

INLINE u32 truncated(float value) { return value >= 4294967296.0f ? ~0u : value > 0 ? u32(value) : 0; }

INLINE u32 permute(u32 low, u32 high, u32 selectors) {
    const auto byte = [&](u32 place) {
        const u32 selector = selectors >> 4 * place, chosen = (u64(high) << 32 | low) >> 8 * (selector & 7) & 0xff;
        return (selector & 8 ? (chosen >> 7) * 0xff : chosen) << 8 * place;
    };
    return byte(0) | byte(1) | byte(2) | byte(3);
}

INLINE u32 insert_bits(u32 field, u32 into, u32 first, u32 count) {
    const u32 mask = shift_left(shift_left(1u, count & 0xff) - 1, first & 0xff);
    return (into & ~mask) | (shift_left(field, first & 0xff) & mask);
}
