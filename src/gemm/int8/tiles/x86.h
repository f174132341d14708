/* What the int8 tiers of x86 share, on 256-bit or 512-bit vectors. See body.h. */
#ifndef OW_GEMM_INT8_TILES_X86_H
#define OW_GEMM_INT8_TILES_X86_H

#include "simd/shuffle.h"
#include "simd/simd.h"

OW_INLINE vi load_row(const char *a) {
    return vi_load(a);
}

OW_INLINE vi load_group(const char *a) {
    return vi_splat(*(const int32_t *)a);
}

#define multiply_group multiply_add

OW_INLINE f32x4 fused_x4(f32x4 a, float b, f32x4 c) {
    return _mm_fmadd_ps(a, _mm_set1_ps(b), c);
}

#ifdef __AVX512F__

OW_INLINE u32x4 horizontal_sums(const vi acc[4]) {
    const __m512i a = (__m512i)acc[0], b = (__m512i)acc[1];
    const __m512i c = (__m512i)acc[2], d = (__m512i)acc[3];
    const __m512i ab = _mm512_add_epi32(_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
    const __m512i cd = _mm512_add_epi32(_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
    const __m512i all =
        _mm512_add_epi32(_mm512_unpacklo_epi64(ab, cd), _mm512_unpackhi_epi64(ab, cd));
    const __m256i half =
        _mm256_add_epi32(_mm512_castsi512_si256(all), _mm512_extracti64x4_epi64(all, 1));
    return (u32x4)_mm_add_epi32(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
}

OW_INLINE void interleave(vi rows[4]) {
    /* Unpacking works within 128-bit lanes; this order makes its result come out straight. */
    const vi order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    __m512i v[4];
    OW_UNROLL
    for (int i = 0; i < 4; i++)
        v[i] = _mm512_permutexvar_epi32((__m512i)order, (__m512i)rows[i]);
    const __m512i low01 = _mm512_unpacklo_epi8(v[0], v[1]);
    const __m512i high01 = _mm512_unpackhi_epi8(v[0], v[1]);
    const __m512i low23 = _mm512_unpacklo_epi8(v[2], v[3]);
    const __m512i high23 = _mm512_unpackhi_epi8(v[2], v[3]);
    rows[0] = (vi)_mm512_unpacklo_epi16(low01, low23);
    rows[1] = (vi)_mm512_unpackhi_epi16(low01, low23);
    rows[2] = (vi)_mm512_unpacklo_epi16(high01, high23);
    rows[3] = (vi)_mm512_unpackhi_epi16(high01, high23);
}

#else

OW_INLINE u32x4 horizontal_sums(const vi acc[4]) {
    const __m256i a = (__m256i)acc[0], b = (__m256i)acc[1];
    const __m256i c = (__m256i)acc[2], d = (__m256i)acc[3];
    const __m256i ab = _mm256_add_epi32(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    const __m256i cd = _mm256_add_epi32(_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
    const __m256i all =
        _mm256_add_epi32(_mm256_unpacklo_epi64(ab, cd), _mm256_unpackhi_epi64(ab, cd));
    return (u32x4)_mm_add_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
}

OW_INLINE void interleave(vi rows[4]) {
    const __m256i low01 = _mm256_unpacklo_epi8((__m256i)rows[0], (__m256i)rows[1]);
    const __m256i high01 = _mm256_unpackhi_epi8((__m256i)rows[0], (__m256i)rows[1]);
    const __m256i low23 = _mm256_unpacklo_epi8((__m256i)rows[2], (__m256i)rows[3]);
    const __m256i high23 = _mm256_unpackhi_epi8((__m256i)rows[2], (__m256i)rows[3]);
    const __m256i a = _mm256_unpacklo_epi16(low01, low23), b = _mm256_unpackhi_epi16(low01, low23);
    const __m256i c = _mm256_unpacklo_epi16(high01, high23);
    const __m256i d = _mm256_unpackhi_epi16(high01, high23);
    rows[0] = (vi)_mm256_inserti128_si256(a, _mm256_castsi256_si128(b), 1);
    rows[1] = (vi)_mm256_inserti128_si256(c, _mm256_castsi256_si128(d), 1);
    rows[2] = (vi)_mm256_permute2x128_si256(a, b, 0x31);
    rows[3] = (vi)_mm256_permute2x128_si256(c, d, 0x31);
}

#endif

#endif
