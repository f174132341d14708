/* The inner loop of the float GEMM micro-kernels: rank-1 updates of mr x nr accumulators. The
 * including file defines multiply_add(acc, a, b) on vectors of words. */
#ifndef OW_GEMM_FLOAT_TILES_RANK1_H
#define OW_GEMM_FLOAT_TILES_RANK1_H

#include "simd/simd.h"

enum {
    MR = 6,
    TILE_VECTORS = VF_REGISTERS / 8,
    NR = TILE_VECTORS * VF_LANES,
    /* With 16 registers an update is so short that the loop's own instructions count. */
    UNROLLED_WORDS = VF_REGISTERS == 16 ? 4 : 1
};

/* Where the next update reads. In bytes, the stride parts rows, and the advances words of k. */
typedef struct tile_cursor {
    const char *a, *b;
    int64_t a_stride, a_advance, b_advance;
} tile_cursor;

OW_INLINE void rank1_update(vf acc[][TILE_VECTORS], int rows, int vectors, tile_cursor *cursor) {
    vf columns[TILE_VECTORS];
    OW_UNROLL
    for (int v = 0; v < vectors; v++)
        columns[v] = vf_load(cursor->b + v * sizeof(vf), OPW_FLOAT32);
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        const vf word = vf_splat(ow_load_f32(cursor->a + r * cursor->a_stride, OPW_FLOAT32));
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            acc[r][v] = multiply_add(acc[r][v], word, columns[v]);
    }
    cursor->a += cursor->a_advance;
    cursor->b += cursor->b_advance;
}

OW_INLINE void rank1_updates(vf acc[][TILE_VECTORS], int rows, int vectors, tile_cursor *cursor,
                             int64_t words) {
    for (; UNROLLED_WORDS > 1 && vectors > 1 && words >= UNROLLED_WORDS; words -= UNROLLED_WORDS) {
        OW_UNROLL
        for (int i = 0; i < UNROLLED_WORDS; i++)
            rank1_update(acc, rows, vectors, cursor);
    }
    for (; words > 0; words--)
        rank1_update(acc, rows, vectors, cursor);
}

/* `from` may be NULL for zeros. */
OW_INLINE void load_accumulators(vf acc[][TILE_VECTORS], int rows, int vectors, const float *from,
                                 int64_t stride) {
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            acc[r][v] = from ? vf_load(from + r * stride + v * VF_LANES, OPW_FLOAT32) : vf_splat(0);
    }
}

OW_INLINE void store_accumulators(vf acc[][TILE_VECTORS], int rows, int vectors, float *to,
                                  int64_t stride) {
    OW_UNROLL
    for (int r = 0; r < rows; r++) {
        OW_UNROLL
        for (int v = 0; v < vectors; v++)
            vf_store(to + r * stride + v * VF_LANES, OPW_FLOAT32, acc[r][v]);
    }
}

#endif
