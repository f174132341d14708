/* Cutting a length evenly. */
#ifndef OW_GEMM_SPLIT_H
#define OW_GEMM_SPLIT_H

#include "base/base.h"

/* Rows cut into `count` tiles, of which the first `taller` have one row more than `height`. A last
 * tile of just the remainder would have too few accumulators to hide their latency. */
typedef struct row_split {
    int count, height, taller;
} row_split;

/* For rows > 0. No tile has over `most`. */
static inline row_split split_rows(int64_t rows, int most) {
    const int count = ((int)rows + most - 1) / most;
    return (row_split){count, (int)rows / count, (int)rows % count};
}

static inline int height_of(row_split split, int index) {
    return split.height + (index < split.taller);
}

/* The size of the fewest equal parts of at most `most` that cover `total`, rounded up to
 * `multiple`. */
static inline int64_t even_part(int64_t total, int64_t most, int64_t multiple) {
    return total ? ow_round_up(ow_ceil_div(total, ow_ceil_div(total, most)), multiple) : multiple;
}

#endif
