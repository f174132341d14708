/* A batch whose sequences may be padded, and may continue those of earlier calls. */
#ifndef OW_SEQUENCE_BATCH_H
#define OW_SEQUENCE_BATCH_H

#include "sequence/packed.h"

typedef struct ow_batch {
    ow_sequences sequences;
    const ow_view *seqused;   /* [B]: the tokens before the padding; NULL for all */
    const ow_view *start_pos; /* [B]: the position of the first token; NULL for 0 */
} ow_batch;

/* Leaves room to add any length without overflow. */
#define OW_LAST_START_POS (INT64_C(1) << 62)

/* Checks the values of the three index tensors. */
opw_status ow_batch_check(const ow_batch *batch, const char *op);

typedef struct ow_sequence {
    int64_t row, length; /* among all tokens of the batch, padding included */
    int64_t start, end;  /* the positions of its tokens, padding excluded */
} ow_sequence;

/* For a batch that has passed the check. */
static inline ow_sequence ow_batch_at(const ow_batch *batch, int64_t b) {
    const int64_t length = ow_sequence_length(&batch->sequences, b);
    const int64_t start = batch->start_pos ? ow_view_index(batch->start_pos, b) : 0;
    const int64_t used = batch->seqused ? ow_view_index(batch->seqused, b) : length;
    const ow_sequence s = {ow_sequence_start(&batch->sequences, b), length, start, start + used};
    return s;
}

#endif
