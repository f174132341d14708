#include "ops/compressor/batch.h"

#include <inttypes.h>

#include "base/status.h"

ow_batch ow_batch_of(const ow_view *x, const ow_view *cu_seqlens, const ow_view *seqused,
                     const ow_view *start_pos, int64_t ratio, int64_t overlap, int64_t columns) {
    const ow_sequences sequences = ow_sequences_of(cu_seqlens, x->shape[0], x->shape[x->rank - 2]);
    return (ow_batch){x, seqused, start_pos, sequences, ratio, overlap, columns / overlap};
}

int64_t ow_batch_rows(const ow_batch *batch) {
    return batch->x->shape[0] * (batch->sequences.cu_seqlens ? 1 : batch->x->shape[1]);
}

opw_status ow_batch_check(const ow_batch *batch, const char *op) {
    OW_TRY(ow_sequences_check(&batch->sequences, op));
    const bool has_values = batch->seqused || batch->start_pos;
    for (int64_t b = 0; has_values && b < batch->sequences.count; b++) {
        const int64_t length = ow_sequence_length(&batch->sequences, b);
        const int64_t used = batch->seqused ? ow_view_index(batch->seqused, b) : 0;
        if (used < 0 || used > length)
            return ow_fail(OPW_ERROR_ARGUMENT, op,
                           "`seqused`[%" PRId64 "] must be in [0, %" PRId64 "], got %" PRId64, b,
                           length, used);
        const int64_t start = batch->start_pos ? ow_view_index(batch->start_pos, b) : 0;
        if (start < 0 || start > OW_LAST_START_POS)
            return ow_fail(OPW_ERROR_ARGUMENT, op,
                           "`start_pos`[%" PRId64 "] must be in [0, 2^62], got %" PRId64, b, start);
    }
    return OPW_OK;
}

ow_sequence ow_sequence_at(const ow_batch *batch, int64_t index) {
    const int64_t length = ow_sequence_length(&batch->sequences, index);
    return ow_sequence_from(ow_sequence_start(&batch->sequences, index), length,
                            batch->start_pos ? ow_view_index(batch->start_pos, index) : 0,
                            batch->seqused ? ow_view_index(batch->seqused, index) : length,
                            batch->ratio, batch->overlap);
}

void ow_zero_rows(const ow_view *view, int64_t first, int64_t end) {
    static const char zero[sizeof(double)];
    const int64_t columns = view->shape[view->rank - 1], size = ow_dtype_size(view->dtype);
    for (int64_t row = first; columns && row < end; row++) {
        if (ow_view_rows_are_dense(view))
            memset(ow_view_row(view, row), 0, (size_t)(columns * size));
        else
            ow_copy_strided(ow_view_row(view, row), ow_view_column_stride(view), zero, 0, columns,
                            size);
    }
}
