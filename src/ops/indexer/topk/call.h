/* The operands of lightning_indexer, and the entries that a token sees. */
#ifndef OW_OPS_INDEXER_TOPK_CALL_H
#define OW_OPS_INDEXER_TOPK_CALL_H

#include "generated/attention.h"
#include "ops/indexer/tokens.h"

/* CANN's numbers for `mask_mode`. */
enum { OW_MASK_NONE = 0, OW_MASK_CAUSAL = 3 };

typedef struct ow_indexer_call {
    ow_lightning_indexer args;
    ow_indexer_batch batch;
} ow_indexer_call;

static inline ow_indexer_call ow_indexer_call_of(const ow_call *call) {
    return (ow_indexer_call){ow_lightning_indexer_operands(call), ow_indexer_batch_of(call)};
}

/* A token whose `entries` are only those that it sees. */
ow_indexer_token ow_indexer_query_at(const ow_indexer_call *op, int64_t index);

#endif
