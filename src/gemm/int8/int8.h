/* The int8 matrix engine: out[i, j] = float(sum_k A[i, k] * B[k, j]) * scale[j] * scale[i] +
 * bias[j]. If A has scale blocks (tile.h), their total stands for the sum.
 *
 *   for each block of mc rows           quantize or copy A, over all of k       ow_i8_load_block
 *     for each block of nc columns      one task                                ow_i8_block
 *       for each slice of kc terms                                              gemm.c
 *         for each panel of nr columns  pack kc x nr of B, if it is plain
 *           for each tile of mr rows    the micro-kernel                        tiles/gemm.h
 *             for each group of 4 k     a rank-4 update of mr x nr accumulators
 *             after the last slice      the epilogue, from the registers
 *
 * On packed weights the loop over panels is outside the one over slices. With few rows, a GEMV
 * (gemv.c) replaces the loops inside a task and reads plain weights in place.
 *
 * Loading a block also prepares its tiles for the micro-kernel: widened or woven (tile.h).
 * A worker keeps the block of A in its own scratch for as many tasks as it can, so nothing is
 * shared and no thread waits. */
#ifndef OW_GEMM_INT8_INT8_H
#define OW_GEMM_INT8_INT8_H

#include "base/text.h"
#include "gemm/int8/pack.h"
#include "machine/parallel.h"
#include "simd/convert.h"

typedef enum ow_i8_layout {
    OW_I8_PACKED,
    OW_I8_ROW_MAJOR,
    OW_I8_COLUMN_MAJOR,
    OW_I8_STRIDED
} ow_i8_layout;

typedef struct ow_i8_problem {
    int64_t m, n, k;
    ow_i8_layout b_layout;
    double load_cycles;  /* roughly, for load_rows to make one element of A */
    int64_t scale_block; /* the k that share a scale of A: 64, 128, or 0 for all of a row */
} ow_i8_problem;

typedef struct ow_i8_tiling {
    ow_i8_problem problem;
    const ow_i8_tier *tier;
    ow_i8_micro_kernels micro; /* those of the tier that suit this problem and CPU */
    const ow_converter *convert;
    const struct ow_i8_kernel *kernel;
    const char *kernel_name;
    int threads;
    int64_t row_blocks, column_blocks;
    int64_t mc, nc, kc;              /* at most */
    int64_t a_stride, scales_offset; /* of a prepared row of A, and of its scale blocks in it */
    int64_t woven_stride;            /* of a woven tile of A, or 0 if none is woven */
    int64_t one_stream_gap;          /* the widest ow_i8_prefetch.gap along a single stream */
    int max_quartering_tiles;        /* see ow_i8_prefetches_quarters */
    int64_t scratch_bytes;           /* of a worker */
} ow_i8_tiling;

/* Writes `count` rows of A from `first` on as int8, tiling->a_stride apart, with the scale of each
 * scale block. Gives each of `rows` its `out` and `scale`. */
typedef void ow_i8_load_rows(const void *source, const ow_i8_tiling *tiling, int64_t first,
                             int64_t count, char *a, ow_i8_row *rows);

static inline ow_i8_block_scale *ow_i8_blocks_of(const ow_i8_tiling *tiling, char *row) {
    return (ow_i8_block_scale *)(row + tiling->scales_offset);
}

typedef struct ow_i8_gemm {
    const ow_i8_tiling *tiling;
    ow_i8_load_rows *load_rows;
    const void *source;
    ow_i8_weights b;
    const ow_view *scale, *bias; /* [n] of any float; bias may be NULL */
    opw_dtype out_dtype;
    int64_t out_stride; /* between the columns of a row */
} ow_i8_gemm;

const ow_i8_tier *ow_i8_tier_for(const ow_cpu *cpu);
ow_i8_layout ow_i8_layout_of(const ow_i8_weights *b);

/* The whole tiling of a dense product, down to its tasks. */
void ow_i8_plan(ow_i8_tiling *tiling, const ow_i8_problem *problem, const ow_cpu *cpu, int threads);
void ow_i8_describe(const ow_i8_tiling *tiling, ow_text *text);

/* The most rows that a GEMV takes. */
int ow_i8_few_rows(const ow_i8_tier *tier, const ow_i8_problem *problem);

/* Blocks of at most `rows`, fewer if k is large, with the kernel that suits problem->m of them. */
void ow_i8_plan_blocks(ow_i8_tiling *tiling, const ow_i8_problem *problem, const ow_cpu *cpu,
                       int64_t rows);

/* Loads rows into `scratch`, for any number of the calls below. */
void ow_i8_load_block(const ow_i8_gemm *gemm, char *scratch, int64_t first, int64_t rows);

/* Multiplies them by at most nc columns, from the start of a panel on. */
void ow_i8_block(const ow_i8_gemm *gemm, char *scratch, int64_t rows, int64_t column,
                 int64_t columns);

#endif
