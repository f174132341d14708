/* The sequences of a compressor call: where their tokens lie, and which windows they complete. */
#ifndef OW_OPS_COMPRESSOR_BATCH_H
#define OW_OPS_COMPRESSOR_BATCH_H

#include "core/sequences.h"
#include "gemm/float.h"

typedef struct ow_batch {
    const ow_view *x, *seqused, *start_pos;
    ow_sequences sequences;
    int64_t ratio, overlap; /* r and c */
    int64_t width;          /* D */
} ow_batch;

typedef struct ow_sequence {
    int64_t row, length;     /* in x, flattened; padding included */
    int64_t start, end;      /* the positions of its new tokens */
    int64_t history;         /* the first position that an emitted window takes from the cache */
    int64_t window, windows; /* the first window that it emits, and how many */
    /* Only in a table: */
    int64_t out_row; /* of the first window, flattened */
    int64_t token;   /* of its first token among those that are projected */
} ow_sequence;

ow_batch ow_batch_of(const ow_view *x, const ow_view *cu_seqlens, const ow_view *seqused,
                     const ow_view *start_pos, int64_t ratio, int64_t overlap, int64_t columns);

/* From the operands of either op. */
#define OW_BATCH_OF(op)                                                                            \
    ow_batch_of((op).x, (op).cu_seqlens, (op).seqused, (op).start_pos, (op).cmp_ratio, (op).coff,  \
                (op).C)

/* Checks the values of the three index tensors. Nothing below may be called before that. */
opw_status ow_batch_check(const ow_batch *batch, const char *op);

ow_sequence ow_sequence_at(const ow_batch *batch, int64_t index);

/* The rows of x, padding included. */
int64_t ow_batch_rows(const ow_batch *batch);

/* ---- The tokens that go through the projections, numbered through all sequences ---- */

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

/* ---- Rows of the results ---- */

/* Slot 0 of a flattened row of a tensor [rows..., N, D]. */
static inline char *ow_saved_row(const ow_view *saved, int64_t row) {
    return saved->data + ow_view_offset(saved, saved->rank - 2, row);
}

/* Zeros the rows [first, end) of a tensor seen as [rows, last axis]. */
void ow_zero_rows(const ow_view *view, int64_t first, int64_t end);

#endif
