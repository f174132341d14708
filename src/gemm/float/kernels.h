/* The macro-kernels, and what they share with the planner and the loops around them. */
#ifndef OW_GEMM_FLOAT_KERNELS_H
#define OW_GEMM_FLOAT_KERNELS_H

#include "base/dtype.h"
#include "gemm/float/float.h"

typedef struct ow_float_scratch {
    char *packed_a;
    char *a_buffer, *b_buffer; /* for an ow_float_fetch */
    char *panel;
    float *sums;
} ow_float_scratch;

/* One block of the result, over k in [k, k + depth). */
typedef struct ow_float_slice {
    const ow_float_gemm *gemm;
    ow_float_range block;
    ow_float_scratch scratch;
    int64_t k, depth, k_end;
    const char *a; /* words */
    int64_t a_stride;
    ow_float_prefetch prefetch;
} ow_float_slice;

/* Multiplies the slice's A by `b`, which holds the block's columns from `offset` on. */
typedef void ow_float_macro_kernel(ow_float_slice *slice, const ow_block *b, int64_t offset,
                                   int columns);

typedef struct ow_float_kernel {
    const char *name;
    ow_float_macro_kernel *multiply;
} ow_float_kernel;

ow_float_macro_kernel ow_float_gemm_panels;
ow_float_macro_kernel ow_float_gemv_dots, ow_float_gemv_dots_one_stream;
ow_float_macro_kernel ow_float_gemv_axpys, ow_float_gemv_axpys_one_stream;

static inline ow_float_scratch ow_float_lay_out(ow_arena *arena, const ow_float_tiling *tiling) {
    const ow_float_capacity *capacity = &tiling->capacity;
    ow_float_scratch scratch;
    scratch.packed_a = ow_arena_take(arena, capacity->packed_rows, tiling->a_stride);
    scratch.a_buffer = OW_ARENA_TAKE(arena, char, capacity->a_buffer);
    scratch.b_buffer = OW_ARENA_TAKE(arena, char, capacity->b_buffer);
    scratch.panel = ow_arena_take(arena, capacity->panel_words, OW_WORD);
    scratch.sums = OW_ARENA_TAKE(arena, float, capacity->sums);
    return scratch;
}

static inline ow_block ow_float_fetch_block(const ow_float_operand *operand, int64_t first,
                                            int64_t count, int64_t k, int64_t depth, char *buffer) {
    return operand->fetch ? operand->fetch(operand->source, first, count, k, depth, buffer)
                          : ow_block_from(operand->matrix, first, k);
}

#endif
