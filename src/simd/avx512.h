/* The vector layer on AVX-512 F, BW, DQ and VL. */
#ifndef OW_SIMD_AVX512_H
#define OW_SIMD_AVX512_H

#include <immintrin.h>

#define OW_SIMD_NAME(name) name##_avx512
#define OW_SIMD_ISA OW_ISA_AVX512
#define OW_SIMD_HAS_MASKS
#define OW_SIMD_HAS_NONTEMPORAL

enum { VF_LANES = 16, VF_REGISTERS = 32 };
typedef float vf __attribute__((vector_size(64)));
typedef int32_t vi __attribute__((vector_size(64)));
typedef uint32_t vu __attribute__((vector_size(64)));
typedef double vd __attribute__((vector_size(64)));
typedef __mmask16 vmask;

OW_INLINE vf vf_splat(float value) {
    return _mm512_set1_ps(value);
}

OW_INLINE vi vi_splat(int32_t value) {
    return (vi)_mm512_set1_epi32(value);
}

OW_INLINE vf vf_fma(vf a, vf b, vf c) {
    return _mm512_fmadd_ps(a, b, c);
}

OW_INLINE vmask vf_greater(vf a, vf b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
}

OW_INLINE vmask vf_is_nan(vf value) {
    return _mm512_cmp_ps_mask(value, value, _CMP_UNORD_Q);
}

OW_INLINE vf vf_select(vmask mask, vf if_set, vf if_clear) {
    return _mm512_mask_blend_ps(mask, if_clear, if_set);
}

OW_INLINE vf vf_unify_nan(vf value) {
    return vf_select(vf_is_nan(value), (vf)vi_splat(OW_F32_NAN), value);
}

OW_INLINE vf vf_min(vf a, vf b) {
    return _mm512_min_ps(a, b);
}

OW_INLINE vf vf_max(vf a, vf b) {
    return _mm512_max_ps(a, b);
}

OW_INLINE vf vf_permute(vf value, vi from) {
    return _mm512_permutexvar_ps((__m512i)from, value);
}

OW_INLINE vi vi_max(vi a, vi b) {
    return (vi)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

OW_INLINE vi vf_round(vf value) {
    return (vi)_mm512_cvtps_epi32(value);
}

OW_INLINE vmask vmask_first(int64_t count) {
    return (vmask)((1u << count) - 1);
}

OW_INLINE vf vf_from_halves(__m256i halves, opw_dtype dtype) {
    if (dtype == OPW_FLOAT16)
        return _mm512_cvtph_ps(halves);
    return (vf)((vu)_mm512_cvtepu16_epi32(halves) << 16);
}

/* Not vcvtneps2bf16, which flushes subnormals. */
OW_INLINE __m256i vf_to_halves(vf value, opw_dtype dtype) {
    if (dtype == OPW_FLOAT16)
        return _mm512_cvtps_ph(vf_unify_nan(value), _MM_FROUND_TO_NEAREST_INT);
    const __m512i bits = (__m512i)value;
    const __m512i below_tie = _mm512_mask_add_epi32(_mm512_set1_epi32(OW_F32_NAN),
                                                    _mm512_cmp_ps_mask(value, value, _CMP_ORD_Q),
                                                    bits, _mm512_set1_epi32(0x7fff));
    const vmask is_odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(1 << 16));
    const __m512i rounded =
        _mm512_mask_add_epi32(below_tie, is_odd, below_tie, _mm512_set1_epi32(1));
    const vu high_words = {0x030001, 0x070005, 0x0b0009, 0x0f000d,
                           0x130011, 0x170015, 0x1b0019, 0x1f001d};
    return _mm512_castsi512_si256(_mm512_permutexvar_epi16((__m512i)high_words, rounded));
}

OW_INLINE vf vf_load(const void *from, opw_dtype dtype) {
    return dtype == OPW_FLOAT32 ? (vf)_mm512_loadu_ps(from)
                                : vf_from_halves(_mm256_loadu_si256(from), dtype);
}

OW_INLINE vf vf_load_part(const void *from, opw_dtype dtype, int64_t count) {
    const vmask lanes = vmask_first(count);
    return dtype == OPW_FLOAT32 ? (vf)_mm512_maskz_loadu_ps(lanes, from)
                                : vf_from_halves(_mm256_maskz_loadu_epi16(lanes, from), dtype);
}

OW_INLINE void vf_store(void *to, opw_dtype dtype, vf value) {
    if (dtype == OPW_FLOAT32)
        _mm512_storeu_ps(to, value);
    else
        _mm256_storeu_si256(to, vf_to_halves(value, dtype));
}

OW_INLINE void vf_store_nontemporal(void *to, opw_dtype dtype, vf value) {
    if (dtype == OPW_FLOAT32)
        _mm512_stream_ps(to, value);
    else
        _mm256_stream_si256(to, vf_to_halves(value, dtype));
}

OW_INLINE void vf_store_part(void *to, opw_dtype dtype, vf value, int64_t count) {
    if (dtype == OPW_FLOAT32)
        _mm512_mask_storeu_ps(to, vmask_first(count), value);
    else
        _mm256_mask_storeu_epi16(to, vmask_first(count), vf_to_halves(value, dtype));
}

OW_INLINE void vi_store_int8(int8_t *to, vi value) {
    _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((__m512i)value));
}

OW_INLINE void vi_store_int8_part(int8_t *to, vi value, int64_t count) {
    _mm_mask_storeu_epi8(to, vmask_first(count), _mm512_cvtepi32_epi8((__m512i)value));
}

OW_INLINE vi vi_load_bytes(const void *from, int64_t count) {
    return count >= 64 ? (vi)_mm512_loadu_si512(from)
                       : (vi)_mm512_maskz_loadu_epi8((UINT64_C(1) << count) - 1, from);
}

/* First 4 x 4 elements within each 128-bit lane, then 4 x 4 lanes. */
OW_INLINE void vf_transpose(vf rows[VF_LANES]) {
    vf quads[VF_LANES];
    OW_UNROLL
    for (int i = 0; i < VF_LANES; i += 4) {
        const vf low01 = _mm512_unpacklo_ps(rows[i], rows[i + 1]);
        const vf high01 = _mm512_unpackhi_ps(rows[i], rows[i + 1]);
        const vf low23 = _mm512_unpacklo_ps(rows[i + 2], rows[i + 3]);
        const vf high23 = _mm512_unpackhi_ps(rows[i + 2], rows[i + 3]);
        quads[i] = _mm512_shuffle_ps(low01, low23, 0x44);
        quads[i + 1] = _mm512_shuffle_ps(low01, low23, 0xee);
        quads[i + 2] = _mm512_shuffle_ps(high01, high23, 0x44);
        quads[i + 3] = _mm512_shuffle_ps(high01, high23, 0xee);
    }
    OW_UNROLL
    for (int i = 0; i < 4; i++) {
        const vf low01 = _mm512_shuffle_f32x4(quads[i], quads[i + 4], 0x44);
        const vf high01 = _mm512_shuffle_f32x4(quads[i], quads[i + 4], 0xee);
        const vf low23 = _mm512_shuffle_f32x4(quads[i + 8], quads[i + 12], 0x44);
        const vf high23 = _mm512_shuffle_f32x4(quads[i + 8], quads[i + 12], 0xee);
        rows[i] = _mm512_shuffle_f32x4(low01, low23, 0x88);
        rows[i + 4] = _mm512_shuffle_f32x4(low01, low23, 0xdd);
        rows[i + 8] = _mm512_shuffle_f32x4(high01, high23, 0x88);
        rows[i + 12] = _mm512_shuffle_f32x4(high01, high23, 0xdd);
    }
}

OW_INLINE vd vd_widen(vf value, int half) {
    return _mm512_cvtps_pd(half ? _mm512_extractf32x8_ps(value, 1) : _mm512_castps512_ps256(value));
}

OW_INLINE vmask vd_greater(vd a, vd b) {
    return _mm512_movepi32_mask(_mm512_movm_epi64(_mm512_cmp_pd_mask(a, b, _CMP_GT_OQ)));
}

#endif
