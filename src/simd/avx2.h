/* The vector layer on AVX2 with FMA and F16C. */
#ifndef OW_SIMD_AVX2_H
#define OW_SIMD_AVX2_H

#include <immintrin.h>

#define OW_SIMD_NAME(name) name##_avx2
#define OW_SIMD_ISA OW_ISA_AVX2
#define OW_SIMD_HAS_NONTEMPORAL

enum { VF_LANES = 8, VF_REGISTERS = 16 };
typedef float vf __attribute__((vector_size(32)));
typedef int32_t vi __attribute__((vector_size(32)));
typedef uint32_t vu __attribute__((vector_size(32)));
typedef double vd __attribute__((vector_size(32)));
typedef vf vmask;

OW_INLINE vf vf_splat(float value) {
    return _mm256_set1_ps(value);
}

OW_INLINE vi vi_splat(int32_t value) {
    return (vi)_mm256_set1_epi32(value);
}

OW_INLINE vf vf_fma(vf a, vf b, vf c) {
    return _mm256_fmadd_ps(a, b, c);
}

OW_INLINE vmask vf_greater(vf a, vf b) {
    return _mm256_cmp_ps(a, b, _CMP_GT_OQ);
}

OW_INLINE vmask vf_is_nan(vf value) {
    return _mm256_cmp_ps(value, value, _CMP_UNORD_Q);
}

OW_INLINE vf vf_select(vmask mask, vf if_set, vf if_clear) {
    return _mm256_blendv_ps(if_clear, if_set, mask);
}

OW_INLINE vf vf_unify_nan(vf value) {
    return vf_select(vf_is_nan(value), (vf)vi_splat(OW_F32_NAN), value);
}

OW_INLINE vf vf_min(vf a, vf b) {
    return _mm256_min_ps(a, b);
}

OW_INLINE vf vf_max(vf a, vf b) {
    return _mm256_max_ps(a, b);
}

/* vpermps is slow on AMD. In these forms, each compiler takes an in-lane shuffle if `from` is a
 * constant that allows one. */
OW_INLINE vf vf_permute(vf value, vi from) {
#if defined(__clang__)
    return _mm256_permutevar8x32_ps(value, (__m256i)from);
#else
    return __builtin_shuffle(value, from);
#endif
}

OW_INLINE vi vi_max(vi a, vi b) {
    return (vi)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

OW_INLINE vi vf_round(vf value) {
    return (vi)_mm256_cvtps_epi32(value);
}

OW_INLINE vf vf_load(const void *from, opw_dtype dtype) {
    if (dtype == OPW_FLOAT32)
        return (vf)_mm256_loadu_si256(from);
    const __m128i halves = _mm_loadu_si128(from);
    if (dtype == OPW_FLOAT16)
        return _mm256_cvtph_ps(halves);
    /* The load does the broadcast, which leaves one instruction for the vector pipes. It is
     * assembly, so that the shuffle pattern stays in memory and takes no register from a tile. */
    static const vu upper_halves = {0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                                    0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
    vf wide;
    __asm__("vpshufb %2, %1, %0"
            : "=x"(wide)
            : "x"(_mm256_broadcastsi128_si256(halves)), "m"(upper_halves));
    return wide;
}

/* Packs lanes that fit an int16. */
OW_INLINE __m128i vi_narrow(vi value) {
    return _mm_packs_epi32(_mm256_castsi256_si128((__m256i)value),
                           _mm256_extracti128_si256((__m256i)value, 1));
}

OW_INLINE __m128i vf_to_halves(vf value, opw_dtype dtype) {
    const vu bits = (vu)vf_unify_nan(value);
    if (dtype == OPW_FLOAT16)
        return _mm256_cvtps_ph((vf)bits, _MM_FROUND_TO_NEAREST_INT);
    return vi_narrow((vi)(bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

OW_INLINE void vf_store(void *to, opw_dtype dtype, vf value) {
    if (dtype == OPW_FLOAT32)
        _mm256_storeu_si256(to, (__m256i)value);
    else
        _mm_storeu_si128(to, vf_to_halves(value, dtype));
}

OW_INLINE void vf_store_nontemporal(void *to, opw_dtype dtype, vf value) {
    if (dtype == OPW_FLOAT32)
        _mm256_stream_ps(to, value);
    else
        _mm_stream_si128(to, vf_to_halves(value, dtype));
}

OW_INLINE void vi_store_int8(int8_t *to, vi value) {
    const __m128i words = vi_narrow(value), bytes = _mm_packs_epi16(words, words);
    memcpy(to, &bytes, VF_LANES);
}

OW_INLINE void vf_transpose(vf rows[VF_LANES]) {
    vf quads[VF_LANES];
    OW_UNROLL
    for (int i = 0; i < VF_LANES; i += 4) {
        const vf low01 = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        const vf high01 = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
        const vf low23 = _mm256_unpacklo_ps(rows[i + 2], rows[i + 3]);
        const vf high23 = _mm256_unpackhi_ps(rows[i + 2], rows[i + 3]);
        quads[i] = _mm256_shuffle_ps(low01, low23, 0x44);
        quads[i + 1] = _mm256_shuffle_ps(low01, low23, 0xee);
        quads[i + 2] = _mm256_shuffle_ps(high01, high23, 0x44);
        quads[i + 3] = _mm256_shuffle_ps(high01, high23, 0xee);
    }
    OW_UNROLL
    for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}

OW_INLINE vd vd_widen(vf value, int half) {
    return _mm256_cvtps_pd(half ? _mm256_extractf128_ps(value, 1) : _mm256_castps256_ps128(value));
}

OW_INLINE vmask vd_greater(vd a, vd b) {
    return (vmask)_mm256_cmp_pd(a, b, _CMP_GT_OQ);
}

#endif
