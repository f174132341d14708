/* `score`, written once over the including file's multiply_add(acc, a, b). */
#ifndef OW_OPS_INDEXER_TOPK_SCORER_BODY_H
#define OW_OPS_INDEXER_TOPK_SCORER_BODY_H

#include "gemm/float/tiles/rank1.h"
#include "gemm/split.h"
#include "ops/indexer/topk/scorer.h"

/* Adds the heads [head, end), `rows` at a time. The dot products never leave the registers. */
OW_INLINE void add_heads(ow_indexer_product *p, vf *scores, int64_t head, int64_t end, int rows) {
    for (; head < end; head += rows) {
        tile_cursor cursor = {(const char *)ow_floats_row(p->q, head), (const char *)p->panel.data,
                              p->q.stride * OW_WORD, OW_WORD, NR * OW_WORD};
        vf dots[MR][TILE_VECTORS];
        ow_prefetch_cursor_issue(&p->next, p->next.lines);
        load_accumulators(dots, rows, TILE_VECTORS, NULL, 0);
        rank1_updates(dots, rows, TILE_VECTORS, &cursor, p->words);
        OW_UNROLL
        for (int v = 0; v < TILE_VECTORS; v++) {
            vf sum = scores[v];
            OW_UNROLL
            for (int r = 0; r < rows; r++)
                sum = vf_fma(vf_splat(p->w[head + r]), vf_max(vf_splat(0), dots[r][v]), sum);
            scores[v] = sum;
        }
    }
}

static __attribute__((noinline)) void add_tiles(ow_indexer_product *p, vf *scores, int64_t head,
                                                int64_t end, int rows) {
    switch (rows) {
    case 6: add_heads(p, scores, head, end, 6); break;
    case 5: add_heads(p, scores, head, end, 5); break;
    case 4: add_heads(p, scores, head, end, 4); break;
    default: add_heads(p, scores, head, end, 1); break; /* only under 8 heads come here */
    }
}

static void score(ow_indexer_product *p, float *scores) {
    const row_split split = split_rows(p->heads, MR);
    const int64_t middle = (int64_t)split.taller * (split.height + 1);
    memset(scores, 0, NR * sizeof(float));
    if (split.taller)
        add_tiles(p, (vf *)scores, 0, middle, split.height + 1);
    add_tiles(p, (vf *)scores, middle, p->heads, split.height);
}

#endif
