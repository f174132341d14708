/* Blocks of f32, bf16 or f16 in any layout, to and from rows of f32 in a kernel's scratch. */
#ifndef OW_SIMD_BLOCKS_H
#define OW_SIMD_BLOCKS_H

#include "base/arena.h"
#include "simd/dispatch.h"

/* Rows that start on a cache line, `stride` floats apart. */
typedef struct ow_floats {
    float *data;
    int64_t stride;
} ow_floats;

enum { OW_LINE_FLOATS = OW_CACHE_LINE / sizeof(float) };

static inline float *ow_floats_row(ow_floats matrix, int64_t row) {
    return matrix.data + row * matrix.stride;
}

static inline ow_floats ow_floats_from(ow_floats matrix, int64_t row) {
    return (ow_floats){ow_floats_row(matrix, row), matrix.stride};
}

/* Rows wider than four cache lines get an odd number of them, or a column would map to few sets. */
static inline ow_floats ow_arena_floats(ow_arena *arena, int64_t rows, int64_t columns) {
    const int64_t bytes = ow_capped_product(columns, sizeof(float));
    const int64_t stride =
        bytes > 4 * OW_CACHE_LINE ? ow_skewed_stride(bytes) : ow_round_up(bytes, OW_CACHE_LINE);
    return (ow_floats){ow_arena_take(arena, rows, stride), stride / (int64_t)sizeof(float)};
}

/* The corner of a block of a matrix. Strides are in bytes. */
typedef struct ow_block {
    char *data;
    opw_dtype dtype;
    int64_t row_stride, column_stride;
} ow_block;

static inline ow_block ow_block_from(ow_block block, int64_t row, int64_t column) {
    block.data += row * block.row_stride + column * block.column_stride;
    return block;
}

static inline ow_block ow_block_transposed(ow_block block) {
    return (ow_block){block.data, block.dtype, block.column_stride, block.row_stride};
}

static inline ow_block ow_block_of(ow_floats matrix) {
    return (ow_block){(char *)matrix.data, OPW_FLOAT32, matrix.stride * (int64_t)sizeof(float),
                      sizeof(float)};
}

typedef struct ow_block_mover {
    /* Fills each row's last vector with zeros. */
    void (*load)(ow_floats to, ow_block from, int64_t rows, int64_t columns);
    void (*store)(ow_block to, ow_floats from, int64_t rows, int64_t columns);
} ow_block_mover;

OW_SIMD_DECLARE(ow_block_mover, ow_blocks);

#endif
