/* The kernel of lightning_indexer. A *tile* is some tokens of one row, which share each panel:
 *
 *     for each panel of nr entries       packed once, and then in L1
 *       for each token of the tile       its q stays in L2
 *         for each mr heads              dots = q k', by the float engine's inner loop
 *           scores += w * max(0, dots)
 *
 * The entries lie along the lanes, so nothing is summed across lanes, and neither tiles nor panels
 * change a bit. A score is kept as its *key*, an int32 that ranks as ops/rank.h says. */
#ifndef OW_OPS_INDEXER_TOPK_KERNEL_H
#define OW_OPS_INDEXER_TOPK_KERNEL_H

#include "ops/indexer/topk/call.h"
#include "ops/indexer/topk/scorer.h"

enum { OW_INDEXER_MAX_TILE = 32 };

/* Only tokens that need their scores. */
typedef struct ow_indexer_tile {
    int count;
    ow_indexer_token token[OW_INDEXER_MAX_TILE];
    int64_t first, end; /* the entries that any of them sees */
    /* A row for each token, from entry `first` on, with room for a vector past `end`. */
    int32_t *keys;
    int64_t key_stride;
} ow_indexer_tile;

/* A worker's scratch. */
typedef struct ow_indexer_task {
    const ow_indexer_call *op;
    const ow_float_tier *tier;
    const ow_indexer_scorer *scorer; /* of that tier */
    ow_floats q, w;                  /* [tile * H, words] and [tile, H] */
    ow_floats panel;                 /* [words, nr], without gaps */
    float *scores;                   /* [nr] */
    uint64_t *chosen, *spare;        /* one more than a token may choose */
} ow_indexer_task;

typedef struct ow_indexer_kernel {
    /* Fills in the keys of the entries [first, end), which start at a panel. */
    void (*score)(const ow_indexer_task *task, const ow_indexer_tile *tile, int64_t first,
                  int64_t end);
    /* Writes the results of a token. Without keys, it chooses all that it sees. */
    void (*choose)(const ow_indexer_task *task, const ow_indexer_token *token, int32_t *keys);
} ow_indexer_kernel;

OW_SIMD_DECLARE(ow_indexer_kernel, ow_indexer_topk);

#endif
