/* Compiler attributes and integer helpers. */
#ifndef OW_BASE_BASE_H
#define OW_BASE_BASE_H

#include <assert.h>
#include <stdalign.h>

#include <opwright/core.h>

static_assert(sizeof(void *) == 8, "Opwright needs a 64-bit target");
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "Opwright needs a little-endian target");

/* For bodies that constant arguments specialise. In a build for checking, copies only cost time. */
#if defined(__OPTIMIZE__) && !defined(OW_SANITIZED)
#define OW_INLINE static inline __attribute__((always_inline))
#else
#define OW_INLINE static inline
#endif

#define OW_PRINTF(format_at, values_at) __attribute__((format(printf, format_at, values_at)))

/* For helpers that CUDA kernels call too. */
#ifdef __CUDACC__
#define OW_HOST_DEVICE static inline __host__ __device__
#else
#define OW_HOST_DEVICE static inline
#endif

/* Before a loop with a small constant trip count, so that the arrays it indexes are registers. */
#if defined(__CUDACC__)
#define OW_UNROLL _Pragma("unroll")
#elif defined(OW_SANITIZED)
#define OW_UNROLL /* instrumenting the unrolled tiles takes clang many minutes */
#elif defined(__clang__)
#pragma clang diagnostic ignored "-Wpass-failed" /* where a count is not constant after all */
#define OW_UNROLL _Pragma("clang loop unroll(full)")
#else
#define OW_UNROLL _Pragma("GCC unroll 32")
#endif

#define OW_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

/* What the checks have already made sure of. The compiler and the analyser may rely on it. */
#define OW_ASSUME(condition) ((condition) ? (void)0 : __builtin_unreachable())

enum { OW_CACHE_LINE = 64 };

OW_HOST_DEVICE int64_t ow_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

OW_HOST_DEVICE int64_t ow_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

OW_HOST_DEVICE int64_t ow_abs(int64_t a) {
    return a < 0 ? -a : a;
}

/* The next three take a >= 0 and b > 0. */
OW_HOST_DEVICE int64_t ow_ceil_div(int64_t a, int64_t b) {
    OW_ASSUME(b > 0);
    return a / b + (a % b != 0);
}

OW_HOST_DEVICE int64_t ow_round_up(int64_t a, int64_t b) {
    return ow_ceil_div(a, b) * b;
}

/* Where part i starts when a items are cut into b parts whose sizes differ by at most one. */
OW_HOST_DEVICE int64_t ow_part_start(int64_t a, int64_t b, int64_t i) {
    OW_ASSUME(b > 0);
    return i * (a / b) + ow_min(i, a % b);
}

/* a * b for sizes of workspace, capped so that sums of them cannot overflow. No machine has the
 * memory for a capped size. */
static inline int64_t ow_capped_product(int64_t a, int64_t b) {
    int64_t product;
    const int64_t cap = INT64_C(1) << 48;
    return __builtin_mul_overflow(a, b, &product) ? cap : ow_min(product, cap);
}

/* The stride for rows of `bytes`: an odd number of cache lines, so that neighbouring rows fall
 * into different sets. */
static inline int64_t ow_skewed_stride(int64_t bytes) {
    return ow_round_up(bytes, OW_CACHE_LINE) | OW_CACHE_LINE;
}

/* at + stride, for unrolled loops, where gcc would keep a pointer for each turn on the stack. The
 * result may lie outside any object. */
static inline char *ow_stride_on(const char *at, int64_t stride) {
    uintptr_t next = (uintptr_t)at + (uintptr_t)stride;
    __asm__("" : "+r"(next));
    return (char *)next; // NOLINT(performance-no-int-to-ptr)
}

/* Prefetches into L2. The address is an integer because it may lie outside any object. */
static inline void ow_prefetch(uintptr_t address) {
    __builtin_prefetch((const void *)address, 0, 2); // NOLINT(performance-no-int-to-ptr)
    __asm__ volatile(""); /* or gcc deletes a loop that only prefetches */
}

/* The same into L1, for what is read at once. */
static inline void ow_prefetch_near(uintptr_t address) {
    __builtin_prefetch((const void *)address, 0, 3); // NOLINT(performance-no-int-to-ptr)
}

/* In bytes, for each of several streams. The hardware prefetches what lies further ahead. */
enum { OW_STREAM_LEAD = 512 };

/* In bytes, for a single stream that is used once: far enough to hide the latency of memory, and
 * less where it goes into L1. */
enum { OW_FAR_LEAD = 8192, OW_NEAR_LEAD = 2048 };

static inline void ow_prefetch_span(uintptr_t start, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += OW_CACHE_LINE)
        ow_prefetch(start + (uintptr_t)at);
}

/* Gives `i` the position of each set bit of a uint64_t, from the lowest. */
#define OW_FOR_EACH_BIT(i, mask)                                                                   \
    for (uint64_t i##_left = (mask); i##_left; i##_left &= i##_left - 1)                           \
        for (int i = __builtin_ctzll(i##_left), i##_once = 1; i##_once; i##_once = 0)

#endif
