/* Cutting a length evenly. */
#ifndef OW_GEMM_SPLIT_H
#define OW_GEMM_SPLIT_H

#include "base/base.h"

/* Rows as tiles whose heights differ by at most one: a low tile would wait on latency. */
typedef struct row_split {
    int count, height, taller;
} row_split;

/* For rows > 0. */
static inline row_split split_rows(int64_t rows, int most) {
    const int count = ((int)rows + most - 1) / most;
    return (row_split){count, (int)rows / count, (int)rows % count};
}

static inline int height_of(row_split split, int index) {
    return split.height + (index < split.taller);
}

/* The size of the parts when `total` is cut evenly into parts of about `most` or less. */
static inline int64_t even_part(int64_t total, int64_t most, int64_t multiple) {
    return total ? ow_round_up(ow_ceil_div(total, ow_ceil_div(total, most)), multiple) : multiple;
}

#endif
