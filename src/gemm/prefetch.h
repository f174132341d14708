/* Prefetching several blocks in the shadow of arithmetic. */
#ifndef OW_GEMM_PREFETCH_H
#define OW_GEMM_PREFETCH_H

#include "gemm/float/tile.h"

/* What a kernel will need after its present arithmetic. The walks are taken one after another. */
typedef struct ow_prefetch_queue {
    int count;
    int64_t shares, lines; /* in all */
    int64_t share;
    ow_walk walk[12];
} ow_prefetch_queue;

/* The kernel will call ow_prefetch_queue_issue about `shares` times. */
static inline void ow_prefetch_queue_init(ow_prefetch_queue *walks, int64_t shares) {
    walks->count = 0;
    walks->shares = shares;
    walks->lines = 0;
}

static inline void ow_prefetch_queue_add(ow_prefetch_queue *walks, ow_block block, int64_t rows,
                                         int64_t columns) {
    if (walks->shares <= 0 || walks->count == OW_COUNT(walks->walk))
        return;
    walks->walk[walks->count] = ow_walk_over(block, rows, columns, 1);
    walks->lines += walks->walk[walks->count++].lines;
    /* The last share of each walk may be short. */
    walks->share = ow_ceil_div(walks->lines, ow_max(walks->shares - walks->count + 1, 1));
}

OW_INLINE void ow_prefetch_queue_issue(ow_prefetch_queue *walks) {
    if (walks->count && !ow_walk_on(&walks->walk[walks->count - 1], walks->share))
        walks->count--;
}

#endif
