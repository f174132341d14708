/* The float matrix engine: sums[i, j] = sum_k A[i, k] * B[k, j] in f32, from f32, bf16 or f16 in
 * any layout, with nothing packed ahead of time.
 *
 *   for each block of mc x nc         one task                                   ow_float_block
 *     for each slice of kc terms      pack mc x kc of A, or read it in place     run.c
 *       for each panel of nr columns  pack kc x nr of B                          gemm.c
 *         for each tile of mr rows    the micro-kernel                           tiles/gemm.h
 *           for each word of k        a rank-1 update of mr x nr accumulators    tiles/rank1.h
 *     after the last slice            the op's epilogue, on sums that are in cache
 *
 * With few rows, a GEMV (gemv.c) replaces the loops inside a slice and reads B in place. The order
 * of a sum's terms follows from the shape and the CPU, not from mc and nc, so threads cannot change
 * a bit. small.h has the same micro-kernel for f32 matrices in a kernel's own scratch. */
#ifndef OW_GEMM_FLOAT_FLOAT_H
#define OW_GEMM_FLOAT_FLOAT_H

#include "base/text.h"
#include "gemm/float/tile.h"
#include "machine/parallel.h"

/* Returns the block [first, first + count) x [k, k + depth) of an operand that is no single matrix:
 * in place, or written to `buffer`. The buffer has room for round_up(side, OW_FLOAT_PADDING) + 2 *
 * OW_FLOAT_PADDING on both sides. If it is NULL the engine only wants to prefetch, and a block that
 * would have to be written is returned with NULL data. */
typedef ow_block ow_float_fetch(const void *source, int64_t first, int64_t count, int64_t k,
                                int64_t depth, char *buffer);

typedef struct ow_float_operand {
    ow_block matrix; /* unless `fetch` is set */
    ow_float_fetch *fetch;
    const void *source;
} ow_float_operand;

static inline opw_dtype ow_float_word_dtype(const ow_float_tier *tier) {
    return tier->word_depth == 2 ? OPW_BFLOAT16 : OPW_FLOAT32;
}

/* What the plan must know of an operand. */
typedef struct ow_float_traits {
    opw_dtype dtype;
    bool is_dense_in_k; /* in every block, as the rows of a linear layer's weight are */
    bool uses_buffer;   /* its fetch may write blocks */
    double cycles;      /* roughly, for its fetch to write an element */
    bool is_words;      /* an A whose rows are words already, padded with zeros to whole vectors */
    bool is_dense_in_n; /* a B of one matrix, as the transpose of a linear layer's weight is */
    int64_t row_stride; /* of an A of one matrix, in bytes */
} ow_float_traits;

/* Rows a multiple of 1 KiB apart map to few sets of L2, and so miss it each time that A is read.
 * With a narrow nr that is so often that packing A repays itself. */
static inline bool ow_float_rows_collide(const ow_float_tier *tier, int64_t row_stride) {
    return tier->nr <= 16 && row_stride != 0 && row_stride % 1024 == 0;
}

typedef struct ow_float_problem {
    int64_t m, n, k;
    ow_float_traits a, b;
} ow_float_problem;

/* The lengths of the scratch's arrays, which stay when mc, nc or kc is lowered after planning. */
typedef struct ow_float_capacity {
    int64_t packed_rows, a_buffer, b_buffer, panel_words, sums;
} ow_float_capacity;

typedef struct ow_float_tiling {
    const ow_float_tier *tier;
    const ow_float_packer *packer;
    const struct ow_float_kernel *kernel;
    const char *kernel_name;
    int64_t m, n, k;
    bool uses_dots, uses_axpy; /* which GEMV the kernel is, if any */
    bool is_b_row_major;       /* and packed, in shallow slices */
    bool packs_a, prefetches_next_tile;
    int threads;
    int fetch_width; /* the columns of B that are fetched at once; with dots, an op may lower it */
    int64_t row_blocks, column_blocks;
    int64_t mc, nc, kc;            /* at most */
    int64_t a_stride, sums_stride; /* of a packed A in bytes, and of the sums in floats */
    int64_t one_stream_gap;        /* the ow_float_dots.gap of dot_one_stream */
    ow_float_capacity capacity;
    int64_t scratch_bytes; /* of a worker */
} ow_float_tiling;

typedef struct ow_float_range {
    int64_t row, rows, column, columns;
} ow_float_range;

typedef struct ow_float_gemm {
    const ow_float_tiling *tiling;
    ow_float_operand a, b;
    /* Takes each finished block while it is in cache. `stride` counts floats. */
    void (*epilogue)(const void *sink, ow_float_range block, float *sums, int64_t stride);
    const void *sink;
} ow_float_gemm;

/* `dtype` is that of both operands; f32 if they differ. */
const ow_float_tier *ow_float_tier_for(const ow_cpu *cpu, opw_dtype dtype);

/* The most rows that a GEMV takes. */
int ow_float_few_rows(const ow_float_tier *tier, ow_float_traits b);

/* The scratch does not grow once m, n and k have passed the size of a block. */
void ow_float_plan(ow_float_tiling *tiling, const ow_float_problem *problem, const ow_cpu *cpu,
                   int threads);

/* For an op that cuts its own tasks: blocks of at most this size, for ow_float_block. */
void ow_float_plan_blocks(ow_float_tiling *tiling, const ow_float_problem *problem,
                          const ow_cpu *cpu, int64_t rows, int64_t columns);

/* The best upper bound for such `columns`, in a GEMV or else in a blocked product. */
int64_t ow_float_widest_block(const ow_cpu *cpu, const ow_float_tier *tier, ow_float_traits b,
                              bool is_gemv);

/* The cycles, per k, of the busiest of `threads` on `tasks` blocks of this size. */
double ow_float_cycles(const ow_float_tiling *tiling, const ow_float_problem *problem, int64_t rows,
                       int64_t columns, int64_t tasks, int threads);

/* For sizes that only the data tells: m and k no larger than planned. If k turns odd, an A of
 * pairs that is read in place must be padded with a zero. */
void ow_float_shrink(ow_float_tiling *tiling, int64_t m, int64_t k);

void ow_float_describe(const ow_float_tiling *tiling, ow_text *text);

void ow_float_run(const ow_float_gemm *gemm, const ow_team *team);

/* One block over k in [0, depth). Returns its sums, tiling->sums_stride to a row, in `scratch`. */
float *ow_float_block(const ow_float_gemm *gemm, ow_float_range block, int64_t depth,
                      char *scratch);

#endif
