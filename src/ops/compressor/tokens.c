#include "ops/compressor/tokens.h"

ow_tokens ow_tokens_number(const ow_batch *batch, ow_sequence *table, bool only_emitted) {
    int64_t token = 0, out_row = 0;
    for (int64_t b = 0; b < batch->sequences.count; b++) {
        ow_sequence *s = &table[b];
        *s = ow_sequence_at(batch, b);
        s->token = token;
        s->out_row = out_row;
        token += only_emitted ? ow_emitted_tokens(s, batch->ratio) : s->end - s->start;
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
