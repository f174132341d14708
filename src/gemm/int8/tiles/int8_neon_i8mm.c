/* int8 micro-kernels on smmla, which multiplies 2 rows by 2 columns over 8 k. Two groups of a panel
 * are zipped into that form. Single rows, and an odd last group, take sdot. */
#ifndef __ARM_FEATURE_MATMUL_INT8
#error "this file needs the flags of its tier"
#endif

#include "gemm/int8/tiles/arm.h"

#define OW_I8_HAS_MMLA
#include "gemm/int8/tiles/accumulators.h"

/* Turns two rows of 4 accumulators into smmla's two squares of 2 x 2, or back. */
OW_INLINE void swap_halves(vi acc[][TILE_VECTORS], int rows, int vectors) {
    OW_UNROLL
    for (int r = 0; r < rows; r += 2) {
        OW_UNROLL
        for (int v = 0; v < vectors; v++) {
            const int64x2_t upper = (int64x2_t)acc[r][v], lower = (int64x2_t)acc[r + 1][v];
            acc[r][v] = (vi)vzip1q_s64(upper, lower);
            acc[r + 1][v] = (vi)vzip2q_s64(upper, lower);
        }
    }
}

OW_INLINE int64_t add_mmla(vi acc[][TILE_VECTORS], int rows, int vectors, panel_cursor *cursor,
                           int64_t depth) {
    enum { MMLA_DEPTH = 2 * OW_I8_GROUP };
    if (rows == 1)
        return 0;
    depth -= depth % MMLA_DEPTH;
    if (rows % 2)
        memset(acc[rows], 0, sizeof *acc);
    swap_halves(acc, rows, vectors);
    for (const char *end = cursor->a + depth; cursor->a < end;
         cursor->a += MMLA_DEPTH, cursor->b += 2 * GROUP_BYTES) {
        const int8_t *a = (const int8_t *)cursor->a;
        int8x16_t pair[MR / 2];
        ow_i8_prefetch_issue(&cursor->prefetch);
        ow_i8_prefetch_issue(&cursor->prefetch);
        OW_UNROLL
        for (int r = 0; r < rows; r += 2)
            pair[r / 2] = vcombine_s8(vld1_s8(a + r * cursor->a_stride),
                                      vld1_s8(a + ow_min(r + 1, rows - 1) * cursor->a_stride));
        OW_UNROLL
        for (int v = 0; v < vectors; v++) {
            const vi early = vi_load(cursor->b + v * sizeof(vi)),
                     late = vi_load(cursor->b + GROUP_BYTES + v * sizeof(vi));
            const int8x16_t left = (int8x16_t)vzip1q_s32(early, late),
                            right = (int8x16_t)vzip2q_s32(early, late);
            OW_UNROLL
            for (int r = 0; r < rows; r += 2) {
                acc[r][v] = vmmlaq_s32(acc[r][v], pair[r / 2], left);
                acc[r + 1][v] = vmmlaq_s32(acc[r + 1][v], pair[r / 2], right);
            }
        }
    }
    swap_halves(acc, rows, vectors);
    return depth;
}

#include "gemm/int8/tiles/body.h"

const ow_i8_tier ow_i8_neon_i8mm = {.isa = OW_ISA_NEON_I8MM, .macs_per_cycle = 64, OW_I8_BODY};
