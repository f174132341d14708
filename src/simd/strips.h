/* Passes over a row by strips of several vectors, for a *.simd.c file.
 *
 * A strip's loads all come before its stores, so that none waits to learn whether a store overlaps
 * it. Its vectors are also independent chains, and share the work of narrowing to bfloat16. */
#ifndef OW_SIMD_STRIPS_H
#define OW_SIMD_STRIPS_H

#include "simd/spans.h"

enum { VF_STRIP = 4, VF_STRIP_LANES = VF_STRIP * VF_LANES };

/* The elements from `first` on: VF_STRIP whole vectors, or one with `count` lanes. */
typedef struct vf_strip {
    int64_t first;
    int vectors;
    int64_t count;
} vf_strip;

/* Runs the statement for each `strip` of the elements [from, end). It is compiled twice, so that
 * the number of vectors is a constant. */
#define VF_FOR_STRIPS(strip, from, end, ...)                                                       \
    do {                                                                                           \
        int64_t strip##_at = (from);                                                               \
        for (; strip##_at + VF_STRIP_LANES <= (end); strip##_at += VF_STRIP_LANES) {               \
            const vf_strip strip = {strip##_at, VF_STRIP, VF_LANES};                               \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
        for (; strip##_at < (end); strip##_at += VF_LANES) {                                       \
            const vf_strip strip = {strip##_at, 1, ow_min((end)-strip##_at, VF_LANES)};            \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
    } while (0)

/* Vector v of a strip. */
OW_INLINE vf vf_read_in(ow_span span, opw_dtype dense, vf_strip strip, int v) {
    return vf_read(span, dense, strip.first + v * VF_LANES, strip.count);
}

/* The same in a row of floats, which need not be aligned. */
OW_INLINE vf vf_float_in(float *row, vf_strip strip, int v) {
    return vf_read_in(ow_f32_span(row), OPW_FLOAT32, strip, v);
}

/* Two consecutive vectors, with the bits of vf_store. AVX2 has no instruction for bfloat16, but
 * rounds the halves of both at once: up, if the low one with the last bit of the high is over 1/2.
 */
OW_INLINE void vf_store_two_bf16(char *to, vf a, vf b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    const bool has_nan = _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q));
    if (__builtin_expect(!has_nan, true)) {
        const __m256i low_then_high = _mm256_broadcastsi128_si256(
            _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
        const __m256i of_a = _mm256_shuffle_epi8((__m256i)a, low_then_high);
        const __m256i of_b = _mm256_shuffle_epi8((__m256i)b, low_then_high);
        const __m256i high = _mm256_unpackhi_epi64(of_a, of_b);
        const __m256i rest = _mm256_unpacklo_epi64(of_a, of_b) | (high & _mm256_set1_epi16(1));
        const __m256i goes_up =
            _mm256_cmpgt_epi16(rest ^ _mm256_set1_epi16(INT16_MIN), _mm256_setzero_si256());
        vi_store(to, (vi)_mm256_permute4x64_epi64(_mm256_sub_epi16(high, goes_up), 0xd8));
        return;
    }
#endif
    vf_store(to, OPW_BFLOAT16, a);
    vf_store(to + sizeof a / 2, OPW_BFLOAT16, b);
}

OW_INLINE void vf_write_strip(ow_span span, opw_dtype dense, vf_strip strip, const vf *values) {
    OW_UNROLL
    for (int v = 0; v < strip.vectors; v++) {
        const int64_t i = strip.first + v * VF_LANES;
        if (dense != OPW_BFLOAT16 || strip.vectors == 1)
            vf_write(span, dense, i, strip.count, values[v]);
        else if (v % 2 == 0)
            vf_store_two_bf16(ow_span_at(span, dense, i), values[v], values[v + 1]);
        __asm__ volatile("" ::: "memory"); /* gcc's own order of stores misleads the prefetcher */
    }
}

OW_INLINE void vf_write_floats(float *row, vf_strip strip, const vf *values) {
    vf_write_strip(ow_f32_span(row), OPW_FLOAT32, strip, values);
}

/* What lies `lead` bytes past a strip of a dense span, once for each cache line. */
OW_INLINE void vf_prefetch_strip(ow_span span, opw_dtype dense, vf_strip strip, int64_t lead) {
    if (!dense)
        return;
    OW_UNROLL
    for (int at = 0; at < strip.vectors * VF_LANES * ow_dtype_size(dense); at += OW_CACHE_LINE)
        vf_prefetch(span, dense, strip.first, lead + at);
}

/* The total of a sum that has an accumulator for each vector of a strip. */
OW_INLINE float vf_strip_total(const vf sums[VF_STRIP]) {
    return vf_reduce_add((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

#endif
