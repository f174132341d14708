/* The micro-kernels of an int8 tier, written once over its multiply-add. Those named scaled_* take
 * rows with scale blocks. The including file defines MR, TILE_VECTORS (nr in vectors), DOT_ROWS
 * and:
 *
 *   PARTS                      1 if it multiplies bytes. 2 if it widens them to int16: a vector of
 *                              A is then stored as two, its even k and its odd k.
 *   weights_of(bytes, part)    a vector of stored weights as an operand
 *   load_row(a), load_group(a) a vector of A, or 4 bytes of it for every lane, as an operand
 *   multiply_add(acc, w, a)    each lane of `acc` plus the products in its 4 bytes
 *   multiply_group(acc, w, a)  the same, for what load_group gives
 *   horizontal_sums(acc)       the sum of the lanes of each of four vectors
 *   fused_x4(a, b, c)          a * b + c on four floats, rounded once
 *   interleave(rows)           four rows of B become the groups of their columns, in order */
#ifndef OW_GEMM_INT8_TILES_BODY_H
#define OW_GEMM_INT8_TILES_BODY_H

#include "gemm/int8/tiles/axpy.h"
#include "gemm/int8/tiles/dot.h"
#include "gemm/int8/tiles/gemm.h"

/* The fields of an ow_i8_tier that follow from the above. Past two dot tiles of rows, packing B
 * costs less than reading A again for each few columns. */
#define OW_I8_BODY                                                                                 \
    .mr = MR, .nr = NR, .axpy_rows = AXPY_ROWS, .a_size = PARTS, .prepare_row = prepare_row,       \
    .prepare_blocks = prepare_blocks,                                                              \
    .pack_row_major = IS_WIDE ? ow_i8_pack_row_major_avx512 : ow_i8_pack_row_major,                \
    .pack_column_major = IS_WIDE ? ow_i8_pack_column_major_avx512 : ow_i8_pack_column_major,       \
    .per_token = {.gemm = gemm,                                                                    \
                  .gemv_panels = IS_WIDE ? NULL : gemv_panels,                                     \
                  .gemv_split_k = IS_WIDE ? gemv_split_k : NULL,                                   \
                  .dot = dot,                                                                      \
                  .dot_one_stream = IS_WIDE ? dot_one_stream : NULL,                               \
                  .dot_rows = DOT_ROWS,                                                            \
                  .max_dot_rows = 2 * DOT_ROWS,                                                    \
                  .axpy = axpy},                                                                   \
    .per_block = {.gemm = scaled_gemm,                                                             \
                  .gemv_panels = IS_WIDE ? NULL : scaled_gemv_panels,                              \
                  .dot = scaled_dot,                                                               \
                  .dot_rows = SCALED_DOT_ROWS,                                                     \
                  .max_dot_rows = IS_WIDE ? SCALED_DOT_ROWS : 2 * SCALED_DOT_ROWS,                 \
                  .axpy = axpy},                                                                   \
    .axpy_one_stream = IS_WIDE ? axpy_one_stream : NULL, .add_scale_block = add_scale_block

#endif
