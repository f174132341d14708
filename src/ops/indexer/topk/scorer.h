/* The micro-kernel of lightning_indexer: all heads of one token times one panel of entries. Both
 * are words, as in gemm/float/tile.h. */
#ifndef OW_OPS_INDEXER_TOPK_SCORER_H
#define OW_OPS_INDEXER_TOPK_SCORER_H

#include "gemm/float/tile.h"

typedef struct ow_indexer_product {
    int64_t heads, words;
    ow_floats q, panel; /* [heads, words], and [words, nr] without gaps */
    const float *w;
    ow_prefetch_cursor next; /* issued once for every mr heads */
} ow_indexer_product;

typedef struct ow_indexer_scorer {
    /* `scores` gets nr floats, and is aligned to a vector. */
    void (*score)(ow_indexer_product *product, float *scores);
} ow_indexer_scorer;

OW_SIMD_DECLARE(ow_indexer_scorer, ow_indexer_f32);
extern const ow_indexer_scorer ow_indexer_avx512_bf16;

#endif
