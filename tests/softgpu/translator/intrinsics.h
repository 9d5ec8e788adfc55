// The types and functions that translated kernels use. This is C.
#pragma once
#include <fenv.h>
#include <math.h>

#include "kernel.h"

typedef uint8_t u8, b8;
typedef uint16_t u16, b16;
typedef uint32_t u32, b32, pred;
typedef uint64_t u64, b64;
typedef unsigned __int128 u128;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef __int128 s128;
typedef float f32;
typedef double f64;

// as_f32 reads a register's bits as a float, and of_f32 gives a float's bits.
#define CASTS(F, U)                                                       \
    typedef union {                                                       \
        F value;                                                          \
        U bits;                                                           \
    } F##_bits;                                                           \
    static inline F as_##F(u64 x) { return (F##_bits){.bits = x}.value; } \
    static inline u64 of_##F(F x) { return (F##_bits){.value = x}.bits; }
CASTS(f32, u32)
CASTS(f64, u64)
#ifdef __FLT16_MAX__  // from GCC 12 on
typedef _Float16 f16;
CASTS(f16, u16)
#endif

// The compiler must not move arithmetic across a change of rounding mode, so operands are read
// afresh after it.
#define FRESH(x)                            \
    ({                                      \
        volatile __typeof__(x) fresh = (x); \
        fresh;                              \
    })
#define ROUNDED(mode, T, expression)       \
    ({                                     \
        fesetround(mode);                  \
        __asm__ volatile("" ::: "memory"); \
        volatile T result = (expression);  \
        fesetround(FE_TONEAREST);          \
        result;                            \
    })

static inline int is_shared(Thread* t, u64 address) {
    return address - (u64)t->shared < SHARED_WINDOW;
}

static inline u64 global(Thread* t, u64 address, int bytes, Access access) {
    t->services->access(t, address, bytes, access);
    return address;
}

static inline u64 generic(Thread* t, u64 address, int bytes, Access access) {
    int local = address >= (u64)t->stack_low && address < (u64)t->stack_high;
    return local || is_shared(t, address) ? address : global(t, address, bytes, access);
}

// cvt, from a float or with .sat
static inline u64 saturate(long double x, long double low, long double high, u64 nan) {
    if (x != x) return nan;
    x = x < low ? low : x > high ? high : x;
    return x < 0 ? (u64)(s64)x : (u64)x;
}

// bfe
static inline u64 extract_field(u64 x, u8 at, u8 length, int width, int is_signed) {
    if (!length) return 0;
    if (at >= width) return is_signed && x >> (width - 1) & 1 ? -1 : 0;
    if (at + length > width) length = width - at;
    x <<= 64 - at - length;
    return is_signed ? (u64)((s64)x >> (64 - length)) : x >> (64 - length);
}

// bfi
static inline u64 insert_field(u64 x, u64 into, u8 at, u8 length) {
    if (at >= 64 || !length) return into;
    u64 mask = (length >= 64 ? -1 : (1ull << length) - 1) << at;
    return (into & ~mask) | (x << at & mask);
}

// prmt
static inline u32 permute(u32 a, u32 b, u32 selectors) {
    u64 bytes = (u64)b << 32 | a;
    u32 result = 0;
    for (int n = 0; n < 4; n++, selectors >>= 4) {
        u8 byte = bytes >> 8 * (selectors & 7);
        result |= (u32)(u8)(selectors & 8 ? (s8)byte >> 7 : byte) << 8 * n;
    }
    return result;
}

// brev
static inline u64 reverse_bits(u64 x, int width) {
    u64 result = 0;
    for (; width--; x >>= 1) result = result << 1 | (x & 1);
    return result;
}

// lop3
static inline u32 look_up(u32 a, u32 b, u32 c, u32 truth_table) {
    u32 result = 0;
    for (int n = 0; n < 8; n++)
        if (truth_table >> n & 1) result |= (n & 4 ? a : ~a) & (n & 2 ? b : ~b) & (n & 1 ? c : ~c);
    return result;
}

// shfl
typedef enum { UP, DOWN, BFLY, IDX } Shuffle;
static inline u32 shuffle(Thread* t, Shuffle mode, u32 x, int b, u32 c, u32 lanes, u64* valid) {
    int lane = t->linear % 32, segment = c >> 8 & 31;
    int first = lane & segment, limit = first | (c & 31 & ~segment);
    b &= 31;
    int sources[] = {
        [UP] = lane - b, [DOWN] = lane + b, [BFLY] = lane ^ b, [IDX] = first | (b & ~segment)};
    *valid = mode == UP ? sources[mode] >= limit : sources[mode] <= limit;
    return t->services->share(t, lanes, x)[*valid ? sources[mode] : lane];
}

// vote
static inline u32 ballot(Thread* t, u32 lanes, int vote) {
    const u64* votes = t->services->share(t, lanes, vote);
    u32 result = 0;
    for (int n = 0; n < 32; n++) result |= (u32)(lanes >> n & votes[n] & 1) << n;
    return result;
}
