#include "ops/compressor/batch.h"

#include <inttypes.h>

#include "core/status.h"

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
        if (start < 0 || start > INT64_C(1) << 62)
            return ow_fail(OPW_ERROR_ARGUMENT, op,
                           "`start_pos`[%" PRId64 "] must be in [0, 2^62], got %" PRId64, b, start);
    }
    return OPW_OK;
}

ow_sequence ow_sequence_at(const ow_batch *batch, int64_t index) {
    ow_sequence s = {.row = ow_sequence_start(&batch->sequences, index),
                     .length = ow_sequence_length(&batch->sequences, index)};
    s.start = batch->start_pos ? ow_view_index(batch->start_pos, index) : 0;
    s.end = s.start + (batch->seqused ? ow_view_index(batch->seqused, index) : s.length);
    s.window = s.start / batch->ratio;
    s.windows = s.end / batch->ratio - s.window;
    s.history = s.windows ? ow_max(s.window - (batch->overlap - 1), 0) * batch->ratio : s.start;
    return s;
}

ow_tokens ow_tokens_number(const ow_batch *batch, ow_sequence *table, bool only_emitted) {
    int64_t token = 0, out_row = 0;
    for (int64_t b = 0; b < batch->sequences.count; b++) {
        ow_sequence *s = &table[b];
        *s = ow_sequence_at(batch, b);
        s->token = token;
        s->out_row = out_row;
        token +=
            ow_max((only_emitted ? s->end / batch->ratio * batch->ratio : s->end) - s->start, 0);
        out_row += batch->sequences.cu_seqlens ? s->windows : ow_ceil_div(s->length, batch->ratio);
    }
    table[batch->sequences.count] =
        (ow_sequence){.row = ow_batch_rows(batch), .out_row = out_row, .token = token};
    return (ow_tokens){batch, table, token};
}

static int64_t first_token(const void *table, int64_t index) {
    return ((const ow_sequence *)table)[index].token;
}

const ow_sequence *ow_tokens_find(const ow_tokens *tokens, int64_t token) {
    return tokens->table +
           ow_sequence_holding(&tokens->batch->sequences, token, first_token, tokens->table);
}

ow_block ow_tokens_fetch(const ow_tokens *tokens, int64_t token, int64_t count, int64_t column,
                         int64_t columns, char *buffer) {
    const ow_view *x = tokens->batch->x;
    const int64_t size = ow_dtype_size(x->dtype), stride = ow_view_column_stride(x);
    const ow_sequence *s = ow_tokens_find(tokens, token);
    const ow_sequence *last = ow_tokens_find(tokens, token + count - 1);
    int64_t row_stride = x->stride[x->rank - 2];
    if (s == last || (last->row - s->row == last->token - s->token &&
                      ow_view_merge_axes(x, x->rank - 1, &row_stride)))
        return (ow_block){ow_view_row(x, s->row + token - s->token) + column * stride, x->dtype,
                          row_stride, stride};

    const int64_t pitch = ow_round_up(columns, OW_FLOAT_PADDING) * size + 32;
    for (int64_t i = 0; buffer && i < count; i++) {
        while (token + i >= s[1].token)
            s++;
        ow_copy_strided(buffer + i * pitch, size,
                        ow_view_row(x, s->row + token + i - s->token) + column * stride, stride,
                        columns, size);
    }
    return (ow_block){buffer, x->dtype, pitch, size};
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
