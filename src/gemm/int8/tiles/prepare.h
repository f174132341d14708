/* Preparing a row of A for the micro-kernels: widening it, and its compensation. See body.h. */
#ifndef OW_GEMM_INT8_TILES_PREPARE_H
#define OW_GEMM_INT8_TILES_PREPARE_H

#include "gemm/int8/tiles/accumulators.h"

enum { VECTOR_BYTES = sizeof(vi), IS_WIDE = (int)VECTOR_BYTES == (int)OW_CACHE_LINE };

/* The offset of k in a prepared row, in its even (0) or odd (1) part. */
OW_INLINE int64_t row_offset(int64_t k, int part) {
    return PARTS == 1 ? k : k + (k & -VECTOR_BYTES) + part * VECTOR_BYTES;
}

/* Plain signed bytes as a panel stores them. */
OW_INLINE vi stored(vi bytes) {
    return (vi)((vu)bytes ^ OW_I8_OFFSETS);
}

/* Widens to int16 in place, so from the end. */
OW_INLINE void widen_row(char *row, int64_t padded_depth) {
    typedef int16_t halves __attribute__((vector_size(VECTOR_BYTES)));
    typedef uint16_t unsigned_halves __attribute__((vector_size(VECTOR_BYTES)));
    for (int64_t k = padded_depth - VECTOR_BYTES; k >= 0 && PARTS == 2; k -= VECTOR_BYTES) {
        const halves bytes = (halves)vi_load(row + k);
        vi_store(row + row_offset(k, 0), (vi)((halves)((unsigned_halves)bytes << 8) >> 8));
        vi_store(row + row_offset(k, 1), (vi)(bytes >> 8));
    }
}

/* OW_I8_OFFSET * sum(row[first : end]), as a partial sum in each lane. */
OW_INLINE vi offset_products(const char *row, int64_t first, int64_t end) {
    vi sum = {0};
    for (int64_t k = first; OW_I8_OFFSET != 0 && k < end; k += VECTOR_BYTES)
        for (int part = 0; part < PARTS; part++)
            sum = multiply_add(sum, weights_of(stored((vi){0}), part),
                               load_row(row + PARTS * k + part * VECTOR_BYTES));
    return sum;
}

static int32_t prepare_row(char *row, int64_t padded_depth) {
    widen_row(row, padded_depth);
    const vi sums[4] = {offset_products(row, 0, padded_depth)};
    return -(int32_t)horizontal_sums(sums)[0];
}

static void prepare_blocks(char *row, int64_t padded_depth, int64_t scale_block,
                           ow_i8_block_scale *blocks) {
    widen_row(row, padded_depth);
    for (int64_t k = 0; k < padded_depth; blocks += 4) {
        vi sums[4];
        OW_UNROLL
        for (int i = 0; i < 4; i++, k += scale_block)
            sums[i] = offset_products(row, k, ow_min(k + scale_block, padded_depth));
        const u32x4 compensations = -horizontal_sums(sums);
        OW_UNROLL
        for (int i = 0; i < 4; i++)
            blocks[i].compensation = (int32_t)compensations[i];
    }
}

#endif
