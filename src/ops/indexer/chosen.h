/* The dot products of a token's heads with the entries that it chose. */
#ifndef OW_OPS_INDEXER_CHOSEN_H
#define OW_OPS_INDEXER_CHOSEN_H

#include "ops/indexer/tokens.h"

enum {
    OW_CHOSEN_BLOCK = 48, /* the entries that a product takes at a time, so that they stay in L1 */
    OW_CHOSEN_MACS_PER_CYCLE = 16 /* roughly, for planning */
};

/* A worker's scratch. All but the indices of -1 count, in their order. */
typedef struct ow_chosen {
    int64_t count;
    int64_t *place, *entry;  /* [count]: in the token's indices, and in its row of k */
    ow_floats q, q_by_heads; /* [D, H] and [H, D] */
    ow_floats k, dots;       /* [count, D] and [count, H] */
} ow_chosen;

static inline ow_chosen ow_chosen_lay_out(ow_arena *arena, const ow_indexer_batch *batch,
                                          int64_t topk) {
    ow_chosen chosen = {0};
    chosen.place = OW_ARENA_TAKE(arena, int64_t, topk);
    chosen.entry = OW_ARENA_TAKE(arena, int64_t, topk);
    chosen.q = ow_arena_floats(arena, batch->D, batch->H);
    chosen.q_by_heads = ow_arena_floats(arena, batch->H, batch->D);
    chosen.k = ow_arena_floats(arena, topk, batch->D);
    chosen.dots = ow_arena_floats(arena, topk, batch->H);
    return chosen;
}

typedef struct ow_chosen_kernel {
    /* Fills in all of `chosen`. */
    void (*multiply)(ow_chosen *chosen, const ow_indexer_batch *batch, const ow_view *indices,
                     const ow_indexer_token *token);
    /* Writes the token's part of `to` [B, S, 1, topk]: a value for each place, and else 0. */
    void (*scatter)(const ow_chosen *chosen, const ow_view *to, const ow_indexer_token *token,
                    const float *values);
} ow_chosen_kernel;

OW_SIMD_DECLARE(ow_chosen_kernel, ow_indexer_chosen);

#endif
