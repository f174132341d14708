/* The vector layer. A file named *.simd.c is compiled once per vector ISA against this header.
 *
 * `vf` is VF_LANES floats, `vi` and `vu` as many (u)int32; C's operators work on them, and a
 * cast between them keeps the bits. Each ISA's header supplies:
 *
 *   vf_splat, vi_splat      one value in every lane
 *   vf_load, vf_store       VF_LANES elements of f32, bf16 or f16, converted as base/half.h says
 *   vf_fma(a, b, c)         a * b + c, rounded once where the ISA can
 *   vf_greater, vf_is_nan   a `vmask`, for vf_select(mask, if_set, if_clear)
 *   vf_round                to the nearest int32, ties to even, for |x| < 2^22
 *   vf_min, vf_max          the second argument if either is NaN
 *   vf_permute(value, from) lane i takes lane from[i] mod VF_LANES
 *   vf_unify_nan            every NaN becomes OW_F32_NAN
 *   vi_max, vi_store_int8
 *   vf_transpose            VF_LANES vectors as a square matrix
 *   vd_widen(value, half)   the low (0) or high (1) lanes as a `vd` of VD_LANES doubles
 *   vd_greater              a mask for vf_select, on doubles cast to `vf`
 *
 * Only non-temporal stores need alignment. A dtype should be a constant, so that its branches
 * fold. */
#ifndef OW_SIMD_SIMD_H
#define OW_SIMD_SIMD_H

#include "base/dtype.h"
#include "base/half.h"

#if defined(__AVX512F__)
#include "simd/avx512.h"
#elif defined(__AVX2__)
#include "simd/avx2.h"
#elif defined(OW_TIER_NEON)
#include "simd/neon.h"
#else
#include "simd/portable.h"
#endif

/* The first `count` lanes, count in [0, VF_LANES]. Other lanes load as 0, and the memory behind
 * them is not touched. An ISA with masks brings its own. */
#ifndef OW_SIMD_HAS_MASKS

OW_INLINE vf vf_load_part(const void *from, opw_dtype dtype, int64_t count) {
    char lanes[sizeof(vf)] = {0};
    memcpy(lanes, from, (size_t)count * opw_dtype_size(dtype));
    return vf_load(lanes, dtype);
}

OW_INLINE void vf_store_part(void *to, opw_dtype dtype, vf value, int64_t count) {
    char lanes[sizeof(vf)];
    vf_store(lanes, dtype, value);
    memcpy(to, lanes, (size_t)count * opw_dtype_size(dtype));
}

OW_INLINE void vi_store_int8_part(int8_t *to, vi value, int64_t count) {
    int8_t lanes[VF_LANES];
    vi_store_int8(lanes, value);
    memcpy(to, lanes, (size_t)count);
}

/* `count` is in bytes, and may be more than a vector has. */
OW_INLINE vi vi_load_bytes(const void *from, int64_t count) {
    vi value = {0};
    if (count >= (int64_t)sizeof value)
        memcpy(&value, from, sizeof value);
    else
        memcpy(&value, from, (size_t)count);
    return value;
}

#endif

/* A non-temporal store bypasses the caches, so the line is not read first. It needs an
 * aligned address, and vf_fence_nontemporal before another thread may read there. */
#ifndef OW_SIMD_HAS_NONTEMPORAL
OW_INLINE void vf_store_nontemporal(void *to, opw_dtype dtype, vf value) {
    vf_store(to, dtype, value);
}
#endif

OW_INLINE void vf_fence_nontemporal(void) {
#ifdef OW_SIMD_HAS_NONTEMPORAL
    _mm_sfence();
#endif
}

/* sum + a * b, for an accumulator that should keep its register. On AVX2 it is assembly, because
 * gcc otherwise copies the accumulators of a tile between registers, and spills one. */
OW_INLINE vf vf_accumulate(vf sum, vf a, vf b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#else
    return vf_fma(a, b, sum);
#endif
}

/* a * b + c, rounded once on every ISA. Without the instruction it is slow. */
OW_INLINE vf vf_fused(vf a, vf b, vf c) {
#ifdef OW_SIMD_PORTABLE_H
    for (int lane = 0; lane < VF_LANES; lane++)
        c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
    return c;
#else
    return vf_fma(a, b, c);
#endif
}

/* 0, 1, 2, ... */
OW_INLINE vi vi_lanes(void) {
    vi lanes;
    OW_UNROLL
    for (int lane = 0; lane < VF_LANES; lane++)
        lanes[lane] = lane;
    return lanes;
}

OW_INLINE vf vi_to_float(vi value) {
    return __builtin_convertvector(value, vf);
}

/* The lanes below `count`, which may be any number. */
OW_INLINE vmask vmask_below(int64_t count) {
#ifdef OW_SIMD_HAS_MASKS
    return vmask_first(ow_min(ow_max(count, 0), VF_LANES));
#else
    return vf_greater(vf_splat((float)count), vi_to_float(vi_lanes()));
#endif
}

OW_INLINE vf vf_broadcast_lane(vf value, int lane) {
    return vf_permute(value, vi_splat(lane));
}

/* Moves the lanes up by `by`, or down if it is negative. Zeros come in. */
OW_INLINE vf vf_shift(vf value, int by) {
    const vi from = vi_lanes() - by;
    return (vf)((vi)vf_permute(value, from) & (from >= 0) & (from < VF_LANES));
}

/* The inclusive prefix sum of the lanes (direction 1), or their suffix sum (-1). It is Sklansky's
 * scan: in groups that double, one half adds the other's total, so only the last rounds cross the
 * 128-bit lanes. */
OW_INLINE vf vf_running_sum(vf value, int direction) {
    OW_UNROLL
    for (int half = 1; half < VF_LANES; half *= 2) {
        const vi group = vi_lanes() & -2 * half, is_upper = (vi_lanes() & half) != 0;
        value += direction > 0 ? (vf)((vi)vf_permute(value, group + half - 1) & is_upper)
                               : (vf)((vi)vf_permute(value, group + half) & ~is_upper);
    }
    return value;
}

typedef struct vf_pair {
    vf x, y;
} vf_pair;

/* Lane i takes lane from[i] of the two vectors laid end to end. */
OW_INLINE vf vf_permute_two(vf low, vf high, vi from) {
#ifdef __AVX512F__
    return _mm512_permutex2var_ps(low, (__m512i)from, high);
#elif !defined(__clang__)
    return __builtin_shuffle(low, high, from);
#else
    return vf_select(vf_greater(vf_splat(VF_LANES), vi_to_float(from)), vf_permute(low, from),
                     vf_permute(high, from));
#endif
}

/* The even and the odd lanes of two consecutive vectors. */
OW_INLINE vf_pair vf_unzip(vf low, vf high) {
    const vi even = 2 * vi_lanes();
    return (vf_pair){vf_permute_two(low, high, even), vf_permute_two(low, high, even + 1)};
}

OW_INLINE vf_pair vf_zip(vf even, vf odd) {
    const vi low = (vi_lanes() >> 1) + (vi_lanes() & 1) * VF_LANES;
    return (vf_pair){vf_permute_two(even, odd, low), vf_permute_two(even, odd, low + VF_LANES / 2)};
}

OW_INLINE vi vi_load(const void *from) {
    vi value;
    memcpy(&value, from, sizeof value);
    return value;
}

/* VF_LANES bytes, each widened. gcc's own conversion would go through scalars on x86. */
OW_INLINE vi vi_load_uint8(const void *from) {
#if defined(__AVX512F__)
    return (vi)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
#elif defined(__AVX2__)
    return (vi)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
#else
    uint8_t bytes __attribute__((vector_size(VF_LANES)));
    memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(bytes, vi);
#endif
}

/* 16 bytes in each 16 of a vector. */
OW_INLINE vi vi_load_repeated(const void *from) {
#if defined(__AVX512F__)
    return (vi)_mm512_broadcast_i32x4(_mm_loadu_si128(from));
#elif defined(__AVX2__)
    return (vi)_mm256_broadcastsi128_si256(_mm_loadu_si128(from));
#else
    return vi_load(from);
#endif
}

/* Each byte of `indices`, below 16, becomes that byte of a table from vi_load_repeated. */
OW_INLINE vi vi_look_up(vi table, vi indices) {
#if defined(__AVX512F__)
    return (vi)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
#elif defined(__AVX2__)
    return (vi)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
#elif defined(OW_TIER_NEON)
    return (vi)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
#else
    u8x16 bytes = (u8x16)indices;
    for (int i = 0; i < 16; i++)
        bytes[i] = ((u8x16)table)[bytes[i]];
    return (vi)bytes;
#endif
}

OW_INLINE void vi_store(void *to, vi value) {
    memcpy(to, &value, sizeof value);
}

/* Lanes are indexed by constants or in a copy; else gcc keeps the caller's vector in memory. */
OW_INLINE int32_t vi_reduce_max(vi value) {
    int32_t lanes[VF_LANES], largest = INT32_MIN;
    vi_store(lanes, value);
    for (int lane = 0; lane < VF_LANES; lane++)
        largest = lanes[lane] > largest ? lanes[lane] : largest;
    return largest;
}

/* Pairwise, so that the dependency chain is short. */
OW_INLINE float vf_reduce_add(vf value) {
    OW_UNROLL
    for (int half = VF_LANES / 2; half > 0; half /= 2)
        value += vf_permute(value, vi_lanes() ^ half);
    return value[0];
}

/* Lane i is the sum of the lanes of rows[i], in fewer shuffles than a reduction of each. Overwrites
 * `rows`. */
OW_INLINE vf vf_reduce_each(vf rows[VF_LANES]) {
    OW_UNROLL
    for (int count = VF_LANES / 2; count > 0; count /= 2) {
        OW_UNROLL
        for (int i = 0; i < count; i++) {
            const vf_pair lanes = vf_unzip(rows[2 * i], rows[2 * i + 1]);
            rows[i] = lanes.x + lanes.y;
        }
    }
    return rows[0];
}

/* In each four lanes, the sums of a's two pairs of neighbours, and then of b's. No value leaves its
 * 128 bits, so the shuffles are the cheapest. */
OW_INLINE vf vf_add_pairs(vf a, vf b) {
    const vi lane = vi_lanes(), even = (lane & ~3) + (lane & 1) * 2 + (lane >> 1 & 1) * VF_LANES;
    return vf_permute_two(a, b, even) + vf_permute_two(a, b, even + 1);
}

/* Lane i < 4 is the sum of the lanes of rows[i]. */
OW_INLINE vf vf_reduce_four(const vf rows[4]) {
    vf sums = vf_add_pairs(vf_add_pairs(rows[0], rows[1]), vf_add_pairs(rows[2], rows[3]));
    OW_UNROLL
    for (int half = VF_LANES / 2; half >= 4; half /= 2)
        sums += vf_permute(sums, vi_lanes() ^ half);
    return sums;
}

enum { VD_LANES = VF_LANES / 2 };

OW_INLINE vd vd_splat(double value) {
    return value - (vd){0}; /* keeps the sign of a zero */
}

OW_INLINE double vd_reduce_add(vd value) {
    double sum = value[0];
    OW_UNROLL
    for (int lane = 1; lane < VD_LANES; lane++)
        sum += value[lane];
    return sum;
}

/* The first `count` lanes, or all if count >= VF_LANES. */
OW_INLINE vf vf_load_upto(const void *from, opw_dtype dtype, int64_t count) {
    return count >= VF_LANES ? vf_load(from, dtype) : vf_load_part(from, dtype, count);
}

OW_INLINE void vf_store_upto(void *to, opw_dtype dtype, vf value, int64_t count) {
    if (count >= VF_LANES)
        vf_store(to, dtype, value);
    else
        vf_store_part(to, dtype, value, count);
}

#endif
