/* CUDA's device functions, as its programming guide defines them. Only one thread runs at a time,
 * so atomics are plain. Those on floats are left out: their order would change results. */
#ifndef OW_SHIM_INTRINSICS_H
#define OW_SHIM_INTRINSICS_H

#include <math.h>

#include <algorithm>
#include <bit>
#include <concepts>
#include <type_traits>

#include "shim/threads.h"

// NOLINTBEGIN(bugprone-reserved-identifier)

/* ---- Blocks ---- */

inline void __syncthreads() {
    shim::barrier(false);
}

inline int __syncthreads_or(int vote) {
    return shim::barrier(vote) > 0;
}

inline void __threadfence_system() {}

/* ---- Warps ---- */

inline void __syncwarp(unsigned mask = ~0u) {
    shim::gather(mask, char{});
}

template <typename T> T __shfl_sync(unsigned mask, T value, int from, int width = shim::WARP) {
    return shim::gather(mask, value)[(shim::lane() & -width) + (from & (width - 1))];
}

template <typename T> T __shfl_xor_sync(unsigned mask, T value, int flips) {
    return shim::gather(mask, value)[shim::lane() ^ flips];
}

template <typename T> T __shfl_up_sync(unsigned mask, T value, int by, int width = shim::WARP) {
    return shim::gather(mask, value)[shim::lane() - (shim::lane() % width >= by ? by : 0)];
}

template <typename T> T __shfl_down_sync(unsigned mask, T value, int by, int width = shim::WARP) {
    return shim::gather(mask, value)[shim::lane() + (shim::lane() % width + by < width ? by : 0)];
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
    const auto votes = shim::gather(mask, vote);
    unsigned lanes = 0;
    for (int lane = 0; lane < shim::WARP; lane++)
        lanes |= (votes[lane] ? 1u : 0u) << lane;
    return lanes & mask;
}

template <std::integral T> unsigned __match_any_sync(unsigned mask, T value) {
    const auto values = shim::gather(mask, value);
    unsigned lanes = 0;
    for (int lane = 0; lane < shim::WARP; lane++)
        lanes |= (values[lane] == value ? 1u : 0u) << lane;
    return lanes & mask;
}

/* ---- Memory ---- */

template <typename T>
concept shim_atomic =
    std::same_as<T, int> || std::same_as<T, unsigned> || std::same_as<T, unsigned long long>;

template <shim_atomic T> T atomicExch(T *at, std::type_identity_t<T> value) {
    const T old = *at;
    *at = value;
    return old;
}

template <shim_atomic T> T atomicAdd(T *at, std::type_identity_t<T> value) {
    return atomicExch(at, *at + value);
}

template <shim_atomic T>
T atomicCAS(T *at, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
    return atomicExch(at, *at == expected ? value : *at);
}

/* ---- Numbers ---- */

using std::max, std::min;

inline int __popc(unsigned bits) {
    return std::popcount(bits);
}

inline int __clz(int bits) {
    return std::countl_zero((unsigned)bits);
}

inline int __ffs(int bits) {
    return __builtin_ffs(bits);
}

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned long long)((__uint128_t)a * b >> 64);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const uint64_t bytes = (uint64_t)high << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; i++)
        result |= (unsigned)(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

inline float __uint_as_float(unsigned bits) {
    return std::bit_cast<float>(bits);
}

inline unsigned __float_as_uint(float value) {
    return std::bit_cast<unsigned>(value);
}

inline double rsqrt(double value) {
    return 1 / sqrt(value);
}

// NOLINTEND(bugprone-reserved-identifier)

#endif
