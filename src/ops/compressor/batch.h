/* The sequences of a compressor call: where their tokens lie, and which windows they complete. */
#ifndef OW_OPS_COMPRESSOR_BATCH_H
#define OW_OPS_COMPRESSOR_BATCH_H

#include "sequence/packed.h"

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

#define OW_LAST_START_POS (INT64_C(1) << 62)

/* The sequence whose `used` new tokens begin at position `start`. */
OW_HOST_DEVICE ow_sequence ow_sequence_from(int64_t row, int64_t length, int64_t start,
                                            int64_t used, int64_t ratio, int64_t overlap) {
    const int64_t end = start + used, window = start / ratio, windows = end / ratio - window;
    const int64_t history = windows ? ow_max(window - (overlap - 1), 0) * ratio : start;
    const ow_sequence s = {row, length, start, end, history, window, windows, 0, 0};
    return s;
}

/* How many of its new tokens lie in emitted windows. They are the first. */
OW_HOST_DEVICE int64_t ow_emitted_tokens(const ow_sequence *s, int64_t ratio) {
    return ow_max((s->window + s->windows) * ratio - s->start, 0);
}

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

/* ---- Rows of the results ---- */

/* Slot 0 of a flattened row of a tensor [rows..., N, D]. */
static inline char *ow_saved_row(const ow_view *saved, int64_t row) {
    return saved->data + ow_view_offset(saved, saved->rank - 2, row);
}

/* Zeros the rows [first, end) of a tensor seen as [rows, last axis]. */
void ow_zero_rows(const ow_view *view, int64_t first, int64_t end);

#endif
