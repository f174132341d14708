/* What the integer and the float micro-kernels share: reading panels, and keeping totals. */
#ifndef OW_GEMM_LOWBIT_TILES_DECODE_H
#define OW_GEMM_LOWBIT_TILES_DECODE_H

#include "gemm/lowbit/tile.h"
#include "simd/simd.h"

/* The portable tier converts and looks up lane by lane. Unrolled, that is a megabyte of code. */
#ifdef OW_SIMD_PORTABLE_H
#undef OW_UNROLL
#define OW_UNROLL _Pragma("GCC unroll 1")
#endif

enum {
    PANEL_VECTORS = OW_LOWBIT_COLUMNS / VF_LANES,
    MAX_VECTORS = OW_LOWBIT_STREAMS * PANEL_VECTORS,
    TILE_PANELS = PANEL_VECTORS == 1 ? 4 : 1 /* so a row of a tile has 2 or 4 vectors */
};

/* Vector v of a tile's row lies in the panel v / PANEL_VECTORS. A column has `size` bytes there. */
OW_INLINE const char *vector_at(const char *first, int64_t b_stride, int v, int64_t size) {
    return first + v / PANEL_VECTORS * b_stride + v % PANEL_VECTORS * VF_LANES * size;
}

/* The low (0) or the high (1) nibble of each byte. */
OW_INLINE vi nibbles_of(vi bytes, int half) {
    return (vi)((vu)bytes >> 4 * half & 0x0f0f0f0f);
}

/* A matrix's table for vi_look_up, with `offset` added to each value. */
OW_INLINE vi table_of(const ow_lowbit_matrix *matrix, int offset) {
    typedef uint8_t bytes __attribute__((vector_size(sizeof(vi))));
    return (vi)((bytes)vi_load_repeated(matrix->header.table) + (uint8_t)offset);
}

/* Vector v of 16 E4M3 bytes, divided by 256. Moved to bits 7 to 13, their exponent and mantissa are
 * those of that float16, subnormals too. */
OW_INLINE vf load_e4m3(const char *from, int v) {
    typedef uint16_t halves __attribute__((vector_size(2 * OW_LOWBIT_COLUMNS)));
#ifdef __AVX2__
    halves bits = (halves)_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)from));
#else
    int8_t bytes __attribute__((vector_size(OW_LOWBIT_COLUMNS)));
    memcpy(&bytes, from, sizeof bytes);
    halves bits = __builtin_convertvector(bytes, halves);
#endif
    bits = bits << 7 & 0xbfff;
#if defined(__AVX2__) && !defined(__AVX512F__)
    return _mm256_cvtph_ps(v ? _mm256_extracti128_si256((__m256i)bits, 1)
                             : _mm256_castsi256_si128((__m256i)bits));
#else
    return vf_load((const uint16_t *)&bits + v * VF_LANES, OPW_FLOAT16);
#endif
}

OW_INLINE vf load_scales(const char *prefix, int64_t b_stride, int v, int scale_type) {
    if (scale_type == OW_LOWBIT_SCALE_BF16)
        return vf_load(vector_at(prefix, b_stride, v, 2), OPW_BFLOAT16);
    if (scale_type == OW_LOWBIT_SCALE_F16)
        return vf_load(vector_at(prefix, b_stride, v, 2), OPW_FLOAT16);
    if (scale_type == OW_LOWBIT_SCALE_F32)
        return vf_load(vector_at(prefix, b_stride, v, 4), OPW_FLOAT32);
    return 256 * load_e4m3(vector_at(prefix, b_stride, v, 0), v % PANEL_VECTORS);
}

/* For a GEMV that is about to read `at` in its first panel. */
OW_INLINE void prefetch_streams(const ow_lowbit_tile *tile, const char *at, int panels) {
    if (panels == 1) {
        const uintptr_t ahead = (uintptr_t)at + OW_FAR_LEAD;
        ow_prefetch(TILE_PANELS > 1 ? ahead & tile->prefetch.mask : ahead);
        return;
    }
    OW_UNROLL
    for (int p = 0; p < panels; p++)
        ow_prefetch((uintptr_t)(at + p * tile->b_stride) + OW_STREAM_LEAD);
}

/* A micro-kernel works on a dense copy of its totals, [rows][vectors]. */
OW_INLINE float *total_at(const ow_lowbit_tile *tile, int r, int v) {
    return tile->totals + r * tile->totals_stride + v / PANEL_VECTORS * tile->totals_gap +
           v % PANEL_VECTORS * VF_LANES;
}

OW_INLINE void load_totals(vf *totals, const ow_lowbit_tile *tile, int rows, int vectors) {
    OW_UNROLL
    for (int i = 0; i < rows * vectors; i++)
        totals[i] = tile->accumulates
                        ? vf_load(total_at(tile, i / vectors, i % vectors), OPW_FLOAT32)
                        : vf_splat(0);
}

OW_INLINE void store_totals(const vf *totals, const ow_lowbit_tile *tile, int rows, int vectors) {
    OW_UNROLL
    for (int i = 0; i < rows * vectors; i++)
        vf_store(total_at(tile, i / vectors, i % vectors), OPW_FLOAT32, totals[i]);
}

#endif
