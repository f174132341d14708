/* What the kernels of dense and of sparse attention keep in their workspace. */
#ifndef OW_OPS_ATTENTION_SCRATCH_H
#define OW_OPS_ATTENTION_SCRATCH_H

#include "base/view.h"
#include "ops/attention/product.h"

/* A *row* is one head of one token. A *strip* is so many rows, which lie along the lanes. */
enum { OW_STRIP = 64 };

/* A matrix as rows of words along its channels, and as words along its rows. With one f32 in a word
 * they are the same. */
typedef struct ow_word_matrix {
    ow_floats rows, pairs;
} ow_word_matrix;

/* For an even number of rows. */
static inline ow_word_matrix ow_take_word_matrix(ow_arena *arena,
                                                 const ow_attention_multiplier *multiplier,
                                                 int64_t rows, int64_t channels) {
    ow_word_matrix matrix;
    matrix.rows = ow_arena_floats(arena, rows, ow_ceil_div(channels, multiplier->word_depth));
    matrix.pairs =
        multiplier->word_depth == 2 ? ow_arena_floats(arena, rows / 2, channels) : matrix.rows;
    return matrix;
}

/* Rows that have seen some of their keys: values[r] sums exp(score - top[r]) * v, and total[r] sums
 * the same factors. */
typedef struct ow_attention_sums {
    ow_floats values;
    float *top, *total;
} ow_attention_sums;

static inline ow_attention_sums ow_attention_sums_from(ow_attention_sums sums, int64_t row) {
    return (ow_attention_sums){ow_floats_from(sums.values, row), sums.top + row, sums.total + row};
}

static inline ow_attention_sums ow_take_attention_sums(ow_arena *arena, int64_t rows,
                                                       int64_t channels) {
    ow_attention_sums sums;
    sums.values = ow_arena_floats(arena, rows, channels);
    sums.top = OW_ARENA_TAKE(arena, float, rows);
    sums.total = OW_ARENA_TAKE(arena, float, rows);
    return sums;
}

/* A matrix that starts at `row` of a tensor [.., .., .., channels], and goes along `axis`. */
static inline ow_block ow_block_at(const ow_view *view, char *row, int axis) {
    return (ow_block){row, view->dtype, view->stride[axis], view->stride[3]};
}

#endif
