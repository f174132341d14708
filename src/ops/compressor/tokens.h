/* The tokens that go through the CPU's projections, numbered through all sequences. */
#ifndef OW_OPS_COMPRESSOR_TOKENS_H
#define OW_OPS_COMPRESSOR_TOKENS_H

#include "gemm/float/float.h"
#include "ops/compressor/batch.h"

typedef struct ow_tokens {
    const ow_batch *batch;
    const ow_sequence *table; /* an entry for each sequence, and one that holds the totals */
    int64_t count;
} ow_tokens;

static inline int64_t ow_tokens_table_bytes(const ow_batch *batch) {
    return ow_round_up((batch->sequences.count + 1) * (int64_t)sizeof(ow_sequence), OW_CACHE_LINE);
}

/* All new tokens, or only those in emitted windows. */
ow_tokens ow_tokens_number(const ow_batch *batch, ow_sequence *table, bool only_emitted);

/* The sequence of a token. */
const ow_sequence *ow_tokens_find(const ow_tokens *tokens, int64_t token);

/* x[token : token + count, column : column + columns] with tokens as the outer axis: in place if
 * they are evenly spaced, else gathered into `buffer`. See ow_float_fetch. */
ow_block ow_tokens_fetch(const ow_tokens *tokens, int64_t token, int64_t count, int64_t column,
                         int64_t columns, char *buffer);

#endif
