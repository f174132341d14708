/* What the int8 tiers of Arm share. See body.h. */
#ifndef OW_GEMM_INT8_TILES_ARM_H
#define OW_GEMM_INT8_TILES_ARM_H

#include "simd/shuffle.h"
#include "simd/simd.h"

enum { MR = 6, TILE_VECTORS = 4, DOT_ROWS = 4, PARTS = 1 };

OW_INLINE u32x4 horizontal_sums(const vi acc[4]) {
    return (u32x4)vpaddq_s32(vpaddq_s32(acc[0], acc[1]), vpaddq_s32(acc[2], acc[3]));
}

OW_INLINE f32x4 fused_x4(f32x4 a, float b, f32x4 c) {
    return vfmaq_n_f32(c, a, b);
}

OW_INLINE void interleave(vi rows[4]) {
    u8x16_transpose((u8x16 *)rows, 4, 1);
}

#ifdef __ARM_FEATURE_DOTPROD

OW_INLINE vi weights_of(vi bytes, int part) {
    (void)part;
    return bytes;
}

OW_INLINE vi load_row(const char *a) {
    return vi_load(a);
}

/* Into the first lane alone, which takes no vector pipe. */
OW_INLINE vi load_group(const char *a) {
    vi group;
    __asm__("ldr %s0, %1" : "=w"(group) : "m"(*(const int32_t *)a));
    return group;
}

OW_INLINE vi multiply_add(vi acc, vi weights, vi a) {
    return vdotq_s32(acc, (int8x16_t)weights, (int8x16_t)a);
}

OW_INLINE vi multiply_group(vi acc, vi weights, vi a) {
    return vdotq_laneq_s32(acc, (int8x16_t)weights, (int8x16_t)a, 0);
}

#endif

#endif
