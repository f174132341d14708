/* Where a token and the entries of its sequence lie, for the indexer and its loss. */
#ifndef OW_OPS_INDEXER_TOKENS_H
#define OW_OPS_INDEXER_TOKENS_H

#include "core/call.h"
#include "sequence/packed.h"
#include "simd/blocks.h"

/* An op's first two inputs are q [B, S, H, D] and k [B, n, 1, D]. */
typedef struct ow_indexer_batch {
    const ow_view *q, *k;
    ow_sequences queries, entries;
    int64_t B, S, H, D, n;
} ow_indexer_batch;

ow_indexer_batch ow_indexer_batch_of(const ow_call *call);

/* The shapes and the values of `cu_seqlens_q` and `cu_seqlens_k`. */
opw_status ow_indexer_batch_infer(const ow_indexer_batch *batch, const ow_call *call);
opw_status ow_indexer_batch_check(const ow_indexer_batch *batch, const ow_call *call);

/* Refuses an index [B, S, 1, .] that is neither -1 nor an entry of its token's sequence. */
opw_status ow_indexer_check_indices(const ow_indexer_batch *batch, const ow_call *call,
                                    const ow_view *indices);

typedef struct ow_indexer_token {
    int64_t row, column;     /* in [B, S] */
    int64_t sequence, query; /* it is that query of its sequence */
    int64_t first, entries;  /* of that sequence, in the same row of k */
} ow_indexer_token;

/* Tokens are numbered through all rows. */
ow_indexer_token ow_indexer_token_at(const ow_indexer_batch *batch, int64_t index);

/* A token's part of a tensor [B, S, ., .], [B, S, .] or [B, S]. */
static inline ow_block ow_indexer_part(const ow_view *view, const ow_indexer_token *token) {
    return (ow_block){view->data + token->row * view->stride[0] + token->column * view->stride[1],
                      view->dtype, view->rank == 4 ? view->stride[2] : 0,
                      ow_view_column_stride(view)};
}

/* A row of k or its gradient, from entry `first` on. */
static inline ow_block ow_indexer_entries(const ow_view *view, int64_t row, int64_t first) {
    return (ow_block){view->data + row * view->stride[0] + first * view->stride[1], view->dtype,
                      view->stride[1], view->stride[3]};
}

#endif
