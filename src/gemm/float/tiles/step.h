/* One step of a float tile. The including file defines multiply_add(sum, a, b) on vectors of
 * words. */
#ifndef OW_GEMM_FLOAT_TILES_STEP_H
#define OW_GEMM_FLOAT_TILES_STEP_H

#include "simd/simd.h"

enum {
    MR = 6,
    TILE_VECTORS = VF_REGISTERS / 8,
    NR = TILE_VECTORS * VF_LANES,
    /* With 16 registers a step is so short that the instructions of its loop count. */
    UNROLLED_STEPS = VF_REGISTERS == 16 ? 4 : 1
};

/* Where the next step reads. Strides are in bytes. */
typedef struct tile_operands {
    const char *a, *b;
    int64_t a_stride, a_step, b_step;
} tile_operands;

OW_INLINE void tile_step(vf sum[][TILE_VECTORS], int rows, int vectors, tile_operands *at) {
    vf columns[TILE_VECTORS];
    OW_UNROLL
    for (int v = 0; v < vectors; v++)
        columns[v] = vf_load(at->b + v * sizeof(vf), OPW_FLOAT32);
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        const vf word = vf_splat(ow_load_f32(at->a + r * at->a_stride, OPW_FLOAT32));
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            sum[r][v] = multiply_add(sum[r][v], word, columns[v]);
    }
    at->a += at->a_step;
    at->b += at->b_step;
}

OW_INLINE void tile_steps(vf sum[][TILE_VECTORS], int rows, int vectors, tile_operands *at,
                          int64_t steps) {
    for (; UNROLLED_STEPS > 1 && vectors > 1 && steps >= UNROLLED_STEPS; steps -= UNROLLED_STEPS) {
        OW_UNROLL
        for (int step = 0; step < UNROLLED_STEPS; step++)
            tile_step(sum, rows, vectors, at);
    }
    for (; steps > 0; steps--)
        tile_step(sum, rows, vectors, at);
}

/* `from` may be NULL for zeros. */
OW_INLINE void load_sums(vf sum[][TILE_VECTORS], int rows, int vectors, const float *from,
                         int64_t stride) {
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            sum[r][v] = from ? vf_load(from + r * stride + v * VF_LANES, OPW_FLOAT32) : vf_splat(0);
    }
}

OW_INLINE void store_sums(vf sum[][TILE_VECTORS], int rows, int vectors, float *to,
                          int64_t stride) {
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            vf_store(to + r * stride + v * VF_LANES, OPW_FLOAT32, sum[r][v]);
    }
}

#endif
