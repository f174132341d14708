#include "ops/compressor/tokens.h"

#include "simd/convert.h"

ow_tokens ow_tokens_number(const ow_windowing *windowing, ow_windowed_sequence *table,
                           bool only_emitted) {
    int64_t token = 0, out_row = 0;
    for (int64_t b = 0; b < windowing->batch.sequences.count; b++) {
        ow_windowed_sequence *s = &table[b];
        *s = ow_windowed_at(windowing, b);
        s->token = token;
        s->out_row = out_row;
        token += only_emitted ? ow_emitted_tokens(s, windowing->ratio) : s->end - s->start;
        out_row += windowing->batch.sequences.cu_seqlens ? s->windows
                                                         : ow_ceil_div(s->length, windowing->ratio);
    }
    table[windowing->batch.sequences.count] =
        (ow_windowed_sequence){.row = windowing->rows, .out_row = out_row, .token = token};
    return (ow_tokens){windowing, table, token};
}

static int64_t first_token(const void *table, int64_t index) {
    return ((const ow_windowed_sequence *)table)[index].token;
}

const ow_windowed_sequence *ow_tokens_find(const ow_tokens *tokens, int64_t token) {
    return tokens->table + ow_sequence_holding(&tokens->windowing->batch.sequences, token,
                                               first_token, tokens->table);
}

ow_block ow_tokens_fetch(const ow_tokens *tokens, int64_t token, int64_t count, int64_t column,
                         int64_t columns, char *buffer) {
    const ow_view *x = tokens->windowing->x;
    const int64_t size = ow_dtype_size(x->dtype), stride = ow_view_column_stride(x);
    const ow_windowed_sequence *s = ow_tokens_find(tokens, token);
    const ow_windowed_sequence *last = ow_tokens_find(tokens, token + count - 1);
    int64_t row_stride = x->stride[x->rank - 2];
    if (s == last || (last->row - s->row == last->token - s->token &&
                      ow_view_merge_axes(x, x->rank - 1, &row_stride)))
        return (ow_block){ow_view_row(x, s->row + token - s->token) + column * stride, x->dtype,
                          row_stride, stride};

    enum { SKEW_BYTES = 32 }; /* keeps the rows of a wide piece out of each other's cache sets */
    const int64_t pitch = ow_round_up(columns, OW_FLOAT_PADDING) * size + SKEW_BYTES;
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
    const int64_t columns = view->shape[view->rank - 1];
    for (int64_t row = first; columns && row < end; row++)
        ow_span_zero(ow_span_of(view, row), columns);
}
