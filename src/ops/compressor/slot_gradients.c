#include "ops/compressor/slot_gradients.h"

/* Columns within one of the 2c segments. */
typedef struct strip {
    const ow_slot_source *source;
    bool is_gate;
    int64_t half, channel, channels;
} strip;

/* The strip's floats of one slot: where they lie, or in `spare` if they are not dense. */
static const char *slot_floats(const strip *part, const ow_view *saved, const char *row,
                               int64_t slot, float *spare) {
    const int64_t stride = ow_view_column_stride(saved);
    const char *from = row + slot * saved->stride[saved->rank - 2] + part->channel * stride;
    if (stride == sizeof(float))
        return from;
    part->source->convert->widen(spare, from, stride, OPW_FLOAT32, part->channels);
    return (const char *)spare;
}

void ow_pool_saved(const ow_slot_source *source, float *pooled, int64_t row, int64_t channel,
                   int64_t channels) {
    const ow_batch *batch = source->tokens.batch;
    const strip part = {source, .channel = channel, .channels = channels};
    const char *scores = ow_saved_row(source->score, row),
               *values = ow_saved_row(source->value, row);
    const int64_t slots = batch->overlap * batch->ratio;
    _Alignas(OW_CACHE_LINE) float partial[OW_SLOT_COLUMNS], spare[2][OW_SLOT_COLUMNS];
    for (int64_t first = 0; first < slots; first += OW_SLOTS_IN_A_SUM) {
        float *sums = memset(first ? partial : pooled, 0, (size_t)channels * sizeof(float));
        for (int64_t slot = first; slot < ow_min(first + OW_SLOTS_IN_A_SUM, slots); slot++)
            source->kernels->add_weighted(
                sums, slot_floats(&part, source->score, scores, slot, spare[0]),
                slot_floats(&part, source->value, values, slot, spare[1]), channels);
        if (first)
            ow_accumulate(source->convert, pooled, 1, ow_f32_span(partial), channels);
    }
}

/* For tokens [first, end) of the r that feed this half of the window in `row`. */
static void write_window(const strip *part, float *to, int64_t row, int64_t first, int64_t end) {
    const ow_slot_source *source = part->source;
    const ow_batch *batch = source->tokens.batch;
    const char *scores = ow_saved_row(source->score, row),
               *values = ow_saved_row(source->value, row);
    const int64_t stride = ow_view_column_stride(source->grad);
    _Alignas(OW_CACHE_LINE) float grad[OW_SLOT_COLUMNS], pooled[OW_SLOT_COLUMNS],
        spare[2][OW_SLOT_COLUMNS];
    source->convert->widen(grad, ow_view_row(source->grad, row) + part->channel * stride, stride,
                           source->grad->dtype, part->channels);
    if (part->is_gate && source->pooled)
        memcpy(pooled, source->pooled + row * batch->width + part->channel,
               (size_t)part->channels * sizeof(float));
    else if (part->is_gate)
        ow_pool_saved(source, pooled, row, part->channel, part->channels);
    for (int64_t j = first; j < end; j++, to += OW_SLOT_COLUMNS) {
        const int64_t slot = j * batch->overlap + part->half;
        source->kernels->slot_gradient(
            to, grad, slot_floats(part, source->score, scores, slot, spare[0]),
            part->is_gate ? slot_floats(part, source->value, values, slot, spare[1]) : NULL, pooled,
            part->channels);
    }
}

static void write_strip(const strip *part, float *to, int64_t token, int64_t end) {
    const ow_batch *batch = part->source->tokens.batch;
    const ow_sequence *s = ow_tokens_find(&part->source->tokens, token);
    while (token < end) {
        while (token >= s[1].token)
            s++;
        const int64_t position = s->start + token - s->token, first = position % batch->ratio;
        const int64_t count = ow_min(batch->ratio - first, end - token);
        const int64_t emitted =
            position / batch->ratio + batch->overlap - 1 - part->half - s->window;
        if (emitted < s->windows)
            write_window(part, to, s->out_row + emitted, first, first + count);
        else /* the first half of the last window serves one that is not complete yet */
            for (int64_t i = 0; i < count; i++)
                memset(to + i * OW_SLOT_COLUMNS, 0, (size_t)part->channels * sizeof *to);
        token += count;
        to += count * OW_SLOT_COLUMNS;
    }
}

void ow_slot_gradients(const ow_slot_source *source, float *to, int64_t token, int64_t count,
                       int64_t column, int64_t columns) {
    const ow_batch *batch = source->tokens.batch;
    for (const int64_t end = column + columns; column < end;) {
        const int64_t segment = column / batch->width, channel = column % batch->width;
        const int64_t channels = ow_min(batch->width - channel, end - column);
        const strip part = {source, segment >= batch->overlap, segment % batch->overlap, channel,
                            channels};
        write_strip(&part, to, token, token + count);
        to += channels;
        column += channels;
    }
}
