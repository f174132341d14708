/* Prefetching several blocks in the shadow of arithmetic. */
#ifndef OW_GEMM_WALKS_H
#define OW_GEMM_WALKS_H

#include "gemm/float_tile.h"

/* What a kernel will need after its present arithmetic. The walks are taken one after another. */
typedef struct ow_walks {
    int count;
    ow_walk walk[12];
} ow_walks;

/* The kernel will call ow_walks_on `shares` times. */
static inline void ow_walks_add(ow_walks *walks, ow_block block, int64_t rows, int64_t columns,
                                int64_t shares) {
    if (shares <= 0 || walks->count == OW_COUNT(walks->walk))
        return;
    ow_walk *added = &walks->walk[walks->count++];
    *added = ow_walk_over(block, rows, columns, shares);
    added->lines += added > walks->walk ? added[-1].lines : 0;
}

static inline void ow_walks_drop_finished(ow_walks *walks) {
    ow_walk *last = &walks->walk[walks->count - 1];
    if (last->runs_left <= 0 && --walks->count)
        last[-1].lines = last->lines;
}

static inline void ow_walks_on(ow_walks *walks) {
    if (walks->count == 0)
        return;
    ow_walk_on(&walks->walk[walks->count - 1]);
    ow_walks_drop_finished(walks);
}

#endif
