/* Where the sequences of a batch lie, for every op that takes `cu_seqlens` or `seq_idx`. */
#ifndef OW_SEQUENCE_PACKED_H
#define OW_SEQUENCE_PACKED_H

#include "base/view.h"

/* Each row of a batch is a sequence, unless `cu_seqlens` cuts its only row into several. Tokens are
 * numbered through all rows. */
typedef struct ow_sequences {
    const ow_view *cu_seqlens; /* or NULL */
    int64_t count;             /* -1 if `cu_seqlens` is empty, which a shape rule must refuse */
    int64_t row_length;
} ow_sequences;

static inline ow_sequences ow_sequences_of(const ow_view *cu_seqlens, int64_t rows,
                                           int64_t row_length) {
    return (ow_sequences){cu_seqlens, cu_seqlens ? cu_seqlens->numel - 1 : rows, row_length};
}

/* Refuses `cu_seqlens` unless it runs from 0 to the row's end and never decreases. */
opw_status ow_sequences_check_named(const ow_sequences *all, const char *op, const char *name);

static inline opw_status ow_sequences_check(const ow_sequences *all, const char *op) {
    return ow_sequences_check_named(all, op, "cu_seqlens");
}

/* The first token of a sequence. Past the last, it is the total. */
static inline int64_t ow_sequence_start(const ow_sequences *all, int64_t index) {
    return all->cu_seqlens ? ow_view_index(all->cu_seqlens, index) : index * all->row_length;
}

static inline int64_t ow_sequence_length(const ow_sequences *all, int64_t index) {
    return ow_sequence_start(all, index + 1) - ow_sequence_start(all, index);
}

/* Which sequence has an item, when an op numbers its items (tokens, chunks) through all of them.
 * `first_item` must not decrease. */
OW_INLINE int64_t ow_sequence_holding(const ow_sequences *all, int64_t item,
                                      int64_t (*first_item)(const void *of, int64_t index),
                                      const void *of) {
    int64_t low = 0;
    for (int64_t high = all->count; high - low > 1;) {
        const int64_t middle = low + (high - low) / 2;
        if (first_item(of, middle) <= item)
            low = middle;
        else
            high = middle;
    }
    return low;
}

/* `seq_idx` [b, S] instead gives each token the id of its sequence. Without it, and before a row's
 * first token, the id is 0. */
static inline int64_t ow_sequence_id(const ow_view *seq_idx, int64_t row, int64_t token) {
    if (!seq_idx || token < 0)
        return 0;
    return ow_load_index(seq_idx->data + row * seq_idx->stride[0] + token * seq_idx->stride[1],
                         seq_idx->dtype);
}

/* Refuses an index tensor whose elements [first, first + count) decrease anywhere. */
opw_status ow_check_ascending(const ow_view *view, int64_t first, int64_t count, const char *op,
                              const char *name);

#endif
