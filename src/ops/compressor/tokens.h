/* The rows of a call on the CPU: the tokens that are projected, numbered through all sequences
 * without the padding, and the rows of the results. */
#ifndef OW_OPS_COMPRESSOR_TOKENS_H
#define OW_OPS_COMPRESSOR_TOKENS_H

#include "gemm/float/float.h"
#include "ops/compressor/windows.h"

typedef struct ow_tokens {
    const ow_windowing *windowing;
    const ow_windowed_sequence
        *table; /* an entry for each sequence, and one that holds the totals */
    int64_t count;
} ow_tokens;

static inline ow_windowed_sequence *ow_tokens_take_table(ow_arena *arena,
                                                         const ow_windowing *windowing) {
    return OW_ARENA_TAKE(arena, ow_windowed_sequence, windowing->batch.sequences.count + 1);
}

/* Fills the table, numbering all new tokens or only those in emitted windows. */
ow_tokens ow_tokens_number(const ow_windowing *windowing, ow_windowed_sequence *table,
                           bool only_emitted);

/* The sequence of a token. */
const ow_windowed_sequence *ow_tokens_find(const ow_tokens *tokens, int64_t token);

/* x[token : token + count, column : column + columns] with tokens as the outer axis: in place if
 * they are evenly spaced, else gathered into `buffer`. See ow_float_fetch. */
ow_block ow_tokens_fetch(const ow_tokens *tokens, int64_t token, int64_t count, int64_t column,
                         int64_t columns, char *buffer);

/* Slot 0 of a flattened row of a saved tensor [rows..., N, D]. */
static inline char *ow_saved_row(const ow_view *saved, int64_t row) {
    return saved->data + ow_view_offset(saved, saved->rank - 2, row);
}

/* Zeros the rows [first, end) of a tensor seen as [rows, last axis]. */
void ow_zero_rows(const ow_view *view, int64_t first, int64_t end);

#endif
